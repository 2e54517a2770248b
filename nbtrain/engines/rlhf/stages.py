"""A class for each stage, with all that is known of it before any framework is imported. Its training is in train/."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from nbtrain.core.errors import counted
from nbtrain.engines.rlhf.reward_specs import is_model
from nbtrain.models.memory import Lengths, Sizes, Workload, sizes_of

if TYPE_CHECKING:
    from nbtrain.engines.rlhf.data.records import Record
    from nbtrain.engines.rlhf.options import RlhfOptions

Shown = list[tuple[str, str]]
"""A record's replies, each after its heading."""
_SHOWN_PROMPTS, _TOKENS_PER_PASS = 3, 3000
_SAMPLING = (
    "reward",
    "reward_label",
    "reward_weights",
    "episodes",
    "max_new_tokens",
    "kl_coef",
    "temperature",
    "missing_eos_penalty",
)


class Method(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]
    """What --best-by may name, the default first."""
    headline: ClassVar[str]
    """Its figure among the run's metrics."""
    needs: ClassVar[str]
    unit: ClassVar[str]
    share: ClassVar[tuple[int, ...]]
    """Which of --data-split's three weights it takes."""
    lr_factor: ClassVar[float]
    tester: ClassVar[str]
    """The function of `test_stage` that scores its model."""
    variants: ClassVar[tuple[str, ...]] = ("actor",)
    own_options: ClassVar[tuple[str, ...]] = ()
    """Those that it reads besides the ones which begin with its name."""
    epochs: ClassVar[float] = 1.0
    imitates: ClassVar[bool] = False
    """Whether it learns the data's replies, so that later stages start from its model."""
    scores: ClassVar[bool] = False
    """Whether its model judges replies, and writes none."""
    keeps_chats: ClassVar[bool] = False
    """Whether its saved split keeps a chat of one turn as a chat, because its rewards can tell."""

    @abstractmethod
    def examples_in(self, record: Record) -> int:
        """Count what it can learn from in a record."""

    @abstractmethod
    def saved_rows(self, record: Record) -> list[dict[str, Any]]:
        """Return the record's examples, without their prompt, as the stage's saved split has them."""

    def shown(self, record: Record) -> Shown:
        return []

    def usable(self, records: list[Record]) -> list[Record]:
        return [record for record in records if self.examples_in(record)]

    def size(self, records: list[Record]) -> int:
        return sum(map(self.examples_in, records))

    def data_notes(self, records: list[Record], options: RlhfOptions) -> list[str]:
        """Say what it leaves out of the training records."""
        return []

    def defaults(self, options: RlhfOptions) -> dict[str, Any]:
        """Return the options that it fills in at launch, when it is the last stage."""
        return {}

    def smaller_steps(self, options: RlhfOptions) -> list[dict[str, int]]:
        return []

    def tokens(self, lengths: Lengths) -> int:
        """Return the most tokens in one of its examples."""
        return lengths.longest

    def workload(self, options: RlhfOptions, actor: Sizes, scorer: Sizes, lengths: Lengths) -> Workload:
        return Workload(
            (scorer if self.scores else actor,),
            rows=options.batch_size or 8,
            length=lengths.longest,
            tokens=self.tokens(lengths),
            predicts_tokens=not self.scores,
            sampled=_SHOWN_PROMPTS,
            has_dropout=False,
            stage=self.name,
        )


class Sft(Method):
    name, title, headline, metrics = "sft", "SFT", "sft_perplexity", ("perplexity", "loss")
    needs, unit, share = "replies to learn from", "dialogues", (0,)
    lr_factor, epochs, tester = 1.0, 2.0, "test_imitation"
    variants, imitates, own_options = ("sft",), True, ("replay",)

    def examples_in(self, record: Record) -> int:
        return bool(record.reply)

    def saved_rows(self, record: Record) -> list[dict[str, Any]]:
        return [{"chosen": record.reply}]

    def shown(self, record: Record) -> Shown:
        return [("", record.reply or "")]

    def data_notes(self, records: list[Record], options: RlhfOptions) -> list[str]:
        if not (unlearned := sum(record.reply is None and not record.is_bare for record in records)):
            return []
        notes = [f"Left out of SFT: {counted(unlearned, 'conversation')} labelled as bad or without a reply."]
        if len(options.methods) == 1 and any(record.rated for record in records):
            notes.append("--stages kto would learn from the bad replies too.")
        return notes


