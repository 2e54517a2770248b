"""Words, their tags and the entities that those spell, also from the character spans that labelling tools export."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.data.features import NO_TAG
from nbtrain.data.formats.reading import Declared
from nbtrain.data.tables.columns import spread
from nbtrain.data.values import is_list, is_several, parse_list

OUTSIDE = "O"
UNTAGGED = (NO_TAG, "-100")
TAG = re.compile(r"([BIESLUM])-(.+)")
_NUMPY_INTEGERS = re.compile(r"\[\s*-?\d+(\s+-?\d+)+\s*\]")
WORD = re.compile(r"https?://\S+|[\u2e80-\u9fff]|[@#]?[^\W\u2e80-\u9fff]+(?:[-.][^\W\u2e80-\u9fff]+)*|['’]s\b|\S")
Span = tuple[int, int, str]

_KEYS = (
    ("start", "start_offset", "startOffset", "begin"),
    ("end", "end_offset", "endOffset"),
    ("label", "labels", "type", "tag", "entity", "entity_type"),
)


class Entity(NamedTuple):
    kind: str
    start: int
    end: int
    """The position after its last word."""


def is_tag(text: str) -> bool:
    return text == OUTSIDE or bool(TAG.fullmatch(text))


def as_words(value: Any) -> list[str]:
    """From a list, a list as a CSV file prints it, or text with spaces between the words."""
    if isinstance(value, str):
        value = value[1:-1] if _NUMPY_INTEGERS.fullmatch(value) else parse_list(value) or value
    return [str(word) for word in value] if is_list(value) or isinstance(value, tuple) else str(value).split()


def split_words(value: Any) -> tuple[str, list[tuple[int, int]]]:
    """The text and where its words lie. A list of words stands for those words joined by spaces."""
    if isinstance(value, str) and not parse_list(value):
        return value, [match.span() for match in WORD.finditer(value)]
    spans, start = [], 0
    for word in (words := as_words(value)):
        spans.append((start, start + len(word)))
        start += len(word) + 1
    return " ".join(words), spans


def entities(tags: Sequence[str]) -> list[Entity]:
    """Reads BIO, BIOES, BILOU and bare types. As in the CoNLL scorer, a stray I- starts an entity."""
    found: list[Entity] = []
    is_open = False
    for position, tag in enumerate(tags):
        if tag in (OUTSIDE, "0", *UNTAGGED):
            is_open = False
            continue
        prefix, kind = match.groups() if (match := TAG.fullmatch(tag)) else ("I", tag)
        if is_open and prefix not in "BSU" and found[-1].kind == kind:
            found[-1] = found[-1]._replace(end=position + 1)
        else:
            found.append(Entity(kind, position, position + 1))
        is_open = prefix not in "ELSU"
    return found


def entity_counts(truth: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]) -> dict[str, Counter[str]]:
    """Entities by kind: "true", "predicted", and "right", where the kind and both ends agree."""
    counts: dict[str, Counter[str]] = {"true": Counter(), "predicted": Counter(), "right": Counter()}
    for true_tags, predicted_tags in zip(truth, predicted, strict=True):
        true, guessed = set(entities(true_tags)), set(entities(predicted_tags))
        for name, found in (("true", true), ("predicted", guessed), ("right", true & guessed)):
            counts[name].update(entity.kind for entity in found)
    return counts


def entity_scores(counts: dict[str, Counter[str]], kind: str | None = None) -> dict[str, float]:
    true, predicted, right = (
        counts[name][kind] if kind else counts[name].total() for name in ("true", "predicted", "right")
    )
    return {
        "f1": 2 * right / max(true + predicted, 1),
        "precision": right / max(predicted, 1),
        "recall": right / max(true, 1),
    }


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
