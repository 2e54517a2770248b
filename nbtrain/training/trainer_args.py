"""--trainer-arg: the one place that knows the names which transformers' TrainingArguments gives to settings."""

import importlib.util
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain.core.errors import did_you_mean
from nbtrain.core.options import Settings


@dataclass(frozen=True)
class Tuning:
    """The finer settings of training, whether a flag or a key of --trainer-arg gave them."""

    optimizer: str = "adamw"
    optimizer_arguments: str | None = None
    optimizer_targets: Any = None
    max_grad_norm: float = 1.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    neftune: float | None = None
    label_smoothing: float = 0.0

    tf32: bool | None = None
    deterministic: bool = False
    liger: bool = False
    liger_settings: dict[str, Any] | None = None
    compile_model: bool = False
    compile_backend: str | None = None
    compile_mode: str | None = None

    checkpointing: dict[str, Any] = field(default_factory=dict)
    empty_cache_every: int | None = None
    accumulation: dict[str, Any] = field(default_factory=dict)
    saves_use_cache: bool | None = None

    ddp_find_unused_parameters: bool = True
    ddp_broadcast_buffers: bool = False
    ddp_bucket_cap_mb: int = 25
    ddp_static_graph: bool = False

    run_name: str | None = None
    project: str | None = None
    trackio_space_id: str | None = None
    trackio_bucket_id: str | None = None
    log_level: str = "passive"
    log_level_replica: str = "passive"
    debug: str = ""

    @property
    def uses_adamw(self) -> bool:
        return self.optimizer in ("adamw", "adamw_torch", "adamw_torch_fused")

    @property
    def compiles_whole_model(self) -> bool:
        return bool(self.compile_model or self.compile_backend or self.compile_mode)


FLAGGED = ("optimizer", "max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon", "neftune")
"""The fields of `Tuning` that are also options of their own."""
_SAME_NAME = (
    *("max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon", "tf32"),
    *("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph"),
    *("run_name", "project", "trackio_space_id", "trackio_bucket_id", "log_level", "log_level_replica", "debug"),
)
FIELD_OF_KEY = {key: key for key in _SAME_NAME} | {
    "optim": "optimizer",
    "optim_args": "optimizer_arguments",
    "optim_target_modules": "optimizer_targets",
    "neftune_noise_alpha": "neftune",
    "label_smoothing_factor": "label_smoothing",
    "full_determinism": "deterministic",
    "use_liger_kernel": "liger",
    "liger_kernel_config": "liger_settings",
    "torch_compile": "compile_model",
    "torch_compile_backend": "compile_backend",
    "torch_compile_mode": "compile_mode",
    "gradient_checkpointing_kwargs": "checkpointing",
    "activation_checkpointing_kwargs": "checkpointing",
    "torch_empty_cache_steps": "empty_cache_every",
    "accelerator_config": "accumulation",
    "use_cache": "saves_use_cache",
}
"""Any other field of TrainingArguments is accepted, with a warning."""

_SECRET = re.compile(r"(^|_)(token|secret|password|credentials?|api_?key|key)$", re.IGNORECASE)

_OWNED = {
    r"learning_rate": "Use --lr.",
    r"num_train_epochs": "Use --epochs.",
    r"max_steps": "Use --max-steps.",
    r"per_device_\w+|auto_find_batch_size": "Use --batch-size.",
    r"gradient_accumulation_steps": "Use --grad-accum.",
    r"warmup_\w+": "Use --warmup.",
    r"weight_decay": "Use --weight-decay.",
    r"lr_scheduler_\w+": "Use --schedule.",
    r"seed|data_seed": "Use --seed.",
    r"[bf][fp]16\w*": "Use --precision.",
    r"(gradient|activation)_checkpointing": "Use --gradient-checkpointing.",
    r"use_cpu|local_rank|ddp_backend|fsdp\w*|parallelism_config|deepspeed": "Use --device, --procs or --deepspeed.",
    r"eval_\w+|do_\w+|\w*_metrics|prediction_loss_only": "Use --eval and --eval-every.",
    r"metric_for_best_model|greater_is_better|load_best_model_at_end": "Use --best-by.",
    r"output_dir|save_\w+|resume_from_checkpoint|\w+_checkpoint|ignore_data_skip": "Use --checkpoint-every.",
    r"push_to_hub\w*|hub_\w+": "Use run.export(path), then upload that folder.",
    r"report_to": "Use --report-to.",
    r"logging_\w+|disable_tqdm": "Everything is logged to run.history.",
    r"dataloader_\w+|\w+_sampling_strategy|group_by_length|remove_unused\w+|average_tokens\w+": "Leave it out.",
}


class TrainerSettings(Settings):
    def convert(self, value: Any) -> dict[str, Any]:
        settings = super().convert(value)
        for key in settings:
            if _SECRET.search(key):
                raise ValueError(
                    f"{key} is a secret, and options are saved in the run's folder. Set HF_TOKEN or the like instead."
                )
            for pattern, advice in _OWNED.items():
                if re.fullmatch(pattern, key):
                    raise ValueError(f"cannot set {key}, which nbtrain manages. {advice}")
            if key not in FIELD_OF_KEY and (known := _trainer_fields()) and key not in known:
                raise ValueError(f"{key} is not a field of TrainingArguments.{did_you_mean(key, known)}")
        return settings


def as_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of --trainer-arg under the names of `Tuning`."""
    values = {FIELD_OF_KEY[key]: value for key, value in given.items() if key in FIELD_OF_KEY and value is not None}
    if config := values.pop("accumulation", None):
        config = config if isinstance(config, Mapping) else json.loads(Path(config).read_text())
        values["accumulation"] = config.get("gradient_accumulation_kwargs") or {}
    return values


def _trainer_fields() -> list[str]:
    """Read from the source, because importing TrainingArguments would import torch."""
    spec = importlib.util.find_spec("transformers")
    if not spec or not spec.origin or not (path := Path(spec.origin).with_name("training_args.py")).exists():
        return []
    return re.findall(r"^    ([a-z]\w*): .* = ", path.read_text(encoding="utf-8"), re.MULTILINE)
