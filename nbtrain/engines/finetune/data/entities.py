"""Words, tags and the entities that they spell."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbtrain.data.features import NO_TAG
from nbtrain.data.values import is_list, parse_list

OUTSIDE = "O"
UNTAGGED = (NO_TAG, "-100")
TAG = re.compile(r"([BIESLUM])-(.+)")
_NUMPY_INTEGERS = re.compile(r"\[\s*-?\d+(\s+-?\d+)+\s*\]")
WORD = re.compile(r"https?://\S+|[\u2e80-\u9fff]|[@#]?[^\W\u2e80-\u9fff]+(?:[-.][^\W\u2e80-\u9fff]+)*|['’]s\b|\S")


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
