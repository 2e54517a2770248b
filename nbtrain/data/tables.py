"""The one table reader: any source, whole or in chunks."""

import io
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data import delimited, json_records, libfm, plain_text, snapshots, tfrecord
from nbtrain.data.encodings import open_bytes, open_text
from nbtrain.data.header import has_header
from nbtrain.data.objects import from_rows, unique_names
from nbtrain.data.sources import ReadHints, Source, suffix_of
from nbtrain.data.values import with_types

Format = Literal["delimited", "json", "parquet", "xlsx", "conll", "text", "tfrecord", "libfm"]
_FORMAT_OF_SUFFIX: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tab", ".psv"), "delimited"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    **dict.fromkeys((".conll", ".iob", ".bio"), "conll"),
    **dict.fromkeys((".tfrecord", ".tfrecords"), "tfrecord"),
    **dict.fromkeys((".libfm", ".libsvm", ".ffm"), "libfm"),
    ".md": "text",
}
_RECORD_READERS = {
    "json": json_records.read_records,
    "conll": plain_text.read_conll,
    "text": plain_text.read_lines,
    "tfrecord": tfrecord.read_records,
    "libfm": libfm.read_records,
}
CHUNK_ROWS = 50_000
_QUICK_BYTES, _QUICK_ROWS = 6 << 20, 5000


@dataclass
class Table:
    name: str
    frame: pd.DataFrame
    """A file's rows are numbered from 0, as pandas numbers them. A frame keeps its index."""
    whole: bool = True
    notes: list[str] = field(default_factory=list)


def read_table(
    source: Source, hints: ReadHints, *, known_columns: Iterable[str] = (), most_rows: int | None = None
) -> Table:
    """Read a source, or its first `most_rows`. `known_columns` help to tell a header from data."""
    if source.frame is not None:
        return Table(source.name, source.frame)
    reader = TableReader(source, hints, tuple(known_columns))
    chunks = list(reader.chunks() if most_rows is None else islice(reader.chunks(most_rows), 1))
    if not chunks:
        raise InputError(f"{source.name} has no rows.")
    frame = pd.concat(chunks) if len(chunks) > 1 else chunks[0]
    whole = most_rows is None or (len(source.paths) == 1 and len(frame) != most_rows)
    return Table(source.name, with_types(frame) if reader.untyped else frame, whole, reader.notes)


def read_head(source: Source, hints: ReadHints, *, known_columns: Iterable[str] = (), thorough: bool = False) -> Table:
    """The whole table if that is quick or `thorough`, else its head."""
    whole = thorough or source.size <= _QUICK_BYTES
    return read_table(source, hints, known_columns=known_columns, most_rows=None if whole else _QUICK_ROWS)


def format_of(path: Path, hints: ReadHints) -> Format:
    suffix = suffix_of(path)
    if suffix in _FORMAT_OF_SUFFIX:
        return _FORMAT_OF_SUFFIX[suffix]
    if suffix == ".xls":
        raise InputError(f"{path} is in Excel's old format. Save it as xlsx or CSV.")
    if hints.sep is not None:
        return "delimited"
    if hints.prose and suffix != ".tsv":
        return "text"
    with open_bytes(path) as raw:
        if not path.name.endswith(".gz") and raw.read(4) == b"PAR1":
            return "parquet"
    if tfrecord.is_tfrecord(path):
        return "tfrecord"
    if libfm.is_libfm(path, hints.encoding):
        return "libfm"
    if plain_text.is_conll(path, hints.encoding):
        return "conll"
    with open_text(path, hints.encoding) as file:
        if file.read(200).lstrip().startswith(('{"', '[{"')):
            return "json"
    return "delimited" if suffix == ".tsv" or hints.tabular or delimited.sniff(path, hints).is_convincing else "text"


