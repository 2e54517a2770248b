"""What TMX and XLIFF share: a stream of translation units, whose text may hold markup."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.data.encodings import GZIP_ERRORS, open_bytes
from nbtrain.data.formats.reading import Reading

# These hold the original document's formatting codes. Other inline elements wrap words of the sentence.
_CODES = {"bpt", "ept", "ph", "it", "ut", "x", "bx", "ex", "sc", "ec"}
# These may stand for a line break, which parts two words in any script that has spaces.
_ALONE = {"ph", "x", "ut"}
_ENDS_A_WORD, _BEGINS_A_WORD = re.compile(r"[^\s(\u2e80-\ud7ff]$"), re.compile(r"[^\W\u2e80-\ud7ff]")


def elements(path: Path, *names: str) -> Iterator[Any]:
    """Each is emptied once the next is asked for, so a file may be larger than memory."""
    try:
        from lxml import etree
    except ImportError:
        raise InputError(f"Reading {path} needs the lxml package: pip install lxml") from None
    try:
        with open_bytes(path) as file:
            wanted = [f"{{*}}{name}" for name in names]
            for _, element in etree.iterparse(file, tag=wanted, resolve_entities=False, remove_comments=True):
                yield element
                element.clear()
    except (etree.XMLSyntaxError, *GZIP_ERRORS) as error:
        raise InputError(f"{path} is not well-formed XML: {error}. Mend it, or export it again.") from None


def name_of(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]


def text_of(element: Any, path: Path, reading: Reading) -> str | None:
    if element is None:
        return None
    pieces = [element.text]
    for child in element:
        reading.declared.note(f"{path.name}: left out the markup inside segments, and kept their words.")
        if not isinstance(child.tag, str):  # An entity stays as it is written.
            pieces.append(child.text)
        elif name_of(child) not in _CODES:
            pieces.append(text_of(child, path, reading))
        elif name_of(child) in _ALONE and _ENDS_A_WORD.search("".join(filter(None, pieces))):
            pieces.append(" " if _BEGINS_A_WORD.match(child.tail or "") else "")
        pieces.append(child.tail)
    return "".join(filter(None, pieces))


def skip_others(element: Any, read: tuple[str, ...], reading: Reading) -> None:
    names = (name_of(child) for child in element if isinstance(child.tag, str))
    reading.declared.skipped |= {f"{name_of(element)}.{name}": None for name in names if name not in read}
