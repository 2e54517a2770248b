"""From a column's cells to its slots' values. Training, `predict` and the playground all come through here."""

import json
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from nbtrain.core.errors import InputError
from nbtrain.data import times
from nbtrain.data.columns import field_values
from nbtrain.data.kinds import spread
from nbtrain.data.values import as_lists, as_numbers, is_absent, is_missing, is_several, parse_list, typed
from nbtrain.engines.widedeep.data.schema import MADE_UP_TIME, Slot

TIME_FORMS = ("date", "hour", "weekday")
WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
LONGEST_TEXT = 10_000
FOLDED = (("\u03c2", "\u03c3"), ("\u0307", ""))
"""Arrow and TensorFlow differ on the small forms of a final sigma and a dotted I, until these are replaced."""
WORD_BREAKS = (
    (r"[\x{e00}-\x{e7f}\x{3040}-\x{30ff}\x{3400}-\x{9fff}]", r" \0 "),
    (r"[^\pL\pN\pM]+", " "),
    ("^ | $", ""),
)
"""In a script with no spaces, each character counts as a word."""
_ISO_DATE = r"\d{4}-\d\d-\d\d([T ].*)?"
_FIRST_EPOCH_SECOND = 1e8


def slot_values(frame: pd.DataFrame, slots: Sequence[Slot]) -> dict[str, pd.Series]:
    """Return a column's values by the slots' names."""
    values: dict[str, pd.Series] = {}
    by_column: defaultdict[str, list[Slot]] = defaultdict(list)
    for slot in slots:
        if slot.kind != "cross":
            by_column[slot.source].append(slot)
    for name, own in by_column.items():
        column, form = frame[name], own[0].form
        if form == "vector":
            matrix = _matrix(column, own[0].key)
            values |= {slot.name: pd.Series(matrix[:, int(slot.key.partition("/")[0])], frame.index) for slot in own}
        elif form.startswith("libfm"):
            values |= _libfm_values(column, own)
        elif form in TIME_FORMS:
            seconds = _moments(column, own[0].key or "UTC", own[0].spelling)
            values |= {slot.name: seconds if slot.form == "date" else _part_of_time(seconds, slot) for slot in own}
        else:
            values |= {slot.name: _values(column, slot) for slot in own}
    return {name: column.rename(name) for name, column in values.items()}


def starter(slots: list[Slot]) -> str:
    """Return a typical cell of the column that these slots read, as a person would type it."""
    if slots[0].form == "vector":
        return f"[{', '.join(f'{float(slot.usual or 0):.4g}' for slot in slots)}]"
    if slots[0].form.startswith("libfm"):
        features = (f"{one.key}:{one.usual}" if one.form == "libfm value" else one.usual for one in slots)
        return " ".join(filter(None, features))
    if slots[0].form in TIME_FORMS:
        return MADE_UP_TIME
    if slots[0].form == "field":
        fields: dict[str, Any] = {}
        for slot in slots:
            *outer, last = slot.key.split(".")
            reduce(lambda inner, key: inner.setdefault(key, {}), outer, fields)[last] = slot.usual
        return json.dumps(fields, ensure_ascii=False)
    return slots[0].usual


def _values(column: pd.Series, slot: Slot) -> pd.Series:
    if slot.form == "list":
        return as_lists(column, slot.key)
    if slot.form == "field":
        objects = column.map(lambda cell: _object(cell) if isinstance(cell, str) else cell).astype(object)
        return field_values(objects, slot.key)
    if slot.form == "duration" and column.dtype.kind not in "mfiu":
        return _durations(column)
    if slot.form == "words":
        return _words(column)
    if may_hold_dates(slot) and spread(column).astype(str).str.fullmatch(_ISO_DATE).any():
        return _moments(column, "UTC", "")
    if slot.spelling:
        return pd.Series(as_numbers(column, "Mend it", slot.spelling), column.index)
    if (
        slot.kind == "category"
        and slot.form == "text"
        and pd.api.types.infer_dtype(column) in ("datetime64", "datetime", "date")
    ):
        return _as_trained_text(column, slot.usual)
    return column


