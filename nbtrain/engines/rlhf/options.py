import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbtrain.core.errors import InputError, did_you_mean
from nbtrain.core.option_types import Choice, Function, Integer, Names, Number, Text
from nbtrain.core.options import flag_of, option
from nbtrain.data.sources import Data, Source
from nbtrain.training.options import Model
from nbtrain.training.torch_options import PretrainedOptions

STAGES = ("sft", "rm", "ppo", "dpo")
METRICS = {
    "sft": ("perplexity", "loss"),
    "rm": ("accuracy", "loss"),
    "dpo": ("accuracy", "loss", "margin"),
    "ppo": ("objective", "reward"),
}
_PER_STAGE = ("lr", "epochs", "max_steps", "batch_size")
_OWN_OPTIONS = {
    "ppo": (
        "reward",
        "reward_label",
        "episodes",
        "max_new_tokens",
        "kl_coef",
        "score_clip",
        "temperature",
        "missing_eos_penalty",
        "ema_decay",
        "ptx_data",
        "ptx_coef",
    ),
}


class Stages(Names):
    def convert(self, value: Any) -> list[str]:
        names = [name.strip().lower() for name in super().convert(value)]
        for name in names:
            if name not in STAGES:
                raise ValueError(f"takes some of {', '.join(STAGES)}, not {name!r}.{did_you_mean(name, STAGES)}")
        if not names or ("dpo" in names and {"rm", "ppo"} & set(names)):
            raise ValueError("takes some of sft,rm,ppo, or dpo in place of the last two, as in sft,dpo.")
        return [name for name in STAGES if name in names]


class Weights(Names):
    def convert(self, value: Any) -> list[Any]:
        return [Number(min=0).convert(part) for part in super().convert(value)]


class Marker(Text):
    def convert(self, value: Any) -> str:
        marker = super().convert(value).replace("\\n", "\n").rstrip(" ")
        if not marker.strip():
            raise ValueError('needs some text, as in "\\n\\nHuman:".')
        return marker


class Reward(Model):
    metavar = "MODEL|FUNCTION"

    def convert(self, value: Any) -> Any:
        return Function("prompts", "replies").convert(value) if callable(value) else super().convert(value)

    def takes_variable(self, value: object) -> bool:
        return callable(value)


def _override(name: str, stage: str) -> Any:
    kind = Number(above=0) if name in ("lr", "epochs") else Integer()
    return option(None, kind, f"{flag_of(name)} for {stage} alone.", group="Stages", changeable=True)


def _replacement(stage: str) -> Any:
    return option(None, Data(), f"Train {stage} on this instead of its share of DATA.", group="Stages")


