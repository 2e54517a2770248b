"""How a step's rows are cut into forward passes. Every rank cuts them alike."""

import math

import numpy as np

from nbtrain.training.context import Context
from nbtrain.training.objective import Objective
from nbtrain.training.torch_options import TorchOptions


class MicroBatches:
    def __init__(self, objective: Objective, options: TorchOptions, context: Context) -> None:
        self._objective, self._context, self._asked = objective, context, options.micro_batches
        self._most_tokens = options.micro_batch and options.micro_batch * self._width(np.arange(len(objective.lengths)))
        """In one pass, with padding. A step of short rows is therefore cut less than one of long rows."""

    def shares(self, rows: np.ndarray) -> list[np.ndarray]:
        """This rank's rows for each pass. The last ones may be empty."""
        return np.array_split(rows[self._context.rank :: self._context.world_size], self._count(rows))

    def rows_in_a_pass(self, rows: np.ndarray) -> int:
        return math.ceil(self._own(rows) / self._count(rows))

    def halve(self, rows: np.ndarray) -> bool:
        """After a pass over some of these rows did not fit. False if it cannot be made smaller."""
        if (each := self.rows_in_a_pass(rows)) == 1 or not self._objective.splits:
            return False
        self._most_tokens = math.ceil(each / 2) * self._width(rows)
        return True

    def _count(self, rows: np.ndarray) -> int:
        if not self._most_tokens or not self._objective.splits:
            return self._asked
        return max(self._asked, math.ceil(self._own(rows) / max(self._most_tokens // self._width(rows), 1)))

    def _own(self, rows: np.ndarray) -> int:
        return math.ceil(len(rows) / self._context.world_size)

    def _width(self, rows: np.ndarray) -> int:
        """Replies that are yet to be sampled have no length, so such rows count alike."""
        return 1 if self._objective.samples_from_model else max(int(self._objective.lengths[rows].max()), 1)
