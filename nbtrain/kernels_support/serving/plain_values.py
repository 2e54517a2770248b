"""A model's answer as JSON. One from another machine must not be a pickle, which could execute code here."""

import base64
import io
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.data import snapshots


def encoded(value: Any) -> Any:
    """Raise TypeError for anything but frames, arrays and what JSON has."""
    match value:
        case np.generic():
            return encoded(value.item())
        case None | bool() | int() | float() | str():
            return value
        case list():
            return list(map(encoded, value))
        case tuple():
            return {"tuple": list(map(encoded, value))}
        case dict():
            return {"dict": [[encoded(key), encoded(item)] for key, item in value.items()]}
        case bytes():
            return {"bytes": base64.b64encode(value).decode()}
        case np.ndarray() if value.dtype != object:
            np.save(buffer := io.BytesIO(), value, allow_pickle=False)
            return {"array": encoded(buffer.getvalue())}
        case np.ndarray():
            return {"objects": encoded(value.tolist())}
        case pd.DataFrame():
            # Parquet would turn a cell's array into a list, and infer a column's type anew.
            objects = {name: column.to_numpy() for name, column in value.items() if column.dtype == object}
            typed = snapshots.to_bytes(value.drop(columns=list(objects)))
            return {"frame": encoded([typed, objects, list(value.columns), value.attrs])}
    return {"cell": snapshots.to_json(value)} if pd.api.types.is_scalar(value) else _refuse(value)


def _refuse(value: Any) -> None:
    raise TypeError(f"A {type(value).__name__} is not plain data.")


def decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(decoded, value))
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "cell":
        return snapshots.from_json(content)
    if kind == "bytes":
        return base64.b64decode(content)
    parts = decoded(content)
    if kind == "array":
        return np.load(io.BytesIO(parts), allow_pickle=False)
    if kind == "objects":
        return pd.Series(parts, dtype=object).to_numpy()
    return _frame(*parts) if kind == "frame" else {"tuple": tuple, "dict": dict}[kind](parts)


def _frame(typed: bytes, objects: dict[Any, np.ndarray], names: list[Any], attrs: dict[Any, Any]) -> pd.DataFrame:
    frame = snapshots.load(io.BytesIO(typed))
    for name, cells in objects.items():
        frame[str(name)] = pd.Series(cells, frame.index, dtype=object)
    frame = frame[list(map(str, names))].set_axis(names, axis=1)
    frame.attrs = attrs
    return frame
