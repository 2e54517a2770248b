"""A run's folder, which is the only truth about the run. docs/runs.md describes the format."""

import fcntl
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.core import migrate
from nbtrain.core.errors import InputError
from nbtrain.core.files import digest, is_running, read_json, write_json
from nbtrain.training.checkpoints import Checkpoints

ACTIVE = ("queued", "running")
ON_ANOTHER_MACHINE = "NBTRAIN_IS_REMOTE"
"""A variable that is set for the processes which --on starts there."""
HEARTBEAT_SECONDS = 2.0
REMOTE = "remote.json"
_SILENT_SECONDS = 30.0
_RESERVE_BYTES = 32_768
_FIELDS = {"name": str, "engine": str, "created": int | float, "options": dict, "stages": list}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def id(self) -> str:
        """Return what a browser calls this run. It says nothing of the path, and differs for a copy."""
        return digest(str(self.path))

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def cache(self) -> Path:
        return self.path.parent / ".cache"

    def stage(self, name: str) -> Path:
        return self.path / "stages" / name

    def exists(self) -> bool:
        return (self.path / "run.json").exists()

    def record(self) -> dict[str, Any]:
        return migrate.run_record(self._stored_record(), self.path.parent)

    def _stored_record(self) -> dict[str, Any]:
        try:
            record = read_json(self.path / "run.json")
        except (ValueError, RecursionError, IsADirectoryError):
            record = {}
        if record is None and not self.exists():
            raise InputError(
                f"The run folder {self.path} is gone. If you moved it, use nbtrain.open_run(its new path)."
            )
        is_numbered = isinstance(record, dict) and isinstance(record.get("format"), int)
        if is_numbered and record["format"] > migrate.RUN_FORMAT:
            raise InputError(f"{self.path} was written by a newer nbtrain. Upgrade nbtrain to open it.")
        if not is_numbered or not all(isinstance(record.get(name), kind) for name, kind in _FIELDS.items()):
            raise InputError(f"{self.path} is not a run: its run.json is damaged, or was written by another program.")
        return dict(record)

    def update_record(self, **changes: Any) -> None:
        write_json(self.path / "run.json", self._stored_record() | changes)

    def result(self, stage: str) -> dict[str, Any] | None:
        """Return a finished stage's key and metrics."""
        result: dict[str, Any] | None = read_json(self.stage(stage) / "done.json")
        return result

    def resolved(self, stage: str) -> dict[str, Any]:
        """Return the defaults that a stage has settled."""
        chosen: dict[str, Any] = read_json(self.stage(stage) / "resolved.json", {})
        return chosen

    def metrics(self) -> dict[str, Any]:
        results = (self.result(stage["name"]) for stage in self.record()["stages"])
        return {name: value for result in results if result for name, value in result["metrics"].items()}

    def scores(self) -> dict[str, Any]:
        """Return the metrics, with the best so far of a stage that has not finished."""
        stages = (stage["name"] for stage in self.record()["stages"] if stage["variants"] and not stage.get("after"))
        stage = next((name for name in stages if not self.result(name)), None)
        best = Checkpoints(self.stage(stage) / "checkpoints").best() if stage else None
        return self.metrics() | ((best and best.state.get("metrics")) or {})

    def phase(self, state: dict[str, Any], progress: dict[str, Any]) -> str:
        """Return what an active run is doing. Its latest progress may be from before it was resumed."""
        if self.stop_requested():
            return "Stopping"
        doing = state.get("waiting") or progress.get("phase")
        return "Starting" if doing in (None, "", "Stopping") else str(doing)

    def headline(self) -> tuple[str, float] | None:
        """Return the metric by which runs are compared, and its value so far."""
        record, metrics = self.record(), self.scores()
        chosen = (self.resolved(stage["name"]).get("best_by") for stage in record["stages"])
        name = next((name for name in (record["headline"], *chosen, *metrics) if name in metrics), None)
        return (name, metrics[name]) if name and isinstance(metrics[name], int | float) else None

    def state(self) -> dict[str, Any]:
        """Return the status, with `cause` if it is "failed".

        A run whose supervisor has vanished is failed, unless that was only the mirror of one on another machine.
        """
        state = self._written_state()
        if state["status"] in ACTIVE and not self.is_alive():
            state = self._written_state()  # It may have ended properly between the two looks.
            if state["status"] in ACTIVE and not self.is_alive():
                if host := (self.path / REMOTE).exists() and self.record()["options"].get("on"):
                    warning = f"Nothing here is following {host}. Open the run, or run its line, to catch up."
                    waiting = f"Not connected to {host}"
                    return state | {"waiting": waiting, "warning": warning, "machine": None, "is_detached": True}
                cause = (
                    "The run's supervisor was killed, or its machine restarted. "
                    "run.resume() goes on from the last checkpoint."
                )
                return state | {
                    "status": "failed",
                    "cause": cause if self.exists() else f"The folder {self.path} is gone.",
                }
        return state

    def write_state(self, status: str, **details: Any) -> None:
        state = {"status": status, "host": socket.gethostname(), "time": time.time(), **details}
        write_json(self.path / "state.json", state, durable=status not in ACTIVE)

    def keep_inputs_private(self) -> None:
        """They hold the user's rows, and every value that a function has captured, such as a key."""
        with suppress(OSError):  # It may be someone else's run, or have no inputs.
            (inputs := self.path / "inputs").chmod(0o700)
            for path in inputs.iterdir():
                if path.is_file() and not path.is_symlink():
                    path.chmod(0o600)

    def reserve_space(self) -> None:
        with suppress(OSError):
            (self.path / ".reserve").write_bytes(bytes(_RESERVE_BYTES))

    def release_reserve(self) -> bool:
        had_one = (self.path / ".reserve").exists()
        (self.path / ".reserve").unlink(missing_ok=True)
        return had_one

    def is_alive(self) -> bool:
        try:
            with (self.path / "alive.lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            pass
        # Locks do not cross every network file system, so another machine's run is judged by its heartbeat.
        state = self._written_state()
        elsewhere = state.get("host", socket.gethostname()) != socket.gethostname()
        is_launching = "launcher" in state and is_running(state["launcher"])
        return (
            (elsewhere or is_launching or state.get("in_job", False))
            and state["status"] in ACTIVE
            and time.time() - state["time"] < _SILENT_SECONDS
        )

    def claim(self, seconds: float = 15) -> int:
        """Take the liveness lock, as a descriptor to hand to a supervisor. Readers hold it for moments only."""
        descriptor = os.open(self.path / "alive.lock", os.O_RDWR | os.O_CREAT, 0o644)
        deadline = time.monotonic() + seconds
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return descriptor
            except BlockingIOError:
                if time.monotonic() > deadline:
                    os.close(descriptor)
                    raise InputError(f"The run in {self.path} is still going. Stop it first.") from None
                time.sleep(0.01)

    def request_stop(self) -> None:
        (self.path / "stop").touch()

    def stop_requested(self) -> bool:
        return (self.path / "stop").exists()

    def clear_stop(self) -> None:
        (self.path / "stop").unlink(missing_ok=True)

    def log_text(self, most_bytes: int | None = None) -> str:
        """Return the workers' output in order of starting, or the end of each file."""
        paths = sorted(
            (path for path in self.logs.glob("*.log") if not path.is_symlink()),
            key=lambda path: (len(path.name.partition("-")[0]), path.name),
        )
        parts = [(path.stem, text) for path in paths if (text := tail(path, most_bytes)).strip()]
        return "\n".join(f"--- {name} ---\n{text}" for name, text in parts)

    def _written_state(self) -> dict[str, Any]:
        try:
            state: dict[str, Any] = read_json(self.path / "state.json", {"status": "running"})
        except ValueError:  # A heartbeat is not flushed, so a power cut can leave it empty.
            state = {"status": "running"}
        return state


def tail(path: Path, most_bytes: int | None) -> str:
    try:
        with path.open("rb") as file:
            start = 0 if most_bytes is None else max(path.stat().st_size - most_bytes, 0)
            file.seek(start)
            text = file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
    return text.partition("\n")[2] or text if start else text


def located_options(folder: RunFolder) -> dict[str, Any]:
    """Return the stored options, with each folder where it lies now in relation to the run, if there is one there."""
    record, root = folder.record(), folder.path.parent
    options: dict[str, Any] = record["options"]
    if (old_root := record["root"]) == str(root):
        return options

    def located(name: str, value: Any) -> Any:
        described = record["inputs"].get(name, {})
        if "parts" in described:
            return [located(f"{name}.{number}", part) for number, part in enumerate(value)]
        is_model = described and described.keys() <= {"key", "weights"}
        if not value or not (is_model or name.endswith("images")):
            return value
        beside = os.path.normpath(root / os.path.relpath(value, old_root))
        return beside if Path(beside).is_dir() else value

    return {name: located(name, value) for name, value in options.items()}


def settle(folder: RunFolder) -> None:
    """Record where things lie now. The caller holds `catalog.changing`."""
    folder.update_record(options=located_options(folder), root=str(folder.path.parent))


def resolved_options(folder: RunFolder) -> dict[str, Any]:
    """Return the options with the defaults that the stages have settled."""
    options = located_options(folder)
    for stage in folder.record()["stages"]:
        options |= folder.resolved(stage["name"])
    return options
