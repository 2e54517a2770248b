"""A run's folder as the plain data that views take. It imports no widget library and executes nothing."""

import re
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.events import Event, EventKind
from nbtrain.core.files import read_json
from nbtrain.core.text import without_escapes
from nbtrain.kernels_support.event_log import EventReader
from nbtrain.kernels_support.folder import ACTIVE, RunFolder
from nbtrain.widgets.curves import Curves

SECTIONS = ("header", "curves", "samples", "attention", "embeddings", "data", "logs")
_FRAME_KINDS = (EventKind.SAMPLES, EventKind.ATTENTION, EventKind.EMBEDDINGS)
_MOST_FRAMES, _FRAME_BYTES = 16, 1_500_000
_LOG_BYTES = 12_000


class RunView:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._record = folder.record()
        self._reader = EventReader(folder.events)
        self._reset()

    def _reset(self) -> None:
        self._seen, self._rewinds = 0, self._reader.rewinds
        self.curves = Curves()
        self._frames: dict[str, dict[tuple[str, int], Event]] = {kind: {} for kind in _FRAME_KINDS}
        self._tables: dict[tuple[str, str], Event] = {}
        self._notes: dict[str, None] = {}
        self._warnings: dict[str, str] = {}
        self._verdicts: dict[str, dict[str, Any]] = {}

    def refresh(self) -> set[str]:
        """Read what is new, and return the sections that it touches."""
        self._reader.refresh()
        touched = {"header", "logs"}
        if self._reader.rewinds != self._rewinds:
            self._reset()
            touched = set(SECTIONS)
        for event in self._reader.events[self._seen :]:
            touched.add(self._take(event))
        self._seen = len(self._reader.events)
        return touched

    def _take(self, event: Event) -> str:
        kind = event["kind"]
        if kind == EventKind.METRICS:
            self.curves.add(event)
            return "curves"
        if kind in _FRAME_KINDS:
            self._frames[kind][event["stage"], event["step"]] = event
            return str(kind)
        if kind == EventKind.TABLE:
            self._tables[event["tab"], event["title"]] = event
            return "data" if event["tab"] == "data" else "curves"
        if kind == EventKind.NOTE:
            self._notes[event["text"]] = None
            return "data"
        if kind == EventKind.WARNING:
            self._warnings[event["topic"]] = event["text"]
        elif kind == EventKind.VERDICT:
            self._verdicts[event["stage"]] = {"text": event["text"], "good": event["good"]}
        return "header"

    def section(self, name: str) -> Any:
        if name in _FRAME_KINDS:
            return self._thinned_frames(name)
        if name == "curves":
            return {"charts": self.curves.charts(), "tables": self._tables_of("metrics")}
        if name == "data":
            return {"notes": list(self._notes), "tables": self._tables_of("data")}
        return self.header() if name == "header" else without_escapes(self.folder.log_text(_LOG_BYTES))

    def header(self) -> dict[str, Any]:
        try:
            self._record = self.folder.record()
        except InputError:
            state = {"status": "failed", "cause": f"The folder {self.folder.path} is gone."}
        else:
            state = self.folder.state()
        record, status = self._record, state["status"]
        names = [stage["name"] for stage in record["stages"]]
        finished = [name for name in names if self.folder.result(name)]
        current = state.get("stage") or next((name for name in names if name not in finished), names[-1])
        progress = self._reader.progress.get(current, {})
        active = status in ACTIVE
        phase = (
            "Stopping" if self.folder.stop_requested() else state.get("waiting") or progress.get("phase") or "Starting"
        )
        latest = self.curves.latest.get(current) or next(reversed(self.curves.latest.values()), {})
        headline = [
            name
            for name in ("train_loss", record["options"].get("best_by") or next(iter(latest), ""))
            if name in latest
        ]
        return {
            "id": self.folder.id,
            "name": record["name"],
            "engine": record["engine"],
            "status": status,
            "phase": phase if active else None,
            "stages": [
                {"name": name, "state": "done" if name in finished else "current" if name == current else "waiting"}
                for name in names
            ],
            "fraction": 1.0
            if status == "done"
            else (progress.get("done") or 0) / (progress.get("total") or float("inf")),
            **{key: progress.get(key) for key in ("done", "total", "unit", "epoch")},
            **{
                key: progress.get(key) if active else None for key in ("rate", "rate_unit", "seconds_left", "gpu_bytes")
            },
            "memory": state.get("memory") if active else None,
            "latest": {name: latest[name] for name in headline} if active else {},
            "choices": " ".join(record["choices"]),
            "cause": without_escapes(state.get("cause") or ""),
            "warnings": list(self._warnings.values()),
            "verdicts": [verdict for stage, verdict in self._verdicts.items() if stage in finished],
        }

    def view_file(self, stage: str, name: str) -> Path:
        """Names come from the log or from a browser, and must not reach outside the stage's views."""
        if not re.fullmatch(r"[0-9a-f]+\.(json|npy)", name) or not re.fullmatch(r"[\w+.@-]+", stage) or stage == "..":
            raise InputError(f"{name} is not one of this run's files.")
        return self.folder.stage(stage) / "views" / name

    def _tables_of(self, tab: str) -> list[Event]:
        return [table for (its_tab, _), table in self._tables.items() if its_tab == tab]

    def _thinned_frames(self, kind: str) -> dict[str, Any]:
        """Evenly spaced steps, always with the first and the last, within a budget of bytes."""
        events = [
            event for event in self._frames[kind].values() if self.view_file(event["stage"], event["file"]).exists()
        ]
        if events:
            size = self.view_file(events[-1]["stage"], events[-1]["file"]).stat().st_size
            count = min(len(events), _MOST_FRAMES, max(_FRAME_BYTES // max(size, 1), 2))
            events = [events[round(number * (len(events) - 1) / max(count - 1, 1))] for number in range(count)]
        frames = [
            {
                "stage": event["stage"],
                "step": event["step"],
                "points": event.get("points"),
                **self._document(event, "file"),
            }
            for event in events
        ]
        return {
            "frames": frames,
            "points": {event["points"]: self._document(event, "points") for event in events if event.get("points")},
        }

    def _document(self, event: Event, key: str) -> dict[str, Any]:
        try:
            document: dict[str, Any] = read_json(self.view_file(event["stage"], event[key]), {})
        except ValueError:  # Views are not flushed, so a power cut can leave one empty.
            return {}
        return document
