"""Text for language models, streamed so that a corpus may be larger than memory."""

import dataclasses
from collections.abc import Iterator

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data import plain_text
from nbtrain.data.columns import find_column, holds_prose, match_column
from nbtrain.data.findings import Findings, count_rows
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.tables import Table, TableReader, format_of
from nbtrain.data.values import as_texts, is_missing

_CHUNK_ROWS = 1000


def corpus_hints(hints: ReadHints, column: str) -> ReadHints:
    """ "text" is what the lines of a plain file are called, so no other column can be meant."""
    return dataclasses.replace(hints, prose=column == "text")


def is_running_text(source: Source, hints: ReadHints) -> bool:
    return bool(source.paths) and all(format_of(path, hints) == "text" for path in source.paths)


def documents(
    source: Source,
    column: str,
    hints: ReadHints,
    *,
    line_by_line: bool,
    findings: Findings,
    split_column: str | None = None,
) -> Iterator[pd.DataFrame]:
    """Chunks with the columns `text`, `ends` (whether an end-of-text token follows) and perhaps `split`."""
    hints = corpus_hints(hints, column)
    if is_running_text(source, hints) and not line_by_line:
        yield from _passages(source, hints)
        return
    read, dropped = 0, []
    reader = TableReader(source, hints, (column,))
    name: str | None = None
    for chunk in reader.chunks(_CHUNK_ROWS):
        name = name or _text_column(Table(source.name, chunk), column)
        missing = is_missing(chunk.reindex(columns=[name])[name])
        read += len(chunk)
        dropped += chunk.index[missing].tolist()
        if len(kept := chunk[~missing]):
            extra = {"split": kept[split_column].tolist()} if split_column else {}
            yield pd.DataFrame({"text": as_texts(kept[name]), "ends": True, **extra}, index=kept.index)
    if read == len(dropped):
        raise InputError(f"{source.name} holds no text in the column {column}.")
    findings.notes += reader.notes
    count_rows(findings, source.name, read, {"with no text": pd.Index(dropped)})


def _text_column(table: Table, column: str) -> str:
    columns = list(table.frame.columns)
    others = columns if len(columns) == 1 else [name for name in columns if holds_prose(table.frame[name])]
    return match_column(table.frame, column) or (
        others[0] if len(others) == 1 else find_column(table, column, "--text")
    )


def _passages(source: Source, hints: ReadHints) -> Iterator[pd.DataFrame]:
    """Passages are the unit that is held out, so even a small file is cut into many."""
    size = min(max(source.size // 200, 1), 4000)
    pending: list[tuple[str, bool]] = []
    for path in source.paths:
        previous = None
        for passage in plain_text.read_passages(path, hints.encoding, size):
            if previous is not None:
                pending.append((previous, False))
            previous = passage
            if len(pending) >= _CHUNK_ROWS // 4:
                yield pd.DataFrame(pending, columns=["text", "ends"])
                pending = []
        if previous is not None:
            pending.append((previous, True))
    if pending:
        yield pd.DataFrame(pending, columns=["text", "ends"])
