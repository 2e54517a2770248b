"""PPO: a critic values each token of a reply, and the actor moves towards the tokens that did better than that."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtrain.core.errors import InputError
from nbtrain.data.corpus import documents
from nbtrain.data.findings import Findings
from nbtrain.engines.rlhf.model import MovingAverage, is_causal
from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.engines.rlhf.rewards import Replies
from nbtrain.engines.rlhf.setup import Setup, load_actor, load_scorer, save
from nbtrain.engines.rlhf.stages import PPO
from nbtrain.engines.rlhf.train import online
from nbtrain.engines.rlhf.train.episodes import Episode
from nbtrain.engines.rlhf.train.online import OnlineObjective
from nbtrain.engines.rlhf.train.rewards import reward_folder
from nbtrain.engines.rlhf.views import report_answers
from nbtrain.models.loading import Use
from nbtrain.models.tokenizers import load_config, load_tokenizer
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics
from nbtrain.training.layout import Batch
from nbtrain.training.losses import next_token_labels
from nbtrain.training.tokens import Blocks, batches_by_tokens, cached_tokens, padded, texts_key, tokenizer_key

_TEXT_BLOCK = 128
_VALUE_WEIGHT = 0.1
_SCORED_TOKENS = 8192


def train(options: RlhfOptions, context: Context) -> Metrics:
    return PpoObjective(Setup(options, context, PPO)).run()


class PpoObjective(OnlineObjective):
    evaluation_effort = 0.2
    fast_paths = frozenset({"used-rows"})

    def __init__(self, setup: Setup) -> None:
        options, last = setup.options, setup.context.checkpoints.last()
        super().__init__(setup, kl_coef=PPO.defaults(options)["kl_coef"], needs_reference=True)
        self.updates_per_batch = options.ppo_passes
        use = Use.training(options, setup.context, setup.device)
        saved = last and load_actor(str(last.path / "models" / "actor_ema"), setup.trust, use, keep_adapter=True)
        self.average = MovingAverage(self.model.actor, saved)
        self.text = self._text_blocks()

    def load_critic(self) -> Any:
        return self.setup.trainable(load_scorer, "critic", self._critic_start())

    def _critic_start(self) -> str:
        """Return the reward model, if it reads the actor's tokens from left to right.

        Otherwise the actor's backbone.
        """
        setup, folder = self.setup, reward_folder(self.setup)
        same_tokens = folder and load_tokenizer(folder, setup.trust).get_vocab() == setup.dialogue.tokenizer.get_vocab()
        return folder if folder and same_tokens and is_causal(load_config(folder, setup.trust)) else setup.start

    def _text_blocks(self) -> Blocks | None:
        setup, tokenizer = self.setup, self.setup.dialogue.tokenizer
        if (source := setup.options.ptx_data) is None:
            return None

        def chunks() -> Any:
            return documents(source, "text", setup.options.read_hints, line_by_line=False, findings=Findings())

        def encode() -> Any:
            for chunk in chunks():
                rows = tokenizer(chunk["text"].tolist(), add_special_tokens=False, verbose=False)["input_ids"]
                yield {
                    "input_ids": [
                        ids + [setup.dialogue.eos_id] * ends for ids, ends in zip(rows, chunk["ends"], strict=True)
                    ]
                }

        tokens = cached_tokens(setup.context.cache, ["ptx", tokenizer_key(tokenizer), texts_key(chunks())], encode)
        if tokens.lengths.sum() < 2:
            raise InputError(f"--ptx-data {source.name} is empty.")
        return Blocks(tokens, min(_TEXT_BLOCK, setup.limit), [], [])

    def compared(self, episodes: list[Episode]) -> list[list[Episode]]:
        return [episodes]

    def prepare(self, parts: list[list[Episode]]) -> None:
        for episodes in filter(None, parts):
            batch = self.on_device(episodes)
            values, mask = self.model.values(batch), batch["mask"]
            drift = self.drift(episodes, batch)
            outcomes = [[episode.reward, self.eos_penalty * (not episode.reply.ended)] for episode in episodes]
            scores, penalties = torch.tensor(outcomes, device=mask.device).T
            clip = self.setup.options.score_clip
            rewards = online.token_rewards(scores, drift, mask, self.kl_coef, clip, penalties)
            advantages, returns = online.advantages_and_returns(rewards, values, mask)
            self.keep(episodes, old_values=values, advantages=advantages, returns=returns)
            self.means.add({"kl": drift.sum()}, count=len(episodes))
        self._whiten([episode.per_token for episodes in parts for episode in episodes])

    def _whiten(self, episodes: list[dict[str, np.ndarray]]) -> None:
        own = [episode["advantages"] for episode in episodes]
        everyone = [values for part in self.setup.context.ranks.gather(own) for values in part]
        joined = np.concatenate(everyone or [np.zeros(1)])
        mean, spread = float(joined.mean()), float(joined.std()) + 1e-8
        for episode in episodes:
            episode["advantages"] = (episode["advantages"] - mean) / spread

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        batch = self.training_batch(self.episodes_of(rows), ["old_values", "advantages", "returns"], step)
        if self.text:
            random = np.random.default_rng([self.setup.options.seed, step, int(rows[0])])
            blocks = [
                self.text.row(row) for row in random.integers(len(self.text.lengths), size=max(len(rows) // 4, 1))
            ]
            batch["text"] = torch.from_numpy(padded(blocks, self.pad))
            batch["text_mask"] = torch.from_numpy(padded([[1] * len(block) for block in blocks], 0))
            batch["text_labels"] = next_token_labels(batch["text"], batch["text_mask"])
            batch["text_places"] = self.layout.with_places({"labels": batch["text_labels"]})["places"]
        return batch, float(batch["mask"].sum())

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        new, mask = model(batch), batch["mask"]
        old_log_p = self.sampling_log_p(new["log_p"], batch)
        policy_loss, clipped = online.policy_loss(new["log_p"], old_log_p, batch["advantages"], mask)
        value_loss = online.value_loss(new["values"], batch["old_values"], batch["returns"], mask)
        self.means.add({"clip_fraction": clipped}, count=mask.sum())
        text_loss = self.setup.options.ptx_coef * new["text_loss"] * mask.sum() if self.text else 0
        return policy_loss + _VALUE_WEIGHT * value_loss + text_loss

    def after_step(self, step: int, total: int) -> None:
        super().after_step(step, total)
        # The decay starts low, or a short run's average would be little but its starting weights.
        self.average.update(min(self.setup.options.ema_decay**self.updates_per_batch, step / (step + 9)))

    def summaries(self, episodes: list[Episode]) -> list[dict[str, Any]]:
        rows = super().summaries(episodes)
        lengths = np.array([len(episode.prompt) + len(episode.reply.tokens) for episode in episodes])
        for part in batches_by_tokens(lengths, _SCORED_TOKENS):
            some = [episodes[row] for row in part]
            for row, kl in zip(part, self.drift(some, self.on_device(some)).sum(1).tolist(), strict=True):
                rows[row]["kl"] = kl
        return rows

    def evaluate(self, step: int) -> Evaluation:
        evaluation = super().evaluate(step)
        metrics = evaluation.metrics
        assert evaluation.predictions is not None
        metrics["kl"] = max(float(evaluation.predictions["kl"].mean()), 0.0)
        penalties = self.kl_coef * metrics["kl"] + self.eos_penalty * (1 - metrics["ended"])
        metrics["objective"] = metrics["reward"] - penalties
        report_answers(self.setup, self.model.actor, step, self._shown_scores)
        online.warn_of_clipping(evaluation, self.setup, step)
        if step:
            online.warn(evaluation, self.setup.context.report, step)
        return evaluation

    def _shown_scores(self, texts: list[str]) -> list[float]:
        tokens = self.setup.dialogue.tokenizer(texts, add_special_tokens=False)["input_ids"]
        replies = Replies(self.setup.shown, texts, tokens, self.player.step, self.player.total_steps)
        return self.player.rewards(replies)["reward"].tolist()

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        dialogue = self.setup.dialogue
        save(self.model.actor, dialogue, models / "actor", "actor")
        save(self.model.critic, dialogue, models / "critic", "scorer")
        with self.average.applied():
            save(self.model.actor, dialogue, models / "actor_ema", "actor")
