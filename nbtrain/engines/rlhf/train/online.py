"""What PPO and GRPO share: each step samples replies, rewards them, and then takes optimiser steps on them."""

import dataclasses
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nbtrain.engines.rlhf.model import Policy, longest_joined
from nbtrain.engines.rlhf.reward_specs import curve_names, name_of
from nbtrain.engines.rlhf.setup import Setup, StageObjective, load_actor
from nbtrain.engines.rlhf.stages import Online
from nbtrain.engines.rlhf.train.episodes import REWARD, TRAINING, Episode, Means, Player, evaluation_of, summary
from nbtrain.engines.rlhf.train.rewards import open_rewards
from nbtrain.training.evaluation import Evaluation, Measures, Metrics
from nbtrain.training.fast_paths.graphs import CudaRecorder
from nbtrain.training.layout import Batch, lay_out
from nbtrain.training.objective import on_device
from nbtrain.training.ranks import map_rows
from nbtrain.training.reporter import Reporter
from nbtrain.training.verdict import Baseline, Headline

RATIO_CLIP = VALUE_CLIP = 0.2
GAMMA, LAMBDA = 1.0, 0.95
_RUNAWAY_NATS_PER_TOKEN, _RUNAWAY_NATS = 1.0, 15.0
_ENOUGH_EPISODES, _ENOUGH_STEPS = 64, 3
_EVALUATION_ROWS = {"cuda": 256}


def token_rewards(
    scores: torch.Tensor,
    log_ratio: torch.Tensor,
    mask: torch.Tensor,
    kl_coef: float,
    score_clip: float = 5.0,
    penalties: torch.Tensor | float = 0.0,
) -> torch.Tensor:
    """Put the KL penalty at every token and the score at the last, so that the choice to stop is rewarded too."""
    rewards = -kl_coef * log_ratio * mask
    rewards[torch.arange(len(mask)), mask.sum(1).long() - 1] += scores.clamp(-score_clip, score_clip) - penalties
    return rewards


def advantages_and_returns(
    rewards: torch.Tensor, values: torch.Tensor, mask: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Estimate advantages by generalised advantage estimation."""
    values = values * mask
    advantages = torch.zeros_like(rewards)
    later_value = later_advantage = torch.zeros_like(rewards[:, 0])
    for t in reversed(range(rewards.shape[1])):
        surprise = rewards[:, t] + GAMMA * later_value - values[:, t]
        later_value, later_advantage = values[:, t], surprise + GAMMA * LAMBDA * later_advantage
        advantages[:, t] = later_advantage
    return advantages, advantages + values


def policy_loss(
    log_p: torch.Tensor, old_log_p: torch.Tensor, advantages: torch.Tensor, mask: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the loss summed over tokens, with the number of tokens that were clipped."""
    ratio = (log_p - old_log_p).exp()
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - RATIO_CLIP, 1 + RATIO_CLIP)
    return (torch.maximum(free, clipped) * mask).sum(), ((clipped > free) * mask).sum()


def value_loss(
    values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """Return the loss summed over tokens."""
    clipped = values.clamp(old_values - VALUE_CLIP, old_values + VALUE_CLIP)
    return 0.5 * (torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) * mask).sum()


