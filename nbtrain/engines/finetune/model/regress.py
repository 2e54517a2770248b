import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.errors import InputError
from nbtrain.core.text import figure
from nbtrain.engines.finetune.data.targets import numbers_of
from nbtrain.engines.finetune.model.task import SHOWN_ROWS, Examples, with_row_names
from nbtrain.engines.finetune.model.whole_text import WholeText
from nbtrain.engines.finetune.scores import Scored, Tally
from nbtrain.training.layout import Batch
from nbtrain.training.reporter import Reporter, panel_table
from nbtrain.training.sharding import gathered


class Regress(WholeText):
    """Trains on standardised targets, so that one learning rate suits stars and house prices alike."""

    def configure(self, config: Any) -> None:
        super().configure(config)
        config.id2label, config.label2id = {0: self.spec.label}, {self.spec.label: 0}
        config.problem_type = "regression"

    def targets(self, frame: pd.DataFrame) -> np.ndarray:
        return numbers_of(frame[self.spec.label])

    def label_tensor(self, targets: np.ndarray) -> torch.Tensor:
        return torch.from_numpy((targets - self.spec.target_mean) / self.spec.target_spread).float()

    def losses(self, logits: torch.Tensor, labels: torch.Tensor, batch: Batch) -> torch.Tensor:
        return (logits[:, 0] - labels).square()

    def for_own_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._in_units(logits[:, 0]), self._in_units(labels)

    def doubt(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return (logits[:, 0] - labels).abs(), self._in_units(logits[:, 0])

    def read(self, logits: torch.Tensor, targets: np.ndarray | None) -> Tally:
        return {"predicted": self._in_units(logits[:, 0]).numpy()} | ({} if targets is None else {"truth": targets})

    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame:
        results = {"prediction": tally["predicted"], "score": abs(tally["predicted"] - tally["truth"])}
        return self.beside_texts(examples, tally["truth"], pd.DataFrame(results))

    def sample_tables(self, examples: Examples, scored: Scored, report: Reporter) -> list[dict[str, Any]]:
        assert scored.predictions is not None
        worst = scored.predictions.sort_values("score", ascending=False).head(SHOWN_ROWS)
        return [panel_table("Largest errors", with_row_names(worst.rename(columns={"score": "error"})))]

    def baseline(self, train: Examples, held: Examples, before: dict[str, Any]) -> dict[str, tuple[float, str]]:
        rmse = float(np.sqrt(np.mean((held.targets - train.targets.mean()) ** 2)))
        return {"baseline_rmse": (rmse, "always guessing the mean gives")}

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"prediction": self.tally_of(frame)["predicted"]})

    def shown(self, texts: list[str], result: pd.Series) -> dict[str, Any]:
        return {"headline": f"{result['prediction']:.4g}"}

    def _in_units(self, standard: torch.Tensor) -> torch.Tensor:
        return standard * self.spec.target_spread + self.spec.target_mean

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

    def require_room_in(self, dtype: torch.dtype) -> None:
        """After `fold_scale`. A narrow output would round away the differences between large predictions."""
        bias, spread, limits = _last_layer(self.model)[1].bias, self.spec.loss_scale, torch.finfo(dtype)
        usual = 0.0 if bias is None else abs(bias.item())
        if spread and limits.bits == 16 and (usual * limits.eps > 0.05 * spread or usual + 4 * spread > limits.max):
            raise InputError(
                f"This model predicts about {figure(usual)} ± {figure(spread)}, which 16 bits cannot hold closely "
                'enough. Leave out dtype, or for a small file use format="onnx" with quantization="int8".'
            )

    def fold_scale(self, model: Any) -> None:
        """After training: make the last layer speak the user's units, so that the model needs nothing of ours."""
        spec = self.spec
        if (spec.target_spread, spec.target_mean) != (1, 0):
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
