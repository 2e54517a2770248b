"""Data is encoded once into parts on disk, and streamed from there. Memory does not grow with its rows."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.core.files import new_folder, read_json, remove_folder, write_json
from nbtrain.data.columns import Table, align, match_column
from nbtrain.data.labels import UNKNOWN
from nbtrain.data.reader import TableReader, described_files
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.values import is_missing, weights_of
from nbtrain.engines.widedeep.data.cells import coarse_feature
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.data.signs import Rows, as_arrow_texts, encode, hash_texts, take_signs
from nbtrain.engines.widedeep.data.targets import is_labelled, target_values
from nbtrain.training.context import Context

PART_ROWS = 1 << 15
_ARRAYS = ("counts", "signs", "numbers", "starts")


def aligned_chunks(
    source: Source,
    schema: Schema,
    hints: ReadHints,
    *,
    labelled: bool,
    rows: int | None = None,
    also: Sequence[str | None] = (),
) -> Iterator[pd.DataFrame]:
    """`labelled` rows also have the columns in `also`."""
    extra = [*schema.label_columns, *filter(None, also)] if labelled else []
    wanted = list(dict.fromkeys([*schema.inputs, *extra]))
    reader = TableReader(source, hints, tuple(wanted))
    for chunk in reader.chunks(rows or PART_ROWS):
        absent = [name for name in schema.inputs if match_column(chunk, name) is None] if reader.is_sparse else []
        if (
            len(absent) < len(schema.inputs) / 2 or rows
        ):  # A few features that none of these records has are just missing.
            chunk = chunk.assign(**dict.fromkeys(absent))
        if reader.format == "libfm":  # A slot with no form takes each feature as an id.
            coarse = [slot.name for slot in schema.slots if not slot.form and slot.name in chunk.columns]
            chunk = chunk.assign(**{name: chunk[name].map(_coarse, na_action="ignore") for name in coarse})
        yield align(
            Table(source.name, chunk), wanted, columns_of(chunk, schema, labelled), schema.label, from_file=True
        )


def columns_of(chunk: pd.DataFrame, schema: Schema, labelled: bool) -> list[str]:
    """Return the training table's columns. A file to predict, with no header, may lack all of several labels."""
    is_short = not labelled and chunk.shape[1] == len(schema.columns) - len(schema.targets)
    return [name for name in schema.columns if not (is_short and name in schema.label_columns[1:])]


def group_signs(column: pd.Series) -> np.ndarray:
    """Return a number for each row's value of --rank-by. 0 where it has none."""
    return np.where(is_missing(column), np.uint64(0), hash_texts("", as_arrow_texts(column)))


def _coarse(features: list[str]) -> list[str]:
    return [coarse_feature(feature) for feature in features]


@dataclass(frozen=True)
class Part:
    path: Path
    first_row: int
    rows: int

    def array(self, name: str) -> np.ndarray:
        return np.asarray(np.load(self.path / f"{name}.npy", mmap_mode="r"))

    def targets(self) -> np.ndarray:
        """Return the targets as `target_values` gives them.

        `labels` holds a single click, and otherwise only which rows have a label.
        """
        return self.array("targets") if (self.path / "targets.npy").exists() else self.array("labels")[:, None]

    def weights(self) -> np.ndarray:
        return self.array("weights") if (self.path / "weights.npy").exists() else np.ones(self.rows, np.float32)


class OpenPart:
    def __init__(self, part: Part) -> None:
        self._arrays = {name: part.array(name) for name in _ARRAYS} | {
            "targets": part.targets(),
            "weights": part.weights(),
        }

    def take(self, rows: np.ndarray) -> tuple[Rows, np.ndarray, np.ndarray]:
        arrays = self._arrays
        signs = take_signs(arrays["signs"], arrays["starts"], rows)
        return (
            Rows(arrays["counts"][rows], signs, arrays["numbers"][rows]),
            arrays["targets"][rows],
            arrays["weights"][rows],
        )


def encode_source(source: Source, schema: Schema, hints: ReadHints, folder: Path, context: Context) -> list[Part]:
    """Ranks take files in turn or, where there are fewer files than ranks, the parts of each file."""
    if not (folder / "parts.json").exists():
        context.ranks.barrier()
        if context.is_main:
            remove_folder(folder)
        context.ranks.barrier()
        sizes = {
            name: rows
            for found in context.ranks.gather(_encode_share(source, schema, hints, folder, context))
            for name, rows in found.items()
        }
        if not sizes:
            raise InputError(f"{source.name} has no rows.")
        if context.is_main:
            write_json(folder / "parts.json", sorted(sizes.items()))
    context.ranks.barrier()
    parts: list[Part] = []
    for name, rows in read_json(folder / "parts.json"):
        parts.append(Part(folder / name, parts[-1].first_row + parts[-1].rows if parts else 0, rows))
    return parts


def _encode_share(source: Source, schema: Schema, hints: ReadHints, folder: Path, context: Context) -> dict[str, int]:
    """Each chunk is encoded on a second thread while the next is read."""
    sizes: dict[str, int] = {}
    with ThreadPoolExecutor(1) as encoder:
        encoding = encoder.submit(lambda: None)
        for name, chunk, file_name in _own_chunks(source, schema, hints, context):
            encoding.result()
            encoding = encoder.submit(_write_part, folder / name, chunk, schema, file_name)
            sizes[name] = len(chunk)
            context.report.progress("Reading", done=sum(sizes.values()) * context.world_size, unit="rows")
        encoding.result()
    return sizes


def _own_chunks(
    source: Source, schema: Schema, hints: ReadHints, context: Context
) -> Iterator[tuple[str, pd.DataFrame, str]]:
    """Yield each chunk with the names of its part and its file."""
    files = [replace(source, name=str(path), paths=(path,)) for path in described_files(source, hints, [])] or [source]
    by_file = len(files) >= context.world_size
    for file_number, file in enumerate(files):
        if (by_file and file_number % context.world_size != context.rank) or (len(files) > 1 and not file.size):
            continue
        for number, chunk in enumerate(
            aligned_chunks(file, schema, hints, labelled=True, also=(schema.weight, schema.rank_by))
        ):
            if by_file or (file_number + number) % context.world_size == context.rank:
                yield f"{file_number:06}-{number:06}", chunk, file.name


def _write_part(path: Path, chunk: pd.DataFrame, schema: Schema, source: str) -> None:
    try:
        rows = encode(chunk, schema)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    starts = np.concatenate([[0], np.cumsum(rows.counts.sum(1, dtype=np.int64))])
    values = target_values(chunk, schema, source)
    first = np.nan_to_num(values[:, 0]) if schema.classes else 0
    arrays = {**vars(rows), "starts": starts, "labels": np.where(is_labelled(values), first, UNKNOWN).astype(np.int8)}
    arrays |= {} if schema.is_one_click else {"targets": values}
    if schema.weight:
        arrays["weights"] = np.ones(len(chunk), np.float32)
        arrays["weights"][is_labelled(values)] = weights_of(chunk[schema.weight][is_labelled(values)], is_whole=False)
    arrays |= {"groups": group_signs(chunk[schema.rank_by])} if schema.rank_by else {}
    with new_folder(path) as scratch:
        for name, array in arrays.items():
            np.save(scratch / f"{name}.npy", array)
