"""A run's folder as the plain data that views take. It imports no widget library and executes nothing."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.events import UNUSED, UNUSED_FILE, Event, EventKind, unused_notes
from nbtrain.core.files import digest, read_json
from nbtrain.core.text import without_escapes
from nbtrain.kernels_support.store.catalog import opening_code
from nbtrain.kernels_support.store.event_log import EventReader, is_undone
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.kernels_support.store.models import stage_of
from nbtrain.training.review import QUEUE, decision_files, read_decisions, read_queue

_SUSPECTS = 100
_MOST_POINTS = 300
_NOT_CURVES = ("epoch",)
_LAST = ("lr", "grad_norm")
SECTIONS = ("header", "curves", "results", "review", "samples", "attention", "embeddings", "data", "logs")
_FRAME_KINDS = (EventKind.SAMPLES, EventKind.ATTENTION, EventKind.EMBEDDINGS)
_MOST_FRAMES, _FRAME_BYTES = 16, 1_500_000
_KEPT_FRAMES, _LOG_BYTES = 2000, 12_000
# A later event with the same values in these fields replaces an earlier one.
_IDENTITY: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_FRAME_KINDS, ("stage", "step")),
    EventKind.TABLE: ("tab", "title"),
    EventKind.NOTE: ("text",),
    EventKind.WARNING: ("topic",),
    EventKind.VERDICT: ("stage",),
}


def review_version(run: Path) -> list[tuple[int, int]]:
    """Return a value that changes with the suspects and with any decision."""
    stamps = []
    for path in (*run.glob(f"stages/*/{QUEUE}"), *decision_files(run)):
        with suppress(FileNotFoundError):  # Another run may just have been deleted.
            stamps.append((path.stat().st_mtime_ns, path.stat().st_size))
    return stamps


def review_section(run: Path) -> dict[str, Any]:
    if not (queue := read_queue(run)):
        return {"rows": []}
    made, rows = read_decisions(run), _ranked(queue)
    undecided = [row for row in rows if row["position"] not in made]
    return queue | {
        "rows": (undecided or rows)[:_SUSPECTS],
        "offered": len(rows),
        "version": digest([row["position"] for row in rows]),
        "decisions": {str(position): decision for position, decision in made.items()},
    }


def suspects_near(run: Path, asked: Any) -> dict[str, Any]:
    """`asked` comes from a browser, and has a `rank`."""
    if not isinstance(asked, dict) or type(rank := asked.get("rank")) is not int:
        raise InputError("Suspects are asked for by their rank.")
    start = max(rank - _SUSPECTS // 2, 0)
    return {"rows": _ranked(read_queue(run) or {"rows": []})[start : start + _SUSPECTS]}


def _ranked(queue: dict[str, Any]) -> list[dict[str, Any]]:
    return [row | {"rank": rank} for rank, row in enumerate(queue["rows"], 1)]


class Thinned:
    """A series whose neighbouring points are averaged in pairs whenever it grows too long."""

    def __init__(self) -> None:
        self._buckets: list[list[float]] = []
        self._width = 1

    def add(self, step: int, value: float) -> None:
        if self._buckets and self._buckets[-1][0] == step and self._buckets[-1][2] == 1:
            self._buckets.pop()
        if self._buckets and self._buckets[-1][2] < self._width:
            self._buckets[-1] = [step, self._buckets[-1][1] + value, self._buckets[-1][2] + 1]
            return
        if len(self._buckets) == _MOST_POINTS:
            pairs = zip(self._buckets[::2], self._buckets[1::2], strict=True)
            self._buckets = [[second[0], first[1] + second[1], first[2] + second[2]] for first, second in pairs]
            self._width *= 2
        self._buckets.append([step, value, 1])

    def rewind(self, step: int) -> bool:
        """Drop what came after, and say whether anything is left."""
        self._buckets = [bucket for bucket in self._buckets if bucket[0] <= step]
        return bool(self._buckets)

    def points(self) -> list[list[float]]:
        return [[step, float(f"{total / count:.5g}")] for step, total, count in self._buckets]


class Curves:
    def __init__(self) -> None:
        self._series: dict[tuple[str, str], Thinned] = {}
        self._bests: dict[str, list[Event]] = {}
        self.latest: dict[str, dict[str, float]] = {}

    def add(self, event: Event) -> None:
        stage = event["stage"]
        if event.get("best"):
            self._bests[stage] = [*self._bests.get(stage, [])[-20:], event]
        for name, value in event["values"].items():
            if value is not None and name not in _NOT_CURVES:
                self._series.setdefault((stage, name), Thinned()).add(event["step"], value)
                self.latest.setdefault(stage, {})[name] = value

    def rewind(self, stage: str, step: int) -> None:
        self._series = {key: series for key, series in self._series.items() if key[0] != stage or series.rewind(step)}
        self._bests[stage] = [best for best in self._bests.get(stage, []) if best["step"] <= step]
        if left := {name: series.points()[-1][1] for (own, name), series in self._series.items() if own == stage}:
            self.latest[stage] = left
        else:
            self.latest.pop(stage, None)

    def best_steps(self) -> dict[str, int]:
        """Return the step of each stage's model that is kept."""
        return {stage: bests[-1]["step"] for stage, bests in self._bests.items() if bests}

    def charts(self) -> list[dict[str, Any]]:
        """Return a chart for each stage and metric, in which train_X shares the axes with X."""
        charts: dict[tuple[str, str], dict[str, Any]] = {}
        for (stage, name), series in self._series.items():
            title, best = name.removeprefix("train_"), (self._bests.get(stage) or [{}])[-1]
            chart = charts.setdefault(
                (stage, title),
                {"stage": stage, "title": title, "best": best.get("step"), "series": []},
            )
            chart["series"].append(
                {
                    "name": name,
                    "training": name != title or name in _LAST,
                    "points": series.points(),
                    "kept": best.get("values", {}).get(name),
                }
            )
        stages = list(self.latest)
        return sorted(
            charts.values(),
            key=lambda chart: (stages.index(chart["stage"]), chart["title"] in _LAST, chart["title"] != "loss"),
        )


