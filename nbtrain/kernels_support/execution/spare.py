"""Start a worker or a model server by forking a spare process that has already imported its framework.

A spare serves only callers whose interpreter, environment and limits are its own, and only while the code that it
imported is unchanged. Whenever there is no such spare, the caller starts a new interpreter as usual.
"""

import fcntl
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from nbtrain.core.files import digest
from nbtrain.kernels_support.execution import children, gpus

IDLE_SECONDS = 600.0

# These are read when they are needed, not on import, so callers may differ in them.
_READ_LATE = (
    *("NBTRAIN_", "JPY_", "PYTEST_", "XDG_STATE_HOME", "PWD", "OLDPWD", "SHLVL", "CUDA_VISIBLE_DEVICES"),
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"),
)
_MAX_SPARES = 3
_MIN_FREE_BYTES = 2 << 30
_ANSWER_SECONDS = 10.0
_TITLE_ROOM = 2048


class Forked:
    """What `children.Child` asks for, from a process whose parent reports to us over a connection."""

    def __init__(self, pid: int, connection: Connection, stdin: int) -> None:
        self.pid, self._connection, self.stdin = pid, connection, os.fdopen(stdin, "wb")
        self._code: int | None = None
        self._reading = threading.Lock()

    def poll(self) -> int | None:
        with self._reading:
            if self._code is None and self._connection.poll():
                try:
                    self._code = self._connection.recv()
                except (EOFError, OSError):  # Its parent was killed, and took it along.
                    self._code = -9
                self._connection.close()
            return self._code

    def wait(self) -> int:
        while (code := self.poll()) is None:
            self._connection.poll(0.05)
        return code


def start_child(
    framework: str,
    module: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    log: Path,
    pass_fds: Sequence[int] = (),
) -> children.Child:
    """Start a child as `children.start_child` does. If no spare is ready, one is started for the next time."""
    variables = os.environ | dict(environment)
    if _are_wanted():
        with suppress(OSError):
            address = _address(framework, variables)
            if forked := _fork(address, module, arguments, variables, log, pass_fds):
                return forked
            _start_spare(address, framework, variables)
    return children.start_child(module, arguments, environment, log, pass_fds)


def start_early() -> None:
    """Start the spare that this process's first PyTorch run would ask for, without waiting for anything."""

    def start() -> None:
        ours = children.anywhere("torch") | children.on_this_machine(0, 1, gpus.visible_gpus()[:1], distributed=False)
        with suppress(OSError):
            _start_spare(_address("torch", os.environ | ours), "torch", os.environ | ours)

    if _are_wanted() and find_spec("torch"):
        threading.Thread(target=start, daemon=True).start()


def _are_wanted() -> bool:
    # Elsewhere, system libraries do not survive a fork.
    return sys.platform == "linux" and idle_seconds() > 0


def _address(framework: str, variables: Mapping[str, str]) -> Path:
    return _folder() / digest([framework, _situation(variables)])


def idle_seconds() -> float:
    return float(os.environ.get("NBTRAIN_SPARE_SECONDS", IDLE_SECONDS))


def _fork(
    address: Path, module: str, arguments: Sequence[str], variables: Mapping[str, str], log: Path, fds: Sequence[int]
) -> Forked | None:
    its_stdin, ours = os.pipe()
    try:
        with socket.socket(socket.AF_UNIX) as client, log.open("ab") as output:
            client.setblocking(True)
            client.connect(str(address))
            socket.send_fds(client, [b"."], [its_stdin, output.fileno(), *fds])
            connection = Connection(client.detach())
        connection.send((module, list(arguments), dict(variables), str(Path.cwd())))
        if connection.poll(_ANSWER_SECONDS):
            forked = Forked(connection.recv(), connection, ours)
            with suppress(OSError):
                connection.send("go")  # Without this it does nothing, so a late answer never makes a second worker.
                address.touch()
            return forked
        connection.close()
    except (OSError, EOFError):
        pass
    finally:
        os.close(its_stdin)
    os.close(ours)
    return None


def _start_spare(address: Path, framework: str, variables: Mapping[str, str]) -> None:
    if psutil.virtual_memory().available < _MIN_FREE_BYTES:
        return
    with address.with_suffix(".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Its spare holds this for life, so there is one at most.
        sockets = sorted((path for path in address.parent.iterdir() if path.is_socket()), key=os.path.getmtime)
        for unwanted in sockets[: 1 - _MAX_SPARES]:  # A spare ends once its socket is gone.
            unwanted.unlink(missing_ok=True)
        # The last argument makes room for the command lines of the processes that it forks.
        arguments = [framework, str(address), str(lock.fileno()), " " * _TITLE_ROOM]
        starter = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "nbtrain.kernels_support.execution.spare_process", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=variables,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    threading.Thread(target=starter.wait, daemon=True).start()


def _folder() -> Path:
    """Return a folder that is the user's alone, since whoever can connect to a spare can run code in it."""
    folder = Path(os.environ.get("NBTRAIN_SPARE_DIR") or f"/tmp/nbtrain-spares-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if folder.is_symlink() or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(folder)
    return folder


def _situation(variables: Mapping[str, str]) -> list[object]:
    """Return everything that a fork would inherit from the spare, where a new interpreter would inherit it from us."""
    status = Path("/proc/self/status").read_text().splitlines()
    search_path = variables.get("PYTHONPATH", "/").split(os.pathsep)
    return [
        sys.executable,
        __file__,
        {name: value for name, value in variables.items() if not name.startswith(_READ_LATE) and name != "_"},
        variables.get("CUDA_VISIBLE_DEVICES") == "",
        [os.path.abspath(entry) for entry in search_path],  # noqa: PTH100
        [line for line in status if line.startswith(("Umask", "Gid", "Groups", "Cpus_allowed:", "CapEff"))],
        [Path("/proc/self", name).read_text() for name in ("limits", "cgroup")],
        [str(link.readlink()) for link in sorted(Path("/proc/self/ns").iterdir())],
        os.nice(0),
    ]
