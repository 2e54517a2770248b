"""The device and the ranks of a stage: joining them, sharing work among them, and the arithmetic that they use."""

import ctypes
import gc
import os
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nbtrain.core.errors import InputError, is_out_of_memory
from nbtrain.training.context import Context, Due, EvaluationInterrupted, Ranks
from nbtrain.training.reporter import Reporter
from nbtrain.training.torch_options import TorchOptions, planned_precision

_CHOOSER = "https://pytorch.org/get-started/locally/"
# One rank may tokenise or write for hours while the others wait. The supervisor notices a dead rank.
_PATIENCE = timedelta(days=1)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# Below this, a CPU spends its time outside matrix products, and bf16 would cost accuracy for no speed.
_CPU_BF16_PARAMETERS = 1_000_000


def cuda_problem(index: int = 0) -> str | None:
    """Say why torch cannot compute on that GPU, or return None if it can."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built for the CPU alone. Install a CUDA build: see {_CHOOSER}"
    build = f"torch {torch.__version__} is built for CUDA {torch.version.cuda}"
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        driver = driver_version()
        if driver and driver[0] < int(torch.version.cuda.partition(".")[0]):
            return (
                f"The NVIDIA driver is too old: it supports CUDA {driver[0]}.{driver[1]}, and {build}. Update the "
                f"driver, or install a torch built for CUDA {driver[0]}: see {_CHOOSER}"
            )
        reason = str(said[0].message).partition("(Triggered")[0].strip() if said else "The driver shows it no GPU."
        return f"{build}, which does not start. {reason} Check that nvidia-smi works, or reinstall the NVIDIA driver."
    major, minor = torch.cuda.get_device_capability(index)
    targets = [
        (kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))
    ]
    # A compiled kernel runs on later cards of its generation, and PTX on any later card.
    own = 10 * major + minor
    if not targets or any(at <= own and (kind == "compute" or at // 10 == major) for kind, at in targets):
        return None
    is_old = own < min(at for _, at in targets)
    return (
        f"The {torch.cuda.get_device_name(index)} (compute capability {major}.{minor}) is too "
        f"{'old' if is_old else 'new'}: {build}, with no kernels for it. "
        f"Install a torch built for {'an older' if is_old else 'a newer'} CUDA: see {_CHOOSER}"
    )


def driver_version() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver supports."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def runs_out(work: Callable[[], object]) -> bool:
    """Do the work. If memory ran out, all that it had allocated is free again on return."""
    try:
        work()
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    else:
        return False
    gc.collect()  # Only out here, since the error held the frames, and they the tensors.
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    return True


def in_pieces_that_fit(work: Callable[[np.ndarray], Sequence[Any]], rows: np.ndarray) -> Sequence[Any]:
    """`work` gives a result for each row."""
    if len(rows) == 1:
        return work(rows)
    results: list[Any] = []
    if runs_out(lambda: results.extend(work(rows))):
        return [result for half in np.array_split(rows, 2) for result in in_pieces_that_fit(work, half)]
    return results


class TorchRanks(Ranks):
    """Talks over gloo, so that agreeing on a flag never makes the host wait for a GPU."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def broadcast(self, value: int) -> int:
        box = torch.tensor([value])
        dist.broadcast(box, 0, group=self._group)
        return int(box)

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group=self._group)
        return values

    def total(self, value: float) -> float:
        box = torch.tensor([value], dtype=torch.float64)
        dist.all_reduce(box, group=self._group)
        return float(box)

    def barrier(self) -> None:
        dist.barrier(group=self._group)


def torch_device(wanted: str, rank: int = 0) -> torch.device:
    if wanted == "cuda" and not cuda_problem(rank):
        torch.cuda.set_device(rank)
        return torch.device("cuda", rank)
    return torch.device("mps" if wanted == "mps" else "cpu")