def view_file(folder: RunFolder, stage: str, name: str) -> Path:
    """Names come from the log or from a browser, and must not reach outside the stage's views."""
    if not re.fullmatch(r"[0-9a-f]+\.(json|npy)", name) or not re.fullmatch(r"[\w+.@-]+", stage) or stage == "..":
        raise InputError(f"{name} is not one of this run's files.")
    path = folder.stage(stage) / "views" / name
    if not path.resolve().is_relative_to(folder.path.resolve()):
        raise InputError(f"{name} is a link out of this run's folder.")
    return path


class RunView:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._record = folder.record()
        self._reader = EventReader(folder.events)
        self._is_new = True
        self._last_header: dict[str, Any] = {}
        self._scores: dict[str, Any] = {}
        self._yours: str | None = None
        self._review_version: object = None
        self.curves = Curves()
        self._chosen: dict[str, tuple[int, str]] = {}
        self._progress: dict[str, Event] = {}
        self._kept: dict[str, dict[Any, Event]] = {kind: {} for kind in _IDENTITY}

    @property
    def name(self) -> str:
        return str(self._record["name"])

    def refresh(self) -> set[str]:
        """Read what is new, and return the sections that it touches: at first, all of them."""
        touched = set(SECTIONS) if self._is_new else {"header", "logs"}
        self._is_new = False
        with suppress(OSError):
            if (version := review_version(self.folder.path)) != self._review_version:
                self._review_version, touched = version, touched | {"review"}
        for event in self._reader.new_events(skim=True):
            with suppress(KeyError, TypeError):  # One malformed event must not hide the rest.
                touched.update(self._take(event))
        is_active = self.folder.state()["status"] in ACTIVE
        before, self._chosen = (
            self._chosen,
            {
                stage: (step, "so far" if is_active and not self.folder.result(stage) else "finally")
                for stage, step in self.curves.best_steps().items()
            },
        )
        was_yours = self._yours
        with suppress(InputError, LookupError):
            self._yours = None if is_active else stage_of(self.folder, None)[0]
        if before != self._chosen or was_yours != self._yours:
            touched.update(map(str, _FRAME_KINDS))
        return touched

    def _take(self, event: Event) -> Sequence[str]:
        kind = event["kind"]
        if kind == EventKind.METRICS:
            self.curves.add(event)
            return ["curves"]
        if kind == EventKind.PROGRESS:
            self._progress[event["stage"]] = event
            return []
        if kind == EventKind.REWIND:
            self.curves.rewind(event["stage"], event["step"])
            for its_kind, kept in self._kept.items():
                self._kept[its_kind] = {key: old for key, old in kept.items() if not is_undone(old, event)}
            return SECTIONS
        kept = self._kept[kind]
        kept[tuple(event[field] for field in _IDENTITY[kind])] = event
        if kind not in _FRAME_KINDS:
            return [{"metrics": "curves", "results": "results"}.get(event.get("tab", ""), "data")]
        if len(kept) > _KEPT_FRAMES:
            self._kept[kind] = dict(list(kept.items())[::2])
        return [str(kind)]

    def section(self, name: str) -> Any:
        if name in _FRAME_KINDS:
            return self._thinned_frames(name)
        if name == "curves":
            return {"charts": self.curves.charts(), "tables": self._tables_of("metrics")}
        if name == "results":
            return {"tables": self._tables_of("results")}
        if name == "review":
            return review_section(self.folder.path)
        if name == "data":
            notes = [note["text"] for note in self._kept[EventKind.NOTE].values()]
            if not any(note.startswith(UNUSED) for note in notes):
                notes += unused_notes(read_json(self.folder.path / UNUSED_FILE, []))
            return {"notes": notes, "tables": self._tables_of("data")}
        return self.header() if name == "header" else without_escapes(self.folder.log_text(_LOG_BYTES))

    def header(self) -> dict[str, Any]:
        """That of a deleted run is the last that was seen."""
        if self._last_header and not self.folder.exists():
            return self._last_header | {"status": "deleted", "phase": None}
        self._last_header = self._header()
        return self._last_header

    def scores(self) -> dict[str, Any]:
        """They too outlast the run."""
        with suppress(InputError):
            self._scores = self.folder.scores()
        return self._scores

    def _header(self) -> dict[str, Any]:
        try:
            self._record = self.folder.record()
        except InputError as error:
            state = {"status": "failed", "cause": str(error)} if self.folder.exists() else {"status": "deleted"}
        else:
            state = self.folder.state()
        record, status = self._record, state["status"]
        names = [stage["name"] for stage in record["stages"]]
        finished = [name for name in names if self.folder.result(name)]
        current = state.get("stage") or next((name for name in names if name not in finished), names[-1])
        progress = self._progress.get(current, {})
        if status == "done" and progress.get("unit"):  # The count of a last chore, and not of training steps.
            progress = {}
        active = status in ACTIVE
        phase = self.folder.phase(state, progress)
        latest = self.curves.latest.get(current) or next(reversed(self.curves.latest.values()), {})
        headline = [
            name
            for name in ("train_loss", record["options"].get("best_by") or next(iter(latest), ""))
            if name in latest
        ]
        return {
            "id": self.folder.id,
            "name": record["name"],
            "call": opening_code(self.folder, by_name=False),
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
            "machine": state.get("machine"),
            "cause": without_escapes(state.get("cause") or ""),
            "warnings": [
                *(warning["text"] for warning in self._kept[EventKind.WARNING].values()),
                *filter(None, [active and state.get("warning")]),
            ],
            "verdicts": [
                {"text": verdict["text"], "good": verdict["good"]}
                for verdict in self._kept[EventKind.VERDICT].values()
                if verdict["stage"] in finished
            ],
        }

    def _is_chosen(self, event: Event) -> bool:
        return bool(self._chosen.get(event["stage"], [None])[0] == event["step"])

    def _is_readable(self, event: Event) -> bool:
        try:
            names = filter(None, (event["file"], event.get("points")))
            return all(view_file(self.folder, event["stage"], name).exists() for name in names)
        except InputError:
            return False

    def _tables_of(self, tab: str) -> list[Event]:
        return [table for (its_tab, _), table in self._kept[EventKind.TABLE].items() if its_tab == tab]

    def _thinned_frames(self, kind: str) -> dict[str, Any]:
        """Keep evenly spaced steps, with the first, the last and those of the kept models, within a budget of bytes."""
        events = [event for event in self._kept[kind].values() if self._is_readable(event)]
        if events:
            size = view_file(self.folder, events[-1]["stage"], events[-1]["file"]).stat().st_size
            count = min(len(events), _MOST_FRAMES, max(_FRAME_BYTES // max(size, 1), 2))
            spaced = {round(number * (len(events) - 1) / max(count - 1, 1)) for number in range(count)}
            events = [event for place, event in enumerate(events) if place in spaced or self._is_chosen(event)]
        own = [event for event in events if event["stage"] == self._yours]
        yours = next(filter(self._is_chosen, own) if self._yours in self._chosen else reversed(own), None)
        frames = [
            {
                "stage": event["stage"],
                "step": event["step"],
                "kept": self._chosen[event["stage"]][1] if self._is_chosen(event) else None,
                "is_yours": event is yours,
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
            document: dict[str, Any] = read_json(view_file(self.folder, event["stage"], event[key]), {})
        except ValueError:  # Views are not flushed, so a power cut can leave one empty.
            return {}
        return document
