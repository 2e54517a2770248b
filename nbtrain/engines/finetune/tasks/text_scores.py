"""How close a text is to its references: by ROUGE, or by SQuAD's rules."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from nbtrain.data.languages import HAN, KANA_AND_THAI

_UNSPACED = HAN + KANA_AND_THAI
# Not \w, which would break words at the vowel signs of Indian scripts.
_WORD = re.compile(
    rf"[{_UNSPACED}]|[^\x00-/:-@\[-`{{-¿\u2000-\u206f\u3000-\u303f\uff01-\uff0f\uff1a-\uff20{_UNSPACED}]+"
)
_ROUGES = {"rouge_l": "rougeL", "rouge_1": "rouge1", "rouge_2": "rouge2"}
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class _AnyScript:
    """rouge-score's own tokenizer drops whatever is not ASCII. This one stems English words as that does."""

    def __init__(self) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self._english = lru_cache(maxsize=100_000)(DefaultTokenizer(use_stemmer=True).tokenize)

    def tokenize(self, text: str) -> list[str]:
        words = _WORD.findall(text.lower())
        return [token for word in words for token in (self._english(word) if word.isascii() else [word])]


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(list(_ROUGES.values()), tokenizer=_AnyScript())


def rouge(texts: Sequence[str], references: Sequence[list[str]]) -> dict[str, np.ndarray]:
    """Return each text's F-measures, against the closest of its references."""
    scores = [_rouge_scorer().score_multi(own, text) for text, own in zip(texts, references, strict=True)]
    return {name: np.array([score[kind].fmeasure for score in scores], dtype=float) for name, kind in _ROUGES.items()}


def squad_scores(answer: str, references: Sequence[str], *, by_character: bool = False) -> tuple[float, float]:
    """Return exact match and F1, against the closest reference. With none, only the empty answer is right."""
    ours = _squad_words(answer, by_character)
    theirs = [words for text in references if (words := _squad_words(text, by_character))] or [[]]

    def f1(words: list[str]) -> float:
        shared = (Counter(ours) & Counter(words)).total()
        return 2 * shared / (len(ours) + len(words)) if ours and words else float(ours == words)

    return float(ours in theirs), max(map(f1, theirs))


def _squad_words(text: str, by_character: bool) -> list[str]:
    plain = re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION))
    return _WORD.findall(plain) if by_character else plain.split()
