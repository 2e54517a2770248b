"""Compiled loops that multiply sparse matrices a row at a time, so that no row of all the items is ever kept."""

from typing import Any

import numpy as np
from numba import njit
from scipy.sparse import csr_matrix

from nbtrain.engines.widedeep.recommend.ids import UNKNOWN


def top_of_product(
    left: csr_matrix, right: csr_matrix, barred: csr_matrix, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns and values of each row's largest positive entries in `left @ right`, but for `barred` ones.

    A row that has too few ends in UNKNOWN.
    """
    columns, values = _top(_arrays(left), _arrays(right), _arrays(barred), right.shape[1], count)
    return columns, values


def product_at(left: csr_matrix, right: csr_matrix, columns: np.ndarray) -> np.ndarray:
    """Return the entries of `left @ right` in each row's own `columns`."""
    return np.asarray(_at(_arrays(left), _arrays(right), right.shape[1], columns))


def overlaps(left: csr_matrix, rows: csr_matrix, chosen: np.ndarray) -> np.ndarray:
    """Return the dot product of each row of `left` with each of the `rows` that are `chosen` for it."""
    return np.asarray(_overlaps(_arrays(left), _arrays(rows), rows.shape[1], chosen))


def merged(wishes: np.ndarray, barred: csr_matrix, fallback: np.ndarray, count: int) -> np.ndarray:
    """Return each row's first `count` distinct wishes that are not barred, filled up from `fallback`."""
    return np.asarray(
        _merged(np.ascontiguousarray(wishes, np.int32), _arrays(barred), fallback, barred.shape[1], count)
    )


def as_matrix(columns: np.ndarray, values: np.ndarray, width: int) -> csr_matrix:
    """Return what `top_of_product` gave as a sparse matrix."""
    is_entry = columns != UNKNOWN
    starts = np.concatenate([[0], np.cumsum(is_entry.sum(1))])
    return csr_matrix((values[is_entry].astype(np.float32), columns[is_entry], starts), (len(columns), width))


def _arrays(matrix: csr_matrix) -> tuple[np.ndarray, ...]:
    """Give the arrays fixed types, so that each loop is compiled once."""
    typed = (matrix.indptr, np.int32), (matrix.indices, np.int32), (matrix.data, np.float32)
    return tuple(np.asarray(array, kind) for array, kind in typed)


@njit(cache=True, nogil=True)
def _top(left: Any, right: Any, barred: Any, width: int, count: int) -> Any:
    (starts, inner, weights), (right_starts, right_columns, right_values) = left, right
    best = np.full((len(starts) - 1, count), UNKNOWN, np.int32)
    values = np.zeros(best.shape, np.float32)
    sums, is_touched, touched = np.zeros(width, np.float32), np.zeros(width, np.bool_), np.empty(width + 1, np.int32)
    for row in range(len(best)):
        size = 0
        for at in range(starts[row], starts[row + 1]):
            for entry in range(right_starts[inner[at]], right_starts[inner[at] + 1]):
                column = right_columns[entry]
                sums[column] += weights[at] * right_values[entry]
                touched[size] = column
                size += not is_touched[column]
                is_touched[column] = True
        for column in barred[1][barred[0][row] : barred[0][row + 1]]:
            sums[column] = 0
        for column in touched[:size]:
            value, place = sums[column], count - 1
            sums[column], is_touched[column] = 0, False
            if value <= values[row, place]:
                continue
            while place and values[row, place - 1] < value:
                best[row, place], values[row, place] = best[row, place - 1], values[row, place - 1]
                place -= 1
            best[row, place], values[row, place] = column, value
    return best, values


@njit(cache=True, nogil=True)
def _at(left: Any, right: Any, width: int, columns: Any) -> Any:
    (starts, inner, weights), (right_starts, right_columns, right_values) = left, right
    # Places count from 1, and the last is for UNKNOWN.
    sums, places = np.zeros(columns.shape, np.float32), np.zeros(width + 1, np.int16)
    for row in range(len(columns)):
        for place, column in enumerate(columns[row]):
            places[column] = place + 1
        for at in range(starts[row], starts[row + 1]):
            for entry in range(right_starts[inner[at]], right_starts[inner[at] + 1]):
                asked = places[right_columns[entry]]
                if asked:
                    sums[row, asked - 1] += weights[at] * right_values[entry]
        for column in columns[row]:
            places[column] = 0
    return sums


@njit(cache=True, nogil=True)
def _overlaps(left: Any, rows: Any, width: int, chosen: Any) -> Any:
    (starts, columns, values), (row_starts, row_columns, row_values) = left, rows
    sums, dense = np.zeros(chosen.shape, np.float32), np.zeros(width, np.float32)
    for row in range(len(chosen)):
        for at in range(starts[row], starts[row + 1]):
            dense[columns[at]] += values[at]
        for place, other in enumerate(chosen[row]):
            if other != UNKNOWN:
                for entry in range(row_starts[other], row_starts[other + 1]):
                    sums[row, place] += dense[row_columns[entry]] * row_values[entry]
        for at in range(starts[row], starts[row + 1]):
            dense[columns[at]] = 0
    return sums


@njit(cache=True, nogil=True)
def _merged(wishes: Any, barred: Any, fallback: Any, width: int, count: int) -> Any:
    chosen = np.full((len(wishes), count), UNKNOWN, np.int32)
    taken_by = np.zeros(width, np.int32)
    for row in range(len(wishes)):
        for column in barred[1][barred[0][row] : barred[0][row + 1]]:
            taken_by[column] = row + 1
        size = 0
        for at in range(wishes.shape[1] + len(fallback)):
            column = wishes[row, at] if at < wishes.shape[1] else fallback[at - wishes.shape[1]]
            if column != UNKNOWN and taken_by[column] != row + 1:
                chosen[row, size], taken_by[column] = column, row + 1
                size += 1
                if size == count:
                    break
    return chosen
