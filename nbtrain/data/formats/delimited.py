"""CSV, TSV and their relatives: work out the layout from the head of the file, then stream the records."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv as arrow_csv

from nbtrain.core.errors import InputError, counted
from nbtrain.data.encodings import open_text
from nbtrain.data.formats.reading import Reading
from nbtrain.data.objects import unique_names
from nbtrain.data.sources import ReadHints, suffix_of

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_SENTENCE_ENDS = ".!?。！？"
_USUAL_NAMES = {
    *("id", "index", "text", "label", "labels", "sentence", "review", "target", "class", "category", "score"),
    *("title", "content", "comment", "message", "question", "answer", "prompt", "sentiment", "rating"),
}
_HEAD_CHARACTERS = 2 << 20
_SNIFFED_RECORDS = 200
_BLOCK_LINES, _BLOCK_CHARACTERS = 8192, 16 << 20
_STAND_IN = "\x1f"
"""Takes the place of a separator of several characters, since the parsers take only one."""
_SEPARATORS = ("\t", ",", ";", "|")
_SEPARATOR_OF_SUFFIX = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".psv": "|"}
_SEPARATOR_NAMES = {"\\t": "\t", "tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
_EXCEL_HINT = re.compile(r"sep=(.)\s*\n")
_WHOLLY_QUOTED = re.compile(r'(?<![^\t\n])"[^"\t\n]*"(?![^\t\r\n])')
MAX_FIELD_CHARACTERS = 64 << 20

csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))


def table_start(records: list[list[str]], width: int, known_columns: tuple[str, ...]) -> int:
    """Return the position of the first record that is not a title. Spreadsheets pad titles with empty fields."""
    typed = {column.casefold() for column in known_columns if column and not column.isdigit()}
    for position, record in enumerate(records[:10] if width > 1 else ()):
        if len(record) == width and typed and typed <= {field.strip().casefold() for field in record}:
            return position
    for position, record in enumerate(records[:10]):
        if record[0].startswith("# ") and width > 1:
            continue
        filled = sum(bool(field.strip()) for field in record)
        # pandas writes an empty name above its index, so a record that starts empty is no title.
        if width == 1 or filled > 1 or (filled and not record[0].strip()):
            return position
    return 0


def has_header(first: list[str], rest: list[list[str]], known_columns: tuple[str, ...] = ()) -> bool:
    """`known_columns` are names that the user has typed, or that the training data had."""
    names = [field.strip() for field in first]
    typed = {column.strip().casefold() for column in known_columns if not column.isdigit()}
    if typed & {name.casefold() for name in names}:
        return True
    if len(names) > 1 and names in ([str(n) for n in range(len(names))], ["", *map(str, range(len(names) - 1))]):
        return True
    if len(names) == 1 and " " in names[0]:
        return False
    # A header may be repeated further down, which must not make its names look like values.
    rows = [row for row in rest if row != first and len(row) == len(first)]
    votes = sum(_vote(name, [row[position].strip() for row in rows]) for position, name in enumerate(names))
    return votes >= 0


def _vote(name: str, values: list[str]) -> float:
    """Return a positive vote if this field stands out from the column below it as a name does."""
    values = [value for value in values if value]
    if not name:
        return 0
    if name in values:
        return -2
    if name.casefold() in _USUAL_NAMES:
        return 2
    if values and sum(bool(_NUMBER.fullmatch(value)) for value in values) >= 0.9 * len(values):
        return -1 if _NUMBER.fullmatch(name) else 2
    if len(values) >= 20 and len(set(values)) <= len(values) / 10:
        return 1.5
    if name[-1] in _SENTENCE_ENDS and sum(value[-1] in _SENTENCE_ENDS for value in values) > len(values) / 2:
        return -1
    reads_as_prose = len(name) > 40 or name.count(" ") >= 3 or name[-1] in ".!。！" or "，" in name
    return -1 if reads_as_prose or _NUMBER.fullmatch(name) else 0


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool
    """False where a double quote is an ordinary character, as in most TSV corpora."""
    padded: bool = False
    undecided: bool = False
    """The head of the file has no quote, so the first one met settles `quoted`."""

    def reader(self, lines: Iterator[str], *, strict: bool = True) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.separator, quoting=quoting, skipinitialspace=self.padded, strict=strict)


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    columns: list[str]
    header: list[str] | None
    preamble: int
    """Records above the table, such as a title."""
    is_convincing: bool
    """Whether this is a table even if the file's name does not say so."""
    long_separator: str | None = None
    whole_records: tuple[list[str], ...] = ()
    """The first of those that have all their fields."""

    def lacks_only_its_end(self, record: list[str]) -> bool:
        """Say whether a short record fits the first columns and no others, as when an editor has trimmed it."""
        fields, gap = [field.strip() for field in record], len(self.columns) - len(record)
        placings = [[*fields[:place], *[""] * gap, *fields[place:]] for place in range(len(fields) + 1)]
        fitting = {tuple(placing) for placing in placings if all(map(_fits, placing, self._values))}
        # Text at the end may go on in the next line, whose fields would then be shifted.
        return fitting == {tuple(placings[-1])} and " " not in fields[-1]

    @cached_property
    def _values(self) -> list[list[str]]:
        columns = [[record[place].strip() for record in self.whole_records] for place in range(len(self.columns))]
        return [list(filter(None, column)) for column in columns]


