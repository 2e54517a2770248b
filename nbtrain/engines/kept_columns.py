"""`predict(keep=...)`: carry columns of the input over to the result."""

from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data.tables import Table
from nbtrain.data.tables.columns import find_columns


def with_kept(results: pd.DataFrame, inputs: pd.DataFrame, keep: Any, source: str) -> pd.DataFrame:
    """`keep` is a column, a list of them, or True for all. Both frames have the same rows."""
    if keep is None or keep is False:
        return results
    asked = keep.split(",") if isinstance(keep, str) else keep if hasattr(keep, "__iter__") else [keep]
    names = list(inputs.columns) if keep is True else find_columns(Table(source, inputs), list(map(str, asked)), "keep")
    if taken := [name for name in names if name in results.columns]:
        raise InputError(f"keep= names {listing(taken)}, which the predictions have too. Rename that in the input.")
    both = pd.concat([frame.reset_index(drop=True) for frame in (inputs[list(dict.fromkeys(names))], results)], axis=1)
    return both.set_axis(results.index)
