from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.data.labels import UNKNOWN
from nbtrain.engines.finetune import class_tables, decisions
from nbtrain.engines.finetune.data.targets import PROBABILITY_COLUMNS
from nbtrain.engines.finetune.model.task import SHOWN_ROWS, Examples, with_row_names
from nbtrain.engines.finetune.model.whole_text import WholeText, with_best
from nbtrain.engines.finetune.scores import Scored, Tally
from nbtrain.training.layout import Batch
from nbtrain.training.reporter import Reporter, panel_table


class Classify(WholeText):
    def configure(self, config: Any) -> None:
        super().configure(config)
        config.problem_type = "single_label_classification"

    def targets(self, frame: pd.DataFrame) -> np.ndarray:
        return self.spec.labels.ids(frame[self.spec.label])

    def label_tensor(self, targets: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(targets)

    def losses(self, logits: torch.Tensor, labels: torch.Tensor, batch: Batch) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(
            logits, labels, batch.get("class_weights"), reduction="none", label_smoothing=self.label_smoothing
        )

    def doubt(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Above a half where another class is likelier than the given one."""
        probabilities = logits.softmax(-1)
        is_given = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
        of_rival, rival = probabilities.masked_fill(is_given, -1).max(-1)
        return (1 + of_rival - (probabilities * is_given).sum(-1)) / 2, rival

    def read(self, logits: torch.Tensor, targets: np.ndarray | None) -> Tally:
        probabilities, top = logits.softmax(-1).numpy(), logits.topk(min(decisions.RIVALS, logits.shape[1])).values
        kept = {
            "predicted": probabilities.argmax(1),
            "score": probabilities.max(1),
            "gaps": (top - top[:, :1]).float().numpy(),
        }
        # With many classes, the probabilities of all evaluation rows would take gigabytes.
        if targets is None or len(self.spec.classes) <= PROBABILITY_COLUMNS:
            kept["probabilities"] = probabilities
        if targets is None:
            return kept
        of_truth = np.where(targets == UNKNOWN, 0, probabilities[np.arange(len(targets)), targets])
        return kept | {"truth": targets, "of_truth": of_truth, "of_positive": probabilities[:, self.spec.positive or 0]}

    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame:
        # In the training spelling, so that truth == prediction means what it says.
        given = zip(tally["truth"], examples.frame[self.spec.label], strict=True)
        truth = [cell if number == UNKNOWN else self.spec.classes[number] for number, cell in given]
        return self.beside_texts(examples, truth, self._results(tally))

    def sample_tables(self, examples: Examples, scored: Scored, report: Reporter) -> list[dict[str, Any]]:
        assert scored.predictions is not None
        rows = np.argsort(scored.tally["of_truth"], kind="stable")[:SHOWN_ROWS]
        worst = scored.predictions.loc[:, :"score"].iloc[rows].astype({"truth": str, "prediction": str})
        return [
            class_tables.confusion(self.spec, scored.tally, report),
            panel_table("Worst-scored evaluation rows", with_row_names(worst)),
        ]

    def baseline(self, train: Examples, held: Examples, before: dict[str, Any]) -> dict[str, tuple[float, str]]:
        accuracy = float((held.targets == np.bincount(train.targets).argmax()).mean())
        return {"baseline_accuracy": (accuracy, "always guessing the commonest label gives")}

    def predict(self, frame: pd.DataFrame, threshold: float | None = None, top_k: int | None = None) -> pd.DataFrame:
        tally = self.tally_of(frame)
        results = with_best(self._results(tally), tally["probabilities"], self.spec.classes, top_k)
        if threshold is not None:
            results["prediction"] = results["prediction"].astype(object).where(results["confidence"] >= threshold, None)
        return results

    def shown(self, texts: list[str], result: pd.Series) -> dict[str, Any]:
        bars = class_tables.likeliest(result)
        sure = f", confidence {result['confidence']:.0%}" if self.spec.calibration else ""
        return {"headline": bars[0][0] + sure, "bars": [bars]}

    def map_colours(self, examples: Examples) -> dict[str, Any]:
        return {"classes": self.spec.labels.names, "values": examples.targets}

    def _results(self, tally: Tally) -> pd.DataFrame:
        labels, probabilities = self.spec.labels, tally.get("probabilities", np.empty((0, 0)))
        each = {f"p_{name}": column for name, column in zip(labels.names, probabilities.T, strict=False)}
        best = {"prediction": labels.take(tally["predicted"]), "score": tally["score"]}
        return pd.DataFrame(best | each | {"confidence": decisions.confidence(self.spec, tally)})
