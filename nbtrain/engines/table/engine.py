"""What an engine for a table declares, and what it gets done for it: reading, splitting and defaults."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.core.option_types import Names, Text
from nbtrain.core.options import option
from nbtrain.data.findings import EXAMPLES, Findings, count_rows
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import HELD_OUT, Keys, Split, split_rows
from nbtrain.data.tables.columns import align_table, find_column, find_columns, is_named_as_id, named_as, quoted
from nbtrain.data.tables.fields import unused_fields
from nbtrain.data.tables.marks import without
from nbtrain.data.tables.reader import read_table
from nbtrain.data.tables.table import Table
from nbtrain.data.values import is_blank
from nbtrain.engines.base import Engine, as_rows, require_room, training_stage
from nbtrain.engines.examples import with_target
from nbtrain.engines.predictor import Predictor
from nbtrain.export.exporter import CHECKED_ROWS, Call, Exporter, Menu, as_source, sampled
from nbtrain.export.usage import Usage, through_nbtrain
from nbtrain.models.folders import engine_of
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Measures, Metrics, choose_metric
from nbtrain.training.stage import Stage
from nbtrain.training.torch_options import TorchOptions

if TYPE_CHECKING:
    import torch

Notes = dict[str, Any]
_LABEL_NAMES = ("label", "target", "class", "y")
_LEAST_STEPS, _LEAST_EPOCHS = 600, 10
_ROOM_FOR_CHANCE = 100
"""Equal rows are chance unless the columns' values could make this many times as many rows as there are."""


@dataclass(frozen=True, kw_only=True)
class TableOptions(TorchOptions):
    label: str | None = option(
        None, Text("COLUMN"), "The column to predict. Default: one named label or target.", group="Data"
    )
    features: list[str] | None = option(
        None, Names("COLUMN,COLUMN"), "The columns to read. Default: all others.", group="Data"
    )


class TableExporter(Exporter):
    """An export is the model's folder, which opens wherever its engine is registered."""

    @staticmethod
    def menu(options: Mapping[str, Any]) -> Menu:
        return {"nbtrain": {}}

    def choose(self) -> dict[str, Any]:
        return {"format": "nbtrain"}

    def columns(self) -> tuple[str, ...]:
        return tuple(self.notes["features"])

    def trial(self, rows: pd.DataFrame, most: int | None, format: str) -> Trial:
        rows = sampled(rows, most or CHECKED_ROWS)
        return Trial(rows[self.notes["features"]].to_dict("records"), rows) if len(rows) else Trial([], None)

    def ask(self, call: Call, inputs: list[Any], decoding: Mapping[str, Any], format: str) -> list[Any]:
        return list(call("predict", as_source(pd.DataFrame(inputs)))["prediction"])

    def usage(self, export: Path, format: str) -> Usage:
        notes = f"First run the code that registers the engine {engine_of(export)}."
        return through_nbtrain(dict.fromkeys(self.notes["features"]), None, notes)