def has_bf16(device: torch.device) -> bool:
    """Say whether the device has bf16 in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())


def _local_rank(context: Context) -> int:
    return int(os.environ.get("LOCAL_RANK", context.rank))


def own_device(context: Context) -> torch.device:
    return torch_device(context.device, _local_rank(context))


def join(context: Context, *, even_alone: bool = False) -> torch.device:
    """Pick this rank's device and meet the others. On one machine they meet in a file, which opens no port."""
    if context.device == "cuda" and (problem := cuda_problem(_local_rank(context))):
        if context.insists_on_device:
            raise InputError(f'--device cuda cannot be used. {problem} run.resume(device="cpu") trains without it.')
        context.report.warning(f"The CPU trains, since torch cannot use this machine's GPU. {problem}")
    if context.device == "mps" and not torch.backends.mps.is_available():
        raise InputError('--device mps needs a Mac whose GPU torch can use. run.resume(device="cpu") trains without.')
    if not context.insists_on_device and context.world_size == 1 and torch.backends.mps.is_available():
        context.report.note("The CPU trains. With --device mps, this Mac's GPU would, which is often faster.")
    device = own_device(context)
    if (context.world_size > 1 or even_alone) and not dist.is_initialized():
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            init_method=context.rendezvous or f"file://{context.folder / 'rendezvous'}",
            rank=context.rank,
            world_size=context.world_size,
            timeout=_PATIENCE,
        )
    if context.world_size > 1:
        context.ranks = TorchRanks(dist.new_group(backend="gloo", timeout=_PATIENCE))
    return device


def seed_step(device: torch.device, *numbers: int) -> None:
    """Seed dropout and sampling from the step itself. Resuming then needs no saved random state."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def map_rows(
    batches: Sequence[np.ndarray],
    work: Callable[[np.ndarray], Sequence[Any]],
    context: Context,
    phase: str | None = None,
) -> list[Any]:
    """Return each row's result, in row order, on every rank. Every row is computed for the result exactly once."""
    results: dict[int, Any] = {}
    for start in range(0, len(batches), context.world_size):
        if context.tick() & Due.STOP:
            raise EvaluationInterrupted
        if phase:
            context.report.progress(phase, done=start, total=len(batches), unit="batches")
        # Under ZeRO-3 a forward pass needs every rank, so one with nothing left repeats a batch and discards it.
        mine = start + context.rank
        rows = batches[min(mine, len(batches) - 1)]
        outputs = in_pieces_that_fit(work, rows) if context.world_size == 1 else work(rows)
        if mine < len(batches):
            results.update(zip(rows.tolist(), outputs, strict=True))
    merged = {row: result for part in context.ranks.gather(results) for row, result in part.items()}
    return [merged[row] for row in sorted(merged)]


def choose_precision(asked: str, device: torch.device, model: Any) -> str:
    if asked == "fp16" and device.type != "cuda":
        raise InputError("--precision fp16 needs a GPU. Use bf16 or fp32.")
    if asked != "auto":
        return asked
    if device.type == "cuda":
        families = (getattr(getattr(part, "config", None), "model_type", "") for part in model.modules())
        return gpu_precision(asked, device, families)
    is_large = sum(weight.numel() for weight in model.parameters()) > _CPU_BF16_PARAMETERS
    return "bf16" if is_large and has_bf16(device) else "fp32"


def gpu_precision(asked: str, device: torch.device, families: Iterable[str]) -> str:
    """Return the precision that a GPU computes in, and fp32 on any other device."""
    return planned_precision(asked, "cuda", has_bf16(device), families) if device.type == "cuda" else "fp32"


def configure_tf32(options: TorchOptions, precision: str, device: torch.device, report: Reporter) -> None:
    wanted = options.tuning.tf32
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
        if wanted is not None:
            report.warning("--trainer-arg tf32 has no effect: it needs an NVIDIA GPU of the Ampere family or later.")
    elif wanted is not None or (options.tuning.compiles_whole_model and precision != "fp16"):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = wanted is not False
