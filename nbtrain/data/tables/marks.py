"""Marks that say "do not learn this", and the reasons under which such rows are counted."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from nbtrain.core.errors import counted, listing
from nbtrain.data.values import SPREADSHEET_ERRORS, is_list

VERDICT = "answer"
"""Prodigy's column for whether the annotator accepted a row."""
_VERDICTS = ("accept", "reject", "ignore")
_STATUSES = {"discarded", "submitted", "validated", "draft", "default", "edited", "pending", "completed"}
_HELD_OUT = ("test", "dev", "val", "valid", "validation", "eval")


def has_verdicts(frame: pd.DataFrame, used: Iterable[str | None] = ()) -> bool:
    """Not if the column is among those `used` as the text or the target."""
    if VERDICT not in frame.columns or VERDICT in used:
        return False
    answers = frame[VERDICT].dropna()
    return pd.api.types.infer_dtype(answers) == "string" and bool(answers.isin((*_VERDICTS, "")).all())


def rejected(frame: pd.DataFrame, used: Iterable[str | None] = ()) -> np.ndarray:
    return frame[VERDICT].isin(_VERDICTS[1:]).to_numpy() if has_verdicts(frame, used) else np.zeros(len(frame), bool)


def discarded(frame: pd.DataFrame, used: Iterable[str | None] = ()) -> dict[str, np.ndarray]:
    """Argilla's columns for the status of a record or of its responses, and the rows that each has discarded."""
    marks = {}
    for name in frame.columns:
        if re.search(r"(^|[.-])status$", str(name)) and name not in used:
            cells = (cell if is_list(cell) else [cell] if isinstance(cell, str) else [] for cell in frame[name])
            statuses = [{str(status).casefold() for status in cell} for cell in cells]
            if all(own <= _STATUSES for own in statuses):
                marks[name] = np.array([own == {"discarded"} for own in statuses], dtype=bool)
    return {name: rows for name, rows in marks.items() if rows.any()}


def unheeded_marks(frame: pd.DataFrame, unused: Iterable[str]) -> list[str]:
    """Warnings of unread columns that may mean "do not learn this", and may mean something else."""
    warnings = []
    for name in (name for name in unused if name in frame.columns):
        cells, key = frame[name].astype(str).str.casefold(), name.casefold()
        if key in ("weight", "sample_weight") and (count := int(cells.isin(("0", "0.0")).sum())):
            warnings.append(
                f"{name} is 0 in {counted(count, 'row')}, used like any other. To leave them out, drop them."
            )
        elif key in ("split", "set", "subset") and 0 < (count := int(cells.isin(_HELD_OUT).sum())) < len(cells):
            warnings.append(
                f"{name} marks {counted(count, 'row')} as held out, but they may be trained on. "
                "Move them to data of their own, for --eval or --test."
            )
    return warnings


def marked_rows(frame: pd.DataFrame, used: Iterable[str | None]) -> dict[str, np.ndarray]:
    """By reason, the rows that an annotator turned down, and those with a spreadsheet's error in a used column."""
    names = [name for name in used if name in frame.columns]
    marks = {f"whose {VERDICT} is reject or ignore": rejected(frame, names)}
    marks |= {f"whose {name} is discarded": rows for name, rows in discarded(frame, names).items()}
    for name in names:
        cells = frame[name]
        if cells.dtype == object:
            cells = cells.map(lambda cell: cell if isinstance(cell, str) else None)
        if pd.api.types.infer_dtype(cells) == "string" and (errors := cells.str.strip().isin(SPREADSHEET_ERRORS)).any():
            marks[f"with the spreadsheet error {listing(cells[errors].unique())} in {name}"] = errors.to_numpy()
    return {reason: rows for reason, rows in marks.items() if rows.any()}


def without(frame: pd.DataFrame, reasons: Mapping[str, np.ndarray]) -> tuple[np.ndarray, dict[str, pd.Index]]:
    """A mask of the rows that stay, and the index of the others under the first reason that holds for each."""
    kept, dropped = np.ones(len(frame), dtype=bool), {}
    for reason, rows in reasons.items():
        dropped[reason] = frame.index[rows & kept]
        kept &= ~rows
    return kept, dropped
