"""What the values in a column mean: numbers, text, or nothing."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from nbtrain.core.errors import InputError, UnknownLayout

SPREADSHEET_ERRORS = (
    *("#N/A", "#NAME?", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"),
    *("#NV", "#WERT!", "#BEZUG!", "#VALEUR!", "#NOM?", "#N/D", "#¡VALOR!", "#¡DIV/0!", "#¡REF!", "#¿NOMBRE?"),
)
# Missing only among numbers. Among words, "NA" may be North America and "null" a verdict.
NO_NUMBER = (
    "",
    "na",
    "n/a",
    "nan",
    "null",
    "none",
    "?",
    "-",
    "nat",
    "0000-00-00",
    "0000-00-00 00:00:00",
    *map(str.lower, SPREADSHEET_ERRORS),
)
# No leading zeros and at most 18 digits: anything else is a code, and must stay exact.
_INTEGER = r"[+-]?(?:0|[1-9]\d{0,17})"
_DECIMAL = r"[+-]?(?:(?:0|[1-9]\d{0,17})(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
_DECIMAL_COMMA = r"[+-]?\d{1,17}(?:,\d+)?"
_THOUSANDS = r"[+-]?[1-9]\d{0,2}(?:,\d{3})*"
_STRING_OR_DICT_END = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\})(\s+(?=["'{]))?""")


def typed(column: pd.Series) -> pd.Series:
    """Return a column of text in its evident type, as a whole and never value by value."""
    if pd.api.types.infer_dtype(column) != "string":
        return column
    # The head rules out prose quickly. The whole column then has to agree.
    if len(column) > 200 and _convert(column.iloc[:200]) is None:
        return column
    if (converted := _convert(column)) is None or converted.isna().all():
        return column
    return converted


def _convert(column: pd.Series) -> pd.Series | None:
    trimmed = column.fillna("").str.strip()
    folded = trimmed.str.lower()
    missing = folded.isin(NO_NUMBER)
    present = trimmed[~missing]
    if present.str.fullmatch(_INTEGER).all():
        integers = trimmed.where(~missing, "0").astype("int64")
        return integers.astype("Int64").mask(missing) if missing.any() else integers
    if present.str.fullmatch(_DECIMAL).all():
        numbers = trimmed.where(~missing, "nan").astype("float64")
        # 1.1 beside 1.10 are codes, which would fall together as numbers.
        are_codes = present.str.fullmatch(r"\d+\.[1-9]\d?").all() and numbers.nunique() < present.nunique()
        return None if are_codes else numbers
    if present.str.fullmatch(_DECIMAL_COMMA).all() and present.str.contains(",").any():
        # 1,234 could be either. It stays text unless another value settles it.
        if not present[present.str.contains(",")].str.fullmatch(_THOUSANDS).all():
            return trimmed.where(~missing, "nan").str.replace(",", ".").astype("float64")
    elif folded[~missing].isin(("true", "false")).all():
        return (folded == "true").astype("boolean").mask(missing) if missing.any() else folded == "true"
    return _grouped_numbers(present, trimmed.where(~missing, "nan"))


def _grouped_numbers(present: pd.Series, whole: pd.Series) -> pd.Series | None:
    """Read numbers such as 1,234.5 or 1.234,5 or 1 234,5, perhaps with a currency sign.

    Some value must show the decimal mark.
    """
    for groups, mark in ((", \u00a0\u202f'", "."), (". \u00a0\u202f'", ",")):
        number, padding = with_mark(mark)
        settles = rf"[{mark}](?:\d{{1,2}}|\d{{4,}})(?:\D|$)|[{groups}]\d{{3}}[{mark}]"
        if not (present.str.fullmatch(number).all() and present.str.contains(settles).any()):
            continue
        if present.str.contains(padding).any() and present.str.extract("([$€£¥])")[0].nunique() < 2:
            return whole.str.replace(padding, "", regex=True).str.replace(mark, ".").astype("float64")
    return None


