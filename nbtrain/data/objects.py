"""Turn an in-memory object into a DataFrame, without importing the library that it came from."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data.values import is_list

NO_TAG = "-1"
"""A word that has no tag, and teaches nothing."""


def decoded(frame: pd.DataFrame, features: Mapping[str, Any], *, label_names: bool = True) -> pd.DataFrame:
    """JSON is parsed, and class numbers become their names. Without `label_names`, those outside lists stay numbers."""
    changed: dict[str, Any] = {}
    for name, feature in features.items():
        if name not in frame.columns:
            continue
        if names := class_names(feature):
            labels = frame[name]
            if label_names:
                changed[name] = labels.map(dict(enumerate(names)))
            elif (labels < 0).any():
                changed[name] = labels.astype("Int64").mask(labels < 0)
        elif decode := _decoder(feature):
            changed[name] = pd.Series([_apply(decode, value) for value in frame[name]], frame.index, dtype=object)
    return frame.assign(**changed) if changed else frame


def class_names(feature: Any) -> list[str] | None:
    return feature.get("names") if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" else None


def _apply(decode: Callable[[Any], Any] | None, value: Any) -> Any:
    is_absent = value is None or (isinstance(value, float) and value != value)
    return None if is_absent else decode(value) if decode else value


def _decoder(feature: Any) -> Callable[[Any], Any] | None:
    if names := class_names(feature):
        return lambda number: names[int(number)] if 0 <= number < len(names) else NO_TAG
    if isinstance(feature, list):
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "Json":
        return json.loads
    if feature.get("_type") in ("List", "LargeList", "Sequence"):
        inner = _decoder(feature["feature"])
        return inner and (lambda items: [_apply(inner, item) for item in items] if is_list(items) else items)
    fields = {key: _decoder(item) for key, item in feature.items()}
    if not any(fields.values()):
        return None
    return lambda struct: {key: _apply(fields.get(key), item) for key, item in struct.items()}


def to_frame(value: Any, name: str, splits: tuple[str, ...] = ("train",)) -> pd.DataFrame:
    if type(value).__name__ == "DatasetDict":
        value = value[choose_split(list(value), splits, name)]
    if type(value).__name__ == "LazyFrame":
        value = value.collect()
    frame = _convert(value, name)
    frame = frame.set_axis(unique_names(frame.columns), axis=1)
    nested = [
        column for column, dtype in frame.dtypes.items() if isinstance(dtype, pd.ArrowDtype) and dtype.type is list
    ]
    return frame.assign(**{str(column): frame[column].astype(object) for column in nested})


def choose_split(available: list[str], wanted: tuple[str, ...], name: str) -> str:
    for split in wanted:
        if split in available:
            return split
    raise InputError(f"{name} has no {wanted[0]} split, only {listing(available)}. Name one of those.")


def unique_names(columns: Any) -> list[str]:
    """Return the column names as trimmed text. A repeat gets a suffix, and an empty name becomes its position."""
    names: dict[str, None] = {}
    for position, column in enumerate(columns):
        base = name = ("" if column is None else str(column).strip()) or str(position)
        repeat = 0
        while name in names:
            repeat += 1
            name = f"{base}.{repeat}"
        names[name] = None
    return list(names)


def from_rows(rows: Any, *, exact: bool = False) -> pd.DataFrame:
    """Build a frame as pandas would build it, except that integers with gaps stay integers: floats would round large
    ids.

    If `exact`, so do integers among decimals.
    """
    frame = pd.DataFrame(rows, dtype=object)
    for position in range(frame.shape[1]):
        column = frame.iloc[:, position]
        kind = pd.api.types.infer_dtype(column.dropna())
        if not ((kind == "integer" and column.isna().any()) or (exact and kind == "mixed-integer-float")):
            frame.isetitem(position, column.infer_objects().array)
    return frame


def _from_arrow(value: Any, name: str) -> Any:
    library = type(value).__module__.partition(".")[0]
    if library == "datasets" and not hasattr(value, "__len__"):
        raise InputError(f"{name} is a stream. Write it to Parquet or JSON Lines files and pass their path.")
    table = (
        value.with_format("arrow")[:] if library == "datasets" else value.to_arrow() if library == "polars" else value
    )
    converted = (
        table.to_pandas(integer_object_nulls=True)
        if type(table).__module__.startswith("pyarrow")
        else value.to_pandas()
    )
    return decoded(converted, value.features.to_dict()) if library == "datasets" else converted


def _convert(value: Any, name: str) -> pd.DataFrame:
    if hasattr(value, "to_pandas") and not isinstance(value, pd.DataFrame | pd.Series):
        value = _from_arrow(value, name)
    if isinstance(value, pd.DataFrame):
        return value
    if isinstance(value, pd.Series):
        return value.to_frame("0" if value.name is None else value.name)
    try:
        if isinstance(value, Mapping):
            return from_rows(dict(value))
        if hasattr(value, "__iter__") and not isinstance(value, bytes | set):
            return _from_items(value.tolist() if isinstance(value, np.ndarray) else list(value))
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} cannot be read as a table: {error}.") from None
    raise InputError(f"{name} is a {type(value).__name__}. Pass a DataFrame, a list, a data set or a path.")


def _from_items(items: list[Any]) -> pd.DataFrame:
    nested = [isinstance(item, Mapping | list | tuple) for item in items]
    if any(nested) and not all(nested):
        raise ValueError(f"item {nested.index(not nested[0])} has another shape than item 0")
    return from_rows(items) if items else pd.DataFrame({0: []})
