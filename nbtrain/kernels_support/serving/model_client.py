"""Call a model in a server process, starting that if need be. Servers end with the process that started them."""

import atexit
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, RunFailed
from nbtrain.core.text import say
from nbtrain.engines.registry import framework_of
from nbtrain.kernels_support.execution import children, gpus, spare
from nbtrain.kernels_support.store.folder import tail
from nbtrain.kernels_support.store.own_engines import engine_file
from nbtrain.training.checkpoints import Hold

TRAINING = "The CPU answers, since a run is training on the GPU. The model moves there once that is free."
NO_ROOM = "The CPU answers, since the GPU has too little free memory for this."

EndIdle = Callable[[list[str]], bool]
"""Ends this process's idle servers on these GPUs, and returns whether there were any."""
_SERVER = "nbtrain.kernels_support.serving.model_server"
_MAX_SERVERS = 4


@dataclass(frozen=True)
class Place:
    lease: gpus.Lease | None = None
    why_on_cpu: str | None = None
    """Given only if the machine has a GPU that the model might have used."""


def allowed_gpus(device: str) -> list[str]:
    """Return the GPUs from which a run with this --device is served."""
    try:
        return gpus.candidates(device)
    except InputError:  # It was trained on another machine.
        return gpus.visible_gpus()


def find_place(allowed: list[str], end_idle: EndIdle, too_little: int = 0) -> Place:
    """Take a share of the emptiest GPU. `too_little` is a number of free bytes that the model did not fit in."""
    if not allowed:
        return Place()
    if not (untrained := [gpu for gpu in allowed if not gpus.is_wanted(gpu) and _can_take(gpu, shared=True)]):
        return Place(why_on_cpu=TRAINING)
    if too_little and (gpus.most_bytes(untrained, free=True) or 0) < 1.1 * too_little:
        return Place(why_on_cpu=NO_ROOM)
    if not (roomy := gpus.with_room(untrained)) and make_room(untrained, end_idle):
        roomy = gpus.with_room(untrained)
    lease = gpus.Lease.take(roomy, 1, shared=True)
    return Place(lease) if lease else Place(why_on_cpu=TRAINING if roomy else NO_ROOM)


def make_room(crowded: list[str], end_idle: EndIdle) -> bool:
    """End the idle servers on these GPUs, those of other kernels too. Return whether there were any."""
    if end_idle(crowded):
        return True
    if shared := [gpu for gpu in crowded if _can_take(gpu, shared=True) and not _can_take(gpu, shared=False)]:
        gpus.ask_for(shared)
        time.sleep(gpus.WANTED_SECONDS)
    return any(_can_take(gpu, shared=False) for gpu in shared)


def _can_take(gpu: str, *, shared: bool) -> bool:
    if lease := gpus.Lease.take([gpu], 1, shared=shared):
        lease.release()
    return bool(lease)


class ModelGone(InputError):
    pass


@dataclass
class _Process:
    child: children.Child
    scratch: Path
    allowed: list[str]
    """The GPUs that it may use."""
    gpu: str | None
    why_on_cpu: str | None
    has_said_why: bool = False
    calls: int = 0

    def end(self) -> None:
        children.end_child(self.child)
        shutil.rmtree(self.scratch, ignore_errors=True)