def with_mark(mark: str) -> tuple[str, str]:
    """Return the pattern of a number with this decimal mark, and that of the characters in it that say nothing."""
    groups = ("." if mark == "," else ",") + " \u00a0\u202f'"
    digits = rf"(?:[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+|\d{{1,17}})(?:[{mark}]\d+)?"
    return rf"[+-]?[$€£¥]?{digits}(?: ?[$€£¥])?", f"[{groups}$€£¥]"


def as_numbers(column: pd.Series, advice: str, mark: str = "") -> np.ndarray:
    """Return the values as floats, with NaN for what is missing. Anything else is an error that ends with `advice`.

    `mark` is the decimal mark, if that is known from other rows. ".," says that points part the thousands too.
    """
    if mark and pd.api.types.infer_dtype(column) == "string":
        (number, padding), texts = with_mark(mark[-1]), column.str.strip()
        is_meant = mark != "," or texts.str.contains(",", regex=False).any()
        if is_meant and (texts.str.fullmatch(number).to_numpy(bool, na_value=False) | is_absent(column)).all():
            column = texts.str.replace(padding, "", regex=True).str.replace(",", ".")
    if column.dtype.kind in "mM":
        spans = (
            column
            if column.dtype.kind == "m"
            else pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
        )
        return np.asarray(spans.dt.total_seconds(), dtype=np.float64)
    if not pd.api.types.is_numeric_dtype(column):
        try:  # Much the quickest way, for the usual text of plain numbers and empty fields.
            texts = pa.array(column, pa.large_string(), from_pandas=True)
            return np.asarray(pc.if_else(pc.equal(texts, ""), None, texts).cast(pa.float64()))
        except pa.ArrowException:
            column = typed(column.where(column.isna(), column.astype(str)).astype(object))
    numbers = pd.to_numeric(column, errors="coerce").to_numpy(dtype=np.float64, na_value=np.nan)
    if not pd.api.types.is_numeric_dtype(column):
        words = column[np.isnan(numbers) & ~is_missing(column)]
        if len(bad := words[~words.astype(str).str.strip().str.lower().isin(NO_NUMBER)]):
            raise InputError(f"Row {bad.index[0]}, column {column.name}: {bad.iloc[0]!r} is not a number. {advice}.")
    return numbers


def is_missing(column: pd.Series) -> np.ndarray:
    """Return True for nulls, blank text, spreadsheet errors and empty lists."""
    return is_blank(column, ("", *SPREADSHEET_ERRORS))


def is_absent(column: pd.Series) -> np.ndarray:
    """Return True also for NA, null and the like, which stand for nothing among numbers or times."""
    if pd.api.types.infer_dtype(column) != "string":
        return is_missing(column)
    return (column.isna() | column.str.strip().str.lower().isin(NO_NUMBER)).to_numpy(dtype=bool, na_value=True)


def is_blank(column: pd.Series, blanks: tuple[str, ...] = ("",)) -> np.ndarray:
    """Return True for nulls, empty lists, and text that is among `blanks` once it is trimmed."""
    if pd.api.types.is_numeric_dtype(column):
        return column.isna().to_numpy()
    if pd.api.types.infer_dtype(column) == "string":
        return (column.isna() | column.str.strip().isin(blanks)).to_numpy(dtype=bool, na_value=True)
    empty = [
        value.strip() in blanks if isinstance(value, str) else is_list(value) and not len(value) for value in column
    ]
    return column.isna().to_numpy() | np.array(empty, dtype=bool)


def is_list(value: Any) -> bool:
    return isinstance(value, list | np.ndarray)


def is_several(value: Any) -> bool:
    return isinstance(value, list | np.ndarray | tuple | set)


