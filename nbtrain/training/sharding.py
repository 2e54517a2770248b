"""DeepSpeed: the plugin that --deepspeed stands for, and models that ZeRO-3 shards as they load."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from accelerate.utils import DeepSpeedPlugin
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from nbtrain.core.errors import InputError
from nbtrain.training.torch_options import TorchOptions


def deepspeed_plugin(options: TorchOptions, mixed_precision: str, world_size: int) -> Any:
    return DeepSpeedPlugin(hf_ds_config=_config(options, mixed_precision, world_size))


def loading_config(options: TorchOptions, mixed_precision: str, world_size: int) -> dict[str, Any] | None:
    """Return what sharding a model as it loads needs to know. None unless this is ZeRO-3."""
    if options.zero_stage != 3:
        return None
    # The rate is not settled yet, and DeepSpeed would stumble over a value that is still "auto".
    config = _config(options, mixed_precision, world_size, with_optimizer=False)
    config["zero_optimization"] = {key: one for key, one in config["zero_optimization"].items() if one != "auto"}
    return {key: value for key, value in config.items() if key.startswith(("zero_opt", "train_", "bf16", "fp16"))}


def _config(options: TorchOptions, mixed_precision: str, world_size: int, *, with_optimizer: bool = True) -> Any:
    import deepspeed

    # With ninja on PATH this would compile C++ for over a minute, to speed up inference on CPUs.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(options.tuning.log_level.replace("passive", "warning").upper())
    given = options.deepspeed
    config: Any = {"zero_optimization": {"stage": given}} if isinstance(given, int) else copy.deepcopy(given)
    config.setdefault("zero_optimization", {})["stage3_gather_16bit_weights_on_model_save"] = True
    # The batch and the schedule are ours, so that resuming and the flags mean the same with and without DeepSpeed.
    config.pop("scheduler", None)
    rows, passes = options.batch_size or 1, options.micro_batches
    config["train_micro_batch_size_per_gpu"], config["gradient_accumulation_steps"] = rows, passes
    config["train_batch_size"] = rows * passes * world_size

    _agree(config, "gradient_clipping", options.tuning.max_grad_norm, "--max-grad-norm")
    for name in ("bf16", "fp16"):
        _agree(config.setdefault(name, {}), "enabled", mixed_precision == name, "--precision", f"{name}.")
    ours = {
        "lr": (options.lr, "--lr"),
        "betas": ([options.tuning.adam_beta1, options.tuning.adam_beta2], "--adam-beta1 and --adam-beta2"),
        "eps": (options.tuning.adam_epsilon, "--adam-epsilon"),
        "weight_decay": (options.weight_decay, "--weight-decay"),
    }
    settings = config.get("optimizer", {}).get("params", {}) if with_optimizer else {}
    for name in ours.keys() & settings.keys():
        _agree(settings, name, *ours[name], "optimizer.params.")
    return config


def _agree(section: dict[str, Any], key: str, value: Any, flag: str, prefix: str = "") -> None:
    if section.get(key, "auto") not in ("auto", value):
        raise InputError(
            f"The DeepSpeed configuration has {prefix}{key} {section[key]}, and this run has {value}. "
            f'Set it to "auto" there, and use {flag}.'
        )
    section[key] = value


@contextmanager
def sharded_loading(config: dict[str, Any] | None) -> Iterator[None]:
    """transformers builds each layer straight into its shards for as long as it can see such a configuration."""
    visible = config and HfDeepSpeedConfig(config)
    try:
        yield
    finally:
        if visible:
            unset_hf_deepspeed_config()


def is_sharded(weight: Any) -> bool:
    return hasattr(weight, "ds_id")


def gathered(*weights: Any) -> AbstractContextManager[Any]:
    """Wrap the reading or changing of weights outside a step. Every rank enters, and the first one's changes count."""
    if not (sharded := list(filter(is_sharded, weights))):
        return nullcontext()
    from deepspeed.zero import GatheredParameters

    return GatheredParameters(sharded, modifier_rank=0)
