"""What answers on the remote machine. It lives as long as one connection, and runs go on without it.

A run has a tree of its own there, in which every file has the path that it has at home. Whatever a run finds in
relation to its folder is therefore found on both sides.
"""

import errno
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, RunFailed
from nbtrain.core.files import discard, read_json, write_json
from nbtrain.kernels_support.execution import children
from nbtrain.kernels_support.execution.remote import environment
from nbtrain.kernels_support.execution.remote.content_store import ContentStore
from nbtrain.kernels_support.execution.remote.wire import Wire
from nbtrain.kernels_support.store import signatures
from nbtrain.kernels_support.store.folder import ACTIVE, ON_ANOTHER_MACHINE, RunFolder

_BEAT_SECONDS = 2.0
_SERVER = "nbtrain.kernels_support.serving.remote_server"
UNANSWERED = object()


class Agent:
    """Each method `do_NAME` is an action. It finds a message's bytes in `content`, and leaves its own there."""

    def __init__(self) -> None:
        self.home = Path("~/.nbtrain").expanduser().resolve()
        os.environ["XDG_STATE_HOME"] = str(self.home / "state")
        self._pipes = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)  # What anything prints must not run into the messages.
        self.wire, self.content = Wire(*self._pipes), b""
        self._store = ContentStore(self.home / "store")
        self._listed: dict[str, list[int]] = {}

    def serve(self) -> None:
        self.wire.send({"result": None})
        threading.Thread(target=self._beat, daemon=True).start()
        with suppress(EOFError, BrokenPipeError):
            while True:
                message, self.content = self.wire.receive()
                try:
                    result = getattr(self, f"do_{message.pop('action')}")(**message)
                except (InputError, RunFailed, OSError) as error:
                    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                    full = f"The disk of {self.home} is full. Free some space there, then run.resume() goes on."
                    return self.wire.send({"error": full if is_full else str(error)})
                if result is not UNANSWERED:
                    self.wire.send({"result": result}, self.content)

    def _beat(self) -> None:
        with suppress(OSError):
            while True:
                time.sleep(_BEAT_SECONDS)
                self.wire.send({})

    def folder(self, run: str) -> RunFolder:
        return RunFolder(Path(self._started(run).get("path", self.home / "runs" / run / "none")))

    def _started(self, run: str) -> dict[str, str]:
        started: dict[str, str] = read_json(self.home / "runs" / run / "started.json", {})
        return started

    def _variables(self, python: str = sys.executable) -> dict[str, str]:
        """A package that the environment borrows has its programs and libraries beside this Python."""
        prefixes = Path(python).parents[1], Path(sys.prefix)
        path = os.pathsep.join([*(str(prefix / "bin") for prefix in prefixes), os.environ["PATH"]])
        mpi = [str(found) for prefix in prefixes for found in prefix.glob("lib/libmpi.so.12")]
        own = {"PYTHONPATH": str(Path(__file__).parents[4]), "PATH": path, ON_ANOTHER_MACHINE: "1"}
        # What differs from one connection to the next would keep a spare process from serving both.
        lasting = {name: value for name, value in os.environ.items() if not name.startswith(("SSH_", "XDG_SESSION_"))}
        return ({"MPI4PY_LIBMPI": mpi[0]} if mpi else {}) | lasting | own

    def do_set_up(self, **wanted: Any) -> dict[str, Any]:
        return environment.set_up(self.home, self._variables(), lambda line: self.wire.send({"part": line}), **wanted)

    def do_doctor(self, python: str) -> int:
        command = [python, "-P", "-u", "-m", "nbtrain", "doctor"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=self._variables(python), errors="replace"
        ) as doctor:
            for line in doctor.stdout or ():
                self.wire.send({"part": line.rstrip()})
        return doctor.returncode

    def do_offer(self, run: str, area: str, files: list[list[Any]]) -> dict[str, int]:
        own = self.home / "runs" / run
        placed = [(_within(own / area, path), key, size, is_copied) for path, key, size, is_copied in files]
        if area == "next":  # An earlier attempt may have offered what home has since deleted.
            for path in set(_files_in(own / area, hidden=True)) - {target for target, *_ in placed}:
                path.unlink()
        runs = (self.folder(other.name).path for other in (self.home / "runs").glob("*"))
        return self._store.offer(placed, own / "parts", (path for one in runs for path in _files_in(one / "stages")))

    def do_put(self, sha256: str, offset: int, is_last: bool) -> object:
        self._store.put(sha256, offset, self.content, is_last)
        return UNANSWERED

    def do_start(
        self, run: str, ticket: str, path: str, cwd: str, record: dict[str, Any], python: str, secrets: dict[str, str]
    ) -> None:
        """Put the offered tree in the place of any earlier one, and start its supervisor."""
        own = self.home / "runs" / run
        self._end(run)
        (own / "started.json").unlink(missing_ok=True)
        discard(tree := own / "files")
        (own / "next").rename(tree)
        folder, start = RunFolder(_within(tree, path)), _within(tree, cwd)
        for needed in (folder.path, start, self.home / "cache"):
            needed.mkdir(parents=True, exist_ok=True)
        folder.cache.symlink_to(self.home / "cache")
        for stamp in (stamp for described in record["inputs"].values() for stamp in described.get("files", ())):
            placed = _within(tree, stamp["path"])
            stamp |= {"path": str(placed), "mtime_ns": placed.stat().st_mtime_ns}
        write_json(folder.path / "run.json", record)
        signatures.trust_run(folder)
        write_json(own / "sent.json", _listing(folder))
        descriptor = folder.claim()
        folder.write_state("running")
        write_json(own / "started.json", {"ticket": ticket, "path": str(folder.path), "python": python})
        children.start_supervisor(folder, descriptor, python=python, env=self._variables(python) | secrets, cwd=start)
        self._store.drop_unused()

    def do_ticket(self, run: str) -> str | None:
        return self._started(run).get("ticket") if self.folder(run).exists() else None

    def do_sent(self, run: str) -> Any:
        return read_json(self.home / "runs" / run / "sent.json")

    def do_news(self, run: str) -> dict[str, Any]:
        """The state is read first, so if it says that the run has ended, the list of files is the last."""
        folder = self.folder(run)
        state, before, self._listed = folder.state(), self._listed, _listing(folder)
        return {
            "state": state,
            "revisions": folder.record()["revisions"],
            "changed": {name: stamp for name, stamp in self._listed.items() if before.get(name) != stamp},
            "gone": list(before.keys() - self._listed.keys()),
        }

    def do_read(self, run: str, ranges: list[list[Any]]) -> list[int]:
        """Each range is a name, its inode, an offset and a length. A file that has been replaced gives nothing."""
        folder, chunks = self.folder(run).path, []
        for name, inode, offset, length in ranges:
            chunks.append(b"")
            with suppress(FileNotFoundError), (folder / name).open("rb") as file:
                if os.fstat(file.fileno()).st_ino == inode:
                    chunks[-1] = os.pread(file.fileno(), length, offset)
        self.content = b"".join(chunks)
        return list(map(len, chunks))

    def do_stop(self, run: str) -> None:
        folder = self.folder(run)
        try:
            folder.request_stop()
        except OSError:
            folder.release_reserve()
            folder.request_stop()

    def do_remove(self, run: str) -> None:
        self._end(run)
        with suppress(FileNotFoundError):
            shutil.rmtree(self.home / "runs" / run)
        self._store.drop_unused()
        if not any((self.home / "runs").glob("*")):
            discard(self.home / "cache")

    def do_become_server(self, run: str, secrets: dict[str, str]) -> None:
        """Hand this connection to the run's own Python, which greets as a new agent does."""
        python = self._started(run)["python"]
        with self.wire.sending:
            os.dup2(self._pipes[0], 0)
            os.dup2(self._pipes[1], 1)
            os.execve(python, [python, "-P", "-m", _SERVER], self._variables(python) | secrets)

    def _end(self, run: str) -> None:
        folder = self.folder(run)
        if folder.exists() and folder.state()["status"] in ACTIVE:
            self.do_stop(run)
        while folder.is_alive():
            time.sleep(0.1)


def _within(tree: Path, path: str) -> Path:
    return tree / os.path.normpath(path).lstrip("/")


def _files_in(folder: Path, *, hidden: bool = False) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if hidden or not (name.startswith(".") or name == "snapshots")]
        yield from (Path(parent, name) for name in names if hidden or not name.startswith("."))


def _listing(folder: RunFolder) -> dict[str, list[int]]:
    """An event names files that were written before it, and done.json follows its stage's, so those go first."""
    listed: dict[str, list[int]] = {}
    firsts = [folder.events, *folder.path.glob("stages/*/done.json")]
    for path in (*firsts, *_files_in(folder.logs), *_files_in(folder.path / "stages")):
        if path.name != "done.json" or path in firsts:
            with suppress(FileNotFoundError):
                status = path.stat()
                stamp = [status.st_size, status.st_mtime_ns, status.st_ino]
                listed.setdefault(str(path.relative_to(folder.path)), stamp)
    return listed
