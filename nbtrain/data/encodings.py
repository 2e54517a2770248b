"""Open a text file, compressed or not, in the encoding that it was saved in."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

from nbtrain.core.errors import InputError
from nbtrain.data.limits import LINE_BYTES, BoundedLines

_PROBE_BYTES = 4 << 20
_BOMS = ((codecs.BOM_UTF8, "utf-8-sig"), (codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"))
# The commonest characters of written Chinese, in both scripts. Text in the wrong encoding has few of them.
_COMMON_CHINESE = set("的一是不了在人有我他好很这這个個们們中来來上大为為和到也就你要没沒吃太还還，。！？")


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
        encoding = encoding or detect_encoding(path)
        if codecs.lookup(encoding).name == "utf-8":
            encoding = "utf-8-sig"
    except LookupError:
        raise InputError(f"--encoding {encoding} is not an encoding. Try utf-8, cp1252, gb18030 or big5.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise _damaged(path, error) from None
    try:
        bounded = io.BufferedReader(BoundedLines(open_bytes(path), path, longest_line), 1 << 16)
        with io.TextIOWrapper(bounded, encoding=encoding, newline=newline) as file:
            yield file
    except UnicodeError:
        raise InputError(
            f"{path}, line {_first_bad_line(path, encoding)}: this is not {encoding.removesuffix('-sig')} text. "
            "Name the file's encoding, as in --encoding cp1252, or save it as UTF-8."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise _damaged(path, error) from None


def detect_encoding(path: Path) -> str:
    with open_bytes(path) as file:
        head = file.read(_PROBE_BYTES)
    for mark, encoding in (*_BOMS, (codecs.BOM_UTF16_BE, "utf-16")):
        if head.startswith(mark):
            return encoding
    even, odd = head[0:4000:2].count(0), head[1:4000:2].count(0)
    if max(even, odd) > max(10 * min(even, odd), len(head[:4000]) // 50):
        return "utf-16-le" if odd > even else "utf-16-be"
    if even + odd > len(head[:4000]) // 100:
        raise InputError(f"{path} is not a text file. Save it as CSV, JSON Lines, Parquet or xlsx.")
    as_utf8 = head.decode("utf-8", "replace")
    broken = as_utf8.count("\ufffd") - head.count("\ufffd".encode())
    # Mostly valid UTF-8 is damaged UTF-8. Reading it as anything else would garble all the rest.
    if not broken or len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) > 4 * broken:
        return "utf-8"
    return _legacy_encoding(path, head if len(head) < _PROBE_BYTES else head[: head.rfind(b"\n")])


def _legacy_encoding(path: Path, head: bytes) -> str:
    def foreign_characters(encoding: str) -> list[str]:
        try:
            return [character for character in head.decode(encoding) if not character.isascii()]
        except UnicodeDecodeError:
            return []

    for encoding in ("gb18030", "big5"):
        found = foreign_characters(encoding)
        if found and sum(character in _COMMON_CHINESE for character in found) > 0.05 * len(found):
            return encoding
    # Western languages have few accents among plain letters. Cyrillic or Japanese read as cp1252 is all accents.
    found = foreign_characters("cp1252")
    if found and len(found) < 0.25 * sum(chr(byte).isalpha() for byte in head[:_PROBE_BYTES] if byte < 128):
        return "cp1252"
    from charset_normalizer import from_bytes

    guess = from_bytes(head).best()
    raise InputError(
        f"{path} is not UTF-8, and its encoding is not certain. "
        f"Name it, perhaps --encoding {guess.encoding if guess else 'cp1252'}, or save the file as UTF-8."
    )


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
