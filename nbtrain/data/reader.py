"""The one table reader: any source, whole or in chunks."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data import limits
from nbtrain.data.columns import Table, match_column, rows_of_part, with_fields
from nbtrain.data.encodings import encoding_notes, open_bytes, open_text
from nbtrain.data.formats import (
    beir,
    conll,
    delimited,
    gettext,
    json_records,
    labelled_lines,
    parquet,
    plain_text,
    tfrecord,
    translation_units,
    xlsx,
)
from nbtrain.data.formats.reading import Reading
from nbtrain.data.kinds import CATEGORY, IMAGE, TEXT, converted, kind_of
from nbtrain.data.mapping import Numbered, as_frame, mapped, records_of
from nbtrain.data.sources import ReadHints, Source, is_beir, suffix_of
from nbtrain.data.values import is_blank, typed

_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".csv", ".tab", ".psv"), "delimited"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    **dict.fromkeys((".conll", ".iob", ".iob2", ".bio"), "conll"),
    **dict.fromkeys((".tfrecord", ".tfrecords"), "tfrecord"),
    **dict.fromkeys((".libfm", ".libsvm", ".ffm"), "libfm"),
    **dict.fromkeys((".xlf", ".xliff"), "xliff"),
    ".md": "text",
    ".conllu": "conllu",
    ".tmx": "tmx",
    ".po": "po",
}
_RECORD_READERS: dict[str, Callable[[Path, Reading], Iterator[dict[str, Any]]]] = {
    "json": json_records.read_records,
    "xlsx": xlsx.read_records,
    "conll": conll.read_conll,
    "conllu": conll.read_conllu,
    "fasttext": labelled_lines.read_fasttext,
    "text": plain_text.read_records,
    "tfrecord": tfrecord.read_records,
    "libfm": labelled_lines.read_libfm,
    "tmx": translation_units.read_tmx,
    "xliff": translation_units.read_xliff,
    "po": gettext.read_records,
}
_WITH_OWN_ENCODING = ("parquet", "xlsx", "tfrecord", "tmx", "xliff")
CHUNK_ROWS, _CHUNK_BYTES = 50_000, 256 << 20
_QUICK_BYTES, _QUICK_ROWS, _HEAD_BYTES = 6 << 20, 5000, 32 << 20
_FEWEST_HEAD_ROWS, _MOST_SERIES = 20, 200
_RAW_ROWS = 10_000
"""The types of raw records' columns are chosen for this many rows at a time, whoever reads them."""
LINES = "none"
"""As --sep, this makes each line one field."""


def read_table(
    source: Source, hints: ReadHints, *, known_columns: Iterable[str] = (), most_rows: int | None = None
) -> Table:
    """Read a source, or its first `most_rows`. `known_columns` tell a header from data, and may be nested fields."""
    known = tuple(known_columns)
    if source.frame is not None:
        return with_types(Table(source.name, with_fields(source.frame, known)), hints)
    reader = TableReader(source, hints, known, exact=True)
    chunks, whole = _all_chunks(reader) if most_rows is None else reader.head(most_rows)
    if not chunks:
        raise InputError(f"{source.name} has no rows.")
    written = pd.concat(chunks) if len(chunks) > 1 else chunks[0]
    columns = {str(name): _typed(column, reader) for name, column in written.items()}
    changed = {name: written[name] for name, column in columns.items() if column.dtype != written[name].dtype}
    frame = pd.DataFrame({name: column.array for name, column in columns.items()}, index=written.index)
    return with_types(Table(source.name, frame, whole, reader.declared, changed), hints)


def declare_types(table: Table, hints: ReadHints) -> None:
    """Record the kinds that --types gives. Data to predict may lack some of those columns."""
    for given, kind in hints.types.items():
        if name := match_column(table.frame, given):
            table.declared.kinds[name] = kind_of(table.written.get(name, table.frame[name]).rename(name), kind)


def with_types(table: Table, hints: ReadHints) -> Table:
    """Return the table with the lists, numbers, times and texts that --types says its columns stand for."""
    declare_types(table, hints)
    frame, written = table.frame, dict(table.written)
    for name, kind in table.declared.kinds.items():
        if kind.name == TEXT and frame[name].dtype.kind in "iufb":
            frame = frame.assign(**{name: written.pop(name, frame[name].astype("str")).array})
        elif kind.name not in (CATEGORY, TEXT, IMAGE):
            frame = frame.assign(**{name: converted(written.pop(name, frame[name]), kind.settled(table.name)).array})
    return replace(table, frame=frame, written=written)


def read_head(source: Source, hints: ReadHints, *, known_columns: Iterable[str] = (), thorough: bool = False) -> Table:
    """Return the whole table if that is quick or `thorough`, else its head."""
    if thorough:
        return read_table(source, hints, known_columns=known_columns)
    rows = 1 << 62 if is_quick(source) else _QUICK_ROWS
    return read_table(source, hints, known_columns=known_columns, most_rows=rows)


