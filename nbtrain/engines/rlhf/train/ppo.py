"""PPO as an objective for the training loop: each step samples replies, then takes a few optimiser steps on them."""

import dataclasses
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtrain.core.errors import InputError
from nbtrain.data.corpus import documents
from nbtrain.data.findings import Findings
from nbtrain.engines.base import Metrics
from nbtrain.engines.rlhf.model.policy import MovingAverage, Policy, lay_out
from nbtrain.engines.rlhf.model.scoring import is_causal
from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.engines.rlhf.setup import Setup, load_actor, load_scorer, save
from nbtrain.engines.rlhf.train import episodes, ppo_math
from nbtrain.engines.rlhf.train.rewards import open_reward, reward_folder
from nbtrain.engines.rlhf.views import report_answers
from nbtrain.models import loading
from nbtrain.models.tokenizers import load_config, load_tokenizer
from nbtrain.training.context import Context
from nbtrain.training.layout import Batch
from nbtrain.training.losses import next_token_labels
from nbtrain.training.objective import Objective, on_device
from nbtrain.training.progress import Evaluation
from nbtrain.training.tokens import Blocks, cached_tokens, padded, texts_key, tokenizer_key

_EPISODES_PER_STEP, _TOKENS_PER_PASS = 32, 3000
_TEXT_BLOCK = 128
_VALUE_WEIGHT = 0.1


def train(options: RlhfOptions, context: Context) -> Metrics:
    setup = Setup(options, context, "ppo")
    objective = PpoObjective(setup)
    outcome, sizes = setup.fit(objective, objective.model.config, len(setup.train), setup.held)
    after, before, kl = outcome.metrics["reward"], outcome.before["reward"], outcome.metrics["kl"]
    context.report.verdict(
        f"PPO: reward {after:.3f} on held-out prompts, at KL {kl:.1f}; before PPO it was {before:.3f}",
        good=after > before,
    )
    return {"reward_before": before} | objective.named(outcome.metrics) | sizes


