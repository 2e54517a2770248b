"""From a batch's distinct signs to the dense part's inputs, and their gradients back."""

from typing import Any

import numpy as np
from numba import njit

from nbtrain.engines.widedeep.data.schema import Schema


def slot_roles(schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """For each used slot: whether it is wide, and its place among the deep ones or -1."""
    deep = np.array([slot.deep for slot in schema.used])
    return np.array([slot.wide for slot in schema.used]), np.where(deep, np.cumsum(deep) - 1, -1)


def slot_variances(schema: Schema) -> np.ndarray:
    """Used slots x labels."""
    return np.array([slot.variances or [0] * len(schema.targets) for slot in schema.used], np.float32)


@njit(cache=True, fastmath=True)
def pool(weights: Any, positions: Any, counts: Any, is_wide: Any, deep_place: Any, wides: int, padded_rows: int) -> Any:
    """Each slot's summed wide weights, and each deep slot's mean vector. Padding repeats the real rows."""
    wide = np.zeros((padded_rows, counts.shape[1], wides), np.float32)
    vectors = np.zeros((padded_rows, deep_place.max() + 1, weights.shape[1] - wides), np.float32)
    taken = 0
    for row in range(len(counts)):
        for slot in range(counts.shape[1]):
            share = np.float32(1 / counts[row, slot])
            for _ in range(counts[row, slot]):
                source = positions[taken]
                taken += 1
                for at in range(wides if is_wide[slot] else 0):
                    wide[row, slot, at] += weights[source, at]
                for at in range(vectors.shape[2] if deep_place[slot] >= 0 else 0):
                    vectors[row, deep_place[slot], at] += share * weights[source, wides + at]
    for row in range(len(counts), padded_rows if len(counts) else 0):
        vectors[row] = vectors[row - len(counts)]
    return wide, vectors


@njit(cache=True, fastmath=True)
def unpool(
    of_wide: Any,
    of_vectors: Any,
    clicks: Any,
    positions: Any,
    counts: Any,
    is_wide: Any,
    deep_place: Any,
    variances: Any,
    signs: int,
) -> Any:
    """For each distinct sign: its gradient, its shows and clicks, and its slot's variances once for each show."""
    wides = of_wide.shape[1]
    width = wides + of_vectors.shape[2]
    updates = np.zeros((signs, width + 2 + wides), np.float32)
    taken = 0
    for row in range(len(counts)):
        for slot in range(counts.shape[1]):
            share = np.float32(1 / counts[row, slot])
            for _ in range(counts[row, slot]):
                target = positions[taken]
                taken += 1
                for at in range(wides if is_wide[slot] else 0):
                    updates[target, at] += of_wide[row, at]
                    updates[target, width + 2 + at] += variances[slot, at]
                for at in range(width - wides if deep_place[slot] >= 0 else 0):
                    updates[target, wides + at] += share * of_vectors[row, deep_place[slot], at]
                updates[target, width] += 1
                updates[target, width + 1] += clicks[row]
    return updates


@njit(cache=True)
def sum_rows(rows: Any, positions: Any, count: int) -> Any:
    sums = np.zeros((count, rows.shape[1]), np.float32)
    for number, position in enumerate(positions):
        for at in range(rows.shape[1]):
            sums[position, at] += rows[number, at]
    return sums


def pad(values: np.ndarray, rows: int) -> np.ndarray:
    """XLA compiles again for each new shape, so every batch has the same number of rows."""
    if len(values) == rows:
        return values
    return np.concatenate([values, np.zeros((rows - len(values), *values.shape[1:]), values.dtype)])
