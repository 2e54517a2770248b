"""Translation memories, with a column for each language."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbtrain.data.formats.reading import Reading
from nbtrain.data.formats.xml_units import elements, name_of, skip_others, text_of

_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"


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
