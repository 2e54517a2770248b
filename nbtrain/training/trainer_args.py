"""--trainer-arg: settings under the names that transformers' TrainingArguments gives them."""

import importlib.util
import re
from pathlib import Path
from typing import Any

from nbtrain.core.errors import did_you_mean
from nbtrain.core.option_types import Settings

FLAGS = {
    "optim": "optimizer",
    "max_grad_norm": "max_grad_norm",
    "adam_beta1": "adam_beta1",
    "adam_beta2": "adam_beta2",
    "adam_epsilon": "adam_epsilon",
    "neftune_noise_alpha": "neftune",
}
"""The keys that are also options of their own."""
HONOURED = frozenset(
    {
        *FLAGS,
        *("optim_args", "optim_target_modules", "tf32", "full_determinism", "debug", "use_cache"),
        *("torch_compile", "torch_compile_backend", "torch_compile_mode", "torch_empty_cache_steps"),
        *(
            "activation_checkpointing_kwargs",
            "gradient_checkpointing_kwargs",
            "use_liger_kernel",
            "liger_kernel_config",
        ),
        *("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph"),
        *("run_name", "project", "trackio_space_id", "trackio_bucket_id"),
        *("log_level", "log_level_replica", "accelerator_config"),
    }
)
"""The keys that training reads. Any other field of TrainingArguments is accepted, with a warning."""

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
            if key not in HONOURED and (known := _trainer_fields()) and key not in known:
                raise ValueError(f"{key} is not a field of TrainingArguments.{did_you_mean(key, known)}")
        return settings


def _trainer_fields() -> list[str]:
    """Read from the source, because importing TrainingArguments would import torch."""
    spec = importlib.util.find_spec("transformers")
    if not spec or not spec.origin or not (path := Path(spec.origin).with_name("training_args.py")).exists():
        return []
    return re.findall(r"^    ([a-z]\w*): .* = ", path.read_text(encoding="utf-8"), re.MULTILINE)
