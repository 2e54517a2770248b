"""Find the images that a table names, and put those that the user passes in a form that another process can read."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, UnknownLayout, listing
from nbtrain.data.columns import Table, find_column, quoted
from nbtrain.data.image_folders import split_of
from nbtrain.data.images import Picture, as_picture, files_under, is_image_name
from nbtrain.data.kinds import IMAGE, kind_of

_PROBES, _MOST_FOLDERS = 40, 300


def image_column(table: Table, given: str | None) -> str:
    if given:
        return find_column(table, given, "--image")
    found = [name for name in table.frame.columns if table.kind(name).name == IMAGE]
    found = [name for name in found if "url" not in name.lower()] or found
    if len(found) != 1:
        raise UnknownLayout(
            f"{table.name} has the columns {listing(table.frame.columns)}. "
            f"Say which holds the image files, as in --image {quoted(*found[:1] or ['COLUMN'])}."
        )
    return found[0]


def find_images(
    source: str, pictures: Sequence[Picture | None], places: list[Path], flag: str, role: str = "train"
) -> tuple[list[tuple[Picture | None, int]], Path | None]:
    """Return each image as it was found, with its size or -1, and the folder near `places` that names start from."""
    names = list(dict.fromkeys(name for name in pictures if isinstance(name, str)))
    if names and names[0].startswith(("http://", "https://")):
        raise InputError(f"{source} gives images by address, such as {names[0]}. Download them, and give their paths.")
    probes, split = names[:: len(names) // _PROBES + 1], split_of(Path(source).name) or role
    folder, *rivals = _best_folders(probes, places, split) if names else [None]
    if rivals:
        raise InputError(
            f"{source}: both {folder} and {rivals[0]} have images of these names, and they differ. "
            f"Say which with {flag} FOLDER."
        )
    found = {name: _find(folder, name) for name in names} if folder else {}
    missing = [name for name, (_, size) in found.items() if size < 0]
    if folder and len(missing) > len(names) / 2:
        raise InputError(
            f"{source}: {len(missing):,} of its {len(names):,} images are missing. "
            f"One path tried was {folder / missing[0]}. Give whole paths, or in a training line {flag} FOLDER."
        )
    described = [
        found[name] if isinstance(name, str) else (name, len(name) if isinstance(name, bytes) else -1)
        for name in pictures
    ]
    return list(described), folder


def refuse_namesakes(cells: Iterable[Any], folders: Iterable[str | None]) -> None:
    """A name may stand for one of a run's own images, unless a folder near here has another image of that name."""
    names = [cell for cell in cells if isinstance(cell, str) and not cell.startswith(("/", "~", ".."))]
    probes = names[:: len(names) // _PROBES + 1]
    for own in map(Path, filter(None, folders)):
        sizes = {name: (own / name).stat().st_size for name in probes if os.path.isfile(own / name)}  # noqa: PTH113
        for _, _, other in _nearby([Path.cwd()]) if sizes else ():
            for name in (name for name in sizes if (other / name).is_file()):
                if (other / name).stat().st_size != sizes[name]:
                    raise InputError(f"{name} may be the run's image in {own}, or that in {other}. Give whole paths.")


def _find(folder: Path, name: str) -> tuple[str, int]:
    """A path from another machine still has the right file name."""
    path = os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111
    for spelling in dict.fromkeys((name, path, path.rpartition("/")[2], f"{path}.jpg", f"{path}.png")):
        try:
            return spelling, os.stat(os.path.join(folder, spelling)).st_size  # noqa: PTH116, PTH118 - many times quicker
        except (OSError, ValueError):
            continue
    return name, -1


def _best_folders(probes: list[str], places: list[Path], split: str) -> list[Path]:
    """Return several folders only if nothing decides among them.

    Splits often number their images alike, so a folder's name counts.
    """
    merits: dict[tuple[int, ...], tuple[tuple[bool, int, int, bool], Path]] = {}
    for depth, place, folder in _nearby(places):
        if not any(_find(folder, name)[1] >= 0 for name in probes[:: len(probes) // 5 + 1]):
            continue
        sizes = tuple(_find(folder, name)[1] for name in probes)
        found, named = sum(size >= 0 for size in sizes), split_of(folder.name) or split_of(folder.parent.name)
        merit = (
            found > len(probes) / 2,
            0 if named is None else 1 if named == split else -1,
            -depth,
            place == places[0],
        )
        if not depth and place == places[0] and merit[0]:
            return [folder]
        if sizes not in merits or merit > merits[sizes][0]:
            merits[sizes] = (merit, folder)
    best = max((merit for merit, _ in merits.values()), default=(False,))
    return [folder for merit, folder in merits.values() if merit == best][: None if best[0] else 1] or places[:1]


def _nearby(places: list[Path]) -> Iterator[tuple[int, Path, Path]]:
    """Return the places and two levels of their folders, each with its depth and its place."""
    level = [(place, place) for place in dict.fromkeys(places)]
    for depth in range(3):
        yield from ((depth, *pair) for pair in level)
        level = list(
            islice(((place, inner) for place, folder in level for inner in _folders_in(folder)), _MOST_FOLDERS)
        )


def _folders_in(place: Path) -> list[Path]:
    try:
        with os.scandir(place) as entries:
            # A folder that starts with thousands of files is one of images, and not worth reading to its end.
            inner = [entry for entry in islice(entries, 2000) if entry.is_dir() and not entry.name.startswith(".")]
    except OSError:
        return []
    return sorted(Path(entry.path) for entry in inner if entry.name != "nbtrain_runs")


def relocated(held: pd.DataFrame, settings: Mapping[str, Any], column: str = "image") -> pd.DataFrame:
    """A run's evaluation rows name their images where they lay in training, and the project may have moved since."""

    def found(image: Picture) -> Picture:
        if not isinstance(image, str) or not Path(image).is_absolute() or Path(image).exists():
            return image
        ends = [Path(*Path(image).parts[start:]) for start in range(1, len(Path(image).parts))]
        places = (Path(folder, end) for end in ends for folder in folders)
        return next((str(place) for place in places if place.is_file()), image)

    folders = list(filter(None, [settings.get("eval_images") or settings.get("images")]))
    return held.assign(**{column: pd.Series(list(map(found, held[column])), dtype=object).to_numpy()})


def given_images(value: Any) -> pd.DataFrame | None:
    """Return a table of what was passed, if that is an image, a glob of them or a list of them."""
    is_batch = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 4)
    items = list(value) if is_batch else [value]

    def is_image(item: Any) -> bool:
        if isinstance(item, str | os.PathLike):
            return is_image_name(str(item)) and (os.path.isfile(item) or (not is_batch and glob.has_magic(str(item))))  # noqa: PTH113
        is_pixels = isinstance(item, np.ndarray) and item.ndim > 1 and item.dtype.kind in "uif"
        return is_pixels or hasattr(item, "getpixel")

    return image_frame(items) if any(map(is_image, items[:_PROBES])) else None


def holds_images(value: Any) -> bool:
    """Say whether a text is the name of a folder with images in it."""
    is_folder = isinstance(value, str) and value.strip(".") != "" and os.path.isdir(value)  # noqa: PTH112
    return is_folder and any(map(is_image_name, files_under(Path(value))))


def image_frame(items: Any) -> pd.DataFrame:
    """A folder or a glob stands for its images."""
    each = [
        _image_files(str(item)) if isinstance(item, str | os.PathLike) and str(item) else [as_picture(item)]
        for item in items
    ]
    return pd.DataFrame({"image": pd.Series([picture for several in each for picture in several], dtype=object)})


def portable(frame: pd.DataFrame, start: Path, *, is_sure: bool = True) -> pd.DataFrame:
    """The model's process has its own working directory, and cannot be sent a PIL image.

    If it `is_sure` that the frame holds images, a lone column is taken for them whatever it looks like.
    """

    def whole(cell: Any) -> Any:
        picture = as_picture(cell)
        is_found = isinstance(picture, str) and (path := start / Path(picture).expanduser()).exists()
        return str(path) if is_found else picture

    names = [name for name in frame.columns if (is_sure and frame.shape[1] == 1) or kind_of(frame[name]).name == IMAGE]
    return frame.assign(**{name: pd.Series(list(map(whole, frame[name])), dtype=object).to_numpy() for name in names})


def _image_files(text: str) -> list[str]:
    path = Path(text).expanduser()
    if path.is_file():
        return [str(path)]
    found = files_under(path) if path.is_dir() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    if images := [str(name) for name in found if is_image_name(name)]:
        return images
    if path.is_dir() or glob.has_magic(text):
        raise InputError(f"There are no images in {path.absolute()}.")
    return [text]
