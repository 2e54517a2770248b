"""A task's torch side: how rows become tensors, and how outputs become predictions and a tally."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch

from nbtrain.core.errors import InputError
from nbtrain.data.findings import Findings, histogram
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import sample_positions
from nbtrain.engines.finetune.data import Prepared, read_labelled
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.tasks.base import Task
from nbtrain.engines.forgetting import Forgetting
from nbtrain.engines.predictor import Prompt
from nbtrain.export.formats.pretrained import Loaded
from nbtrain.models.attention import most_tokens, self_attention
from nbtrain.models.loading import default_lr
from nbtrain.models.lora import without_wrapper
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics, Tally
from nbtrain.training.fast_paths.kernels import quicker_inference
from nbtrain.training.layout import Batch, Layout
from nbtrain.training.objective import Objective, on_device
from nbtrain.training.progress import WATCHED_ROWS
from nbtrain.training.reporter import Reporter, plain
from nbtrain.training.tokens import (
    Encoded,
    Rows,
    Tokens,
    batches_by_tokens,
    cached_tokens,
    padded,
    texts_key,
    tokenizer_key,
)
from nbtrain.training.verdict import Baseline

SHOWN_ROWS = 20
_ATTENTION_EXAMPLES, _ATTENTION_TOKENS = 2, 24
_INFERENCE_TOKENS, _ENOUGH_TOKENS_ON_CPU, _CHUNK_ROWS = 4096, 512, 2000


@dataclass
class Examples:
    tokens: Rows
    frame: pd.DataFrame
    """The user's rows. Empty for a language model's training data, which stays on disk."""
    targets: Any = None
    fields: tuple[str, ...] = ("input_ids",)
    """Those of the tokens' fields that the model takes."""
    weights: np.ndarray | None = None
    columns: np.ndarray | None = None
    """The rows' further columns as numbers, once a head has encoded them."""

    @cached_property
    def owners(self) -> np.ndarray:
        """Return, for each row of tokens, its row of the frame. They differ where a text is read in windows."""
        windows = getattr(self.tokens, "per_row", {}).get("window")
        return np.arange(len(self.tokens.lengths)) if windows is None else np.cumsum(windows == 0) - 1


