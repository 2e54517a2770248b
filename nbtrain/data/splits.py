"""Seeded ways to hold rows out."""

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError

DEFAULT_FRACTION = 0.1
DEFAULT_MOST_ROWS = 5000
HELD_OUT = "nbtrain_held_out"
"""A column of `run.corrected` that says which rows were evaluated. With it, dropping rows moves no others."""


def default_fraction(rows: int, most_rows: int = DEFAULT_MOST_ROWS) -> float:
    """A tenth, but no more rows than a steady estimate needs."""
    return min(DEFAULT_FRACTION, most_rows / max(rows, 1))


def sample_positions(rows: int, limit: int | None, seed: int) -> np.ndarray:
    if limit is None or limit >= rows:
        return np.arange(rows)
    return np.sort(np.random.default_rng(seed).choice(rows, limit, replace=False))


def held_count(rows: int, fraction: float) -> int:
    if rows < 2:
        raise InputError("One row is too few to split. Give more data, or separate evaluation data with --eval.")
    return min(max(round(rows * fraction), 1), rows - 1)


def group_numbers(groups: pd.Series) -> np.ndarray:
    """A row with no value is a group of its own."""
    codes = pd.factorize(groups.astype(str).where(groups.notna()))[0]
    loners = codes < 0
    codes[loners] = codes.max() + 1 + np.arange(loners.sum())
    return codes


def hold_out(
    rows: int,
    fraction: float,
    seed: int,
    *,
    strata: np.ndarray | None = None,
    groups: pd.Series | None = None,
    times: pd.Series | None = None,
) -> np.ndarray:
    """A mask of the evaluation rows. Both sides get at least one row."""
    wanted, random = held_count(rows, fraction), np.random.default_rng(seed)
    if times is not None:
        return _latest(times, wanted)
    if groups is not None:
        return _whole_groups(groups, wanted, random)
    return _stratified(np.zeros(rows, dtype=int) if strata is None else strata, wanted, random)


def _stratified(strata: np.ndarray, wanted: int, random: np.random.Generator) -> np.ndarray:
    """Each class gives its share, and always keeps a row for training."""
    _, classes, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    order = random.permutation(len(strata))
    rank = np.empty(len(strata))
    rank[order] = pd.Series(classes[order]).groupby(classes[order]).cumcount().to_numpy()
    priority = np.where(rank == sizes[classes] - 1, np.inf, (rank + 0.5) / sizes[classes])
    priority[(rank == 0) & (sizes[classes] > 1)] -= 1  # Even a rare class is evaluated.
    chosen = order[np.argsort(priority[order], kind="stable")[:wanted]]
    held = np.zeros(len(strata), dtype=bool)
    held[chosen[np.isfinite(priority[chosen])]] = True
    if not held.any():
        raise InputError("Every label occurs only once, so there is nothing to learn or hold out. Check --label.")
    return held


def _whole_groups(groups: pd.Series, wanted: int, random: np.random.Generator) -> np.ndarray:
    codes = group_numbers(groups)
    sizes = np.bincount(codes)
    if len(sizes) < 2:
        raise InputError(f"--group {groups.name} has one value, so no group can be held out. Choose another column.")
    chosen: list[int] = []
    total = 0
    for group in random.permutation(len(sizes)):
        if abs(total + sizes[group] - wanted) < abs(total - wanted) and len(chosen) < len(sizes) - 1:
            chosen.append(group)
            total += sizes[group]
    return np.isin(codes, chosen or [sizes.argmin()])


def _latest(times: pd.Series, wanted: int) -> np.ndarray:
    """Rows with equal times stay together, so that training sees nothing as late as any evaluation row."""
    moments = _as_moments(times)
    cut = np.sort(moments)[-wanted]
    held = moments >= cut if cut > moments.min() else moments > cut
    if not held.any():
        raise InputError(f"--split-by {times.name} has one value, so no rows are later. Choose another column.")
    return held


def _as_moments(times: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(times):
        readings = [times]
    elif pd.api.types.infer_dtype(times) != "string":
        readings = [pd.to_datetime(times, utc=True, errors="coerce")]
    else:
        readings = [
            pd.to_numeric(times, errors="coerce"),
            pd.to_datetime(times, utc=True, errors="coerce", format="ISO8601"),
        ]
        if all(reading.isna().any() for reading in readings):
            readings += _day_and_month_readings(times)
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
    return complete[0]


def _day_and_month_readings(times: pd.Series) -> list[pd.Series]:
    import warnings

    from pandas.tseries.api import guess_datetime_format

    with warnings.catch_warnings(action="ignore"):
        forms = {guess_datetime_format(str(times.iloc[0]), dayfirst=first) for first in (False, True)}
    return [pd.to_datetime(times, utc=True, errors="coerce", format=form) for form in sorted(filter(None, forms))]
