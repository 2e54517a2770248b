"""What a server keeps of runs: those that the sidebar lists, and those that are open in a browser."""

import json
import os
import secrets
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from nbtrain.core.text import figure, without_escapes
from nbtrain.kernels_support.store import catalog
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.widgets.summary import GroupView, state_of, summarise
from nbtrain.widgets.view_model import RunView

_MOST_NOTEBOOKS, _MOST_FOLDERS = 500, 5000
Subject = RunFolder | Mapping[str, RunFolder | None]
"""A run, or several by their ids."""
_MOST_VIEWS = 32
_PASSED_OVER = (".", "nbtrain_runs", "node_modules")


class Listing:
    """A run that has ended is read again only when its folder changes."""

    def __init__(self, root: Path) -> None:
        self._root, self._lock = root.expanduser().resolve(), threading.Lock()
        self._prefixes = [f"{path}/".replace("//", "/") for path in (root.expanduser().absolute(), self._root)]
        self._gone: set[Path] = set()
        self._known: dict[str, tuple[int, RunFolder, dict[str, Any] | None]] = {}

    def rows(self) -> list[dict[str, Any]]:
        order = {"running": 0, "queued": 1}
        return sorted((row for _, row in self._scan()), key=lambda row: (order.get(row["status"], 2), -row["created"]))

    def find(self, run_id: str) -> RunFolder | None:
        known = (
            folder for _, folder, row in list(self._known.values()) if row and row["id"] == run_id and folder.exists()
        )
        if found := next(known, None):
            return found
        runs = self._scan()
        found = next((folder for folder, row in runs if row["id"] == run_id), None)
        return found or next((folder for folder, row in runs if row["formerId"] == run_id), None)

    def notebook_of(self, folder: RunFolder) -> str | None:
        """Return where it was, or else the nearest one under the root that has the run's cell, as after a renaming."""
        origin = _origin(folder, folder.record())
        if (known := self._within(origin.get("notebook"))) is None or (self._root / known).is_file():
            return known
        found: list[tuple[bool, int, Path]] = []
        for path in islice(self._notebooks((self._root / known).parent), _MOST_NOTEBOOKS):
            with suppress(OSError):
                if origin.get("cell") and json.dumps(origin["cell"]).encode() in (content := path.read_bytes()):
                    found.append((folder.id.encode() not in content, len(found), path))  # A copy has the same cells.
        return str(min(found)[2].relative_to(self._root)) if found else None

    def _notebooks(self, nearest: Path) -> Iterator[Path]:
        yield from sorted(nearest.glob("*.ipynb"))
        for parent, folders, files in islice(os.walk(self._root), _MOST_FOLDERS):
            folders[:] = [name for name in folders if not name.startswith(_PASSED_OVER)]
            yield from (Path(parent, name) for name in files if name.endswith(".ipynb") and Path(parent) != nearest)

    def _find_moved_roots(self) -> None:
        """Look once for the new place of each folder of runs that has gone from under the root."""
        gone = {root for root in catalog.known_roots() if self._within(str(root)) is not None and not root.exists()}
        if gone - self._gone:
            for parent, folders, _ in islice(os.walk(self._root), _MOST_FOLDERS):
                if "nbtrain_runs" in folders:
                    catalog.remember_root(Path(parent, "nbtrain_runs"))
                folders[:] = [name for name in folders if not name.startswith(_PASSED_OVER)]
        self._gone = gone

    def _scan(self) -> list[tuple[RunFolder, dict[str, Any]]]:
        with self._lock:
            before, known = self._known, {}
            self._find_moved_roots()
            for runs in {*catalog.known_roots(), self._root / "nbtrain_runs"}:
                with suppress(OSError), os.scandir(runs) as entries:
                    is_inside = runs.resolve().is_relative_to(self._root)
                    for entry in entries:
                        # Writing state.json or run.json replaces it, which touches the folder.
                        with suppress(OSError, ValueError, KeyError, TypeError):
                            if entry.name.startswith(".") or not entry.is_dir(follow_symlinks=False):
                                continue
                            changed, old = entry.stat().st_mtime_ns, before.get(entry.path)
                            if old and old[0] == changed and not (old[2] and old[2]["status"] in ACTIVE):
                                known[entry.path] = old
                            else:
                                folder = RunFolder(runs / entry.name)
                                known[entry.path] = (changed, folder, self._row(folder, is_inside))
            self._known = known
            return [(folder, row) for _, folder, row in known.values() if row]

    def _row(self, folder: RunFolder, is_inside: bool) -> dict[str, Any] | None:
        record = folder.record()
        origin, former = _origin(folder, record), RunFolder(Path(record["root"], folder.path.name))
        if not is_inside and all(self._within(origin.get(place)) is None for place in ("folder", "notebook")):
            return None
        state = folder.state()
        status, progress = state["status"], state.get("progress") or {}
        active, result = status in ACTIVE, state.get("result")
        return {
            "id": folder.id,
            # Saved notebooks know a run by where it lay before its folder was renamed.
            "formerId": None if former.exists() else former.id,
            "name": str(record["name"]),
            "call": catalog.opening_code(folder, by_name=False),
            "engine": record["engine"],
            "created": float(record["created"]),
            "status": status,
            "phase": folder.phase(state, progress) if active else None,
            "fraction": 1
            if status == "done"
            else (progress.get("done") or 0) / (progress.get("total") or float("inf")),
            "secondsLeft": progress.get("seconds_left") if active else None,
            "memory": state.get("memory") if active else None,
            "gpuMemory": progress.get("gpu_bytes") if active else None,
            "spark": state.get("spark", []),
            "result": f"{result[0]} {figure(result[1])}" if result else None,
            "cause": without_escapes(state.get("cause") or "")[:300] or None,
            "notebook": self._within(origin.get("notebook")),
            "cell": origin.get("cell"),
            "sweep": origin.get("sweep"),
        }

    def _within(self, path: str | None) -> str | None:
        """Return the path as the server names it, or None if it lies outside the root."""
        whole = os.path.normpath(path or ".")
        return next((whole[len(prefix) :] for prefix in self._prefixes if f"{whole}/".startswith(prefix)), None)


