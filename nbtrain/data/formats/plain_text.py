"""Running prose, by the line, in passages, or as a folder for each class with a file for each row."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nbtrain.core.errors import listing
from nbtrain.data.encodings import open_text
from nbtrain.data.formats.reading import Reading
from nbtrain.data.sources import suffix_of

_LINE_END_BEFORE_TEXT = re.compile(r"(?<=\S)[^\S\n]*\n")
_UNLABELLED = ("unsup", "unlabelled", "unlabeled")


def read_records(path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
    with open_text(path, reading.hints.encoding, newline=None) as file:
        yield from ({"text": line.removesuffix("\n")} for line in file if line.strip())


def read_passages(path: Path, encoding: str | None, size: int) -> Iterator[str]:
    """Return the whole text in pieces of about `size` characters.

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


def files_of_classes(paths: Sequence[Path]) -> list[Path]:
    """Return the text files in sibling folders.

    None unless that is the layout, apart from a few files beside the folders.
    """
    roots = Counter(path.parent.parent for path in paths)
    root = roots.most_common(1)[0][0] if roots else None
    inside = [path for path in paths if path.parent.parent == root]
    is_layout = (
        len({path.parent for path in inside}) > 1
        and all(suffix_of(path) in (".txt", ".md") for path in inside)
        and all(root in (path.parent, path.parent.parent) for path in paths)
    )
    return inside if is_layout else []


def read_class_folders(paths: Sequence[Path], reading: Reading) -> Iterator[dict[str, Any]]:
    inside = files_of_classes(paths)
    reading.declared.roles |= {"task": "classify", "text": "text", "label": "label"}
    reading.declared.note(
        f"Each file in {inside[0].parent.parent.name} is a row, labelled by its folder. --task lm reads a corpus."
    )
    if beside := sorted(path.name for path in set(paths) - set(inside)):
        reading.declared.note(f"Left out the files that are in no class's folder: {listing(beside)}.")
    for path in inside:
        with open_text(path, reading.hints.encoding, newline=None) as file:
            text = file.read().removesuffix("\n")
        yield {"text": text, "label": None if path.parent.name.lower() in _UNLABELLED else path.parent.name}
