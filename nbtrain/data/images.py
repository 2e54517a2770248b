"""The one image loader, for training, prediction and thumbnails."""

import base64
import binascii
import hashlib
import io
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from nbtrain.core.errors import InputError
from nbtrain.data.kinds import IMAGE_SUFFIXES
from nbtrain.data.limits import IMAGE_PIXELS

# Not EPS, for which Pillow would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")

_HUGE_PIXELS, _KEYED_BYTES = 30_000_000, 1 << 18
_ONE_HUGE_IMAGE = threading.Lock()

Picture = str | bytes
"""A file's path, or its content."""

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class BadImage(Exception):
    """The message completes the sentence "The image ..."."""


def load_image(picture: Picture, least_side: int | None = None, *, only_verify: bool = False) -> Image.Image:
    """Load the image upright and in RGB.

    A large image comes smaller, but with no side below `least_side`.

    With `only_verify`, a huge one is checked without being decoded, and a blank stands in for it.
    """
    too_large = f"has over {IMAGE_PIXELS:,} pixels; scale it down"
    Image.init()
    try:
        formats = [name for name in _FORMATS if name in Image.OPEN]
        with Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture, formats=formats) as image:
            if image.width * image.height > IMAGE_PIXELS:
                raise BadImage(too_large)
            if least_side:
                image.draft(None, (2 * least_side, 2 * least_side))
            if not least_side or image.width * image.height <= _HUGE_PIXELS:
                return _as_rgb(ImageOps.exif_transpose(image))
            if only_verify:
                image.verify()
                return Image.new("RGB", (least_side, least_side))
            with _ONE_HUGE_IMAGE, closing(image):
                return _as_rgb(ImageOps.exif_transpose(_shrunk(image, least_side)))
    except FileNotFoundError:
        raise BadImage("is missing") from None
    except Image.DecompressionBombError:
        raise BadImage(too_large) from None
    except Image.UnidentifiedImageError:
        raise BadImage("is not in a format that can be read; save it as JPEG or PNG") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadImage(f"cannot be read ({error})") from None


def _shrunk(image: Image.Image, least_side: int) -> Image.Image:
    """Shrink the image before any conversion, each of which would copy all of it."""
    factor = max(min(image.size) // (4 * least_side), 1)
    is_averaged = image.mode in ("L", "RGB", "CMYK", "I", "F")  # With alpha, `reduce` too makes a whole copy.
    size = (image.width // factor, image.height // factor)
    small = image.reduce(factor) if is_averaged else image.resize(size, Image.Resampling.NEAREST)
    small.info["exif"] = image.getexif().tobytes()
    return small


def load_ahead(
    pictures: Sequence[Picture],
    batch: int,
    least_side: int,
    convert: Callable[[Image.Image], Any] = lambda image: image,
    *,
    only_verify: bool = False,
) -> Iterator[list[Any]]:
    """Yield batches of converted images, with a BadImage in the place of one that cannot be read.

    Threads load the next while this one is used.
    """

    def load(picture: Picture) -> Any:
        try:
            return convert(load_image(picture, least_side, only_verify=only_verify))
        except BadImage as problem:
            return problem

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        upcoming = pool.map(load, pictures[:batch])
        for start in range(batch, len(pictures) + batch, batch):
            ready, upcoming = list(upcoming), pool.map(load, pictures[start : start + batch])
            yield ready


def unreadable(pictures: Sequence[Picture]) -> dict[int, str]:
    """Return what is wrong with each picture that cannot be loaded, by position."""
    results = (
        result for batch in load_ahead(pictures, 64, 32, lambda image: None, only_verify=True) for result in batch
    )
    return {row: str(result) for row, result in enumerate(results) if result}


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip these at 255. Cameras fill 10 to 16 bits, so the brightest pixel tells the range.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32)).clip(0)
        top = 2 ** max(int(np.ceil(np.log2(values.max() + 1))), 8) - 1
        scale = 255 if image.mode == "F" and values.max() <= 1 else 255 / top
        image = Image.fromarray((values * scale).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def as_picture(value: Any) -> Picture | None:
    """Make a picture from a path, bytes, a PIL image, an array of pixels or a `datasets` image.

    None for anything else.
    """
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, np.ndarray) and (value.ndim == 2 or (value.ndim == 3 and value.shape[2] in (3, 4))):
        is_unit = value.dtype.kind == "f" and value.max() <= 1
        value = Image.fromarray(
            value if value.dtype == np.uint16 else (value * (255 if is_unit else 1)).astype(np.uint8)
        )
    if isinstance(value, Image.Image):
        buffer = io.BytesIO()
        _as_rgb(ImageOps.exif_transpose(value)).save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()
    if isinstance(value, str | os.PathLike | int | np.integer):  # An id may be the file's name, less its suffix.
        return str(value).strip() or None
    return value if isinstance(value, bytes) else None


def data_uri(image: Image.Image, most_side: int) -> str:
    small, buffer = image.copy(), io.BytesIO()
    small.thumbnail((most_side, most_side))
    small.save(buffer, "JPEG", quality=75, optimize=True)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def played_picture(
    text: str, examples: Callable[[], Sequence[Picture]], least_side: int
) -> tuple[Picture, Image.Image]:
    """Return the picture that a playground asks about, which is a data URI or example:NUMBER, and never a path."""
    try:
        kind, _, number = text.partition(":")
        picture = examples()[int(number)] if kind == "example" else base64.b64decode(text.partition(",")[2])
        return picture, load_image(picture, least_side)
    except (BadImage, binascii.Error) as problem:
        raise InputError(f"The image {problem}.") from None


def thumbnails(pictures: Sequence[Picture], most_side: int) -> list[str]:
    """Return a data URI for each, or an empty text for one that cannot be read."""
    batches = load_ahead(pictures, 64, most_side, lambda image: data_uri(image, most_side))
    return ["" if isinstance(one, BadImage) else one for batch in batches for one in batch]


def load_all(pictures: Sequence[Picture], least_side: int, convert: Callable[[Image.Image], Any]) -> list[Any]:
    """Load images that are known to have been fine."""
    [images] = load_ahead(pictures, len(pictures), least_side, convert)
    for picture, image in zip(pictures, images, strict=True):
        if isinstance(image, BadImage):
            raise InputError(f"{picture!s:.300} {image}, though it was fine at first. Put it back, then run.resume().")
    return images


def key_of(picture: Picture) -> bytes:
    """Return a key that changes whenever the image may have."""
    if isinstance(picture, str):
        try:
            status = Path(picture).stat()
            picture = os.fsencode(f"{picture} {status.st_size} {status.st_mtime_ns}")
        except OSError:
            picture = os.fsencode(picture)
    return hashlib.blake2b(picture, digest_size=16).digest()


def content_key(picture: Picture) -> str:
    """Return a key that stays when the image is moved or renamed. Its size and first bytes tell it from any other."""
    with suppress(OSError, ValueError):
        if isinstance(picture, bytes):
            return f"{len(picture)} {hashlib.sha256(picture[:_KEYED_BYTES]).hexdigest()}"
        with Path(picture).open("rb") as file:
            return f"{os.fstat(file.fileno()).st_size} {hashlib.sha256(file.read(_KEYED_BYTES)).hexdigest()}"
    return str(picture)


def files_under(folder: Path) -> list[Path]:
    """Return a folder's files, without hidden files, or our own runs."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__")) and name != "nbtrain_runs"]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)


def is_image_name(name: str | Path) -> bool:
    return Path(name).suffix.lower() in IMAGE_SUFFIXES
