from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.engines.finetune import class_tables, decisions
from nbtrain.engines.finetune.data.label_sets import label_matrix, label_sets
from nbtrain.engines.finetune.data.targets import PROBABILITY_COLUMNS
from nbtrain.engines.finetune.model.task import SHOWN_ROWS, Examples, with_row_names
from nbtrain.engines.finetune.model.whole_text import WholeText, with_best
from nbtrain.engines.finetune.scores import Scored, Tally, macro_f1
from nbtrain.training.layout import Batch
from nbtrain.training.reporter import Reporter, panel_table
from nbtrain.training.sharding import gathered


class Multilabel(WholeText):
    """A yes or a no for each label, each with its own threshold."""

    def configure(self, config: Any) -> None:
        super().configure(config)
        config.problem_type = "multi_label_classification"

    @torch.no_grad()
    def start(self, model: Any, train: Examples) -> None:
        """A new head begins at each label's frequency, or its first hundreds of steps would go on learning that."""
        name, layer = self.output_layer(model)
        if layer.bias is not None and name in getattr(model, "new_modules", [name]):
            shares = (train.targets.sum(0) + 0.5) / (len(train.targets) + 1)
            with gathered(layer.bias):
                odds = torch.from_numpy(np.log(shares / (1 - shares))).to(layer.bias)
                is_kept = getattr(model, "kept_outputs", None)
                layer.bias.copy_(odds if is_kept is None else layer.bias.where(is_kept, odds))

    def targets(self, frame: pd.DataFrame) -> np.ndarray:
        return label_matrix(label_sets(frame, self.spec), self.spec.labels)[0]

    def label_tensor(self, targets: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(targets).float()

    def losses(self, logits: torch.Tensor, labels: torch.Tensor, batch: Batch) -> torch.Tensor:
        smoothed = labels * (1 - self.label_smoothing) + self.label_smoothing / 2
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, smoothed, reduction="none").mean(1)

    def doubt(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The chance that the least likely of a row's yeses and noes is wrong, and which one that is."""
        doubt, label = (logits.sigmoid() - labels).abs().max(-1)
        return doubt, label

    def read(self, logits: torch.Tensor, targets: np.ndarray | None) -> Tally:
        kept = {"probabilities": logits.sigmoid().float().numpy()}
        if targets is None:
            return kept
        losses = torch.nn.functional.softplus(logits) - logits * self.label_tensor(targets)
        return kept | {"truth": targets, "loss": losses.mean(1).numpy()}

    def tally(self, examples: Examples, outputs: list[Any]) -> Tally:
        tally = super().tally(examples, outputs)
        if examples.targets is not None:
            tally["unseen"] = label_matrix(label_sets(examples.frame, self.spec), self.spec.labels)[1]
        return tally

    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame:
        labels, truth = self.spec.labels, self._lists(tally["truth"])
        for row in np.flatnonzero(tally["unseen"]).tolist():
            written = pd.Series(label_sets(examples.frame.iloc[[row]], self.spec)[0], dtype=object)
            truth[row] += written[labels.ids(written) < 0].tolist()
        results = self._results(tally["probabilities"], decisions.chosen_labels(tally["probabilities"], self.spec))
        return self.beside_texts(
            examples, truth, results if len(labels) <= PROBABILITY_COLUMNS else results.iloc[:, :2]
        )

    def sample_tables(self, examples: Examples, scored: Scored, report: Reporter) -> list[dict[str, Any]]:
        assert scored.predictions is not None
        worst = scored.predictions.loc[:, :"prediction"].iloc[np.argsort(-scored.tally["loss"])[:SHOWN_ROWS]]
        joined = {name: [", ".join(map(str, row)) for row in worst[name]] for name in ("truth", "prediction")}
        return [
            class_tables.weakest(class_tables.by_class(self.spec, scored.tally)),
            panel_table("Worst-scored evaluation rows", with_row_names(worst.assign(**joined))),
        ]

    def baseline(self, train: Examples, held: Examples, before: dict[str, Any]) -> dict[str, tuple[float, str]]:
        """Saying yes to everything is the best macro F1 that one fixed answer can get."""
        true = held.targets.sum(0)
        f1 = macro_f1(true, true, np.full(len(true), len(held.targets)))
        return {"baseline_f1": (f1, "giving every row every label gives")}

    def predict(self, frame: pd.DataFrame, threshold: float | None = None, top_k: int | None = None) -> pd.DataFrame:
        probabilities = self.tally_of(frame)["probabilities"]
        chosen = decisions.chosen_labels(probabilities, self.spec) if threshold is None else probabilities >= threshold
        return with_best(self._results(probabilities, chosen), probabilities, self.spec.classes, top_k)

    def shown(self, texts: list[str], result: pd.Series) -> dict[str, Any]:
        headline = ", ".join(map(str, result["prediction"])) or "No label"
        return {"headline": headline, "bars": [class_tables.likeliest(result)]}

    def map_colours(self, examples: Examples) -> dict[str, Any]:
        """By each row's rarest label."""
        rarity = examples.targets / examples.targets.sum(0).clip(1)
        return {"classes": self.spec.labels.names, "values": np.where(rarity.any(axis=1), rarity.argmax(1), -1)}

    def _lists(self, chosen: np.ndarray) -> list[list[Any]]:
        return [self.spec.labels.take(np.flatnonzero(row)) for row in chosen]

    def _results(self, probabilities: np.ndarray, chosen: np.ndarray) -> pd.DataFrame:
        """`score` is the probability of the least likely of a row's yeses and noes."""
        probabilities = probabilities.astype(float)
        each = {f"p_{name}": column for name, column in zip(self.spec.labels.names, probabilities.T, strict=True)}
        score = np.where(chosen, probabilities, 1 - probabilities).min(1)
        return pd.DataFrame({"prediction": self._lists(chosen), "score": score} | each)
