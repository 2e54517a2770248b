"""What the SavedModel's inputs are called, and a table's cells as it takes them. This needs no TensorFlow."""

import json
import re
from typing import Any

import pandas as pd

from nbtrain.data.values import is_several
from nbtrain.engines.widedeep.data.cells import TIME_FORMS, as_text, slot_values
from nbtrain.engines.widedeep.data.schema import Schema, Slot


def column_of(slot: Slot) -> str:
    """A graph cannot read JSON objects, so each of their fields is a column of its own."""
    return slot.name if slot.form == "field" else slot.source


def input_names(schema: Schema) -> dict[str, str]:
    """Return each column's input. TensorFlow would silently rename one that is not a lower-case identifier."""
    columns = dict.fromkeys(column_of(slot) for slot in schema.slots if slot.kind != "cross")
    wanted = {column: re.sub(r"[^a-z0-9]+", "_", column.lower()).strip("_") for column in columns}
    names = {column: column for column in columns if re.fullmatch(r"[a-z][a-z0-9_]*", column) and column != "self"}
    for column in [column for column in columns if column not in names]:
        name = wanted[column] if wanted[column][:1].isalpha() else f"column_{wanted[column]}".rstrip("_")
        while name in (*names.values(), "self"):
            name += "_"
        names[column] = name
    return {column: names[column] for column in columns}


def numeric_columns(schema: Schema) -> list[str]:
    """Return the columns that hold one number or time each."""
    slots = (one for one in schema.slots if one.form in TIME_FORMS or (one.kind == "number" and not holds_several(one)))
    return list(dict.fromkeys(map(column_of, slots)))


def holds_several(slot: Slot) -> bool:
    return slot.form == "vector" or slot.form.startswith("libfm")


def text_rows(chunk: pd.DataFrame, schema: Schema) -> list[dict[str, str]]:
    """Return each row as a CSV file would hold it."""
    fields = slot_values(chunk, [slot for slot in schema.slots if slot.form == "field"])
    columns = {name: (fields[name] if name in fields else chunk[name]).tolist() for name in input_names(schema)}
    return [dict(zip(columns, map(_text, row), strict=True)) for row in zip(*columns.values(), strict=True)]


def _text(cell: Any) -> str:
    return json.dumps([as_text(item) for item in cell], ensure_ascii=False) if is_several(cell) else as_text(cell)


def output_names(schema: Schema) -> list[str]:
    """Return each label's output."""
    return [schema.named("probability" if target.classes else "prediction", target) for target in schema.targets]