class PpoObjective(Objective):
    evaluation_effort = 0.2
    samples_from_model = True

    def __init__(self, setup: Setup) -> None:
        options = setup.options
        if options.max_new_tokens >= setup.limit - 1:
            raise InputError(
                f"--max-new-tokens {options.max_new_tokens} leaves no room for a prompt: "
                f"the model takes {setup.limit:,} tokens."
            )
        self.setup, self.pad, self.updates_per_batch = setup, setup.dialogue.tokenizer.pad_token_id, options.ppo_passes
        self.prompts = episodes.prompt_ids(setup, setup.train)
        self.lengths, self.eval_rows = np.array([len(prompt) for prompt in self.prompts]), len(setup.held)
        self._size_steps()
        self.reward = open_reward(setup)
        actor = setup.trainable(load_actor, "actor", setup.start)
        critic = setup.trainable(load_scorer, "critic", self._critic_start())
        reference = None if options.lora else load_actor(setup.start, setup.trust).to(setup.device)
        for model in (critic, reference) if reference else (critic,):
            loading.fit_vocabulary(model, setup.dialogue.tokenizer)
        self.model = Policy(actor, critic, reference, options.temperature)
        last = setup.context.checkpoints.last()
        self.average = MovingAverage(
            actor, last and load_actor(str(last.path / "models" / "actor_ema"), setup.trust, keep_adapter=True)
        )
        self.text = self._text_blocks()
        self._experience: dict[int, Batch] = {}
        self._sums: defaultdict[str, Any] = defaultdict(float)

    def _size_steps(self) -> None:
        """By default a step has 32 episodes on each process, in as many forward passes as their length calls for."""
        options, accumulation = self.setup.options, self.setup.options.grad_accum
        size = options.batch_size
        if size is None:
            fitting = _TOKENS_PER_PASS / (np.quantile(self.lengths, 0.9) + options.max_new_tokens)
            size = int(min(2 ** max(math.floor(math.log2(fitting)), 0), _EPISODES_PER_STEP))
            accumulation *= _EPISODES_PER_STEP // size
        changes: dict[str, Any] = {"batch_size": size, "grad_accum": accumulation}
        if options.episodes:
            per_step = min(size * accumulation * self.setup.context.world_size, len(self.lengths))
            steps_per_epoch = math.ceil(len(self.lengths) / per_step)
            changes |= {"epochs": None, "max_steps": math.ceil(options.episodes / len(self.lengths) * steps_per_epoch)}
        self.setup.options = dataclasses.replace(options, **changes)

    def _critic_start(self) -> str:
        """The reward model, if it reads the actor's tokens from left to right. Otherwise the actor's backbone."""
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
                        ids + setup.dialogue.end_ids[-1:] * ends for ids, ends in zip(rows, chunk["ends"], strict=True)
                    ]
                }

        tokens = cached_tokens(setup.context.cache, ["ptx", tokenizer_key(tokenizer), texts_key(chunks())], encode)
        if tokens.lengths.sum() < 2:
            raise InputError(f"--ptx-data {source.name} is empty.")
        return Blocks(tokens, min(_TEXT_BLOCK, setup.limit), [], [])

    @torch.no_grad()
    def sample(self, parts: list[np.ndarray]) -> None:
        """Sample, and score in the very batches that will be trained on, so that the ratio starts at exactly 1."""
        setup, policy, rows = self.setup, self.model, np.unique(np.concatenate(parts))
        with self.autocast():
            replies, texts = policy.sample(
                [self.prompts[row] for row in rows], setup.dialogue, setup.options.max_new_tokens
            )
        scores = torch.tensor(self.reward([setup.train[row].prompt for row in rows], texts), device=setup.device)
        unended = torch.tensor([reply[-1] not in setup.dialogue.end_ids for reply in replies], device=setup.device)
        self._experience = {}
        for part in parts:
            places = np.searchsorted(rows, part)
            batch = lay_out([self.prompts[row] for row in part], [replies[place] for place in places], self.pad)
            batch = on_device(batch | {"tokens": float(batch["mask"].sum())}, setup.device)
            with self.autocast():
                old = policy(batch)
                drift = old["log_p"] - policy.reference_log_probabilities(batch)
            penalties, options = episodes.eos_penalty(setup) * unended[places], setup.options
            rewards = ppo_math.token_rewards(
                scores[places], drift, batch["mask"], options.kl_coef, options.score_clip, penalties
            )
            advantages, returns = ppo_math.advantages_and_returns(rewards, old["values"], batch["mask"])
            self._experience[int(part[0])] = batch | {"old": old, "advantages": advantages, "returns": returns}
            self._add(
                episodes=len(part),
                reward=scores[places].sum(),
                kl=drift.sum(),
                tokens=batch["mask"].sum(),
                entropy=old["entropy"].sum(),
            )
        self._whiten()

    def _whiten(self) -> None:
        own = torch.cat([batch["advantages"][batch["mask"] > 0] for batch in self._experience.values()]).cpu().numpy()
        everyone = np.concatenate(self.setup.context.ranks.gather(own))
        for batch in self._experience.values():
            batch["advantages"] = (batch["advantages"] - float(everyone.mean())) / (float(everyone.std()) + 1e-8)

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        batch = dict(self._experience[int(rows[0])])
        if self.text:
            random = np.random.default_rng([self.setup.options.seed, step, int(rows[0])])
            blocks = [
                self.text.row(row) for row in random.integers(len(self.text.lengths), size=max(len(rows) // 4, 1))
            ]
            batch["text"] = torch.from_numpy(padded(blocks, self.pad))
            batch["text_mask"] = torch.from_numpy(padded([[1] * len(block) for block in blocks], 0))
            batch["text_labels"] = next_token_labels(batch["text"], batch["text_mask"])
            batch["text_places"] = self.layout.with_places({"labels": batch["text_labels"]})["places"]
        return batch, batch["tokens"]

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        new, old, mask = model(batch), batch["old"], batch["mask"]
        policy_loss, clipped = ppo_math.policy_loss(new["log_p"], old["log_p"], batch["advantages"], mask)
        value_loss = ppo_math.value_loss(new["values"], old["values"], batch["returns"], mask)
        self._add(clipped=clipped, trained_tokens=mask.sum())
        text_loss = self.setup.options.ptx_coef * new["text_loss"] * mask.sum() if self.text else 0
        return policy_loss + _VALUE_WEIGHT * value_loss + text_loss

    def after_step(self, step: int, total: int) -> None:
        # The decay starts low, or a short run's average would be little but its starting weights.
        self.average.update(min(self.setup.options.ema_decay**self.updates_per_batch, step / (step + 9)))

    def _add(self, **amounts: Any) -> None:
        for name, amount in amounts.items():
            self._sums[name] += amount

    def metrics(self) -> dict[str, float]:
        everyone = self.setup.context.ranks.gather({name: float(amount) for name, amount in self._sums.items()})
        sums = {name: sum(rank[name] for rank in everyone) for name in self._sums}
        self._sums.clear()
        return {
            "train_reward": sums["reward"] / sums["episodes"],
            "train_kl": max(sums["kl"] / sums["episodes"], 0.0),
            "train_length": sums["tokens"] / sums["episodes"],
            "train_entropy": sums["entropy"] / sums["tokens"],
            "train_clip_fraction": sums["clipped"] / sums["trained_tokens"],
        }

    def evaluate(self, step: int) -> Evaluation:
        with self.autocast():
            evaluation = episodes.play(self.setup, self.model, self.reward, self.setup.held)
        report_answers(self.setup, self.model.actor, step, self.reward)
        episodes.warn_of_clipping(evaluation, self.setup, step)
        if step:
            episodes.warn(evaluation, self.setup.context.report, step)
        return evaluation

    def named(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return {"reward_after": metrics["reward"], "kl": metrics["kl"], "ended": metrics["ended"]}

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        dialogue = self.setup.dialogue
        save(self.model.actor, dialogue, models / "actor", "actor")
        save(self.model.critic, dialogue, models / "critic", "scorer")
        with self.average.applied():
            save(self.model.actor, dialogue, models / "actor_ema", "actor")
