"""The sparse optimisers. A row is [show, click, age, wide weights..., vector..., the optimiser's state...]."""

from typing import Any

import numpy as np
from numba import njit

from nbtrain.engines.widedeep.model.prefetch import AHEAD, prefetch

SHOW, CLICK, AGE, WEIGHTS = 0, 1, 2, 3
DEFAULT_LR = {"adagrad": 0.05, "adam": 0.002, "ftrl": 0.05}
EPSILON = 1e-8
# Where the accumulators start. A vector's gradient has come through the dense layers, and is much the smaller.
WIDE_START, VECTOR_START = 1.0, 0.01
BETA1, BETA2 = 0.9, 0.999
FTRL_BETA, FTRL_L1, FTRL_L2 = 1.0, 0.1, 1.0


def state_size(optimizer: str, width: int, wides: int) -> int:
    return wides + 1 if optimizer == "adagrad" else 2 * width


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def adagrad(table: Any, rows: Any, gradients: Any, lr: float, variances: Any) -> None:
    """One accumulator for each wide weight and one for the whole vector.

    A wide weight also takes the Newton step under its slot's prior, which matters only while it has been seen little.
    """
    width, wides = gradients.shape[1], variances.shape[1]
    for number, index in enumerate(rows):
        prefetch(table, rows[min(number + AHEAD, len(rows) - 1)])
        for at in range(wides):
            table[index, WEIGHTS + width + at] += gradients[number, at] ** 2
            seen, variance = table[index, WEIGHTS + width + at], variances[number, at]
            rate = lr / np.sqrt(WIDE_START + seen) + variance / (1 + variance * seen)
            table[index, WEIGHTS + at] -= rate * gradients[number, at]
        squares = np.float32(0)
        for at in range(wides, width):
            squares += gradients[number, at] ** 2
        table[index, WEIGHTS + width + wides] += squares / (width - wides)
        rate = np.float32(lr / np.sqrt(VECTOR_START + table[index, WEIGHTS + width + wides]))
        for at in range(wides, width):
            table[index, WEIGHTS + at] -= rate * gradients[number, at]


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def adam(table: Any, rows: Any, gradients: Any, lr: float, variances: Any) -> None:
    """Without bias correction, since rows have no common step count."""
    width = gradients.shape[1]
    for number, index in enumerate(rows):
        prefetch(table, rows[min(number + AHEAD, len(rows) - 1)])
        row = table[index]
        for at in range(width):
            gradient, mean, square = gradients[number, at], WEIGHTS + width + at, WEIGHTS + 2 * width + at
            row[mean] = BETA1 * row[mean] + (1 - BETA1) * gradient
            row[square] = BETA2 * row[square] + (1 - BETA2) * gradient**2
            row[WEIGHTS + at] -= lr * row[mean] / (EPSILON + np.sqrt(row[square]))


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def ftrl(table: Any, rows: Any, gradients: Any, lr: float, variances: Any) -> None:
    """FTRL-proximal with `lr` as its alpha. The vector has no L1 term: at zero it would get no gradient to leave by."""
    width = gradients.shape[1]
    for number, index in enumerate(rows):
        prefetch(table, rows[min(number + AHEAD, len(rows) - 1)])
        row = table[index]
        for at in range(width):
            gradient, z, n = gradients[number, at], WEIGHTS + width + at, WEIGHTS + 2 * width + at
            if row[n] == 0 and row[z] == 0:  # The z that gives the weight that the row was born with.
                row[z] = -row[WEIGHTS + at] * (FTRL_BETA / lr + FTRL_L2)
            row[z] += gradient - (np.sqrt(row[n] + gradient**2) - np.sqrt(row[n])) / lr * row[WEIGHTS + at]
            row[n] += gradient**2
            excess = max(abs(row[z]) - (FTRL_L1 if at < variances.shape[1] else 0.0), 0.0)
            row[WEIGHTS + at] = -np.sign(row[z]) * excess / ((FTRL_BETA + np.sqrt(row[n])) / lr + FTRL_L2)


UPDATES = {"adagrad": adagrad, "adam": adam, "ftrl": ftrl}
