import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, counted, did_you_mean
from nbtrain.core.options import Choice, Columns, Integer, Names, Number, Text, flag_of, option, redeclared
from nbtrain.data.sources import Data, DataOrFraction, Source
from nbtrain.data.split import Begun, SplitSettings
from nbtrain.engines.rlhf.reward_specs import CHECKS, Spec, arguments_of, check_of
from nbtrain.engines.rlhf.stages import METHODS, Method, Online
from nbtrain.models.memory import Lengths, Workload, sizes_of
from nbtrain.training.options import Model, eval_help
from nbtrain.training.torch_options import PretrainedOptions

MOST_HELD_OUT = 300
_BOTH = "PPO and GRPO"
FOR_THE_LAST_STAGE = ("best_by", "metric", "lower_is_better")
_PER_STAGE = ("lr", "epochs", "max_steps", "batch_size")


class Stages(Names):
    def convert(self, value: Any) -> list[str]:
        names = [name.strip().lower() for name in super().convert(value)]
        for name in names:
            if name not in METHODS:
                raise ValueError(f"takes some of {', '.join(METHODS)}, not {name!r}.{did_you_mean(name, METHODS)}")
        methods = [method for name, method in METHODS.items() if name in names]
        last = [method for method in methods if not method.imitates and not method.scores]
        wastes_scorer = any(method.scores for method in methods) and any(not isinstance(one, Online) for one in last)
        if not names or len(last) > 1 or wastes_scorer:
            raise ValueError(
                "takes some of sft,rm,ppo, with grpo in place of ppo, or dpo or kto in place of the last two, "
                "as in sft,dpo."
            )
        return [method.name for method in methods]


@dataclass
class Weights(Names):
    min: float | None = 0

    def convert(self, value: Any) -> list[Any]:
        return [Number(min=self.min).convert(part) for part in super().convert(value)]


class Marker(Text):
    def convert(self, value: Any) -> str:
        marker = super().convert(value).replace("\\n", "\n").rstrip(" ")
        if not marker.strip():
            raise ValueError('needs some text, as in "\\n\\nHuman:".')
        return marker


