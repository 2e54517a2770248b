"""Use a fine-tuned model, or any compatible one from the hub."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.errors import InputError, check_keywords
from nbtrain.core.options import Integer, Number
from nbtrain.data.columns import find_column
from nbtrain.data.copies import recurring
from nbtrain.data.image_files import refuse_namesakes, relocated
from nbtrain.data.images import Picture, is_image_name, played_picture, thumbnails
from nbtrain.data.reader import read_table
from nbtrain.data.sources import Source
from nbtrain.data.split import Keys
from nbtrain.data.values import is_missing
from nbtrain.engines.finetune.heads.base import Head
from nbtrain.engines.finetune.heads.language import CausalHead
from nbtrain.engines.finetune.heads.photos import PhotoHead
from nbtrain.engines.finetune.heads.search import SearchHead
from nbtrain.engines.finetune.model import open_head
from nbtrain.engines.finetune.passages import corpus_of, stored_passages, without_corpus
from nbtrain.engines.finetune.tasks.calibration import Calibrated
from nbtrain.engines.finetune.tasks.photos import OfPhotos
from nbtrain.engines.language_model import LanguageModelPredictor
from nbtrain.engines.predictor import ADDED_PASSAGES, UNSEEN_LABEL_ROWS, Predictor, Prompt
from nbtrain.engines.slices import Scored, slices_of
from nbtrain.export.exporter import sampled
from nbtrain.export.formats.pretrained import FORMATS, Onnx, Transformers
from nbtrain.models.attention import most_tokens, self_attention
from nbtrain.models.chat import alternating, chat_ids
from nbtrain.models.folders import engine_of
from nbtrain.models.loading import OnnxModel
from nbtrain.models.saving import standalone
from nbtrain.training.evaluation import Evaluation, Measures
from nbtrain.training.ranks import torch_device
from nbtrain.training.results import held_rows

_PLAYGROUND_ATTENTION_TOKENS = 48
_EXAMPLES, _EXAMPLE_SIDE = 8, 448


def open_predictor(model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
    head = open_head(model, torch_device(device), settings.get("trust_remote_code", False))
    kinds = ((CausalHead, TextPredictor), (SearchHead, SearchPredictor), (PhotoHead, PhotoPredictor))
    kind: Any = next((predictor for own, predictor in kinds if isinstance(head, own)), FinetunePredictor)
    predictor: Predictor = kind(head, settings, Path(model))
    return predictor


class FinetunePredictor(Predictor):
    def __init__(self, head: Head, settings: Mapping[str, Any], folder: Path) -> None:
        super().__init__(settings)
        self.head, self.task, self.unit, self.folder = head, head.task, head.task.unit, folder
        head.check_cancelled = lambda: self.check_cancelled()

    def answers(self, source: Source, **options: Any) -> pd.DataFrame:
        """Predict each row. One with no text gets no prediction, and keeps its place."""
        check_keywords(self.head.predict, options, f"This {self.task.name} model's predict", filled=1)
        if not self.head.shows_texts:
            options = {name: _checked(name, value) for name, value in options.items() if value is not None}
        frame, columns, present = self._inputs(source)
        if present.any():
            results = self.head.predict(frame.loc[present, columns], **options).set_axis(np.flatnonzero(present))
        else:
            results = pd.DataFrame({"prediction": pd.Series(dtype=object)})
        if not present.all() and (self.task.classes or results["prediction"].dtype.kind != "f"):
            results = results.astype({"prediction": object})
        results = results.reindex(range(len(frame))).set_axis(frame.index)
        if isinstance(self.task, Calibrated) and "confidence" in results:
            results.attrs["calibrated"] = bool(self.task.calibration)
        return results

    def rows(self, source: Source) -> pd.DataFrame:
        return self._inputs(source)[0]

    def embed(self, source: Source, **options: Any) -> np.ndarray:
        """Return a vector for each row, which is NaN for one with no text."""
        check_keywords(self.head.embed, options, f"This {self.task.name} model's embed", filled=1)
        frame, columns, present = self._inputs(source)
        width = getattr(self.head.model.config.get_text_config(), "hidden_size", 0)
        found = self.head.embed(frame.loc[present, columns], **options) if present.any() else np.empty((0, width))
        vectors = np.full((len(frame), found.shape[1]), np.nan, dtype=np.float32)
        vectors[present] = found
        return vectors

    @property
    def measures(self) -> Measures:
        return self.task.measures

    def evaluation(self, source: Source) -> Evaluation:
        head = self.head
        if source.corpus and source.corpus.name and not self.task.searches:
            raise InputError("corpus is for a model that learned from queries and their passages. Leave it out.")
        examples = head.evaluation_examples(source, self.hints)
        scored = head.evaluate_outputs(examples, head.run_alone(examples, head.infer))
        if self.metric_function:
            scored.compared = head.compared(examples, lambda work: head.run_alone(examples, lambda _, rows: work(rows)))
        if unseen := self.task.unseen_rows(scored):
            scored.metrics[UNSEEN_LABEL_ROWS] = unseen
        scored.rows = examples.frame
        return scored

    def keys(self, rows: pd.DataFrame) -> Keys | None:
        return None if self.task.streams else self.task.keys(rows)

    def scored_rows(self, source: Source, by: str | None, /) -> Scored:
        """Pack each slice of a corpus by itself, since a block would otherwise span several."""
        if not (self.task.streams and by):
            return super().scored_rows(source, by)
        table, parts = read_table(source, self.hints), []
        column = find_column(table, by, "by")
        for value, rows in slices_of(table.frame[column]).items():
            parts.append(super().scored_rows(Source(f"{column} {value}", frame=table.frame.iloc[rows]), None))
            parts[-1].rows = parts[-1].rows.assign(**{column: value})
        blocks = pd.concat([part.rows for part in parts], ignore_index=True)
        return replace(
            parts[0],
            rows=blocks,
            answers=blocks[[]],
            tally={name: np.concatenate([part.tally[name] for part in parts]) for name in parts[0].tally},
            units=np.arange(len(blocks)),
            merits=np.concatenate([part.merits for part in parts]),
        )

    def generate(self, prompts: list[Prompt], **decoding: Any) -> list[list[str]]:
        return self.head.write(prompts, decoding)

    def export(self, folder: Path, format: str, dtype: str, quantization: str | None) -> list[str]:
        head = self.head
        head.require_exportable(format, getattr(torch, dtype))
        notes = FORMATS[format].write(head.to_export(), folder, dtype, quantization)
        self.task.save(folder)
        if format != Onnx.name:
            head.save_weights(folder)
        if format == Transformers.name:
            head.save_extras(folder)
        return notes

    def native(self) -> Any:
        return standalone(self.head.model)

    def playground(self) -> dict[str, Any]:
        return self.head.playground()

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        frame, result, shown = self.head.played(texts)
        yield {"result": shown}
        if not isinstance(self.head.model, OnnxModel):
            yield {"attention": self.head.attention_of(frame, result, self._attention_tokens)}

    @property
    def _attention_tokens(self) -> int:
        return min(most_tokens(self.head.model.config, _PLAYGROUND_ATTENTION_TOKENS), self.task.max_length)

    def _inputs(self, source: Source) -> tuple[pd.DataFrame, list[str], np.ndarray]:
        """Return the table, the columns of it that the model reads, and which rows have them."""
        frame, columns = self.task.read_inputs(source, self.hints)
        needed = [name for name in columns if name in self.task.text or name not in self.task.inputs]
        return frame, columns, ~self.task.lacks_text([is_missing(frame[name]) for name in needed])


class PhotoPredictor(FinetunePredictor):
    task: OfPhotos

    def answers(self, source: Source, **options: Any) -> pd.DataFrame:
        """An image that cannot be read keeps its place, with no prediction and the reason under `error`."""
        frame, results = self.rows(source), super().answers(source, **options)
        problems = [f"The image {problem}." if problem else None for problem in self.task.problems(frame)]
        if problems and all(problems):
            raise InputError(f"{self.task.shown_inputs(frame[:1], 200)[0][0]}: {problems[0]}")
        paths = [cell if isinstance(cell, str) else None for cell in frame[self.task.text[0]]]
        results.insert(0, "image", paths)
        return results.assign(error=np.array(problems, dtype=object)) if any(problems) else results

    def _inputs(self, source: Source) -> tuple[pd.DataFrame, list[str], np.ndarray]:
        self._refuse_namesakes(source)
        frame, columns = self.task.read_inputs(source, self.hints)
        return frame, columns, np.array([not problem for problem in self.task.problems(frame)], dtype=bool)

    def evaluation(self, source: Source) -> Evaluation:
        self._refuse_namesakes(source)
        return super().evaluation(source)

    def _refuse_namesakes(self, source: Source) -> None:
        """A file's names start from its own folder, and those of a --test stage were settled at the launch."""
        if self.run and source.frame is not None:
            cells = source.frame.to_numpy(object).ravel()
            refuse_namesakes((one for one in cells if isinstance(one, str) and is_image_name(one)), [self.hints.images])

    def playground(self) -> dict[str, Any]:
        return {"mode": "predict", "examples": thumbnails(self._examples(), _EXAMPLE_SIDE)}

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        pictures: list[Any] = [played_picture(texts[0], self._examples, _EXAMPLE_SIDE)[0]]
        yield {"result": self.head.played(pictures)[2]}

    def _examples(self) -> list[Picture]:
        held = sampled(held_rows(self.folder), _EXAMPLES).reindex(columns=self.task.text)
        held = relocated(held, self.settings, self.task.text[0])
        pictures = zip(held[self.task.text[0]], self.task.problems(held), strict=True)
        return [picture for picture, problem in pictures if not problem]


