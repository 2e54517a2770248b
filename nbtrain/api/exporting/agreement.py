"""Whether an export's answers are the run's."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtrain.core.text import figure, shortened

_SHARE_OF_SPREAD, _LEAST_COSINE = 0.02, 0.999


@dataclass(frozen=True)
class Agreement:
    same: list[bool]
    measure: str
    """How near the answers are, where they are numbers."""
    example: str
    """Of a difference. It may quote the user's data, so it is never saved."""


def compare(ours: list[Any], theirs: list[Any]) -> Agreement:
    """Numbers agree within 2% of their spread, and vectors at a cosine of 0.999. All else must be equal."""
    measure = ""
    if all(isinstance(answer, float) for answer in ours):
        gaps = np.abs(np.array(ours) - np.array(theirs, dtype=float))
        same = (gaps <= max(_SHARE_OF_SPREAD * np.std(ours), 1e-4 * np.abs(ours).max())).tolist()
        measure = f"largest difference {gaps.max():.2g}"
    elif all(isinstance(answer, np.ndarray) for answer in ours):
        cosines = [_cosine(first, np.asarray(second, dtype=float)) for first, second in zip(ours, theirs, strict=True)]
        same, measure = [cosine >= _LEAST_COSINE for cosine in cosines], f"lowest cosine {min(cosines):.4f}"
    else:
        same = [bool(first == second) for first, second in zip(ours, theirs, strict=True)]
    if all(same) or isinstance(ours[row := same.index(False)], np.ndarray):
        return Agreement(same, measure, "")
    return Agreement(same, measure, f"For one, the run gives {_shown(ours[row])} and the export {_shown(theirs[row])}.")


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    if np.array_equal(first, second):
        return 1.0
    cosine = float(first @ second / max(float(np.linalg.norm(first) * np.linalg.norm(second)), 1e-30))
    return cosine if math.isfinite(cosine) else 0.0


def _shown(answer: Any) -> str:
    return figure(answer) if isinstance(answer, float) else shortened(repr(answer), 120)
