"""The built-in sample of drawn scenes. Both the pictures and their captions come from the code below."""

import io
from random import Random
from typing import Any

SIDE = 160
_SHAPES = ("circle", "square", "triangle", "cross")
_COLOURS = {"red": "#d62828", "blue": "#1d5fd1", "green": "#2a9d3f", "yellow": "#f2b705", "black": "#202020"}
_CORNERS = ((42, 42), (118, 42), (42, 118), (118, 118))


def scene(random: Random) -> dict[str, Any]:
    """One or two shapes. `boxes` says where each is, as shape, left, top, right and bottom."""
    from PIL import Image, ImageDraw

    count = random.choice((1, 2, 2))
    image = Image.new("RGB", (SIDE, SIDE), tuple(random.randint(228, 250) for _ in range(3)))
    pen, names, boxes = ImageDraw.Draw(image), [], []
    places = sorted(random.sample(range(4), count))
    for shape, colour, place in zip(
        random.sample(_SHAPES, count), random.sample(list(_COLOURS), count), places, strict=True
    ):
        x, y = (centre + random.randint(-6, 6) for centre in _CORNERS[place])
        reach, fill = random.randint(22, 30), _COLOURS[colour]
        left, top, right, bottom = box = (x - reach, y - reach, x + reach, y + reach)
        if shape == "triangle":
            pen.polygon([(left, bottom), (right, bottom), (x, top)], fill)
        elif shape == "cross":
            pen.rectangle((left, y - 7, right, y + 7), fill)
            pen.rectangle((x - 7, top, x + 7, bottom), fill)
        else:
            (pen.ellipse if shape == "circle" else pen.rectangle)(box, fill)
        names.append(f"a {colour} {shape}")
        boxes.append([shape, *box])
    captions = [f"{names[0]} on its own"] if count == 1 else [" and ".join(names), " and ".join(reversed(names))]
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return {"image": buffer.getvalue(), "caption": captions, "boxes": boxes}
