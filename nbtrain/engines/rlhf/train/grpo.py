"""GRPO (arXiv 2402.03300): sample several replies to a prompt, and move towards those that beat their group's mean.

The loss is divided by all the reply tokens of the step, as in DAPO, so that a long wrong reply is not let off.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.engines.rlhf.setup import Setup, save
from nbtrain.engines.rlhf.stages import GRPO
from nbtrain.engines.rlhf.train import online
from nbtrain.engines.rlhf.train.episodes import SHOWING, Episode, summary
from nbtrain.engines.rlhf.train.online import OnlineObjective
from nbtrain.engines.rlhf.views import before_and_now, group_table
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics
from nbtrain.training.layout import Batch

_SHOWN_GROUPS = 2


def train(options: RlhfOptions, context: Context) -> Metrics:
    return GrpoObjective(Setup(options, context, GRPO)).run()


def group_advantages(rewards: np.ndarray) -> np.ndarray:
    """A reply without a reward is left out of its group."""
    known = rewards[~np.isnan(rewards)]
    if len(known) < 2 or known.min() == known.max():  # Their mean may be off by a rounding error.
        return np.zeros(len(rewards))
    return np.nan_to_num((rewards - known.mean()) / (known.std(ddof=1) + 1e-4))


class GrpoObjective(OnlineObjective):
    def __init__(self, setup: Setup) -> None:
        options = setup.options
        generations, kl_coef = GRPO.generations(options), options.kl_coef or 0.0
        super().__init__(setup, kl_coef=kl_coef, needs_reference=kl_coef > 0)
        self.updates_per_batch, self.evaluation_effort = options.grpo_passes or 1, 0.6 / generations
        self.eval_rows += _SHOWN_GROUPS * generations
        setup.context.record_choices({"generations": generations})

    def compared(self, episodes: list[Episode]) -> list[list[Episode]]:
        return [episodes[start : start + self.generations] for start in range(0, len(episodes), self.generations)]

    def prepare(self, parts: list[list[Episode]]) -> None:
        for group in self.episodes.values():
            advantages = self._advantages(group)
            self.means.add({"equal_groups": not advantages.any()})
            for episode, advantage in zip(group, advantages, strict=True):
                episode.per_token["advantages"] = np.full(len(episode.reply.tokens), advantage)
        for episodes in parts if self.kl_coef else ():
            drift = self.drift(episodes, self.on_device(episodes))
            self.keep(episodes, drift=drift)
            self.means.add({"kl": drift.sum()}, count=len(episodes))

    def _advantages(self, group: Sequence[Episode]) -> np.ndarray:
        return group_advantages(np.array([one.reward - self.eos_penalty * (not one.reply.ended) for one in group]))

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        """Without a KL term, a reply with no advantage has no gradient, so it counts but is not computed."""
        episodes = self.episodes_of(rows)
        learned = [episode for episode in episodes if self.kl_coef or episode.per_token["advantages"][0]]
        names = ["advantages", "drift"] if self.kl_coef else ["advantages"]
        return self.training_batch(learned, names, step), sum(len(episode.reply.tokens) for episode in episodes)

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        log_p, mask = model(batch)["log_p"], batch["mask"]
        old_log_p = self.sampling_log_p(log_p, batch)
        loss, clipped = online.policy_loss(log_p, old_log_p, batch["advantages"], mask)
        self.means.add({"clip_fraction": clipped}, count=mask.sum())
        if self.kl_coef:
            loss = loss + self.kl_coef * online.kl_loss(log_p, old_log_p, old_log_p - batch["drift"], mask)
        return loss

    def evaluate(self, step: int) -> Evaluation:
        evaluation = super().evaluate(step)
        assert evaluation.predictions is not None
        if self.setup.context.is_main:
            with self.setup.context.report.view("Samples"):
                tables = [*self._group_tables(), before_and_now(self.setup, evaluation.predictions, step)]
                self.setup.context.report.samples(step, tables)
        return evaluation

    def _group_tables(self) -> list[dict[str, Any]]:
        """Show the same held-out prompts and seeds at every evaluation, so that only the model changes."""
        records = [record for record in self.setup.held[:_SHOWN_GROUPS] for _ in range(self.generations)]
        with self.autocast():
            played = self.player.play(
                records, self.player.prompt_ids(records), [(SHOWING, number) for number in range(len(records))]
            )
        return [
            group_table(group[0].record, list(map(summary, group)), self._advantages(group), self.eos_penalty)
            for group in self.compared(played)
        ]

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        save(self.model.actor, self.setup.dialogue, models / "actor", "actor")
