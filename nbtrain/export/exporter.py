"""What an engine says about handing its models over. The kernel imports this, so the work goes through `call`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.core.files import read_json
from nbtrain.data import snapshots
from nbtrain.data.reader import TableReader, read_table
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import sample_positions
from nbtrain.export.formats.pretrained import FORMATS, Gguf, Onnx, PeftAdapter
from nbtrain.export.usage import Usage
from nbtrain.models.folders import SOURCE, engine_of, format_of, read_notes
from nbtrain.training.results import EVAL_ROWS

Call = Callable[..., Any]
"""`call(method, *arguments, **keywords)` asks a model server."""
Chunk = tuple[pd.DataFrame, Source]
"""Some rows as the user has them, and as `predict` is to get them."""
Menu = dict[str, Mapping[str, tuple[str, ...]]]
"""Formats, the default first, with the values of each one's keywords."""
CHECKED_ROWS, GENERATED_ROWS, CHUNK_ROWS = 200, 8, 4096
_READ_ROWS = 10_000
GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 24}
"""How a check decodes. Runtimes count repeats differently, so that is off."""


@dataclass
class Trial:
    """What the run and its export are both asked."""

    inputs: list[Any]
    """As the card's `predict` takes them."""
    labelled: pd.DataFrame | None
    overlong: list[Any] = field(default_factory=list)
    """Inputs that are longer than the model takes."""
    decoding: dict[str, Any] = field(default_factory=dict)


class Exporter(ABC):
    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        self.model, self.settings, self.hints = model, settings, ReadHints.of(settings)
        self.notes = read_notes(Path(model), engine_of(Path(model)) or "") or {}

    @staticmethod
    @abstractmethod
    def menu(options: Mapping[str, Any]) -> Menu:
        """Return the formats of a run with these options, the default first, and the values of each one's keywords."""

    @abstractmethod
    def choose(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        """Return the checked keywords of `export`, with `format` filled in."""

    def write(self, call: Call, folder: Path, choice: Mapping[str, Any]) -> list[str]:
        """Write the model, and return what the user must know about the result."""
        call("export", folder, **choice)
        return []

    def held_out(self, stage: Path) -> pd.DataFrame | None:
        """Return a stage's evaluation rows."""
        return snapshots.load(stage / EVAL_ROWS) if (stage / EVAL_ROWS).exists() else None

    def read(self, source: Source) -> pd.DataFrame:
        """Return the head of other labelled data, as `held_out` would have it."""
        table = read_table(source, self.hints, known_columns=self.columns(), most_rows=_READ_ROWS)
        return table.as_written(table.frame.columns)

    @abstractmethod
    def trial(self, rows: pd.DataFrame, most: int | None, format: str) -> Trial: ...

    @abstractmethod
    def ask(self, call: Call, inputs: list[Any], decoding: Mapping[str, Any], format: str) -> list[Any]:
        """Return a predictor's answers, in the form that the card's `predict` gives them."""

    def metrics(self, call: Call, rows: pd.DataFrame) -> dict[str, Any]:
        metrics: dict[str, Any] = call("evaluate", as_source(rows))
        return metrics

    @abstractmethod
    def usage(self, export: Path, format: str) -> Usage: ...

    def columns(self) -> tuple[str, ...]:
        """Return the columns that the model reads, which tell a file's header from its data."""
        return ()

    def chunks(self, source: Source) -> Iterator[Chunk]:
        """Yield the rows in chunks, for predicting a table of any size."""
        for chunk in TableReader(source, self.hints, self.columns(), exact=True).chunks(CHUNK_ROWS):
            yield chunk, Source(source.name, frame=chunk)


def as_source(rows: pd.DataFrame) -> Source:
    return Source("the evaluation rows", frame=rows)


def sampled(rows: pd.DataFrame, most: int) -> pd.DataFrame:
    return rows.iloc[sample_positions(len(rows), most, 0)]


def menu_of(formats: Sequence[str], options: Mapping[str, Any]) -> Menu:
    has_adapter = options.get("lora") or options.get("quantize")
    return {name: FORMATS[name].precisions for name in formats if name != PeftAdapter.name or has_adapter}


class PretrainedExporter(Exporter):
    formats: Sequence[str]
    kind: str
    """For messages, such as "A reward model"."""

    @property
    def is_trusted(self) -> bool:
        return bool(self.settings.get("trust_remote_code"))

    @property
    def config(self) -> dict[str, Any]:
        return dict(
            read_json(Path(self.model, "config.json")) or read_json(Path(self.model, SOURCE, "config.json"), {})
        )

    def choose(self, format: str | None = None, dtype: Any = None, quantization: str | None = None) -> dict[str, Any]:
        if (format := str(format or self.formats[0])) not in self.formats:
            problem = (
                f"{self.kind} cannot be exported as {format}" if format in FORMATS else f"There is no format {format}"
            )
            raise InputError(f"{problem}.{did_you_mean(format, self.formats)} Choose from {listing(self.formats)}.")
        choice = FORMATS[format].choice(dtype, quantization)
        if (own := format_of(Path(self.model))) in (Onnx.name, Gguf.name):
            raise InputError(f"An export in {own} cannot be converted. Export the run, or its transformers export.")
        FORMATS[format].require_fitting(self.model, self.config)
        return choice

    def write(self, call: Call, folder: Path, choice: Mapping[str, Any]) -> list[str]:
        """Write it from a model on the CPU, so that a GPU need not have room for merging."""
        return list(call("export_on_cpu", folder, **choice))
