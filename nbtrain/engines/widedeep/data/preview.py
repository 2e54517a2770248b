"""What --check shows of the rows: the first as the model gets them, and those that occur twice."""

from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import counted
from nbtrain.core.text import shortened
from nbtrain.data.columns import Table
from nbtrain.data.findings import EXAMPLES, Example, Findings
from nbtrain.data.sources import Source
from nbtrain.data.split import overlap_left_out
from nbtrain.data.values import as_numbers, is_several
from nbtrain.engines.base import with_target
from nbtrain.engines.widedeep.data.cells import as_text, slot_values
from nbtrain.engines.widedeep.data.parts import aligned_chunks
from nbtrain.engines.widedeep.data.schema import Schema, Slot
from nbtrain.engines.widedeep.data.targets import is_labelled, known_classes, target_values
from nbtrain.engines.widedeep.options import WideDeepOptions

_MOST_SLOTS = 60


def look_for_repeats(table: Table, schema: Schema, findings: Findings) -> None:
    """Look for repeats among the sampled rows. Clicks differ on equal rows by nature, so a conflict is only a note."""
    own = _keys(table.frame, schema)
    for target in (target for target in schema.targets if target.classes):
        truth, which = (
            known_classes(table.frame[target.label], target),
            target.label if schema.targets[1:] else "",
        )
        if conflicts := int((pd.Series(truth[truth >= 0]).groupby(own.to_numpy()[truth >= 0]).nunique() > 1).sum()):
            findings.notes.append(
                f"{counted(conflicts, 'set')} of equal rows have conflicting {which or 'labels'}, in {len(own):,} rows."
            )
        for name, count in zip(target.labels.names, np.bincount(truth[truth >= 0], minlength=2), strict=True):
            if table.whole and count == 1:
                findings.warnings.append(
                    f"Only one row has {which or 'the label'} {name}, which is too few to learn from."
                )


def count_recurring(table: Table, schema: Schema, options: WideDeepOptions, findings: Findings) -> int:
    """Count the sampled rows that training will leave out, since the first rows of --eval or --test have them too."""
    own, seen = _keys(table.frame, schema), {}
    for side, source in (("evaluation", options.eval), ("test", options.test)):
        chunks = aligned_chunks(source, schema, options.read_hints, labelled=True) if isinstance(source, Source) else ()
        for held in islice(chunks, 1):
            seen[side] = own.isin(_keys(held, schema)).to_numpy()
    # With few slots, new rows equal old ones by chance, as rows within training do.
    if not seen or own.duplicated().mean() > 0.05:
        return 0
    count = int(overlap_left_out(seen, table.name, options.split_settings, findings).sum())
    findings.overlaps_test = None  # Only the worker compares all rows.
    return count


def _keys(frame: pd.DataFrame, schema: Schema) -> pd.Series:
    return pd.util.hash_pandas_object(frame[schema.inputs].astype(str), index=False)


def examples(schema: Schema, options: WideDeepOptions) -> list[Example]:
    head = next(aligned_chunks(options.data, schema, options.read_hints, labelled=True, rows=1000))
    labels = target_values(head, schema, options.data.name)
    rows = np.flatnonzero(is_labelled(labels))[:EXAMPLES]
    slots = [slot for slot in schema.slots if slot.kind != "cross"]
    values = slot_values(head.iloc[rows], slots)
    shown = [[f"{slot.name}={text}" for text in _shown(values[slot.name], slot)] for slot in slots[:_MOST_SLOTS]]
    rest = f" and {counted(len(slots) - _MOST_SLOTS, 'more slot')}" if len(slots) > _MOST_SLOTS else ""
    return [
        with_target("  ".join(cells) + rest, _said(schema, label))
        for cells, label in zip(zip(*shown, strict=True), labels[rows], strict=True)
    ]


def _said(schema: Schema, values: np.ndarray) -> str:
    texts = {
        one.label: "missing" if np.isnan(value) else one.labels.names[int(value)] if one.classes else f"{value:.10g}"
        for one, value in zip(schema.targets, values, strict=True)
    }
    return "  ".join(f"{label}={text}" if len(texts) > 1 else text for label, text in texts.items())


def _shown(column: pd.Series, slot: Slot) -> list[str]:
    if slot.kind == "number":
        numbers = as_numbers(column, f"Mend it, or add --categorical {slot.source}")
        buckets = np.searchsorted(slot.edges, numbers, side="right")
        return [
            "missing" if np.isnan(value) else f"{value:.10g} (bucket {bucket})"
            for value, bucket in zip(numbers, buckets, strict=True)
        ]
    return [shortened(_category(cell)) for cell in column.tolist()]


def _category(cell: Any) -> str:
    if is_several(cell):
        return f"[{', '.join(as_text(value).strip() for value in cell)}]"
    return as_text(cell).strip() or "missing"
