"""Fields inside a table's cells, by names such as a.b, and those that nothing reads."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from nbtrain.data.tables.marks import discarded
from nbtrain.data.tables.table import Table
from nbtrain.data.values import is_nested, is_several, leaves

_MOST_FIELDS = 200


def fields_of(column: pd.Series) -> list[str]:
    """A column whose keys are themselves data is one field."""
    name, found = str(column.name), dict[str, None]()
    for value in column.tolist() if column.dtype == object else ():
        if not isinstance(value, str) and is_nested(value):
            found |= leaves(value, name)
            if len(found) > _MOST_FIELDS:
                return [name]
    return [field for field in found if field != name] or [name]


def unused_fields(table: Table, used: Iterable[str | None]) -> list[str]:
    """`used` are columns or nested fields, each with all that it holds."""
    read = {*filter(None, used), *discarded(table.frame)}
    inside = tuple(f"{name}." for name in read)
    unused = [
        field
        for name, column in table.frame.items()
        if name not in read
        for field in fields_of(column)
        if field == name or not (field in read or field.startswith(inside))
    ]
    return list(dict.fromkeys([*unused, *table.declared.skipped]))


def field_values(column: pd.Series, path: str) -> pd.Series:
    """What each of a column's objects holds at a.b, or None. A list of objects gives a list."""

    def find(value: Any, keys: list[str]) -> Any:
        if keys and is_several(value):
            return [find(item, keys) for item in value]
        return value if not keys else find(value.get(keys[0]), keys[1:]) if isinstance(value, Mapping) else None

    return pd.Series(
        [find(value, path.split(".")) for value in column.tolist()],
        column.index,
        dtype=object,
        name=f"{column.name}.{path}",
    )


def with_fields(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """With a column for each of these names that is a field of another column's objects."""
    for name in names:
        outer, _, path = name.partition(".")
        if path and name not in frame.columns and outer in frame.columns and frame[outer].dtype == object:
            values = field_values(frame[outer], path)
            frame = frame.assign(**{name: values.infer_objects().array}) if values.notna().any() else frame
    return frame
