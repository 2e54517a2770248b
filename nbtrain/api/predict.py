"""Predict a table of any size into a file, a chunk at a time."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from nbtrain.api.exports import exporter_of
from nbtrain.core.errors import InputError, counted
from nbtrain.core.text import say
from nbtrain.data.columns import Table, find_column, match_column, with_fields
from nbtrain.data.sources import Source, suffix_of
from nbtrain.data.writing import table_target, write_table
from nbtrain.engines.predictor import kept_names
from nbtrain.kernels_support.serving.model_client import ServedModel

_LOG_SECONDS = 30.0
_KEPT = "\0kept "


def predict_to_file(
    model: ServedModel, source: Source, path: str | os.PathLike[str], keep: Sequence[str], options: Mapping[str, Any]
) -> Path:
    """`keep` names the input's columns to carry over, and * stands for all."""
    target, rows = table_target(path), 0
    if any(target == file.resolve() for file in source.paths):
        raise InputError(f"--out {path} is the input itself. Give another file.")
    exporter = exporter_of(model)

    def results() -> Iterator[pd.DataFrame]:
        nonlocal rows
        seconds, has = 0.2 if sys.stderr.isatty() else _LOG_SECONDS, set[str]()
        with tqdm(total=_rows_in(source), unit=" rows", mininterval=seconds, delay=1, file=sys.stderr) as progress:
            for given, inputs in exporter.chunks(source):
                kept = _kept(Table(source.name, with_fields(given, keep)), keep, has)
                sides = (kept.add_prefix(_KEPT), model.call("predict", inputs, **options))
                yield pd.concat([side.reset_index(drop=True) for side in sides], axis=1)
                rows += len(given)
                progress.update(len(given))
        if not rows:
            raise InputError(f"{source.name} has no rows.")

    for note in write_table(results(), target, _headings):
        say(note)
    say(f"Wrote {counted(rows, 'row')} to {path}.")
    return target


def with_reading(model: ServedModel, hints: Mapping[str, Any]) -> ServedModel:
    """Return the model, reading files as the `hints` say and not as its training data was read."""
    return replace(model, settings={**model.settings, **hints})


def _kept(table: Table, keep: Sequence[str], seen: set[str]) -> pd.DataFrame:
    """A column that the first chunk had may be absent from a later one, since JSON leaves fields out."""
    if "*" in keep:
        return table.frame
    names = [find_column(table, name, "--keep") for name in keep if name not in seen or match_column(table.frame, name)]
    seen.update(keep)
    return table.frame[list(dict.fromkeys(names))]


def _headings(columns: list[str]) -> list[str]:
    kept = [name for name in columns if name.startswith(_KEPT)]
    names = kept_names([name.removeprefix(_KEPT) for name in kept], set(columns) - set(kept))
    headings = dict(zip(kept, names, strict=True))
    return [headings.get(name, name) for name in columns]


def _rows_in(source: Source) -> int | None:
    """Return the number of rows, where that is known without reading them."""
    if source.frame is not None:
        return len(source.frame)
    try:
        is_parquet = all(suffix_of(path) in (".parquet", ".pq") for path in source.paths)
        return sum(pq.read_metadata(path).num_rows for path in source.paths) if is_parquet else None
    except (pa.ArrowException, OSError):  # The reader will say what is wrong.
        return None
