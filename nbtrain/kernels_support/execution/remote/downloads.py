"""Bring a remote run's files into its folder here. They are data: only bytes, under names that a run may have."""

import json
import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.files import digest, discard, link_file, read_json, scratch_beside, write_json
from nbtrain.kernels_support.execution.remote.connection import Connection
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.kernels_support.store.signatures import RUN_CODE

OWN_LOG = "0-mirror.log"
Stamp = list[int]
"""A remote file's size, time and inode."""
_APPENDED = re.compile(r"events\.jsonl|logs/\w[^/\\\0]*\.log")
_OF_A_STAGE = re.compile(r"stages/([^/]+)((?:/[^./\\\0][^/\\\0]*)+)")
_SHOWN_LIVE = re.compile(r"/views/[^/]+|/(?!done\.json)[^/]+\.json")
_LEAST_BYTES, _MOST_BYTES, _ROUND_SECONDS = 1 << 16, 1 << 26, 0.3


def travels(name: str) -> bool:
    """Say whether a file of a run is the same on both sides. Which files a function opened is each side's own."""
    is_own = name.casefold() == f"logs/{OWN_LOG}" or re.fullmatch(r"stages/[^/]+/opened-.*", name.casefold())
    return not is_own and bool(_APPENDED.fullmatch(name) or _OF_A_STAGE.fullmatch(name))


class Downloads:
    """Logs grow in place and views come at once. The rest of a stage appears together, once all of it is here."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._staging = folder, folder.path / ".remote" / "fetching"
        self._record = folder.path / ".remote" / "fetched.json"
        self._here: dict[str, Stamp] = read_json(self._record, {})
        self._there: dict[str, Stamp] = {}
        self._stages = [stage["name"] for stage in folder.record()["stages"]]
        self._budget = 1 << 20

    def begin_with(self, sent: dict[str, Stamp]) -> None:
        discard(self._staging)
        self._here = self._allowed(sent)
        write_json(self._record, self._here)

    def fetch_some(self, connection: Connection, run: str, news: dict[str, Any], has_ended: bool) -> tuple[int, int]:
        """Fetch for a moment, so that events never wait for a model. Return the bytes that are left, and in all."""
        self._there |= self._allowed(news["changed"])
        for name in news["gone"]:
            self._there.pop(name, None)
        live, whole = self._due(has_ended)
        appended = [name for name in self._there if _APPENDED.fullmatch(name)]
        # A model and its checkpoint are one file under two names.
        targets = {self._staged(name): name for name in live}
        targets |= {self._folder.path / name: name for name in appended}
        targets |= {self._staged(name): name for names in whole.values() for name in names}
        self._read(connection, run, targets)
        before = dict(self._here)
        for name in filter(self._has_come, live):
            self._publish(name)
        for stage, names in whole.items():
            if all(map(self._has_come, names)):
                self._publish_stage(stage, names)
        sizes = [(self._there[name][0], _size(target)) for target, name in targets.items()]
        if self._here != before:
            write_json(self._record, self._here)
            unpublished = {self._staged(name) for name in self._there if self._here.get(name) != self._there[name]}
            for path in set(self._staging.glob("*")) - unpublished:
                path.unlink()
        return sum(max(size - come, 0) for size, come in sizes), sum(size for size, _ in sizes)

    def _allowed(self, files: dict[str, Stamp]) -> dict[str, Stamp]:
        def is_allowed(name: str) -> bool:
            match = _OF_A_STAGE.fullmatch(name)
            return travels(name) and (not match or match[1] in self._stages)

        return {name: list(map(int, stamp)) for name, stamp in files.items() if is_allowed(name)}

    def _due(self, has_ended: bool) -> tuple[list[str], dict[str, list[str]]]:
        """Return the new files that are shown live, and the others of each stage that will not change again."""
        live, new = list[str](), defaultdict[str, list[str]](list)
        for name, stamp in self._there.items():
            if self._here.get(name) != stamp and (match := _OF_A_STAGE.fullmatch(name)):
                (live if _SHOWN_LIVE.fullmatch(match[2]) else new[match[1]]).append(name)
        settled = [stage for stage in self._stages if has_ended or f"stages/{stage}/done.json" in self._there]
        return live, {stage: new[stage] for stage in settled}

    def _read(self, connection: Connection, run: str, targets: dict[Path, str]) -> None:
        ranges, room = dict[Path, list[Any]](), self._budget
        for target, name in targets.items():
            (size, _, inode), come = self._there[name], _size(target)
            if (length := min(size - come, room)) > 0:
                ranges[target], room = [name, inode, come, length], room - length
        if not ranges:
            return
        began = time.monotonic()
        connection.tell("read", run=run, ranges=list(ranges.values()))
        message, content = connection.answer()
        start = 0
        for (target, asked), length in zip(ranges.items(), message["result"], strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("ab") as file:
                file.write(content[start : start + min(length, asked[-1])])
            start += length
        if not room:
            is_quick = time.monotonic() - began < _ROUND_SECONDS + 2 * connection.round_trip
            self._budget = min(max(self._budget * 2 if is_quick else self._budget // 2, _LEAST_BYTES), _MOST_BYTES)

    def _staged(self, name: str) -> Path:
        return self._staging / digest(self._there[name])

    def _has_come(self, name: str) -> bool:
        return _size(self._staged(name)) == self._there[name][0]

    def _publish_stage(self, stage: str, names: list[str]) -> None:
        """A checkpoint counts once it has its record, and a stage once it has done.json."""
        done = f"stages/{stage}/done.json"
        for name in sorted(set(names) - {done}, key=lambda name: name.endswith("/checkpoint.json")):
            self._publish(name)
        for name in [name for name in self._here.keys() - self._there.keys() if name.startswith(f"stages/{stage}/")]:
            del self._here[name]
            discard(self._folder.path / name)
            with suppress(OSError):
                os.removedirs((self._folder.path / name).parent)
        if done in names:
            self._publish(done)

    def _publish(self, name: str) -> None:
        target, staged = self._folder.path / name, self._staged(name)
        for folder in (target.parent, self._staging):
            folder.mkdir(parents=True, exist_ok=True)
        with staged.open("ab") as file:
            os.fsync(file.fileno())
        if target.name.casefold() == "resolved.json":
            write_json(target, self._harmless(json.loads(staged.read_bytes())))
        else:
            link_file(staged, scratch := scratch_beside(target))
            scratch.replace(target)
            scratch.unlink(missing_ok=True)  # A rename onto another name of the same file leaves both.
        self._here[name] = self._there[name]

    def _harmless(self, resolved: dict[str, Any]) -> dict[str, Any]:
        """A stage settles defaults, and none of those makes nbtrain execute anything."""
        return {name: value for name, value in resolved.items() if name not in RUN_CODE}


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
