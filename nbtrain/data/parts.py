"""Data with a column that says which rows are to train on, to validate and to test."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data.columns import Table, find_column
from nbtrain.data.reader import TableReader
from nbtrain.data.sources import Part, ReadHints, Source, marks_in
from nbtrain.data.values import is_blank

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_WORDS = {
    TRAIN: re.compile(r"(train(ing)?|trn|restval)([\W_]?(set|data|\d+))?|"),
    VALIDATION: re.compile(r"(val|valid|validate|validation|dev|devel|development|eval|evaluation)([\W_]\w*|set|\d+)?"),
    TEST: re.compile(r"(test(ing)?|tst|hold[\W_]?out|held[\W_]?out)([\W_]\w*|set|\d+)?"),
}
_NAME = re.compile(r"(?i)((data|dataset)[\W_]?)?(split|set|subset|partition|fold)")
_LABEL = re.compile(r"(?i)labels?|target|class|category|intent|topic|y")
_HEAD_ROWS, _PATCHY = 1000, 0.2


@dataclass
class Marked:
    """The rows that one of the three words stands for."""

    source: Source
    rows: int
    filled: set[str]
    """The columns in which they have any value."""
    patchy: set[str]
    """The columns in which many of them have none."""


def marking_column(source: Source, hints: ReadHints, used: Iterable[str | None]) -> str | None:
    """Return the column that may part the rows, to judge by the first of them. It is none of those `used`."""
    try:
        head = next(TableReader(source, hints).chunks(_HEAD_ROWS), pd.DataFrame())
    except InputError:  # It may be no table. Its engine says what is wrong with one.
        return None
    taken = {name.casefold() for names in used if names for name in names.split(",")}
    for name in head.columns if head.shape[1] > 1 else ():
        if name.casefold() in taken or _LABEL.fullmatch(name) or not _holds_words(head[name]):
            continue
        parts = [_part_of(word) for word in marks_in(head, name).unique() if word]
        # "train" may also be a way to travel, and "dev" a department.
        if any(parts) if _NAME.fullmatch(name) else TRAIN in parts and all(parts):
            return name
    return None


def parts_of(source: Source, column: str, hints: ReadHints) -> dict[str, Marked]:
    """Read through the source for the parts that it has."""
    words: dict[str, set[str]] = {}
    found: dict[str, Marked] = {}
    for number, chunk in enumerate(TableReader(source, hints).chunks()):
        column = column if number else find_column(Table(source.name, chunk), column, "--split-column")
        marks = marks_in(chunk, column)
        for word in marks.unique():
            part, rows = _part_of(word) or word, chunk[(marks == word).to_numpy()]
            words.setdefault(part, set()).add(word)
            marked = found.setdefault(part, Marked(source, 0, set(), set()))
            marked.rows += len(rows)
            empty = {name: _empty_share(rows[name]) for name in rows.columns if name != column}
            marked.filled |= {name for name, share in empty.items() if share < 1}
            marked.patchy |= {name for name, share in empty.items() if share > _PATCHY}
    if (unknown := sorted(found.keys() - _WORDS.keys())) and found.keys() & {VALIDATION, TEST}:
        raise InputError(
            f"{source.name}: {column} marks rows to hold out, and also has {listing(unknown)}. Write train, "
            'validation or test there, or add --split-column "" to split the rows anew.'
        )
    for part, marked in found.items():
        own = Part(source, column, frozenset(words[part]))
        frame = None if source.frame is None else own.rows(source.frame)
        marked.source = Source(source.name if part == TRAIN else f"{source.name} ({part})", source.paths, frame, own)
    return found


def _holds_words(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) in ("string", "categorical")


def _part_of(word: str) -> str | None:
    return next((part for part, pattern in _WORDS.items() if pattern.fullmatch(word)), None)


def _empty_share(column: pd.Series) -> float:
    """Count -1 as empty too, since the hub gives it to rows that have no label."""
    return float(
        (
            is_blank(column)
            | column.map(lambda cell: isinstance(cell, str | Real) and cell in ("-1", -1)).to_numpy(bool)
        ).mean()
    )
