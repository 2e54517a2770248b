"""Telling that memory ran out, and going on afterwards."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from nbtrain.core.errors import is_out_of_memory


def runs_out(work: Callable[[], object]) -> bool:
    """Do the work. If memory ran out, all that it had allocated is free again on return."""
    try:
        work()
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    else:
        return False
    gc.collect()  # Only out here, since the error held the frames, and they the tensors.
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    return True


def in_pieces_that_fit(work: Callable[[np.ndarray], Sequence[Any]], rows: np.ndarray) -> Sequence[Any]:
    """`work` gives a result for each row."""
    if len(rows) == 1:
        return work(rows)
    results: list[Any] = []
    if runs_out(lambda: results.extend(work(rows))):
        return [result for half in np.array_split(rows, 2) for result in in_pieces_that_fit(work, half)]
    return results
