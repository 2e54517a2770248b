"""The machine's GPUs and the queue for them, without importing a framework.

Training holds a GPU's lock exclusively. Model hosts share it, and leave when training asks for it.
"""

import fcntl
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from nbtrain.core.errors import InputError, counted

_WANTED_SECONDS = 3.0


def visible_gpus() -> list[str]:
    """UUIDs, in the order that CUDA_VISIBLE_DEVICES gives."""
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed == "" or not (program := shutil.which("nvidia-smi")):
        return []
    try:
        query = subprocess.run(
            [program, "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    found = query.stdout.split() if query.returncode == 0 else []
    if allowed is None:
        return found
    by_number = {str(number): uuid for number, uuid in enumerate(found)}
    names = [by_number.get(name.strip(), name.strip()) for name in allowed.split(",")]
    return [name for name in names if name.startswith(("GPU-", "MIG-"))]


def candidates(device: str) -> list[str]:
    """The GPUs that a run with this --device may use."""
    gpus = visible_gpus() if device == "auto" or device.startswith("cuda") else []
    if device.startswith("cuda") and not gpus:
        raise InputError("--device cuda needs an NVIDIA GPU, and nvidia-smi shows none. Use --device cpu.")
    numbers = [int(number) for number in device.partition(":")[2].split(",") if number]
    if numbers and max(numbers) >= len(gpus):
        raise InputError(f"--device {device}: this machine shows {counted(len(gpus), 'GPU')}, numbered from 0.")
    return [gpus[number] for number in dict.fromkeys(numbers)] or gpus


def check_placement(device: str, procs: int) -> None:
    if device == "mps" and procs > 1:
        raise InputError("--device mps takes one process. Leave out --procs.")
    if (device != "auto" or procs > 1) and 0 < len(gpus := candidates(device)) < procs:
        raise InputError(
            f"--procs {procs} needs a GPU each, and there is {counted(len(gpus), 'GPU')} to use. Lower it, "
            "or add --device cpu."
        )


@dataclass
class Lease:
    gpus: list[str] = field(default_factory=list)
    _descriptors: list[int] = field(default_factory=list)

    @classmethod
    def take(cls, gpus: list[str], count: int, *, shared: bool = False) -> "Lease | None":
        """All `count` or none, so that two waiting runs never hold half of what the other needs."""
        lease = cls()
        for gpu in gpus:
            descriptor = _open(gpu, "lock")
            try:
                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                continue
            lease.gpus.append(gpu)
            lease._descriptors.append(descriptor)
            if len(lease.gpus) == count:
                return lease
        lease.release()
        return None

    def release(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def ask_for(gpus: list[str]) -> None:
    for gpu in gpus:
        descriptor = _open(gpu, "wanted")
        os.utime(descriptor)
        os.close(descriptor)


def is_wanted(gpu: str) -> bool:
    path = _locks() / f"{gpu}.wanted"
    return path.exists() and time.time() - path.stat().st_mtime < _WANTED_SECONDS


def _locks() -> Path:
    return Path(
        os.environ.get("NBTRAIN_GPU_LOCKS")
        or Path("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()) / "nbtrain-gpus"
    )


def _open(gpu: str, kind: str) -> int:
    """Every user of the machine queues on the same files."""
    with suppress(FileExistsError):
        _locks().mkdir(parents=True)
        _locks().chmod(0o1777)
    path = _locks() / f"{gpu.replace('/', '-')}.{kind}"
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    os.fchmod(descriptor, 0o666)
    return descriptor
