"""Notice that workers have gone quiet in the middle of training, as they do when a reward function never returns."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nbtrain.core.options import flag_of
from nbtrain.core.text import duration
from nbtrain.kernels_support.store.folder import RunFolder

_BUSY_PHASES = ("Training", "Evaluating")
_USUAL_PAUSES = 3


class StallWatch:
    def __init__(self, folder: RunFolder, inputs: Mapping[str, Any]) -> None:
        self._folder, self._limit = folder, float(os.environ.get("NBTRAIN_STALL_SECONDS", "60"))
        names = {name.partition(".")[0] for name, described in inputs.items() if "function" in described}
        self._functions = sorted(map(flag_of, names))
        self._size, self._since, self._longest, self._was_busy = -1, time.monotonic(), 0.0, False

    def warning(self, phase: str | None) -> str | None:
        """Call now and then. A pause counts only if it is far longer than any that the stage has come back from."""
        now = time.monotonic()
        with suppress(OSError):
            if (size := self._folder.events.stat().st_size) != self._size:
                self._longest = max(self._longest, now - self._since if self._was_busy else 0)
                self._size, self._since = size, now
        self._was_busy = phase in _BUSY_PHASES
        if not self._was_busy or now - self._since < (limit := max(self._limit, _USUAL_PAUSES * self._longest)):
            return None
        suspect = f" {' or '.join(self._functions)} may be stuck." if self._functions else ""
        return (
            f"The run has made no progress for over {duration(limit)}.{suspect} "
            "The log shows where the workers are, and stopping the run ends them."
        )
