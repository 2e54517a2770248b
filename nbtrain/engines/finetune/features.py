"""The columns that are learned beside a text: what they hold, and how they become numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data import times
from nbtrain.data.columns import Table, is_identifier, quoted
from nbtrain.data.kinds import CATEGORY, LIST, NUMBER, TEXT, TIME, Kind, converted, is_named_as_id
from nbtrain.data.labels import label_key
from nbtrain.data.split import sample_positions
from nbtrain.data.values import as_numbers, as_texts, is_absent, is_missing, is_several

Kinds = Mapping[str, list[str]]
"""Each column's kind and its spelling."""
Encoding = list[dict[str, Any]]
"""Parts, as JSON. Each names its `column`, and has the `values` that it marks or the `ranges` that it measures."""
_UNITS = ("timestamp", "hour", "weekday", "month")
_MOST_VALUES, _RANGES, _LEAVES = 200, 8, 12
_TELLING = 16.0
"""A threshold must explain this many rows' worth of variance. The best of many in noise seldom does."""
_TESTED_ROWS, _TESTED_VALUES, _BY_CHANCE = 20_000, 20, 1e-3


def kinds_of(table: Table, names: Iterable[str]) -> dict[str, list[str]]:
    kinds = {name: table.kind(name).settled(table.name) for name in names}
    for name, kind in kinds.items():
        if kind.name not in (CATEGORY, LIST, NUMBER, TIME, TEXT):
            raise InputError(
                f"--features takes categories, numbers, times, lists and texts, and {quoted(name)} holds {kind.name}s. "
                "Leave it out, or name one of its fields."
            )
    return {name: [kind.name, kind.spelling] for name, kind in kinds.items()}


def prose_among(kinds: Kinds) -> list[str]:
    return [name for name, (kind, _) in kinds.items() if kind == TEXT]


def with_prose(frame: pd.DataFrame, text: str, kinds: Kinds) -> pd.DataFrame:
    """Put each further text, such as a title, before the main one, where the encoder reads it."""
    texts = as_texts(frame[text])
    for name in reversed(prose_among(kinds)):
        cells = zip(as_texts(frame[name]), is_missing(frame[name]), texts, strict=True)
        texts = [rest if is_empty else f"{name}: {cell.strip()}. {rest}" for cell, is_empty, rest in cells]
    return frame.assign(**{text: texts})


def values_of(frame: pd.DataFrame, kinds: Kinds) -> dict[str, pd.Series]:
    """Return each column but prose as floats, as times, or as lists of keys. A category is a list of one."""
    return {name: _values(frame[name], Kind(*kind)) for name, kind in kinds.items() if kind[0] != TEXT}


def _values(column: pd.Series, kind: Kind) -> pd.Series:
    if kind.name == NUMBER:
        advice = f"Mend it, or train with --types {quoted(f'{column.name}=category')}"
        numbers = as_numbers(column, advice, kind.spelling)
        return pd.Series(np.where(np.isfinite(numbers), numbers, np.nan))
    if kind.name == TIME:
        moments = times.parsed(column, times.ISO)
        if kind.spelling and column.dtype.kind != "M":
            as_trained = times.parsed(column, kind.spelling)
            moments = as_trained.where(as_trained.notna(), moments.array)
        if len(bad := column[moments.isna().to_numpy() & ~is_absent(column) & (kind.spelling != times.EPOCH)]):
            raise InputError(
                f"Row {bad.index[0]}, column {column.name}: {bad.iloc[0]!r} is not a time in the form that training "
                "has. Write it as the others are, or as 2024-01-31 14:30."
            )
        return moments.reset_index(drop=True)
    cells = converted(column, kind) if kind.name == LIST else column
    lists = [
        [""] if is_empty else [_key(one) for one in (cell if is_several(cell) else [cell])] or [""]
        for cell, is_empty in zip(cells.tolist(), is_missing(cells), strict=True)
    ]
    return pd.Series(lists, dtype=object)


def _key(value: Any) -> str:
    """pandas reads 02134 as 2134, and a column of true and false may come again as 1 and 0."""
    key = re.sub(r"^0+(?=\d+$)", "", label_key(value))
    return {"true": "1", "false": "0"}.get(key, key)


