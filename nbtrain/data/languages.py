"""What script a text is in, and what a language is called."""

import re
from collections.abc import Iterable
from itertools import islice

HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
KANA_AND_THAI = "\u3040-\u30ff\u0e00-\u0e7f"
_CODES = {
    "en": ("eng", "english"),
    "de": ("deu", "ger", "german"),
    "fr": ("fra", "fre", "french"),
    "es": ("spa", "spanish"),
    "it": ("ita", "italian"),
    "ja": ("jpn", "japanese"),
    "ko": ("kor", "korean"),
    "nl": ("nld", "dut", "dutch"),
    "pt": ("por", "portuguese"),
    "ru": ("rus", "russian"),
    "ro": ("ron", "rum", "romanian"),
    "zh": ("cmn", "zho", "chi", "cn", "chinese", "mandarin"),
}


def language_code(name: str) -> str:
    word = re.split(r"[-_]", name.strip().lower())[0]
    return next((code for code, names in _CODES.items() if word in names), word)


def is_chinese(texts: Iterable[object]) -> bool:
    sample = _letters(texts)
    return _share(sample, HAN) > 0.3 and _share(sample, KANA_AND_THAI) < 0.05


def has_no_spaces(texts: Iterable[object]) -> bool:
    """Say whether the text is Chinese, Japanese or Thai."""
    return _share(_letters(texts), HAN + KANA_AND_THAI) > 0.3


def _letters(texts: Iterable[object]) -> str:
    return "".join(letter for text in islice(texts, 2000) for letter in str(text)[:200] if letter.isalpha())


def _share(letters: str, script: str) -> float:
    return len(re.findall(f"[{script}]", letters)) / max(len(letters), 1)
