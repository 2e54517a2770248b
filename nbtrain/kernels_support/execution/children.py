"""Start children that cannot outlive their parent, with the variables and the signals that they get."""

import gc
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Protocol

from nbtrain.core import heap
from nbtrain.kernels_support.store.folder import RunFolder

# With the default, threads that wait for each other spin for so long that two runs at once both crawl.
_SPIN_BRIEFLY = "6000"
# For resuming from the sidebar, whose server has another environment. None of these holds a secret.
KEPT_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "PYTHONPATH", "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE"),
    *("NBTRAIN_SLURM_CLUSTER", "NBTRAIN_GPU_LOCKS"),
)
WARNINGS = (signal.SIGUSR2, signal.SIGTERM)
"""Slurm sends the first shortly before the time limit, and the second on scancel."""
SHOW_STACK = signal.SIGURG
"""Makes a worker print where it is. One that is not yet listening ignores it."""
_IMPORT_SECONDS = 10.0
_DESCRIPTORS = "NBTRAIN_DESCRIPTORS"


def ssh_command() -> list[str]:
    """Nobody is there to answer a question, and the other side gets no terminal, agent or port of this one's."""
    settings = ("BatchMode=yes", "ServerAliveInterval=15", "ConnectTimeout=10", "ClearAllForwardings=yes")
    usual = " -o ".join(["ssh -T -a -x", *settings, "RemoteCommand=none"])
    return shlex.split(os.environ.get("NBTRAIN_SSH", usual))


def start_supervisor(
    folder: RunFolder, descriptor: int, *, log: str = "0-supervisor.log", python: str = sys.executable, **settings: Any
) -> None:
    """It inherits the held lock, so there is no moment at which the run looks dead."""
    try:
        folder.logs.mkdir(exist_ok=True)
        with (folder.logs / log).open("ab") as output:
            starter = subprocess.Popen(
                [python, "-P", "-m", "nbtrain.kernels_support.execution", str(folder.path)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[descriptor],
                start_new_session=True,
                **settings,
            )
    finally:
        os.close(descriptor)
    threading.Thread(target=starter.wait, daemon=True).start()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def anywhere(framework: str) -> dict[str, str]:
    ours = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "GOMP_SPINCOUNT": _SPIN_BRIEFLY}
    # A sign table grows in place, which needs a mapping of its own.
    ours["GLIBC_TUNABLES"] = heap.KEEP_FREED if framework == "torch" else heap.HUGE_PAGES
    return {name: os.environ.get(name, value) for name, value in ours.items()}


def on_this_machine(rank: int | None, count: int, gpus: list[str], *, distributed: bool) -> dict[str, str]:
    """With no rank, mpiexec will number the processes."""
    loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
    ours = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "NBTRAIN_RANK": f"{'mpi' if rank is None else rank}/{count}",
    }
    if rank is not None and distributed:
        ours |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        ours |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
        # Libraries insist on these, though the ranks meet through a file.
        ours |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    return ours | threads(count)


def threads(processes: int) -> dict[str, str]:
    """Each of several processes gets its share of the cores."""
    return (
        {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(cores() // processes, 1))}
        if processes > 1
        else {}
    )


def stop_on_signals(folder: RunFolder) -> None:
    def request_stop(*_: object) -> None:
        with suppress(OSError):
            folder.request_stop()

    for number in WARNINGS:
        signal.signal(number, request_stop)


class Child(Protocol):
    """The part of `subprocess.Popen` that a forked child has too."""

    @property
    def pid(self) -> int: ...

    @property
    def stdin(self) -> IO[bytes] | None: ...

    def poll(self) -> int | None: ...

    def wait(self) -> int: ...


def start_child(
    module: str,
    arguments: Sequence[str],
    environment: Mapping[str, str],
    log: Path,
    pass_fds: Sequence[int] = (),
    launcher: Sequence[str] = (),
) -> "subprocess.Popen[bytes]":
    return start([*launcher, sys.executable, "-P", "-u", "-m", module, *arguments], environment, log, pass_fds)


def start(
    command: Sequence[str], environment: Mapping[str, str], log: Path, pass_fds: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    """Start it in a process group of its own, so that interrupting a cell does not reach it.

    Its standard input is a pipe that closes when this process ends.
    """
    with log.open("ab") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | dict(environment) | naming(pass_fds),
            pass_fds=pass_fds,
            start_new_session=True,
        )


def naming(descriptors: Sequence[int]) -> dict[str, str]:
    return {_DESCRIPTORS: ",".join(map(str, descriptors))} if descriptors else {}


def passed_descriptors() -> list[int]:
    """Return a child's own `pass_fds`. A fork has them under other numbers than its caller did."""
    return [int(number) for number in os.environ.pop(_DESCRIPTORS).split(",")]


def die_with_parent(clean_up: Callable[[], None] = lambda: None) -> None:
    """Call first thing in a child from `start_child`."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        clean_up()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def collect_rarely() -> None:
    """Importing a framework makes millions of objects, and the usual garbage collection takes a third of that time."""
    gc.set_threshold(200_000, 10, 10)
    gc.disable()
    imported = threading.Timer(_IMPORT_SECONDS, gc.enable)
    imported.daemon = True
    imported.start()


def refuse_hub_kernels() -> None:
    """Left alone, transformers and bitsandbytes fetch compiled code from the hub and run it, unasked."""
    os.environ["USE_HUB_KERNELS"] = "NO"
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]


def end_child(child: Child) -> None:
    """Kill it and whatever it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()
    if child.stdin:
        with suppress(BrokenPipeError):
            child.stdin.close()
