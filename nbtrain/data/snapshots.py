"""Store any DataFrame as Parquet and read it back with its index and its values' types, without pickle."""

import datetime
import decimal
import io
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from nbtrain.core.files import write_bytes

_METADATA = b"nbtrain"
_PARSERS: dict[str, Any] = {
    "timestamp": pd.Timestamp,
    "date": datetime.date.fromisoformat,
    "decimal": decimal.Decimal,
    "bytes": bytes.fromhex,
    "interval": lambda parts: pd.Interval(from_json(parts[0]), from_json(parts[1]), parts[2]),
    "tuple": lambda items: tuple(map(from_json, items)),
    "dict": lambda items: {key: from_json(item) for key, item in items.items()},
}


def to_json(value: Any) -> Any:
    """Return a JSON value from which `from_json` gives the value back. Objects of unknown types become their text."""
    if isinstance(value, np.generic | np.ndarray):
        value = pd.Timestamp(value) if isinstance(value, np.datetime64) else value.tolist()
    if value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and math.isnan(value)):
        return None
    match value:
        case bool() | int() | float() | str():
            return value
        case list():
            return [to_json(item) for item in value]
        case set() | frozenset():
            return sorted(map(to_json, value), key=str)
        case tuple():
            return {"tuple": [to_json(item) for item in value]}
        case dict():
            return {"dict": {str(key): to_json(item) for key, item in value.items()}}
        case datetime.datetime():
            return {"timestamp": value.isoformat()}
        case datetime.date():
            return {"date": value.isoformat()}
        case decimal.Decimal():
            return {"decimal": str(value)}
        case bytes():
            return {"bytes": value.hex()}
        case pd.Interval():
            return {"interval": [to_json(value.left), to_json(value.right), value.closed]}
    # The default repr holds an address, which would make the same data look new in every kernel.
    return f"<{type(value).__name__}>" if " at 0x" in (text := str(value)) else text


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        ((tag, content),) = value.items()
        return _PARSERS[tag](content)
    return [from_json(item) for item in value] if isinstance(value, list) else value


def to_bytes(frame: pd.DataFrame) -> bytes:
    """Equal frames give equal bytes, so these also serve to identify the data."""
    levels = {f"__index_{level}__": frame.index.get_level_values(level) for level in range(frame.index.nlevels)}
    arrays, encoded = {}, []
    for name, values in {**{str(name): column for name, column in frame.items()}, **levels}.items():
        if (array := _as_arrow(values)) is None:
            array = pa.array([json.dumps(to_json(value)) for value in values], pa.string())
            encoded.append(name)
        arrays[name] = array
    described = {"encoded": encoded, "index": list(levels), "index_names": to_json(list(frame.index.names))}
    sink = io.BytesIO()
    pq.write_table(pa.table(arrays, metadata={_METADATA: json.dumps(described)}), sink)
    return sink.getvalue()


def _as_arrow(values: Any) -> Any:
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    if values.dtype == object and pd.api.types.infer_dtype(values) not in (
        "string",
        "integer",
        "floating",
        "boolean",
        "bytes",
    ):
        return None
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        return None
    return None if isinstance(array.type, pa.BaseExtensionType) else array


def save(frame: pd.DataFrame, path: Path) -> None:
    write_bytes(path, to_bytes(frame))


def is_snapshot(path: Path) -> bool:
    return _METADATA in (pq.read_schema(path).metadata or {})


def load(path: Path | io.BytesIO) -> pd.DataFrame:
    table = pq.read_table(path)
    described = json.loads(table.schema.metadata[_METADATA])
    frame: pd.DataFrame = table.to_pandas(integer_object_nulls=True)
    for name in described["encoded"]:
        frame[name] = pd.Series([from_json(json.loads(text)) for text in frame[name]], dtype=object)
    return frame.set_index(described["index"]).rename_axis(from_json(described["index_names"]))
