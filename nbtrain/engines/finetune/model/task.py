"""What differs from task to task: how rows become tensors, and how outputs become predictions and figures."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch

from nbtrain.engines.finetune import decisions
from nbtrain.engines.finetune.data.encoding import encode_texts
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.engines.finetune.options import METRICS
from nbtrain.engines.finetune.scores import Scored, Tally, metrics_of
from nbtrain.models.attention import most_tokens, self_attention
from nbtrain.models.lora import without_wrapper
from nbtrain.training.batching import batches_by_tokens
from nbtrain.training.layout import Batch, Layout
from nbtrain.training.objective import Objective, on_device
from nbtrain.training.reporter import Reporter
from nbtrain.training.tokens import Encoded, Rows, Tokens, padded

SHOWN_ROWS = 20
_ATTENTION_EXAMPLES, _ATTENTION_TOKENS = 2, 24
_INFERENCE_TOKENS = 4096


@dataclass
class Examples:
    tokens: Rows
    frame: pd.DataFrame
    """The user's rows. Empty for a language model's training data, which stays on disk."""
    targets: Any = None
    fields: tuple[str, ...] = ("input_ids",)
    """Those of the tokens' fields that the model takes."""
    weights: np.ndarray | None = None

    @cached_property
    def owners(self) -> np.ndarray:
        """For each row of tokens, its row of the frame. They differ where a text is read in windows."""
        windows = getattr(self.tokens, "per_row", {}).get("window")
        return np.arange(len(self.tokens.lengths)) if windows is None else np.cumsum(windows == 0) - 1


