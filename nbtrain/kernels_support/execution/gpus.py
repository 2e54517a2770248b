"""The machine's GPUs and the queue for them, without importing a framework.

Training holds a GPU's lock exclusively. Model servers share it, and leave when training asks for it.
"""

import fcntl
import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain.core import helper_process
from nbtrain.core.errors import InputError, RunFailed, counted

WANTED_SECONDS = 3.0
_FULL_MIB = 2048
ADVICE = (
    "TensorFlow cannot use this machine's GPU. For that, give %widedeep a new environment without PyTorch, and run "
    'pip install ".[widedeep]" "tensorflow[and-cuda]" there. Beside PyTorch, that would overwrite its cuDNN and NCCL.'
)


def visible_gpus() -> list[str]:
    """Return the GPUs' UUIDs, in the order that CUDA_VISIBLE_DEVICES gives.

    A GPU that is cut into MIG slices is there as those.
    """
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed == "" or not (found := list(_memory())):
        return []
    parts = {gpu: [gpu] for gpu in found} | _slices()
    by_name = parts | {one: [one] for several in parts.values() for one in several}
    chosen: list[str] = []
    for name in found if allowed is None else map(str.strip, allowed.split(",")):
        # As CUDA reads it: a UUID may be cut short, and the list ends at what names no device.
        name = found[int(name)] if name.isdigit() and int(name) < len(found) else name
        matching = [whole for whole in by_name if name.startswith(("GPU-", "MIG-")) and whole.startswith(name)]
        if not matching and not name.startswith("MIG-"):
            break
        chosen += by_name[name if name in by_name else matching[0]] if matching else [name]
    return list(dict.fromkeys(chosen))


def with_room(gpus: list[str]) -> list[str]:
    """Return the GPUs that other programs have not filled, the emptiest first. A slice's memory is not known."""
    memory = _memory()
    sizes = {gpu: known for gpu in gpus if (known := memory.get(gpu))}
    full = [gpu for gpu, (free, total) in sizes.items() if free < min(_FULL_MIB, total / 10)]
    # By whole GiB, so that a desktop's few megabytes do not change the order.
    return sorted((gpu for gpu in gpus if gpu not in full), key=lambda gpu: -(sizes.get(gpu, (0, 0))[0] // 1024))


def most_bytes(gpus: list[str], *, free: bool) -> int | None:
    """Return what the roomiest of these has free, or what it has in all."""
    memory = _memory()
    return max((known[0 if free else 1] << 20 for gpu in gpus if (known := memory.get(gpu))), default=None)


def have_bf16(gpus: list[str]) -> bool:
    """Return whether all of these are known to compute in bf16, as Ampere and later cards do. MIG needs such a card."""
    text = _nvidia_smi("--query-gpu=uuid,compute_cap", "--format=csv,noheader")
    majors = dict(re.findall(r"^(GPU-[^,\s]+), *(\d+)\.\d", text, re.MULTILINE))
    return all(gpu.startswith("MIG-") or int(majors.get(gpu, 0)) >= 8 for gpu in gpus)


def _memory() -> dict[str, tuple[int, int] | None]:
    """Return each GPU's free and total MiB, where the driver tells them."""
    text = _nvidia_smi("--query-gpu=uuid,memory.free,memory.total", "--format=csv,noheader,nounits")
    rows = re.findall(r"^(GPU-[^,\s]+)(?:, *(\d+), *(\d+))?", text, re.MULTILINE)
    return {gpu: (int(free), int(total)) if free else None for gpu, free, total in rows}


def _slices() -> dict[str, list[str]]:
    """The listing has each GPU's slices beneath it."""
    slices: dict[str, list[str]] = {}
    gpu = ""
    for uuid in re.findall(r"\(UUID: (\S+)\)", _nvidia_smi("-L")):
        if uuid.startswith("MIG-"):
            slices.setdefault(gpu, []).append(uuid)
        else:
            gpu = uuid
    return slices


def _nvidia_smi(*arguments: str) -> str:
    if not (program := shutil.which("nvidia-smi")):
        return ""
    try:
        answer = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return answer.stdout if answer.returncode == 0 else ""


def candidates(device: str) -> list[str]:
    """Return the GPUs that a run with this --device may use."""
    gpus = visible_gpus() if device == "auto" or device.startswith("cuda") else []
    if device.startswith("cuda") and not gpus:
        raise InputError("--device cuda needs an NVIDIA GPU, and nvidia-smi shows none. Use --device cpu.")
    numbers = [int(number) for number in device.partition(":")[2].split(",") if number]
    if numbers and max(numbers) >= len(gpus):
        raise InputError(f"--device {device}: this machine shows {counted(len(gpus), 'GPU')}, numbered from 0.")
    return [gpus[number] for number in dict.fromkeys(numbers)] or gpus


def are_expected(options: Any) -> bool:
    """Say whether a run will train on a GPU. Machines that are chosen by name or by Slurm are taken to have one."""
    if options.hosts or options.slurm:
        return bool(options.device != "cpu")
    return options.device.startswith(("auto", "cuda")) and bool(visible_gpus())


def check_placement(device: str, procs: int, *, may_share: bool) -> None:
    if device == "mps" and procs > 1:
        raise InputError("--device mps takes one process. Leave out --procs.")
    if device != "auto" or procs > 1:
        for_processes(candidates(device), procs, may_share=may_share)


def for_processes(gpus: list[str], procs: int, *, may_share: bool) -> list[str]:
    """Return the GPUs on which so many processes can train together.

    `may_share` says that they need not have one each.
    """
    if procs == 1 or may_share or not gpus:
        return gpus
    whole = [gpu for gpu in gpus if not gpu.startswith("MIG-")]
    if len(whole) < procs:
        slices = " Processes on MIG slices cannot train together." if whole != gpus else ""
        raise InputError(
            f"--procs {procs} needs a GPU each, and there is {counted(len(whole), 'GPU')} to use.{slices} Lower it, "
            "or add --device cpu."
        )
    return whole


@dataclass
class Lease:
    gpus: list[str] = field(default_factory=list)
    descriptors: list[int] = field(default_factory=list)

    @classmethod
    def take(cls, gpus: list[str], count: int, *, shared: bool = False) -> "Lease | None":
        """Take all `count` or none, so that two waiting runs never hold half of what the other needs."""
        lease = cls()
        for gpu in gpus:
            descriptor = _open(gpu, "lock")
            try:
                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(descriptor)
                continue
            lease.gpus.append(gpu)
            lease.descriptors.append(descriptor)
            if len(lease.gpus) == count:
                return lease
        lease.release()
        return None

    def release(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


def ask_for(gpus: list[str]) -> None:
    for gpu in gpus:
        descriptor = _open(gpu, "wanted")
        os.utime(descriptor)
        os.close(descriptor)


def is_wanted(gpu: str) -> bool:
    path = _locks() / f"{gpu}.wanted"
    return path.exists() and time.time() - path.stat().st_mtime < WANTED_SECONDS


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


def are_usable() -> bool:
    try:
        return bool(helper_process.call(f"{__name__}:count"))
    except RunFailed:
        return False


def count() -> int:
    import tensorflow

    return len(tensorflow.config.list_physical_devices("GPU"))