def kl_loss(
    log_p: torch.Tensor, old_log_p: torch.Tensor, reference_log_p: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """Return GRPO's estimate of KL, which is never negative, summed over tokens.

    The ratio makes its gradient unbiased.
    """
    gap = reference_log_p - log_p
    return ((log_p - old_log_p).exp() * (gap.exp() - gap - 1) * mask).sum()


class FirstSteps:
    """Gathers the first replies, so as to warn after seconds and not after hours."""

    def __init__(self, setup: Setup, longest_reply: int) -> None:
        self._setup, self._longest_reply = setup, longest_reply
        self._groups: list[list[float]] = []
        self._ended: list[bool] = []
        self._has_spoken = False
        self._scoring: set[str] = set()

    def add(self, groups: Sequence[Sequence[Episode]]) -> None:
        """A group holds the replies whose rewards are compared with each other."""
        if not self._has_spoken:
            self._groups += [[episode.reward for episode in group] for group in groups]
            self._ended += [episode.reply.ended for group in groups for episode in group]
            scores = (episode.scores.items() for group in groups for episode in group)
            self._scoring |= {name for own in scores for name, score in own if not np.isnan(score)}

    def warn(self, step: int, total: int) -> None:
        """Warn of bad first steps. Every rank calls this after each step."""
        if self._has_spoken:
            return
        setup, ranks = self._setup, self._setup.context.ranks
        groups: list[Any] = [np.array(group) for part in ranks.gather(self._groups) for group in part]
        ended = np.concatenate(ranks.gather(self._ended))
        if len(ended) < _ENOUGH_EPISODES and step < min(_ENOUGH_STEPS, total):
            return
        self._has_spoken = True
        scores = [np.unique(group[~np.isnan(group)]) for group in groups]
        if all(len(distinct) <= 1 for distinct in scores):
            setup.context.report.warning(_all_equal(np.unique(np.concatenate(scores)), len(ended)), step, topic="equal")
        scoring, specs = set().union(*ranks.gather(self._scoring)), setup.options.rewards
        for spec, curve in zip(specs, curve_names(specs), strict=True):
            if len(specs) > 1 and curve not in scoring:
                text = f"--reward {name_of(spec)} has given None for all {len(ended)} replies so far. Check it."
                setup.context.report.warning(text, step)
        if ended.mean() < 0.5 and isinstance(setup.method, Online) and setup.method.expects_ends(setup.dialogue.plain):
            text = (
                f"Most replies ({len(ended) - ended.sum()} of {len(ended)}) were cut off at {self._longest_reply} "
                "tokens, before they had ended. Raise --max-new-tokens, or ask for shorter replies in the prompt."
            )
            setup.context.report.warning(text, step, topic="cut off")


def _all_equal(scores: np.ndarray, replies: int) -> str:
    if len(scores) > 1:
        return (
            f"In {replies} replies, all rewards for one prompt were equal, so nothing can be learned. "
            "Raise --temperature or --generations, and check that the reward reads the reply."
        )
    return (
        f"The rewards of {replies} replies were all equal ({f'{scores[0]:g}' if len(scores) else None}), so nothing "
        "can be learned. Read them in Samples, then add a --reward for partial credit, train with the sft stage first, "
        "or choose a larger --model or another level of task."
    )


def warn_of_clipping(evaluation: Evaluation, setup: Setup, step: int) -> None:
    assert evaluation.predictions is not None
    sizes, clip = evaluation.predictions["score"].abs(), setup.options.score_clip
    if (sizes > clip).mean() > 0.5:
        text = (
            f"Most scores lie beyond ±{clip:g}, where they all count the same. Scale the reward down, "
            f"or add --score-clip {sizes.max():.0f}."
        )
        setup.context.report.warning(text, step, topic="clipping")


def warn(evaluation: Evaluation, report: Reporter, step: int) -> None:
    frame, metrics = evaluation.predictions, evaluation.metrics
    assert frame is not None
    if metrics["kl"] > max(_RUNAWAY_NATS, _RUNAWAY_NATS_PER_TOKEN * metrics["length"]):
        text = (
            f"KL reached {metrics['kl']:.0f} at step {step:,}, so the actor may be gaming the reward. "
            "Read the samples; raise --kl-coef or lower --ppo-lr."
        )
        report.warning(text, step, topic="runaway KL")
    reply, count = Counter(frame["prediction"].str.strip()).most_common(1)[0]
    if len(frame) >= 8 and count > len(frame) / 2:
        text = (
            f"At step {step:,}, {count} of {len(frame)} prompts got the same reply, {reply[:60]!r}. "
            "Raise --kl-coef, or mend the reward."
        )
        report.warning(text, step, topic="collapse")
    varied = len(frame) >= 16 and frame["score"].nunique() > 1 and frame["length"].nunique() > 1
    if varied and abs(correlation := frame["score"].corr(frame["length"])) > 0.7:
        text = (
            f"The reward mostly follows the reply's length (correlation {correlation:.2f}). "
            "Balance lengths in the preferences, or correct the reward for length."
        )
        report.warning(text, step, topic="length")


class OnlineObjective(StageObjective):
    samples_from_model = True

    def __init__(self, setup: Setup, *, kl_coef: float, needs_reference: bool) -> None:
        options = setup.options
        assert isinstance(setup.method, Online)
        self.setup, self.method, self.kl_coef = setup, setup.method, kl_coef
        self.generations = self.method.generations(options)
        self.pad = setup.dialogue.tokenizer.pad_token_id
        rewards = open_rewards(setup)
        actor, critic = setup.trainable(load_actor, "actor", setup.start), self.load_critic()
        self.forgetting = setup.forgetting(actor)
        self.model = Policy(actor, critic, setup.reference() if needs_reference else None, options.temperature)
        self._longest_row = min(map(longest_joined, filter(None, (actor, critic))))

        self.player = Player(actor, setup.dialogue, rewards, vars(options), setup.limit)
        if setup.device.type == "cuda" and {"on", "graphs"} & set(options.compile.split(",")):
            self.player.rollout.recorder = CudaRecorder()
        last = setup.context.checkpoints.last()
        self.player.step = last.step if last else 0
        self.prompts = self.player.prompt_ids(setup.train)
        self.lengths, self.eval_rows = np.array([len(prompt) for prompt in self.prompts]), len(setup.held)
        self._size_steps()
        setup.context.record_choices({"max_new_tokens": self.player.sampling.max_new_tokens, "kl_coef": kl_coef})

        self.episodes: dict[int, list[Episode]] = {}
        """This step's, by their prompt's row, as far as they have a reward."""
        self.means = Means()
        self._first_steps = None if last else FirstSteps(setup, self.player.sampling.max_new_tokens)

    def load_critic(self) -> Any:
        return None

    @abstractmethod
    def compared(self, episodes: list[Episode]) -> list[list[Episode]]:
        """Return a step's episodes, in the groups within which a higher reward is what counts."""

    @abstractmethod
    def prepare(self, parts: list[list[Episode]]) -> None:
        """Fill in `per_token` for the episodes of each micro-batch. Called on every rank, without gradients."""

    @property
    def measures(self) -> Measures:
        return {self.method.headline: REWARD}

    def headlines(self, metrics: Metrics) -> list[Headline]:
        drift = f", at KL {metrics['kl']:.1f}" if "kl" in metrics else ""
        return [Headline(self.method.headline, len(self.setup.held), "held-out prompt", "reward", drift)]

    def baselines(self, before: Metrics) -> list[Baseline]:
        words = f"before {self.title} it was"
        return [Baseline(self.method.headline, before["reward"], words, is_untrained=True, key="reward_before")]

    def _size_steps(self) -> None:
        """By default a step takes as many forward passes as the length of its episodes calls for."""
        options, replies = self.setup.options, self.generations * self.player.sampling.max_new_tokens
        size, accumulation = self.method.step_size(options, float(np.quantile(self.lengths, 0.9)) + replies)
        changes: dict[str, Any] = {"batch_size": size, "grad_accum": accumulation}
        per_step = min(size * accumulation * self.setup.context.world_size, len(self.lengths))
        steps_per_epoch = math.ceil(len(self.lengths) / per_step)
        if options.episodes:
            epochs = options.episodes / self.generations / len(self.lengths)
            changes |= {"epochs": None, "max_steps": math.ceil(epochs * steps_per_epoch)}
        options = self.setup.options = dataclasses.replace(options, **changes)
        limits = (options.max_steps, options.epochs and math.ceil(options.epochs * steps_per_epoch - 1e-6))
        self.player.total_steps = int(min(filter(None, limits), default=1))

    @torch.no_grad()
    def sample(self, parts: list[np.ndarray]) -> None:
        rows = np.unique(np.concatenate(parts)).repeat(self.generations).tolist()
        with self.autocast():
            played = self.play(rows)
            self.episodes = {row: [] for row in rows}
            for row, episode in zip(rows, played, strict=True):
                tokens = len(episode.reply.tokens)
                self.means.add({**episode.scores, "length": tokens, "ended": episode.reply.ended})
                self.means.add({"entropy": episode.reply.entropy}, count=tokens)
                self.episodes[row] += [] if math.isnan(episode.reward) else [episode]
            for name, values in self.player.logged.items():
                self.means.add({f"logged_{name}": sum(values)}, count=len(values))
            self.prepare([self.episodes_of(part) for part in parts])
        if self._first_steps:
            self._first_steps.add(self.compared(played))

    def play(self, rows: list[int]) -> list[Episode]:
        """A reply's seed is its own, so it is the same on any number of ranks and after resuming."""
        seeds = [(TRAINING, self.player.step, row, number % self.generations) for number, row in enumerate(rows)]
        return self.player.play([self.setup.train[row] for row in rows], [self.prompts[row] for row in rows], seeds)

    def episodes_of(self, rows: np.ndarray) -> list[Episode]:
        return [episode for row in rows for episode in self.episodes[int(row)]]

    def batch_of(self, episodes: Sequence[Episode], names: Sequence[str] = ()) -> Batch:
        """Return a batch with the `per_token` values of these names.

        Every rank must make a pass, so even no episodes give a batch.
        """
        prompts, replies = [one.prompt for one in episodes], [one.reply.tokens for one in episodes]
        batch = lay_out(prompts or [[self.pad]], replies or [[self.pad]], self.pad, self._longest_row)
        batch["mask"] *= bool(episodes)
        for name in names:
            batch[name] = torch.from_numpy(_padded_like(batch["mask"], [one.per_token[name] for one in episodes]))
        return batch

    def training_batch(self, episodes: Sequence[Episode], names: Sequence[str], update: int) -> Batch:
        """Return the batch for `sampling_log_p`, which the later passes over these episodes need."""
        if update % self.updates_per_batch:
            return self.batch_of(episodes, [*names, "old_log_p"])
        return self.batch_of(episodes, names) | {"episodes": episodes if self.updates_per_batch > 1 else ()}

    def sampling_log_p(self, log_p: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return the log-probabilities under the weights that sampled, which are those of the first pass.

        The sampler's own figures come from other kernels. In 16 bits they differ by enough to clip a third of tokens.
        """
        if "old_log_p" in batch:
            return batch["old_log_p"]
        if batch["episodes"]:
            self.keep(batch["episodes"], old_log_p=log_p.detach())
        return log_p.detach()

    def drift(self, episodes: Sequence[Episode], batch: Batch) -> torch.Tensor:
        """Return each token's log-ratio of the actor to the reference, which is 0 while their weights are equal."""
        is_narrow = torch.is_autocast_enabled(self.setup.device.type) or self.setup.options.deepspeed
        if is_narrow:  # The two must round alike, so they make the same pass.
            own = self.model.log_probabilities(batch)
        else:
            own = torch.from_numpy(_padded_like(batch["mask"], [one.reply.log_p for one in episodes]))
        return own.to(self.setup.device) - self.model.reference_log_probabilities(batch)

    def on_device(self, episodes: Sequence[Episode]) -> Batch:
        return on_device(self.batch_of(episodes), self.setup.device)

    @staticmethod
    def keep(episodes: Sequence[Episode], **values: torch.Tensor) -> None:
        """Copy values from a batch's rows into each episode's `per_token`."""
        for name, rows in values.items():
            for episode, row in zip(episodes, rows.float().cpu().numpy(), strict=False):
                episode.per_token[name] = row[: len(episode.reply.tokens)]

    @property
    def eos_penalty(self) -> float:
        given = self.setup.options.missing_eos_penalty
        return self.method.eos_penalty(self.setup.dialogue.plain) if given is None else given

    def after_step(self, step: int, total: int) -> None:
        self.player.step, rollout, report = step, self.player.rollout, self.setup.context.report
        if self._first_steps:
            self._first_steps.warn(step, total)
        if step == 1 and rollout.refusal:
            report.note(f"Replies are sampled through transformers' generate, which is slower: {rollout.refusal}.")
        if rollout.captured and rollout.captured.failure:
            report.note(f"The decoding step is not captured: {str(rollout.captured.failure)[:200]}")
            rollout.captured = rollout.recorder = None

    def metrics(self) -> dict[str, float]:
        means = self.means.take(self.setup.context.ranks)
        # The mean log-ratio estimates KL without bias. Only noise takes it below zero.
        return {f"train_{name}": max(mean, 0.0) if name == "kl" else mean for name, mean in means.items()}

    def summaries(self, episodes: list[Episode]) -> list[dict[str, Any]]:
        return [summary(episode) for episode in episodes]

    def evaluate(self, step: int) -> Evaluation:
        held, context = self.setup.held, self.setup.context

        def work(rows: np.ndarray) -> list[dict[str, Any]]:
            with self.autocast():
                return self.summaries(self.player.evaluate([held[row] for row in rows], rows.tolist()))

        size = _EVALUATION_ROWS.get(self.setup.device.type, 64)
        count = min(max(math.ceil(len(held) / size), context.world_size), len(held))
        return evaluation_of(held, map_rows(np.array_split(np.arange(len(held)), count), work, context))

    def named(self, metrics: dict[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in metrics.items() if name in ("kl", "ended") or name.startswith("reward_")}
        return {"reward_after": metrics["reward"], **kept}


def _padded_like(mask: torch.Tensor, rows: Sequence[Any]) -> np.ndarray:
    values = np.zeros(mask.shape, np.float32)
    for row, given in zip(values, rows, strict=False):
        row[: len(given)] = given
    return values
