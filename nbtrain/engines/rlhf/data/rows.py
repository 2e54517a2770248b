"""Any table as one record for each row, for a model that is already trained. This needs no framework."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.tables.reader import read_table
from nbtrain.data.tables.table import Table
from nbtrain.engines.prompts import Prompt
from nbtrain.engines.rlhf.data.dialogue import Dialogue
from nbtrain.engines.rlhf.data.records import Record, read_records
from nbtrain.engines.rlhf.data.shapes import Shape, recognise, without_targets
from nbtrain.engines.rlhf.data.splits import read_by
from nbtrain.engines.rlhf.data.turns import Markers
from nbtrain.engines.rlhf.reward_specs import Spec, wanted_columns

NAMING_OPTIONS = ("prompt", "chosen", "rejected", "label")


def read_rows(
    source: Source,
    settings: Mapping[str, Any],
    markers: Markers | None,
    *,
    prompts_only: bool = False,
    rewards: Sequence[Spec] = (),
) -> tuple[pd.Index, list[Record | None]]:
    """A record for each row, or None where the row is unusable. `settings` are the run's options."""
    given = [settings.get(name) for name in NAMING_OPTIONS]
    table = read_table(source, ReadHints.of(settings), known_columns=[*filter(None, given), *wanted_columns(rewards)])
    frame = table.as_written(table.frame.columns).reset_index(drop=True)
    read = read_by(list(rewards), table)
    if list(frame.columns) in (["0", "1"], ["0", "1", "2"]):
        frame.columns = pd.Index(["prompt", "chosen", "rejected"][: frame.shape[1]])
    numbered = Table(table.name, frame)
    shape = recognise(numbered, Shape(*(name if name in frame.columns else None for name in given)))  # type: ignore[arg-type]
    shape = dataclasses.replace(shape, chosen=None, rejected=None) if prompts_only and shape.prompt else shape
    if rewards:  # They get columns with their types, as in training.
        written = {name: column.reset_index(drop=True) for name, column in table.written.items()}
        numbered = Table(
            table.name, frame.assign(**{name: table.frame[name].array for name in written}), written=written
        )
    records = read_records(numbered, without_targets(shape, read), markers, (), read if rewards else None)[0]
    found = {record.index: record for record in records}
    for position, record in found.items():
        record.index = table.frame.index[position]
    return table.frame.index, [found.get(position) for position in range(len(frame))]


def prompts_in(source: Source, settings: Mapping[str, Any], dialogue: Dialogue) -> tuple[pd.Index, list[Prompt | None]]:
    index, records = read_rows(source, settings, dialogue.markers, prompts_only=True)
    return index, [(record.question if dialogue.plain else record.prompt) if record else None for record in records]
