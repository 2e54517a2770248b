"""--map: the user's function from a raw record to what an engine wants."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, counted, is_out_of_memory
from nbtrain.core.text import shortened
from nbtrain.data.objects import from_rows, unique_names
from nbtrain.data.sources import Source
from nbtrain.data.values import as_plain

Numbered = tuple[Any, dict[str, Any]]
"""A record, after its row's index."""
_SHOWN_FIELDS, _SHOWN_ITEMS, _SHOWN_CHARACTERS = 30, 3, 80
_CONVERTED_ROWS = 10_000


def with_map(source: Source, function: Callable[..., Any], notes: list[str]) -> Source:
    """Return the source as the function turns it. A frame is turned now, and files as they are read."""
    if source.frame is None:
        return replace(source, map=function)
    made = list(mapped(function, records_of(source.frame), source.name, notes))
    return replace(source, frame=as_frame(made, exact=False).rename_axis(source.frame.index.names))


def records_of(frame: pd.DataFrame) -> Iterator[Numbered]:
    for start in range(0, len(frame), _CONVERTED_ROWS):
        chunk = frame.iloc[start : start + _CONVERTED_ROWS]
        yield from zip(chunk.index, map(as_plain, chunk.to_dict("records")), strict=True)


def as_frame(records: list[Numbered], *, exact: bool) -> pd.DataFrame:
    frame = from_rows([record for _, record in records], exact=exact)
    return frame.set_axis(unique_names(frame.columns), axis=1).set_axis(pd.Index([index for index, _ in records]))


def mapped(
    function: Callable[..., Any], records: Iterable[Numbered], name: str, notes: list[str]
) -> Iterator[Numbered]:
    """Yield the function's records, each under the index of the one that it came from."""
    read = made = left_out = 0
    for index, record in records:
        results = _called(function, record, f"row {index} of {name}")
        read, made, left_out = read + 1, made + len(results), left_out + (not results)
        yield from ((index, dict(result)) for result in results)
    if read and not made:
        raise InputError(f"--map returned nothing for all {counted(read, 'record')} of {name}. Have it return a dict.")
    if left_out or made != read:
        notes.append(
            f"{name}: --map made {counted(made, 'row')} of {counted(read, 'record')}, and left {left_out:,} out."
        )


def _called(function: Callable[..., Any], record: dict[str, Any], place: str) -> list[Mapping[str, Any]]:
    try:
        result = function(dict(record))
        results = [] if result is None else list(result) if isinstance(result, list | tuple | Iterator) else [result]
    except Exception as error:  # The user's code may raise anything.
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        line = "".join(f", in its line {frame.lineno}," for frame in traceback.extract_tb(error.__traceback__)[1:2])
        raise InputError(
            f"--map{line} raised {type(error).__name__}: {error}. It was given {place}: {shown(record)}"
        ) from error
    if odd := [one for one in results if one is not None and not isinstance(one, Mapping)]:
        raise InputError(
            f"--map returns a dict, a list of dicts or None, and for {place} it gave {shortened(repr(odd[0]), 80)}."
        )
    return [one for one in results if one is not None]


def shown(value: Any) -> str:
    """Return a record as Python would print it, with long texts and lists cut short."""
    if isinstance(value, Mapping):
        fields = [f"{key!r}: {shown(item)}" for key, item in list(value.items())[:_SHOWN_FIELDS]]
        return "{" + ", ".join([*fields, *["..."] * (len(value) > _SHOWN_FIELDS)]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join([*map(shown, value[:_SHOWN_ITEMS]), *["..."] * (len(value) > _SHOWN_ITEMS)]) + "]"
    return repr(shortened(value, _SHOWN_CHARACTERS)) if isinstance(value, str) else shortened(repr(value), 40)
