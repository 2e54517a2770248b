"""Supervised tuning: next-token loss on the assistant's replies and their end-of-turn tokens only."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.engines.forgetting import Forgetting
from nbtrain.engines.rlhf.data.dialogue import Encoded
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.splits import prompt_units
from nbtrain.engines.rlhf.data.turns import transcript
from nbtrain.engines.rlhf.model import pack
from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.engines.rlhf.setup import Setup, StageObjective, load_actor, save
from nbtrain.engines.rlhf.stages import SFT
from nbtrain.engines.rlhf.views import held_out_replies, report_answers
from nbtrain.models.lora import without_wrapper
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Measure, Measures, Metrics, Tally, perplexity
from nbtrain.training.layout import IGNORED, Batch, model_inputs
from nbtrain.training.losses import TokenScorer
from nbtrain.training.objective import on_device
from nbtrain.training.ranks import map_rows
from nbtrain.training.tokens import batches_by_tokens
from nbtrain.training.verdict import Baseline, Headline

INFERENCE_TOKENS = 4096


def train(options: RlhfOptions, context: Context) -> Metrics:
    return SftObjective(Setup(options, context, SFT)).run()


def _perplexity(tally: Tally) -> float:
    return perplexity(np.average(np.log(tally["score"]), weights=tally["tokens"]))


PERPLEXITY = Measure(_perplexity, is_share=False)


def lengths_of(rows: Sequence[Encoded]) -> np.ndarray:
    return np.array([len(row.ids) for row in rows])


def reply_log_probabilities(
    model: Any, scorer: TokenScorer, rows: Sequence[Encoded], pad: int
) -> list[tuple[float, int]]:
    """Return each row's summed log-probability, and its number of trained tokens."""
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
        {"perplexity": perplexity(loss), "loss": loss},
        pd.DataFrame(rows, index=[record.index for record in records]),
        units=prompt_units(records),
    )


class SftObjective(StageObjective):
    fast_paths = frozenset({"used-rows", "last-layer", "packed", "layers", "graphs"})

    def __init__(self, setup: Setup) -> None:
        self.setup, self.pad = setup, setup.dialogue.tokenizer.pad_token_id
        self.train, self.held = (
            setup.encode([(record.prompt, record.reply or "") for record in part]) for part in (setup.train, setup.held)
        )
        self.lengths, self.eval_rows = lengths_of(self.train), len(self.held)
        self.model = setup.trainable(load_actor, "sft", setup.start)
        self.scorer = TokenScorer(without_wrapper(self.model))
        self.forgetting: Forgetting = setup.forgetting(self.model)
        self._longest = max(int(self.lengths.max()), self.forgetting.longest)
        if setup.options.replay:  # The number of rows then varies.
            self.fast_paths -= {"graphs"}

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        batch = pack([self.train[row] for row in rows], self.pad)
        batch = self.forgetting.with_replay(batch, (self.setup.options.seed, step, int(rows[0])))
        batch = self.layout.arrange(batch, self.pad, self._longest)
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

    def named(self, metrics: Metrics) -> Metrics:
        return {SFT.headline: metrics["perplexity"]}

    @property
    def measures(self) -> Measures:
        return {SFT.headline: PERPLEXITY}

    def headlines(self, metrics: Metrics) -> list[Headline]:
        return [Headline(SFT.headline, len(self.held), called="perplexity of replies")]

    def baselines(self, before: Metrics) -> list[Baseline]:
        return [Baseline.before(SFT.headline, self.named(before))]

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        save(self.model, self.setup.dialogue, models / "sft", "actor", weights)