def _fits(field: str, values: list[str]) -> bool:
    """Say whether a field could stand in the column that has these values."""
    if not field or not values or field in values:
        return True
    if len(set(values)) <= len(values) / 5:
        return False
    return bool(_NUMBER.fullmatch(field)) in {bool(_NUMBER.fullmatch(value)) for value in values}


def sniff(path: Path, hints: ReadHints, known_columns: tuple[str, ...] = ()) -> Layout:
    with open_text(path, hints.encoding) as file:
        head = file.read(_HEAD_CHARACTERS)
        whole = not file.read(1)
    if not head.strip():
        raise InputError(f"{path} is empty.")
    head = head if whole else head[: head.rfind("\n") + 1] or head
    excel_hint = _EXCEL_HINT.match(head)
    body = head[excel_hint.end() :] if excel_hint else head
    separator = _named_separator(hints.sep or (excel_hint and excel_hint[1])) or _guess_separator(path, body)
    long_separator = separator if len(separator) > 1 else None
    if long_separator:
        separator, body = _STAND_IN, body.replace(long_separator, _STAND_IN)
    first_lines = body.split("\n", 20)[:20]
    padded = separator not in "\t " and all(separator + " " in line for line in first_lines if separator in line)
    dialect = Dialect(separator, _is_quoted(body, separator, whole), padded, undecided='"' not in body)
    records = _first_records(body, dialect)
    width, regularity = _usual_width(records)
    if width == 1:  # Its commas are part of the text, and so are the spaces after them.
        dialect = replace(dialect, padded=False)
    start = table_start(records, width, known_columns)
    first = records[start]
    headed = has_header(first, records[start + 1 :], known_columns) if hints.header is None else hints.header
    columns = unique_names(first if headed else range(max(width, len(first))))
    # Lines of prose can have equally many commas, but then no piece of them is always a single word.
    pieces = zip(*(record for record in records if len(record) == width), strict=True)
    has_plain_column = any(all(" " not in field.strip() and "，" not in field for field in column) for column in pieces)
    is_regular = regularity >= 0.97 or (bool(long_separator) and _usual_width(records[start:])[1] > 0.9)
    is_convincing = width > 1 and is_regular and (separator == "\t" or has_plain_column)
    full = tuple(record for record in records[start + headed :] if len(record) == len(columns))
    header = first if headed else None
    return Layout(dialect, columns, header, start + bool(excel_hint), is_convincing, long_separator, full)


def read_chunks(path: Path, reading: Reading, rows: int, most_bytes: int) -> Iterator[pd.DataFrame]:
    """Yield chunks of `rows` rows, or fewer at the end and where they would pass `most_bytes`, with every field as
    text.
    """
    layout = sniff(path, reading.hints, reading.known_columns)
    reading.note_layout(path.name, layout.preamble, layout.header is not None)
    body = _Body(path, layout, reading)
    pending = pa.table({name: pa.array([], pa.large_string()) for name in layout.columns})
    with open_text(path, reading.hints.encoding) as file:
        lines = (line.replace(layout.long_separator, _STAND_IN) for line in file) if layout.long_separator else file
        for table in body.tables(lines, min(rows, _BLOCK_LINES)):
            pending = pa.concat_tables([pending, table])
            while len(pending) >= rows or (len(pending) and pending.nbytes > most_bytes):
                yield pending[:rows].to_pandas()
                pending = pending[min(rows, len(pending)) :]
    if len(pending):
        yield pending.to_pandas()
    if body.repeated_headers:
        reading.declared.note(f"{path.name}: skipped {counted(body.repeated_headers, 'repeated header row')}.")
    if body.short_rows:
        reading.declared.note(
            f"{path.name}: {counted(body.short_rows, 'row')} had no last fields, which count as empty, "
            f"the first on line {body.first_short_line}."
        )


