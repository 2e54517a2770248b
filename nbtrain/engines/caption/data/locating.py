"""Find the folder that holds the captions' images."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.captions import Captions
from nbtrain.data.images import Picture

_PROBES, _MOST_FOLDERS = 40, 300
_SPLITS = {"train": "train|training", "eval": "val|valid|validation|dev|eval", "test": "test|testing"}


def locate(
    captions: Captions, given: str | None, flag: str, role: str, also_near: Sequence[str] = ()
) -> tuple[pd.DataFrame, str | None]:
    """The captions with each image's size in `bytes` (-1 if it is missing), and the folder that names start from."""
    frame = captions.frame.copy()
    names = list(dict.fromkeys(name for name in frame["image"] if isinstance(name, str)))
    if names and names[0].startswith(("http://", "https://")):
        raise InputError(
            f"{captions.name} gives images by address, such as {names[0]}. Download them, and give their paths."
        )
    places = [Path(given)] if given else [*captions.near[:1], *map(Path, also_near), *captions.near[1:]]
    probes, split = names[:: len(names) // _PROBES + 1], _split_of(Path(captions.name).name) or role
    folder, *rivals = _best_folders(probes, places, split) if names else [None]
    if rivals:
        raise InputError(
            f"{captions.name}: both {folder} and {rivals[0]} have images of these names, and they differ. "
            f"Say which with {flag} FOLDER."
        )
    found = {name: _find(folder, name) for name in names} if folder else {}
    missing = [name for name, (_, size) in found.items() if size < 0]
    if folder and len(missing) > len(names) / 2:
        raise InputError(
            f"{captions.name}: {len(missing):,} of its {len(names):,} images are missing. "
            f"One path tried was {folder / missing[0]}. Say where they are with {flag} FOLDER."
        )
    described = [
        found[name] if isinstance(name, str) else (name, len(name) if isinstance(name, bytes) else -1)
        for name in frame["image"]
    ]
    frame["image"] = pd.Series([name for name, _ in described], dtype=object).to_numpy()
    return frame.assign(bytes=[size for _, size in described]), str(folder) if folder else None


def _find(folder: Path, name: str) -> tuple[str, int]:
    """A path from another machine still has the right file name."""
    path = os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111
    for spelling in dict.fromkeys((name, path, path.rpartition("/")[2], f"{path}.jpg", f"{path}.png")):
        try:
            return spelling, os.stat(os.path.join(folder, spelling)).st_size  # noqa: PTH116, PTH118 - many times quicker
        except (OSError, ValueError):
            continue
    return name, -1


def _split_of(name: str) -> str | None:
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return next((split for split, names in _SPLITS.items() if set(words) & set(names.split("|"))), None)


def _best_folders(probes: list[str], places: list[Path], split: str) -> list[Path]:
    """Several only if nothing decides among them. Splits often number their images alike, so a folder's name counts."""
    merits: dict[tuple[int, ...], tuple[tuple[bool, int, int, bool], Path]] = {}
    for depth, place, folder in _nearby(places):
        if not any(_find(folder, name)[1] >= 0 for name in probes[:: len(probes) // 5 + 1]):
            continue
        sizes = tuple(_find(folder, name)[1] for name in probes)
        found, named = sum(size >= 0 for size in sizes), _split_of(folder.name) or _split_of(folder.parent.name)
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
    """The places and two levels of their folders, each with its depth and its place."""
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


def relocated(held: pd.DataFrame, settings: Mapping[str, Any]) -> pd.DataFrame:
    """A run's evaluation rows name their images where they lay in training, and the project may have moved since."""

    def found(image: Picture) -> Picture:
        if not isinstance(image, str) or Path(image).exists():
            return image
        ends = [Path(*Path(image).parts[start:]) for start in range(1, len(Path(image).parts))]
        places = (Path(folder, end) for end in ends for folder in folders)
        return next((str(place) for place in places if place.is_file()), image)

    folders = list(filter(None, [settings.get("eval_images") or settings.get("images")]))
    return held.assign(image=pd.Series(list(map(found, held["image"])), dtype=object).to_numpy())
