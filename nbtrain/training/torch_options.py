"""The options of the engines that train with PyTorch."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from nbtrain.core.errors import InputError
from nbtrain.core.options import Choice, Integer, Names, Number, OptionType, Size, Switch, Text, flag_of, option
from nbtrain.training.options import RUN_PREFIX, Model, Options
from nbtrain.training.trainer_args import FIELD_OF_KEY, FLAGGED, TrainerSettings, Tuning, as_fields

FAST_PATHS = ("last-layer", "packed", "layers", "graphs", "used-rows", "mask-pool")
"""In the order in which they are tried. Those that are checked on trial rows come first."""
_QLORA_RANK = 16
# These were pretrained in bf16, and their activations pass fp16's largest number.
_OVERFLOW_IN_FP16 = ("t5", "mt5", "umt5", "longt5", "gemma")


class Compile(Names):
    """auto, on or off, or some fast paths by name."""

    def convert(self, value: Any) -> Any:
        if isinstance(value, bool):
            return "on" if value else "off"
        names = [name.strip().lower() for name in super().convert(value)]
        if names not in (["auto"], ["on"], ["off"]) and not (names and set(names) <= set(FAST_PATHS)):
            raise ValueError(f"is auto, on, off, or some of {', '.join(FAST_PATHS)}; not {value!r}.")
        return ",".join(names)

    def suggestions(self) -> tuple[str, ...]:
        return ("auto", "on", "off")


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
    default_beta2: ClassVar[float] = 0.999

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
    optimizer: str | None = option(
        None,
        Text("NAME"),
        "An optimiser by its name in transformers, such as adafactor or adamw_8bit. Default: AdamW.",
        group="Training",
        aliases=("optim",),
    )
    max_grad_norm: float | None = option(
        None, Number(min=0), "Clip the gradient to this norm; 0 never does. Default: 1.", group="Training"
    )
    adam_beta1: float | None = option(None, Number(min=0, max=0.9999), "Default: 0.9.", group="Training")
    adam_beta2: float | None = option(
        None, Number(min=0, max=0.99999), "Default: 0.999, or 0.98 for a translator.", group="Training"
    )
    adam_epsilon: float | None = option(None, Number(above=0), "Default: 1e-8.", group="Training")
    neftune: float | None = option(
        None,
        Number(above=0),
        "Add NEFTune noise of this strength, such as 5, to the embeddings.",
        group="Training",
        aliases=("neftune_noise_alpha",),
    )
    trainer_arg: dict[str, Any] | None = option(
        None,
        TrainerSettings(),
        "A rarer setting by its name in TrainingArguments, such as tf32=true. One that has no effect gets a warning.",
        group="Training",
    )
    compile: str = option(
        "auto",
        Compile("auto|on|off"),
        f"Fast paths. auto uses those that gain on this device, and on all that apply: {', '.join(FAST_PATHS)}.",
        group="Placement",
        identifies=False,
    )
    precision: str = option(
        "auto",
        Choice("auto", "fp32", "bf16", "fp16"),
        "Arithmetic in training. auto is bf16 where the hardware has it and gains from it, and fp16 on older GPUs.",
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

    # These two are no options. A worker's memory plan sets them.
    micro_batch: int | None = None
    """The most rows of the greatest length in one forward pass, if fewer than a batch."""
    tries_longest_first: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in self.trainer_arg or ():
            if (name := FIELD_OF_KEY.get(key)) in self._flagged:
                raise InputError(f"{flag_of(name)} and --trainer-arg {key} are the same setting. Keep one.")

    @property
    def _flagged(self) -> dict[str, Any]:
        return {name: value for name in FLAGGED if (value := getattr(self, name, None)) is not None}

    @property
    def tuning(self) -> Tuning:
        defaults: dict[str, Any] = {"adam_beta2": self.default_beta2}
        return Tuning(**defaults | as_fields(self.trainer_arg or {}) | self._flagged)

    @property
    def micro_batches(self) -> int:
        """Return how many forward passes each rank makes in a step."""
        return int(self.tuning.accumulation.get("num_steps", self.grad_accum))

    def ignored_settings(self) -> list[str]:
        typed = {f"--trainer-arg {key}": FIELD_OF_KEY.get(key) for key in self.trainer_arg or ()}
        typed |= {flag_of(name): name for name in self._flagged}
        return [f"{words} has no effect: {why}" for words, name in typed.items() if (why := self.why_ignored(name))]

    def why_ignored(self, name: str | None) -> str | None:
        """Say why this field of `Tuning` changes nothing in this run, if so."""
        tuning, is_alone = self.tuning, self.procs == 1 and not self.hosts
        if name is None:
            return "nothing in nbtrain's training loop reads it."
        if name == "label_smoothing":
            return "use --label-smoothing."
        if name.startswith("adam_") and re.search("sgd|adagrad|adafactor|rmsprop|lomo", tuning.optimizer):
            return f"the optimiser is {tuning.optimizer}."
        if name.startswith("optimizer_") and tuning.uses_adamw:
            return "it is for another --optimizer than AdamW."
        if (name.startswith("ddp_") and (is_alone or self.deepspeed)) or (name == "log_level_replica" and is_alone):
            return "it is for several processes under DDP."
        if name == "checkpointing" and not self.gradient_checkpointing:
            return "it needs --gradient-checkpointing."
        if name == "liger_settings" and not tuning.liger:
            return "it needs use_liger_kernel=true."
        if name.startswith(("run_name", "project", "trackio_")) and not self.report_to:
            return "it needs --report-to."
        if name == "accumulation" and not tuning.accumulation:
            return "only its gradient_accumulation_kwargs are read."
        return None

    @property
    def zero_stage(self) -> int:
        given = self.deepspeed
        return int(given.get("zero_optimization", {}).get("stage", 0) if isinstance(given, dict) else given or 0)


@dataclass(frozen=True, kw_only=True)
class PretrainedOptions(TorchOptions):
    model_files: ClassVar[tuple[str, ...]] = ("*config.json",)
    """A model's folder has one of these."""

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
    revision: str | None = option(
        None, Text("NAME"), "The branch, tag or commit of --model on the hub. Default: main.", group="Model"
    )
    lora: int | None = option(
        None, Integer(metavar="RANK"), "Train low-rank adapters only. An export merges them.", group="Model"
    )
    lora_alpha: float | None = option(
        None, Number(above=0), "Adapters are scaled by this over their rank. Default: twice the rank.", group="Model"
    )
    lora_dropout: float | None = option(
        None, Number(min=0, max=0.9), "Dropout on the adapters' inputs. Default: 0.", group="Model"
    )
    lora_targets: list[str] | None = option(
        None,
        Names("LAYER,LAYER"),
        "The linear layers to adapt, such as q_proj,v_proj. Default: all in the model's body.",
        group="Model",
        aliases=("lora_target_modules",),
    )
    quantize: str | None = option(
        None,
        Choice("4bit", "8bit"),
        "QLoRA: hold the frozen model in this many bits, under adapters of rank 16 unless --lora says otherwise.",
        group="Model",
    )
    memory: int | None = option(
        None,
        Size(),
        "Plan for this much memory in each process, such as 16GB. Default: what the device has free.",
        group="Placement",
        identifies=False,
    )
    trust_remote_code: bool = option(False, Switch(), "Allow the model's own Python code to run.", group="Model")
    label_smoothing: float | None = option(
        None, Number(min=0, max=0.9), "Label smoothing, where the loss is a cross-entropy.", group="Training"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        folder = Path(self.model or "")
        if folder.is_absolute() and folder.is_dir() and not any(any(folder.glob(name)) for name in self.model_files):
            raise InputError(
                f"--model {folder} has no config.json. Give a folder made by save_pretrained or run.export."
            )
        if self.revision and (not self.model or folder.is_absolute() or self.model.startswith(RUN_PREFIX)):
            raise InputError("--revision is for a --model on the hub. Name one, or leave it out.")
        if self.quantize and self.deepspeed:
            raise InputError("--quantize does not work with --deepspeed. --procs alone trains it on several GPUs.")
        if self.quantize and not self.lora:
            object.__setattr__(self, "lora", _QLORA_RANK)
        for name in ("lora_alpha", "lora_dropout", "lora_targets"):
            if getattr(self, name) is not None and not self.lora:
                raise InputError(f"{flag_of(name)} needs adapters. Add --lora 16, or leave it out.")

    def ignored_settings(self) -> list[str]:
        why = self.label_smoothing and self.why_not_smoothed()
        return super().ignored_settings() + ([f"--label-smoothing has no effect: {why}"] if why else [])

    def smaller_steps(self) -> list[dict[str, int]]:
        """Return the engine's own ways to need less memory, from the mildest."""
        return []

    def why_not_smoothed(self) -> str | None:
        return None


def planned_precision(asked: str, device: str, has_bf16: bool, families: Iterable[str]) -> str:
    """Return what --precision comes to for large models of these families. This needs no torch, so a plan can ask."""
    if asked != "auto":
        return asked
    if has_bf16:
        return "bf16"
    overflows = any(family.startswith(_OVERFLOW_IN_FP16) for family in families)
    return "fp16" if device == "cuda" and not overflows else "fp32"
