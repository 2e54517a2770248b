"""What an engine for a table declares, and what it gets done for it: reading, splitting and defaults."""

import dataclasses
import traceback
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbtrain.core.errors import InputError, is_out_of_memory, listing
from nbtrain.data.columns import Table, find_column, find_columns, named_as, quoted, unused_fields
from nbtrain.data.findings import Findings, show_kinds
from nbtrain.data.kinds import is_named_as_id
from nbtrain.data.reader import read_table
from nbtrain.data.split import HELD_OUT, Split
from nbtrain.engines.base import Engine, as_rows, require_room, training_stage
from nbtrain.engines.predictor import Predictor
from nbtrain.engines.table.data import TableOptions, read_split, resolve_defaults
from nbtrain.export.exporter import CHECKED_ROWS, Call, Exporter, Menu, Trial, as_source, sampled
from nbtrain.export.usage import Usage, through_nbtrain
from nbtrain.models.folders import engine_of
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Measures, Metrics, choose_metric
from nbtrain.training.stage import Stage

if TYPE_CHECKING:
    import torch

Notes = dict[str, Any]
_LABEL_NAMES = ("label", "target", "class", "y")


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

    def call(self, method: str, *arguments: Any) -> Any:
        """Call one of the subclass's methods, so that a mistake in it is told with its name and its line."""
        try:
            return getattr(self, method)(*arguments)
        except Exception as error:  # The user's code may raise anything.
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            lines = [f", line {frame.lineno}," for frame in traceback.extract_tb(error.__traceback__)[1:2]]
            where = f"{type(self).__name__}.{method}{''.join(lines)}"
            raise InputError(f"{where} raised {type(error).__name__}: {error}") from error

    def check(self, options: TableOptions, *, thorough: bool) -> tuple[TableOptions, Findings]:
        require_room(options)
        findings, table = Findings(), read_table(options.data, options.read_hints, known_columns=_named(options))
        label = find_column(table, options.label, "--label") if options.label else _label_of(table)
        show_kinds(findings, table, options.read_hints)
        aside = [label, HELD_OUT, *options.split_settings.columns(table)]
        others = [name for name in table.frame.columns if name not in aside and not is_named_as_id(name)]
        features = find_columns(table, options.features, "--features") if options.features else others
        if label in features:
            raise InputError(f"--features names {label}, which is the label. Leave it out.")
        if not features:
            raise InputError(f"{table.name} needs columns to learn from besides {label}. Check --features and --label.")
        findings.choices += [] if options.label else [f"--label {quoted(label)}"]
        findings.add_unused(unused_fields(table, [*features, *aside]))
        best_by = choose_metric(options.best_by, (*self.measures, "loss"), options.metric)
        options = dataclasses.replace(options, label=label, features=features, best_by=best_by)
        train = read_split(options, findings).train
        self.call("describe", train[features], train[label], options)  # So that what it refuses is refused at once.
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


def _named(options: TableOptions) -> list[str]:
    return [*(options.features or ()), *filter(None, [options.label]), *options.shaping_columns]


def _label_of(table: Table) -> str:
    if not (named := named_as(list(table.frame.columns), _LABEL_NAMES)):
        raise InputError(
            f"Which column of {table.name} is the label? Say so with --label. "
            f"Its columns: {listing(table.frame.columns, 20)}."
        )
    return named[0]