class SearchPredictor(FinetunePredictor):
    """Its queries search the corpus that they come with, or else what the run's did."""

    head: SearchHead

    def evaluation(self, source: Source) -> Evaluation:
        self.head.passages = [] if corpus_of(source) else stored_passages(self.folder)
        self.head.has_corpus = bool(self.head.passages and self.settings.get("corpus"))
        scored, passages = super().evaluation(source), self.head.passages
        if source.corpus and passages:
            assert scored.rows is not None
            if lacking := int((~recurring(self.head.task.passages_in(scored.rows), passages)).sum()):
                scored.metrics[ADDED_PASSAGES] = lacking
        return scored

    def evaluate_by(self, source: Source, by: str, /) -> pd.DataFrame:
        return self.sliced(super().scored_rows(source, by), by)

    def scored_rows(self, source: Source, by: str | None, /) -> Scored:
        """Two models that are compared must search the same passages, so neither brings its run's."""
        return super().scored_rows(source if corpus_of(source) else without_corpus(source), by)


class TextPredictor(LanguageModelPredictor, FinetunePredictor):
    """A causal language model, which continues texts or, with a template of its own, chats."""

    def __init__(self, head: CausalHead, settings: Mapping[str, Any], folder: Path) -> None:
        super().__init__(head, settings, folder)
        self.generator = head.generator
        # What %finetune trained has learnt to continue plain text, whatever its tokenizer says.
        self.is_chat = bool(head.tokenizer.chat_template) and engine_of(folder) != "finetune"

    def prompts(self, source: Source) -> tuple[pd.Index, list[Prompt | None]]:
        return self.task.read_prompts(source, self.hints)

    def prompt_ids(self, prompt: Prompt, decoding: Mapping[str, Any]) -> list[int]:
        if isinstance(prompt, str) and not self.is_chat:
            return self.generator.encode(prompt)
        return chat_ids(self.generator.tokenizer, alternating([prompt]) if isinstance(prompt, str) else prompt)

    def playground(self) -> dict[str, Any]:
        return self.head.playground() | ({"mode": "chat", "starter": ""} if self.is_chat else {"mode": "generate"})

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield from super().play(texts, decoding)
        if not self.is_chat:
            ids = self.generator.encode(texts[0])[: self._attention_tokens]
            yield {"attention": self_attention(self.head.model, self.head.tokenizer, {"input_ids": ids})}


def _checked(name: str, value: Any) -> Any:
    try:
        return (Number(min=0, max=1) if name == "threshold" else Integer()).convert(value)
    except ValueError as error:
        raise InputError(f"{name} {error}") from None