def is_quick(source: Source) -> bool:
    """Say whether all of it can be read while the user waits."""
    return source.size <= _QUICK_BYTES


def _typed(column: pd.Series, reader: "TableReader") -> pd.Series:
    if reader.untyped:
        return typed(column)
    is_mixed = column.dtype == object and pd.api.types.infer_dtype(column.dropna()) == "mixed-integer-float"
    return column.infer_objects() if is_mixed else column


def _all_chunks(reader: "TableReader") -> tuple[list[pd.DataFrame], bool]:
    limits.check_fits(reader.source.name, reader.source.size)
    chunks, size = [], 0
    for chunk in reader.chunks(most_bytes=_HEAD_BYTES):
        chunks.append(chunk)
        limits.check_fits(reader.source.name, size := size + _bytes_in(chunk))
    return chunks, True


def _bytes_in(chunk: pd.DataFrame) -> int:
    return int(chunk.memory_usage(deep=True).sum())


def format_of(path: Path, hints: ReadHints) -> str:
    suffix = suffix_of(path)
    if hints.sep == LINES:
        return "text"
    if suffix == ".conll" and conll.is_conllu(path, hints.encoding):
        return "conllu"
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
    for kind, is_kind in (
        ("libfm", labelled_lines.is_libfm),
        ("fasttext", labelled_lines.is_fasttext),
        ("conllu", conll.is_conllu),
        ("conll", conll.is_conll),
    ):
        if is_kind(path, hints.encoding):
            return kind
    with open_text(path, hints.encoding) as file:
        start = file.read(500).lstrip()
    if start.startswith(('{"', '[{"')):
        return "json"
    if start.startswith("<") and (roots := [kind for kind in ("tmx", "xliff") if f"<{kind} " in start]):
        return roots[0]
    return "delimited" if suffix == ".tsv" or hints.tabular or delimited.sniff(path, hints).is_convincing else "text"


def described_files(source: Source, hints: ReadHints, notes: list[str]) -> tuple[Path, ...]:
    """Return the files that have the columns which flags name, if only some have them."""
    series: dict[tuple[Path, str], Path] = {}  # Numbered parts are alike, so the first of them stands for all.
    firsts = [series.setdefault((path.parent, re.sub(r"\d+", "", path.name)), path) for path in source.paths]
    if not hints.described or source.map or hints.by_folder or not 1 < len(series) <= _MOST_SERIES:
        return source.paths
    is_described = {path: _has_columns(path, hints) for path in series.values()}
    kept = tuple(path for path, first in zip(source.paths, firsts, strict=True) if is_described[first])
    if kept and (others := [path.name for path in source.paths if path not in kept]):
        notes.append(f"{source.name}: left out {listing(others)}, for want of the columns {listing(hints.described)}.")
    return kept or source.paths


def _has_columns(path: Path, hints: ReadHints) -> bool:
    reader = TableReader(Source(path.name, paths=(path,)), hints, hints.described)
    try:
        head = next(reader.chunks(_QUICK_ROWS), pd.DataFrame())
    except InputError:  # Reading it will say what is wrong, so that no damaged part is passed over.
        return True
    return all(match_column(head, name) for name in hints.described if not name.isdigit())


