"""Find each caption's image, and gather the captions by image."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data.captions import Captions
from nbtrain.data.images import Picture
from nbtrain.data.values import as_texts, is_missing
from nbtrain.engines.caption.words import split_words
from nbtrain.engines.findings import Findings, count_rows

_PROBES, _MOST_FOLDERS = 40, 300


def locate(
    captions: Captions, given: str | None, flag: str, also_near: Sequence[str] = ()
) -> tuple[pd.DataFrame, str | None]:
    """The captions with each image's size in `bytes` (-1 if it is missing), and the folder that names start from."""
    frame = captions.frame.copy()
    names = list(dict.fromkeys(name for name in frame["image"] if isinstance(name, str)))
    if names and names[0].startswith(("http://", "https://")):
        raise InputError(
            f"{captions.name} gives images by address, such as {names[0]}. Download them, and give their paths."
        )
    places = [Path(given)] if given else [*captions.near[:1], *map(Path, also_near), *captions.near[1:]]
    folder = _best_folder(names[:: len(names) // _PROBES + 1], places) if names else None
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


def _best_folder(probes: list[str], places: list[Path]) -> Path:
    best, most = places[0], 0
    for folder in _nearby(places):
        if (found := sum(_find(folder, name)[1] >= 0 for name in probes)) > most:
            best, most = folder, found
        if most > 0.9 * len(probes):
            break
    return best


def _nearby(places: list[Path]) -> Iterator[Path]:
    """The places, and then two levels of their folders."""
    for _ in range(3):
        yield from places
        places = list(islice((inner for place in places for inner in _folders_in(place)), _MOST_FOLDERS))


def _folders_in(place: Path) -> list[Path]:
    try:
        with os.scandir(place) as entries:
            # A folder that starts with thousands of files is one of images, and not worth reading to its end.
            inner = [entry for entry in islice(entries, 2000) if entry.is_dir() and not entry.name.startswith(".")]
    except OSError:
        return []
    return sorted(Path(entry.path) for entry in inner if entry.name != "nbtrain_runs")


def gather(located: pd.DataFrame, folder: str | None, name: str, findings: Findings) -> pd.DataFrame:
    """A row for each image, under the index of its first caption: `image` (a whole path, or bytes) and `captions`."""
    texts = [
        "" if gone else text
        for text, gone in zip(as_texts(located["caption"]), is_missing(located["caption"]), strict=True)
    ]
    empty = np.array([not split_words(text) for text in texts])
    missing = (located["bytes"] < 0).to_numpy()
    count_rows(
        findings,
        name,
        len(located),
        {"with no words": located.index[empty & ~missing], "with no image": located.index[missing]},
    )
    if len(lost := located["image"][missing].dropna().unique()):
        findings.notes.append(f"{name}: {counted(len(lost), 'image')} not found in {folder}: {listing(lost, 20)}.")
    kept = located.assign(caption=texts)[~empty & ~missing]
    if kept.empty:
        raise InputError(f"{name} has no image with a caption. Check --image and --text.")
    numbers = pd.factorize(kept["image"].to_numpy())[0]
    album = kept[~pd.Series(numbers).duplicated().to_numpy()].drop(columns=["caption", "bytes"])
    captions: list[list[str]] = [[] for _ in range(len(album))]
    for number, text in zip(numbers, kept["caption"], strict=True):
        captions[number].append(" ".join(text.split()))
    paths = [
        os.path.normpath(Path(folder or "", image)) if isinstance(image, str) else image for image in album["image"]
    ]
    return album.assign(
        image=pd.Series(paths, dtype=object).to_numpy(), captions=pd.Series(captions, dtype=object).to_numpy()
    )


def label_of(picture: Picture, index: object) -> str:
    return picture if isinstance(picture, str) else f"row {index}"


def key_of(picture: Picture) -> bytes:
    """Changes whenever the image may have."""
    if isinstance(picture, str):
        try:
            status = Path(picture).stat()
            picture = os.fsencode(f"{picture} {status.st_size} {status.st_mtime_ns}")
        except OSError:
            picture = os.fsencode(picture)
    return hashlib.blake2b(picture, digest_size=16).digest()


def without_broken(album: pd.DataFrame, problems: dict[int, str], name: str, findings: Findings) -> pd.DataFrame:
    """`problems` are by position."""
    if not problems:
        return album
    told = [
        f"{label_of(album['image'].iloc[row], album.index[row])} {problem}" for row, problem in sorted(problems.items())
    ]
    if len(problems) > len(album) / 2:
        raise InputError(f"{name}: {len(problems):,} of its {len(album):,} images cannot be used. {told[0]}.")
    findings.warnings.append(f"{name}: skipped {counted(len(problems), 'broken image')}: {listing(told, 10)}.")
    return album[~np.isin(np.arange(len(album)), list(problems))]
