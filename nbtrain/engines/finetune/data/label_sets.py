"""Several labels a row: as lists, as joined cells such as a|b, or as a column of 0 and 1 for each label."""

import csv
import dataclasses
import re
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data import limits
from nbtrain.data.findings import Findings
from nbtrain.data.labels import UNKNOWN, Labels, label_key
from nbtrain.data.tables.columns import quoted, spread
from nbtrain.data.values import NO_NUMBER, is_blank, is_nested, list_separator, parse_list, printed
from nbtrain.engines.finetune.data import exports
from nbtrain.engines.finetune.data.spec import Spec

_YES, _NO = {"1", "true", "yes", "x"}, {"0", "false", "no"}
_SEPARATORS = "|;,#"
_RARER_SEPARATORS = "\n/+ "


def labels_in(cell: Any) -> list[Any] | None:
    """Also those of a Python set or a Postgres array, as a CSV file holds them."""
    if cell == "set()" if isinstance(cell, str) else isinstance(cell, set | frozenset):
        return [] if isinstance(cell, str) else sorted(cell, key=str)
    if isinstance(cell, str) and re.fullmatch(r"\{[^{}:\n]*\}", cell):
        inside = cell[1:-1]
        return parse_list(f"[{inside}]") or next(csv.reader([inside], skipinitialspace=True))
    return exports.labels_in(cell)


def holds_sets(column: pd.Series) -> bool:
    """Whether some row plainly has several labels."""
    if pd.api.types.is_numeric_dtype(column):
        return False
    cells = column if column.dtype == object else column.drop_duplicates()
    return any(len(labels_in(cell) or ()) > 1 for cell in cells) or bool(separator_of(column))


def holds_marks(column: pd.Series) -> bool:
    """Whether it says yes or no, as a label's own column does."""
    keys = {label_key(value) for value in set(printed(spread(column)))}
    return bool(keys) and keys <= _YES | _NO


def separator_of(column: pd.Series, *, sure: bool = False) -> str | None:
    """If it is `sure` that rows have several labels, any usual separator will do."""
    texts = {cell for cell in column.tolist() if isinstance(cell, str) and labels_in(cell) is None}
    found = list_separator(texts)
    return found or next((mark for mark in _SEPARATORS[:3] if sure and any(mark in text for text in texts)), None)


def with_form(spec: Spec, column: pd.Series) -> Spec:
    """How the training data's cells hold their labels."""
    lists = [found for cell in spread(column) if (found := labels_in(cell)) is not None]
    # A list of names never repeats one.
    if len({len(found) for found in lists}) == 1 and all(map(_is_multi_hot, lists)) and any(map(_repeats, lists)):
        return dataclasses.replace(spec, multi_hot=len(lists[0]))
    texts = {cell for cell in column.tolist() if isinstance(cell, str) and labels_in(cell) is None}
    separator = separator_of(column, sure=True) or list_separator(texts, _RARER_SEPARATORS)
    return dataclasses.replace(spec, separator=separator)


def _is_multi_hot(values: list[Any]) -> bool:
    return all(label_key(str(value)) in _YES | _NO for value in values)


def _repeats(values: list[Any]) -> bool:
    return len(set(values)) < len(values)


def unlabelled(frame: pd.DataFrame, spec: Spec) -> np.ndarray:
    """Rows whose labels are unknown. An empty list, or a blank among joined cells, says that none applies."""
    if spec.label_columns:
        return np.asarray(np.isnan(_marks(frame, spec)).any(axis=1))
    column = frame[spec.label]
    if all(labels_in(cell) is None for cell in spread(column)):
        return np.zeros(len(frame), dtype=bool)
    return is_blank(column) & np.array([labels_in(cell) is None for cell in column], dtype=bool)


def label_sets(frame: pd.DataFrame, spec: Spec) -> list[list[Any]]:
    """Each row's labels, as they were written."""
    if spec.label_columns:
        return [[spec.label_columns[place] for place in np.flatnonzero(row == 1)] for row in _marks(frame, spec)]
    column = frame[spec.label]
    sets: list[list[Any]] = []
    # Other data may join its labels in another way than the training data did.
    has_own = any(mark in name for name in map(str, spec.classes) for mark in _SEPARATORS)
    separator = spec.separator if has_own or not spec.classes else separator_of(column, sure=True) or spec.separator
    for index, cell, blank in zip(column.index, column.tolist(), is_blank(column), strict=True):
        several = labels_in(cell)
        if several and spec.multi_hot and _is_multi_hot(several) and len(several) > 1:
            if len(several) != spec.multi_hot:
                raise InputError(
                    f"Row {index}, column {column.name} has {len(several)} values, and there are {spec.multi_hot} "
                    "labels. Give a 0 or a 1 for each."
                )
            sets.append([place for place, value in enumerate(several) if label_key(str(value)) in _YES])
        elif several is not None:
            sets.append([label for label in several if label is not None and str(label).strip()])
        elif is_nested(cell):
            raise InputError(f"Row {index}, column {column.name} holds objects. Name the field that lists the labels.")
        elif isinstance(cell, str):
            sets.append([part.strip() for part in (cell.split(separator) if separator else [cell]) if part.strip()])
        else:
            sets.append([] if blank else [cell])
    return sets


