"""Marks that say "do not learn this", and the reasons under which such rows are counted."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from nbtrain.core.errors import listing
from nbtrain.data import legacy
from nbtrain.data.values import SPREADSHEET_ERRORS

VERDICT = "answer"
"""Prodigy's column for whether the annotator accepted a row."""
_VERDICTS = ("accept", "reject", "ignore")


def has_verdicts(frame: pd.DataFrame, used: Iterable[str | None] = ()) -> bool:
    """Not if the column is among those `used` as the text or the target."""
    if VERDICT not in frame.columns or VERDICT in used:
        return False
    answers = frame[VERDICT].dropna()
    return pd.api.types.infer_dtype(answers) == "string" and bool(answers.isin((*_VERDICTS, "")).all())


def rejected(frame: pd.DataFrame, used: Iterable[str | None] = ()) -> np.ndarray:
    return frame[VERDICT].isin(_VERDICTS[1:]).to_numpy() if has_verdicts(frame, used) else np.zeros(len(frame), bool)


def marked_rows(frame: pd.DataFrame, used: Iterable[str | None]) -> dict[str, np.ndarray]:
    """By reason, the rows that an annotator turned down, and those with a spreadsheet's error in a used column."""
    names = [name for name in used if name in frame.columns]
    marks = {f"whose {VERDICT} is reject or ignore": rejected(frame, names)}
    for name in names:
        cells = frame[name]
        if cells.dtype == object:
            cells = cells.map(lambda cell: cell if isinstance(cell, str) else None)
        if pd.api.types.infer_dtype(cells) == "string" and (errors := cells.str.strip().isin(SPREADSHEET_ERRORS)).any():
            marks[f"with the spreadsheet error {listing(cells[errors].unique())} in {name}"] = errors.to_numpy()
    return {reason: rows for reason, rows in marks.items() if rows.any() and not legacy.keeps(f"the rows {reason}")}


def without(frame: pd.DataFrame, reasons: Mapping[str, np.ndarray]) -> tuple[np.ndarray, dict[str, pd.Index]]:
    """A mask of the rows that stay, and the index of the others under the first reason that holds for each."""
    kept, dropped = np.ones(len(frame), dtype=bool), {}
    for reason, rows in reasons.items():
        dropped[reason] = frame.index[rows & kept]
        kept &= ~rows
    return kept, dropped
