"""Put a worker's death or silence into words: the cause, and a next step."""

import errno
import os
import shutil
import signal
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, is_out_of_memory
from nbtrain.core.options import flag_of
from nbtrain.core.text import duration, without_escapes
from nbtrain.kernels_support.store.folder import RunFolder

_FULL_BYTES = 1 << 20
STOPPED_CODE = 75
"""A worker's exit status after a stop request."""
_BUSY_PHASES = ("Training", "Evaluating")
_USUAL_PAUSES = 3


def record_of(error: BaseException, folder: Path) -> dict[str, Any]:
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, InputError):
        kind, text = "input", str(error)
    elif is_out_of_memory(error):
        kind = "memory"
    elif getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in text or _is_full(folder):
        kind = "disk"
    else:
        kind = "crash"
    return {"kind": kind, "text": text[:2000], "time": time.time()}


def _is_full(folder: Path) -> bool:
    """Some writers, torch.save among them, hide the system's error behind their own."""
    try:
        return shutil.disk_usage(folder).free < _FULL_BYTES
    except OSError:
        return False


def explain(codes: dict[int, int], records: dict[int, dict[str, Any]], options: dict[str, Any], log_tail: str) -> str:
    """`codes` are the exit statuses of the ranks that ended by themselves, and `records` what any of them wrote."""

    def who(rank: int) -> str:
        return f"Worker {rank}" if options["procs"] > 1 or options.get("hosts") else "The worker"

    is_compiled = {"graphs", "layers"} & set(str(options.get("compile")).split(","))
    plainly = ' If a fast path is at fault, run.resume(compile="off") does without.' if is_compiled else ""
    # When one rank is killed, the others only report that they lost it.
    if killed := [(rank, -code) for rank, code in codes.items() if code < 0 and rank not in records]:
        rank, number = killed[0]
        if number == signal.SIGKILL:
            return (
                f"{who(rank)} was killed (SIGKILL), which most often means that the machine ran out of memory"
                f"{' or lost its connection' if options.get('hosts') else ''}. "
                f"{_use_less(options)}"
            )
        return (
            f"{who(rank)} was ended by {signal.Signals(number).name}. run.logs() has its output, "
            f"and run.resume() tries again.{plainly}"
        )
    if not records:
        rank, code = next(iter(codes.items()))
        return (
            f"{who(rank)} exited with status {code}. run.resume() tries again. "
            f"Its last output:\n{without_escapes(log_tail).strip()}"
        )
    rank, record = min(records.items(), key=lambda item: item[1]["time"])
    if record["kind"] == "input":
        return str(record["text"])
    if record["kind"] == "memory":
        return f"{who(rank)} ran out of memory. {_use_less(options)}\n{record['text']}"
    if record["kind"] == "disk":
        return "The disk is full. Free some space, then run.resume() goes on from the last checkpoint."
    is_missing = record["text"].startswith("ModuleNotFoundError")
    install = f" Install the package first, with {sys.executable} -m pip." if is_missing else plainly
    return (
        f"{who(rank)} raised {record['text']}\nrun.logs() has the traceback, "
        f"and run.resume() tries again from the last checkpoint.{install}"
    )


def as_trained(options: dict[str, Any], resolved: dict[str, Any], stage: str) -> dict[str, Any]:
    """Return the options with the stage's batch filled in, and `batch_option` naming the one that changes it."""
    own, merged = f"{stage}_batch_size", options | resolved
    if own in options:
        return merged | {"batch_size": merged[own] or merged["batch_size"], "batch_option": options[own] and own}
    return merged


def _use_less(options: dict[str, Any]) -> str:
    name = "batch_size" if options.get("batch_size") or "batch_tokens" not in options else "batch_tokens"
    size = options.get(name) or (2048 if name == "batch_tokens" else None)
    if size is None:
        return "Close other programs, choose a smaller model, or give run.resume() a small batch_size."
    if size < 2:
        return (
            "The batch is as small as can be. Close other programs or choose a smaller model; run.resume() tries again."
        )
    same_step = f", grad_accum={2 * options['grad_accum']}" if "grad_accum" in options else ""
    name = options.get("batch_option") or name
    return f"run.resume({name}={size // 2}{same_step}) goes on from the last checkpoint with less."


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