class Head(ABC):
    """A task's torch side."""

    auto_class: ClassVar[Any]
    own_fast_paths: ClassVar[tuple[str, ...]] = ()
    """Besides those that suit every model of text."""
    predicts_tokens: ClassVar[bool] = False
    """Whether the head is a vocabulary layer, which is applied only at a batch's `places`."""
    shows_texts: ClassVar[bool] = False
    """Whether its samples are texts of its own, which are worth seeing even on training rows."""
    length_option: ClassVar[str | None] = "max_length"
    is_rescaled_when_opened: ClassVar[bool] = False
    evaluation_effort: ClassVar[float] = Objective.evaluation_effort

    task: Task

    def __init__(self, task: Task, tokenizer: Any) -> None:
        self.task, self.tokenizer = task, tokenizer
        self.model: Any = None
        self.label_smoothing = 0.0
        self.check_cancelled: Callable[[], None] = lambda: None

    @property
    def network(self) -> Any:
        """Return all that trains."""
        return self.model

    @property
    def fast_paths(self) -> tuple[str, ...]:
        return ("used-rows", "layers", "graphs", *self.own_fast_paths)

    def fitted_weights(self) -> list[Any]:
        """Return the weights that learn at --head-lr."""
        return list(self.output_layer(self.model)[1].parameters())

    def configure(self, config: Any) -> None:
        """Shape the head, before the model is loaded."""
        if self.task.classes:
            config.id2label = dict(enumerate(self.task.labels.names))
            config.label2id = {name: number for number, name in config.id2label.items()}

    def training_examples(
        self, split: Prepared | None, is_held: bool, options: FinetuneOptions, context: Context, findings: Findings
    ) -> tuple[Examples, Examples]:
        """Tokenise the rows to train on and to evaluate. Unless `is_held`, the latter are a few of the former."""
        assert split
        watched = split.eval if is_held else self.watched_rows(split.train, options.seed)
        train, held = self.to_train(split.train, options, context), self.to_evaluate(watched, context)
        self.report_lengths(train.tokens, options, findings)
        self.tokenizer.model_max_length = self.task.max_length  # So that an exported pipeline truncates as we do.
        return train, held

    def watched_rows(self, rows: pd.DataFrame, seed: int) -> pd.DataFrame:
        return rows.iloc[sample_positions(len(rows), WATCHED_ROWS, seed)]

    def to_train(self, frame: pd.DataFrame, options: FinetuneOptions, context: Context) -> Examples:
        return self.to_evaluate(frame, context)

    def to_evaluate(self, frame: pd.DataFrame, context: Context | None) -> Examples:
        return self.examples(frame, self.tokens_of(self.texts(frame), context))

    def tokens_of(self, texts: pd.DataFrame, context: Context | None) -> Tokens:
        """Tokenise the texts, through the cache if this is a stage."""
        if context is None:
            return Tokens.of(self.encode(texts))

        def chunks() -> Iterator[pd.DataFrame]:
            return (texts.iloc[start : start + _CHUNK_ROWS] for start in range(0, len(texts), _CHUNK_ROWS))

        def encode() -> Iterator[Encoded]:
            for number, chunk in enumerate(chunks()):
                context.report.progress("Tokenising", done=number * _CHUNK_ROWS, total=len(texts), unit="rows")
                yield self.encode(chunk)

        content = texts_key(map(_as_lists, chunks()))
        key = [self.task.encoding_key, self.task.max_length, tokenizer_key(self.tokenizer), content]
        return cached_tokens(context.cache, key, encode)

    def report_lengths(self, tokens: Any, options: FinetuneOptions, findings: Findings) -> None:
        if "window" in tokens.per_row:
            windows = np.asarray(tokens.per_row["window"])
            findings.notes.append(
                f"{(windows == 1).sum():,} of {(windows == 0).sum():,} training contexts are longer than "
                f"{self.task.max_length:,} tokens allow, and are read in overlapping windows: {len(windows):,} in all."
            )
        if "cut" in tokens.per_row:
            findings.tables["Lengths"] = histogram(np.asarray(tokens.lengths), "tokens")
            share = float(tokens.per_row["cut"].mean())
            message = f"{share:.1%} of the training texts were truncated to {self.task.max_length:,} tokens."
            if share > 0.2:
                findings.warnings.append(f"{message} Raise --max-length if the model allows it, or split the texts.")
            else:
                findings.notes.append(message)
        if (unknown := self.tokenizer.unk_token_id) not in (None, self.tokenizer.eos_token_id):
            share = float((tokens.per_token["input_ids"][:1_000_000] == unknown).mean())
            if share > 0.1:
                findings.warnings.append(
                    f"{share:.0%} of the tokens are unknown to {options.model}. "
                    "Choose a --model made for this language."
                )

    def evaluation_examples(self, source: Source, hints: ReadHints) -> Examples:
        return self.to_evaluate(read_labelled(source, self.task, hints, Findings()), None)

    def take_options(self, train: Examples, options: FinetuneOptions, context: Context, findings: Findings) -> None:  # noqa: B027
        """Apply the options that only this task has."""

    def default_lr(self, config: Any, options: FinetuneOptions) -> float:
        return default_lr(config, lora=bool(options.lora), from_scratch=options.from_scratch)

    def watch_forgetting(self, options: FinetuneOptions, context: Context) -> Forgetting | None:
        """Return the watch on what a language model loses of what it knew."""
        return None

    def opened(self, model: Any) -> None:  # noqa: B027 - optional
        """Make a saved model ready to predict."""

    def compared(self, examples: Examples, each_row: Callable[..., list[Any]]) -> pd.DataFrame | None:
        """Return what --metric gets, if not the predictions. `each_row(work)` applies `work(rows)` to all rows."""
        return None

    def require_exportable(self, format: str, dtype: torch.dtype) -> None:  # noqa: B027 - optional
        """Refuse an export that could not answer as the model does."""

    def to_export(self) -> Loaded:
        return Loaded(self.model, self.tokenizer, max_length=self.task.max_length, onnx_outputs=self.onnx_outputs)

    def onnx_outputs(self, output: Any, mask: Any) -> dict[str, torch.Tensor]:
        return {name: output[name] for name in ("logits", "start_logits", "end_logits") if name in output}

    def write(self, prompts: list[Prompt], decoding: Mapping[str, Any]) -> list[list[str]]:
        raise InputError(f"generate is for --task lm and seq2seq, and this model does {self.task.name}. Use predict.")

    def playground(self) -> dict[str, Any]:
        return {"mode": "predict", "fields": self.task.text, "starter": ""}

    def played(self, texts: list[str]) -> tuple[pd.DataFrame, pd.Series, dict[str, Any]]:
        """Return the playground's texts as a row, its prediction, and how that is shown."""
        frame = pd.DataFrame([texts], columns=self.task.inputs)
        result = self.predict(frame).iloc[0]
        return frame, result, plain(self.shown(texts, result))

    def start(self, model: Any, train: Examples, options: FinetuneOptions) -> None:  # noqa: B027 - optional
        """Fit a model that has not trained yet, or the task, to the training rows."""

    def fit_output_layer(self, train: Examples, context: Context) -> bool:
        """Fit a new output layer to the frozen model, where that suits the task. Return whether it did."""
        return False

    def fit_to_vectors(  # noqa: B027 - optional
        self, train: Examples, found: tuple[np.ndarray, torch.Tensor] | None, options: FinetuneOptions, context: Context
    ) -> None:
        """Fit any layers that it has beside the model. `found` are some rows with their mean vectors, if known."""

    def load_weights(self, folder: Path) -> None:  # noqa: B027 - optional
        """Read those layers."""

    def save_weights(self, folder: Path) -> None:  # noqa: B027 - optional
        """Write those layers."""

    def is_trained_already(self, options: FinetuneOptions) -> bool:
        """Say whether --model does this task as it is, and so is kept unless tuning improves it."""
        return False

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
        """Return what is tokenised for these rows."""
        return frame[self.task.text]

    def encode(self, frame: pd.DataFrame) -> Encoded:
        return self.task.encode(self.tokenizer, frame)

    def examples(self, frame: pd.DataFrame, tokens: Tokens | None = None, *, labelled: bool = True) -> Examples:
        tokens = tokens or self.tokens_of(self.texts(frame), None)
        fields = tuple(name for name in tokens.per_token if name in self.tokenizer.model_input_names)
        return Examples(tokens, frame, self.targets(frame) if labelled else None, fields)

    def targets(self, frame: pd.DataFrame) -> Any:
        return None

    def lengths(self, examples: Examples) -> np.ndarray:
        """Return the lengths of the rows that training deals into batches."""
        return examples.tokens.lengths

    def inputs(self, examples: Examples, rows: np.ndarray) -> Batch:
        """Return the inputs padded on the right, so that positions count from each row's first token."""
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
        """Return the inputs with their `labels`, and the batch's weight. `salt` seeds anything random."""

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
        """Return one output per row of tokens, for `tally`."""

    @abstractmethod
    def tally(self, examples: Examples, outputs: list[Any]) -> Tally:
        """Return, for each row of the frame, what the task's measures and `predictions` need."""

    @abstractmethod
    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame: ...

    def evaluate_outputs(self, examples: Examples, outputs: list[Any], *, tune: bool = False) -> Evaluation:
        """With `tune`, the calibration or the thresholds are fitted to these rows, and the figures cross-fitted."""
        tally = self.tally(examples, outputs)
        if tune:
            self.task = self.task.tuned(tally)
            tally = self.task.cross_fitted(tally, examples.frame)
        return Evaluation.of(self.task.measures, self.predictions(examples, tally), tally)

    @abstractmethod
    def sample_tables(self, examples: Examples, scored: Evaluation, report: Reporter) -> list[dict[str, Any]]: ...

    @abstractmethod
    def baseline(self, train: Examples, held: Examples, before: Metrics) -> list[Baseline]:
        """Return what the headline is set against."""

    @abstractmethod
    def predict(self, frame: pd.DataFrame) -> pd.DataFrame: ...

    def embed(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the mean of the last hidden states over each text's tokens, or over its first window."""
        examples, model = self.examples(frame, labelled=False), self.model
        body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
        vectors = np.stack(self.run_alone(examples, lambda _, rows: list(self.forward(examples, rows, body)[1])))
        return vectors[np.unique(examples.owners, return_index=True)[1]]

    def shown(self, texts: list[str], result: pd.Series) -> dict[str, Any]:
        """Return a prediction for the playground: a `headline`, marked `pieces` of text, and groups of `bars`."""
        return {"headline": str(result["prediction"])}

    def attention(self, examples: Examples, outputs: list[Any]) -> list[Any]:
        """Show the same rows each time: those that come nearest to filling the view."""
        most = most_tokens(self.model.config, _ATTENTION_TOKENS)
        rows = np.argsort(np.abs(examples.tokens.lengths - (most - 4)), kind="stable")[:_ATTENTION_EXAMPLES]
        return [self._self_attention(examples, row, most) for row in rows]

    def attention_of(self, frame: pd.DataFrame, result: pd.Series, most: int) -> Any:
        """Return the attention for the playground's one row."""
        return self._self_attention(self.examples(frame, labelled=False), 0, most)

    def _self_attention(self, examples: Examples, row: int, most: int) -> Any:
        inputs = {name: examples.tokens.row(row, name)[:most].tolist() for name in examples.fields}
        return self_attention(self.model, self.tokenizer, inputs)

    def map_colours(self, examples: Examples) -> dict[str, Any] | None:
        """Return how the embedding view colours the rows. A task that has colours has `vectors` too."""
        return None

    def vectors(self, examples: Examples, outputs: list[Any]) -> list[np.ndarray]:
        return []

    def inference_batches(self, examples: Examples) -> list[np.ndarray]:
        # A CPU is at full speed with few tokens, and a GPU would rather compute padding than launch more.
        enough = _ENOUGH_TOKENS_ON_CPU if self.model.device.type == "cpu" else None
        return batches_by_tokens(examples.tokens.lengths, _INFERENCE_TOKENS, most_rows=256, enough_tokens=enough)

    @torch.no_grad()
    @quicker_inference()
    def run_alone(self, examples: Examples, work: Callable[[Examples, np.ndarray], Sequence[Any]]) -> list[Any]:
        """Return each row's output from `work`, in this process."""
        outputs: dict[int, Any] = {}
        for rows in self.inference_batches(examples):
            self.check_cancelled()
            outputs.update(zip(rows.tolist(), work(examples, rows), strict=True))
        return [outputs[row] for row in range(len(outputs))]

    def forward(self, examples: Examples, rows: np.ndarray, module: Any = None) -> tuple[Any, np.ndarray]:
        """Return the output of the model or of a part of it, and each row's mean last hidden state."""
        inputs = on_device(self.inputs(examples, rows), self.model.device)
        output = (module or self.model)(**inputs, output_hidden_states=True)
        states = getattr(output, "hidden_states", None) or output.encoder_hidden_states
        mask = inputs["attention_mask"][..., None]
        return output, ((states[-1].float() * mask).sum(1) / mask.sum(1)).cpu().numpy()

    def beside_texts(self, examples: Examples, truth: Any, results: pd.DataFrame) -> pd.DataFrame:
        """Return the evaluation rows' texts and truth, then the results."""
        texts = [name for name in self.task.inputs if name != "truth" and name not in results.columns]
        known = {name: examples.frame[name].to_numpy() for name in texts} | {"truth": pd.Series(truth)}
        return pd.concat([pd.DataFrame(known), results], axis=1).set_axis(examples.frame.index)


def _as_lists(chunk: pd.DataFrame) -> pd.DataFrame:
    """Turn arrays into lists, since NumPy abbreviates a long one in print, which would hide changes from the key."""
    return chunk.map(lambda value: value.tolist() if isinstance(value, np.ndarray) else value)
