"""Start a stage's ranks, here or on other machines, and leave none of them behind."""

import json
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json, write_json
from nbtrain.kernels_support.execution import children, spare

_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID")
# A scheduler's warning reaches mpiexec too, which would end and take the ranks along before they have saved.
_DEAF = ("/bin/sh", "-c", 'trap "" TERM USR2; exec "$@"', "sh")
# A login over ssh starts with a bare environment. These carry over.
_CARRIED = (
    "HF_",
    "NBTRAIN_",
    "OMP_",
    "NCCL_",
    "GLOO_",
    "UCX_",
    "FI_",
    "PYTHONPATH",
    "LD_LIBRARY_PATH",
    "XDG_",
    "WANDB_",
)
_THIS_MACHINE = ("localhost", "127.0.0.1")
_WORKER = "nbtrain.kernels_support.execution.worker"


def start_mpi(
    module: str, arguments: Sequence[str], environment: Mapping[str, str], log: Path, count: int
) -> "subprocess.Popen[bytes]":
    # The wheel's gforker listens on no port and needs no ssh. A site's own MPI is named by NBTRAIN_MPIEXEC, or is on
    # PATH.
    ours = Path(sysconfig.get_path("scripts")) / "mpiexec.gforker"
    command = shlex.split(os.environ.get("NBTRAIN_MPIEXEC", "")) or [str(ours) if ours.exists() else "mpiexec"]
    if not shutil.which(command[0]):
        raise InputError(
            f"--procs {count} needs MPI, and there is no {command[0]}. Run pip install mpich, or set NBTRAIN_MPIEXEC."
        )
    # The wheel for macOS has no shm provider, and needs none to be named.
    is_wheel_on_linux = command[0] == str(ours) and sys.platform == "linux"
    local = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"} if is_wheel_on_linux else {}
    launcher = [*_DEAF, *command, "-n", str(count)]
    return children.start_child(module, arguments, {**local, **environment}, log, launcher=launcher)


def own_rank() -> int:
    return next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0)


def sign_in(scratch: Path, rank: int, exit_code: int | None = None) -> None:
    """mpiexec reports one status for all, so each rank tells its own process id and, at the end, its own status."""
    write_json(scratch / f"rank-{rank}.json", {"pid": os.getpid(), "exit": exit_code}, durable=False)


class Rank:
    def __init__(self, launcher: "subprocess.Popen[bytes]", scratch: Path, rank: int) -> None:
        self._launcher, self._path = launcher, scratch / f"rank-{rank}.json"
        self._process: psutil.Process | None = None

    @property
    def pid(self) -> int:
        return int(read_json(self._path, {"pid": self._launcher.pid})["pid"])

    def poll(self) -> int | None:
        launcher_ended = self._launcher.poll() is not None
        if not self._path.exists():
            return (self._launcher.returncode or 1) if launcher_ended else None
        is_gone = launcher_ended or not self._is_running()
        code: int | None = read_json(self._path)["exit"]
        return code if code is not None else -signal.SIGKILL if is_gone else None

    def kill(self) -> None:
        """Some launchers put each rank in a process group of its own."""
        if self._path.exists() and self._is_running() and self._process:
            with suppress(psutil.Error):
                self._process.kill()

    def _is_running(self) -> bool:
        try:
            self._process = self._process or psutil.Process(self.pid)
            return self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


class RemoteRank:
    """It tells how it ended through a file. If its launcher ends first, it was killed."""

    pid = None

    def __init__(self, launcher: "subprocess.Popen[bytes]", scratch: Path, rank: int) -> None:
        self._launcher, self._path = launcher, scratch / f"rank-{rank}.json"

    def poll(self) -> int | None:
        status, signed = self._launcher.poll(), read_json(self._path)
        if signed and signed["exit"] is not None:
            return int(signed["exit"])
        return None if status is None else -signal.SIGKILL if signed else status or 1


def start_with_torchrun(
    module: str,
    arguments: Sequence[str],
    variables: Mapping[str, str],
    hosts: Sequence[str],
    each: int,
    logs: Sequence[Path],
) -> list["subprocess.Popen[bytes]"]:
    """Start one launcher for each host. Its job travels as JSON, since ssh would hand arguments to a shell."""
    port, launchers = 20000 + secrets.randbelow(10000), []
    addresses = [_address(host) for host in hosts]
    if others := [address for address in addresses if address not in _THIS_MACHINE]:
        addresses = [
            _own_address(others[0]) or address if address in _THIS_MACHINE else address for address in addresses
        ]
    # torchrun starts the ranks without -P, and a random.py beside the notebook must not shadow Python's.
    carried = {"PYTHONSAFEPATH": "1"} | {name: value for name, value in os.environ.items() if name.startswith(_CARRIED)}
    for number, (host, log) in enumerate(zip(hosts, logs, strict=True)):
        torchrun = ["-m", "torch.distributed.run", f"--nnodes={len(hosts)}", f"--node-rank={number}"]
        torchrun += [f"--nproc-per-node={each}", f"--master-addr={addresses[0]}", f"--master-port={port}"]
        job = {
            "command": [
                sys.executable,
                "-P",
                *(torchrun if len(hosts) * each > 1 else ["-u"]),
                "-m",
                module,
                *arguments,
            ],
            "variables": carried | dict(variables) | {"NBTRAIN_RANK": f"torchrun/{len(hosts) * each}"},
            "peer": addresses[number - 1],
            "each": each,
            "folder": str(Path.cwd()),
        }
        launcher = children.start(
            [*children.ssh_command(), host, shlex.join([sys.executable, "-P", "-m", __name__])], {}, log
        )
        assert launcher.stdin
        try:
            launcher.stdin.write(json.dumps(job).encode() + b"\n")
            launcher.stdin.flush()
        except BrokenPipeError:
            pass  # Its log says why, and the supervisor will quote that.
        launchers.append(launcher)
    return launchers


