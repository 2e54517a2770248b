"""The append-only JSON Lines log of a run. Writers never wait for readers."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from nbtrain.core.events import Event, EventKind

FROM_SCRATCH = -1
"""The step of a rewind that drops everything that a stage has reported."""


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
    """Follows a log. `events` holds what stands after any rewinds, and `progress` each stage's latest progress."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self.events: list[Event] = []
        self.progress: dict[str, Event] = {}
        self.rewinds = 0

    def refresh(self) -> bool:
        """Read what is new, and say whether `events` changed."""
        before = (len(self.events), self.rewinds)
        for event in self._new_events():
            if event["kind"] == EventKind.PROGRESS:
                self.progress[event["stage"]] = event
            elif event["kind"] == EventKind.REWIND:
                self.events = [kept for kept in self.events if not _undone(kept, event)]
                self.rewinds += 1
            else:
                self.events.append(event)
        return (len(self.events), self.rewinds) != before

    def _new_events(self) -> Iterator[Event]:
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            return
        with file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                try:
                    event = json.loads(line)
                except ValueError:
                    continue
                if isinstance(event, dict) and {"kind", "stage", "step"} <= event.keys():
                    yield event


def _undone(event: Event, rewind: Event) -> bool:
    if event["stage"] != rewind["stage"]:
        return False
    return bool(rewind["step"] == FROM_SCRATCH or (event["step"] is not None and event["step"] > rewind["step"]))


def read_events(path: Path) -> list[Event]:
    reader = EventReader(path)
    reader.refresh()
    return reader.events
