"""What PPO and GRPO share: each step samples replies, rewards them, and then takes optimiser steps on them."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nbtrain.engines.rlhf.model.pair_layout import longest_joined
from nbtrain.engines.rlhf.model.policy import Policy
from nbtrain.engines.rlhf.setup import Setup, StageObjective, load_actor
from nbtrain.engines.rlhf.stages import Online
from nbtrain.engines.rlhf.train.episodes import REWARD, TRAINING, Episode, Player, evaluation_of, summary
from nbtrain.engines.rlhf.train.means import Means
from nbtrain.engines.rlhf.train.rewards import open_rewards
from nbtrain.engines.rlhf.train.symptoms import FirstSteps
from nbtrain.training.evaluation import Evaluation, Measures, Metrics
from nbtrain.training.graphs import CudaRecorder
from nbtrain.training.layout import Batch
from nbtrain.training.objective import on_device
from nbtrain.training.ranks import map_rows
from nbtrain.training.tree_layout import lay_out
from nbtrain.training.verdict import Baseline, Headline

_EVALUATION_ROWS = {"cuda": 256}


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
        """A step's episodes, in the groups within which a higher reward is what counts."""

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
        return [Baseline(self.method.headline, before["reward"], f"before {self.title} it was", key="reward_before")]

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
        """With the `per_token` values of these names. Every rank must make a pass, so even no episodes give a batch."""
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
        """From a batch's rows into each episode's `per_token`."""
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
