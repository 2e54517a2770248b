"""Supervised tuning: next-token loss on the assistant's replies and their end-of-turn tokens only."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.text import figure
from nbtrain.engines.base import Metrics
from nbtrain.engines.rlhf.data.dialogue import Encoded
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import transcript
from nbtrain.engines.rlhf.model.scoring import pack
from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.engines.rlhf.own_metric import held_out_replies
from nbtrain.engines.rlhf.setup import Setup, load_actor, save
from nbtrain.engines.rlhf.views import report_answers
from nbtrain.models.lora import without_wrapper
from nbtrain.training import intervals
from nbtrain.training.batching import batches_by_tokens
from nbtrain.training.context import Context
from nbtrain.training.layout import IGNORED, Batch, model_inputs
from nbtrain.training.losses import TokenScorer
from nbtrain.training.objective import Objective, on_device
from nbtrain.training.progress import Evaluation
from nbtrain.training.ranks import map_rows

INFERENCE_TOKENS = 4096


def train(options: RlhfOptions, context: Context) -> Metrics:
    setup = Setup(options, context, "sft")
    objective = SftObjective(setup)
    outcome, sizes = setup.fit(objective, objective.model.config, len(setup.train), setup.held)
    if not setup.options.holds_out:
        return sizes
    after, before = outcome.metrics["perplexity"], outcome.before["perplexity"]
    metrics = objective.named(outcome.metrics) | perplexity_interval(setup.best_predictions(outcome), "sft_")
    reached = intervals.stated(metrics, "sft_perplexity", len(setup.held), called="perplexity of replies")
    context.report.verdict(f"SFT: {reached}; before training it was {figure(before)}", good=after < before)
    return metrics | {"sft_perplexity_before": before} | sizes


def perplexity_interval(predictions: pd.DataFrame, prefix: str = "") -> Metrics:
    """Return the interval as metrics, or nothing for predictions that do not count their tokens."""
    if "tokens" not in predictions:
        return {}
    losses, tokens = np.log(predictions["score"].to_numpy()), predictions["tokens"].to_numpy()
    interval = intervals.bootstrap(lambda rows: np.exp(np.average(losses[rows], weights=tokens[rows])), len(tokens))
    return intervals.as_metrics(f"{prefix}perplexity", interval)


def lengths_of(rows: Sequence[Encoded]) -> np.ndarray:
    return np.array([len(row.ids) for row in rows])


def reply_log_probabilities(
    model: Any, scorer: TokenScorer, rows: Sequence[Encoded], pad: int
) -> list[tuple[float, int]]:
    """Each row's summed log-probability, and its number of trained tokens."""
    batch = on_device(pack(rows, pad), model.device)
    log_p = scorer.log_probabilities(model, model_inputs(batch), batch["labels"])[0]
    return list(zip(log_p.sum(1).tolist(), (batch["labels"] != IGNORED).sum(1).tolist(), strict=True))


def evaluate_outputs(records: Sequence[Record], outputs: Sequence[tuple[float, int]]) -> Evaluation:
    log_p, counts = np.array(outputs).T
    loss = float(-log_p.sum() / counts.sum())
    rows = {
        "prompt": [transcript(record.prompt) for record in records],
        "truth": [record.reply for record in records],
        "score": np.exp(-log_p / counts),
        "tokens": counts.astype(int),
    }
    return Evaluation(
        {"perplexity": math.exp(min(loss, 700)), "loss": loss},
        pd.DataFrame(rows, index=[record.index for record in records]),
    )


class SftObjective(Objective):
    fast_paths = frozenset({"used-rows", "last-layer", "packed", "layers", "graphs"})

    def __init__(self, setup: Setup) -> None:
        self.setup, self.pad = setup, setup.dialogue.tokenizer.pad_token_id
        self.train, self.held = (
            setup.encode([(record.prompt, record.reply or "") for record in part]) for part in (setup.train, setup.held)
        )
        self.lengths, self.eval_rows = lengths_of(self.train), len(self.held)
        self._longest = int(self.lengths.max())
        self.model = setup.trainable(load_actor, "sft", setup.start)
        self.scorer = TokenScorer(without_wrapper(self.model))

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        batch = self.layout.arrange(pack([self.train[row] for row in rows], self.pad), self.pad, self._longest)
        return self.layout.with_places(batch), float((batch["labels"] != IGNORED).sum())

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        smoothing = self.setup.options.label_smoothing or 0.0
        return self.scorer.summed_loss(model, model_inputs(batch), batch["labels"], smoothing, batch["places"])

    def evaluate(self, step: int) -> Evaluation:
        outputs = map_rows(
            batches_by_tokens(lengths_of(self.held), INFERENCE_TOKENS),
            lambda rows: reply_log_probabilities(self.model, self.scorer, [self.held[row] for row in rows], self.pad),
            self.setup.context,
        )
        evaluation = evaluate_outputs(self.setup.held, outputs)
        if math.isfinite(evaluation.metrics["loss"]):
            report_answers(self.setup, self.model, step)
            evaluation.compared = held_out_replies(self.setup, self.model)
        if evaluation.compared is not None and evaluation.predictions is not None:
            evaluation.predictions["prediction"] = evaluation.compared["prediction"].to_numpy()
        return evaluation

    def named(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return {"sft_perplexity": metrics["perplexity"]}

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        save(self.model, self.setup.dialogue, models / "sft", "actor", weights)
