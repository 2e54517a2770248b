"""Direct preference optimisation. The reference's log-probabilities are computed once, so it needs no memory."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtrain.core.files import read_json, write_json
from nbtrain.engines.rlhf.model import sum_by_reply
from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.engines.rlhf.setup import Setup, load_actor, save
from nbtrain.engines.rlhf.stages import DPO
from nbtrain.engines.rlhf.train.pairs import PairObjective, Pairs
from nbtrain.engines.rlhf.views import held_out_replies, report_answers
from nbtrain.models.lora import without_wrapper
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics
from nbtrain.training.layout import AS_THEY_COME, Batch, Layout, model_inputs
from nbtrain.training.losses import TokenScorer
from nbtrain.training.objective import on_device
from nbtrain.training.ranks import map_rows


def train(options: RlhfOptions, context: Context) -> Metrics:
    return DpoObjective(Setup(options, context, DPO)).run()


class DpoObjective(PairObjective):
    def __init__(self, setup: Setup) -> None:
        model = setup.trainable(load_actor, "actor", setup.start)
        super().__init__(setup, model, setup.encode, setup.dialogue.tokenizer.pad_token_id)
        self.scorer, self.forgetting = TokenScorer(without_wrapper(self.model)), setup.forgetting(self.model)
        self._path = setup.context.folder / "reference.json"
        self._reference: dict[str, np.ndarray] = {
            name: np.array(values) for name, values in read_json(self._path, {}).items()
        }

    def batch_of(self, pairs: Pairs, rows: np.ndarray, layout: Layout = AS_THEY_COME) -> Batch:
        reference = self._reference["train" if pairs is self.train else "held"][rows].T.ravel()
        return pairs.batch(rows, layout) | {"reference": torch.from_numpy(reference).float()}

    def scores(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.setup.options.dpo_beta * (self._log_probabilities(model, batch) - batch["reference"])

    def evaluate(self, step: int) -> Evaluation:
        if step == 0:  # The model is still the reference.
            self._remember_reference()
            self.setup.context.report.progress("Evaluating")
        with self.autocast():
            evaluation = super().evaluate(step)
        if math.isfinite(evaluation.metrics["loss"]):
            report_answers(self.setup, self.model, step)
            evaluation.compared = held_out_replies(self.setup, self.model)
        return evaluation

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        save(self.model, self.setup.dialogue, models / "actor", "actor", weights)

    def _log_probabilities(self, model: Any, batch: Batch) -> torch.Tensor:
        log_p = self.scorer.log_probabilities(model, model_inputs(batch), batch["labels"], places=batch["places"])[0]
        return sum_by_reply(log_p, batch)

    def _remember_reference(self) -> None:
        context = self.setup.context
        for name, pairs in (("train", self.train), ("held", self.held)):

            def work(rows: np.ndarray, pairs: Pairs = pairs) -> list[list[float]]:
                with self.autocast():
                    return list(
                        self._log_probabilities(self.model, on_device(pairs.batch(rows), self.model.device))
                        .view(2, -1)
                        .T.tolist()
                    )

            self._reference[name] = np.array(
                map_rows(pairs.batches(), work, context, phase="Scoring with the reference")
            )
        if context.is_main:
            write_json(self._path, {name: values.tolist() for name, values in self._reference.items()}, indent=None)
