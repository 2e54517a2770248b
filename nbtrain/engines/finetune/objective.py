"""Fine-tuning as an objective for the training loop, with its views."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.text import shortened
from nbtrain.data.split import sample_positions
from nbtrain.engines.finetune.doubts import TrainingDoubts
from nbtrain.engines.finetune.heads.base import Examples, Head
from nbtrain.engines.finetune.heads.whole_text import WholeTextHead
from nbtrain.engines.finetune.model import save_head
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.models.views import affords_views
from nbtrain.training import intervals
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Measures, Metrics
from nbtrain.training.layout import Batch
from nbtrain.training.objective import Objective
from nbtrain.training.progress import LATEST, SAMPLE_LOSS
from nbtrain.training.projection import MOST_POINTS, project
from nbtrain.training.ranks import map_rows
from nbtrain.training.reporter import Reporter
from nbtrain.training.stage import Judged
from nbtrain.training.verdict import Baseline, Headline


class FinetuneObjective(Objective, Judged):
    def __init__(
        self, head: Head, train: Examples, held: Examples, options: FinetuneOptions, context: Context, *, is_held: bool
    ) -> None:
        """Unless `is_held`, the `held` rows are a few training rows, which only feed the views."""
        assert options.best_by and options.lr
        self.head, self.train, self.held, self.context, self.seed = head, train, held, context, options.seed
        self.model, self.lengths, self._is_held = head.model, head.lengths(train), is_held
        # A fold's rows must not choose the model that predicts them.
        self.best_by = options.best_by if options.holds_out else LATEST
        self.eval_rows, self._longest = len(held.tokens.lengths), int(self.lengths.max())
        self.evaluation_effort = head.evaluation_effort
        self.fast_paths = frozenset({"used-rows", "layers", "graphs", *head.fast_paths})
        if options.loss or not head.task.splits:  # The one may read the device, and the other has too many shapes.
            self.fast_paths -= {"graphs"}
        self.splits = head.task.splits
        if options.head_lr:
            self.lr_groups = ((list(head.output_layer(head.model)[1].parameters()), options.head_lr / options.lr),)
        self.doubts: TrainingDoubts | None = None
        if isinstance(head, WholeTextHead) and not options.folds:
            self.doubts = TrainingDoubts(len(self.lengths), context)
            head.on_doubt = self.doubts.add
        self._has_own_metric, self._folds = bool(options.metric), options.folds

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        return self.head.training_batch(self.train, rows, (self.seed, step + 1), self.layout, self._longest)

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.head.summed_loss(model, batch)

    def metrics(self) -> dict[str, float]:
        if self.doubts:
            self.doubts.collect()
        return {}

    def evaluate(self, step: int) -> Evaluation:
        head, held = self.head, self.held
        outputs = map_rows(head.inference_batches(held), lambda rows: head.infer(held, rows), self.context)
        scored = head.evaluate_outputs(held, outputs, tune=self._is_held)
        if np.isfinite(scored.metrics["loss"]):
            self._show(step, outputs, scored)
        if not self._is_held:
            assert scored.predictions is not None
            return Evaluation({SAMPLE_LOSS: scored.metrics["loss"]}, pd.DataFrame(columns=scored.predictions.columns))
        if self._has_own_metric:
            scored.compared = head.compared(held, partial(map_rows, head.inference_batches(held), context=self.context))
        return scored

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        save_head(self.head, models / "model", weights)

    def save_for_resume(self, folder: Path) -> None:
        if self.doubts:
            self.doubts.save(folder)

    @property
    def measures(self) -> Measures:
        return self.head.task.measures

    def headlines(self, metrics: Metrics) -> list[Headline]:
        task = self.head.task
        if self._is_held:
            return [Headline(task.headline, len(self.held.frame), task.unit)]
        spread = intervals.shown(metrics.get(f"{task.headline}_std"))
        remark = f" out of fold, with a standard deviation of {spread} over {self._folds} folds"
        return [Headline(task.headline, len(self.train.frame), remark=remark)]

    def baselines(self, before: Metrics) -> list[Baseline]:
        return self.head.baseline(self.train, self.held, before)

    def _show(self, step: int, outputs: list[Any], scored: Evaluation) -> None:
        head, held, report = self.head, self.held, self.context.report
        if head.shows_texts and not affords_views(self.model, report, step):
            return
        if self._is_held or head.shows_texts:
            with report.view("Samples"):
                report.samples(step, head.sample_tables(held, scored, report))
        with report.view("Attention"):
            if examples := list(filter(None, head.attention(held, outputs))):
                report.attention(step, examples)
        if self._is_held and self.context.is_main and (colours := head.map_colours(held)):
            with report.view("Embeddings"):
                _report_map(head, held, step, report, self.seed, self.state, colours, head.vectors(held, outputs))


def _report_map(
    head: Head,
    held: Examples,
    step: int,
    report: Reporter,
    seed: int,
    state: dict[str, Any],
    colours: dict[str, Any],
    vectors: list[np.ndarray],
) -> None:
    """Show the embedding view. `state` keeps the last places, so that the map moves little between evaluations."""
    rows = sample_positions(len(vectors), MOST_POINTS, seed)
    if "points" not in state:
        texts = held.frame[head.task.text].iloc[rows].to_numpy().tolist()
        points = {"rows": rows, "texts": [shortened(" | ".join(map(str, row)), 160) for row in texts]}
        state["points"] = report.document(points | colours | {"values": colours["values"][rows]})
    previous = state.get("places")
    places = project(np.stack([vectors[row] for row in rows]), previous and np.array(previous))
    state["places"] = places.round(2).tolist()
    report.embeddings(step, state["points"], places)
