"""The column that --weight names."""

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.values import as_numbers


def weights_of(column: pd.Series, *, is_whole: bool = True) -> np.ndarray:
    advice = "--weight takes a number of 0 or more in every row"
    weights = as_numbers(column, advice)
    if len(bad := column[~(np.isfinite(weights) & (weights >= 0))]):
        raise InputError(f"Row {bad.index[0]}, column {column.name}: {bad.iloc[0]} is no weight. {advice}.")
    if is_whole and len(weights) and not weights.any():
        raise InputError(f"Every weight in {column.name} is 0, so nothing would be learned. Check --weight.")
    return weights
