"""Start a stage's ranks through mpiexec, and follow each as if it were our own child."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json, write_json
from nbtrain.kernels_support.execution import children

_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID")
# A scheduler's warning reaches mpiexec too, which would end and take the ranks along before they have saved.
_DEAF = ("/bin/sh", "-c", 'trap "" TERM USR2; exec "$@"', "sh")


def start(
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
