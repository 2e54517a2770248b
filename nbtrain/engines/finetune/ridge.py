"""Ridge regression on frozen vectors, which gives each row's leave-one-out answer at no further cost."""

from dataclasses import dataclass

import numpy as np

_STRENGTHS = (0.1, 0.3, 1.0, 3.0, 10.0)


@dataclass(frozen=True)
class Ridge:
    weights: np.ndarray
    means: np.ndarray
    left_out: np.ndarray
    """What it would give for each of its rows, had it not learned that one."""
    error: float
    """The mean squared error of those."""

    def scores(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(vectors @ self.weights + self.means)


def standardised(vectors: np.ndarray) -> np.ndarray:
    """Centre the vectors and give each a length of 1, since some encoders put all texts in a narrow cone."""
    centred = vectors - vectors.mean(axis=0)
    return np.asarray(centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-12))


def fit_ridge(vectors: np.ndarray, targets: np.ndarray) -> Ridge:
    """Fit two rows or more, at the strength with the least leave-one-out error. `targets` are rows x outputs."""
    centre, means = vectors.mean(axis=0), targets.mean(axis=0)
    left, sizes, right = np.linalg.svd(vectors - centre, full_matrices=False)
    projected, fits = left.T @ (targets - means), []
    for strength in _STRENGTHS:
        kept = sizes**2 / (sizes**2 + strength)
        leverage = left**2 @ kept + 1 / len(vectors)
        residuals = (targets - means - left @ (kept[:, None] * projected)) / (1 - leverage)[:, None]
        weights = right.T @ ((sizes / (sizes**2 + strength))[:, None] * projected)
        fits.append(Ridge(weights, means - centre @ weights, targets - residuals, float(np.mean(residuals**2))))
    return min(fits, key=lambda fit: fit.error)