class TableEngine(Engine):
    """A subclass gives `name`, `summary`, `measures` and the abstract methods, and may extend `options`."""

    options: type = TableOptions
    exporter = TableExporter
    extra, requires = "finetune", ("torch", "transformers", "accelerate")
    measures: Measures
    """Each is a function of the columns of `predictions` and of `truth`. The first is the headline."""

    @abstractmethod
    def describe(self, rows: pd.DataFrame, labels: pd.Series, options: Any) -> Notes:
        """Return, as JSON, all that the other methods need to know of the training rows and the options."""

    @abstractmethod
    def build(self, notes: Notes) -> "torch.nn.Module":
        """Return the untrained model."""

    @abstractmethod
    def encode(self, rows: pd.DataFrame, notes: Notes) -> "torch.Tensor":
        """Return the model's input for these rows."""

    @abstractmethod
    def targets(self, labels: pd.Series, notes: Notes) -> "torch.Tensor":
        """Return the labels as `losses` takes them."""

    @abstractmethod
    def losses(self, outputs: "torch.Tensor", targets: "torch.Tensor") -> "torch.Tensor":
        """Return a loss for each row."""

    @abstractmethod
    def predictions(self, outputs: "torch.Tensor", notes: Notes) -> pd.DataFrame:
        """Return a row for each of the model's outputs, with at least the column `prediction`."""

    def baselines(self, rows: pd.DataFrame, labels: pd.Series, held: pd.DataFrame) -> dict[str, Any]:
        """Return what simple methods predict for the `held` rows, each under a phrase that names it."""
        return {}

    def check(self, options: TableOptions, *, thorough: bool) -> tuple[TableOptions, Findings]:
        require_room(options)
        findings, table = Findings(), read_table(options.data, options.read_hints, known_columns=_named(options))
        label = find_column(table, options.label, "--label") if options.label else _label_of(table)
        aside = [label, HELD_OUT, options.split_column and find_column(table, options.split_column, "the split")]
        others = [name for name in table.frame.columns if name not in aside and not is_named_as_id(name)]
        features = find_columns(table, options.features, "--features") if options.features else others
        if not features or label in features:
            raise InputError(f"{table.name} needs columns to learn from besides {label}. Check --features and --label.")
        findings.choices += [] if options.label else [f"--label {quoted(label)}"]
        findings.add_unused(unused_fields(table, [*features, *aside]))
        best_by = choose_metric(options.best_by, (*self.measures, "loss"), options.metric)
        options = dataclasses.replace(options, label=label, features=features, best_by=best_by)
        train = read_split(options, findings).train
        self.describe(train[features], train[label], options)  # So that what it refuses is refused at once.
        if options.test:
            labelled_rows(options.test, features, label, options.read_hints, Findings())
        return resolve_defaults(options, len(train)), findings

    def stages(self, options: TableOptions) -> list[Stage]:
        def train(options: TableOptions, split: Split, context: Context) -> Metrics:
            from nbtrain.engines.table.model import train

            return train(self, options, split, context)

        return [training_stage(train, read=read_split), *self.test_stages(options)]

    def predictor(self, model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
        from nbtrain.engines.table.model import TablePredictor

        return TablePredictor(self, Path(model), device, settings)

    def inputs(self, value: Any) -> Any:
        return super().inputs(as_rows(value))


def read_split(options: TableOptions, findings: Findings) -> Split:
    assert options.features and options.label
    features, label, hints = options.features, options.label, options.read_hints
    rows = labelled_rows(options.data, features, label, hints, findings)
    held = labelled_rows(options.eval, features, label, hints, findings) if isinstance(options.eval, Source) else None
    cells = rows[features].astype(str)
    are_copies = math.prod(cells.nunique().tolist()) > _ROOM_FOR_CHANCE * len(rows)

    def keys(frame: pd.DataFrame) -> Keys:
        return Keys(list(map(str, frame[features].itertuples(index=False, name=None))), are_copies=are_copies)

    pairs = zip(cells[:EXAMPLES].to_dict("records"), rows[label], strict=False)
    findings.marked = [
        with_target(", ".join(f"{name} {cell}" for name, cell in row.items()), str(truth)) for row, truth in pairs
    ]
    return split_rows(Table(options.data.name, rows), held, keys, options.split_settings, findings)


def labelled_rows(
    source: Source, features: list[str], label: str, hints: ReadHints, findings: Findings
) -> pd.DataFrame:
    table = table_with(source, [*features, label], label, hints)
    findings.notes += table.notes
    kept, dropped = without(table.frame, {"with no label": is_blank(table.frame[label])})
    count_rows(findings, table.name, len(table.frame), dropped)
    if not kept.any():
        raise InputError(f"No row of {table.name} has a label in {quoted(label)}. Check --label.")
    return table.frame[kept]


def table_with(source: Source, columns: list[str], label: str, hints: ReadHints) -> Table:
    """Read a table that must have these columns."""
    table = read_table(source, hints, known_columns=columns)
    return align_table(table, columns, columns, label, from_file=source.frame is None)


def resolve_defaults(options: TableOptions, rows: int) -> TableOptions:
    batch_size = options.batch_size or min(max(rows // 20, 16), 256)
    epochs = max(_LEAST_EPOCHS, math.ceil(_LEAST_STEPS * batch_size / rows))
    return dataclasses.replace(
        options,
        batch_size=batch_size,
        epochs=options.epochs or (None if options.max_steps else float(epochs)),
        lr=options.lr or 3e-3,
    )


def _named(options: TableOptions) -> list[str]:
    return [*(options.features or ()), *filter(None, [options.label, options.split_column])]


def _label_of(table: Table) -> str:
    if not (named := named_as(list(table.frame.columns), _LABEL_NAMES)):
        raise InputError(
            f"Which column of {table.name} is the label? Say so with --label. Its columns: {listing(table.frame.columns, 20)}."
        )
    return named[0]