class Task(ABC):
    auto_class: ClassVar[Any]
    fast_paths: ClassVar[tuple[str, ...]] = ()
    """Besides those that suit every task."""
    predicts_tokens: ClassVar[bool] = False
    """Whether the head is a vocabulary layer, which is applied only at a batch's `places`."""
    writes: ClassVar[bool] = False
    """Whether its samples are texts of its own, which are worth seeing even on training rows."""
    evaluation_effort: ClassVar[float] = Objective.evaluation_effort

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

    @property
    def headline(self) -> str:
        """The metric that is set beside a baseline."""
        return "spearman" if self.spec.pairing == "scored" else METRICS[self.spec.task][0]

    def start(self, model: Any, train: Examples) -> None:  # noqa: B027 - optional
        """Fit a model that has not trained yet, or the spec, to the training rows."""

    def output_layer(self, model: Any) -> tuple[str, Any]:
        """Return the head's last linear layer, by name. Under LoRA it is the copy that trains."""
        in_body = set(without_wrapper(model).base_model.modules())  # RoBERTa lists its head before its body.
        layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
        return [(name, layer) for name, layer in layers if layer not in in_body][-1]

    def save_extras(self, folder: Path) -> None:  # noqa: B027 - optional
        """Write what the task's usual library needs besides the model and its tokenizer."""

    def attach(self, model: Any) -> None:
        self.model = model

    def texts(self, frame: pd.DataFrame) -> pd.DataFrame:
        """What is tokenised for these rows."""
        return frame[self.spec.text]

    def encode(self, frame: pd.DataFrame) -> Encoded:
        return encode_texts(self.tokenizer, self.spec, frame)

    def examples(self, frame: pd.DataFrame, tokens: Tokens | None = None, *, labelled: bool = True) -> Examples:
        tokens = tokens or Tokens.of(self.encode(self.texts(frame)))
        fields = tuple(name for name in tokens.per_token if name in self.tokenizer.model_input_names)
        return Examples(tokens, frame, self.targets(frame) if labelled else None, fields)

    def targets(self, frame: pd.DataFrame) -> Any:
        return None

    def lengths(self, examples: Examples) -> np.ndarray:
        """Of the rows that training deals into batches."""
        return examples.tokens.lengths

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

    def training_batch(
        self, examples: Examples, rows: np.ndarray, salt: Sequence[int], layout: Layout, longest: int
    ) -> tuple[Batch, float]:
        batch, weight = self.batch(examples, rows, salt)
        batch = layout.arrange(batch, self.tokenizer.pad_token_id, longest)
        return (layout.with_places(batch) if self.predicts_tokens else batch), weight

    @abstractmethod
    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor: ...

    @abstractmethod
    def infer(self, examples: Examples, rows: np.ndarray) -> Sequence[Any]:
        """One output per row of tokens, for `tally`."""

    @abstractmethod
    def tally(self, examples: Examples, outputs: list[Any]) -> Tally:
        """For each row of the frame, what scores.py and `predictions` need."""

    @abstractmethod
    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame: ...

    def evaluate_outputs(self, examples: Examples, outputs: list[Any], *, tune: bool = False) -> Scored:
        """With `tune`, the calibration or the thresholds are first fitted to these rows."""
        tally = self.tally(examples, outputs)
        if tune:
            self.spec = decisions.tuned(self.spec, tally)
        return Scored(metrics_of(self.spec, tally), self.predictions(examples, tally), tally=tally)

    @abstractmethod
    def sample_tables(self, examples: Examples, scored: Scored, report: Reporter) -> list[dict[str, Any]]: ...

    @abstractmethod
    def baseline(self, train: Examples, held: Examples, before: dict[str, Any]) -> dict[str, tuple[float, str]]:
        """What the headline is measured against: each figure by its name, with the words that lead up to it."""

    @abstractmethod
    def predict(self, frame: pd.DataFrame) -> pd.DataFrame: ...

    def embed(self, frame: pd.DataFrame) -> np.ndarray:
        """The mean of the last hidden states over each text's tokens, or over its first window."""
        examples, model = self.examples(frame, labelled=False), self.model
        body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
        vectors = np.stack(self.run_alone(examples, lambda _, rows: list(self.forward(examples, rows, body)[1])))
        return vectors[np.unique(examples.owners, return_index=True)[1]]

    def shown(self, texts: list[str], result: pd.Series) -> dict[str, Any]:
        """A prediction for the playground: a `headline`, marked `pieces` of text, and groups of `bars`."""
        return {"headline": str(result["prediction"])}

    def attention(self, examples: Examples, outputs: list[Any]) -> list[Any]:
        """The same rows each time: those that come nearest to filling the view."""
        most = most_tokens(self.model.config, _ATTENTION_TOKENS)
        rows = np.argsort(np.abs(examples.tokens.lengths - (most - 4)), kind="stable")[:_ATTENTION_EXAMPLES]
        return [self._self_attention(examples, row, most) for row in rows]

    def attention_of(self, frame: pd.DataFrame, result: pd.Series, most: int) -> Any:
        """For the playground's one row."""
        return self._self_attention(self.examples(frame, labelled=False), 0, most)

    def _self_attention(self, examples: Examples, row: int, most: int) -> Any:
        inputs = {name: examples.tokens.row(row, name)[:most].tolist() for name in examples.fields}
        return self_attention(self.model, self.tokenizer, inputs)

    def map_colours(self, examples: Examples) -> dict[str, Any] | None:
        """How the embedding view colours the rows. A task that has colours has `vectors` too."""
        return None

    def vectors(self, examples: Examples, outputs: list[Any]) -> list[np.ndarray]:
        return []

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

    def beside_texts(self, examples: Examples, truth: Any, results: pd.DataFrame) -> pd.DataFrame:
        """The evaluation rows' texts and truth, then the results."""
        texts = [name for name in self.spec.text if name != "truth" and name not in results.columns]
        known = {name: examples.frame[name].to_numpy() for name in texts} | {"truth": pd.Series(truth)}
        return pd.concat([pd.DataFrame(known), results], axis=1).set_axis(examples.frame.index)


def with_row_names(frame: pd.DataFrame) -> pd.DataFrame:
    """For a panel table: the index as a first column of text, so that it is not formatted as a figure."""
    named = frame.reset_index(drop=True)
    named.insert(0, "row", [str(name) for name in frame.index], allow_duplicates=True)
    return named
