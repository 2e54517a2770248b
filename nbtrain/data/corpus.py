"""Text for language models, streamed so that a corpus may be larger than memory."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.columns import (
    VERDICT,
    Table,
    find_column,
    has_verdicts,
    marked_rows,
    match_column,
    unused_fields,
    without,
)
from nbtrain.data.encodings import encoding_notes
from nbtrain.data.findings import Findings, count_rows
from nbtrain.data.formats import plain_text
from nbtrain.data.reader import TableReader, format_of
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import SplitSettings
from nbtrain.data.values import as_texts, is_blank

_CHUNK_ROWS, _CHUNK_BYTES = 1000, 4 << 20


def corpus_hints(hints: ReadHints, column: str) -> ReadHints:
    """ "text" is what the lines of a plain file are called, so no other column can be meant."""
    return dataclasses.replace(hints, prose=column == "text")


def is_running_text(source: Source, hints: ReadHints) -> bool:
    return bool(source.paths) and not source.map and all(format_of(path, hints) == "text" for path in source.paths)


def documents(
    source: Source,
    column: str,
    hints: ReadHints,
    *,
    line_by_line: bool,
    findings: Findings,
    split: SplitSettings | None = None,
) -> Iterator[pd.DataFrame]:
    """Yield chunks with the columns `text` and `ends`, which says whether an end-of-text token follows.

    The columns that shape the `split` come as `split_0` and so on.
    """
    hints = corpus_hints(hints, column)
    if is_running_text(source, hints) and not line_by_line:
        findings.notes += encoding_notes(source.paths, hints.encoding)
        yield from _passages(source, hints)
        return
    read, dropped = 0, dict[str, list[Any]]()
    reader = TableReader(source, hints, (column,), exact=True)
    name: str | None = None
    for chunk in reader.chunks(_CHUNK_ROWS, _CHUNK_BYTES):
        table = Table(source.name, chunk, declared=reader.declared)
        name = name or _text_column(table, column)
        shaping = split.columns(table) if split else []
        findings.add_unused(unused_fields(table, [name, *shaping, VERDICT if has_verdicts(chunk) else None]))
        missing = is_blank(chunk.reindex(columns=[name])[name])
        usable, left_out = without(chunk, marked_rows(chunk, [name]) | {"with no text": missing})
        read += len(chunk)
        for reason, index in left_out.items():
            dropped.setdefault(reason, []).extend(index)
        if len(kept := chunk[usable]):
            extra = {f"split_{number}": kept[own].tolist() for number, own in enumerate(shaping)}
            yield pd.DataFrame({"text": as_texts(kept[name]), "ends": True, **extra}, index=kept.index)
    if read == sum(map(len, dropped.values())):
        raise InputError(f"{source.name} holds no text in the column {column}.")
    findings.notes += reader.declared.notes
    count_rows(findings, source.name, read, {reason: pd.Index(index) for reason, index in dropped.items()})


def _text_column(table: Table, column: str) -> str:
    columns = list(table.frame.columns)
    others = columns if len(columns) == 1 else table.texts(columns)
    return match_column(table.frame, column) or (
        others[0] if len(others) == 1 else find_column(table, column, "--text")
    )


def _passages(source: Source, hints: ReadHints) -> Iterator[pd.DataFrame]:
    """Passages are the unit that is held out, so even a small file is cut into many."""
    size = min(max(sum(path.stat().st_size for path in source.paths) // 200, 1), 4000)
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
