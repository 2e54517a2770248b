"""The most that a reader takes. Past these, it refuses before memory runs out. docs/promises.md states them."""

import io
from pathlib import Path
from typing import IO, Any

from nbtrain.core.errors import InputError
from nbtrain.core.text import size_text

LINE_BYTES = 256_000_000
JSON_BYTES = 2_000_000_000
JSON_DEPTH = 100
IMAGE_PIXELS = 170_000_000


class BoundedLines(io.RawIOBase):
    """Passes a file's bytes on, until a line grows too long."""

    def __init__(self, file: IO[bytes], path: Path, most: int) -> None:
        self._file, self._path, self._most = file, path, most
        self._lines = self._length = 0

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(min(len(buffer), 1 << 20))
        end = max(content.rfind(b"\n"), content.rfind(b"\r"))
        self._lines += content.count(b"\n")
        self._length = self._length + len(content) if end < 0 else len(content) - end - 1
        if self._length > self._most:
            raise InputError(
                f"{self._path}, line {self._lines + 1}: a line may be up to {size_text(self._most)} long. "
                "Break it up, or check that this is the right file."
            )
        buffer[: len(content)] = content
        return len(content)

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()
