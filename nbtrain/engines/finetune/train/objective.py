"""Fine-tuning as an objective for the training loop, with the views that it reports at each evaluation."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtrain.core.text import shortened
from nbtrain.data.splits import sample_positions
from nbtrain.engines.finetune.model.loading import save_task
from nbtrain.engines.finetune.model.task import Examples, Task
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.models.attention import most_tokens, self_attention
from nbtrain.training.context import Context
from nbtrain.training.layout import Batch
from nbtrain.training.objective import Objective
from nbtrain.training.progress import Evaluation
from nbtrain.training.projection import MOST_POINTS, project
from nbtrain.training.ranks import map_rows

_ATTENTION_EXAMPLES, _ATTENTION_TOKENS = 2, 24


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
            report.samples(step, task.sample_tables(held, outputs, evaluation, report))
            self._report_attention(step)
            if self.context.is_main and (colours := task.map_colours(held)):
                self._report_map(step, colours, outputs)
        return evaluation

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        save_task(self.task, models / "model", weights)

    def _report_attention(self, step: int) -> None:
        """The same rows each time: those that come nearest to filling the view."""
        most, tokens = most_tokens(self.model.config, _ATTENTION_TOKENS), self.held.tokens
        rows = np.argsort(np.abs(tokens.lengths - (most - 4)), kind="stable")[:_ATTENTION_EXAMPLES]
        examples = [
            self_attention(
                self.model,
                self.task.tokenizer,
                {name: tokens.row(row, name)[:most].tolist() for name in self.held.fields},
            )
            for row in rows
        ]
        if shown := [example for example in examples if example]:
            self.context.report.attention(step, shown)

    def _report_map(self, step: int, colours: dict[str, Any], outputs: list[Any]) -> None:
        rows = sample_positions(len(outputs), MOST_POINTS, self.seed)
        if "points" not in self.state:
            texts = self.held.frame[self.task.spec.text].iloc[rows].to_numpy().tolist()
            points = {"rows": rows, "texts": [shortened(" | ".join(map(str, row)), 160) for row in texts]}
            self.state["points"] = self.context.report.document(points | colours | {"values": colours["values"][rows]})
        previous = self.state.get("places")
        places = project(np.stack([outputs[row][1] for row in rows]), previous and np.array(previous))
        self.state["places"] = places.round(2).tolist()
        self.context.report.embeddings(step, self.state["points"], places)
