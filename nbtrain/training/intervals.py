"""95% intervals for headline metrics. They cover the choice of evaluation rows, and not the chance in training."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nbtrain.core.errors import counted
from nbtrain.core.text import figure

Interval = tuple[float, float]

_Z, _RESAMPLES, _FEWEST_RESAMPLES = 1.959964, 400, 100
_RESAMPLED_ROWS = 4_000_000
FEWEST_ROWS = 5
"""Resampling fewer rows says nothing."""


def of_share(share: float, rows: int) -> Interval | None:
    """Wilson's interval, which stays wide for few rows and for a share of 0 or 1."""
    if not rows or not 0 <= share <= 1:
        return None
    middle = share + _Z**2 / (2 * rows)
    half = _Z * math.sqrt(share * (1 - share) / rows + _Z**2 / (4 * rows**2))
    return max((middle - half) / (1 + _Z**2 / rows), 0.0), min((middle + half) / (1 + _Z**2 / rows), 1.0)


def bootstrap(metric: Callable[[np.ndarray], float | None], rows: int, *, is_share: bool = False) -> Interval | None:
    """`metric` scores the rows at the given positions. If it `is_share`, it lies between 0 and 1."""
    value = metric(np.arange(rows)) if rows else None
    if value is None or not math.isfinite(value):
        return None
    if is_share and (rows < FEWEST_ROWS or value in (0, 1)):  # Every resample of all-right rows is all right.
        return of_share(value, rows)
    if rows < FEWEST_ROWS:
        return None
    random, count = np.random.default_rng(0), min(max(_RESAMPLED_ROWS // rows, _FEWEST_RESAMPLES), _RESAMPLES)
    with warnings.catch_warnings(action="ignore"):
        values = np.array([metric(random.integers(rows, size=rows)) for _ in range(count)], dtype=float)
        low, high = np.nanpercentile(values, [2.5, 97.5])
    return (min(float(low), value), max(float(high), value)) if np.isfinite([low, high]).all() else None


def of_auc(positive: np.ndarray, scores: np.ndarray) -> Interval | None:
    """DeLong's variance, on the logit scale. Resampling millions of clicks would take minutes."""
    sides = scores[positive], scores[~positive]
    if not (fewest := min(map(len, sides))):
        return None
    # For each row, the share of the other side that lies below it.
    below = [
        (np.searchsorted(other, own, "left") + np.searchsorted(other, own, "right")) / 2 / len(other)
        for own, other in zip(sides, map(np.sort, sides[::-1]), strict=True)
    ]
    auc = float(below[0].mean())
    if fewest < FEWEST_ROWS or not (variance := sum(float(shares.var(ddof=1)) / len(shares) for shares in below)):
        return of_share(auc, fewest)
    middle, half = math.log(auc / (1 - auc)), _Z * math.sqrt(variance) / (auc * (1 - auc))
    return 1 / (1 + math.exp(half - middle)), 1 / (1 + math.exp(-half - middle))


def stated(metrics: Mapping[str, Any], name: str, rows: int, unit: str = "row", *, called: str | None = None) -> str:
    """Such as "accuracy 0.925 (95% interval 0.915 to 0.934, on 3,080 rows)"."""
    value, low, high = (metrics.get(name + end) for end in ("", "_low", "_high"))
    on = f"on {counted(rows, unit)}"
    support = f"{on}, too few for an interval" if low is None else f"95% interval {shown(low)} to {shown(high)}, {on}"
    return f"{called or name} {shown(value)} ({support})"


def shown(value: Any) -> str:
    return "nan" if value is None else f"{value:.3f}" if 0.01 <= abs(value) <= 1 or not value else figure(value)
