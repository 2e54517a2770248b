"""A stage's checkpoints. Each appears whole or not at all, and only the last and the best are kept.

A checkpoint holds models/<variant>/ and perhaps predictions.parquet, as a finished stage does, and in
resume/ whatever else training needs to go on.
"""

import fcntl
import os
import shutil
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.core import migrate, trust
from nbtrain.core.files import PARTIAL, publish_folder, read_json, remove_folder, write_json

_RECORD = "checkpoint.json"


def variant_folder(variant: str) -> str:
    """Not every file system takes a colon."""
    return variant.replace(":", "-")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    best_step: int | None
    state: dict[str, Any]


class Hold:
    """While this lives, training does not prune the checkpoint. Raises FileNotFoundError if it came too late."""

    def __init__(self, checkpoint: Path) -> None:
        descriptor = os.open(checkpoint / _RECORD, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        (checkpoint / _RECORD).stat()


def _remove_unless_held(checkpoint: Path) -> None:
    with (checkpoint / _RECORD).open("a") as record:
        fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (checkpoint / _RECORD).unlink()  # A reader that was waiting for the lock sees this.
    remove_folder(checkpoint)


class Checkpoints:
    def __init__(self, folder: Path, *, is_main: bool = True, barrier: Callable[[], None] = lambda: None) -> None:
        self.folder, self._is_main, self._barrier = folder, is_main, barrier

    def last(self) -> Checkpoint | None:
        return self._open(max(self._steps(), default=None))

    def best(self) -> Checkpoint | None:
        """Return the best one, or the last if none has been evaluated."""
        last = self.last()
        return (last and self._open(last.best_step)) or last

    def being_written(self) -> bool:
        return (self.folder / f".next{PARTIAL}").exists()

    @contextmanager
    def writing(self, step: int, best_step: int | None, state: dict[str, Any]) -> Iterator[Path]:
        """Every rank enters, and writes its part into the folder that this yields."""
        scratch = self.folder / f".next{PARTIAL}"
        if self._is_main:
            self.clear_leftovers()
            (scratch / "resume").mkdir(parents=True)
        self._barrier()
        yield scratch
        self._barrier()
        if self._is_main:
            write_json(scratch / _RECORD, {"step": step, "best_step": best_step, "state": state}, indent=None)
            with suppress(OSError):  # Training does not depend on it.
                trust.sign(trust.code_in(scratch))
            # A second checkpoint of a step gets a new name, so that there is no moment without one.
            serial = 1 + max((serial for known, serial in self._names() if known == step), default=-1)
            publish_folder(scratch, self._path(step, serial))
            self._prune(step, best_step)
        self._barrier()

    def clear_leftovers(self) -> None:
        for leftover in self.folder.glob(f".*{PARTIAL}"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _prune(self, last_step: int, best_step: int | None) -> None:
        newest = dict(sorted(self._names()))
        for step, serial in self._names():
            # One that is held, or open on a Windows drive, stays until the next time.
            with suppress(BlockingIOError, PermissionError):
                if step not in (last_step, best_step) or serial != newest[step]:
                    _remove_unless_held(self._path(step, serial))
                elif step != last_step:
                    remove_folder(self._path(step, serial) / "resume")

    def _open(self, step: int | None) -> Checkpoint | None:
        serials = [serial for known, serial in self._names() if known == step]
        if step is None or not serials:
            return None
        path = self._path(step, max(serials))
        record = read_json(path / _RECORD)
        return record and Checkpoint(path, step, record["best_step"], migrate.checkpoint_state(record["state"]))

    def _path(self, step: int, serial: int) -> Path:
        return self.folder / f"step-{step}-{serial}"

    def _names(self) -> list[tuple[int, int]]:
        parts = (path.name.split("-") for path in self.folder.glob("step-*-*"))
        return [(int(part[1]), int(part[2])) for part in parts if len(part) == 3 and (part[1] + part[2]).isdigit()]

    def _steps(self) -> list[int]:
        return [step for step, _ in self._names()]
