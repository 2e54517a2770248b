"""How ranks share the table and the dense gradients. One process needs no MPI."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
from numba import njit

from nbtrain.core.errors import InputError
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.table import SignTable, distinct
from nbtrain.training.context import Context, Ranks


def slot_roles(schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each used slot, whether it is wide, and its place among the deep ones or -1."""
    deep = np.array([slot.deep for slot in schema.used])
    return np.array([slot.wide for slot in schema.used]), np.where(deep, np.cumsum(deep) - 1, -1)


def slot_variances(schema: Schema) -> np.ndarray:
    """Return an array of used slots x labels."""
    return np.array([slot.variances or [0] * len(schema.targets) for slot in schema.used], np.float32)


@njit(cache=True, fastmath=True)
def pool(weights: Any, positions: Any, counts: Any, is_wide: Any, deep_place: Any, wides: int, padded_rows: int) -> Any:
    """Return each slot's summed wide weights, and each deep slot's mean vector. Padding repeats the real rows."""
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
    """Return each distinct sign's gradient, its shows and clicks, and its slot's variances once for each show."""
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


class Exchange:
    """The table as one process sees it."""

    def __init__(self, table: SignTable) -> None:
        self.table = table

    def look_ahead(self, signs: np.ndarray) -> np.ndarray | None:
        """Find the signs for a later `pull`, from another thread, while nothing else uses the table."""
        self.table.reserve(len(signs))
        return self.table.find(signs, add=False)

    def pull(self, signs: np.ndarray, *, add: bool, found: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights of distinct signs, and which of them the table has."""
        if found is not None:
            new = np.flatnonzero(found < 0)
            found[new] = self.table.find(signs[new], add=add)
        self._rows = self.table.find(signs, add=add) if found is None else found
        return self.table.weights(self._rows), self._rows >= 0

    def push(self, updates: np.ndarray, lr: float, helper: Executor | None = None) -> None:
        """Apply the gradients for the signs of the last pull.

        They are distinct, so a `helper` can take half of them.
        """
        half = len(updates) // 2 if helper else 0
        others = helper and helper.submit(self.table.push, self._rows[:half], updates[:half], lr)
        self.table.push(self._rows[half:], updates[half:], lr)
        if others:
            others.result()

    def total(self, values: np.ndarray) -> np.ndarray:
        return values


@njit(cache=True)
def _by_owner(signs: Any, ranks: int) -> Any:
    """Sort by counting, and return the order that groups the signs, each one's place in it, and each group's size."""
    owners = (signs % np.uint64(ranks)).astype(np.int64)
    counts = np.bincount(owners, minlength=ranks)
    order, places, filled = np.empty_like(owners), np.empty_like(owners), np.cumsum(counts) - counts
    for number, owner in enumerate(owners):
        order[filled[owner]], places[number] = number, filled[owner]
        filled[owner] += 1
    return order, places, counts


class ShardedExchange(Exchange):
    """A sign's owner is its remainder by the number of ranks. Only a batch's rows cross, by all-to-all."""

    def __init__(self, table: SignTable, world: Any) -> None:
        super().__init__(table)
        self._world = world

    def look_ahead(self, signs: np.ndarray) -> None:
        """The signs are other ranks' to look up."""

    def pull(self, signs: np.ndarray, *, add: bool, found: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        self._order, places, self._asked = _by_owner(signs, self._world.size)
        self._served = np.empty_like(self._asked)
        self._world.Alltoall(self._asked, self._served)
        mine, self._positions = distinct(self._swap(signs[self._order], self._asked, self._served))
        weights, known = super().pull(mine, add=add)

        def answer(values: np.ndarray) -> np.ndarray:
            # On rows, `take` is several times as quick as indexing.
            return self._swap(values.take(self._positions, 0), self._served, self._asked).take(places, 0)

        return answer(weights), np.ones(len(signs), bool) if add else answer(known)

    def push(self, updates: np.ndarray, lr: float, helper: Executor | None = None) -> None:
        """A sign that several ranks met gets one update with the sum, as it would in one process."""
        received = self._swap(updates.take(self._order, 0), self._asked, self._served)
        super().push(sum_rows(received, self._positions, len(self._rows)), lr)

    def total(self, values: np.ndarray) -> np.ndarray:
        summed = np.empty_like(values)
        self._world.Allreduce(values, summed)
        return summed

    def _swap(self, rows: np.ndarray, sent: np.ndarray, received: np.ndarray) -> np.ndarray:
        width = rows.shape[1] if rows.ndim > 1 else 1
        result = np.empty((received.sum(), *rows.shape[1:]), rows.dtype)
        self._world.Alltoallv([rows, sent * width], [result, received * width])
        return result


class MpiRanks(Ranks):
    def __init__(self, world: Any) -> None:
        self.world = world

    def broadcast(self, value: int) -> int:
        return int(self.world.bcast(value))

    def gather(self, value: Any) -> list[Any]:
        return list(self.world.allgather(value))

    def barrier(self) -> None:
        self.world.Barrier()


def join(context: Context) -> Any:
    """Return MPI's world, or None for one process."""
    if context.world_size == 1:
        return None
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if (world.size, world.rank) != (context.world_size, context.rank):
        raise InputError(
            f"mpiexec started {context.world_size} processes, but each sees an MPI world of {world.size}: "
            "it belongs to "
            "another MPI than mpi4py uses. Set NBTRAIN_MPIEXEC to the matching mpiexec."
        )
    context.ranks = MpiRanks(world)
    return world