class TableReader:
    """Streams a source in chunks. Fields of delimited files stay text here, so every chunk has the same types."""

    def __init__(self, source: Source, hints: ReadHints, known_columns: tuple[str, ...] = ()) -> None:
        self.source, self.hints, self.known_columns = source, hints, known_columns
        self.notes: list[str] = []
        self.untyped = False
        self.is_sparse = False
        """Whether the format lets a record leave out fields, so that a chunk may lack columns."""

    def chunks(self, rows: int = CHUNK_ROWS) -> Iterator[pd.DataFrame]:
        if (frame := self.source.frame) is not None:
            yield from (frame.iloc[start : start + rows] for start in range(0, len(frame), rows))
            return
        position = 0
        first: tuple[Path, set[str]] | None = None
        for path in self.source.paths:
            if len(self.source.paths) > 1 and not path.stat().st_size:
                continue  # Jobs that write many parts leave some empty.
            kind = format_of(path, self.hints)
            self.is_sparse = kind in ("json", "tfrecord", "libfm")
            for chunk in self._file_chunks(path, kind, rows):
                first = first or (path, set(chunk.columns))
                if not self.is_sparse and set(chunk.columns) != first[1]:
                    raise InputError(
                        f"{path} has the columns {listing(chunk.columns)}, but {first[0].name} has "
                        f"{listing(sorted(first[1]))}. Give a pattern that matches only files of one kind."
                    )
                if isinstance(chunk.index, pd.RangeIndex):
                    chunk.index = pd.RangeIndex(position, position + len(chunk))
                position += len(chunk)
                yield chunk

    def _file_chunks(self, path: Path, kind: Format, rows: int) -> Iterator[pd.DataFrame]:
        if kind == "parquet":
            yield from _parquet_chunks(path, rows)
        elif kind == "xlsx":
            yield from self._sheet_chunks(path, rows)
        elif kind == "delimited":
            layout = delimited.sniff(path, self.hints, self.known_columns)
            self.untyped = True
            self._note_layout(path, layout.preamble, layout.header is not None)
            yield from delimited.read_chunks(path, self.hints, layout, self.notes, rows)
        else:
            self.untyped = kind == "libfm"
            for items in _batches(_RECORD_READERS[kind](path, self.hints.encoding), rows):
                chunk = from_rows(items)
                yield chunk.set_axis(unique_names(chunk.columns), axis=1)

    def _note_layout(self, path: Path, preamble: int, headed: bool) -> None:
        if preamble:
            self.notes.append(f"{path.name}: skipped {counted(preamble, 'line')} above the table.")
        if not headed and self.hints.header is None:
            self.notes.append(f"{path.name} has no header, so its columns are 0, 1 and so on. --header overrides that.")

    def _sheet_chunks(self, path: Path, rows: int) -> Iterator[pd.DataFrame]:
        import openpyxl

        try:
            with open_bytes(path) as file:
                book = openpyxl.load_workbook(io.BytesIO(file.read()), read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError) as error:
            raise InputError(f"{path} is not a readable xlsx file ({error}). Save it again, or as CSV.") from None
        for sheet in book.worksheets:
            cells = (row for row in sheet.iter_rows(values_only=True) if any(cell is not None for cell in row))
            if head := list(islice(cells, 200)):
                break
        else:
            return
        if len(book.worksheets) > 1:
            self.notes.append(f"{path.name}: read the sheet {sheet.title!r}. For another, pass pandas.read_excel(...).")
        width = max(map(len, head))
        texts = [["" if cell is None else str(cell) for cell in row] + [""] * (width - len(row)) for row in head]
        start = delimited.table_start(
            texts, sum(any(column) for column in zip(*texts, strict=True)), self.known_columns
        )
        headed = self.hints.header
        if headed is None:
            headed = has_header(texts[start], texts[start + 1 :], self.known_columns)
        self._note_layout(path, start, headed)
        columns = unique_names(texts[start] if headed else range(width))
        body = (row for row in chain(head[start + headed :], cells) if not (headed and row == head[start]))
        for records in _batches(body, rows):
            padded = [(*row, *[None] * width)[:width] for row in records]
            yield from_rows(padded).set_axis(columns, axis=1)


def _parquet_chunks(path: Path, rows: int) -> Iterator[pd.DataFrame]:
    try:
        if snapshots.is_snapshot(path):
            yield snapshots.load(path)
            return
        for batch in pq.ParquetFile(path).iter_batches(rows):
            chunk = batch.to_pandas(integer_object_nulls=True)
            yield chunk.set_axis(unique_names(chunk.columns), axis=1)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}). Write or download it again.") from None


def _batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
