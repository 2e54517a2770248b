"""The arithmetic that training uses."""

from collections.abc import Iterable
from typing import Any

import torch

from nbtrain.core.errors import InputError
from nbtrain.training.ranks import has_bf16
from nbtrain.training.reporter import Reporter
from nbtrain.training.torch_options import TorchOptions, planned_precision

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# Below this, a CPU spends its time outside matrix products, and bf16 would cost accuracy for no speed.
_CPU_BF16_PARAMETERS = 1_000_000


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
    """fp32 on any other device."""
    return planned_precision(asked, "cuda", has_bf16(device), families) if device.type == "cuda" else "fp32"


def configure_tf32(options: TorchOptions, precision: str, device: torch.device, report: Reporter) -> None:
    wanted = options.tuning.tf32
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
        if wanted is not None:
            report.warning("--trainer-arg tf32 has no effect: it needs an NVIDIA GPU of the Ampere family or later.")
    elif wanted is not None or (options.tuning.compiles_whole_model and precision != "fp16"):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = wanted is not False