class TableReader:
    """Streams a source in chunks. Fields of delimited files stay text here, so every chunk has the same types."""

    def __init__(
        self, source: Source, hints: ReadHints, known_columns: tuple[str, ...] = (), *, exact: bool = False
    ) -> None:
        """If `exact`, whole numbers among decimals stay whole."""
        self.source, self._reading, self._exact = source, Reading(hints, known_columns), exact
        self.declared = self._reading.declared
        self.format: str | None = None
        """Of the file that is being read."""

    @property
    def untyped(self) -> bool:
        return self.format in ("delimited", "libfm")

    @property
    def is_sparse(self) -> bool:
        """Say whether the format lets a record leave out fields, so that a chunk may lack columns."""
        return self.format in ("json", "tfrecord", "libfm", "tmx", "xliff", "mapped")

    def head(
        self, rows: int, chunk_rows: int = CHUNK_ROWS, most_bytes: int = _HEAD_BYTES
    ) -> tuple[list[pd.DataFrame], bool]:
        """Return the first chunks, up to about that many rows or bytes, and whether they are all."""
        chunks, count, size = [], 0, 0
        for chunk in self.chunks(min(rows, chunk_rows), most_bytes):
            chunks.append(chunk)
            count, size = count + len(chunk), size + _bytes_in(chunk)
            # One huge cell must not be all that the columns are judged by.
            if count >= rows or size > most_bytes * (1 if count >= _FEWEST_HEAD_ROWS else 8):
                return chunks, False
        return chunks, True

    def chunks(self, rows: int = CHUNK_ROWS, most_bytes: int = _CHUNK_BYTES) -> Iterator[pd.DataFrame]:
        """A chunk has fewer rows at a file's end, and where its text would pass `most_bytes`."""
        known = self._reading.known_columns
        if (frame := self.source.frame) is not None:
            yield from (with_fields(frame.iloc[start : start + rows], known) for start in range(0, len(frame), rows))
            return
        position = 0
        first: tuple[Path, set[str]] | None = None
        for path, chunk in (self._mapped_chunks if self.source.map else self._chunks_of_files)(rows, most_bytes):
            first = first or (path, set(chunk.columns))
            if path != first[0]:  # Its header may differ in case.
                spelt = {name.casefold(): name for name in first[1] if name not in chunk.columns}
                chunk = chunk.rename(
                    columns={name: spelt.get(name.casefold(), name) for name in set(chunk.columns) - first[1]}
                )
            if not self.is_sparse and set(chunk.columns) != first[1]:
                raise InputError(
                    f"{path} has the columns {listing(chunk.columns)}, but {first[0].name} has "
                    f"{listing(sorted(first[1]))}. Name the files to read, or their columns, as with --label."
                )
            if isinstance(chunk.index, pd.RangeIndex) and not self.source.map:
                chunk.index = pd.RangeIndex(position, position + len(chunk))
            position += len(chunk)
            if not self.source.part or len(chunk := rows_of_part(chunk, self.source.part)):
                yield with_fields(chunk, known)

    def raw_records(self) -> Iterator[Numbered]:
        """Yield the records as --map gets them: those of JSON as they are, and a table's with their columns' types."""
        if self.source.frame is not None:
            yield from records_of(self.source.frame)
            return
        reading = Reading(self._reading.hints, is_raw=True)  # What a format declares does not hold of the results.
        for_each = (self._raw_records(path, reading) for path in self.source.paths if path.stat().st_size)
        paths = self.source.paths
        yield from enumerate(beir.read_records(paths, reading) if is_beir(paths) else chain.from_iterable(for_each))
        self.declared.notes += reading.declared.notes

    def _raw_records(self, path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
        kind = format_of(path, reading.hints)
        if kind in _RECORD_READERS:
            yield from _RECORD_READERS[kind](path, reading)
            return
        for chunk in self._chunks_of(path, kind, reading, _RAW_ROWS, _CHUNK_BYTES):
            if kind == "delimited":
                chunk = pd.DataFrame({name: _as_raw(cells.mask(is_blank(cells))) for name, cells in chunk.items()})
            yield from (record for _, record in records_of(chunk))

    def _mapped_chunks(self, rows: int, most_bytes: int) -> Iterator[tuple[Path, pd.DataFrame]]:
        assert self.source.map
        self.format, made = "mapped", mapped(self.source.map, self.raw_records(), self.source.name, self.declared.notes)
        for batch in _batches(made, rows, most_bytes):
            yield self.source.paths[0], as_frame(batch, exact=self._exact)

    def _chunks_of_files(self, rows: int, most_bytes: int) -> Iterator[tuple[Path, pd.DataFrame]]:
        paths, reading = self.source.paths, self._reading
        if reading.hints.by_folder or is_beir(paths):
            self.format = "folders"
            records = (beir.read_records if is_beir(paths) else plain_text.read_class_folders)(paths, reading)
            yield from ((paths[0], chunk) for chunk in self._frames(records, rows, most_bytes))
            return
        for path in described_files(self.source, reading.hints, self.declared.notes):
            if len(paths) > 1 and not path.stat().st_size:
                continue  # Jobs that write many parts leave some empty.
            kind = self.format = format_of(path, reading.hints)
            if kind not in _WITH_OWN_ENCODING and len(self.declared.notes) < 10:
                self.declared.notes += encoding_notes([path], reading.hints.encoding)
            yield from ((path, chunk) for chunk in self._chunks_of(path, kind, reading, rows, most_bytes))

    def _chunks_of(self, path: Path, kind: str, reading: Reading, rows: int, most_bytes: int) -> Iterator[pd.DataFrame]:
        if kind == "parquet":
            return parquet.read_chunks(path, reading, rows)
        if kind == "delimited":
            return delimited.read_chunks(path, reading, rows, most_bytes)
        return self._frames(_RECORD_READERS[kind](path, reading), rows, most_bytes)

    def _frames(self, records: Iterator[dict[str, Any]], rows: int, most_bytes: int) -> Iterator[pd.DataFrame]:
        for batch in _batches(enumerate(records), rows, most_bytes):
            yield as_frame(batch, exact=self._exact).reset_index(drop=True)


def _as_raw(cells: pd.Series) -> pd.Series:
    """Give plain numbers and booleans their type, as pandas would. `$5` and `1,5` stay as they are written."""
    return cells if cells.str.contains(r"\d[, ']\d|[$€£¥\xa0]").any() else typed(cells)


def _batches(records: Iterator[Numbered], rows: int, most_bytes: int) -> Iterator[list[Numbered]]:
    for first in records:
        batch, size = [], 0
        for numbered in chain([first], islice(records, rows - 1)):
            batch.append(numbered)
            if (size := size + sum(len(value) for value in numbered[1].values() if type(value) is str)) > most_bytes:
                break
        yield batch
