"""Rows that occur twice: with other labels, or on both sides of the split."""

import numpy as np
import pandas as pd

from nbtrain.core.errors import counted
from nbtrain.data.findings import Findings, warn_of_leak
from nbtrain.data.sources import Source
from nbtrain.data.tables.table import Table
from nbtrain.engines.widedeep.data.parts import aligned_chunks
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.data.targets import target_values
from nbtrain.engines.widedeep.options import WideDeepOptions


def look_for_repeats(table: Table, schema: Schema, options: WideDeepOptions, findings: Findings) -> None:
    """Among the sampled rows. Clicks differ on equal rows by nature, so a conflict is only a note."""

    def keys(frame: pd.DataFrame) -> pd.Series:
        return pd.util.hash_pandas_object(frame[schema.inputs].astype(str), index=False)

    own = keys(table.frame)
    for target in (target for target in schema.targets if target.classes):
        truth, which = (
            target.labels.ids(table.frame[target.label].astype(str)),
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
    # With few slots, new rows equal old ones by chance, as rows within training do.
    if isinstance(options.eval, Source) and own.duplicated().mean() < 0.05:
        held = next(aligned_chunks(options.eval, schema, options.read_hints, labelled=True), None)
        if held is not None:
            target_values(held, schema, options.eval.name)
            warn_of_leak(findings, held.index[keys(held).isin(own).to_numpy()], len(held))
