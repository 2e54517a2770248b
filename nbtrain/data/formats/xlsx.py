"""The first sheet of a workbook that has any content."""

import io
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data.encodings import open_bytes
from nbtrain.data.formats.delimited import has_header, table_start
from nbtrain.data.formats.reading import Reading
from nbtrain.data.objects import unique_names

_COVER_ROWS = 100


def read_records(path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
    from openpyxl.utils.escape import unescape

    def as_typed(cell: Any) -> Any:
        """Excel stores a carriage return as _x000D_."""
        return unescape(cell) if isinstance(cell, str) and "_x00" in cell else cell

    book = _open(path)
    for sheet in book.worksheets:
        merged = 0 if book.read_only else _fill_merged_cells(sheet)
        cells = (row for row in sheet.iter_rows(values_only=True) if any(cell is not None for cell in row))
        if head := list(islice(cells, 200)):
            break
    else:
        return
    if others := [other for other in book.worksheets if other is not sheet]:
        tables = [other.title for other in others if (other.max_column or 0) > 1 and (other.max_row or 0) > len(head)]
        is_cover = tables and len(head) < _COVER_ROWS and all(cell is None for row in head for cell in row[1:])
        if is_cover:
            raise InputError(
                f"{path}: the sheet {sheet.title!r} has only a few lines, and {tables[0]!r} has a table. "
                f"Choose one, as in pandas.read_excel({str(path)!r}, sheet_name={tables[0]!r}), and pass that."
            )
        reading.declared.note(
            f"{path.name}: read the sheet {sheet.title!r}, and not {listing(repr(other.title) for other in others)}. "
            "For another, pass pandas.read_excel(...)."
        )
    if merged:
        reading.declared.note(f"{path.name}: gave the value of {counted(merged, 'merged cell')} to each of its rows.")
    width = max(map(len, head))
    texts = [["" if cell is None else str(cell) for cell in row] + [""] * (width - len(row)) for row in head]
    start = table_start(texts, sum(any(column) for column in zip(*texts, strict=True)), reading.known_columns)
    headed = reading.hints.header
    if headed is None:
        headed = has_header(texts[start], texts[start + 1 :], reading.known_columns)
    reading.note_layout(path.name, start, headed)
    columns = unique_names(texts[start] if headed else range(width))
    for row in chain(head[start + headed :], cells):
        if not (headed and row == head[start]):
            yield dict(zip(columns, (*map(as_typed, row), *[None] * width), strict=False))


def _open(path: Path) -> Any:
    """openpyxl's quick mode knows nothing of merged cells, so it is used only where there are none."""
    import openpyxl

    try:
        with open_bytes(path) as file:
            content = io.BytesIO(file.read())
        with zipfile.ZipFile(content) as archive:
            sheets = [name for name in archive.namelist() if name.startswith("xl/worksheets/")]
            has_merged = any(b"mergeCell " in archive.read(name) for name in sheets)
        return openpyxl.load_workbook(content, read_only=not has_merged, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise InputError(f"{path} is not a readable xlsx file ({error}). Save it again, or as CSV.") from None


def _fill_merged_cells(sheet: Any) -> int:
    """Fill merged cells downwards only, so that a title across the table stays one cell."""
    tall = [cells for cells in sheet.merged_cells.ranges if cells.max_row > cells.min_row]
    for cells in tall:
        sheet.unmerge_cells(cells.coord)
        for row in range(cells.min_row + 1, cells.max_row + 1):
            sheet.cell(row, cells.min_col).value = sheet.cell(cells.min_row, cells.min_col).value
    return len(tall)
