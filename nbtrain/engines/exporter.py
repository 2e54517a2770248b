"""What an engine says about handing its models over. The kernel imports this, so the work goes through `call`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from nbtrain.data import snapshots
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.splits import sample_positions
from nbtrain.data.tables.reader import TableReader, read_table
from nbtrain.models.exports.snippets import Usage
from nbtrain.models.notes import read_notes
from nbtrain.training.results import EVAL_ROWS

Call = Callable[..., Any]
"""`call(method, *arguments, **keywords)` asks a model server."""
Chunk = tuple[pd.DataFrame, Source]
"""Some rows as the user has them, and as `predict` is to get them."""
CHECKED_ROWS, GENERATED_ROWS, CHUNK_ROWS = 200, 8, 4096
_READ_ROWS = 10_000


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
    engine: ClassVar[str]

    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        self.model, self.settings, self.hints = model, settings, ReadHints.of(settings)
        self.notes = read_notes(Path(model), self.engine) or {}

    @staticmethod
    @abstractmethod
    def menu(options: Mapping[str, Any]) -> dict[str, Mapping[str, tuple[str, ...]]]:
        """The formats of a run with these options, the default first, and the values of each one's keywords."""

    @abstractmethod
    def choose(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        """The checked keywords of `export`, with `format` filled in."""

    def write(self, call: Call, folder: Path, choice: Mapping[str, Any]) -> list[str]:
        """Returns what the user must know about the result."""
        call("export", folder, **choice)
        return []

    def held_out(self, stage: Path) -> pd.DataFrame | None:
        """A stage's evaluation rows."""
        return snapshots.load(stage / EVAL_ROWS) if (stage / EVAL_ROWS).exists() else None

    def read(self, source: Source) -> pd.DataFrame:
        """The head of other labelled data, as `held_out` would have it."""
        table = read_table(source, self.hints, known_columns=self.columns(), most_rows=_READ_ROWS)
        return table.as_written(table.frame.columns)

    @abstractmethod
    def trial(self, rows: pd.DataFrame, most: int | None, format: str) -> Trial: ...

    @abstractmethod
    def ask(self, call: Call, inputs: list[Any], decoding: Mapping[str, Any], format: str) -> list[Any]:
        """A predictor's answers, in the form that the card's `predict` gives them."""

    def metrics(self, call: Call, rows: pd.DataFrame) -> dict[str, Any]:
        metrics: dict[str, Any] = call("evaluate", as_source(rows))
        return metrics

    @abstractmethod
    def usage(self, export: Path, format: str) -> Usage: ...

    def columns(self) -> tuple[str, ...]:
        """Those that the model reads, which tell a file's header from its data."""
        return ()

    def chunks(self, source: Source) -> Iterator[Chunk]:
        """For predicting a table of any size."""
        for chunk in TableReader(source, self.hints, self.columns(), exact=True).chunks(CHUNK_ROWS):
            yield chunk, Source(source.name, frame=chunk)


def exporter_class(engine: str) -> type[Exporter]:
    kind: type[Exporter] = import_module(f"nbtrain.engines.{engine}.exporter").EXPORTER
    return kind


def as_source(rows: pd.DataFrame) -> Source:
    return Source("the evaluation rows", frame=rows)


def sampled(rows: pd.DataFrame, most: int) -> pd.DataFrame:
    return rows.iloc[sample_positions(len(rows), most, 0)]
