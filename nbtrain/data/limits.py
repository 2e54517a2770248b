"""The most that a reader takes. Past these, it refuses before memory runs out. docs/promises.md states them."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

from nbtrain.core.errors import InputError

LINE_CHARACTERS = 64_000_000
IMAGE_PIXELS = 170_000_000


def bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    number = 0
    while line := file.readline(LINE_CHARACTERS + 1):
        number += 1
        if len(line) > LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: a line may hold up to {LINE_CHARACTERS:,} characters. "
                "Break it up, or check that this is the right file."
            )
        yield line
