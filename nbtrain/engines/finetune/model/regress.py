import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification

from nbtrain.core.text import figure
from nbtrain.engines.finetune.data.rows import numbers_of
from nbtrain.engines.finetune.model.task import SHOWN_ROWS, Examples, Task, with_row_names
from nbtrain.training.layout import Batch, model_inputs
from nbtrain.training.progress import Evaluation
from nbtrain.training.reporter import Reporter, panel_table
from nbtrain.training.sharding import gathered


class Regress(Task):
    """Trains on standardised targets, so that one learning rate suits stars and house prices alike."""

    auto_class = AutoModelForSequenceClassification
    fast_paths = ("last-layer",)

    def configure(self, config: Any) -> None:
        config.id2label, config.label2id = {0: self.spec.label}, {self.spec.label: 0}
        config.problem_type = "regression"
        config.pad_token_id = self.tokenizer.pad_token_id

    def targets(self, column: pd.Series) -> np.ndarray:
        return numbers_of(column)

    def batch(self, examples: Examples, rows: np.ndarray, salt: Sequence[int]) -> tuple[Batch, float]:
        standard = (examples.targets[rows] - self.spec.target_mean) / self.spec.target_spread
        return self.inputs(examples, rows) | {"labels": torch.from_numpy(standard).float()}, len(rows)

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return (model(**model_inputs(batch)).logits[:, 0].float() - batch["labels"]).square().sum()

    def infer(self, examples: Examples, rows: np.ndarray) -> Sequence[Any]:
        output, vectors = self.forward(examples, rows)
        values = output.logits[:, 0].float().cpu().double().numpy() * self.spec.target_spread + self.spec.target_mean
        return list(zip(values, vectors, strict=True))

    def evaluate_outputs(self, examples: Examples, outputs: list[Any]) -> Evaluation:
        predicted, truth = pd.Series([value for value, _ in outputs]), pd.Series(examples.targets)
        error = predicted.to_numpy() - truth.to_numpy()
        with warnings.catch_warnings(action="ignore"):
            metrics = {
                "rmse": np.sqrt(np.mean(error**2)),
                "pearson": predicted.corr(truth),
                "spearman": predicted.rank().corr(truth.rank()),
                "mae": np.mean(abs(error)),
                "loss": np.mean(error**2) / (self.spec.loss_scale or self.spec.target_spread) ** 2,
            }
        predictions = self.beside_texts(examples, pd.DataFrame({"prediction": predicted, "score": abs(error)}))
        return Evaluation(
            {name: float(value) for name, value in metrics.items()}, predictions.assign(truth=examples.targets)
        )

    def sample_tables(
        self, examples: Examples, outputs: list[Any], evaluation: Evaluation, report: Reporter
    ) -> list[dict[str, Any]]:
        assert evaluation.predictions is not None
        worst = evaluation.predictions.sort_values("score", ascending=False).head(SHOWN_ROWS)
        return [panel_table("Largest errors", with_row_names(worst.rename(columns={"score": "error"})))]

    def verdict(
        self, train: Examples, held: Examples, metrics: dict[str, Any], before: dict[str, Any]
    ) -> tuple[dict[str, float], str]:
        baseline = float(np.sqrt(np.mean((held.targets - train.targets.mean()) ** 2)))
        return {
            "baseline_rmse": baseline
        }, f"rmse {figure(metrics['rmse'])}; always guessing the mean gives {figure(baseline)}"

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        outputs = self.run_alone(self.examples(frame, labelled=False), self.infer)
        return pd.DataFrame({"prediction": [value for value, _ in outputs]})

    def map_colours(self, examples: Examples) -> dict[str, Any]:
        return {"classes": None, "values": examples.targets}

    def standardise(self, model: Any) -> None:
        """Before training: make a last layer that speaks the user's units speak standard ones."""
        name, layer = _last_layer(model)
        if layer.bias is None:  # Nothing could carry the mean in the exported model.
            spread = float(np.hypot(self.spec.target_mean, self.spec.target_spread))
            self.spec = dataclasses.replace(self.spec, target_mean=0.0, target_spread=spread)
        if name not in getattr(model, "new_modules", [name]):
            _rescale(layer, 1 / self.spec.target_spread, -self.spec.target_mean / self.spec.target_spread)

    def fold_scale(self, model: Any) -> None:
        """After training: make the last layer speak the user's units, so that the model needs nothing of ours."""
        spec = self.spec
        _rescale(_last_layer(model)[1], spec.target_spread, spec.target_mean)
        self.spec = dataclasses.replace(
            spec, target_mean=0.0, target_spread=1.0, loss_scale=spec.loss_scale or spec.target_spread
        )


def _last_layer(model: Any) -> tuple[str, Any]:
    return [
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer.out_features == 1
    ][-1]


@torch.no_grad()
def _rescale(layer: Any, factor: float, shift: float) -> None:
    with gathered(*layer.parameters()):
        layer.weight *= factor
        if layer.bias is not None:
            layer.bias.mul_(factor).add_(shift)
