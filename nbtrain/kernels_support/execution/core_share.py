"""Runs that train on the same cores take a share of them each.

A run's threads wait for one another many times in a step, so with more threads than cores every run crawls.
"""

import os
import socket
import sys
import time
from contextlib import suppress

from nbtrain.core.files import digest
from nbtrain.kernels_support.execution import children
from nbtrain.kernels_support.execution.gpus import Lease

_COUNT_SECONDS = 0.5


class CoreShare:
    def __init__(self) -> None:
        allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        cores = digest([socket.gethostname(), allowed])
        self._seats = [f"cores-{cores}-{number}" for number in range(children.cores())]
        self._seat: Lease | None = None
        self._all_threads = 0
        self._next_count = 0.0

    def adjust(self) -> None:
        """Call between steps, from the thread that computes. A number of threads that the user chose stays."""
        torch = sys.modules.get("torch")
        if not torch or "OMP_NUM_THREADS" in os.environ or time.monotonic() < self._next_count:
            return
        self._next_count = time.monotonic() + _COUNT_SECONDS
        self._all_threads = self._all_threads or torch.get_num_threads()
        with suppress(OSError):
            self._seat = self._seat or Lease.take(self._seats, 1)
            runs = 1 if torch.are_deterministic_algorithms_enabled() else sum(map(_is_taken, self._seats))
            if (threads := max(self._all_threads // max(runs, 1), 1)) != torch.get_num_threads():
                torch.set_num_threads(threads)


def _is_taken(seat: str) -> bool:
    if glance := Lease.take([seat], 1, shared=True):
        glance.release()
    return glance is None
