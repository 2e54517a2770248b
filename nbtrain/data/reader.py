"""The one table reader: any source, whole or in chunks."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data import limits
from nbtrain.data.columns import Table, rows_of_part, with_fields
from nbtrain.data.encodings import encoding_notes, open_bytes, open_text
from nbtrain.data.formats import (
    conll,
    delimited,
    json_records,
    labelled_lines,
    parquet,
    plain_text,
    tfrecord,
    translation_units,
    xlsx,
)
from nbtrain.data.formats.reading import Reading
from nbtrain.data.objects import from_rows, unique_names
from nbtrain.data.sources import ReadHints, Source, suffix_of
from nbtrain.data.values import typed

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
}
_WITH_OWN_ENCODING = ("parquet", "xlsx", "tfrecord", "tmx", "xliff")
CHUNK_ROWS, _CHUNK_BYTES = 50_000, 256 << 20
_QUICK_BYTES, _QUICK_ROWS, _HEAD_BYTES = 6 << 20, 5000, 32 << 20
_FEWEST_HEAD_ROWS = 20


def read_table(
    source: Source, hints: ReadHints, *, known_columns: Iterable[str] = (), most_rows: int | None = None
) -> Table:
    """Read a source, or its first `most_rows`. `known_columns` tell a header from data, and may be nested fields."""
    known = tuple(known_columns)
    if source.frame is not None:
        return Table(source.name, with_fields(source.frame, known))
    reader = TableReader(source, hints, known, exact=True)
    chunks, whole = _all_chunks(reader) if most_rows is None else reader.head(most_rows)
    if not chunks:
        raise InputError(f"{source.name} has no rows.")
    written = pd.concat(chunks) if len(chunks) > 1 else chunks[0]
    with_types = {str(name): _typed(column, reader) for name, column in written.items()}
    changed = {name: written[name] for name, column in with_types.items() if column.dtype != written[name].dtype}
    return Table(source.name, pd.DataFrame(with_types, index=written.index), whole, reader.declared, changed)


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
        return self.format in ("json", "tfrecord", "libfm", "tmx", "xliff")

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
        for path, chunk in self._chunks_of_files(rows, most_bytes):
            first = first or (path, set(chunk.columns))
            if not self.is_sparse and set(chunk.columns) != first[1]:
                raise InputError(
                    f"{path} has the columns {listing(chunk.columns)}, but {first[0].name} has "
                    f"{listing(sorted(first[1]))}. Give a pattern that matches only files of one kind."
                )
            if isinstance(chunk.index, pd.RangeIndex):
                chunk.index = pd.RangeIndex(position, position + len(chunk))
            position += len(chunk)
            if not self.source.part or len(chunk := rows_of_part(chunk, self.source.part)):
                yield with_fields(chunk, known)

    def _chunks_of_files(self, rows: int, most_bytes: int) -> Iterator[tuple[Path, pd.DataFrame]]:
        paths, reading = self.source.paths, self._reading
        if reading.hints.by_folder:
            self.format = "folders"
            yield from (
                (paths[0], chunk)
                for chunk in self._frames(plain_text.read_class_folders(paths, reading), rows, most_bytes)
            )
            return
        for path in paths:
            if len(paths) > 1 and not path.stat().st_size:
                continue  # Jobs that write many parts leave some empty.
            kind = self.format = format_of(path, reading.hints)
            if kind not in _WITH_OWN_ENCODING and len(self.declared.notes) < 10:
                self.declared.notes += encoding_notes([path], reading.hints.encoding)
            if kind == "parquet":
                chunks = parquet.read_chunks(path, reading, rows)
            elif kind == "delimited":
                chunks = delimited.read_chunks(path, reading, rows, most_bytes)
            else:
                chunks = self._frames(_RECORD_READERS[kind](path, reading), rows, most_bytes)
            yield from ((path, chunk) for chunk in chunks)

    def _frames(self, records: Iterator[dict[str, Any]], rows: int, most_bytes: int) -> Iterator[pd.DataFrame]:
        for first in records:
            batch, size = [], 0
            for record in chain([first], islice(records, rows - 1)):
                batch.append(record)
                if (size := size + sum(len(value) for value in record.values() if type(value) is str)) > most_bytes:
                    break
            chunk = from_rows(batch, exact=self._exact)
            yield chunk.set_axis(unique_names(chunk.columns), axis=1)