class OnPairs(Method):
    needs, unit = "pairs of a better and a worse reply", "pairs"

    def examples_in(self, record: Record) -> int:
        return len(record.pairs)

    def saved_rows(self, record: Record) -> list[dict[str, Any]]:
        return [{"chosen": better, "rejected": worse} for better, worse in record.pairs]

    def shown(self, record: Record) -> Shown:
        better, worse = record.pairs[0]
        return [("Chosen:\n", better), ("\nRejected:\n", worse)]

    def tokens(self, lengths: Lengths) -> int:
        return 2 * lengths.longest - lengths.prompt


class Rm(OnPairs):
    name, title, headline, metrics = "rm", "Reward model", "rm_accuracy", ("accuracy", "loss")
    share, lr_factor, tester = (1,), 0.5, "test_scorer"
    variants, scores = ("reward",), True


class Dpo(OnPairs):
    name, title, headline, metrics = "dpo", "DPO", "dpo_accuracy", ("accuracy", "loss", "margin")
    share, lr_factor, tester = (1, 2), 0.1, "test_preferences"


class Kto(Method):
    name, title, headline, metrics = "kto", "KTO", "kto_accuracy", ("accuracy", "loss", "margin")
    needs, unit, share = "replies marked as good or bad by a --label column, or pairs", "replies", (1, 2)
    lr_factor, tester = 0.025, "test_ratings"

    def examples_in(self, record: Record) -> int:
        return len(record.rated)

    def saved_rows(self, record: Record) -> list[dict[str, Any]]:
        return [{"chosen": reply, "label": is_good} for reply, is_good in record.rated]

    def shown(self, record: Record) -> Shown:
        return [
            ("\n" * number + ("Good:\n" if is_good else "Bad:\n"), reply)
            for number, (reply, is_good) in enumerate(record.rated)
        ]

    def data_notes(self, records: list[Record], options: RlhfOptions) -> list[str]:
        unrated = sum(not record.rated for record in records)
        return [f"Left out of KTO: {counted(unrated, 'row')} marked neither as good nor as bad."] if unrated else []


