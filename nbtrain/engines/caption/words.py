"""Captions as words, and words as ids."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from nbtrain.core.errors import InputError
from nbtrain.core.files import write_json
from nbtrain.data.encodings import open_text
from nbtrain.data.formats.json_records import read_document
from nbtrain.data.languages import HAN, KANA_AND_THAI

START, END, UNKNOWN = 0, 1, 2
_SPECIAL = ("<start>", "<end>", "<unk>")
_UNSPACED = HAN + KANA_AND_THAI
_LETTER = rf"[^\s'\-{_UNSPACED}]"
_WORD = re.compile(rf"[{_UNSPACED}]|'(?:s|t|re|ve|ll|d|m)\b|{_LETTER}+(?:(?:-|'(?!(?:s|t|re|ve|ll|d|m)\b)){_LETTER}+)*")
_NO_GAP = re.compile(rf"(?<=[{_UNSPACED}]) | (?=['{_UNSPACED}])")


class _Punctuation(dict[int, str]):
    """For str.translate. Unicode's categories, because \\w would cut Hindi or Arabic at each vowel sign."""

    def __missing__(self, code: int) -> str:
        self[code] = " " if unicodedata.category(chr(code))[0] in "PSC" else chr(code)
        return self[code]


_WITHOUT_PUNCTUATION = _Punctuation({ord("'"): "'", ord("’"): "'", ord("-"): "-"})


def split_words(caption: str) -> list[str]:
    """Return the words in lower case and without punctuation. In a script with no spaces, each character is a word."""
    return _WORD.findall(unicodedata.normalize("NFC", caption).lower().translate(_WITHOUT_PUNCTUATION))


def join_words(words: Iterable[str]) -> str:
    return _NO_GAP.sub("", " ".join(words))


class Vocabulary:
    def __init__(self, words: Iterable[str]) -> None:
        self.words = list(dict.fromkeys([*_SPECIAL, *words]))
        self._ids = {word: number for number, word in enumerate(self.words)}

    @classmethod
    def of(cls, counts: Counter[str], threshold: int) -> "Vocabulary":
        return cls(
            sorted(
                (word for word, count in counts.items() if count >= threshold), key=lambda word: (-counts[word], word)
            )
        )

    @classmethod
    def load(cls, path: Path) -> "Vocabulary":
        if path.suffix == ".json":
            words = read_document(path, None)
        else:
            with open_text(path, None, newline=None) as file:
                words = [line.strip().lower() for line in file if line.strip()]
        if (
            not isinstance(words, list)
            or not words
            or not all(isinstance(word, str) and " " not in word for word in words)
        ):
            raise InputError(
                f"--vocab {path} is not a list of words. Give an export's vocabulary.json, or a word a line."
            )
        return cls(words)

    def save(self, path: Path) -> None:
        write_json(path, self.words, indent=0)

    def __len__(self) -> int:
        return len(self.words)

    def ids(self, words: Sequence[str]) -> list[int]:
        return [self._ids.get(word, UNKNOWN) for word in words]

    def encode(self, caption: str, most_words: int) -> list[int]:
        """Return what the decoder learns to write."""
        return [*self.ids(split_words(caption)[:most_words]), END]