@dataclass(frozen=True, kw_only=True)
class RlhfOptions(PretrainedOptions):
    prompt: str | None = option(
        None, Text("COLUMN"), "The column of prompts. Default: recognised by shape.", group="Data"
    )
    chosen: str | None = option(
        None, Text("COLUMN"), "The column of preferred replies, or of the only ones.", group="Data"
    )
    rejected: str | None = option(None, Text("COLUMN"), "The column of worse replies.", group="Data")
    label: str | None = option(
        None, Text("COLUMN"), "The column that says whether a reply is good. SFT leaves out the others.", group="Data"
    )
    data_split: list[float] | None = option(
        None, Weights("SFT,RM,PPO"), "The chosen stages' shares of DATA. Default: 2,4,4.", group="Data"
    )
    max_length: int = option(
        512, Integer(min=8), "The most tokens in a prompt with its reply.", group="Data", aliases=("max_seq_length",)
    )
    prompt_max_length: int | None = option(
        None, Integer(min=2), "The most tokens in a prompt. Default: 3/4 of --max-length.", group="Data"
    )
    overlong: str = option(
        "drop",
        Choice("drop", "truncate"),
        "Drop longer records, or cut the prompt's start and the reply's end.",
        group="Data",
    )

    stages: list[str] | None = option(
        None, Stages("sft,rm,ppo|dpo"), "Default: sft,rm,ppo, or as many as the data allows.", group="Task"
    )
    human_text: str | None = option(
        None, Marker(), r'The marker of human turns. Default: the chat template, else "\n\nHuman:".', group="Task"
    )
    assistant_text: str | None = option(
        None, Marker(), r'The marker of replies. Default: the chat template, else "\n\nAssistant:".', group="Task"
    )

    rm_model: str | None = option(None, Model(), "The reward model's backbone. Default: the SFT model.", group="Model")
    reward: str | Callable[..., Any] | None = option(
        None,
        Reward(parts=("reward",)),
        "In place of a reward model: a classifier, run:NAME/reward, or a function f(prompts, replies).",
        group="PPO",
    )
    reward_label: str | None = option(
        None, Text("LABEL"), "The classifier's good label. Default: its last.", group="PPO"
    )
    episodes: int | None = option(
        None, Integer(), "Replies to sample and learn from. Default: one for each prompt.", group="PPO", changeable=True
    )
    max_new_tokens: int = option(64, Integer(), "The longest reply.", group="PPO")
    kl_coef: float = option(
        0.05, Number(min=0), "The penalty for each nat of drift from the reference.", group="PPO", changeable=True
    )
    score_clip: float = option(
        5.0, Number(above=0), "Scores count as at most this far from zero.", group="PPO", changeable=True
    )
    temperature: float = option(1.0, Number(above=0), "For sampling replies and for scoring them.", group="PPO")
    missing_eos_penalty: float | None = option(
        None, Number(min=0), "Taken off a reply that never ends. Default: 1, or 0 for plain prompts.", group="PPO"
    )
    ppo_passes: int = option(2, Integer(), "Optimiser steps on each batch of replies.", group="PPO")
    ema_decay: float = option(0.992, Number(min=0, max=1), "How slowly actor_ema follows the actor.", group="PPO")
    ptx_data: Source | None = option(None, Data(), "Plain text for an added language-model loss.", group="PPO")
    ptx_coef: float = option(1.0, Number(min=0), "The weight of that loss.", group="PPO")
    dpo_beta: float = option(0.1, Number(above=0), "How closely DPO keeps to the reference.", group="Stages")

    sft_data: Source | None = _replacement("sft")
    rm_data: Source | None = _replacement("rm")
    ppo_data: Source | None = _replacement("ppo")
    dpo_data: Source | None = _replacement("dpo")
    sft_lr: float | None = _override("lr", "sft")
    sft_epochs: float | None = _override("epochs", "sft")
    sft_max_steps: int | None = _override("max_steps", "sft")
    sft_batch_size: int | None = _override("batch_size", "sft")
    rm_lr: float | None = _override("lr", "rm")
    rm_epochs: float | None = _override("epochs", "rm")
    rm_max_steps: int | None = _override("max_steps", "rm")
    rm_batch_size: int | None = _override("batch_size", "rm")
    ppo_lr: float | None = _override("lr", "ppo")
    ppo_epochs: float | None = _override("epochs", "ppo")
    ppo_max_steps: int | None = _override("max_steps", "ppo")
    ppo_batch_size: int | None = _override("batch_size", "ppo")
    dpo_lr: float | None = _override("lr", "dpo")
    dpo_epochs: float | None = _override("epochs", "dpo")
    dpo_max_steps: int | None = _override("max_steps", "dpo")
    dpo_batch_size: int | None = _override("batch_size", "dpo")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.human_text) != bool(self.assistant_text) or (
            self.human_text and self.human_text == self.assistant_text
        ):
            raise InputError("Give both --human-text and --assistant-text, and make them differ.")
        if self.rejected and not self.chosen:
            raise InputError("--rejected needs --chosen too.")
        if self.prompt_max_length and self.prompt_max_length >= self.max_length:
            raise InputError("--prompt-max-length must be under --max-length, to leave room for a reply.")
        if self.stages:
            self._check_stages(self.stages)

    def _check_stages(self, stages: list[str]) -> None:
        if "ppo" in stages and ("rm" in stages) == bool(self.reward):
            raise InputError(
                "PPO takes its reward either from the rm stage or from --reward. Give exactly one of them."
            )
        zero = (
            self.deepspeed.get("zero_optimization", {}).get("stage")
            if isinstance(self.deepspeed, dict)
            else self.deepspeed
        )
        if "ppo" in stages and zero == 3:
            raise InputError(
                "PPO does not run under ZeRO-3. Use --deepspeed 2, perhaps with --lora 16, or --stages sft,dpo."
            )
        for field in dataclasses.fields(self):
            if (
                (stage := stage_of_option(field.name))
                and stage not in stages
                and getattr(self, field.name) != field.default
            ):
                raise InputError(
                    f"{flag_of(field.name)} is for the {stage} stage, and the stages are {','.join(stages)}. "
                    "Leave it out, or set --stages."
                )
        if not all(self.shares().values()):
            raise InputError("--data-split gives a chosen stage no data. Raise its share, or leave it out of --stages.")

    def why_not_smoothed(self) -> str | None:
        return None if "sft" in (self.stages or ["sft"]) else "it is for the sft stage."

    def shares(self) -> dict[str, float]:
        """Three weights are for sft, rm and ppo, and dpo takes the last two. Otherwise there is one for each stage."""
        assert self.stages
        weights = self.data_split or [2, 4, 4]
        if len(weights) == 3:
            by_stage = dict(zip(STAGES, [*weights, weights[1] + weights[2]], strict=True))
            return {stage: by_stage[stage] for stage in self.stages}
        if len(weights) != len(self.stages):
            raise InputError(f"--data-split takes three numbers, or one for each of {','.join(self.stages)}.")
        return dict(zip(self.stages, weights, strict=True))

    def for_stage(self, stage: str) -> "RlhfOptions":
        """With the stage's own flags in place of the general ones, and its part of --max-time."""
        assert self.stages
        own: dict[str, Any] = {name: getattr(self, f"{stage}_{name}") or getattr(self, name) for name in _PER_STAGE}
        if own["epochs"] is None and own["max_steps"] is None:
            own["epochs"] = 2.0 if stage == "sft" else 1.0
        own["best_by"] = self.best_by if stage == self.stages[-1] else None
        return dataclasses.replace(self, max_time=self.max_time and self.max_time / len(self.stages), **own)


def stage_of_option(name: str) -> str | None:
    return next(
        (stage for stage in STAGES if name.startswith(f"{stage}_") or name in _OWN_OPTIONS.get(stage, ())), None
    )
