from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification

from nbtrain.data.labels import UNKNOWN
from nbtrain.engines.finetune.model.task import SHOWN_ROWS, Examples, Task, with_row_names
from nbtrain.training.layout import Batch, model_inputs
from nbtrain.training.metrics import classification_metrics, confusion_table
from nbtrain.training.progress import Evaluation
from nbtrain.training.reporter import Reporter, panel_table


class Classify(Task):
    auto_class = AutoModelForSequenceClassification
    fast_paths = ("last-layer",)

    def configure(self, config: Any) -> None:
        super().configure(config)
        config.problem_type = "single_label_classification"
        config.pad_token_id = self.tokenizer.pad_token_id

    def targets(self, column: pd.Series) -> np.ndarray:
        return self.spec.labels.ids(column)

    def batch(self, examples: Examples, rows: np.ndarray, salt: Sequence[int]) -> tuple[Batch, float]:
        labels = examples.targets[rows]
        batch = self.inputs(examples, rows) | {"labels": torch.from_numpy(labels)}
        if self.class_weights is None:
            return batch, len(rows)
        return batch | {"class_weights": torch.from_numpy(self.class_weights).float()}, self.class_weights[labels].sum()

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        logits = model(**model_inputs(batch)).logits.float()
        return torch.nn.functional.cross_entropy(
            logits, batch["labels"], batch.get("class_weights"), reduction="sum", label_smoothing=self.label_smoothing
        )

    def infer(self, examples: Examples, rows: np.ndarray) -> Sequence[Any]:
        output, vectors = self.forward(examples, rows)
        return list(zip(output.logits.float().cpu().double().softmax(-1).numpy(), vectors, strict=True))

    def evaluate_outputs(self, examples: Examples, outputs: list[Any]) -> Evaluation:
        probabilities = _probabilities(outputs)
        metrics = classification_metrics(examples.targets, probabilities, self.spec.positive)
        predictions = self.beside_texts(examples, self._results(probabilities))
        # In the training spelling, so that truth == prediction means what it says.
        given = zip(examples.targets, predictions["truth"], strict=True)
        predictions["truth"] = [truth if number == UNKNOWN else self.spec.classes[number] for number, truth in given]
        return Evaluation(metrics, predictions)

    def sample_tables(
        self, examples: Examples, outputs: list[Any], evaluation: Evaluation, report: Reporter
    ) -> list[dict[str, Any]]:
        assert evaluation.predictions is not None
        probabilities, truth = _probabilities(outputs), examples.targets
        of_truth = np.where(truth == UNKNOWN, 0, probabilities[np.arange(len(truth)), truth])
        worst = evaluation.predictions.loc[:, :"score"].iloc[np.argsort(of_truth, kind="stable")[:SHOWN_ROWS]]
        return [
            confusion_table(truth, probabilities.argmax(1), self.spec.labels.names, report),
            panel_table(
                "Worst-scored evaluation rows", with_row_names(worst.astype({"truth": str, "prediction": str}))
            ),
        ]

    def verdict(
        self, train: Examples, held: Examples, metrics: dict[str, Any], before: dict[str, Any]
    ) -> tuple[dict[str, float], str]:
        baseline = float((held.targets == np.bincount(train.targets).argmax()).mean())
        sentence = f"accuracy {metrics['accuracy']:.3f}; always guessing the commonest label gives {baseline:.3f}"
        return {"baseline_accuracy": baseline}, sentence

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        return self._results(_probabilities(self.run_alone(self.examples(frame, labelled=False), self.infer)))

    def map_colours(self, examples: Examples) -> dict[str, Any]:
        return {"classes": self.spec.labels.names, "values": examples.targets}

    def _results(self, probabilities: np.ndarray) -> pd.DataFrame:
        labels = self.spec.labels
        results = {"prediction": labels.take(probabilities.argmax(1)), "score": probabilities.max(1)}
        return pd.DataFrame(
            results | {f"p_{name}": probabilities[:, number] for number, name in enumerate(labels.names)}
        )


def _probabilities(outputs: list[Any]) -> np.ndarray:
    return np.stack([probabilities for probabilities, _ in outputs])