def _next_block(file: Iterator[str], lines: int) -> list[str]:
    block, size = [], 0
    for line in islice(file, lines):
        block.append(line)
        if (size := size + len(line)) > _BLOCK_CHARACTERS:
            break
    return block


class _Body:
    """Arrow parses the blocks of lines that are plainly regular, and Python's csv module the others."""

    def __init__(self, path: Path, layout: Layout, reading: Reading) -> None:
        self._path, self._layout, self._hints, self._declared = path, layout, reading.hints, reading.declared
        self._is_raw = reading.is_raw
        self._to_skip = layout.preamble + (layout.header is not None)
        self._line = self.repeated_headers = self.short_rows = self.first_short_line = 0

    def tables(self, file: Iterator[str], lines: int) -> Iterator[Any]:
        while block := _next_block(file, 1 if self._to_skip else lines):
            if self._layout.dialect.undecided and not self._to_skip and '"' in (text := "".join(block)):
                quoted = _is_quoted(text, self._layout.dialect.separator, whole=len(block) < lines)
                self._layout = replace(
                    self._layout, dialect=replace(self._layout.dialect, quoted=quoted, undecided=False)
                )
            if self._layout.dialect.separator == "\t" and not self._to_skip:
                self._note_quotes(block)
            if not self._to_skip and (table := self._plain_table(block)) is not None:
                self._line += len(block)
                yield table
            elif records := list(self._records(block, file)):
                yield pa.table(
                    [pa.array(column, pa.large_string()) for column in zip(*records, strict=True)], self._layout.columns
                )

    def _note_quotes(self, block: list[str]) -> None:
        if '"' in (text := "".join(block)) and _WHOLLY_QUOTED.search(text):
            meaning = "quoting, and removed" if self._layout.dialect.quoted else "part of the text, and kept"
            self._declared.note(f"{self._path.name}: quotation marks around a whole field were taken as {meaning}.")

    def _plain_table(self, block: list[str]) -> Any:
        dialect, columns, header = self._layout.dialect, self._layout.columns, self._layout.header
        text = "".join(block)
        irregular = [dialect.separator * (len(columns) - 1) + end for end in "\r\n"] + (
            [dialect.separator.join(header)] if header else []
        )
        if (
            len(columns) < 2
            or dialect.padded
            or (dialect.quoted and '"' in text)
            or any(sign in text for sign in irregular)
        ):
            return None
        try:
            return arrow_csv.read_csv(
                pa.BufferReader(text.encode()),
                arrow_csv.ReadOptions(column_names=columns, use_threads=False, block_size=1 << 26),
                arrow_csv.ParseOptions(delimiter=dialect.separator, quote_char=False),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.large_string()), check_utf8=False),
            )
        except (pa.ArrowInvalid, ValueError):
            return None

    def _records(self, block: list[str], rest: Iterator[str]) -> Iterator[list[str]]:
        """Return the block's records. The last may run on into the rest of the file, inside quotes."""
        reader, start = self._layout.dialect.reader(chain(block, rest)), self._line
        try:
            while reader.line_num < len(block):
                record = next(reader)
                line, self._line = self._line + 1, start + reader.line_num
                # pandas writes "" for a missing value in a single column, to tell it from a blank line.
                is_row = record == [""] and len(self._layout.columns) == 1 and not self._to_skip
                if not is_row and (not any(record) or (len(record) == 1 and record[0].isspace())):
                    continue
                if self._to_skip:
                    self._to_skip -= 1
                elif record == self._layout.header:
                    self.repeated_headers += 1
                else:
                    yield record if len(record) == len(self._layout.columns) else self._fitted(record, line)
        except csv.Error as error:
            raise InputError(
                f"{self._path}, line {self._line + 1}: a quoted field is not closed properly ({error}). "
                'Inside a quoted field, write a double quote twice: "".'
            ) from None

    def _fitted(self, record: list[str], line: int) -> list[str]:
        width, separator = len(self._layout.columns), self._layout.dialect.separator
        if len(record) < width:
            if not (self._is_raw or self._layout.lacks_only_its_end(record)):
                raise InputError(
                    f"{self._path}, line {line}: {counted(len(record), 'field')}, but the table has {width}. Write "
                    f"{separator.replace(_STAND_IN, self._layout.long_separator or '')!r} for each field that is "
                    "empty, put text that has line breaks in double quotes, or remove the line."
                )
            self.short_rows, self.first_short_line = self.short_rows + 1, self.first_short_line or line
            return record + [""] * (width - len(record))
        if not any(field.strip() for field in record[width:]):
            return record[:width]
        if width == 1 and self._hints.sep is None:
            return [separator.join(record)]
        raise InputError(
            f"{self._path}, line {line}: {len(record)} fields, but the table has {width}. Put text that "
            f"contains {separator!r} in double quotes, or name the separator with --sep. "
            "With --sep none, --map gets whole lines."
        )


