"""The options of engines that train through transformers' Trainer."""

import importlib.util
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from nbtrain.core.errors import InputError, did_you_mean
from nbtrain.core.option_types import Choice, Integer, Names, Number, OptionType, Settings, Switch
from nbtrain.core.options import option
from nbtrain.training.options import Model, Options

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
            if (known := _trainer_fields()) and key not in known:
                raise ValueError(f"{key} is not a field of TrainingArguments.{did_you_mean(key, known)}")
        return settings


def _trainer_fields() -> list[str]:
    """Read from the source, because importing TrainingArguments would import torch."""
    spec = importlib.util.find_spec("transformers")
    if not spec or not spec.origin or not (path := Path(spec.origin).with_name("training_args.py")).exists():
        return []
    return re.findall(r"^    ([a-z]\w*): .* = ", path.read_text(encoding="utf-8"), re.MULTILINE)


class DeepSpeed(OptionType):
    """A ZeRO stage, or a whole configuration. A file's content is kept, so the run does not depend on it."""

    metavar = "1|2|3|FILE"

    def convert(self, value: Any) -> int | dict[str, Any]:
        if isinstance(value, Mapping):
            return dict(value)
        if str(value) in ("1", "2", "3"):
            return int(value)
        try:
            return dict(json.loads(Path(str(value)).expanduser().read_text(encoding="utf-8-sig")))
        except OSError:
            raise ValueError(f"is 1, 2, 3 or a JSON file, and there is no file {value}.") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"{value} is not a JSON object: {error}.") from None

    def takes_variable(self, value: object) -> bool:
        return isinstance(value, Mapping)


@dataclass(frozen=True, kw_only=True)
class TorchOptions(Options):
    adam_beta2: ClassVar[float] = 0.999

    warmup: float = option(
        0.06,
        Number(min=0),
        "Warm-up, as a share of the run or a number of steps.",
        group="Training",
        aliases=("warmup_steps", "warmup_ratio"),
    )
    schedule: str = option(
        "linear",
        Choice("linear", "cosine", "constant", "inverse_sqrt"),
        "How the learning rate falls after warm-up.",
        group="Training",
        aliases=("lr_scheduler_type",),
    )
    weight_decay: float = option(0.01, Number(min=0), "AdamW's weight decay.", group="Training")
    grad_accum: int = option(
        1,
        Integer(),
        "Forward passes that add up to one step.",
        group="Training",
        aliases=("gradient_accumulation_steps",),
        changeable=True,
    )
    trainer_arg: dict[str, Any] | None = option(
        None, TrainerSettings(), "Another field of TrainingArguments, such as max_grad_norm=0.5.", group="Training"
    )
    report_to: list[str] | None = option(
        None,
        Names("TRACKER"),
        "Also log to tensorboard, wandb, mlflow or another tracker that Trainer knows.",
        group="Run",
        identifies=False,
    )
    precision: str = option(
        "auto",
        Choice("auto", "fp32", "bf16", "fp16"),
        "Arithmetic in training. auto is bf16 where the hardware has it (on a CPU, for models of over 1M parameters).",
        group="Placement",
        identifies=False,
    )
    gradient_checkpointing: bool = option(
        False, Switch(), "Recompute activations, for less memory and more time.", group="Placement", identifies=False
    )
    deepspeed: int | dict[str, Any] | None = option(
        None,
        DeepSpeed(),
        "Shard training with this ZeRO stage or configuration file.",
        group="Placement",
        identifies=False,
    )


@dataclass(frozen=True, kw_only=True)
class PretrainedOptions(TorchOptions):
    model: str | None = option(
        None,
        Model(),
        "A hub id, a folder, or run:NAME[/variant]. Default: chosen for the task and the language.",
        group="Model",
        aliases=("model_name_or_path",),
    )
    tokenizer: str | None = option(
        None,
        Model(),
        "Where the tokenizer comes from, if not from --model.",
        group="Model",
        aliases=("tokenizer_name",),
    )
    lora: int | None = option(
        None, Integer(metavar="RANK"), "Train low-rank adapters only. The result is merged.", group="Model"
    )
    trust_remote_code: bool = option(False, Switch(), "Allow the model's own Python code to run.", group="Model")

    def __post_init__(self) -> None:
        super().__post_init__()
        folder = Path(self.model or "")
        if folder.is_absolute() and folder.is_dir() and not any(folder.glob("*config.json")):
            raise InputError(
                f"--model {folder} has no config.json. Give a folder made by save_pretrained or run.export."
            )
