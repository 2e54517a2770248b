"""Call a model in a server process, starting that if need be. Servers end with the process that started them."""

import atexit
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, RunFailed
from nbtrain.engines.registry import FRAMEWORKS
from nbtrain.kernels_support.execution import children, environment, spare
from nbtrain.kernels_support.store.folder import tail
from nbtrain.training.checkpoints import Hold

_SERVER = "nbtrain.kernels_support.serving.model_server"
_MAX_SERVERS = 4


class ModelGone(InputError):
    pass


@dataclass
class _Process:
    child: children.Child
    scratch: Path
    calls: int = 0

    def end(self) -> None:
        children.end_child(self.child)
        shutil.rmtree(self.scratch, ignore_errors=True)


_processes: dict[str, _Process] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class ServedModel:
    host: str
    """Models with the same `host` take turns in one process, as the snapshots of a live run do."""
    engine: str
    model: str
    settings: Mapping[str, Any]
    step: int | None = None
    run: Path | None = None
    """The folder of the run that trained it."""
    hold: Hold | None = field(default=None, compare=False)

    @property
    def has_gone(self) -> bool:
        """A stage that ends takes its checkpoints with it, held or not."""
        return self.step is not None and not Path(self.model).exists()

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        replies = self.stream(method, arguments, keywords)
        try:
            while True:
                next(replies)
        except StopIteration as end:
            return end.value

    def stream(
        self,
        method: str,
        arguments: tuple[Any, ...],
        keywords: Mapping[str, Any],
        cancelled: Callable[[], bool] = lambda: False,
    ) -> Generator[Any, None, Any]:
        """Yields what a generator method yields, and returns what a plain one returns."""
        version = [self.model, Path(self.model).is_dir() and Path(self.model).stat().st_ctime_ns]
        request = {
            "model": self.model,
            "version": version,
            "settings": self.settings,
            "run": self.run,
            "method": method,
            "arguments": arguments,
            "keywords": keywords,
        }
        answered = False
        # A server may leave for idleness just as it is called, so a call that got nothing is made once more.
        for last_try in (False, True):
            process = self._enter()
            try:
                with _connect(process) as connection:
                    connection.send(request)
                    while not cancelled():
                        if not connection.poll(0.05):
                            continue
                        kind, value = connection.recv()
                        answered = True
                        if kind == "result":
                            return value
                        if kind != "part" and self.has_gone:
                            raise ModelGone(f"The run's stage ended while step {self.step:,} was loading. Try again.")
                        if kind != "part":
                            raise InputError(value) if kind == "input error" else RunFailed(f"The model raised {value}")
                        yield value
                    return None
            except (EOFError, OSError):
                output = tail(process.scratch / "log", 1000).strip()
                _discard(self.host, process)
                if answered or last_try:
                    raise RunFailed(
                        f"The model's process died, perhaps for lack of memory. Try fewer inputs.\n{output}"
                    ) from None
            finally:
                with _lock:
                    process.calls -= 1
        return None

    def _enter(self) -> _Process:
        with _lock:
            process = _processes.pop(self.host, None)
            if process and process.child.poll() is not None:
                process.end()
                process = None
            process = process or _start(self.engine, self.settings.get("device", "auto"))
            process.calls += 1
            # The most recently used come last, and the least are the first to make room.
            _processes[self.host] = process
            for host in [host for host, other in _processes.items() if not other.calls][
                : max(len(_processes) - _MAX_SERVERS, 0)
            ]:
                _processes.pop(host).end()
            return process


def _start(engine: str, device: str) -> _Process:
    # mkdtemp's folder is the user's alone, and under /tmp its path is short enough for a socket.
    scratch = Path(tempfile.mkdtemp(prefix="nbtrain-", dir="/tmp" if len(tempfile.gettempdir()) > 70 else None))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(scratch / "host"))
        listener.listen(64)
        framework = FRAMEWORKS[engine]
        variables = environment.anywhere(framework)
        if device in ("cpu", "mps") or not shutil.which("nvidia-smi"):  # As workers have it, so one spare serves both.
            variables["CUDA_VISIBLE_DEVICES"] = ""
        child = spare.start_child(framework, _SERVER, [engine, device], variables, scratch / "log", [listener.fileno()])
    return _Process(child, scratch)


def _connect(process: _Process) -> Connection:
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(True)
        client.connect(str(process.scratch / "host"))
        return Connection(client.detach())


def _discard(host: str, process: _Process) -> None:
    with _lock:
        if _processes.get(host) is process:
            _processes.pop(host).end()


@atexit.register
def end_servers(prefix: str = "") -> None:
    with _lock:
        for host in [host for host in _processes if host.startswith(prefix)]:
            _processes.pop(host).end()
