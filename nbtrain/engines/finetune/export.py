"""How a fine-tuned model is handed over: its formats, what its check asks, and the code that uses it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.data.columns import Table, align
from nbtrain.data.sources import Source
from nbtrain.engines.finetune.passages import without_corpus
from nbtrain.engines.finetune.tasks import TASKS, saved_task
from nbtrain.engines.finetune.tasks.classify import Classify
from nbtrain.export.exporter import (
    Call,
    Chunk,
    Menu,
    PretrainedExporter,
    Trial,
    as_source,
    menu_of,
)
from nbtrain.export.formats.pretrained import Gguf, Onnx, PeftAdapter
from nbtrain.export.usage import Usage, code_of, gguf_usage, loading_blanks


class FinetuneExporter(PretrainedExporter):
    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        super().__init__(model, settings)
        self.task = saved_task(Path(model)) or Classify(text=["text"], label="label")  # Anyone else's reads one text.
        self.formats, self.kind = self.task.formats, f"A model of --task {self.task.name}"
        self.hints = self.task.reading_hints(self.hints)

    @staticmethod
    def menu(options: Mapping[str, Any]) -> Menu:
        return menu_of(TASKS[options["task"]].formats, options)

    def columns(self) -> tuple[str, ...]:
        return tuple(self.task.inputs)

    def chunks(self, source: Source) -> Iterator[Chunk]:
        for chunk, _ in super().chunks(source):
            # A file's unnamed columns are in the order of the training data, and a frame's in that of the flags.
            is_unnamed = chunk.shape[1] > 1 and all(map(str.isdigit, chunk.columns))
            rows = self._aligned(chunk, source.name) if is_unnamed else chunk
            yield chunk, Source(source.name, source.paths, frame=rows)

    def read(self, source: Source) -> pd.DataFrame:
        rows = Table(source.name, self._aligned(super().read(source), source.name))
        return self.task.located(rows, source, self.hints).frame

    def held_out(self, stage: Path) -> pd.DataFrame | None:
        if (rows := super().held_out(stage)) is None or rows.empty:
            return rows
        return self.task.located(Table("The evaluation rows", rows), as_source(rows), self.hints).frame

    def _aligned(self, frame: pd.DataFrame, name: str) -> pd.DataFrame:
        task = self.task
        return align(Table(name, frame), task.inputs, task.columns or task.inputs, task.label, from_file=True)

    def trial(self, rows: pd.DataFrame, most: int | None, format: str) -> Trial:
        longest = self.config.get("max_position_embeddings") or 512
        return Trial([], None) if rows.empty else self.task.trial(rows, most, longest)

    def ask(self, call: Call, inputs: list[Any], decoding: Mapping[str, Any], format: str) -> list[Any]:
        return self.task.card_answers(call("predict", as_source(self.task.asked(inputs)), **decoding))

    def metrics(self, call: Call, rows: pd.DataFrame) -> dict[str, Any]:
        """An export has no corpus, so the run too must search these rows alone."""
        return dict(call("evaluate", without_corpus(as_source(rows))))

    def usage(self, export: Path, format: str) -> Usage:
        task = saved_task(export) or self.task
        if format == Gguf.name:
            return gguf_usage(task.card_example, None)
        blanks = loading_blanks(export, format, f"AutoModel{task.architecture}", self.is_trusted)
        blanks |= {"HUB_TASK": task.hub_task, "IN_BATCHES": True} | task.blanks(export)
        code, notes = code_of(f"nbtrain.engines.finetune.snippets.{task.snippet}", **blanks), task.card_notes(format)
        packages = task.card_packages(format)
        if format == Onnx.name:
            return Usage("onnxruntime", packages, code, task.card_example, task.hub_task, notes, tags=["onnx"])
        runtime = "transformers' pipeline" if task.uses_pipeline and not blanks["GIVES_LOGITS"] else "transformers"
        runtime = "peft" if format == PeftAdapter.name else runtime
        return Usage(runtime, packages, code, task.card_example, task.hub_task, notes)