def as_records(frame: pd.DataFrame, kinds: Kinds) -> list[dict[str, Any]]:
    """Return the rows' columns as the code of a model's card takes them."""
    columns: dict[str, list[Any]] = {}
    for name, values in values_of(frame, kinds).items():
        if values.dtype == object:
            columns[name] = [None if keys == [""] else keys if kinds[name][0] == LIST else keys[0] for keys in values]
        else:
            columns[name] = [None if pd.isna(one) else one if isinstance(one, float) else str(one) for one in values]
    for name in prose_among(kinds):
        cells = zip(as_texts(frame[name]), is_missing(frame[name]), strict=True)
        columns[name] = [None if is_empty else cell for cell, is_empty in cells]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _numbers(values: pd.Series, unit: str | None) -> np.ndarray:
    if unit == "timestamp":
        values = (values - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    elif unit:
        values = getattr(values.dt, unit.replace("weekday", "day_of_week"))
    return values.to_numpy(float, na_value=np.nan)


def fit_encoding(values: Mapping[str, pd.Series], targets: np.ndarray, of_text: np.ndarray) -> Encoding:
    """`targets` are rows x outputs, and `of_text` what the text alone suggests of them."""
    encoding: Encoding = []
    for name, column in values.items():
        if column.dtype == object:
            counts = Counter(key for keys in column for key in set(keys))
            common = sorted((key for key in counts if counts[key] > 1), key=lambda key: (-counts[key], key))
            shares = [round(counts[key] / len(column), 4) for key in common[:_MOST_VALUES]]
            encoding.append({"column": name, "values": common[:_MOST_VALUES], "shares": shares})
            continue
        for unit in _UNITS if column.dtype.kind == "M" else (None,):
            numbers = _numbers(column, unit)
            if np.isnan(numbers).all():
                continue
            usual = float(np.nanmedian(numbers))
            edges = np.unique(np.nanquantile(numbers, np.linspace(0, 1, _RANGES + 1))).tolist()
            steps = _thresholds(np.nan_to_num(numbers, nan=usual), targets, of_text)
            ranges = [*map(list, pairwise(edges)), *steps]
            encoding.append({"column": name, "unit": unit, "usual": usual, "ranges": ranges})
    return encoding


def _thresholds(numbers: np.ndarray, targets: np.ndarray, of_text: np.ndarray) -> list[list[float]]:
    """Return the narrow ranges in which the label changes, as a tree finds them with the text's help."""
    from sklearn.tree import DecisionTreeRegressor

    distinct, ranks = np.unique(numbers, return_inverse=True)
    least = _TELLING * float(targets.var(axis=0).mean()) / len(targets)
    tree = DecisionTreeRegressor(
        max_leaf_nodes=_LEAVES, min_samples_leaf=5, min_impurity_decrease=least, random_state=0
    )
    nodes = tree.fit(np.column_stack([ranks, of_text]), targets).tree_
    return [
        distinct[[below, below + 1]].tolist() for below in np.unique(nodes.threshold[nodes.feature == 0].astype(int))
    ]


def encoded(values: Mapping[str, pd.Series], encoding: Encoding, rows: int) -> np.ndarray:
    """Return rows x numbers from 0 to 1. Those of a quantity say how far it is through each range, or is missing."""
    parts = [np.zeros((rows, 0))]
    for part in encoding:
        column = values[part["column"]]
        if "values" in part:
            keys = column.explode()
            places, marks = (
                pd.Index(part["values"], dtype=object).get_indexer(pd.Index(keys)),
                np.zeros((rows, _width(part))),
            )
            marks[keys.index[places >= 0], places[places >= 0]] = 1
            marks[~marks.any(axis=1)] = part["shares"]  # An unknown value says nothing, so the row is an average one.
            parts.append(marks)
            continue
        numbers, (low, high) = _numbers(column, part["unit"])[:, None], np.reshape(part["ranges"], (-1, 2)).T
        parts += [((np.nan_to_num(numbers, nan=part["usual"]) - low) / (high - low)).clip(0, 1), np.isnan(numbers)]
    return np.hstack(parts, dtype=np.float32)


def _width(part: Mapping[str, Any]) -> int:
    return len(part["values"]) if "values" in part else len(part["ranges"]) + 1


def owners(encoding: Encoding) -> np.ndarray:
    """Return the column that each encoded number comes from."""
    return np.array([part["column"] for part in encoding for _ in range(_width(part))], dtype=object)


def could_help(table: Table, names: Iterable[str], labels: np.ndarray) -> list[str]:
    """Return the columns that are prose, or whose values go with the numbered `labels` by more than chance."""
    rows, helpful = sample_positions(len(labels), _TESTED_ROWS, 0), []
    for name in names:
        kind, column = table.kind(name), table.frame[name].iloc[rows]
        if kind.name == TEXT:
            helpful.append(name)
            continue
        is_row_id = is_named_as_id(name) or (kind.name != TIME and is_identifier(column))
        if not is_row_id and _goes_with(column, kind, labels[rows]):
            helpful.append(name)
    return helpful


def _goes_with(column: pd.Series, kind: Kind, labels: np.ndarray) -> bool:
    from scipy.special import chdtrc

    if kind.name not in (CATEGORY, LIST, NUMBER, TIME):
        return False
    try:
        values = _values(column, kind)
    except InputError:  # Nobody has asked for this column, so its faults are no reason to stop.
        return False
    if values.dtype == object:
        views = [values.explode()]
    else:
        units = _UNITS if kind.name == TIME else (None,)
        views = [(pd.Series(_numbers(values, unit)).rank(pct=True) * _RANGES).round() for unit in units]
    for view in views:
        counts = pd.crosstab(commonest(view), labels[view.index]).to_numpy()
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
        freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
        # The G-test, which rare values mislead less than they do Pearson's.
        if freedom and chdtrc(freedom, 2 * np.sum(counts * np.log(counts.clip(1) / expected))) < _BY_CHANCE:
            return True
    return False


def commonest(values: pd.Series) -> np.ndarray:
    """Number the commonest values. All the others share a number."""
    return np.asarray(values.value_counts().index[:_TESTED_VALUES].get_indexer(pd.Index(values)))
