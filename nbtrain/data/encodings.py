"""Open a text file, compressed or not, in the encoding that it was saved in."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, cast

import chardet

from nbtrain.core.errors import InputError
from nbtrain.data.limits import LINE_BYTES, BoundedLines

_PROBE_BYTES = 4 << 20
# With every code page to choose from, a few accents in English are taken for Polish or Turkish.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "gb18030", "big5", "cp932", "cp949"),
)
ENCODING_ADVICE = "--encoding overrides that."
GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)


def open_bytes(path: Path) -> IO[bytes]:
    try:
        with path.open("rb") as file:
            compressed = file.read(2) == b"\x1f\x8b"
        return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


@contextmanager
def open_text(
    path: Path, encoding: str | None, *, newline: str | None = "", longest_line: int = LINE_BYTES
) -> Iterator[io.TextIOWrapper]:
    try:
        codec = codecs.lookup(encoding or detect_encoding(path)).name
    except LookupError:
        raise InputError(f"--encoding {encoding} is not an encoding. Try utf-8, cp1252, gb18030 or big5.") from None
    try:
        bounded = BoundedLines(open_bytes(path), path, longest_line)
        with io.TextIOWrapper(
            io.BufferedReader(bounded, 1 << 16), encoding="utf-8-sig" if codec == "utf-8" else codec, newline=newline
        ) as file:
            yield file
    except UnicodeError:
        raise InputError(
            f"{path}, line {_first_bad_line(path, codec)}: this is not {codec.removesuffix('-sig')} text. "
            "Name the file's encoding, as in --encoding cp1252, or save it as UTF-8."
        ) from None
    except GZIP_ERRORS as error:
        raise _damaged(path, error) from None


def detect_encoding(path: Path) -> str:
    try:
        with open_bytes(path) as file:
            return _detected(file.read(_PROBE_BYTES))
    except GZIP_ERRORS as error:
        raise _damaged(path, error) from None


@lru_cache(maxsize=2)
def _detected(head: bytes) -> str:
    found = chardet.detect(head, max_bytes=_PROBE_BYTES, include_encodings=_ENCODINGS)["encoding"]
    return "utf-8" if found in (None, "ascii") else str(found)  # Only the head is known to be ASCII.


def encoding_notes(paths: Iterable[Path], encoding: str | None) -> list[str]:
    """A code page is a guess, so it is shown with some of the text that it gave."""
    notes = []
    for path in () if encoding else paths:
        if not (found := detect_encoding(path)).lower().startswith("utf"):
            with open_text(path, found) as file:
                sample = re.search(r"[^\x00-\x7f].{0,30}", file.read(_PROBE_BYTES))
            shown = f", which gives {sample[0]!r}" if sample else ""
            notes.append(f"Read {path.name} as {found}{shown}. {ENCODING_ADVICE}")
    return notes[:3]


def _first_bad_line(path: Path, encoding: str) -> int:
    decoder = codecs.getincrementaldecoder(encoding)()
    number = 1
    with open_bytes(path) as file:
        for number, line in enumerate(file, 1):
            try:
                decoder.decode(line)
            except UnicodeError:
                return number
    return number


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is a damaged gzip file ({error}). Copy or download it again.")
