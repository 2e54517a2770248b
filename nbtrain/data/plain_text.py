"""Text files that are not tables: running prose, and CoNLL's one token a line."""

import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.data.encodings import open_text

_TAG = re.compile(r"O|[BIESLUM]-\S+")
_LINE_END_BEFORE_TEXT = re.compile(r"(?<=\S)[^\S\n]*\n")


def read_lines(path: Path, encoding: str | None) -> Iterator[dict[str, Any]]:
    with open_text(path, encoding, newline=None) as file:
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


def _next_cut(text: str, start: int, size: int) -> int | None:
    limit = start + max(4 * size, 2000)
    if match := _LINE_END_BEFORE_TEXT.search(text, start + size, limit):
        return match.start()
    if len(text) <= limit:
        return None
    space = text.rfind(" ", start + size, limit)
    return space if space > 0 else limit


def is_conll(path: Path, encoding: str | None) -> bool:
    with open_text(path, encoding, newline=None) as file:
        rows = [line.split() for line in islice(file, 500)]
    tagged = [len(row) > 1 and bool(_TAG.fullmatch(row[-1])) for row in rows if row and row[0] != "#"]
    return bool(tagged) and sum(tagged) >= 0.9 * len(tagged) and any(row[-1:] == ["O"] for row in rows)


def read_conll(path: Path, encoding: str | None) -> Iterator[dict[str, Any]]:
    """One record a sentence. The token is the first field and the tag the last."""
    tokens: list[str] = []
    tags: list[str] = []
    with open_text(path, encoding, newline=None) as file:
        for number, line in enumerate(file, 1):
            fields = line.rstrip().split("\t") if "\t" in line.strip() else line.split()
            is_comment = line.startswith("# ") and not tokens and not _TAG.fullmatch(fields[-1])
            if not fields or fields[0] == "-DOCSTART-" or is_comment:
                if tokens:
                    yield {"tokens": tokens, "tags": tags}
                tokens, tags = [], []
            elif len(fields) > 1:
                tokens.append(fields[0])
                tags.append(fields[-1].strip())
            elif not line[0].isspace():  # A token that is itself white space carries nothing.
                raise InputError(
                    f"{path}, line {number}: {fields[0]!r} has no tag. Each line holds a token and its tag."
                )
    if tokens:
        yield {"tokens": tokens, "tags": tags}
