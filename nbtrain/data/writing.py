"""Write a table that arrives in chunks to Parquet, JSON Lines or CSV. The file appears whole or not at all."""

import csv
import datetime
import json
import math
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from nbtrain.core.errors import InputError, counted
from nbtrain.core.files import clear_abandoned, scratch_beside

_Chunks = Callable[[], Iterator[pd.DataFrame]]
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def table_target(path: str | os.PathLike[str]) -> Path:
    """Refuse at once what could not be written after hours of work."""
    target = Path(path).expanduser().resolve()
    if target.suffix.lower() not in _WRITERS or target.is_dir():
        raise InputError(f"--out {path} must be a file that ends in .parquet, .jsonl or .csv.")
    if not target.parent.is_dir():
        raise InputError(f"--out {path}: the folder {target.parent} does not exist.")
    return target


def write_table(
    chunks: Iterable[pd.DataFrame], target: Path, headings: Callable[[list[Any]], list[str]] = list
) -> list[str]:
    """Chunks wait on disk, since a later one may add a column or a type. `headings` then names all their columns.

    Returns what the user should be told.
    """
    scratch, columns, count = scratch_beside(target), dict[str, None](), 0
    try:
        clear_abandoned(target.parent)
        with tempfile.TemporaryFile(dir=target.parent) as spool:
            for chunk in chunks:
                columns |= dict.fromkeys(chunk.columns)
                pickle.dump(chunk, spool)
                count += 1

            names = headings(list(columns))

            def again() -> Iterator[pd.DataFrame]:
                spool.seek(0)
                for chunk in (pickle.load(spool) for _ in range(count)):
                    whole = chunk.assign(**{name: None for name in columns if name not in chunk})[list(columns)]
                    yield whole.set_axis(names, axis=1)

            with scratch.open("wb") as file:
                notes = _WRITERS[target.suffix.lower()](again, names, file)
                file.flush()
                os.fsync(file.fileno())
        scratch.replace(target)
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}. Give another --out.") from None
    finally:
        scratch.unlink(missing_ok=True)
    return notes


def _write_parquet(chunks: _Chunks, columns: list[str], file: IO[bytes]) -> list[str]:
    types, mixed = dict.fromkeys(columns, pa.null()), set[str]()
    for chunk in chunks():
        for name in types.keys() - mixed:
            try:
                both = [pa.schema([(name, kind)]) for kind in (types[name], pa.array(chunk[name]).type)]
                types[name] = pa.unify_schemas(both, promote_options="permissive")[0].type
            except (pa.ArrowException, OverflowError):
                types[name] = pa.large_string()
                mixed.add(name)
    schema = pa.schema(types)
    with pq.ParquetWriter(file, schema) as writer:
        for chunk in chunks():
            arrays = [
                pa.array(map(_as_text, chunk[name]), kind) if name in mixed else pa.array(chunk[name], kind)
                for name, kind in types.items()
            ]
            writer.write_table(pa.table(arrays, schema=schema))
    return [f"{name} holds values of several types, so it is written as text." for name in sorted(mixed)]


def _write_json_lines(chunks: _Chunks, columns: list[str], file: IO[bytes]) -> list[str]:
    for chunk in chunks():
        lines = (json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False) for row in _rows(chunk))
        file.write("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
    return []


def _write_csv(chunks: _Chunks, columns: list[str], file: IO[bytes]) -> list[str]:
    """Excel needs the BOM to read UTF-8, and quotes to keep a text whole where its own separator is a semicolon."""
    guarded = 0

    def cell(value: Any) -> Any:
        nonlocal guarded
        if isinstance(value, list | dict):
            return json.dumps(value, ensure_ascii=False)
        if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
            guarded += 1
            return f"'{value}"
        return value

    with open(file.fileno(), "w", encoding="utf-8-sig", errors="backslashreplace", newline="", closefd=False) as text:
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(cell, columns))
        for chunk in chunks():
            writer.writerows(map(cell, row) for row in _rows(chunk))
    note = (
        f"{counted(guarded, 'cell')} began as a formula does, and got a ' in front so that a spreadsheet shows text. "
        "Parquet and JSON Lines keep text exactly."
    )
    return [note] if guarded else []


def _rows(chunk: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    return zip(*(map(_plain, column.tolist()) for _, column in chunk.items()), strict=True)


def _plain(value: Any) -> Any:
    """Return the value as JSON holds it."""
    if isinstance(value, str | int):
        return value
    if isinstance(value, np.generic | np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, list | tuple | set):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if pd.isna(value):
        return None
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.isoformat() if isinstance(value, datetime.date) else str(value)


def _as_text(value: Any) -> str | None:
    plain = _plain(value)
    return plain if plain is None or isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


_WRITERS = {".parquet": _write_parquet, ".jsonl": _write_json_lines, ".ndjson": _write_json_lines, ".csv": _write_csv}
