"""What the reward model and DPO share: pairs of replies, and the loss -log sigmoid(better - worse)."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.data.split import sample_positions
from nbtrain.engines.rlhf.data.dialogue import Encoded
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.splits import prompt_units
from nbtrain.engines.rlhf.data.turns import Turn, transcript
from nbtrain.engines.rlhf.model import Pair, joined_length, lay_out_pairs, longest_joined
from nbtrain.engines.rlhf.setup import Setup, StageObjective
from nbtrain.engines.rlhf.stages import Method
from nbtrain.engines.rlhf.train.sft import INFERENCE_TOKENS
from nbtrain.training.evaluation import Evaluation, Measure, Measures, Metrics, Tally, of_share
from nbtrain.training.layout import AS_THEY_COME, Batch, Layout
from nbtrain.training.loop import Outcome
from nbtrain.training.objective import on_device
from nbtrain.training.ranks import map_rows
from nbtrain.training.tokens import batches_by_tokens
from nbtrain.training.verdict import Baseline, Headline

Encode = Callable[[list[tuple[list[Turn], str]]], list[Encoded]]

_TRAINING_SAMPLE = 200


class Pairs:
    def __init__(self, records: Sequence[Record], encode: Encode, pad: int, longest_joined: int = 0) -> None:
        self.records = [record for record in records for _ in record.pairs]
        self.texts = [pair for record in records for pair in record.pairs]
        better, worse = (
            encode([(record.prompt, pair[side]) for record, pair in zip(self.records, self.texts, strict=True)])
            for side in (0, 1)
        )
        self._pairs = [
            (first.last_reply_only(), second.last_reply_only()) for first, second in zip(better, worse, strict=True)
        ]
        self._pad, self._longest_joined = pad, longest_joined
        self.lengths = np.array([self._tokens(pair) for pair in self._pairs])
        self._longest_side = max((len(side.ids) for pair in self._pairs for side in pair), default=0)

    def _tokens(self, pair: Pair) -> int:
        joined = joined_length(pair)
        return joined if joined <= self._longest_joined else 2 * max(len(side.ids) for side in pair)

    def batch(self, rows: np.ndarray, layout: Layout = AS_THEY_COME) -> Batch:
        pairs = [self._pairs[row] for row in rows]
        return layout.with_places(lay_out_pairs(pairs, self._pad, self._longest_joined, layout, self._longest_side))

    def batches(self, rows: np.ndarray | None = None) -> list[np.ndarray]:
        rows = np.arange(len(self.lengths)) if rows is None else rows
        return [rows[batch] for batch in batches_by_tokens(self.lengths[rows], INFERENCE_TOKENS)]

    def evaluate_outputs(self, margins: np.ndarray) -> Evaluation:
        rows = {
            "prompt": [transcript(record.prompt) for record in self.records],
            "chosen": [better for better, _ in self.texts],
            "rejected": [worse for _, worse in self.texts],
            "truth": "chosen",
            "prediction": np.where(margins > 0, "chosen", "rejected"),
            "score": margins,
        }
        metrics = {
            "accuracy": accuracy(margins),
            "loss": float(np.logaddexp(0, -margins).mean()),
            "margin": float(margins.mean()),
        }
        predictions = pd.DataFrame(rows, index=[record.index for record in self.records])
        return Evaluation(metrics, predictions, units=prompt_units(self.records))

    def length_gaps(self) -> np.ndarray:
        return np.array([len(better) - len(worse) for better, worse in self.texts])


def accuracy(margins: np.ndarray) -> float:
    """A tie counts as half right."""
    return float(np.mean((margins > 0) + 0.5 * (margins == 0)))


PAIR_ACCURACY = Measure(
    lambda tally: accuracy(tally["score"]),
    formula=lambda tally: of_share(accuracy(tally["score"]), len(tally["score"])),
)


def length_baseline(method: Method, measure: Measure, longer_wins: bool, tally: Tally) -> Baseline:
    """`tally` has each row's length as its `score`."""
    words = f'"the {"longer" if longer_wins else "shorter"} reply wins" gives'
    tally = tally | {"score": tally["score"] * (1 if longer_wins else -1)}
    baseline = Baseline.of({method.headline: measure}, method.headline, tally, words)
    return replace(baseline, key=f"{method.name}_baseline_accuracy")


class PairObjective(StageObjective):
    fast_paths = frozenset({"used-rows", "last-layer", "layers", "graphs"})

    def __init__(self, setup: Setup, model: Any, encode: Encode, pad: int) -> None:
        self.setup, self.model, longest = setup, model, longest_joined(model)
        self.train, self.held = (Pairs(part, encode, pad, longest) for part in (setup.train, setup.held))
        self.lengths = self.train.lengths
        self._sample = sample_positions(
            len(self.lengths), min(_TRAINING_SAMPLE, max(len(self.held.lengths), 50)), setup.options.seed
        )
        self.eval_rows = len(self.held.lengths) + len(self._sample)

    @abstractmethod
    def scores(self, model: Any, batch: Batch) -> torch.Tensor:
        """Return the better replies' scores, then the worse ones'."""

    def batch_of(self, pairs: Pairs, rows: np.ndarray, layout: Layout = AS_THEY_COME) -> Batch:
        return pairs.batch(rows, layout)

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        return self.batch_of(self.train, rows, self.layout), len(rows)

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        better, worse = self.scores(model, batch).chunk(2)
        return self.pair_losses(better, worse).sum()

    def pair_losses(self, better: torch.Tensor, worse: torch.Tensor) -> torch.Tensor:
        return -torch.nn.functional.logsigmoid(better - worse)

    def evaluate(self, step: int) -> Evaluation:
        evaluation = self.held.evaluate_outputs(self._margins(self.held, None, step))
        evaluation.metrics["train_accuracy"] = accuracy(self._margins(self.train, self._sample, step))
        return evaluation

    def untrained(self) -> bool:
        """Say whether every pair is known to be a tie before training."""
        return True

    def _margins(self, pairs: Pairs, rows: np.ndarray | None, step: int) -> np.ndarray:
        if step == 0 and self.untrained():
            return np.zeros(len(pairs.lengths if rows is None else rows))

        def work(rows: np.ndarray) -> list[float]:
            better, worse = self.scores(self.model, on_device(self.batch_of(pairs, rows), self.model.device)).chunk(2)
            return list((better - worse).tolist())

        return np.array(map_rows(pairs.batches(rows), work, self.setup.context))

    def named(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return {f"{self.setup.stage}_{name}": metrics[name] for name in ("accuracy", "train_accuracy")}

    @property
    def held_records(self) -> list[Record]:
        return self.held.records

    @property
    def measures(self) -> Measures:
        return {self.setup.method.headline: PAIR_ACCURACY}

    def headlines(self, metrics: Metrics) -> list[Headline]:
        return [Headline(self.setup.method.headline, len(self.held.records), "pair", called="accuracy")]

    def baselines(self, before: Metrics) -> list[Baseline]:
        longer_wins = accuracy(self.train.length_gaps()) > 0.5
        method = self.setup.method
        return [
            length_baseline(method, self.measures[method.headline], longer_wins, {"score": self.held.length_gaps()})
        ]

    def warn(self, outcome: Outcome) -> None:
        trained, reached = outcome.metrics["train_accuracy"], outcome.metrics["accuracy"]
        if trained > reached + 0.2:
            self.setup.context.report.warning(
                f"{self.title}: accuracy is {trained:.2f} on its training pairs and {reached:.2f} on others. "
                f"Give it more pairs, or fewer --{self.setup.stage}-epochs."
            )
