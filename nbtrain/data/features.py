"""What `datasets` declares about a column, applied to the values that Arrow holds for it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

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