def is_nested(value: Any) -> bool:
    """Say whether a value is an object, or a list of anything but plain values."""
    return isinstance(value, Mapping) or (
        is_several(value) and any(isinstance(item, Mapping) or is_several(item) for item in value)
    )


def as_texts(column: pd.Series) -> list[str]:
    """Return the cells as texts for a model to read.

    A list of words is joined by spaces, and anything more nested is refused.
    """
    values = column.tolist()
    for index, value in zip(column.index, values, strict=True) if column.dtype == object else ():
        if not isinstance(value, str) and is_nested(value):
            inner = next(iter(leaves(value, str(column.name))))
            advice = f" Name one of its fields, such as {inner}." if inner != column.name else ""
            raise UnknownLayout(f"Row {index}, column {column.name} holds objects or lists, and no plain text.{advice}")
    return [value if isinstance(value, str) else _as_text(value) for value in values]


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return " ".join(map(_as_text, value)) if is_several(value) else str(value)


def printed(column: pd.Series) -> list[str]:
    """Return the cells as texts for telling values apart, whatever they are."""
    return [str(value) for value in column.tolist()]


def leaves(value: Any, path: str) -> dict[str, None]:
    """Return the fields in a value, in order, as `path.a.b`. A list's items count as the list."""
    found: dict[str, None] = {}
    if isinstance(value, Mapping):
        for key, item in value.items():
            if item is not None:
                found |= leaves(item, f"{path}.{key}" if path else str(key))
    elif is_several(value):
        for item in value if is_nested(value) else ():
            found |= leaves(item, path)
    return found or {path: None}


def list_separator(texts: Iterable[str], separators: str = "|#;,") -> str | None:
    """Return what joins values in these cells. Its parts must also occur alone, or elsewhere in other cells."""
    cells = {text.strip() for text in texts}
    for separator in separators:
        split = [[part.strip() for part in cell.split(separator)] for cell in cells if separator in cell]
        joined = [parts for parts in split if all(parts)]
        first, later = {parts[0] for parts in joined}, {part for parts in joined for part in parts[1:]}
        # Commas and semicolons also occur in plain names, so they need more evidence.
        if len((first | later) & (cells | (first & later))) > (len(first | later) / 2 if separator in ",;" else 0):
            return separator
    return None


def parse_list(text: str) -> list[Any] | None:
    """Return a list as a CSV file holds it: in JSON, or as Python or NumPy print one. None for any other text."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    # NumPy leaves out the commas, and Python would then join neighbouring strings into one.
    with_commas = _STRING_OR_DICT_END.sub(lambda match: match[1] + "," * bool(match[2]), text)
    for parse, source in ((json.loads, text), (ast.literal_eval, with_commas)):
        with suppress(ValueError, SyntaxError, RecursionError, TypeError), warnings.catch_warnings(action="ignore"):
            return value if isinstance(value := parse(source), list) else None
    return None


def as_lists(column: pd.Series, separator: str) -> pd.Series:
    """Return text in square brackets as a list, and text with the separator too."""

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


def as_plain(value: Any) -> Any:
    """Return the value as JSON would have it, whatever the file's format: lists for arrays, and None for a gap."""
    if isinstance(value, Mapping):
        return {key: as_plain(item) for key, item in value.items()}
    if is_list(value):
        return [as_plain(item) for item in (value.tolist() if isinstance(value, np.ndarray) else value)]
    return None if pd.isna(value) is True else value


def weights_of(column: pd.Series, *, is_whole: bool = True) -> np.ndarray:
    advice = "--weight takes a number of 0 or more in every row"
    weights = as_numbers(column, advice)
    if len(bad := column[~(np.isfinite(weights) & (weights >= 0))]):
        raise InputError(f"Row {bad.index[0]}, column {column.name}: {bad.iloc[0]} is no weight. {advice}.")
    if is_whole and len(weights) and not weights.any():
        raise InputError(f"Every weight in {column.name} is 0, so nothing would be learned. Check --weight.")
    return weights