def start_with_mpiexec(
    module: str, arguments: Sequence[str], variables: Mapping[str, str], hosts: Sequence[str], each: int, log: Path
) -> "subprocess.Popen[bytes]":
    """NBTRAIN_MPIEXEC names a site's own launcher, which must take -host a:2,b:2 and pass the environment on."""
    command = shlex.split(os.environ.get("NBTRAIN_MPIEXEC", ""))
    if not command:
        places = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        if not (hydra := shutil.which("mpiexec.hydra", path=places)):
            raise InputError("--hosts needs MPI for this engine. Run pip install mpich, or set NBTRAIN_MPIEXEC.")
        command = [hydra, "-launcher", "ssh", "-launcher-exec", children.ssh_command()[0]]
        # The other machines call back, and may not know this one's name.
        other = next((host for host in hosts if host not in _THIS_MACHINE), hosts[0])
        command += ["-localhost", own] if (own := _own_address(_address(other))) and own not in hosts else []
    command += ["-host", ",".join(f"{host}:{each}" for host in hosts), "-n", str(len(hosts) * each)]
    ours = {
        "NBTRAIN_RANK": f"mpi/{len(hosts) * each}",
        "HYDRA_LAUNCHER_EXTRA_ARGS": " ".join(children.ssh_command()[1:]),
        **children.threads(each),
    }
    return children.start_child(module, arguments, dict(variables) | ours, log, launcher=command)


def _address(host: str) -> str:
    return host.rpartition("@")[2]


def _own_address(peer: str) -> str | None:
    """Return the address from which this machine would reach `peer`. Connecting a UDP socket sends nothing."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 9))
            return str(probe.getsockname()[0])
    except OSError:
        return None


def main() -> None:
    job = json.loads(sys.stdin.buffer.readline())
    os.environ.update(job["variables"])
    os.environ.update(children.threads(job["each"]))
    # gloo would go by this machine's name, which often stands for loopback.
    own = _own_address(job["peer"])
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == own for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    folder = job["folder"] if Path(job["folder"]).is_dir() else None
    child = subprocess.Popen(job["command"], stdin=subprocess.PIPE, cwd=folder)

    def end_with_the_connection() -> None:
        os.read(0, 1)
        child.kill()

    threading.Thread(target=end_with_the_connection, daemon=True).start()
    os._exit(child.wait() and 1)  # This closes the workers' standard input, which ends them too.


if __name__ == "__main__":
    main()


class WorkerGroup:
    def __init__(
        self, framework: str, stage: Mapping[str, Any], arguments: list[str], scratch: Path, logs: list[Path]
    ) -> None:
        """There is a log for each rank. Ranks that share a launcher end up with the same one."""
        self.logs = logs
        self.ranks: Sequence[Any] = []
        """Each has `pid` and `poll`."""
        self._arguments, self._scratch, self._count = arguments, scratch, len(logs)
        self._framework, self._variables = framework, children.anywhere(framework)
        self._uses_mpi = stage["launcher"] == "mpi" and self._count > 1
        self._children: Sequence[Any] = []
        self._local_mpi_ranks: list[Rank] = []

    def start_here(self, gpus: list[str], *, deepspeed: bool) -> None:
        count = self._count
        if self._uses_mpi:
            self.logs = self.logs[:1] * count
            variables = self._variables | children.on_this_machine(None, count, gpus, distributed=False)
            self._children = [start_mpi(_WORKER, self._arguments, variables, self.logs[0], count)]
            self._local_mpi_ranks = [Rank(self._children[0], self._scratch, rank) for rank in range(count)]
        else:
            # A spare has imported Accelerate as if there were no DeepSpeed.
            start = children.start_child if deepspeed else partial(spare.start_child, self._framework)
            started: list[children.Child] = []
            self._children = started
            for rank, log in enumerate(self.logs):
                own = children.on_this_machine(rank, count, gpus, distributed=count > 1 or deepspeed)
                started.append(start(_WORKER, self._arguments, self._variables | own, log))
        self.ranks = self._local_mpi_ranks or self._children

    def start_on(self, hosts: list[str]) -> None:
        count, each = self._count, self._count // len(hosts)
        shared = (_WORKER, self._arguments, self._variables, hosts, each)
        if self._uses_mpi:
            self.logs = self.logs[:1] * count
            self._children = [start_with_mpiexec(*shared, self.logs[0])]
        else:
            self._children = start_with_torchrun(*shared, self.logs[::each])
            self.logs = [self.logs[rank - rank % each] for rank in range(count)]
        self.ranks = [
            RemoteRank(self._children[rank * len(self._children) // count], self._scratch, rank)
            for rank in range(count)
        ]

    def end(self) -> None:
        for rank in self._local_mpi_ranks:
            rank.kill()
        for child in self._children:
            children.end_child(child)
