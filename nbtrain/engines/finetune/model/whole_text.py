"""What classifiers and regressors share: one vector of logits for a row, row weights, and the user's own loss."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification

from nbtrain.core.errors import InputError
from nbtrain.engines.finetune.model.task import Examples, Task
from nbtrain.engines.finetune.scores import Tally
from nbtrain.training.layout import Batch, model_inputs


class WholeText(Task):
    auto_class = AutoModelForSequenceClassification
    fast_paths = ("last-layer",)
    own_loss: Callable[[torch.Tensor, torch.Tensor], Any] | None = None
    on_doubt: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None] | None = None
    """Is given each training batch's rows, with what `doubt` says of them."""

    @abstractmethod
    def label_tensor(self, targets: np.ndarray) -> torch.Tensor: ...

    @abstractmethod
    def losses(self, logits: torch.Tensor, labels: torch.Tensor, batch: Batch) -> torch.Tensor:
        """One for each row."""

    @abstractmethod
    def doubt(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """How much the model disagrees with each row's label, and a number that says what it would put instead."""

    @abstractmethod
    def read(self, logits: torch.Tensor, targets: np.ndarray | None) -> Tally:
        """What is kept of some rows' logits."""

    def for_own_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return logits, labels

    def configure(self, config: Any) -> None:
        super().configure(config)
        config.pad_token_id = self.tokenizer.pad_token_id

    def batch(self, examples: Examples, rows: np.ndarray, salt: Sequence[int]) -> tuple[Batch, float]:
        # Flat, since a layout pads whatever has the shape of the tokens.
        labels = self.label_tensor(examples.targets[rows]).flatten()
        batch = self.inputs(examples, rows) | {"labels": labels, "rows": torch.from_numpy(rows.astype(np.int64))}
        weights = np.ones(len(rows)) if examples.weights is None else examples.weights[rows]
        if examples.weights is not None:
            batch["weights"] = torch.from_numpy(weights).float()
        if self.class_weights is not None:
            batch["class_weights"] = torch.from_numpy(self.class_weights).float()
            weights = weights * self.class_weights[examples.targets[rows]]
        return batch, float(weights.sum())

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        logits = model(**model_inputs(batch)).logits.float()
        labels = batch["labels"].view_as(logits) if self.spec.task == "multilabel" else batch["labels"]
        if self.on_doubt and model.training:
            self.on_doubt(batch["rows"], *self.doubt(logits.detach(), labels))
        losses = self._own_losses(logits, labels, batch) if self.own_loss else self.losses(logits, labels, batch)
        return (losses * batch["weights"] if "weights" in batch else losses).sum()

    def infer(self, examples: Examples, rows: np.ndarray) -> Sequence[Any]:
        output, vectors = self.forward(examples, rows)
        logits = output.logits.float().cpu().double()
        targets = None if examples.targets is None else examples.targets[rows]
        kept = self.read(logits, targets)
        if targets is not None:
            doubt, instead = self.doubt(logits, self.label_tensor(targets))
            kept |= {"doubt": doubt.numpy(), "instead": instead.numpy()}
        return [({name: values[row] for name, values in kept.items()}, vectors[row]) for row in range(len(rows))]

    def tally(self, examples: Examples, outputs: list[Any]) -> Tally:
        return {name: np.array([kept[name] for kept, _ in outputs]) for name in outputs[0][0]}

    def vectors(self, examples: Examples, outputs: list[Any]) -> list[np.ndarray]:
        return [vector for _, vector in outputs]

    def tally_of(self, frame: pd.DataFrame) -> Tally:
        examples = self.examples(frame, labelled=False)
        return self.tally(examples, self.run_alone(examples, self.infer))

    def _own_losses(self, logits: torch.Tensor, labels: torch.Tensor, batch: Batch) -> torch.Tensor:
        assert self.own_loss
        given = self.for_own_loss(logits, labels)
        losses = self.own_loss(*given)
        if (
            not torch.is_tensor(losses)
            or losses.shape[:1] != logits.shape[:1]
            or losses.shape[1:] not in ((), given[0].shape[1:], (1,))
        ):
            got = f"the shape {tuple(losses.shape)}" if torch.is_tensor(losses) else f"a {type(losses).__name__}"
            raise InputError(
                f"--loss must return a tensor with a loss for each row, and for logits of shape "
                f'{tuple(given[0].shape)} it gave {got}. With torch\'s own losses, pass reduction="none".'
            )
        if torch.is_grad_enabled() and not losses.requires_grad:
            raise InputError("--loss returns a tensor with no gradient. Compute it from the logits, with torch alone.")
        losses = losses.reshape(len(logits), -1).mean(1)
        return losses * batch["class_weights"][labels] if "class_weights" in batch else losses


def with_best(results: pd.DataFrame, probabilities: np.ndarray, classes: list[Any], top_k: int | None) -> pd.DataFrame:
    if top_k is None:
        return results
    order = np.argsort(-probabilities, axis=1, kind="stable")[:, :top_k]
    best = {
        "top_labels": [[classes[number] for number in row] for row in order],
        "top_scores": np.take_along_axis(probabilities, order, 1).tolist(),
    }
    return pd.concat([results, pd.DataFrame(best)], axis=1)
