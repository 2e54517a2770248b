"""Records from JSON and JSON Lines files."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, islice
from pathlib import Path
from typing import IO, Any

from nbtrain.core.errors import InputError
from nbtrain.core.text import size_text
from nbtrain.data.encodings import open_text
from nbtrain.data.formats.reading import Reading
from nbtrain.data.limits import JSON_BYTES, JSON_DEPTH, LINE_BYTES, memory_bytes
from nbtrain.data.sources import suffix_of
from nbtrain.data.values import leaves

_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+")|,(?=\s*[\]}])', re.DOTALL)
_HEAD_CHARACTERS = 16_000_000
_PLAIN_FIELD = r'"[^"]*"\s*:\s*(?:"[^"]*"|[\w.+-]+)\s*,\s*'
_LIST_OF_RECORDS = re.compile(rf'\s*(?:\{{\s*(?:{_PLAIN_FIELD})*"[^"]*"\s*:\s*(?=\[\s*\{{))?\[\s*(?=[{{\["])')
_BETWEEN_ITEMS = re.compile(r"\s*+(?:,?\s*+(\])|,\s*+(?=\S))")
_PARSED_BYTES = 8
"""What Python's objects take for each character of a document."""
_HALF_CHARACTER = re.compile(r"\\u[dD][89a-fA-F]")


def read_records(path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
    """The content decides between JSON and JSON Lines, since files of both kinds are called .json."""
    encoding = reading.hints.encoding
    if not _is_lines(path, encoding):
        yield from map(_as_record, _document_items(path, reading))
        return
    with open_text(path, encoding, newline=None) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield _as_record(_parse(line.rstrip().removesuffix(","), path, number))


def _document_items(path: Path, reading: Reading) -> Iterator[Any]:
    """A large list of records is streamed. Whatever that cannot read is left to the parser of whole documents."""
    done = 0
    with open_text(path, reading.hints.encoding, newline=None, longest_line=sys.maxsize) as file:
        text = file.read(_HEAD_CHARACTERS)
        if len(text) == _HEAD_CHARACTERS and (opening := _LIST_OF_RECORDS.match(text)):
            reading.declared.skipped |= dict.fromkeys(re.findall(r'"([^"]*)"\s*:', opening[0])[:-1])
            with suppress(json.JSONDecodeError, RecursionError):
                for item in _streamed(file, text, opening.end(), path):
                    done += 1
                    yield item
                return
    document = _whole(path, reading.hints.encoding)
    items = _items(document, reading.is_raw)
    if isinstance(document, dict) and any(value is items for value in document.values()):
        others = {key: value for key, value in document.items() if value is not items}
        reading.declared.skipped |= leaves(others, "") if others else {}
    yield from islice(items, done, None)


def _streamed(file: IO[str], text: str, position: int, path: Path) -> Iterator[Any]:
    # ijson refuses the NaN that Python writes for a missing value, and a raw tab in a text.
    decoder = json.JSONDecoder(strict=False)
    while True:
        try:
            item, end = decoder.raw_decode(text, position)
            if not (gap := _BETWEEN_ITEMS.match(text, end)):
                raise json.JSONDecodeError("Expecting ',' delimiter", text, end)
        except json.JSONDecodeError:
            if len(text) - position > LINE_BYTES or not (more := file.read(_HEAD_CHARACTERS)):
                raise
            text, position = text[position:] + more, 0
            continue
        yield _checked(item, text[position:end])
        position = gap.end()
        if gap[1]:
            if (rest := (text[position:] + file.read(_HEAD_CHARACTERS)).strip()) and not rest.startswith(("}", ",")):
                raise InputError(f"{path} goes on after its list of records. Save it as one list, or as JSON Lines.")
            return


def read_document(path: Path, encoding: str | None) -> Any:
    """Return a file's one JSON value, or None if it is JSON Lines."""
    return None if _is_lines(path, encoding) else _whole(path, encoding)


def read_object(path: Path, encoding: str | None) -> dict[str, Any] | None:
    """Return a file's JSON object, or None for a list or JSON Lines, which are better streamed."""
    with open_text(path, encoding) as file:
        return read_document(path, encoding) if file.read(1000).lstrip().startswith("{") else None


def _is_lines(path: Path, encoding: str | None) -> bool:
    with open_text(path, encoding, newline=None) as file:
        head = file.read(_HEAD_CHARACTERS).lstrip()
    if not head:
        raise InputError(f"{path} is empty.")
    first, _, rest = head.partition("\n")
    return _is_whole(first) if rest.strip() else len(first) > _HEAD_CHARACTERS // 2 and suffix_of(path) != ".json"


def _whole(path: Path, encoding: str | None) -> Any:
    with open_text(path, encoding, newline=None, longest_line=JSON_BYTES * 2) as file:
        # Counted first, so that a file past the limit is never held.
        sizes = accumulate(map(len, iter(lambda: file.read(_HEAD_CHARACTERS), "")))
        most = min(JSON_BYTES, memory_bytes() // _PARSED_BYTES)
        if any(size > most for size in sizes):
            raise InputError(f"{path} is one JSON document of over {size_text(most)}. Save it as JSON Lines.")
    with open_text(path, encoding, newline=None, longest_line=JSON_BYTES * 2) as file:
        return _parse(file.read(), path, 1)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(JSON_DEPTH):
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [item for items in inner for item in items if isinstance(item, dict | list)]):
            return False
    return True


def _is_whole(line: str) -> bool:
    try:
        _parse(line.rstrip().removesuffix(","), Path(), 1)
    except InputError:
        return False
    return True


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        try:
            value = json.loads(text, strict=False)
        except json.JSONDecodeError:
            value = json.loads(_STRING_OR_TRAILING_COMMA.sub(lambda match: match[1] or " ", text), strict=False)
        return _checked(value, text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(
            f"{path}, line {line}, column {error.colno}: not valid JSON ({error.msg}). Mend or remove it."
        ) from None
    except RecursionError:
        raise InputError(
            f"{path}, line {first_line}: the JSON is nested over {JSON_DEPTH} deep. Flatten the records."
        ) from None


def _checked(value: Any, text: str) -> Any:
    if text.count("[") + text.count("{") > JSON_DEPTH and _is_too_deep(value):
        raise RecursionError
    if _HALF_CHARACTER.search(text):
        # Text cut in the middle of an emoji leaves a lone surrogate, which Arrow and tokenizers refuse.
        value = json.loads(json.dumps(value, ensure_ascii=False).encode("utf-8", "replace"))
    return value


def _items(document: Any, is_raw: bool) -> list[Any]:
    """Return the rows of a document, in the layouts that pandas and web APIs write."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        if odd := [number for number, row in enumerate(document["data"]) if len(row) != len(document["columns"])]:
            raise InputError(f"Row {odd[0]} of the data has not one value for each of its columns. Mend or remove it.")
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    values = list(document.values())
    tables = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(tables) == 1:
        return tables[0]
    if tables and is_raw:  # Such tables refer to each other by id, and only the user's function knows how.
        return [document]
    if values and all(isinstance(value, list) for value in values) and len({len(value) for value in values}) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(value, dict) for value in values):
        if all(key.isdigit() for key in values[0]) or len(values[0]) > len(values):
            return [{name: column.get(key) for name, column in document.items()} for key in values[0]]
        return values
    return [document]


def _as_record(item: Any) -> dict[str, Any]:
    if isinstance(item, dict):
        return item
    return {str(position): value for position, value in enumerate(item if isinstance(item, list) else [item])}
