"""Translate our options into TrainingArguments, a DeepSpeed configuration and a learning-rate curve."""

import math
from typing import Any

import torch
from transformers import TrainingArguments

from nbtrain.core.errors import InputError
from nbtrain.training.context import Context
from nbtrain.training.ranks import has_bf16
from nbtrain.training.torch_options import TorchOptions

# Below this, a CPU spends its time outside matrix products, and bf16 would cost accuracy for no speed.
_CPU_BF16_PARAMETERS = 1_000_000


def precision_of(options: TorchOptions, device: torch.device, model: Any) -> str:
    if options.precision == "fp16" and device.type != "cuda":
        raise InputError("--precision fp16 needs a GPU. Use bf16 or fp32.")
    if options.precision != "auto":
        return options.precision
    is_large = sum(weight.numel() for weight in model.parameters()) > _CPU_BF16_PARAMETERS
    return "bf16" if has_bf16(device) and (is_large or device.type == "cuda") else "fp32"


def deepspeed_config(given: int | dict[str, Any]) -> dict[str, Any]:
    import deepspeed

    # With ninja on PATH this would compile C++ for over a minute, to speed up inference on CPUs.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {"zero_optimization": {"stage": given}} if isinstance(given, int) else dict(given)
    config["zero_optimization"] = config.get("zero_optimization", {}) | {
        "stage3_gather_16bit_weights_on_model_save": True
    }
    # The batch and the schedule are ours, so that resuming and the flags mean the same with and without DeepSpeed.
    config.pop("scheduler", None)
    ours = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    return {"gradient_clipping": "auto", "bf16": {"enabled": "auto"}, "fp16": {"enabled": "auto"}} | config | ours


def training_arguments(
    options: TorchOptions, device: torch.device, precision: str, context: Context, total_steps: int
) -> Any:
    on_cpu = device.type == "cpu"
    settings = {
        "output_dir": str(context.folder),
        "max_steps": max(total_steps, 1),
        "learning_rate": options.lr,
        "adam_beta2": options.adam_beta2,
        "weight_decay": options.weight_decay,
        "per_device_train_batch_size": options.batch_size or 1,
        "gradient_accumulation_steps": options.grad_accum,
        "activation_checkpointing": options.gradient_checkpointing,
        "seed": options.seed,
        "use_cpu": on_cpu,
        "ddp_backend": "gloo" if on_cpu and (context.world_size > 1 or options.deepspeed) else None,
        "deepspeed": options.deepspeed and deepspeed_config(options.deepspeed),
        "bf16": precision == "bf16" and not on_cpu,
        "fp16": precision == "fp16",
        "save_strategy": "no",
        "logging_strategy": "no",
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "report_to": options.report_to or "none",
        "run_name": f"{context.folder.parent.parent.name}-{context.folder.name}",
        "ddp_find_unused_parameters": True,
        "ddp_broadcast_buffers": False,
    }
    try:
        return TrainingArguments(**settings | (options.trainer_arg or {}))
    except (TypeError, ValueError) as error:
        if not options.trainer_arg:
            raise
        raise InputError(f"transformers refused --trainer-arg: {error}") from error


def lr_factor(step: int, total: int, warmup: float, schedule: str) -> float:
    """The share of the peak learning rate for the step numbered `step` from 0."""
    rising = math.ceil(warmup * total) if warmup < 1 else int(warmup)
    if step < rising:
        return max(step + 1, 1) / rising
    done = min(max(step - rising, 0) / max(total - rising, 1), 1)
    if schedule == "inverse_sqrt":
        return math.sqrt(max(rising, 1) / max(step + 1, 1))
    return {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}[schedule]
