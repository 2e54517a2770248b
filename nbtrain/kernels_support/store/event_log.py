"""The append-only JSON Lines log of a run. Writers never wait for readers."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from nbtrain.core.events import Event, EventKind

FROM_SCRATCH = -1
"""The step of a rewind that drops everything that a stage has reported."""

_SKIMMED_BYTES, _ALWAYS_READ = 3_000_000, 200
_ROUTINE = tuple(
    f'{{"kind":{gap}"{kind}"'.encode() for kind in (EventKind.METRICS, EventKind.PROGRESS) for gap in ("", " ")
)
_TAIL_BYTES, _PROBES, _PROBE_BYTES = 16_000, 24, 4000
_PROGRESS = ("phase", "done", "total", "unit", "seconds_left", "gpu_bytes")


class EventWriter:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)
        size = os.fstat(self._descriptor).st_size
        # A crash can tear the last line. Ending it keeps the next event whole.
        if size and os.pread(self._descriptor, 1, size - 1) != b"\n":
            os.write(self._descriptor, b"\n")

    def __call__(self, event: Event) -> None:
        line = json.dumps(event, separators=(",", ":"), allow_nan=False).encode() + b"\n"
        while line:
            line = line[os.write(self._descriptor, line) :]

    def rewind(self, stage: str, step: int) -> None:
        self({"kind": EventKind.REWIND, "stage": stage, "step": step, "time": round(time.time(), 2)})

    def __enter__(self) -> "EventWriter":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)


class EventReader:
    """Follows a log, and holds nothing but its place in it."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def new_events(self, *, skim: bool = False) -> Iterator[Event]:
        """Return the new events. With `skim`, a long backlog of metrics is sampled, which is enough for curves."""
        try:
            file = self._path.open("rb")
        except (FileNotFoundError, NotADirectoryError):
            return
        with file:
            stride = (os.fstat(file.fileno()).st_size - self._offset) // _SKIMMED_BYTES + 1 if skim else 1
            file.seek(self._offset)
            for line in self._whole_lines(file) if stride < 2 else _sampled(self._whole_lines(file), stride):
                try:
                    event = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if isinstance(event, dict) and {"kind", "stage", "step"} <= event.keys():
                    yield event

    def _whole_lines(self, file: IO[bytes]) -> Iterator[bytes]:
        for line in file:
            if line[-1] != ord("\n"):
                return
            self._offset += len(line)
            yield line


def _sampled(lines: Iterator[bytes], stride: int) -> Iterator[bytes]:
    """Lines of one shape are counted together, so that rare evaluations are not lost among training steps."""
    counts: dict[int, int] = {}
    passed_over: dict[int, bytes] = {}
    for line in lines:
        if not line.startswith(_ROUTINE):
            yield from passed_over.values()
            passed_over.clear()
            if b'"rewind"' in line:  # A stage begins.
                counts.clear()
            yield line
            continue
        shape = line.count(b",") * 256 + line[10]
        count = counts[shape] = counts.get(shape, 0) + 1
        if count < _ALWAYS_READ or count % stride == 0:
            passed_over.pop(shape, None)
            yield line
        else:
            passed_over[shape] = line
    yield from passed_over.values()


def is_undone(event: Event, rewind: Event) -> bool:
    if event["stage"] != rewind["stage"]:
        return False
    return bool(rewind["step"] == FROM_SCRATCH or (event["step"] is not None and event["step"] > rewind["step"]))


def read_events(path: Path) -> list[Event]:
    """Return what stands after any rewinds, without progress."""
    events: list[Event] = []
    for event in EventReader(path).new_events():
        if event["kind"] == EventKind.REWIND:
            events = [kept for kept in events if not is_undone(kept, event)]
        elif event["kind"] != EventKind.PROGRESS:
            events.append(event)
    return events


def latest_progress(log: Path, stage: str | None) -> dict[str, Any]:
    """`progress` is the stage's latest, and `spark` a sample of the training loss of the last stage that has one."""
    try:
        with log.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            probes = [os.pread(file.fileno(), _PROBE_BYTES, size * number // _PROBES) for number in range(_PROBES)]
            end = os.pread(file.fileno(), _TAIL_BYTES, max(size - _TAIL_BYTES, 0))
    except OSError:
        return {}
    progress = [
        event
        for event in _events(end, b'"progress"')
        if event["kind"] == EventKind.PROGRESS and event["stage"] == stage
    ]
    found = [*(event for probe in probes for event in _events(probe, b'"train_')[:1]), *_events(end, b'"train_')[-1:]]
    losses = {
        (event["stage"], event["step"]): value
        for event in found
        for name, value in event.get("values", {}).items()
        if name in ("train_loss", "train_logloss") and value is not None
    }
    last_stage = next(reversed(losses), (None,))[0]
    return {
        "progress": {name: progress[-1].get(name) for name in _PROGRESS} if progress else {},
        "spark": [float(f"{losses[key]:.4g}") for key in sorted(losses) if key[0] == last_stage],
    }


def _events(content: bytes, mark: bytes) -> list[dict[str, Any]]:
    events = []
    for line in content.split(b"\n"):
        if mark in line and line.startswith(b'{"kind"'):
            with suppress(ValueError):
                events.append(json.loads(line))
    return events