class Reward(Model):
    """One reward, or a list of several."""

    metavar = "REWARD"
    repeats = True

    def convert(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            parts = [spec for part in value for spec in as_specs(self.convert(part))]
            if not parts:
                raise ValueError("was given an empty list.")
            return parts if len(parts) > 1 else parts[0]
        if callable(value):
            arguments_of(value)
            return value
        if check := check_of(value):
            if not check[1].strip():
                raise ValueError(f"{value} needs a column, as in {check[0]}:answer.")
            return value
        if isinstance(value, str) and re.match(r"(?!run:)[a-z]{2,}:", value) and not Path(value).exists():
            hint = did_you_mean(value.partition(":")[0], CHECKS)
            raise ValueError(f"{value} is not exact:COLUMN, number:COLUMN or run:NAME.{hint}")
        return super().convert(value)

    def takes_variable(self, value: object) -> bool:
        return callable(value) or (isinstance(value, list | tuple) and any(map(callable, value)))


def as_specs(reward: Any) -> list[Spec]:
    return reward if isinstance(reward, list) else [reward] if reward else []


def _override(name: str, stage: str) -> Any:
    kind = Number(above=0) if name in ("lr", "epochs") else Integer()
    return option(None, kind, f"{flag_of(name)} for {stage} alone.", group="Stages", changeable=True)


def _replacement(stage: str) -> Any:
    return option(None, Data(), f"Train {stage} on this instead of its share of DATA.", group="Stages")


@dataclass(frozen=True, kw_only=True)
class RlhfOptions(PretrainedOptions):
    naming_options = ("prompt", "chosen", "rejected", "label")

    eval: Source | float | None = redeclared(
        PretrainedOptions,
        "eval",
        type=DataOrFraction(may_be_zero=True),
        help=f"{eval_help(MOST_HELD_OUT, 'records')} 0 trains on every record.",
    )
    prompt: str | None = option(
        None,
        Columns("COLUMN[,COLUMN]"),
        "The column of prompts, or several to join. Default: recognised by shape.",
        group="Data",
    )
    chosen: str | None = option(
        None, Text("COLUMN"), "The column of preferred replies, or of the only ones.", group="Data"
    )
    rejected: str | None = option(None, Text("COLUMN"), "The column of worse replies.", group="Data")
    label: str | None = option(
        None, Text("COLUMN"), "The column that says whether a reply is good, for SFT and KTO.", group="Data"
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
        None,
        Stages("A,B"),
        "sft, rm, and one of ppo, grpo, dpo and kto. Default: what the data allows of "
        "sft,rm,ppo, or grpo if a reward reads a column.",
        group="Task",
    )
    human_text: str | None = option(
        None, Marker(), r'The marker of human turns. Default: the chat template, else "\n\nHuman:".', group="Task"
    )
    assistant_text: str | None = option(
        None, Marker(), r'The marker of replies. Default: the chat template, else "\n\nAssistant:".', group="Task"
    )

    rm_model: str | None = option(None, Model(), "The reward model's backbone. Default: the SFT model.", group="Model")
    reward: Spec | list[Spec] | None = option(
        None,
        Reward(parts=("reward",)),
        "In place of a reward model: number:COLUMN, exact:COLUMN, a function of replies and any columns, a classifier "
        "or run:NAME/reward. Repeat it for a sum.",
        group=_BOTH,
    )
    reward_weights: list[float] | None = option(
        None, Weights("X,Y", min=None), "The weight of each --reward. Default: 1.", group=_BOTH
    )
    reward_label: str | None = option(
        None, Text("LABEL"), "The classifier's good label. Default: its last.", group=_BOTH
    )
    episodes: int | None = option(
        None, Integer(), "Replies to sample and learn from. Default: an epoch's.", group=_BOTH, changeable=True
    )
    max_new_tokens: int | None = option(None, Integer(), "The longest reply. Default: 64, or 256 in GRPO.", group=_BOTH)
    kl_coef: float | None = option(
        None,
        Number(min=0),
        "The penalty for each nat of drift from the reference. Default: 0.05, or 0 in GRPO.",
        group=_BOTH,
        changeable=True,
    )
    score_clip: float = option(
        5.0, Number(above=0), "Scores count as at most this far from zero.", group="PPO", changeable=True
    )
    temperature: float = option(1.0, Number(above=0), "For sampling replies and for scoring them.", group=_BOTH)
    missing_eos_penalty: float | None = option(
        None, Number(min=0), "Taken off a reply that never ends. Default: 1 for PPO's dialogues, else 0.", group=_BOTH
    )
    ppo_passes: int = option(2, Integer(), "Optimiser steps on each batch of replies.", group="PPO")
    ema_decay: float = option(0.992, Number(min=0, max=1), "How slowly actor_ema follows the actor.", group="PPO")
    ptx_data: Source | None = option(None, Data(), "Plain text for an added language-model loss.", group="PPO")
    ptx_coef: float = option(1.0, Number(min=0), "The weight of that loss.", group="PPO")
    generations: int | None = option(
        None, Integer(min=2), "Replies to each prompt in GRPO, which are compared. Default: 8.", group=_BOTH
    )
    grpo_passes: int | None = option(
        None, Integer(), "Optimiser steps on each batch of replies in GRPO. Default: 1.", group=_BOTH
    )
    kto_beta: float | None = option(
        None, Number(above=0), "How closely KTO keeps to the reference. Default: 0.1.", group="Stages"
    )
    dpo_beta: float = option(0.1, Number(above=0), "How closely DPO keeps to the reference.", group="Stages")

    replay: float | None = option(
        None,
        Number(min=0, max=0.9),
        "SFT: the share of trained tokens that are the starting model's replies to general prompts, to forget less.",
        group="Training",
    )
    sft_data: Source | None = _replacement("sft")
    rm_data: Source | None = _replacement("rm")
    ppo_data: Source | None = _replacement("ppo")
    dpo_data: Source | None = _replacement("dpo")
    grpo_data: Source | None = _replacement("grpo")
    kto_data: Source | None = _replacement("kto")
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
    grpo_lr: float | None = _override("lr", "grpo")
    grpo_epochs: float | None = _override("epochs", "grpo")
    grpo_max_steps: int | None = _override("max_steps", "grpo")
    grpo_batch_size: int | None = _override("batch_size", "grpo")
    kto_lr: float | None = _override("lr", "kto")
    kto_epochs: float | None = _override("epochs", "kto")
    kto_max_steps: int | None = _override("max_steps", "kto")
    kto_batch_size: int | None = _override("batch_size", "kto")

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
        if self.reward_weights and len(self.reward_weights) != max(len(self.rewards), 1):
            raise InputError(
                f"--reward-weights has {len(self.reward_weights)} numbers, and --reward is given "
                f"{counted(len(self.rewards), 'time')}. Give one weight for each reward."
            )
        if self.stages:
            self._check_stages(self.stages)

    def _check_stages(self, stages: list[str]) -> None:
        if isinstance(last := self.methods[-1], Online):
            if any(method.scores for method in self.methods) == bool(self.reward):
                raise InputError(
                    f"{last.title} takes its reward either from the rm stage or from --reward. "
                    "Give exactly one of them."
                )
            if self.zero_stage == 3:
                raise InputError(
                    f"{last.title} does not run under ZeRO-3. "
                    "Use --deepspeed 2, perhaps with --lora 16, or --stages sft,dpo."
                )
        for field in dataclasses.fields(self):
            if (
                (own := stages_of_option(field.name))
                and not set(own) & set(stages)
                and getattr(self, field.name) != field.default
            ):
                raise InputError(
                    f"{flag_of(field.name)} is for the {' or '.join(own)} stage, and the stages are "
                    f"{','.join(stages)}. Leave it out, or set --stages."
                )
        if not all(self.shares().values()):
            raise InputError("--data-split gives a chosen stage no data. Raise its share, or leave it out of --stages.")

    @property
    def rewards(self) -> list[Spec]:
        return as_specs(self.reward)

    @property
    def methods(self) -> list[Method]:
        return [METHODS[name] for name in self.stages or ()]

    @property
    def imitates(self) -> bool:
        """Say whether a stage learns the data's replies."""
        return any(method.imitates for method in self.methods)

    def own_data(self, method: Method) -> Source | None:
        """Return what a stage trains on in place of its share of DATA."""
        source: Source | None = getattr(self, f"{method.name}_data")
        return source

    @property
    def split_settings(self) -> SplitSettings:
        # A stage that has begun keeps its whole split in files of its own.
        return dataclasses.replace(super().split_settings, most_rows=MOST_HELD_OUT, begun=Begun())

    def smaller_steps(self) -> list[dict[str, int]]:
        return [step for method in self.methods for step in method.smaller_steps(self)]

    def why_not_smoothed(self) -> str | None:
        return None if self.imitates or not self.stages else "it is for the sft stage."

    def shares(self) -> dict[str, float]:
        """Three weights are for sft, rm and ppo, and dpo or kto takes the last two. Or each stage has one."""
        assert self.stages
        weights = self.data_split or [2, 4, 4]
        if len(weights) == 3:
            return {method.name: sum(weights[place] for place in method.share) for method in self.methods}
        if len(weights) != len(self.stages):
            raise InputError(f"--data-split takes three numbers, or one for each of {','.join(self.stages)}.")
        return dict(zip(self.stages, weights, strict=True))

    def for_stage(self, stage: str) -> "RlhfOptions":
        """Return the options with the stage's own flags in place of the general ones, and its part of --max-time."""
        assert self.stages
        own: dict[str, Any] = {name: getattr(self, f"{stage}_{name}") or getattr(self, name) for name in _PER_STAGE}
        if own["epochs"] is None and own["max_steps"] is None:
            own["epochs"] = METHODS[stage].epochs
        own |= {name: getattr(self, name) if stage == self.stages[-1] else None for name in FOR_THE_LAST_STAGE}
        return dataclasses.replace(self, max_time=self.max_time and self.max_time / len(self.stages), **own)


def stages_of_option(name: str) -> tuple[str, ...]:
    """Return the only stages that read it. There are none for an option of all."""
    return tuple(
        stage for stage, method in METHODS.items() if name.startswith(f"{stage}_") or name in method.own_options
    )


def workloads(
    options: RlhfOptions, lengths: Lengths, stages: Iterable[str] = (), eval_rows: int | None = None
) -> list[Workload]:
    """Return what the given stages hold in memory, or else what all do."""
    actor = sizes_of("--model", options.model)
    scorer = sizes_of("--rm-model", options.rm_model) if options.rm_model else actor
    if actor is None or scorer is None:
        return []
    each = (
        METHODS[stage].workload(options.for_stage(stage), actor, scorer.without_vocabulary_layer(), lengths)
        for stage in stages or options.stages or ()
    )
    return [dataclasses.replace(work, eval_rows=eval_rows) for work in each]
