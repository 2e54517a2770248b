"""What differs from task to task: how rows become tensors, and how outputs become predictions and figures."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch

from nbtrain.engines.finetune.data.encoding import encode_texts
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.training.batching import batches_by_tokens
from nbtrain.training.layout import Batch
from nbtrain.training.objective import on_device
from nbtrain.training.progress import Evaluation
from nbtrain.training.reporter import Reporter
from nbtrain.training.tokens import Encoded, Rows, Tokens, padded

SHOWN_ROWS = 20
_RESULT_COLUMNS = ("truth", "prediction", "score")
_INFERENCE_TOKENS = 4096


@dataclass
class Examples:
    tokens: Rows
    frame: pd.DataFrame
    """The user's rows. Empty for a language model's training data, which stays on disk."""
    targets: Any = None
    fields: tuple[str, ...] = ("input_ids",)
    """Those of the tokens' fields that the model takes."""


class Task(ABC):
    auto_class: ClassVar[Any]
    fast_paths: ClassVar[tuple[str, ...]] = ()
    """Besides those that suit every task."""
    predicts_tokens: ClassVar[bool] = False
    """Whether the head is a vocabulary layer, which is applied only at a batch's `places`."""

    def __init__(self, spec: Spec, tokenizer: Any) -> None:
        self.spec, self.tokenizer = spec, tokenizer
        self.model: Any = None
        self.class_weights: np.ndarray | None = None
        self.label_smoothing = 0.0
        self.check_cancelled: Callable[[], None] = lambda: None

    def configure(self, config: Any) -> None:
        """Shape the head, before the model is loaded."""
        if self.spec.classes:
            config.id2label = dict(enumerate(self.spec.labels.names))
            config.label2id = {name: number for number, name in config.id2label.items()}

    def attach(self, model: Any) -> None:
        self.model = model

    def encode(self, frame: pd.DataFrame) -> Encoded:
        return encode_texts(self.tokenizer, self.spec, frame)

    def examples(self, frame: pd.DataFrame, tokens: Tokens | None = None, *, labelled: bool = True) -> Examples:
        tokens = tokens or Tokens.of(self.encode(frame))
        fields = tuple(name for name in tokens.per_token if name in self.tokenizer.model_input_names)
        return Examples(tokens, frame, self.targets(frame[self.spec.label]) if labelled else None, fields)

    def targets(self, column: pd.Series) -> Any:
        return None

    def inputs(self, examples: Examples, rows: np.ndarray) -> Batch:
        """Padded on the right, so that positions count from each row's first token."""
        arrays = {
            name: padded(
                [examples.tokens.row(row, name) for row in rows],
                self.tokenizer.pad_token_id if name == "input_ids" else 0,
            )
            for name in examples.fields
        }
        lengths = np.maximum(examples.tokens.lengths[rows], 1)
        arrays["attention_mask"] = (np.arange(arrays["input_ids"].shape[1]) < lengths[:, None]).astype(np.int64)
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    @abstractmethod
    def batch(self, examples: Examples, rows: np.ndarray, salt: Sequence[int]) -> tuple[Batch, float]:
        """The inputs with their `labels`, and the batch's weight. `salt` seeds anything random."""

    @abstractmethod
    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor: ...

    @abstractmethod
    def infer(self, examples: Examples, rows: np.ndarray) -> Sequence[Any]:
        """One output per row, for `evaluate_outputs`."""

    @abstractmethod
    def evaluate_outputs(self, examples: Examples, outputs: list[Any]) -> Evaluation: ...

    @abstractmethod
    def sample_tables(
        self, examples: Examples, outputs: list[Any], evaluation: Evaluation, report: Reporter
    ) -> list[dict[str, Any]]: ...

    @abstractmethod
    def verdict(
        self, train: Examples, held: Examples, metrics: dict[str, Any], before: dict[str, Any]
    ) -> tuple[dict[str, float], str]:
        """A cheap baseline's figures, and a sentence that compares the model with it."""

    @abstractmethod
    def predict(self, frame: pd.DataFrame) -> pd.DataFrame: ...

    def map_colours(self, examples: Examples) -> dict[str, Any] | None:
        """How the embedding view colours the rows. A task that has colours returns (output, vector) from `infer`."""
        return None

    def inference_batches(self, examples: Examples) -> list[np.ndarray]:
        return batches_by_tokens(examples.tokens.lengths, _INFERENCE_TOKENS, most_rows=256)

    @torch.no_grad()
    def run_alone(self, examples: Examples, work: Callable[[Examples, np.ndarray], Sequence[Any]]) -> list[Any]:
        """Each row's output from `work`, in this process."""
        outputs: dict[int, Any] = {}
        for rows in self.inference_batches(examples):
            self.check_cancelled()
            outputs.update(zip(rows.tolist(), work(examples, rows), strict=True))
        return [outputs[row] for row in range(len(outputs))]

    def forward(self, examples: Examples, rows: np.ndarray, module: Any = None) -> tuple[Any, np.ndarray]:
        """The output of the model or of a part of it, and each row's mean last hidden state."""
        inputs = on_device(self.inputs(examples, rows), self.model.device)
        output = (module or self.model)(**inputs, output_hidden_states=True)
        states = getattr(output, "hidden_states", None) or output.encoder_hidden_states
        mask = inputs["attention_mask"][..., None]
        return output, ((states[-1].float() * mask).sum(1) / mask.sum(1)).cpu().numpy()

    def beside_texts(self, examples: Examples, results: pd.DataFrame) -> pd.DataFrame:
        """The evaluation rows' texts and truth, then the results."""
        known = {name: examples.frame[name].to_numpy() for name in self.spec.text if name not in _RESULT_COLUMNS}
        known["truth"] = examples.frame[self.spec.label].to_numpy()
        return pd.DataFrame(
            known | {name: column.to_numpy() for name, column in results.items()}, index=examples.frame.index
        )


def with_row_names(frame: pd.DataFrame) -> pd.DataFrame:
    """For a panel table: the index as a first column of text, so that it is not formatted as a figure."""
    named = frame.reset_index(drop=True)
    named.insert(0, "row", [str(name) for name in frame.index], allow_duplicates=True)
    return named
