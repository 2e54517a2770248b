"""`predict(keep=...)`: carry columns of the input over to the result."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from nbtrain.data.tables.columns import find_columns
from nbtrain.data.tables.table import Table


def with_kept(results: pd.DataFrame, inputs: pd.DataFrame, keep: Any, source: str) -> pd.DataFrame:
    """`keep` is a column, a list of them, or True for all. Both frames have the same rows."""
    if keep is None or keep is False:
        return results
    asked = keep.split(",") if isinstance(keep, str) else keep if hasattr(keep, "__iter__") else [keep]
    names = list(inputs.columns) if keep is True else find_columns(Table(source, inputs), list(map(str, asked)), "keep")
    kept = inputs[list(dict.fromkeys(names))].set_axis(kept_names(list(dict.fromkeys(names)), results.columns), axis=1)
    return pd.concat([frame.reset_index(drop=True) for frame in (kept, results)], axis=1).set_axis(results.index)


def kept_names(names: list[str], results: Iterable[str]) -> list[str]:
    """A kept column never takes the place of a result, nor the other way round."""
    taken, chosen = set(results), []
    for name in names:
        while name in taken:
            name = f"input_{name}"
        taken.add(name)
        chosen.append(name)
    return chosen