def as_text(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if not is_several(value) and pd.isna(value):
        return ""
    return str(int(value)) if isinstance(value, float | np.floating) and float(value).is_integer() else str(value)


def folded(texts: Any) -> Any:
    """Return Arrow's texts in small letters."""
    texts = pc.utf8_lower(texts)
    for letter, replacement in () if pc.all(pc.string_is_ascii(texts)).as_py() is not False else FOLDED:
        texts = pc.replace_substring(texts, letter, replacement)
    return texts


def _words(column: pd.Series) -> pd.Series:
    texts = folded(pa.array([as_text(cell)[:LONGEST_TEXT] for cell in column.tolist()], pa.large_string()))
    for pattern, replacement in WORD_BREAKS:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return pd.Series(pc.split_pattern(texts, " ").to_pylist(), column.index, dtype=object)


def _part_of_time(seconds: pd.Series, slot: Slot) -> pd.Series:
    moments = pd.to_datetime(np.floor(as_numbers(seconds, "Mend it")), unit="s", utc=True, errors="coerce")
    local = pd.Series(moments.tz_convert(slot.key), seconds.index).dt
    return (
        local.hour.astype("Int64")
        if slot.form == "hour"
        else local.day_of_week.map(dict(enumerate(WEEKDAYS))).astype("str")
    )


def may_hold_dates(slot: Slot) -> bool:
    """A model from before slots had forms knows its dates only by the size of their seconds."""
    return slot.form != "text" and slot.kind == "number" and min(slot.edges, default=0) > _FIRST_EPOCH_SECOND


def vector_form(key: str) -> tuple[int, str]:
    """Return a vector's size and separator, from any of its slots' keys."""
    size, separator = re.fullmatch(r"\d+/(\d+)(.*)", key).groups()  # type: ignore[union-attr]
    return int(size), separator


def _object(text: str) -> Any:
    return next(iter(parse_list(f"[{text}]") or ()), None)


def _matrix(column: pd.Series, key: str) -> np.ndarray:
    size, separator = vector_form(key)
    matrix, lists = np.full((len(column), size), np.nan), as_lists(column, separator)
    for row in np.flatnonzero(~is_missing(column) & ~is_missing(lists)).tolist():
        try:
            matrix[row] = np.array(lists.iloc[row], dtype=float).reshape(size)
        except (ValueError, TypeError):
            raise InputError(
                f"Row {column.index[row]}, column {column.name}: {str(column.iloc[row])[:60]!r} is not a list of "
                f"{size} numbers. Mend it, or leave it empty."
            ) from None
    return matrix


def _libfm_values(column: pd.Series, slots: list[Slot]) -> dict[str, pd.Series]:
    """A feature that a line leaves out is 0."""
    numbers = {slot.key: np.zeros(len(column)) for slot in slots if slot.form == "libfm value"}
    others: list[list[str]] = []
    for row, cell in enumerate(as_lists(column, " ")):
        others.append([])
        for feature in map(str, cell if is_several(cell) else ()):
            index, _, value = feature.strip().partition(":")
            try:
                if index in numbers:
                    numbers[index][row] = float(value or 1)
                elif not value or float(value):
                    others[-1].append(coarse_feature(feature.strip()))
            except (ValueError, OverflowError):
                raise InputError(
                    f"Row {column.index[row]}, column {column.name}: {feature!r} is not index:value."
                ) from None
    fields = [slot.name for slot in slots if slot.form == "libfm field"]
    if odd := [row for row, ids in enumerate(others) if fields and len(ids) not in (0, len(fields))]:
        raise InputError(
            f"Row {column.index[odd[0]]}, column {column.name}: it has {len(others[odd[0]])} ids, and the first rows "
            f"have one for each of {len(fields)} fields. Mend it, or train with --types {column.name}=list."
        )
    cells: dict[str, Any] = {name: [ids[place] if ids else "" for ids in others] for place, name in enumerate(fields)}
    cells |= {slot.name: others for slot in slots if slot.form == "libfm"}
    ids = {name: pd.Series(own, column.index, dtype=object) for name, own in cells.items()}
    return ids | {slot.name: pd.Series(numbers[slot.key], column.index) for slot in slots if slot.form == "libfm value"}


def coarse_feature(feature: str) -> str:
    """Turn a libFM feature into an id: a value other than 1 joins its index, rounded to a power of the root of 2."""
    index, _, text = feature.partition(":")
    if (value := float(text or 1)) == 1:
        return index
    return f"{index}:{math.copysign(2 ** (round(2 * math.log2(abs(value))) / 2), value):.3g}"


def _moments(column: pd.Series, zone: str, spelling: str) -> pd.Series:
    """A time with no zone is in that of the training data. A number that spells no date counts from 1970."""
    if column.dtype.kind == "M":
        has_zone = getattr(column.dtype, "tz", None) is not None
        return column if has_zone else column.dt.tz_localize(zone, np.ones(len(column), bool), "shift_forward")
    is_numeric, seconds = pd.api.types.is_numeric_dtype(column), np.full(len(column), np.nan)
    if is_numeric and not (spelling == times.EPOCH or "%" in spelling):
        return column
    is_left = ~is_absent(column)
    if spelling == times.EPOCH:
        seconds, is_left = (
            times.epoch_seconds(column),
            is_left & pd.to_numeric(column, errors="coerce").isna().to_numpy(),
        )
    elif spelling:
        seconds = as_numbers(times.parsed(column, spelling), "").copy()
        seconds[(zone != "UTC") & ~times.has_zone(column)] = np.nan
    is_left &= np.isnan(seconds)
    if len(left := column[is_left]):  # Those in another spelling than the training data's.
        seconds[is_left] = left.astype(object).map({cell: _seconds(cell, zone, left) for cell in left.unique()})
    return pd.Series(seconds, column.index)


def _seconds(cell: Any, zone: str, column: pd.Series) -> float:
    text = str(cell).strip()
    if re.fullmatch(r"-?\d{9,}(\.\d*)?", text):
        return float(text)
    try:
        moment = pd.Timestamp(text)
        if parts := re.match(r"(\d\d?)[-./](\d\d?)[-./]\d", text):
            first, second = map(int, parts.groups())
            moment = moment if max(first, second) > 12 or first == second else None  # type: ignore[assignment]
    except ValueError:
        moment = None
    if moment is None:
        raise InputError(
            f"Row {column.index[(column == cell).to_numpy(dtype=bool, na_value=False)][0]}, column {column.name}: "
            f"{text!r} is no date, or could have the day or the month first. Write it as 2024-01-31."
        )
    if pd.isna(moment):
        return math.nan
    return (moment if moment.tz else moment.tz_localize(zone, True, "shift_forward")).timestamp()


def _durations(column: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(seconds := typed(column)):
        return seconds
    try:
        return pd.to_timedelta(column.where(~is_missing(column)))
    except ValueError as error:
        raise InputError(
            f"Column {column.name}: {error}. Write a duration as 1 days 02:00:00, or in seconds."
        ) from None


def _as_trained_text(column: pd.Series, usual: str) -> pd.Series:
    """Dates that were text in training are categories, and must be spelt as they were then."""
    with warnings.catch_warnings(action="ignore"):
        forms = {guess_datetime_format(usual, dayfirst=first) for first in (False, True)} - {None}
    if re.fullmatch(_ISO_DATE, usual):
        texts = column.astype(object).map(str, na_action="ignore").astype("str")
        return texts.str.removesuffix(" 00:00:00") if len(usual) == 10 else texts.str.replace(" ", usual[10])
    if len(forms) > 1:
        raise InputError(f"Training had {column.name} as text such as {usual!r}. Give it as text in that form.")
    return pd.to_datetime(column).dt.strftime(str(forms.pop())) if forms else column
