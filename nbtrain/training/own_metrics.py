"""The user's own metric, --metric f: f(truth, prediction) gives a number, or a dict of them."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.training.progress import Evaluation

PREFIX = "own_"
"""Goes before a name that nbtrain uses too."""
_RESERVED = ("epoch", "step", "stage", "time", "lr", "grad_norm", "train_loss", "rows", "train_rows", "eval_rows")


def own_metrics(function: Callable[..., Any] | None, evaluation: Evaluation) -> dict[str, float]:
    """Nothing without a function, or where the evaluation has no rows to give it."""
    frame = evaluation.predictions if evaluation.compared is None else evaluation.compared
    if function is None or frame is None or frame.empty:
        return {}
    name = name_of(function)
    # Numbered from 0, so that they work as lists, as arrays and as Series.
    truth, prediction = (frame[column].reset_index(drop=True).copy() for column in ("truth", "prediction"))
    try:
        result = function(truth, prediction)
    except Exception as error:  # The user's code may raise anything.
        raise InputError(
            f"--metric {name} raised {type(error).__name__}: {error}\nIt gets two Series of {len(frame):,} rows. The "
            f"first truth is {str(truth[0])[:200]!r}, and its prediction {str(prediction[0])[:200]!r}."
        ) from error
    values = {str(key): value for key, value in result.items()} if isinstance(result, Mapping) else {name: result}
    return {
        PREFIX * (key in evaluation.metrics or key in _RESERVED) + key: _as_number(value, name)
        for key, value in values.items()
    }


def name_of(function: Any) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return "metric" if name == "<lambda>" else str(name)


def pairs_of(truth: Any, prediction: Any) -> pd.DataFrame:
    """For `Evaluation.compared`."""
    return pd.DataFrame({"truth": list(truth), "prediction": list(prediction)})


def _as_number(value: Any, name: str) -> float:
    if value is None:
        return math.nan
    if isinstance(value, numbers.Real | np.bool_) or getattr(value, "shape", None) == ():
        return float(value)
    raise InputError(
        f"--metric {name} must return one number for all rows, or a dict of numbers, and it gave a "
        f"{type(value).__name__}. If that has a value for each row, return their mean."
    )
