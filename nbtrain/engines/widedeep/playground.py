"""The row that a playground opens on, the values that it offers, and its answer."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.core.text import figure
from nbtrain.data.split import sample_positions
from nbtrain.data.values import as_numbers, is_several
from nbtrain.engines.widedeep.data.cells import as_lists, as_text, slot_values, starter
from nbtrain.engines.widedeep.data.schema import Schema, Slot

_ROWS, _CHOICES = 2000, 20
_HINTS = {"date": "A date, as 2024-01-31 14:30", "list": "A list, as [a, b]", "duration": "As 1 days 02:00:00"}


def setup(schema: Schema, rows: pd.DataFrame | None) -> dict[str, Any]:
    """Without `rows`, as in an export, each field starts at a made-up value."""
    slots = [[slot for slot in schema.slots if slot.source == name] for name in schema.inputs]
    values, choices = list(map(starter, slots)), [list[str]() for _ in slots]
    if rows is not None:
        rows = rows.iloc[sample_positions(len(rows), _ROWS, 0)].reset_index(drop=True)
        columns = slot_values(rows, schema.slots)
        oddness = sum(_oddness(slot, columns[slot.name]) for own in slots for slot in own)
        typical = int(np.argmin(oddness))
        values = [_typed(rows[name].iloc[typical], own[0]) for name, own in zip(schema.inputs, slots, strict=True)]
        choices = [_common(columns[own[0].name]) if own[0].kind == "category" and not own[1:] else [] for own in slots]
    hints = [_HINTS.get(own[0].form, "") for own in slots]
    return {"mode": "predict", "fields": schema.inputs, "values": values, "choices": choices, "hints": hints}


def _oddness(slot: Slot, column: pd.Series) -> np.ndarray:
    """From 0 for the median or the commonest value, to 1."""
    if slot.kind == "number":
        numbers = pd.Series(as_numbers(column, "Mend it"))
        below, upto = ((numbers.rank(method=way) - (way == "min")) / numbers.count() for way in ("min", "max"))
        away = pd.Series(np.maximum(below - 0.5, 0.5 - upto))
        return np.asarray(2 * away.clip(0).fillna(0.5 - numbers.isna().mean() / 2))
    texts = column.map(str)
    counts = texts.map(texts.value_counts()).fillna(0).to_numpy(float)
    return np.asarray(1 - counts / max(counts.max(), 1))


def _typed(cell: Any, slot: Slot) -> str:
    if isinstance(cell, Mapping):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if not is_several(cell):
        return as_text(cell).strip()
    items = [as_text(item) for item in cell]
    if slot.form.startswith("libfm"):
        return " ".join(items)
    is_plain = not any(re.search(r"""[,'"\s]""", item) for item in items)
    return f"[{', '.join(items)}]" if is_plain else json.dumps(items, ensure_ascii=False)


def _common(column: pd.Series) -> list[str]:
    texts = column.astype(object).explode().map(as_text).str.strip()
    return list(map(str, texts[texts != ""].value_counts().index[:_CHOICES]))


def answer(schema: Schema, texts: list[str], predict: Callable[[pd.DataFrame], pd.DataFrame]) -> dict[str, Any]:
    """A field in square brackets is a list."""
    as_typed = {slot.source for slot in schema.slots if slot.form not in ("", "text")}
    row = [
        text if name in as_typed else as_lists(pd.Series([text]), "")[0]
        for name, text in zip(schema.inputs, texts, strict=True)
    ]
    try:
        *outputs, unseen = predict(pd.DataFrame([row], columns=schema.inputs)).iloc[0]
    except InputError as error:  # A form has no rows, and its user is not training.
        message = re.sub(r"^(Row 0, c|C)olumn ", "", str(error))
        raise InputError(re.sub(r" Mend it.*", "", message)) from None
    said, bars = [], []
    for target, value in zip(schema.targets, map(float, outputs), strict=True):
        said.append(
            f"{value:.1%} that {target.label} is {target.labels.names[1]}"
            if target.classes
            else f"{target.label} is {figure(value)}"
        )
        bars += [[target.label if schema.targets[1:] else "probability", value]] if target.classes else []
    return {"headline": "; ".join(said), "bars": [[*bars, ["unseen values", float(unseen)]]]}
