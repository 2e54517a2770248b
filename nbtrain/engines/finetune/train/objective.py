"""Fine-tuning as an objective for the training loop."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.engines.finetune import views
from nbtrain.engines.finetune.model.language import Language
from nbtrain.engines.finetune.model.loading import save_task
from nbtrain.engines.finetune.model.task import Examples, Task
from nbtrain.engines.finetune.model.whole_text import WholeText
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.scores import Scored, Tally, save_tally
from nbtrain.engines.finetune.train.doubts import TrainingDoubts
from nbtrain.models.views import affords_views
from nbtrain.training.context import Context
from nbtrain.training.layout import Batch
from nbtrain.training.objective import Objective
from nbtrain.training.own_metrics import pairs_of
from nbtrain.training.progress import LATEST, SAMPLE_LOSS, Evaluation
from nbtrain.training.ranks import map_rows


class FinetuneObjective(Objective):
    def __init__(
        self, task: Task, train: Examples, held: Examples, options: FinetuneOptions, context: Context, *, is_held: bool
    ) -> None:
        """Unless `is_held`, the `held` rows are a few training rows, which only feed the views."""
        assert options.best_by and options.lr
        self.task, self.train, self.held, self.context, self.seed = task, train, held, context, options.seed
        self.model, self.lengths, self._is_held = task.model, task.lengths(train), is_held
        # A fold's rows must not choose the model that predicts them.
        self.best_by = options.best_by if options.holds_out else LATEST
        self.eval_rows, self._longest = len(held.tokens.lengths), int(self.lengths.max())
        self.evaluation_effort = task.evaluation_effort
        self.fast_paths = frozenset({"used-rows", "layers", "graphs", *task.fast_paths})
        if options.loss or task.spec.task == "embed":  # The one may read the device, and the other has too many shapes.
            self.fast_paths -= {"graphs"}
        self.splits = task.spec.task != "embed"  # A row's negatives are the rest of its batch.
        if options.head_lr:
            self.lr_groups = ((list(task.output_layer(task.model)[1].parameters()), options.head_lr / options.lr),)
        self.doubts: TrainingDoubts | None = None
        if isinstance(task, WholeText) and not options.folds:
            self.doubts = TrainingDoubts(len(self.lengths), context)
            task.on_doubt = self.doubts.add
        self._tally: Tally = {}
        self._has_own_metric = bool(options.metric)

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        return self.task.training_batch(self.train, rows, (self.seed, step + 1), self.layout, self._longest)

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.task.summed_loss(model, batch)

    def metrics(self) -> dict[str, float]:
        if self.doubts:
            self.doubts.collect()
        return {}

    def evaluate(self, step: int) -> Evaluation:
        task, held = self.task, self.held
        outputs = map_rows(task.inference_batches(held), lambda rows: task.infer(held, rows), self.context)
        scored = task.evaluate_outputs(held, outputs, tune=self._is_held)
        if np.isfinite(scored.metrics["loss"]):
            self._show(step, outputs, scored)
        if not self._is_held:
            assert scored.predictions is not None
            return Evaluation({SAMPLE_LOSS: scored.metrics["loss"]}, pd.DataFrame(columns=scored.predictions.columns))
        if isinstance(task, Language) and self._has_own_metric:
            guesses = map_rows(task.inference_batches(held), lambda rows: task.guesses(held, rows), self.context)
            scored.compared = pairs_of(*zip(*guesses, strict=True))
        self._tally = scored.tally
        return scored

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        save_task(self.task, models / "model", weights)

    def save_for_resume(self, folder: Path) -> None:
        if self.doubts:
            self.doubts.save(folder)
        if self._tally:  # Beside the predictions, since only the last checkpoint keeps this folder.
            save_tally(self._tally, folder.parent)
            self._tally = {}

    def _show(self, step: int, outputs: list[Any], scored: Scored) -> None:
        task, held, report = self.task, self.held, self.context.report
        if (task.writes or task.predicts_tokens) and not affords_views(self.model, report, step):
            return
        if self._is_held or task.writes:
            with report.view("Samples"):
                report.samples(step, task.sample_tables(held, scored, report))
        with report.view("Attention"):
            if examples := list(filter(None, task.attention(held, outputs))):
                report.attention(step, examples)
        if self._is_held and self.context.is_main and (colours := task.map_colours(held)):
            with report.view("Embeddings"):
                views.report_map(task, held, step, report, self.seed, self.state, colours, task.vectors(held, outputs))
