"""Data with a column that says which rows are to train on, to validate and to test."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data.columns import Table, column_names, find_column, marks_in, rows_of_part, with_fields
from nbtrain.data.reader import TableReader
from nbtrain.data.sources import Part, ReadHints, Source
from nbtrain.data.values import is_blank

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_WORDS = {
    TRAIN: re.compile(r"(train(ing)?|trn?|restval)([\W_]?(set|data|\d+))?|"),
    VALIDATION: re.compile(
        r"(val?|valid|validate|validation|dev|devel|development|eval|evaluation)([\W_]\w*|set|\d+)?"
    ),
    TEST: re.compile(r"(test(ing)?|te|tst|hold[\W_]?out|held[\W_]?out)([\W_]\w*|set|\d+)?"),
}
_NAME = re.compile(r"(?i)((data|dataset)[\W_]?)?(split|set|subset|partition|fold)")
_FLAG = re.compile(r"(?i)(?:is|in|for)[\W_]?([a-z]+)(?:[\W_]?set)?")
"""The name of a column of booleans, such as fastai's is_valid."""
_TRUE, _FALSE = ("true", "1", "1.0", "yes"), ("false", "0", "0.0", "no", "")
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
    for name in column_names(Table(source.name, head)) if head.shape[1] > 1 else ():
        cells, last = with_fields(head, [name]).get(name), name.rpartition(".")[2]
        if cells is None or name.casefold() in taken or _LABEL.fullmatch(last) or not _holds_words(cells):
            continue
        parts = [_part_of(word, name) for word in marks_in(head, name).unique() if word]
        # "train" may also be a way to travel, and "dev" a department.
        if any(parts) if _NAME.fullmatch(last) or _FLAG.fullmatch(last) else TRAIN in parts and all(parts):
            return name
    return None


def parts_of(source: Source, column: str, hints: ReadHints, *, is_named: bool) -> dict[str, Marked]:
    """Read through the source for the parts that it has. If the column `is_named` by a flag, it must be understood."""
    words: dict[str, set[str]] = {}
    found: dict[str, Marked] = {}
    for number, chunk in enumerate(TableReader(source, hints).chunks()):
        if not number:
            column = find_column(Table(source.name, with_fields(chunk, [column])), column, "--split-column")
        marks = marks_in(chunk, column)
        for word in marks.unique():
            part, rows = _part_of(word, column) or word, chunk[(marks == word).to_numpy()]
            words.setdefault(part, set()).add(word)
            marked = found.setdefault(part, Marked(source, 0, set(), set()))
            marked.rows += len(rows)
            empty = {name: _empty_share(rows[name]) for name in rows.columns if name != column}
            marked.filled |= {name for name, share in empty.items() if share < 1}
            marked.patchy |= {name for name, share in empty.items() if share > _PATCHY}
    if (unknown := sorted(found.keys() - _WORDS.keys())) and (is_named or found.keys() & {VALIDATION, TEST}):
        raise InputError(
            f"{source.name}: {column} marks the split, and has {listing(unknown)}. Write train, "
            'validation or test there, or add --split-column "" to split the rows anew.'
        )
    for part, marked in found.items():
        marked.source = with_part(
            source if part == TRAIN else replace(source, name=f"{source.name} ({part})"),
            Part(source, column, frozenset(words[part])),
        )
    return found


def with_part(source: Source, part: Part) -> Source:
    frame = part.whole.frame
    return replace(source, frame=None if frame is None else rows_of_part(frame, part), part=part, essence=None)


def _holds_words(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) in ("string", "categorical", "boolean", "integer")


def _part_of(word: str, column: str) -> str | None:
    if (flag := _FLAG.fullmatch(column.rpartition(".")[2])) and (meant := _part_of(flag[1].casefold(), "")):
        other = TEST if meant == TRAIN else TRAIN
        return meant if word in _TRUE else other if word in _FALSE else None
    return next((part for part, pattern in _WORDS.items() if pattern.fullmatch(word)), None)


def _empty_share(column: pd.Series) -> float:
    """Count -1 as empty too, since the hub gives it to rows that have no label."""
    return float(
        (
            is_blank(column)
            | column.map(lambda cell: isinstance(cell, str | Real) and cell in ("-1", -1)).to_numpy(bool)
        ).mean()
    )
