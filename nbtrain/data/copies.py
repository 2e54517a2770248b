"""Which inputs are copies of each other: equal but for their case, spacing and punctuation, or for a word or so."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import pandas as pd

_INSIDE_NUMBERS = re.compile(r"(?<=\d)\W+(?=\d)|(?<!\w)[-.](?=\d)")
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]|\w+")
"""In a script with no spaces, each character counts as a word."""
_FEWEST_WORDS, _SHARED_PAIRS = 8, 0.6
"""A text of eight words shares just over this part of its pairs of words with one that has a word changed."""
_BANDS = 16
_MOST_CHARACTERS = 20_000_000
_LARGEST_FAMILY, _TEMPLATE_SHARE = 10, 0.01
"""More near copies than both of these come from a template, which new rows will follow too."""


Families = Callable[[list[str]], np.ndarray]
"""Gives near copies among some distinct inputs the same number."""


def copy_numbers(inputs: Sequence[str], *, near: Families | None = None) -> np.ndarray:
    """Number the inputs from 0, so that copies share a number."""
    numbers = pd.factorize(np.array(list(map(folded, inputs)), dtype=object))[0]
    if not near or not len(numbers):
        return numbers
    distinct = pd.Series(inputs, dtype=object).sort_values().groupby(pd.Series(numbers), sort=False).first()
    if distinct.str.len().sum() > _MOST_CHARACTERS:
        return numbers
    families = pd.Series(near(distinct.tolist()), distinct.index)  # Sorted, so the rows' order has no say.
    return pd.factorize(families[numbers])[0]


def recurring(inputs: Sequence[str], others: Sequence[str], *, near: Families | None = None) -> np.ndarray:
    """Return a mask of the inputs that have a copy among the others."""
    numbers = copy_numbers([*inputs, *others], near=near)
    return np.isin(numbers[: len(inputs)], numbers[len(inputs) :])


def connected(ties: list[np.ndarray]) -> np.ndarray:
    """Give rows the same number, from 0, if a chain of shared values joins them."""
    units, before = pd.Series(np.arange(len(ties[0]))), None
    while before is None or not units.equals(before):
        before = units
        for tie in ties:
            units = units.groupby(tie).transform("min")
    return pd.factorize(units)[0]


def folded(text: str) -> str:
    """Drop what copies differ in. A number keeps its sign and its marks, and a text of marks alone keeps those."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return _INSIDE_NUMBERS.sub(_kept_marks, text).translate(_spaces_and_punctuation()) or "".join(text.split())


def _kept_marks(found: re.Match[str]) -> str:
    return ("".join(found[0].split()) or " ").encode().hex().join("<>")


@cache
def _spaces_and_punctuation() -> dict[int, None]:
    characters = map(chr, range(0x3100))  # Width has been folded, so the rest lie below this.
    return {ord(one): None for one in characters if one.isspace() or unicodedata.category(one).startswith("P")}


def text_families(texts: list[str]) -> np.ndarray:
    """Give near copies the same number. MinHash proposes them, and their pairs of neighbouring words decide."""
    words = [["", *_WORD.findall(unicodedata.normalize("NFKC", text).casefold()), ""] for text in texts]
    rows = np.flatnonzero([len(own) >= _FEWEST_WORDS + 2 for own in words])
    alone = np.arange(len(texts))
    if len(rows) < 2:
        return alone
    hashes = pd.util.hash_array(np.array([word for row in rows for word in words[row]], dtype=object))
    pairs = hashes * np.uint64(3) + np.roll(hashes, -1)
    ends = np.cumsum([len(words[row]) for row in rows])
    pairs[ends - 1] = pairs[ends - 2]  # No pair spans two texts.
    starts = np.concatenate([[0], ends[:-1]])

    def pairs_of(place: int) -> set[int]:
        return set(pairs[starts[place] : ends[place]].tolist())

    proposed = set[tuple[int, int]]()
    for salts in np.random.default_rng(0).integers(2**63, size=(_BANDS, 2), dtype=np.uint64):
        first, second = (np.minimum.reduceat(pd.util.hash_array(pairs ^ salt), starts) for salt in salts)
        buckets = pd.Series(np.arange(len(rows))).groupby(first ^ second)
        for others in (buckets.transform("first"), buckets.shift(fill_value=-1)):
            proposed |= {(place, other) for place, other in enumerate(others.tolist()) if 0 <= other < place}
    alike = []
    for place, other in proposed:
        ours, theirs = pairs_of(place), pairs_of(other)
        if len(ours & theirs) >= _SHARED_PAIRS * len(ours | theirs):
            alike += [rows[place], rows[other]]
    return linked_families(len(texts), alike)


def linked_families(count: int, alike: list[int]) -> np.ndarray:
    """Number the families among `count` inputs. `alike` lists pairs of them, one after the other."""
    alone = np.arange(count)
    # Each input is listed once alone, and again for each link, whose two ends share a number.
    listed, links = np.concatenate([alone, alike]), np.concatenate([alone, count + np.arange(len(alike)) // 2])
    families = connected([listed, links])[:count]
    is_template = np.bincount(families)[families] > max(_LARGEST_FAMILY, _TEMPLATE_SHARE * count)
    return np.where(is_template, count + alone, families)
