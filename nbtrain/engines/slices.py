"""An evaluation row by row: the figures of each slice of the data, and what two models are compared on."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.values import is_blank, is_several
from nbtrain.training.evaluation import Measures, Tally, intervals_of, merit, metrics_of

MISSING = "(missing)"
_MOST_SLICES = 1000


@dataclass
class Scored:
    """A model's results on labelled data, in a form that can leave the model server."""

    rows: pd.DataFrame
    """The user's own, one for each result."""
    answers: pd.DataFrame
    """The columns of the predictions that say what was true, and what the model gave."""
    tally: Tally
    units: np.ndarray
    merits: np.ndarray
    """How well it did on each row. More is better."""
    metric: str
    is_share: bool


def slices_of(column: pd.Series) -> dict[Any, np.ndarray]:
    """Return the positions of each value's rows. A row with a list of values is in each one's slice."""
    found: dict[Any, list[int]] = defaultdict(list)
    for position, (cell, is_empty) in enumerate(zip(column.tolist(), is_blank(column), strict=True)):
        values = [] if is_empty else list(cell) if is_several(cell) else [cell]
        for value in dict.fromkeys(one if pd.api.types.is_hashable(one) else str(one) for one in values or [MISSING]):
            found[value].append(position)
    if len(found) > _MOST_SLICES:
        raise InputError(
            f"by={column.name!r} has {len(found):,} different values, and a table takes up to {_MOST_SLICES:,}. "
            "Name a column of categories, or make one with pandas.cut."
        )
    return {value: np.array(rows) for value, rows in found.items()}


def slice_table(scored: Scored, column: str, measures: Measures, headlines: list[str]) -> pd.DataFrame:
    """Return a row for each value of the column, the weakest first."""
    slices, figures = slices_of(scored.rows[column]), []
    for rows in slices.values():
        tally = {name: values[rows] for name, values in scored.tally.items()}
        figures.append(
            {"rows": len(rows)}
            | metrics_of(measures, tally)
            | intervals_of(measures, tally, headlines, scored.units[rows])
        )
    leading = ["rows", *(name + end for name in headlines for end in ("", "_low", "_high"))]
    table = pd.DataFrame(figures, index=pd.Index(list(slices), name=column, tupleize_cols=False))
    table = table.reindex(columns=list(dict.fromkeys([*leading, *table.columns])))
    return weakest_first(table, scored.metric, scored.metric)


def weakest_first(table: pd.DataFrame, column: str, metric: str) -> pd.DataFrame:
    """Sort by a column that is in the metric's terms. Rows without a figure come last."""
    return table.sort_values(column, ascending=merit(metric, 1) > 0, kind="stable")