def label_matrix(sets: list[list[Any]], labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Which labels each row has, and how many more it has that are not among `labels`."""
    rows = np.repeat(np.arange(len(sets)), [len(found) for found in sets])
    ids = labels.ids(pd.Series(list(chain.from_iterable(sets)), dtype=object))
    matrix = np.zeros((len(sets), len(labels)), dtype=bool)
    matrix[rows[ids != UNKNOWN], ids[ids != UNKNOWN]] = True
    return matrix, np.bincount(rows[ids == UNKNOWN], minlength=len(sets))


def as_cell(labels: list[Any], like: Any, spec: Spec) -> Any:
    """These labels in the form of the cell that they replace."""
    labels = [int(place in labels) for place in range(spec.multi_hot)] if spec.multi_hot else labels
    if labels_in(like) is not None or not (spec.separator or len(labels) == 1):
        return str(labels) if isinstance(like, str) else labels
    return (spec.separator or "").join(map(str, labels))


def describe(spec: Spec, train: pd.DataFrame, held: pd.DataFrame, findings: Findings) -> Spec:
    sets = label_sets(train, spec)
    flat = list(chain.from_iterable(sets))
    name = quoted(*spec.label_columns or [str(spec.label)])
    if not flat:
        raise InputError(f"No training row has any label in {name}. Check --label.")
    if all(isinstance(label, str) and re.fullmatch(r"0|[1-9]\d{0,8}", label) for label in flat):
        flat = list(map(int, flat))
    given: list[Any] = spec.label_columns or list(range(spec.multi_hot or 0))
    labels = Labels(given) if given else Labels.of(pd.Series(flat, dtype=object))
    if len(labels) > limits.CLASSES or len(labels) > max(len(flat) / 2, 50):
        raise InputError(
            f"{name} has {len(labels):,} different labels in {len(train):,} rows, too many. Check --label."
        )
    spec = dataclasses.replace(spec, classes=labels.values)
    (matrix, _), (held_matrix, unseen) = label_matrix(sets, labels), label_matrix(label_sets(held, spec), labels)
    if unseen.any() and not held_matrix.any():
        raise InputError(f"No evaluation label occurs in training, which has {listing(labels.names)}. Use one coding.")
    if unseen.any():
        findings.warnings.append(
            f"{counted(int((unseen > 0).sum()), 'evaluation row')} have labels that training never shows, which will "
            "count as missed. Add training rows for them, or drop them."
        )
    if labels.merged:
        findings.notes.append(
            f"Merged labels that differ only in case, spaces or a final dot: {listing(labels.merged)}."
        )
    per_row, counts = matrix.sum(axis=1), matrix.sum(axis=0)
    if spec.multi_hot:
        findings.notes.append(f"Each list has a 0 or a 1 for each label, which are named 0 to {spec.multi_hot - 1}.")
    if spec.separator:
        findings.notes.append(f"Labels are split at {spec.separator!r}.")
    findings.notes.append(f"A row has {per_row.mean():.2f} labels on average, and up to {per_row.max()}.")
    if none := int((per_row == 0).sum()):
        findings.notes.append(
            f"{counted(none, 'training row')} have no label, which is learned too. Drop any that are unfinished."
        )
    if (per_row == 1).all():
        findings.warnings.append(
            "Every row has exactly one label. If a text has a row for each of its labels, gather them first, as "
            "frame.groupby(text)[label].agg(list) does. Otherwise --task classify suits better."
        )
    if unknown := [name for name in labels.names if name.casefold() in NO_NUMBER and name.casefold() != "none"]:
        findings.warnings.append(
            f"{listing(unknown)} is learned as a label. If it means that none applies, leave those cells blank."
        )
    if rare := [name for name, count in zip(labels.names, counts, strict=True) if count < 2]:
        findings.warnings.append(f"At most one training row has the label {listing(rare)}. Mend a typo, or add rows.")
    table = pd.DataFrame({"label": labels.names, "train": counts, "eval": held_matrix.sum(axis=0)})
    findings.tables["Labels"] = table if len(table) <= 30 else table.nlargest(30, "train")
    return spec


def _marks(frame: pd.DataFrame, spec: Spec) -> np.ndarray:
    """1, 0 or NaN. In a sheet with ticks and no zeros, a blank is a no."""
    marks = np.full((len(frame), len(spec.label_columns)), np.nan)
    blanks = np.zeros(marks.shape, dtype=bool)
    for place, name in enumerate(spec.label_columns):
        codes, values = pd.factorize(pd.Series(printed(frame[name])))
        keys = np.array([label_key(value) for value in values], dtype=object)[codes]
        blanks[:, place] = is_blank(frame[name])
        marks[np.isin(keys, list(_YES)), place], marks[np.isin(keys, list(_NO)), place] = 1, 0
        if len(bad := frame[name][np.isnan(marks[:, place]) & ~blanks[:, place] & (keys != "-1")]):
            raise InputError(
                f"Row {bad.index[0]}, column {name}: {bad.iloc[0]} is neither 0 nor 1. Mend it, or leave the column "
                "out of --label. If the columns hold the labels' names, join them into one column of lists."
            )
    return marks if (marks == 0).any() else np.where(blanks, 0, marks)
