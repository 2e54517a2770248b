"""Which rows make up each step. The plan is the same for any number of ranks, and resumes exactly."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# Rows are sorted by length within pools of this many steps: little padding, yet new company every epoch.
_POOL_STEPS = 50


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    taken: list[list[int]] = field(default_factory=list)
    """This epoch's [step size, steps taken] pairs. There are several only if the size changed on resume."""


class PlannedStep(NamedTuple):
    rows: np.ndarray
    position: Position
    """After this step."""
    epochs_done: float


class BatchPlan:
    def __init__(self, lengths: np.ndarray, size: int, seed: int, *, by_tokens: bool = False) -> None:
        """A step holds `size` rows over all ranks or, `by_tokens`, that many tokens with padding."""
        self.lengths, self.size, self.seed, self.by_tokens = lengths, size, seed, by_tokens
        self.steps_per_epoch = len(self._rest_of_epoch(Position())[0]) if by_tokens else math.ceil(len(lengths) / size)

    def steps_left(self, position: Position, epochs: float) -> int:
        in_this_epoch = len(self._rest_of_epoch(position)[0])
        return max(math.ceil(in_this_epoch + (epochs - position.epoch - 1) * self.steps_per_epoch - 1e-6), 0)

    def steps(self, position: Position) -> Iterator[PlannedStep]:
        """Endless."""
        while True:
            batches, earlier, already = self._rest_of_epoch(position)
            rows_left = sum(map(len, batches))
            for count, rows in enumerate(batches, already + 1):
                rows_left -= len(rows)
                after = Position(position.epoch, [*earlier, [self.size, count]])
                yield PlannedStep(rows, after, position.epoch + 1 - rows_left / len(self.lengths))
            position = Position(position.epoch + 1)

    def _rest_of_epoch(self, position: Position) -> tuple[list[np.ndarray], list[list[int]], int]:
        earlier, already = position.taken, 0
        if earlier and earlier[-1][0] == self.size:
            earlier, already = earlier[:-1], earlier[-1][1]
        rows = np.arange(len(self.lengths))
        for number, (size, count) in enumerate(earlier):
            rows = np.concatenate([rows[:0], *self._deal(rows, size, position.epoch, number)[count:]])
        return self._deal(rows, self.size, position.epoch, len(earlier))[already:], earlier, already

    def _deal(self, rows: np.ndarray, size: int, *salt: int) -> list[np.ndarray]:
        random = np.random.default_rng([self.seed, *salt])
        rows = random.permutation(rows)
        if self.by_tokens:
            batches = [rows[batch] for batch in batches_by_tokens(self.lengths[rows], size)]
        else:
            pools = np.arange(len(rows)) // (size * _POOL_STEPS)
            rows = rows[np.lexsort((self.lengths[rows], pools))]
            batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        return [batches[number] for number in random.permutation(len(batches))]


def batches_by_tokens(lengths: np.ndarray, most_tokens: int, most_rows: int | None = None) -> list[np.ndarray]:
    """Rows of like length, longest first, in batches of at most `most_tokens` once padded."""
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    batches, start = [], 0
    while start < len(order):
        rows = max(1, min(most_tokens // max(int(lengths[order[start]]), 1), most_rows or len(order)))
        batches.append(order[start : start + rows])
        start += rows
    return batches