def _named_separator(name: str | None) -> str | None:
    separator = _SEPARATOR_NAMES.get(name or "", name)
    if separator and len(separator) > 1 and any(character.isalnum() for character in separator):
        raise InputError(
            f"--sep takes characters such as ; or ::, or tab, comma, semicolon, pipe or space, not {name!r}."
        )
    return separator


def _guess_separator(path: Path, head: str) -> str:
    for separator in ("::", "|||"):
        rows = [line.split(separator) for line in head.split("\n", _SNIFFED_RECORDS)[:_SNIFFED_RECORDS] if line.strip()]
        rows = rows[table_start(rows, 2, ()) :] if len(rows) > 10 else rows
        width, regularity = _usual_width(rows or [[""]])
        others = "[,;\t]" if separator == "::" else "\t"
        if width > 1 and regularity > 0.9 and not any(re.search(others, row[0]) for row in rows):
            return separator
    expected = _SEPARATOR_OF_SUFFIX.get(suffix_of(path))

    def merit(separator: str) -> tuple[bool, float, bool]:
        fits = []
        for quoted in (True, False):
            records = _first_records(head, Dialect(separator, quoted))
            width, regularity = _usual_width(records)
            # Commas in a column of prose can be regular by chance, but its header has none.
            fits.append(
                (width > 1 and regularity > 0.5 and any(len(record) > 1 for record in records[:10]), regularity)
            )
        splits, regularity = max(fits)
        return splits, round(regularity, 2) if splits else 0, separator == expected

    return max(_SEPARATORS, key=merit)


def _is_quoted(head: str, separator: str, whole: bool) -> bool:
    if '"' not in head:
        return True
    plain = [line.count(separator) for line in io.StringIO(head, newline="") if line.strip()]
    width, count = Counter(plain).most_common(1)[0]
    if count < len(plain) - (0 if separator != "\t" else min(10, len(plain) // 20)):
        return True
    # Every line is a whole record as it stands, so quoting holds only if it parses and, in a TSV, swallows no line.
    parsed = 0
    try:
        for record in Dialect(separator, True).reader(io.StringIO(head, newline="")):
            parsed += len(record) > 1 or any(field.strip() for field in record)
    except csv.Error as error:
        return not whole and "end of data" in str(error) and parsed >= len(plain) - 1
    if count < len(plain) or not width or separator != "\t":
        return True
    return parsed >= len(plain) and _is_work_of_a_writer(head)


def _is_work_of_a_writer(head: str) -> bool:
    """Say whether a TSV's quotes follow a rule: they escape other quotes, or wrap a whole column, or all commas."""
    rows = [line.rstrip("\r\n").split("\t") for line in io.StringIO(head, newline="") if line.strip()]
    fields = [field for row in rows for field in row]
    quoted = [field for field in fields if field.startswith('"')]
    if not quoted or any('"' in field[1:-1] for field in quoted):
        return True
    if any(
        all(field.startswith('"') for field in column[1:] if field) and any(column[1:])
        for column in zip(*rows, strict=False)
    ):
        return True
    return all(field.startswith('"') == ("," in field) for field in fields if field != '""')


def _first_records(head: str, dialect: Dialect) -> list[list[str]]:
    reader = dialect.reader(io.StringIO(head[: _HEAD_CHARACTERS // 4], newline=""), strict=False)
    filled = (record for record in reader if any(record) and not (len(record) == 1 and record[0].isspace()))
    return list(islice(filled, _SNIFFED_RECORDS)) or [[""]]


def _usual_width(records: list[list[str]]) -> tuple[int, float]:
    counts = Counter(len(record) for record in records)
    width = max(counts, key=lambda candidate: (counts[candidate], candidate))
    return width, counts[width] / len(records)
