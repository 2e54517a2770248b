"""Entities given as character spans, as doccano, Prodigy, Label Studio and spaCy export them, turned into tags."""

from collections.abc import Mapping
from itertools import pairwise
from numbers import Integral
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.data.formats.reading import Declared
from nbtrain.data.tables.columns import spread
from nbtrain.data.values import is_several, parse_list
from nbtrain.engines.finetune.data.entities import OUTSIDE, split_words

Span = tuple[int, int, str]

_KEYS = (
    ("start", "start_offset", "startOffset", "begin"),
    ("end", "end_offset", "endOffset"),
    ("label", "labels", "type", "tag", "entity", "entity_type"),
)


def holds_spans(column: pd.Series) -> bool:
    cells = [items for items in map(_items, spread(column).iloc[:200]) if items != []]
    return bool(cells) and all(items is not None and all(map(_span, items)) for items in cells)


def as_tagged_words(
    texts: pd.Series, spans: pd.Series, source: str, declared: Declared, *, absent_is_empty: bool
) -> tuple[list[Any], list[Any]]:
    """Words are cut as for prediction, and also wherever a span begins or ends."""
    all_words: list[Any] = []
    all_tags: list[Any] = []
    overlapping = 0
    for index, text, cell in zip(texts.index, texts.tolist(), spans.tolist(), strict=True):
        items = _items(cell) or ([] if absent_is_empty or _items(cell) == [] else None)
        if not isinstance(text, str) or items is None:
            all_words.append(text)
            all_tags.append(None)
            continue
        kept: list[Span] = []
        found = [_checked(item, text, f"{source}, row {index}") for item in items]
        for span in sorted(set(found), key=lambda span: (span[0] - span[1], span)):
            kept += [span] if all(span[1] <= other[0] or other[1] <= span[0] for other in kept) else []
        overlapping += len(set(found)) - len(kept)
        for item in items:
            others = item.keys() - {key for keys in _KEYS for key in keys} if isinstance(item, Mapping) else ()
            declared.skipped |= dict.fromkeys(f"{spans.name}.{key}" for key in sorted(others))
        edges = sorted({edge for span in kept for edge in span[:2]})
        places = [
            place
            for start, end in split_words(text)[1]
            for place in pairwise([start, *(edge for edge in edges if start < edge < end), end])
        ]
        tags = [OUTSIDE] * len(places)
        for start, end, kind in kept:
            inside = [number for number, place in enumerate(places) if start <= place[0] < end]
            for number in inside:
                tags[number] = f"{'B' if number == inside[0] else 'I'}-{kind}"
        all_words.append([text[start:end] for start, end in places])
        all_tags.append(tags)
    declared.note(f"{source}: turned the character spans in {spans.name} into a tag for each word.")
    if overlapping:
        declared.note(f"{source}: left out {counted(overlapping, 'span')} that a longer one overlaps.")
    return all_words, all_tags


def _items(cell: Any) -> list[Any] | None:
    cell = cell.get("entities") if isinstance(cell, Mapping) else parse_list(cell) if isinstance(cell, str) else cell
    return list(cell) if is_several(cell) else None


def _span(item: Any) -> Span | None:
    if isinstance(item, Mapping):
        item = [next((item[key] for key in keys if item.get(key) is not None), None) for keys in _KEYS]
    if not is_several(item) or len(item) != 3:
        return None
    start, end, kind = item
    kind = next(iter(kind)) if is_several(kind) and len(kind) == 1 else kind
    is_span = isinstance(start, Integral) and isinstance(end, Integral) and isinstance(kind, str | Integral)
    return (int(start), int(end), str(kind)) if is_span else None


def _checked(item: Any, text: str, place: str) -> Span:
    span, said = _span(item), item.get("text") if isinstance(item, Mapping) else None
    if span and said and text[span[0] : span[1]] != said:  # Tools that run in a browser count an emoji as two.
        units = text.encode("utf-16-le", "surrogatepass")
        start, end = (len(units[: 2 * edge].decode("utf-16-le", "surrogatepass")) for edge in span[:2])
        span = (start, end, span[2]) if text[start:end] == said else span
    if not span or not 0 <= span[0] < span[1] <= len(text):
        raise InputError(
            f"{place}: {item!r} is not a span of its text, which has {counted(len(text), 'character')}. "
            "A span is a start, an end and one label. Mend or remove it."
        )
    if isinstance(said, str) and said.replace("\\n", "\n").strip() != (there := text[span[0] : span[1]]).strip():
        raise InputError(
            f"{place}: a span says {said!r}, and the text has {there!r} from {span[0]} to {span[1]}. "
            "Count offsets in characters, with the end left out."
        )
    return span
