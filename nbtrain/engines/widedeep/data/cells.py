"""From a column's cells to its slots' values. Training, `predict` and the playground all come through here."""

import json
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from nbtrain.core.errors import InputError
from nbtrain.data.columns import field_values, fields_of, spread
from nbtrain.data.values import is_missing, is_nested, is_several, list_separator, parse_list, typed
from nbtrain.engines.widedeep.data.schema import Slot

MOST_NUMBERS = 1024
"""Of a vector, or among a libFM file's features. Each is a slot."""
_ISO_DATE = r"\d{4}-\d\d-\d\d([T ].*)?"
_FIRST_EPOCH_SECOND = 1e8


def slots_of(column: pd.Series, *, is_libfm: bool, forced: str | None) -> list[Slot]:
    """Return the slots that a column gives, with their forms. Their kinds and buckets are still to be found."""
    name, sample = str(column.name), spread(column)

    def slot(form: str = "", key: str = "", own_name: str = "", kind: str = "") -> Slot:
        return Slot(own_name or name, kind, True, True, form=form, key=key, column=name if own_name else "")

    if is_libfm:
        numeric, has_others = _libfm_numbers(column, forced)
        numbers = [slot("libfm value", index, f"{name}[{index}]", "number") for index in numeric]
        return [*([slot("libfm")] if has_others else []), *numbers]
    if pd.api.types.infer_dtype(sample) in ("datetime64", "timedelta64") and forced != "category":
        return [slot("duration") if column.dtype.kind == "m" else slot("date", str(getattr(column.dtype, "tz", "UTC")))]
    if pd.api.types.infer_dtype(sample) == "string" and not sample.str.contains(r"[\[|#;^, ]").any():
        return [slot("text")]  # The usual case, and the tests below take time.
    if any(isinstance(cell, Mapping) for cell in sample):
        return [slot("field", path.removeprefix(f"{name}."), path) for path in fields_of(sample) if path != name]
    if any(map(is_nested, sample)):
        return []
    separator = _separator(sample) if forced != "category" else None
    lists = as_lists(sample, separator or "")
    if forced != "category" and (width := _vector_width(lists, name, forced)):
        return [
            slot("vector", f"{place}/{width}{separator or ''}", f"{name}[{place}]", "number") for place in range(width)
        ]
    if separator is not None or any(map(is_several, sample)):
        return [slot("list", separator or "")]
    return [slot("text" if pd.api.types.infer_dtype(sample) in ("string", "date") else "")]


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
        else:
            values |= {slot.name: _values(column, slot) for slot in own}
    return {name: column.rename(name) for name, column in values.items()}


def starter(slots: list[Slot]) -> str:
    """Return a typical cell of the column that these slots read, as a person would type it."""
    if slots[0].form == "vector":
        return f"[{', '.join(f'{float(slot.usual or 0):.4g}' for slot in slots)}]"
    if slots[0].form.startswith("libfm"):
        return " ".join(slot.usual if slot.form == "libfm" else f"{slot.key}:{slot.usual}" for slot in slots).strip()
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
    if slot.form == "date" or (may_hold_dates(slot) and spread(column).astype(str).str.fullmatch(_ISO_DATE).any()):
        return _moments(column, slot.key or "UTC")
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


def may_hold_dates(slot: Slot) -> bool:
    """A model from before slots had forms knows its dates only by the size of their seconds."""
    return slot.form != "text" and slot.kind == "number" and min(slot.edges, default=0) > _FIRST_EPOCH_SECOND


def vector_form(key: str) -> tuple[int, str]:
    """Return a vector's size and separator, from any of its slots' keys."""
    size, separator = re.fullmatch(r"\d+/(\d+)(.*)", key).groups()  # type: ignore[union-attr]
    return int(size), separator


def _object(text: str) -> Any:
    return next(iter(parse_list(f"[{text}]") or ()), None)


