"""The order in time of a column's rows, and which column of a log gives it."""

import re

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.values import is_blank, typed

_EVENT = "event|click|impression|request|log|order|transaction|purchase|session|view|visit|rating|unix"
_TIME_NAME = re.compile(
    rf"(?i)(({_EVENT})[\W_]?)?(time[\W_]?stamp|date[\W_]?time|time|date|ts|dt|day|hour)(:float)?|(created|logged|occurred)[\W_]?(at|on)"
)
_OF_WEB_SERVERS = "%d/%b/%Y:%H:%M:%S %z"
_EARLIEST_NUMBER = 10**7
"""Seconds since 1970 and dates such as 20240131 are above this. Hours of the day and durations are below."""


def latest(times: pd.Series, wanted: int) -> np.ndarray:
    """Return a mask of the latest rows. Equal times stay together, so training sees nothing as late as those."""
    moments = _as_moments(times)
    cut = np.sort(moments)[-wanted]
    held = moments >= cut if cut > moments.min() else moments > cut
    if not held.any():
        raise InputError(f"--split-by {times.name} has one value, so no rows are later. Choose another column.")
    return held


def _as_moments(column: pd.Series) -> np.ndarray:
    """Rank the times from 1. A row that has none gets 0, and so is trained on."""
    moments, is_known = np.zeros(len(column)), ~is_blank(column)
    times = column[is_known]
    readings = _readings(times)
    complete = [reading.rank(method="dense").to_numpy() for reading in readings if not reading.isna().any()]
    if not complete:
        bad = times[min(readings, key=lambda reading: reading.isna().sum()).isna().to_numpy()]
        raise InputError(
            f"--split-by {times.name}: row {bad.index[0]} has {bad.iloc[0]!r}, which is not a time in the form of the "
            "other rows. Write times as 2024-01-31, or drop that row."
        )
    if len(readings) > 2 and not np.array_equal(complete[0], complete[-1]):
        raise InputError(
            f"--split-by {times.name}: dates such as {times.iloc[0]!r} could have the day or the month first. "
            "Write them as 2024-01-31, or convert the column with pandas.to_datetime."
        )
    moments[is_known] = complete[0]
    return moments


def _readings(times: pd.Series) -> list[pd.Series]:
    if pd.api.types.is_numeric_dtype(times):
        return [times]
    if pd.api.types.infer_dtype(times) != "string":
        return [pd.to_datetime(times, utc=True, errors="coerce")]
    readings = [
        pd.to_numeric(times, errors="coerce"),
        pd.to_datetime(times, utc=True, errors="coerce", format="ISO8601"),
    ]
    if all(reading.isna().any() for reading in readings):
        readings += _day_and_month_readings(times)
    return readings


def _day_and_month_readings(times: pd.Series) -> list[pd.Series]:
    import warnings

    from pandas.tseries.api import guess_datetime_format

    with warnings.catch_warnings(action="ignore"):
        forms = {guess_datetime_format(str(times.iloc[0]), dayfirst=first) for first in (False, True)}
    known = sorted(filter(None, forms)) or [_OF_WEB_SERVERS]
    return [pd.to_datetime(times, utc=True, errors="coerce", format=form) for form in known]


def time_column(frame: pd.DataFrame) -> str | None:
    """Return the column that says when each row of a log happened. A date of birth is no such time."""
    named = [name for name in frame.columns if _TIME_NAME.fullmatch(name)]
    return next((name for name in named if _holds_times(frame[name])), None)


def _holds_times(column: pd.Series) -> bool:
    times = typed(column[~is_blank(column)])
    if len(times) < 0.9 * len(column):
        return False
    if pd.api.types.is_numeric_dtype(times):
        return bool(times.min() > _EARLIEST_NUMBER)
    has_date = bool(re.search(r"\d{4}|\d[/.-]\d+[/.-]\d", str(times.iloc[0])))
    return has_date and any(reading.notna().all() for reading in _readings(times))
