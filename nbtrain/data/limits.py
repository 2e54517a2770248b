"""The most that a reader takes. Past these, it refuses before memory runs out. docs/promises.md states them."""

import io
import resource
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from nbtrain.core.errors import InputError
from nbtrain.core.text import size_text

LINE_BYTES = 256_000_000
JSON_BYTES = 2_000_000_000
JSON_DEPTH = 100
IMAGE_PIXELS = 170_000_000
CLASSES = 20_000
SENTENCE_CHARACTERS = 100_000
TOKEN_CHARACTERS = 100
"""No tokenizer averages more characters to a token, so a text is cut to this many times the tokens that are kept."""
_COPIES = 5
"""A table is held several times over while it is cleaned, split and tokenised."""


def memory_bytes() -> int:
    """Return the machine's memory, or what a container or `ulimit` allows this process."""
    caps = [psutil.virtual_memory().total]
    caps += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            caps.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(cap for cap in caps if cap > 0)


def free_bytes(sharers: int = 1) -> int:
    """Return what this process can still take, if so many like it share the machine."""
    own, shared = psutil.Process().memory_info(), [psutil.virtual_memory().available]
    with suppress(OSError, ValueError, KeyError):  # A container's cache of files gives way, so it is not counted.
        group = dict(line.split() for line in Path("/sys/fs/cgroup/memory.stat").read_text().splitlines())
        shared.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - int(group["anon"]))
    used = {resource.RLIMIT_AS: own.vms, resource.RLIMIT_DATA: getattr(own, "data", own.rss)}
    left = [cap - size for kind, size in used.items() if (cap := resource.getrlimit(kind)[0]) > 0]
    return int(max(min(min(shared) // sharers, memory_bytes(), *left), 0))


def check_fits(name: str, size: int) -> None:
    """Refuse data that is too large to be held in memory whole."""
    if size > (most := memory_bytes() // _COPIES):
        raise InputError(
            f"{name} holds over {size_text(most)} once it is unpacked, and this task keeps its data in memory, up to "
            f"a fifth of the {size_text(memory_bytes())} here. Give a part of the data, or use a larger machine."
        )


def unpacked_size(path: Path) -> int:
    """Return the least size in bytes, going by what a gzip or xlsx file says of itself."""
    size = path.stat().st_size
    with suppress(OSError, zipfile.BadZipFile), path.open("rb") as file:
        magic = file.read(4)
        if magic.startswith(b"\x1f\x8b"):
            file.seek(-4, io.SEEK_END)
            stated = int.from_bytes(file.read(4), "little")
            return max(size, stated) if stated < 1100 * size else size  # More than deflate can pack: it is damaged.
        if magic == b"PK\x03\x04":  # A sheet's XML is several times its text.
            return max(size, sum(member.file_size for member in zipfile.ZipFile(file).infolist()) // 4)
    return size


def clipped(text: str, tokens: int, *, keep_end: bool = False) -> str:
    """Return enough of a text to give that many tokens. A tokenizer needs about a hundred bytes for each character."""
    most = (tokens + 1) * TOKEN_CHARACTERS
    return text[-most:] if keep_end else text[:most]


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