def _origin(folder: RunFolder, record: dict[str, Any]) -> dict[str, Any]:
    """Return where the run was started, with a notebook that has moved together with it in its new place."""
    origin: dict[str, Any] = record["origin"]
    if notebook := origin.get("notebook"):
        beside = os.path.normpath(folder.path.parent / os.path.relpath(notebook, record["root"]))
        return origin | {"notebook": beside} if Path(beside).is_file() else origin
    return origin


@dataclass
class _Open:
    view: RunView | GroupView
    serial: str = field(default_factory=lambda: secrets.token_hex(4))
    changes: Counter[str] = field(default_factory=Counter)
    summary: dict[str, Any] = field(default_factory=dict)


class Views:
    def __init__(self) -> None:
        self._open: dict[Any, _Open] = {}
        self._lock = threading.Lock()

    def news(self, subject: Subject, have: list[str]) -> dict[str, Any]:
        """A view says which versions of its sections it has, and gets what is newer."""
        with self._lock:
            own = self._refreshed(subject)
            versions = {name: f"{name}-{own.serial}-{count}" for name, count in own.changes.items()}
            sections = {name: own.view.section(name) for name, version in versions.items() if version not in have}
            return {"versions": list(versions.values()), "sections": sections}

    def summary(self, subject: Subject) -> dict[str, Any]:
        with self._lock:
            own = self._refreshed(subject)
            state = state_of(own.view.header())
            own.changes.update(own.view.refresh())  # The status may be newer than the log was.
            version = f"{state} {own.changes['curves']}"
            if own.summary.get("version") != version:  # Its picture takes a while.
                is_whole = not isinstance(own.view, GroupView) or own.view.is_whole
                own.summary = asdict(summarise(own.view)) | {"is_whole": is_whole, "state": state, "version": version}
            return own.summary

    def _refreshed(self, subject: Subject) -> _Open:
        key = subject if isinstance(subject, RunFolder) else tuple(subject)
        own = self._open.pop(key, None) or _Open(
            RunView(subject) if isinstance(subject, RunFolder) else GroupView(subject)
        )
        if isinstance(own.view, GroupView) and not isinstance(subject, RunFolder) and own.view.has_moved(subject):
            own = _Open(GroupView(subject))
        self._open[key] = own
        if len(self._open) > _MOST_VIEWS:
            del self._open[next(iter(self._open))]
        own.changes.update(own.view.refresh())
        return own
