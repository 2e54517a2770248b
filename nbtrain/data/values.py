"""What the values in a column mean: numbers, text, or nothing."""

from typing import Any

import numpy as np
import pandas as pd

# Missing only among numbers. Among words, "NA" may be North America and "null" a verdict.
_NO_NUMBER = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
# No leading zeros and at most 18 digits: anything else is a code, and must stay exact.
_INTEGER = r"[+-]?(?:0|[1-9]\d{0,17})"
_DECIMAL = r"[+-]?(?:(?:0|[1-9]\d{0,17})(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
_DECIMAL_COMMA = r"[+-]?\d{1,17}(?:,\d+)?"
_THOUSANDS = r"[+-]?[1-9]\d{0,2}(?:,\d{3})*"


def with_types(frame: pd.DataFrame) -> pd.DataFrame:
    """Give columns of text their evident types, as a whole and never value by value."""
    return pd.DataFrame({name: typed(column) for name, column in frame.items()}, index=frame.index)


def typed(column: pd.Series) -> pd.Series:
    if pd.api.types.infer_dtype(column) != "string":
        return column
    # The head rules out prose quickly. The whole column then has to agree.
    if len(column) > 200 and _convert(column.iloc[:200]) is None:
        return column
    converted = _convert(column)
    return column if converted is None or converted.isna().all() else converted


def _convert(column: pd.Series) -> pd.Series | None:
    trimmed = column.fillna("").str.strip()
    folded = trimmed.str.lower()
    missing = folded.isin(_NO_NUMBER)
    present = trimmed[~missing]
    if present.str.fullmatch(_INTEGER).all():
        integers = trimmed.where(~missing, "0").astype("int64")
        return integers.astype("Int64").mask(missing) if missing.any() else integers
    if present.str.fullmatch(_DECIMAL).all():
        return trimmed.where(~missing, "nan").astype("float64")
    if present.str.fullmatch(_DECIMAL_COMMA).all() and present.str.contains(",").any():
        # 1,234 could be either. It stays text unless another value settles it.
        if not present[present.str.contains(",")].str.fullmatch(_THOUSANDS).all():
            return trimmed.where(~missing, "nan").str.replace(",", ".").astype("float64")
    elif folded[~missing].isin(("true", "false")).all():
        return (folded == "true").astype("boolean").mask(missing) if missing.any() else folded == "true"
    return None


def is_missing(column: pd.Series) -> np.ndarray:
    """True for nulls, blank text and empty lists."""
    if pd.api.types.is_numeric_dtype(column):
        return column.isna().to_numpy()
    if pd.api.types.infer_dtype(column) == "string":
        return (column.isna() | (column.str.strip() == "")).to_numpy(dtype=bool, na_value=True)
    return column.isna().to_numpy() | np.array([_is_blank(value) for value in column], dtype=bool)


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else is_list(value) and len(value) == 0


def is_list(value: Any) -> bool:
    return isinstance(value, list | np.ndarray)


def as_texts(column: pd.Series) -> list[str]:
    return [value if isinstance(value, str) else str(value) for value in column.tolist()]
