"""Running prose, by the line or in passages."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbtrain.data.encodings import open_text
from nbtrain.data.formats.reading import Reading

_LINE_END_BEFORE_TEXT = re.compile(r"(?<=\S)[^\S\n]*\n")


def read_records(path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
    with open_text(path, reading.hints.encoding, newline=None) as file:
        yield from ({"text": line.removesuffix("\n")} for line in file if line.strip())


def read_passages(path: Path, encoding: str | None, size: int) -> Iterator[str]:
    """The whole text in pieces of about `size` characters.

    A piece ends just before the white space at a line's end, where tokenizers break anyway.
    """
    with open_text(path, encoding, newline=None, longest_line=sys.maxsize) as file:
        pending = ""
        while block := file.read(1 << 20):
            pending += block
            start = 0
            while cut := _next_cut(pending, start, size):
                yield pending[start:cut]
                start = cut
            pending = pending[start:]
        if pending:
            yield pending


def passages_of(text: str, size: int) -> Iterator[str]:
    start = 0
    while cut := _next_cut(text, start, size):
        yield text[start:cut]
        start = cut
    yield text[start:]


def _next_cut(text: str, start: int, size: int) -> int | None:
    limit = start + max(4 * size, 2000)
    if match := _LINE_END_BEFORE_TEXT.search(text, start + size, limit):
        return match.start()
    if len(text) <= limit:
        return None
    space = text.rfind(" ", start + size, limit)
    return space if space > 0 else limit
