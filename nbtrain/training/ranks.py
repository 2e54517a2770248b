"""Join the ranks of a stage through torch.distributed, and share evaluation among them."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nbtrain.core.errors import InputError
from nbtrain.training.context import Context, Due, EvaluationInterrupted, Ranks
from nbtrain.training.cuda_check import cuda_problem
from nbtrain.training.out_of_memory import in_pieces_that_fit

# One rank may tokenise or write for hours while the others wait. The supervisor notices a dead rank.
_PATIENCE = timedelta(days=1)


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
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(device.type == "cpu" and torch.cpu._is_avx512_bf16_supported())


def join(context: Context, *, even_alone: bool = False) -> torch.device:
    """Pick this rank's device and meet the others. On one machine they meet in a file, which opens no port."""
    local_rank = int(os.environ.get("LOCAL_RANK", context.rank))
    if context.device == "cuda" and (problem := cuda_problem(local_rank)):
        if context.insists_on_device:
            raise InputError(f'--device cuda cannot be used. {problem} run.resume(device="cpu") trains without it.')
        context.report.warning(f"The CPU trains, since torch cannot use this machine's GPU. {problem}")
    if context.device == "mps" and not torch.backends.mps.is_available():
        raise InputError('--device mps needs a Mac whose GPU torch can use. run.resume(device="cpu") trains without.')
    if not context.insists_on_device and context.world_size == 1 and torch.backends.mps.is_available():
        context.report.note("The CPU trains. With --device mps, this Mac's GPU would, which is often faster.")
    device = torch_device(context.device, local_rank)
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
    """Each row's result, in row order, on every rank. Every row is computed for the result exactly once."""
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
