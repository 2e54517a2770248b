"""The embedding view of one slot, with its commonest values under their own names."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.data.values import as_numbers
from nbtrain.engines.widedeep.data.cells import as_text, slot_values
from nbtrain.engines.widedeep.data.schema import Schema, Slot
from nbtrain.engines.widedeep.data.signs import bucket_signs, hash_texts
from nbtrain.engines.widedeep.table import distinct

_MOST_VALUES, _LEAST_ROWS, _SAMPLE_ROWS = 1000, 3, 20_000


@dataclass
class SlotMap:
    signs: np.ndarray
    points: dict[str, Any]


def slot_map(schema: Schema, frame: pd.DataFrame, labels: np.ndarray, wanted: str | None) -> SlotMap | None:
    """Map a slot's values, by default those of the slot with the most that recur.

    Points are coloured by their first label's mean.
    """
    names = [slot.name for slot in schema.deep]
    if wanted is not None and wanted not in names:
        raise InputError(
            f"--show-slot {wanted} is not a deep slot.{did_you_mean(wanted, names)} They are {listing(names, 20)}."
        )
    frame, labels = frame[:_SAMPLE_ROWS], labels[:_SAMPLE_ROWS]
    slots = [slot for slot in schema.deep if wanted in (None, slot.name)]
    slots = [slot for slot in slots if slot.kind == "category"] or slots
    columns = slot_values(frame, schema.slots)
    summaries = [(slot, _summary(slot, columns[slot.name], labels)) for slot in slots]
    if not summaries:
        return None
    slot, summary = max(summaries, key=lambda both: (both[1]["size"] >= _LEAST_ROWS).sum())
    summary = summary.nlargest(_MOST_VALUES, "size")
    if slot.kind == "number":
        signs, bounds = bucket_signs(slot)[summary.index], [-np.inf, *slot.edges, np.inf]
        values = [
            "missing" if bucket < 0 else f"{bounds[bucket]:g} to {bounds[bucket + 1]:g}" for bucket in summary.index
        ]
    else:
        signs, values = (
            hash_texts(slot.name, pa.array(summary.index.tolist(), pa.string()), folds_case=slot.folds_case),
            [text or "missing" for text in summary.index],
        )
    if len(distinct(signs)[0]) < 3:
        return None
    texts = [f"{slot.name} = {value}" for value in values]
    return SlotMap(
        signs,
        {
            "texts": texts,
            "classes": None,
            "values": summary["mean"].round(3).tolist(),
            "meaning": f"{'share positive' if schema.classes else f'mean {schema.label}'}, by {slot.name}",
        },
    )


def _summary(slot: Slot, column: pd.Series, labels: np.ndarray) -> pd.DataFrame:
    if slot.kind == "number":
        values = as_numbers(column, "Mend it")
        column = pd.Series(np.where(np.isnan(values), -1, np.searchsorted(slot.edges, values, side="right")))
    pairs = pd.DataFrame({"value": column.to_numpy(), "label": labels})[~np.isnan(labels)].explode("value")
    keys = pairs["value"].astype(int) if slot.kind == "number" else pairs["value"].map(as_text).astype(str).str.strip()
    return pairs.groupby(keys.str.lower() if slot.folds_case else keys)["label"].agg(["size", "mean"])
