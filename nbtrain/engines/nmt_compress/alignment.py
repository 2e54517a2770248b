"""Equal line counts can hide a shift. The lengths of true translations go together, which shows one."""

import math

import numpy as np
import pandas as pd

from nbtrain.core.errors import counted
from nbtrain.data.findings import Findings

_LOOSE_WINDOW, _SHIFT_WINDOWS = 200, (10, 24, 60, 200)
_FALSE_ALARMS = 0.002
"""The chance that lengths which have nothing to do with each other are taken for a shift."""


def look_for_misalignment(frame: pd.DataFrame, name: str, findings: Findings) -> None:
    source, target = (np.log(frame.iloc[:, side].str.len().to_numpy(dtype=float)) for side in (0, 1))
    advice = "Check that they are translations of each other there."
    if shift := _first_shift(source, target):
        start, lag = shift
        findings.warnings.append(
            f"{name}: the two sides' lengths do not go together from about index {frame.index[start]}, and do if the "
            f"target is moved {'up' if lag > 0 else 'down'} by {counted(abs(lag), 'row')}. {advice}"
        )
    elif (window := min(_LOOSE_WINDOW, len(frame))) >= 20:
        starts = _starts(len(frame), window, window)
        fits, spreads = _correlations(source, target, starts, window)
        # A file sorted by length has stretches in which lengths say nothing.
        if len(loose := starts[(fits < 0.2) & (spreads > 0.2)]):
            rows = counted(min(len(loose) * window, len(frame)), "row")
            findings.warnings.append(
                f"{name}: the two sides' lengths do not go together in {rows}, from index {frame.index[loose[0]]}. "
                + advice
            )


def _first_shift(source: np.ndarray, target: np.ndarray) -> tuple[int, int] | None:
    """Where a stretch fits the targets a row or two away clearly better than its own, and how far away."""
    found = []
    for lag in (1, -1, 2, -2):
        ours = np.arange(max(-lag, 0), len(source) - max(lag, 0))
        for window in {min(size, len(ours)) for size in _SHIFT_WINDOWS} if len(ours) >= 6 else ():
            starts = _starts(len(ours), window, window // 2)
            own, _ = _correlations(source[ours], target[ours], starts, window)
            moved, _ = _correlations(source[ours], target[ours + lag], starts, window)
            # Fisher's test, allowing for the number of stretches. Short ones are tried only in small files.
            least = math.tanh(math.sqrt(2 * math.log(4 * len(starts) / _FALSE_ALARMS) / (window - 3)))
            if window > _SHIFT_WINDOWS[0] or len(source) < _LOOSE_WINDOW:
                found += [(int(ours[start]), lag) for start in starts[(moved > least) & (own < moved - 0.3)][:1]]
    return min(found, key=lambda shift: (abs(shift[1]), shift[0]), default=None)


def _starts(rows: int, window: int, step: int) -> np.ndarray:
    return np.unique([*range(0, rows - window + 1, step), rows - window])


def _correlations(
    first: np.ndarray, second: np.ndarray, starts: np.ndarray, window: int
) -> tuple[np.ndarray, np.ndarray]:
    """In each stretch, with the first side's standard deviation there. NaN where a side does not vary."""

    def means(values: np.ndarray) -> np.ndarray:
        sums = np.concatenate([[0], np.cumsum(values)])
        return np.asarray(sums[starts + window] - sums[starts]) / window

    spreads = [np.sqrt((means(side**2) - means(side) ** 2).clip(0)) for side in (first, second)]
    scale = np.where(np.minimum(*spreads) > 0.01, spreads[0] * spreads[1], np.nan)
    return (means(first * second) - means(first) * means(second)) / scale, spreads[0]
