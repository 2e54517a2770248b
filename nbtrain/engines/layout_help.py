"""Where an engine cannot read a layout: the first record, the fields that are wanted, and a --map to start from."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nbtrain.core.errors import InputError, listing
from nbtrain.data.kinds import IMAGE, IMAGE_SUFFIXES, LIST, TEXT
from nbtrain.data.mapping import shown
from nbtrain.data.reader import TableReader
from nbtrain.data.sources import Source

OTHERS = "*"
"""Among the wanted fields, this stands for all that the record has."""
_MOST_PLACES = 200


def layout_help(source: Source, options: Any, engine: str, wanted: Mapping[str, str]) -> str:
    """Return the lines to put under the error. `wanted` has each field's kind."""
    record = None
    with suppress(InputError, OSError):
        record = next(
            TableReader(replace(source, map=None, part=None), options.read_hints).raw_records(), (None, None)
        )[1]
    if not record:
        return ""
    places = [place for place, _ in zip(_places(record, "record"), range(_MOST_PLACES), strict=False)]
    fields = ["**record"] if OTHERS in wanted else []
    for name, kind in ((name, kind) for name, kind in wanted.items() if name != OTHERS):
        named = [place for place in places if place[0] == f"record[{getattr(options, name, None)!r}]"]
        best = max(named or places, key=lambda place: _fit(kind, name, *place), default=("...", None))
        places = [place for place in places if place is not best]
        fields.append(f'"{name}": {best[0]}')
    names = listing(name for name in wanted if name != OTHERS) + " and any others" * (OTHERS in wanted)
    return (
        f"\n\nThe first record of {source.name} is {shown(record)}\n"
        f"%{engine} wants the fields {names}. To make them, adapt this function and add --map convert:\n\n"
        f"def convert(record):  # It may also return a list of rows, or None.\n    return {{{', '.join(fields)}}}"
    )


def _places(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the code that reaches each plain value or list of them, with that value."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _places(item, f"{path}[{key!r}]")
    elif isinstance(value, list) and value and isinstance(value[0], Mapping | list):
        for number in dict.fromkeys((0, -1) if value[1:] else (0,)):
            yield from _places(value[number], f"{path}[{number}]")
    else:
        yield path, value


def _fit(kind: str, name: str, path: str, value: Any) -> tuple[bool, bool, int]:
    text = value if isinstance(value, str) else ""
    is_image, is_prose = text.lower().endswith(tuple(IMAGE_SUFFIXES)), text.strip().count(" ") > 1
    fits = {IMAGE: is_image, LIST: isinstance(value, list), TEXT: is_prose and not is_image}
    is_short = not (is_prose or isinstance(value, list) or value is None or "id" in path.lower().rpartition("[")[2])
    return (
        fits.get(kind, is_short),
        name in path.lower().removeprefix("record"),
        0 if kind in fits else -len(str(value)),
    )
