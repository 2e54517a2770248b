"""A scheduler or a shutdown warns every process of a run before it kills them, and that is time enough to save."""

import signal
from contextlib import suppress

from nbtrain.kernels_support.store.folder import RunFolder

WARNINGS = (signal.SIGUSR2, signal.SIGTERM)
"""Slurm sends the first shortly before the time limit, and the second on scancel."""
SHOW_STACK = signal.SIGURG
"""Makes a worker print where it is. One that is not yet listening ignores it."""


def stop_on_signals(folder: RunFolder) -> None:
    def request_stop(*_: object) -> None:
        with suppress(OSError):
            folder.request_stop()

    for number in WARNINGS:
        signal.signal(number, request_stop)
