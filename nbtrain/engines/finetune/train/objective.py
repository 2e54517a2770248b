"""Fine-tuning as an objective for the training loop."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtrain.engines.finetune import views
from nbtrain.engines.finetune.model.loading import save_task
from nbtrain.engines.finetune.model.task import Examples, Task
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.training.context import Context
from nbtrain.training.layout import Batch
from nbtrain.training.objective import Objective
from nbtrain.training.progress import Evaluation
from nbtrain.training.ranks import map_rows


class FinetuneObjective(Objective):
    def __init__(self, task: Task, train: Examples, held: Examples, options: FinetuneOptions, context: Context) -> None:
        assert options.best_by
        self.task, self.train, self.held, self.context, self.seed = task, train, held, context, options.seed
        self.model, self.lengths, self.best_by = task.model, train.tokens.lengths, options.best_by
        self.eval_rows, self._longest = len(held.tokens.lengths), int(self.lengths.max())
        self.fast_paths = frozenset({"used-rows", "layers", "graphs", *task.fast_paths})

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        batch, weight = self.task.batch(self.train, rows, (self.seed, step + 1))
        batch = self.layout.arrange(batch, self.task.tokenizer.pad_token_id, self._longest)
        return (self.layout.with_places(batch) if self.task.predicts_tokens else batch), weight

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.task.summed_loss(model, batch)

    def evaluate(self, step: int) -> Evaluation:
        task, held, report = self.task, self.held, self.context.report
        outputs = map_rows(task.inference_batches(held), lambda rows: task.infer(held, rows), self.context)
        evaluation = task.evaluate_outputs(held, outputs)
        if np.isfinite(evaluation.metrics["loss"]):
            with report.view("Samples"):
                report.samples(step, task.sample_tables(held, outputs, evaluation, report))
            with report.view("Attention"):
                views.report_attention(task, held, step, report)
            if self.context.is_main and (colours := task.map_colours(held)):
                with report.view("Embeddings"):
                    views.report_map(task, held, step, report, self.seed, self.state, colours, outputs)
        return evaluation

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        save_task(self.task, models / "model", weights)