def as_lists(column: pd.Series, separator: str) -> pd.Series:
    """Text in square brackets is a list, and so is text with the separator."""

    def items(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        if (text := cell.strip()).startswith("[") and text.endswith("]"):
            inside = text[1:-1].strip()
            if "'" in inside or '"' in inside:
                return cell if (parsed := parse_list(text)) is None else parsed
            return inside.split("," if "," in inside else None)  # NumPy prints no commas.
        return text.split(separator if separator != " " else None) if separator else cell

    return pd.Series([items(cell) for cell in column.tolist()], column.index, dtype=object, name=column.name)


def _separator(sample: pd.Series) -> str | None:
    """Return the separator: empty for lists in square brackets, and None unless cells are text with several values."""
    if pd.api.types.infer_dtype(sample) != "string" or pd.api.types.is_numeric_dtype(typed(sample)):
        return None
    cells = pd.Series(sample.str.strip().unique(), dtype="str")
    if cells.str.fullmatch(r"(?s)\[.*\]").mean() > 0.9:
        return ""
    for separator in "|;, ":
        number = r"-?\d+\.\d+([eE][+-]?\d+)?" if separator != " " else r"-?\d+(\.\d+)?([eE][+-]?\d+)?"
        is_list_of_numbers = cells.str.fullmatch(rf"{number}({re.escape(separator)} ?{number})*")
        is_grouped = cells.str.fullmatch(r"\d{1,3}( \d{3})*").all() and cells.str.count(" ").max() < 3
        if is_list_of_numbers.all() and cells.str.contains(separator, regex=False).any() and not is_grouped:
            return separator
    if cells.str.fullmatch(r"\D{0,4}\d{1,3}(,\d{3})*([.,]\d+)?\s?\D{0,5}").all():
        return list_separator(cells, "|#;^")
    parts = {part for cell in cells for part in cell.split("|")}
    has_bars = cells.str.contains("|", regex=False).mean() > 0.1 and len(parts) < len(cells)
    return "|" if has_bars else list_separator(cells, "|#;^,")


def _vector_width(lists: pd.Series, name: str, forced: str | None) -> int | None:
    """Lists of one length hold quantities if some have decimals, or if the user says so."""
    if not len(lists) or not all(map(is_several, lists)) or len(widths := set(map(len, lists)) - {0}) != 1:
        return None
    numbers = pd.to_numeric(lists.iloc[:200].explode().dropna(), errors="coerce")
    if numbers.isna().mean() > 0.1 or (forced != "number" and (numbers.dropna() % 1 == 0).all()):
        return None
    if (width := widths.pop()) > MOST_NUMBERS:
        raise InputError(
            f"{name} holds vectors of {width:,} numbers, and up to {MOST_NUMBERS:,} are read. Reduce or --ignore it."
        )
    return int(width)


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


def _libfm_numbers(column: pd.Series, forced: str | None) -> tuple[list[str], bool]:
    """Return the indexes whose values vary, and whether there are others. Too many are the weights of words or ids."""
    values: defaultdict[str, set[str]] = defaultdict(set)
    rows: Counter[str] = Counter()
    for feature in column.explode().dropna():
        index, _, value = feature.partition(":")
        values[index].add(value)
        rows[index] += 1
    numeric = [index for index in values if len(values[index]) > 2 and rows[index] > len(column) / 20]
    numeric = [] if forced == "category" or len(numeric) > MOST_NUMBERS else numeric
    return sorted(numeric, key=lambda index: (len(index), index)), len(numeric) < len(values)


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
    return {
        slot.name: pd.Series(others, column.index, dtype=object)
        if slot.form == "libfm"
        else pd.Series(numbers[slot.key], column.index)
        for slot in slots
    }


def coarse_feature(feature: str) -> str:
    """Turn a libFM feature into an id: a value other than 1 joins its index, rounded to a power of the root of 2."""
    index, _, text = feature.partition(":")
    if (value := float(text or 1)) == 1:
        return index
    return f"{index}:{math.copysign(2 ** (round(2 * math.log2(abs(value))) / 2), value):.3g}"


def _moments(column: pd.Series, zone: str) -> pd.Series:
    """A time with no zone is in that of the training data. A number is seconds since 1970."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    if column.dtype.kind == "M":
        has_zone = getattr(column.dtype, "tz", None) is not None
        return column if has_zone else column.dt.tz_localize(zone, np.ones(len(column), bool), "shift_forward")
    present = column.where(~is_missing(column))
    seconds = {cell: _seconds(cell, zone, present) for cell in present.dropna().unique()}
    return present.astype(object).map(seconds).astype(float)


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
