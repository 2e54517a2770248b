"""How a fine-tuned model is handed over: its formats, and what its check asks."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.data.corpus import corpus_hints
from nbtrain.data.labels import Labels
from nbtrain.data.sources import Source
from nbtrain.data.tables.columns import align
from nbtrain.data.tables.table import Table
from nbtrain.data.values import as_texts, is_missing
from nbtrain.engines.exporter import CHECKED_ROWS, GENERATED_ROWS, Call, Chunk, Trial, as_source, sampled
from nbtrain.engines.finetune.data.entities import split_words
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.engines.finetune.options import CORPUS_TASKS
from nbtrain.engines.finetune.usage import usage_of
from nbtrain.engines.pretrained_exporter import GREEDY, PretrainedExporter, menu_of
from nbtrain.models.exports.snippets import Usage

_FURTHER_FORMATS = {"lm": ("gguf",), "mlm": (), "seq2seq": ()}
"""Every other task has ONNX."""
_PROMPT_CHARACTERS, _SCORED_CHARACTERS, _MOST_OVERLONG_WORDS = 40, 160, 2100


def _formats(task: Any) -> tuple[str, ...]:
    return ("transformers", "adapter", *_FURTHER_FORMATS.get(task, ("onnx",)))


class FinetuneExporter(PretrainedExporter):
    engine = "finetune"

    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        super().__init__(model, settings)
        self.formats, self.kind = _formats(self.spec.task), f"A model of --task {self.spec.task}"
        if self.spec.task in CORPUS_TASKS:
            self.hints = corpus_hints(self.hints, self.spec.text[0])

    @cached_property
    def spec(self) -> Spec:
        """Anyone else's model reads one text."""
        return Spec.load(Path(self.model)) or Spec("classify", ["text"], "label")

    @staticmethod
    def menu(options: Mapping[str, Any]) -> dict[str, Mapping[str, tuple[str, ...]]]:
        return menu_of(_formats(options.get("task")), options)

    def columns(self) -> tuple[str, ...]:
        return tuple(self.spec.text)

    def chunks(self, source: Source) -> Iterator[Chunk]:
        for chunk, _ in super().chunks(source):
            # A file's unnamed columns are in the order of the training data, and a frame's in that of the flags.
            is_unnamed = chunk.shape[1] > 1 and all(map(str.isdigit, chunk.columns))
            yield chunk, Source(source.name, frame=self._aligned(chunk, source.name) if is_unnamed else chunk)

    def read(self, source: Source) -> pd.DataFrame:
        return self._aligned(super().read(source), source.name)

    def trial(self, rows: pd.DataFrame, most: int | None, format: str) -> Trial:
        spec = self.spec
        if rows.empty:
            return Trial([], None)
        if spec.task in CORPUS_TASKS:
            return self._corpus_trial(rows, most or GENERATED_ROWS)
        rows = rows[~np.any([is_missing(rows[name]) for name in spec.text], axis=0)]
        rows = sampled(rows, most or (GENERATED_ROWS if spec.task == "seq2seq" else CHECKED_ROWS))
        names = spec.text[:1] if spec.task == "embed" else spec.text
        texts = [[split_words(cell)[0] for cell in rows[names[0]]]] if spec.task == "ner" else None
        cells = list(map(list, zip(*texts or [as_texts(rows[name]) for name in names], strict=True)))
        longer = [[*row[:-1], self._lengthened(row[-1])] for row in cells[:1]]
        inputs, overlong = ([row if len(row) > 1 else row[0] for row in part] for part in (cells, longer))
        return Trial(inputs, rows, overlong)

    def ask(self, call: Call, inputs: list[Any], decoding: Mapping[str, Any], format: str) -> list[Any]:
        spec = self.spec
        rows = [row if isinstance(row, list) else [row] for row in inputs]
        frame = pd.DataFrame(rows, columns=spec.text[: len(rows[0])], dtype=object)
        results = call("predict", as_source(frame), **decoding)
        answers = results["prediction"].tolist()
        match spec.task:
            case "classify":
                return Labels(answers).names
            case "multilabel":
                return [sorted(Labels(labels).names) for labels in answers]
            case "ner":
                keys = ("text", "label", "start", "end")
                return [[{key: span[key] for key in keys} for span in spans] for spans in answers]
            case "mlm":
                return [fills[0][0]["token"] for fills in results["fills"]]
            case "embed":
                return list(map(np.asarray, answers))
        return list(answers)

    def usage(self, export: Path, format: str) -> Usage:
        return usage_of(Spec.load(export) or self.spec, export, format, self.is_trusted)

    def _aligned(self, frame: pd.DataFrame, name: str) -> pd.DataFrame:
        spec = self.spec
        return align(Table(name, frame), spec.text, spec.columns or spec.text, spec.label, from_file=True)

    def _corpus_trial(self, rows: pd.DataFrame, most: int) -> Trial:
        """A run keeps its evaluation blocks as decoded text. Their starts are enough, and quick in any runtime."""
        name = self.spec.text[0]
        column = rows[name if name in rows else "text"]
        texts = [text.strip() for text in as_texts(sampled(column[~is_missing(column)].to_frame(), most).iloc[:, 0])]
        room = min(_PROMPT_CHARACTERS, self.spec.max_length)
        prompts = [_start_of(text, room) for text in texts]
        labelled = pd.DataFrame({name: [_start_of(text, _SCORED_CHARACTERS) for text in texts]})
        if self.spec.task == "mlm":
            return Trial([f"{prompt} [MASK]" for prompt in prompts], labelled)
        return Trial(prompts, labelled, decoding=GREEDY)

    def _lengthened(self, text: str) -> str:
        most = max(self.spec.max_length, self.config.get("max_position_embeddings") or 512)
        words = min(most, max(self.spec.max_length, _MOST_OVERLONG_WORDS)) + 20
        return " ".join([text] * math.ceil(words / max(len(text.split()), len(text) // 8, 1)))


def _start_of(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most].rpartition(" ")[0].strip() or text[:most]


EXPORTER = FinetuneExporter