_processes: dict[str, _Process] = {}
_too_little: dict[str, int] = {}
"""For each model that did not fit on a GPU, the bytes that were free."""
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
    in_float32: bool = False
    """Whether it must answer as its weights would in float32, also where 16 bits are faster."""
    is_quiet: bool = False
    """Set where nothing may be printed, as in a widget's thread."""

    @property
    def why_on_cpu(self) -> str | None:
        """Return a sentence for the user, if the last answer came from the CPU of a machine that has a GPU."""
        return process.why_on_cpu if (process := _processes.get(self.host)) else None

    @property
    def has_gone(self) -> bool:
        """A stage that ends takes its checkpoints with it, held or not."""
        return self.step is not None and not Path(self.model).exists()

    def call(self, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        return result_of(self.stream(method, arguments, keywords))

    def here(self) -> "ServedModel":
        """Return it as a model whose folder is on this machine."""
        return self

    def stream(
        self,
        method: str,
        arguments: tuple[Any, ...],
        keywords: Mapping[str, Any],
        cancelled: Callable[[], bool] = lambda: False,
    ) -> Generator[Any, None, Any]:
        """Yield what a generator method yields, and return what a plain one returns."""
        request = self.request(method, arguments, keywords)
        answered, may_have_left, may_use_gpu = False, True, True
        while True:
            process = self._enter(may_use_gpu)
            try:
                with _connect(process) as connection:
                    connection.send(request)
                    while (reply := _next_reply(connection, cancelled)) and reply[0] == "part":
                        answered = True
                        yield reply[1]
            except (EOFError, OSError):
                output = tail(process.scratch / "log", 1000).strip()
                _discard(self.host, process)
                if answered or not may_have_left:
                    raise RunFailed(
                        f"The model's process died, perhaps for lack of memory. Try fewer inputs.\n{output}"
                    ) from None
                may_have_left = False  # A server may leave for idleness just as it is called, so it is called again.
                continue
            finally:
                with _lock:
                    process.calls -= 1
            kind, value = reply or ("result", None)
            if kind == "result":
                return value
            if self.has_gone:
                raise ModelGone(f"The run's stage ended while step {self.step:,} was loading. Try again.")
            if answered or not process.gpu or not may_use_gpu or not kind.endswith("too large"):
                raise InputError(value) if kind == "input error" else RunFailed(f"The model raised {value}")
            may_use_gpu = self._make_room(process, is_for_loading=kind == "model too large")

    def request(self, method: str, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "model": self.model,
            "version": [self.model, Path(self.model).is_dir() and Path(self.model).stat().st_ctime_ns],
            "settings": self.settings,
            "run": self.run,
            "engine_file": engine_file(self.engine, self.run),
            "in_float32": self.in_float32,
            "method": method,
            "arguments": arguments,
            "keywords": keywords,
        }

    def _make_room(self, process: _Process, *, is_for_loading: bool) -> bool:
        """Make room after the GPU's memory has run out. Return whether it is worth trying there again."""
        _discard(self.host, process)
        with _lock:
            if make_room(process.allowed, _end_idle):
                return True
            if is_for_loading:
                _too_little[self.model] = gpus.most_bytes(process.allowed, free=True) or 1
        return False

    def _enter(self, may_use_gpu: bool) -> _Process:
        with _lock:
            process = self._placed(_processes.pop(self.host, None), may_use_gpu)
            process.calls += 1
            # The most recently used come last, and the least are the first to make room.
            _processes[self.host] = process
            idle = [host for host, other in _processes.items() if not other.calls]
            for host in idle[: max(len(_processes) - _MAX_SERVERS, 0)]:
                _processes.pop(host).end()
        if process.why_on_cpu and not (self.is_quiet or process.has_said_why):
            process.has_said_why = True
            say(process.why_on_cpu)
        return process

    def _placed(self, process: _Process | None, may_use_gpu: bool) -> _Process:
        """Return this process, or a new one if it has died or can now move to a GPU."""
        is_alive = process is not None and process.child.poll() is None
        if process and is_alive and (process.calls or not process.why_on_cpu):
            return process
        device, is_torch = self.settings.get("device", "auto"), framework_of(self.engine) == "torch"
        # TensorFlow's models here are mostly a table in the host's memory, and would gain nothing from a GPU.
        allowed = process.allowed if process else allowed_gpus(device) if is_torch else []
        place = Place(why_on_cpu=NO_ROOM)
        if may_use_gpu:
            place = find_place(allowed, _end_idle, _too_little.get(self.model, 0))
        if process and is_alive and not place.lease:
            process.why_on_cpu = place.why_on_cpu
            return process
        if process:
            process.end()
        return _start(self.engine, "mps" if device == "mps" else "cpu", allowed, place)


def result_of(replies: Generator[Any, None, Any]) -> Any:
    try:
        while True:
            next(replies)
    except StopIteration as end:
        return end.value


def _next_reply(connection: Connection, cancelled: Callable[[], bool]) -> tuple[str, Any] | None:
    while not cancelled():
        if connection.poll(0.05):
            reply: tuple[str, Any] = connection.recv()
            return reply
    return None


def _start(engine: str, otherwise: str, allowed: list[str], place: Place) -> _Process:
    """`otherwise` is the device for a place that is no NVIDIA GPU."""
    lease = place.lease or gpus.Lease()
    gpu = next(iter(lease.gpus), None)
    # mkdtemp's folder is the user's alone, and under /tmp its path is short enough for a socket.
    scratch = Path(tempfile.mkdtemp(prefix="nbtrain-", dir="/tmp" if len(tempfile.gettempdir()) > 70 else None))
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(scratch / "host"))
            listener.listen(64)
            framework, arguments = framework_of(engine), [engine, "cuda" if gpu else otherwise]
            variables = children.anywhere(framework) | {"CUDA_VISIBLE_DEVICES": gpu or ""}
            descriptors = [listener.fileno(), *lease.descriptors]
            child = spare.start_child(framework, _SERVER, arguments, variables, scratch / "log", descriptors)
    finally:
        lease.release()  # The server's own descriptor keeps the lock.
    return _Process(child, scratch, allowed, gpu, place.why_on_cpu)


def _end_idle(crowded: list[str]) -> bool:
    idle = [host for host, process in _processes.items() if process.gpu in crowded and not process.calls]
    for host in idle:
        _processes.pop(host).end()
    return bool(idle)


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
