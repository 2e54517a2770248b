"""Find the answer in a key or a reply, for number:COLUMN. math-verify reads and compares all but plain numbers."""

import math
import numbers
import re
import threading
from decimal import Decimal
from functools import lru_cache
from typing import Any

from nbtrain.core.errors import InputError

Answer = Any
"""A Decimal, or one of sympy's expressions."""

# A dash after a digit or a letter is a range, a subtraction or a hyphen, and no sign.
_NUMBER = re.compile(
    r"(?P<minus>(?<![A-Za-z\d)])-\\?[$€£¥]?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?P<power>[eE][-+]?\d{1,3}(?!\d))?"
)
_PLAIN = re.compile(rf"\\?[$€£¥]? ?{_NUMBER.pattern}\.? ?(\\?%)?")
_THOUSANDS = re.compile(r"(?<=\d)(\{,\}|,\\!|\\[,; ]|[\u202f\u2009\u00a0])(?=\d{3}(?!\d))")
_UNIT = re.compile(
    r"(\\(text|mbox|mathrm)\s*\{[^{}\d]*\}|(?<![\\\w])([cmk]?m|ft|in|yd|mi|units?))\^\{?[23]\}?|\^\{?\\circ\}?"
)
_TRAILING_TEXT = re.compile(r"(?<=[\d}])(\s|\\[, ])*\\(text|mbox|mathrm)\s*\{[^{}\d]*\}\s*$")
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2}[A-Za-z ]|[^\x00-\x7f€£¥°π√∞]")
_EXPRESSION = re.compile(r"(?:\\[A-Za-z]+ ?|[-+\d.,:^/{}π√])+|\$[^$]+\$(?!\d)|\\\(.+?\\\)")
_MIXED = re.compile(r"(?<![\d./])(\d+) (\d+)/(\d+)")
# A time or a ratio, and a range or a difference: either reading could be meant.
_AMBIGUOUS = re.compile(r"\d:\d|^[\d.,]+ ?- ?[\d.,]+$")
# Working these out could take for ever.
_HUGE = re.compile(r"\^[^\s^]{0,12}?[{(][^})]*\^|\^\{?\d{5}|\d{5}!")
_LONGEST, _SECONDS = 300, 5


def answer_in(value: Any) -> Answer | None:
    """Return what is boxed, or follows ####, or is all of the text, or else the last number or expression in it."""
    if isinstance(value, numbers.Number) and not isinstance(value, bool):
        return Decimal(str(value)) if math.isfinite(value) else None  # type: ignore[arg-type]
    if not isinstance(value, str):
        return None
    text = _THOUSANDS.sub(",", re.sub("[\u2212\u2013]", "-", value))
    text = _UNIT.sub("", _last_boxed(text) or text.rpartition("####")[2]).strip()
    text = _MIXED.sub(r"\1\\frac{\2}{\3}", text)
    whole = _TRAILING_TEXT.sub("", text.strip("$ ").removesuffix("."))
    if not _WORD.search(whole) and len(whole) <= _LONGEST and "\n" not in whole:
        return _read(re.sub(r"(?<=\d) (?=\d{3}(?!\d))", ",", whole.rpartition("=")[2].strip()))
    found = [part for part in _EXPRESSION.findall(text) if re.search(r"\d|\\pi|π", part)]
    last = re.sub(r"^\$|\$$|^\\\(|\\\)$", "", found[-1]).strip(" ,:").rstrip(".") if found else ""
    if re.search(r"\\[A-Za-z]|\d[/:]\d|[\^π√]", last) and not _WORD.search(last := _TRAILING_TEXT.sub("", last)):
        return _read(last.rpartition("=")[2].strip())
    return next((_decimal(number) for number in reversed(list(_NUMBER.finditer(text)))), None)


def is_same(key: Answer, given: Answer | None) -> bool:
    if given is None or (isinstance(key, Decimal) and isinstance(given, Decimal)):
        return bool(key == given)
    sides = (_parsed(f"{side:f}") if isinstance(side, Decimal) else side for side in (key, given))
    return bool(_library().verify(*sides, timeout_seconds=_timeout()))


def _last_boxed(text: str) -> str | None:
    if not (openings := list(re.finditer(r"\\(boxed|fbox)\s*\{", text))):
        return None
    start, depth = openings[-1].end(), 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[start : brace.start()]
    return None


def _read(text: str) -> Answer | None:
    if plain := _PLAIN.fullmatch(text) or re.fullmatch(rf"{_NUMBER.pattern} [A-Za-z]{{1,2}}", text):
        return _decimal(plain)
    if not re.search(r"\d|\\|π", text) or _AMBIGUOUS.search(text) or _HUGE.search(text):
        return None
    return _parsed(text)


def _decimal(number: re.Match[str]) -> Decimal:
    return Decimal("-" * bool(number["minus"]) + number["digits"].replace(",", "") + (number["power"] or ""))


@lru_cache(maxsize=1 << 16)
def _parsed(latex: str) -> Answer | None:
    library = _library()
    found = library.parse(
        f"${latex}$", [library.LatexExtractionConfig()], fallback_mode="no_fallback", parsing_timeout=_timeout()
    )
    return found[0] if found else None


def _timeout() -> int | None:
    """math-verify times itself with a signal, which only the main thread can get."""
    return _SECONDS if threading.current_thread() is threading.main_thread() else None


def _library() -> Any:
    try:
        import math_verify  # It brings sympy, which plain numbers do not need.
    except ImportError:
        raise InputError(
            'number: needs math-verify, which is not installed. In nbtrain\'s source folder, run: pip install ".[rlhf]"'
        ) from None
    return math_verify
