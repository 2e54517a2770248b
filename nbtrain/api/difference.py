"""What changed between two models on the same rows: by how much, in which slices, and on which rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.api.model import TrainedModel
from nbtrain.core.errors import InputError, counted
from nbtrain.data.columns import Table, find_column
from nbtrain.engines.predictor import kept_names
from nbtrain.engines.slices import Scored, slices_of, weakest_first
from nbtrain.training.evaluation import blocks_of, paired_margin, shown
from nbtrain.widgets.difference import DifferencePanel, standing_of

ALL = "all"


@dataclass(frozen=True, repr=False)
class Difference:
    """A new model set against an old one."""

    names: tuple[str, str]
    metric: str
    difference: pd.DataFrame
    """The new figure less the old, with its paired 95% interval: for all rows, then for each slice, the worst first."""
    changed: pd.DataFrame
    """The user's rows that the new model has `fixed` or `broken`, with the answers of both."""
    _places: dict[Any, np.ndarray]
    """Each slice's positions in `changed`."""

    def panel(self) -> DifferencePanel:
        """Return the table of slices, in which a click gives the rows that changed."""
        rows = {name: self.changed.iloc[places] for name, places in self._places.items()}
        return DifferencePanel(self.names, self.metric, self.difference, rows)

    def __repr__(self) -> str:
        whole, counts = self.difference.iloc[0], self.changed["change"].value_counts()
        worse = sum(standing_of(row, self.metric) == "worse" for _, row in self.difference[1:].iterrows())
        slices = f"; {counted(worse, 'slice')} got worse" if len(self.difference) > 1 else ""
        return (
            f"<{self.names[1]} against {self.names[0]}: {self.metric} {shown(whole['old'])} to {shown(whole['new'])}, "
            f"{standing_of(whole, self.metric)}; {counts.get('fixed', 0):,} fixed and "
            f"{counts.get('broken', 0):,} broken{slices}>"
        )


def difference_of(
    models: tuple[TrainedModel, TrainedModel], names: tuple[str, str], data: Any, by: str | None, *, is_raw: bool
) -> Difference:
    old, new = _on_shared_rows(
        models[0]._scored_rows(data, by, is_raw), models[1]._scored_rows(data, by, is_raw), names
    )
    parts = {ALL: np.arange(len(new.rows))}
    if by is not None:
        slices = slices_of(new.rows[find_column(Table("The data", new.rows), by, "by")])
        parts |= {f'"{ALL}"' if value == ALL else value: rows for value, rows in slices.items()}
    asked = [(rows, blocks_of(new.units[rows])) for rows in parts.values()]
    figures = [model._call("figures", side.tally, asked) for model, side in zip(models, (old, new), strict=True)]
    changes = _changes(old, new)
    table = pd.DataFrame(
        [
            _compared(before, after, changes[rows], new.is_share)
            for rows, before, after in zip(parts.values(), *figures, strict=True)
        ],
        index=pd.Index(list(parts), name=by, dtype=object, tupleize_cols=False),
    )
    table = pd.concat([table[:1], weakest_first(table[1:], "difference", new.metric)])
    order = np.argsort(new.merits - old.merits, kind="stable")
    order = order[changes[order] != ""]
    answers = {name: column for name, column in new.answers.filter(regex="^truth").items() if name not in new.rows}
    for side, scored in (("old", old), ("new", new)):
        answers |= {f"{side}_{name}": column for name, column in scored.answers.filter(regex="^(?!truth)").items()}
    columns = {str(name): column.to_numpy()[order] for name, column in answers.items()}
    own = new.rows.iloc[order].set_axis(kept_names(list(new.rows.columns), [*columns, "change"]), axis=1)
    changed = own.assign(**columns, change=changes[order])
    places = {name: np.flatnonzero(np.isin(order, rows)) for name, rows in parts.items()}
    return Difference(names, new.metric, table, changed, places)


def _on_shared_rows(old: Scored, new: Scored, names: tuple[str, str]) -> tuple[Scored, Scored]:
    """Keep the rows that both could score. A row of the data may have several results, as it may have several pairs."""
    if old.metric != new.metric:
        raise InputError(
            f"{names[0]} is scored by {old.metric} and {names[1]} by {new.metric}, so they do different tasks."
        )
    if "tokens" in old.tally and not np.array_equal(old.tally["tokens"], new.tally["tokens"]):
        raise InputError(
            f"{names[0]} and {names[1]} cut this data into different tokens or blocks, so their perplexities cannot be "
            "compared. Compare models with one tokenizer and one --block-size."
        )
    if old.rows.index.equals(new.rows.index):
        return old, new
    keys = [
        pd.MultiIndex.from_arrays([one.rows.index, one.rows.groupby(one.rows.index).cumcount()]) for one in (old, new)
    ]
    if (shared := keys[1].intersection(keys[0], sort=False)).empty:
        raise InputError(f"No row of the data suits both {names[0]} and {names[1]}.")
    return _taken(old, keys[0].get_indexer(shared)), _taken(new, keys[1].get_indexer(shared))


def _taken(scored: Scored, rows: np.ndarray) -> Scored:
    return replace(
        scored,
        rows=scored.rows.iloc[rows],
        answers=scored.answers.iloc[rows],
        tally={name: values[rows] for name, values in scored.tally.items()},
        units=scored.units[rows],
        merits=scored.merits[rows],
    )


def _changes(old: Scored, new: Scored) -> np.ndarray:
    """Mark a row whose score moved by more than the rows' scores vary, as any move between right and wrong does."""
    gains, least = new.merits - old.merits, np.nanstd([old.merits, new.merits])
    return np.select([gains > least, gains < -least], ["fixed", "broken"], "")


def _compared(old: tuple[float, Any], new: tuple[float, Any], changes: np.ndarray, is_share: bool) -> dict[str, Any]:
    """Each side is a figure, and the same without each block of rows."""
    difference = new[0] - old[0]
    margin = paired_margin(new[1], old[1], len(changes), is_share=is_share)
    low, high = (np.nan, np.nan) if margin is None else (difference - margin, difference + margin)
    return {
        "rows": len(changes),
        "old": old[0],
        "new": new[0],
        "difference": difference,
        "low": max(low, -1.0) if is_share else low,
        "high": min(high, 1.0) if is_share else high,
        "fixed": int((changes == "fixed").sum()),
        "broken": int((changes == "broken").sum()),
    }
