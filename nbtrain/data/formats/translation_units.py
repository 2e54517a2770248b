"""Translation memories and XLIFF 1 and 2, as tables with a column for each language."""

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
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_UNTRANSLATED = ("new", "needs-translation", "rejected", "initial")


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


def read_tmx(path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
    for element in elements(path, "header", "tu"):
        if name_of(element) == "header":
            if (source := element.get("srclang", "*all*")) != "*all*":
                reading.declared.roles["src"] = source.lower()
            continue
        skip_others(element, ("tuv",), reading)
        yield {
            side.get(_LANGUAGE, side.get("lang", "")).lower(): text_of(side.find("{*}seg"), path, reading)
            for side in element.iterfind("{*}tuv")
        }


def read_xliff(path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
    """A unit that is marked as not translated has no target, since tools fill it with a copy of the source."""
    targets: set[str] = set()
    for unit in elements(path, "trans-unit", "segment"):
        inherited = {name: value for outer in [*unit.iterancestors()][::-1] for name, value in outer.items()}
        source = inherited.get("source-language", inherited.get("srcLang", "source")).lower()
        target = inherited.get("target-language", inherited.get("trgLang", "target")).lower()
        target = "target" if target == source else target
        targets.add(target)
        reading.declared.roles |= {"src": source, "tgt": target}
        if len(targets) > 1:  # Then the user must choose.
            del reading.declared.roles["tgt"]
        skip_others(unit, ("source", "target"), reading)
        translation = unit.find("{*}target")
        state = unit.get("state") if translation is None else translation.get("state", unit.get("state"))
        if state in _UNTRANSLATED or unit.get("translate", inherited.get("translate")) == "no":
            reading.declared.note(f"{path.name}: units that are marked as not translated count as having no target.")
            translation = None
        yield {source: text_of(unit.find("{*}source"), path, reading), target: text_of(translation, path, reading)}
