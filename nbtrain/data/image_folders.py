"""A folder of images as a table: a row for each, labelled by the folder that it lies in."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from nbtrain.data.images import is_image_name

_SPLITS = {"train": "train|training", "eval": "val|valid|validation|dev|eval", "test": "test|testing"}
_WORDS = {"train": "train", "eval": "validation", "test": "test"}
_UNLABELLED = ("unsup", "unlabelled", "unlabeled", "unsorted")
_PACKED = (".parquet", ".pq", ".xlsx", ".gz")
_HEAD_BYTES, _FEWEST_LISTED = 1 << 16, 4


def split_of(name: str) -> str | None:
    """Return train, eval or test, if a word of this name says so."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return next((split for split, names in _SPLITS.items() if set(words) & set(names.split("|"))), None)


def images_among(files: Sequence[Path], tables: Sequence[Path]) -> list[Path]:
    """Return a folder's images, unless they only illustrate its other files or one of its tables lists them."""
    images = list(filter(is_image_name, files))
    if len(images) <= 2 * len(tables):
        return []
    stems = {path.stem for path in images}
    return [] if any(_lists(table, stems) for table in tables) else images


def _lists(table: Path, stems: set[str]) -> bool:
    if table.suffix.lower() in _PACKED:
        return True
    with table.open("rb") as file:
        cells = re.split(r"""[\r\n\t,;|"'/\\]""", file.read(_HEAD_BYTES).decode(errors="ignore"))
    return len({Path(cell.strip()).stem for cell in cells} & stems) >= min(len(stems), _FEWEST_LISTED)


def image_rows(folder: Path, images: Sequence[Path]) -> pd.DataFrame:
    """Return `image`, with `label` if they lie in folders, and `split` if those lie in train and test or the like."""
    places = [path.relative_to(folder).parts[:-1] for path in images]
    while len({own[:1] for own in places}) == 1 and any(own[1:] for own in places):  # As an archive unpacks.
        places = [own[1:] for own in places]
    columns: dict[str, list[str | None]] = {"image": list(map(str, images))}
    splits = [split_of(own[0]) if own else None for own in places]
    # "train" may also be a class of vehicles.
    if "train" in splits and len(set(splits) - {None}) > 1 and all(map(split_of, {own[0] for own in places if own})):
        columns["split"], places = [_WORDS.get(split or "") for split in splits], [own[1:] for own in places]
    if any(places):
        columns["label"] = [own[0] if own and own[0].casefold() not in _UNLABELLED else None for own in places]
    return pd.DataFrame(columns)
