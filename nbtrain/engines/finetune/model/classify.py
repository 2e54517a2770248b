from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification

from nbtrain.data.labels import UNKNOWN
from nbtrain.engines.finetune.data.rows import PROBABILITY_COLUMNS
from nbtrain.engines.finetune.model.task import SHOWN_ROWS, Examples, Task, with_row_names
from nbtrain.training.layout import Batch, model_inputs
from nbtrain.training.metrics import classification_metrics, confusion_table
from nbtrain.training.progress import Evaluation
from nbtrain.training.reporter import Reporter, panel_table


class _Guesses(NamedTuple):
    predicted: np.ndarray
    score: np.ndarray
    of_truth: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def of(cls, outputs: list[Any]) -> "_Guesses":
        return cls(*map(np.array, zip(*(guess for guess, _ in outputs), strict=True)))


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
        probabilities = output.logits.float().cpu().double().softmax(-1).numpy()
        truth = np.full(len(rows), UNKNOWN) if examples.targets is None else examples.targets[rows]
        of_truth = np.where(truth == UNKNOWN, 0, probabilities[np.arange(len(rows)), truth])
        # With many classes, the probabilities of all evaluation rows would take gigabytes.
        is_kept = examples.targets is None or len(self.spec.classes) <= PROBABILITY_COLUMNS
        kept = probabilities if is_kept else np.empty((len(rows), 0))
        guesses = zip(probabilities.argmax(1), probabilities.max(1), of_truth, kept, strict=True)
        return list(zip(guesses, vectors, strict=True))

    def evaluate_outputs(self, examples: Examples, outputs: list[Any]) -> Evaluation:
        guesses = _Guesses.of(outputs)
        metrics = classification_metrics(
            examples.targets, guesses.predicted, guesses.of_truth, self.spec.positive, guesses.probabilities
        )
        predictions = self.beside_texts(examples, self._results(guesses))
        # In the training spelling, so that truth == prediction means what it says.
        given = zip(examples.targets, predictions["truth"], strict=True)
        predictions["truth"] = [truth if number == UNKNOWN else self.spec.classes[number] for number, truth in given]
        return Evaluation(metrics, predictions)

    def sample_tables(
        self, examples: Examples, outputs: list[Any], evaluation: Evaluation, report: Reporter
    ) -> list[dict[str, Any]]:
        assert evaluation.predictions is not None
        guesses = _Guesses.of(outputs)
        worst = evaluation.predictions.loc[:, :"score"].iloc[np.argsort(guesses.of_truth, kind="stable")[:SHOWN_ROWS]]
        return [
            confusion_table(examples.targets, guesses.predicted, self.spec.labels.names, report),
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
        return self._results(_Guesses.of(self.run_alone(self.examples(frame, labelled=False), self.infer)))

    def map_colours(self, examples: Examples) -> dict[str, Any]:
        return {"classes": self.spec.labels.names, "values": examples.targets}

    def _results(self, guesses: _Guesses) -> pd.DataFrame:
        labels = self.spec.labels
        each = {f"p_{name}": column for name, column in zip(labels.names, guesses.probabilities.T, strict=False)}
        return pd.DataFrame({"prediction": labels.take(guesses.predicted), "score": guesses.score} | each)
