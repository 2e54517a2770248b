"""The options of an engine for a table, and how its rows are read and split."""

import dataclasses
import math
from dataclasses import dataclass

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.core.options import Names, Text, option
from nbtrain.data.columns import Table, align_table, quoted, without
from nbtrain.data.findings import EXAMPLES, Findings, count_rows
from nbtrain.data.reader import read_table
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import Keys, Split, split_rows
from nbtrain.data.values import is_blank
from nbtrain.engines.base import with_target
from nbtrain.training.torch_options import TorchOptions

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


def resolve_defaults(options: TableOptions, rows: int) -> TableOptions:
    batch_size = options.batch_size or min(max(rows // 20, 16), 256)
    epochs = max(_LEAST_EPOCHS, math.ceil(_LEAST_STEPS * batch_size / rows))
    return dataclasses.replace(
        options,
        batch_size=batch_size,
        epochs=options.epochs or (None if options.max_steps else float(epochs)),
        lr=options.lr or 3e-3,
    )


def read_split(options: TableOptions, findings: Findings) -> Split:
    assert options.features and options.label
    features, label, hints = options.features, options.label, options.read_hints
    rows = labelled_rows(options.data, features, label, hints, findings)
    held = labelled_rows(options.eval, features, label, hints, findings) if isinstance(options.eval, Source) else None
    tested = labelled_rows(options.test, features, label, hints, Findings()) if options.test else None
    cells = rows[features].astype(str)
    are_copies = math.prod(cells.nunique().tolist()) > _ROOM_FOR_CHANCE * len(rows)

    def keys(frame: pd.DataFrame) -> Keys:
        return Keys(list(map(str, frame[features].itertuples(index=False, name=None))), are_copies=are_copies)

    pairs = zip(cells[:EXAMPLES].to_dict("records"), rows[label], strict=False)
    findings.marked = [
        with_target(", ".join(f"{name} {cell}" for name, cell in row.items()), str(truth)) for row, truth in pairs
    ]
    return split_rows(Table(options.data.name, rows), held, tested, keys, options.split_settings, findings)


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
