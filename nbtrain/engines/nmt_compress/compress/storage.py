"""Tensors as the compact format stores them. docs/nmt_compress.md describes the format."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

COMPACT = "compact.safetensors"
_GROUP = 64
Tensors = dict[str, torch.Tensor]


def kept_mask(weight: torch.Tensor, sparsity: float) -> torch.Tensor:
    """Return True for all but that share of the weights, the smallest."""
    sizes, removed = weight.detach().abs(), round(sparsity * weight.numel())
    return sizes > sizes.flatten().kthvalue(removed).values if removed else torch.ones_like(sizes, dtype=torch.bool)


def pack(name: str, weight: torch.Tensor, *, sparsity: float = 0.0, int8: bool = False, int4: bool = False) -> Tensors:
    """int8 gives each row a scale, and int4 each group. Sparsity gives each weight a bit that says if it is kept."""
    weight = weight.detach().cpu()
    parts, values = {}, weight
    mask = kept_mask(weight, sparsity) if sparsity else None
    if int8:
        # Rounded up, so that no value overflows. bfloat16 has float32's range in half the bytes.
        scale = (weight.abs().amax(-1, keepdim=True) / 127 * (1 + 2**-7)).clamp(min=1e-30).bfloat16()
        parts[f"{name}:scale"], values = scale, (weight / scale.float()).round().to(torch.int8)
    if int4:
        levels, parts[f"{name}:steps"] = _in_four_bits(weight)
        values = (levels + 8).to(torch.uint8).view(weight.shape)
    if mask is not None:
        parts[f"{name}:mask"] = torch.from_numpy(np.packbits(mask.numpy(), bitorder="little"))
        values = values[mask]
    if int4:
        pairs = torch.nn.functional.pad(values.flatten(), (0, values.numel() % 2)).view(-1, 2)
        values = pairs[:, 0] | pairs[:, 1] << 4
    return parts | {name: values.contiguous()}


def _in_four_bits(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return levels from -8 to 7, and each group's step. The step's sign puts the group's largest weight at -8."""
    groups = weight.reshape(-1, next(size for size in (_GROUP, weight.shape[-1]) if weight.shape[-1] % size == 0))
    steps = (groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8).bfloat16()
    return (groups / steps.float()).nan_to_num().round().clamp(-8, 7), steps


def rounded_to_four_bits(weight: torch.Tensor) -> torch.Tensor:
    levels, steps = _in_four_bits(weight)
    return (levels * steps.float()).view(weight.shape)


def unpack(name: str, stored: Mapping[str, torch.Tensor], shape: torch.Size) -> torch.Tensor:
    weight, steps = stored[name], stored.get(f"{name}:steps")
    if steps is not None:
        weight = torch.stack([weight & 15, weight >> 4], 1).flatten()[: shape.numel()].to(torch.int8) - 8
    if (packed := stored.get(f"{name}:mask")) is not None:
        mask = torch.from_numpy(np.unpackbits(packed.numpy(), count=shape.numel(), bitorder="little")).bool()
        weight = weight.new_zeros(shape).masked_scatter(mask.view(shape), weight)
    if steps is not None:
        return (weight.reshape(len(steps), -1) * steps.float()).view(shape)
    scale = stored.get(f"{name}:scale")
    return weight if scale is None else weight.float() * scale.float()


def write(folder: Path, stored: Tensors, described: Mapping[str, object]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(stored, folder / COMPACT, {"nbtrain": json.dumps(described)})


def read(folder: Path) -> tuple[Tensors, dict[str, object]]:
    with safe_open(folder / COMPACT, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, json.loads(file.metadata()["nbtrain"])  # noqa: SIM118


def weight_bytes(folder: Path, prefixes: tuple[str, ...] | None = None) -> int:
    """Return the size of a folder's weight files, or of the tensors in them whose names start so."""
    paths = sorted(folder.glob("*.safetensors"))
    if prefixes is None:
        return sum(path.stat().st_size for path in paths)
    total = 0
    for path in paths:
        with safe_open(path, "pt") as file:
            total += sum(file.get_tensor(name).nbytes for name in file.keys() if name.startswith(prefixes))  # noqa: SIM118
    return total