class Online(Method):
    """A stage that samples replies, and learns from their rewards."""

    headline, needs, unit, share = "reward_after", "prompts", "prompts", (2,)
    lr_factor, tester = 0.2, "test_rewards"
    new_tokens: ClassVar[int]
    episodes_per_step: ClassVar[int]
    has_critic: ClassVar[bool] = False
    seeks_answers: ClassVar[bool] = False
    """Whether a reply is an answer to check: it ends at a human's turn, and the likeliest one is evaluated."""

    def examples_in(self, record: Record) -> int:
        return bool(record.prompt)

    def saved_rows(self, record: Record) -> list[dict[str, Any]]:
        return [{name: record.row[name] for name in record.read}]

    def generations(self, options: RlhfOptions) -> int:
        return 1

    def usual_new_tokens(self, limit: int) -> int:
        return self.new_tokens

    def eos_penalty(self, is_plain: bool) -> float:
        """Return the default of --missing-eos-penalty."""
        return 0.0

    def expects_ends(self, is_plain: bool) -> bool:
        return True

    def step_size(self, options: RlhfOptions, tokens: float) -> tuple[int, int]:
        """Return the prompts in a pass and the passes in a step, if a prompt with its replies has this many tokens."""
        if options.batch_size:
            return options.batch_size, options.grad_accum
        prompts = max(self.episodes_per_step // self.generations(options), 1)
        fitting = 2 ** max(math.floor(math.log2(_TOKENS_PER_PASS / tokens)), 0)
        size = int(min(fitting, prompts))
        return size, options.grad_accum * (prompts // size)

    def workload(self, options: RlhfOptions, actor: Sizes, scorer: Sizes, lengths: Lengths) -> Workload:
        has_rm = any(method.scores for method in options.methods)
        prompt = lengths.prompt or lengths.longest
        new, replies = options.max_new_tokens or self.new_tokens, self.generations(options)
        prompts, passes = self.step_size(options, prompt + replies * new)
        judges = [sizes_of("--reward", str(reward)) for reward in options.rewards if is_model(reward)]
        frozen = [judge.without_vocabulary_layer() for judge in judges if judge]
        # The run's own models are adapters over its base, or else saved in float32.
        if has_rm:
            frozen.append(
                replace(scorer, quantize=scorer.quantize or options.quantize) if options.lora else scorer.in_float32()
            )
        needs_reference = not options.lora and (self.has_critic or bool(options.kl_coef))
        if needs_reference:
            frozen.append(actor.in_float32() if options.imitates else actor)
        return Workload(
            (actor, actor.without_vocabulary_layer()) if self.has_critic else (actor,),
            rows=prompts,
            length=prompt + new,
            tokens=prompt + replies * new,
            frozen=tuple(frozen),
            shared=self.has_critic + (has_rm and not options.rm_model),
            sampled=prompts * passes * replies,
            has_reference=needs_reference,
            has_average=self.has_critic,
            has_dropout=False,
            stage=self.name,
        )


class Ppo(Online):
    name, title, metrics = "ppo", "PPO", ("objective", "reward")
    variants, has_critic = ("actor", "actor_ema", "critic"), True
    own_options = (*_SAMPLING, "score_clip", "ema_decay", "ptx_data", "ptx_coef")
    new_tokens, episodes_per_step = 64, 32

    def defaults(self, options: RlhfOptions) -> dict[str, Any]:
        kl_coef = 0.05 if options.kl_coef is None else options.kl_coef
        return {"max_new_tokens": options.max_new_tokens or self.new_tokens, "kl_coef": kl_coef}

    def eos_penalty(self, is_plain: bool) -> float:
        return 0.0 if is_plain else 1.0

    def expects_ends(self, is_plain: bool) -> bool:
        return not is_plain


class Grpo(Online):
    name, title, metrics = "grpo", "GRPO", ("reward",)
    own_options = (*_SAMPLING, "generations")
    new_tokens, episodes_per_step = 256, 64
    seeks_answers = keeps_chats = True

    def generations(self, options: RlhfOptions) -> int:
        return options.generations or 8

    def usual_new_tokens(self, limit: int) -> int:
        return min(self.new_tokens, limit // 2)

    def smaller_steps(self, options: RlhfOptions) -> list[dict[str, int]]:
        fewer, shorter = min(options.generations or 4, 4), min(options.max_new_tokens or 128, 128)
        return [{"generations": fewer}, {"generations": fewer, "max_new_tokens": shorter}]


SFT, RM, PPO, DPO, GRPO, KTO = Sft(), Rm(), Ppo(), Dpo(), Grpo(), Kto()
METHODS: dict[str, Method] = {method.name: method for method in (SFT, RM, PPO, DPO, GRPO, KTO)}
"""In the order in which they run."""


def last_method(settings: Mapping[str, Any]) -> Method | None:
    """Return the last stage of a run with these options. An export has none."""
    return METHODS[settings["stages"][-1]] if settings.get("stages") else None


def only_scores(settings: Mapping[str, Any]) -> bool:
    """Say whether a run with these options trains a reward model alone."""
    return [METHODS[name].scores for name in settings.get("stages") or ()] == [True]


def possible_stages(options: RlhfOptions, records: list[Record]) -> list[Method]:
    """Return the stages that the data and the flags allow, which may be none."""
    imitation: list[Method] = [SFT] if options.sft_data or SFT.usable(records) else []
    has_own_prompts = options.ppo_data is None and options.grpo_data is None
    if options.grpo_data or options.generations or (has_own_prompts and any(record.read for record in records)):
        return [SFT, GRPO] if options.sft_data else [GRPO]
    if options.reward:
        return [*imitation, PPO]
    if options.rm_data or RM.usable(records):
        return [*imitation, RM, PPO]
    return imitation
