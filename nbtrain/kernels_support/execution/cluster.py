"""Start a stage's ranks on other machines that share the file system. Run as a module, it is the agent there."""

import json
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json
from nbtrain.kernels_support.execution import children, environment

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


def _ssh() -> list[str]:
    return shlex.split(os.environ.get("NBTRAIN_SSH", "ssh -o BatchMode=yes -o ServerAliveInterval=15"))


def start_with_torchrun(
    module: str,
    arguments: Sequence[str],
    variables: Mapping[str, str],
    hosts: Sequence[str],
    each: int,
    logs: Sequence[Path],
) -> list["subprocess.Popen[bytes]"]:
    """One launcher for each host. Its job travels as JSON, since ssh would hand arguments to a shell."""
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
        launcher = children.start([*_ssh(), host, shlex.join([sys.executable, "-P", "-m", __name__])], {}, log)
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
        hydra = Path(sysconfig.get_path("scripts")) / "mpiexec.hydra"
        if not hydra.exists():
            raise InputError("--hosts needs MPI for this engine. Run pip install mpich, or set NBTRAIN_MPIEXEC.")
        command = [str(hydra), "-launcher", "ssh", "-launcher-exec", _ssh()[0]]
        # The other machines call back, and may not know this one's name.
        other = next((host for host in hosts if host not in _THIS_MACHINE), hosts[0])
        command += ["-localhost", own] if (own := _own_address(_address(other))) and own not in hosts else []
    command += ["-host", ",".join(f"{host}:{each}" for host in hosts), "-n", str(len(hosts) * each)]
    ours = {
        "NBTRAIN_RANK": f"mpi/{len(hosts) * each}",
        "HYDRA_LAUNCHER_EXTRA_ARGS": " ".join(_ssh()[1:]),
        **environment.threads(each),
    }
    return children.start_child(module, arguments, dict(variables) | ours, log, launcher=command)


def _address(host: str) -> str:
    return host.rpartition("@")[2]


def _own_address(peer: str) -> str | None:
    """The one from which this machine would reach `peer`. Connecting a UDP socket sends nothing."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((peer, 9))
            return str(probe.getsockname()[0])
    except OSError:
        return None


def main() -> None:
    job = json.loads(sys.stdin.buffer.readline())
    os.environ.update(job["variables"])
    os.environ.update(environment.threads(job["each"]))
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
