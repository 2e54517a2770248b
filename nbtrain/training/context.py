"""Everything that a stage gets from the outside. `Context(folder)` is enough to run one from a script."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import IntFlag, auto
from pathlib import Path
from typing import Any

from nbtrain.core.events import Event
from nbtrain.core.files import read_json, write_json
from nbtrain.training.checkpoints import Checkpoints
from nbtrain.training.reporter import Reporter, plain

SNAPSHOT_REQUEST = "snapshot.request"
RESOLVED_OPTIONS = "resolved.json"
_SNAPSHOT_SECONDS = 5.0
_STARTING_SHARE = 0.25
"""Of --max-time. A slow download must not leave the run without steps."""


class Stopped(Exception):
    """A stage raises this once it has saved what it can after a stop request."""


class EvaluationInterrupted(Exception):
    """A stop was requested. The evaluation is repeated on resume."""


class Due(IntFlag):
    NOTHING = 0
    STOP = auto()
    CHECKPOINT = auto()
    SNAPSHOT = auto()
    OUT_OF_TIME = auto()


class Ranks:
    """How the processes of a stage talk. This one is alone; a framework's subclass replaces it."""

    def broadcast(self, value: int) -> int:
        """Return the first rank's value."""
        return value

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, on every rank."""
        return [value]

    def total(self, value: float) -> float:
        """Return the sum over all ranks, on every rank."""
        return sum(self.gather(value))

    def barrier(self) -> None:
        self.gather(None)


class Context:
    def __init__(
        self,
        folder: Path,
        *,
        sink: Callable[[Event], None] | None = None,
        stop_requested: Callable[[], bool] = lambda: False,
        cache: Path | None = None,
        device: str = "cpu",
        insists_on_device: bool = False,
        rank: int = 0,
        world_size: int = 1,
        rendezvous: str | None = None,
        is_supervised: bool = False,
        on_tick: Callable[[], None] = lambda: None,
    ) -> None:
        """`folder` is the stage's own, and is named after it. Earlier stages' folders lie beside it."""
        self.folder, self.device = folder, device
        self.insists_on_device = insists_on_device
        """The user named the device, so the CPU may not stand in for it."""
        self.rank, self.world_size, self.rendezvous = rank, world_size, rendezvous
        self.is_main = rank == 0
        self.is_supervised = is_supervised
        """Whether another process takes over if a fast path ends this one."""
        self.cache = cache or folder.parent / "cache"
        self.ranks = Ranks()
        self.report = Reporter(sink if self.is_main else None, folder.name, folder)
        self.checkpoints = self._store("checkpoints")
        self.snapshots = self._store("snapshots")
        self.has_work_to_save = False
        """While false, a stop request may end the process at once."""
        self.prepared = 0.0
        """The seconds of computing before the first step."""
        self._stop_requested, self._on_tick = stop_requested, on_tick
        self._next_snapshot = 0.0
        self._clock_zero = self._saved = time.monotonic()
        self._max_time: float | None = None
        self._checkpoint_every = float("inf")
        folder.mkdir(parents=True, exist_ok=True)
        self.cache.mkdir(parents=True, exist_ok=True)

    def stage_folder(self, stage: str) -> Path:
        return self.folder.parent / stage

    @contextmanager
    def preparing(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.prepared += time.monotonic() - began

    def seconds_before_training(self, max_time: float | None) -> float:
        """Return how much of the budget has gone on computing, and on starting, reading and loading."""
        return self.prepared + min(self.seconds - self.prepared, _STARTING_SHARE * (max_time or 0))

    def start_clock(self, spent: float, max_time: float | None, checkpoint_every: float) -> None:
        """Call as training begins, with the seconds that it had taken before it was resumed."""
        self._saved = time.monotonic()
        self._clock_zero = self._saved - spent
        self._max_time, self._checkpoint_every = max_time, checkpoint_every
        self.has_work_to_save = True

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._clock_zero

    def tick(self) -> Due:
        """Every rank calls this after each step, and all get the same answer."""
        self._on_tick()
        due = Due.NOTHING
        now = time.monotonic()
        if self.is_main:
            if self._stop_requested():
                due |= Due.STOP
            if now - self._saved > self._checkpoint_every:
                due |= Due.CHECKPOINT
            if self._max_time is not None and self.seconds > self._max_time:
                due |= Due.OUT_OF_TIME
            if (self.folder / SNAPSHOT_REQUEST).exists():
                if now < self._next_snapshot:
                    (self.folder / SNAPSHOT_REQUEST).unlink()
                else:
                    due |= Due.SNAPSHOT
        return Due(self.ranks.broadcast(int(due)))

    @contextmanager
    def checkpoint(self, step: int, best_step: int | None, state: dict[str, Any]) -> Iterator[Path]:
        with self.checkpoints.writing(step, best_step, plain(state)) as folder:
            yield folder
        self._saved = time.monotonic()

    @contextmanager
    def snapshot(self, step: int) -> Iterator[Path]:
        """Write the present weights for `live=True`. The previous snapshot stays, since a server may be loading it."""
        began = time.monotonic()
        previous = self.snapshots.last()
        with self.snapshots.writing(step, previous.step if previous else None, {}) as folder:
            yield folder
        # Snapshots may take a tenth of the training time at most.
        self._next_snapshot = time.monotonic() + max(_SNAPSHOT_SECONDS, 10 * (time.monotonic() - began))
        if self.is_main:
            (self.folder / SNAPSHOT_REQUEST).unlink(missing_ok=True)

    def record_choices(self, chosen: Mapping[str, Any]) -> None:
        """Publish defaults that could be settled only with the model at hand, for `run.options`."""
        if self.is_main:
            path = self.folder / RESOLVED_OPTIONS
            write_json(path, read_json(path, {}) | plain(chosen))

    def _store(self, name: str) -> Checkpoints:
        return Checkpoints(self.folder / name, is_main=self.is_main, barrier=lambda: self.ranks.barrier())
