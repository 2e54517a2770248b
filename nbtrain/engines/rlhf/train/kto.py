"""KTO (arXiv 2402.01306): learn from replies that are each marked as good or bad, with no pairs.

A good reply should gain more probability against the reference than replies do anyway, and a bad one less. What they
gain anyway is measured on prompts with other rows' replies, over the whole step and all ranks.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.files import read_json, write_json
from nbtrain.engines.rlhf.data.dialogue import Encoded
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import transcript
from nbtrain.engines.rlhf.model import longest_joined
from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.engines.rlhf.setup import Setup, StageObjective, load_actor, save
from nbtrain.engines.rlhf.stages import KTO
from nbtrain.engines.rlhf.train.episodes import Means
from nbtrain.engines.rlhf.train.pairs import accuracy, length_baseline
from nbtrain.engines.rlhf.train.sft import INFERENCE_TOKENS, lengths_of
from nbtrain.engines.rlhf.views import held_out_replies, report_answers
from nbtrain.models.lora import without_wrapper
from nbtrain.training import evaluation
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Measure, Measures, Metrics, Tally, auc
from nbtrain.training.layout import Batch, at_actions, lay_out, model_inputs
from nbtrain.training.loop import Outcome
from nbtrain.training.losses import TokenScorer
from nbtrain.training.objective import on_device
from nbtrain.training.ranks import map_rows
from nbtrain.training.results import load_tally
from nbtrain.training.verdict import Baseline, Headline

_BETA = 0.1
_MOST_FAVOUR = 4 / 3
_SATURATED = -2.0
"""Below this score, the sigmoid has lost most of its slope."""


def train(options: RlhfOptions, context: Context) -> Metrics:
    return KtoObjective(Setup(options, context, KTO)).run()


def class_weights(good: int, bad: int) -> tuple[float, float]:
    """The rarer kind weighs more, until the good ones weigh between 1 and 4/3 times the bad, as the paper advises."""
    if not good or not bad:
        return 1.0, 1.0
    return max(bad / good, 1.0), max(good / bad / _MOST_FAVOUR, 1.0)


def row_losses(gains: torch.Tensor, is_good: torch.Tensor, usual_gain: Any, beta: float) -> torch.Tensor:
    """A gain is a reply's log-probability less the reference's."""
    return torch.sigmoid(beta * torch.where(is_good, usual_gain - gains, gains - usual_gain))


class Rated:
    """A row for each reply."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = [record for record in records for _ in record.rated]
        self.replies = [reply for record in records for reply, _ in record.rated]
        self.is_good = np.array([is_good for record in records for _, is_good in record.rated])
        self.reply_lengths = np.array([len(reply) for reply in self.replies])
        self._are_pairs = all(len(record.rated) == 2 for record in records)

    def dialogues(self, replies: Sequence[str] | None = None) -> list[tuple[Any, str]]:
        return [(record.prompt, reply) for record, reply in zip(self.records, replies or self.replies, strict=True)]

    def accuracy(self, scores: np.ndarray, is_good: np.ndarray | None = None) -> float:
        """Return how often a good reply scores above a bad one: its own partner in pairs, and otherwise any.

        `is_good` is given where the scores are of only some prompts' replies.
        """
        is_good = self.is_good if is_good is None else is_good
        return accuracy(scores[is_good] - scores[~is_good]) if self._are_pairs else auc(is_good, scores)

    @property
    def measure(self) -> Measure:
        def interval(tally: Tally) -> evaluation.Interval | None:
            if self._are_pairs:
                return evaluation.of_share(self.accuracy(tally["score"]), len(self.replies) // 2)
            return evaluation.of_auc(self.is_good, tally["score"])

        return Measure(lambda tally: self.accuracy(tally["score"], tally["truth"]), formula=interval)


class KtoObjective(StageObjective):
    samples_from_model = True
    fast_paths = frozenset({"used-rows", "last-layer"})

    def __init__(self, setup: Setup) -> None:
        self.setup, self.beta = setup, setup.options.kto_beta or _BETA
        self.model = setup.trainable(load_actor, "actor", setup.start)
        self.forgetting = setup.forgetting(self.model)
        self.scorer, self._longest_row = TokenScorer(without_wrapper(self.model)), longest_joined(self.model)
        self.train, self.held = Rated(setup.train), Rated(setup.held)
        # Each prompt keeps one other reply all through, so that the reference scores it once and needs no memory.
        order = np.random.default_rng(setup.options.seed).permutation(len(self.train.replies))
        others = [self.train.replies[row] for row in np.roll(order, 1)[np.argsort(order)]]
        self._rows = {
            "train": setup.encode(self.train.dialogues()),
            "mismatched": setup.encode(self.train.dialogues(others)),
            "held": setup.encode(self.held.dialogues()),
        }
        self.lengths, self.eval_rows = lengths_of(self._rows["train"]), len(self.held.replies)
        self._weights = self._weigh_classes()
        self._path = setup.context.folder / "reference.json"
        self._reference = {name: np.array(values) for name, values in read_json(self._path, {}).items()}
        self._usual_gain, self._means = 0.0, Means()
        setup.context.record_choices({"kto_beta": self.beta})

    def _weigh_classes(self) -> np.ndarray:
        good, report = int(self.train.is_good.sum()), self.setup.context.report
        bad = len(self.lengths) - good
        weights = class_weights(good, bad)
        report.note(
            f"KTO has {good:,} good and {bad:,} bad replies, which weigh {weights[0]:.3g} and {weights[1]:.3g}."
        )
        if not good or not bad:
            report.warning(
                f"Every reply is marked as {'good' if good else 'bad'}. Give KTO some of the other kind too."
            )
        return np.where(self.train.is_good, *weights)

    @torch.no_grad()
    def sample(self, parts: list[np.ndarray]) -> None:
        """Measure the usual gain. Under ZeRO-3 all ranks must make equally many passes."""
        gains: dict[int, float] = {}
        for number in range(max(self.setup.context.ranks.gather(len(parts)))):
            rows = parts[min(number, len(parts) - 1)]
            found = np.array(self._score(self._pick("mismatched", rows))) - self._reference["mismatched"][rows]
            gains.update(zip(rows.tolist(), found.tolist(), strict=True))
        gains = {row: gain for part in self.setup.context.ranks.gather(gains) for row, gain in part.items()}
        self._usual_gain = max(math.fsum(gains.values()) / len(gains), 0.0)
        self._means.add({"kl": self._usual_gain})

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        return self._lay_out(self._pick("train", rows)) | {
            "reference": torch.from_numpy(self._reference["train"][rows]).float(),
            "is_good": torch.from_numpy(self.train.is_good[rows]),
            "weights": torch.from_numpy(self._weights[rows]).float(),
            "usual_gain": torch.tensor(self._usual_gain),
        }, len(rows)

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        gains = self._log_probabilities(model, batch) - batch["reference"]
        return (batch["weights"] * row_losses(gains, batch["is_good"], batch["usual_gain"], self.beta)).sum()

    def metrics(self) -> dict[str, float]:
        return {f"train_{name}": mean for name, mean in self._means.take(self.setup.context.ranks).items()}

    def evaluate(self, step: int) -> Evaluation:
        if step == 0:  # The model is still the reference.
            self._remember_reference()
            self.setup.context.report.progress("Evaluating")
        held, reference = self.held, self._reference["held"]
        gains = (self._score_all(self._rows["held"]) if step else reference) - reference
        losses = row_losses(torch.from_numpy(gains), torch.from_numpy(held.is_good), 0.0, self.beta)
        scores = pd.Series(self.beta * gains)
        metrics = {
            "accuracy": held.accuracy(gains),
            "loss": float(losses.mean()),
            "margin": float(scores[held.is_good].mean() - scores[~held.is_good].mean()),
        }
        if math.isfinite(metrics["loss"]):
            report_answers(self.setup, self.model, step)
        # Training may move all replies one way, so the line between the kinds is drawn at their share in training.
        rows = {
            "prompt": [transcript(record.prompt) for record in held.records],
            "reply": held.replies,
            "truth": held.is_good,
            "prediction": gains > np.quantile(gains, 1 - self.train.is_good.mean()),
            "score": scores.to_numpy(),
        }
        replies = held_out_replies(self.setup, self.model) if math.isfinite(metrics["loss"]) else None
        return Evaluation(metrics, pd.DataFrame(rows, index=[record.index for record in held.records]), replies)

    def named(self, metrics: Metrics) -> Metrics:
        return {KTO.headline: metrics["accuracy"]}

    @property
    def held_records(self) -> list[Record]:
        return self.held.records

    @property
    def measures(self) -> Measures:
        return {KTO.headline: self.held.measure}

    def headlines(self, metrics: Metrics) -> list[Headline]:
        has_both_kinds = len(set(self.held.is_good.tolist())) == 2
        return [Headline(KTO.headline, len(self.held.replies), called="accuracy")] if has_both_kinds else []

    def baselines(self, before: Metrics) -> list[Baseline]:
        longer_wins = self.train.accuracy(self.train.reply_lengths) > 0.5
        tally = {"score": self.held.reply_lengths, "truth": self.held.is_good}
        return [length_baseline(KTO, self.held.measure, longer_wins, tally)]

    def warn(self, outcome: Outcome) -> None:
        report, is_good = self.setup.context.report, self.held.is_good
        if is_good.any() and load_tally(outcome.best.path)["score"][is_good].mean() < _SATURATED:
            report.warning(
                "KTO has made good replies far less likely along with the bad ones, and its loss no longer pulls them "
                "back. Train again with a lower --kto-lr."
            )
        if not self.headlines(outcome.metrics):
            report.warning("KTO has no accuracy, since the held-out replies are all of one kind. Give --eval data.")

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        save(self.model, self.setup.dialogue, models / "actor", "actor", weights)

    def _pick(self, name: str, rows: np.ndarray) -> list[Encoded]:
        return [self._rows[name][row] for row in rows]

    def _lay_out(self, rows: Sequence[Encoded]) -> Batch:
        prompts, replies = (
            [row.ids[: row.prompt_length] for row in rows],
            [row.ids[row.prompt_length :] for row in rows],
        )
        return lay_out(prompts, replies, self.setup.dialogue.tokenizer.pad_token_id, self._longest_row)

    def _log_probabilities(self, model: Any, batch: Batch) -> torch.Tensor:
        log_p = self.scorer.log_probabilities(model, model_inputs(batch), batch["labels"], places=batch["places"])[0]
        return at_actions(log_p, batch).sum(1)

    def _score(self, rows: Sequence[Encoded]) -> list[float]:
        with self.autocast():
            return self._log_probabilities(self.model, on_device(self._lay_out(rows), self.model.device)).tolist()

    def _score_all(self, rows: list[Encoded], phase: str | None = None) -> np.ndarray:
        """Replies to one prompt go into one batch, where they share it."""
        order = np.array(sorted(range(len(rows)), key=lambda row: rows[row].ids))
        passes = np.cumsum(lengths_of(rows)[order]) // (INFERENCE_TOKENS // 2)
        batches = np.split(order, np.flatnonzero(np.diff(passes)) + 1)
        return np.array(map_rows(batches, lambda own: self._score([rows[n] for n in own]), self.setup.context, phase))

    def _remember_reference(self) -> None:
        scores = self._score_all([row for rows in self._rows.values() for row in rows], "Scoring with the reference")
        ends = np.cumsum([len(rows) for rows in self._rows.values()])
        self._reference = dict(zip(self._rows, np.split(scores, ends[:-1]), strict=True))
        if self.setup.context.is_main:
            write_json(self._path, {name: values.tolist() for name, values in self._reference.items()}, indent=None)
