"""Find the answer in a key or a reply, for number:COLUMN. math-verify reads and compares all but plain numbers."""

import math
import numbers
import re
import threading
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from itertools import compress
from typing import Any
from unicodedata import normalize

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data.values import is_list
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import as_json
from nbtrain.engines.rlhf.reward_specs import Spec, check_of, column_for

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
    r"(\\(text|mbox|mathrm)\s*\{[^{}\d]*\}|(?<![\\\w])([cmk]?m|ft|in|yd|mi|units?))(\^\{?[23]\}?|[²³]|(?<=m)[23]\b)"
    r"|\^\{?\\circ\}?|° ?[CF]?\b|°|(?<=\d) ?[€£¥]|(?<=\d) ?(k?m|mi|ft|[a-z]{2,})/(s|h|[a-z]{2,})\b(\^2|²)?"
)
_SCALED = re.compile(r"(\d[\d,]*(?:\.\d+)?) (thousand|[mb]illion|trillion)\b|(?<=[$€£])(\d+(?:\.\d+)?)(k|K|M|bn)\b")
_SCALES = {"thousand": 3, "k": 3, "million": 6, "m": 6, "billion": 9, "bn": 9, "trillion": 12}
# Other ways to write the same mathematics, and what stands around an answer in Markdown or after a label.
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        ("[\u2212\u2013]", "-"),
        (r"(?<![\d)])\*\*|\*\*(?![\d(])|`|^\s*[A-Z]: ", ""),
        (r"\*\*", "^"),
        (" ?\u00d7 ?", r"\\times "),
        (r"(?<!\\)sqrt\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"(?<![\d.,])(\d{1,3}) (\d{3}) (?=\d{3}(?!\d))", r"\1,\2,"),
    )
]
_SPACED_OPERATOR = re.compile(r"(\d[a-z]?|[)}]|\b[x-z]) ([+*/]|\\times|\\cdot) (?=[\d(\\]|[x-z]\b)")
_ASSIGNMENT = r"\b([a-z]) ?= ?(-?[\d./]*\d)"
_ASSIGNMENTS = re.compile(rf"({_ASSIGNMENT}(, ?|,? and |,? or ))+{_ASSIGNMENT}\$?\.?$")
_COMPOUND = re.compile(r"(\d+ ?[A-Za-z]+\.?,? (and )?)+\d+ ?[A-Za-z]+\.?|\d+,\d\d?")
_TRAILING_TEXT = re.compile(r"(?<=[\d}])(\s|\\[, ])*\\(text|mbox|mathrm)\s*\{[^{}\d]*\}\s*$")
_WORD = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2}[A-Za-z ]|[^\x00-\x7f€£¥°π√∞]")
_EXPRESSION = re.compile(
    r"(?:\\[A-Za-z]+ ?|[-+*\d.,:^/{}π√]|\([-+*/\d.,^ ]+\)|(?<![A-Za-z])[a-z](?=[-+^]\d)|(?<=[\d+])[x-z]\b)+"
    r"|\$[^$]+\$(?!\d)|\\\(.+?\\\)"
)
_IS_EXPRESSION = re.compile(r"\\[A-Za-z]|\d[/:]\d|[\^π√]|[\w)][+*][\w(]|[x-z]-\d|^\(.*,.*\)$")
_MIXED = re.compile(r"(?<![\d./])(\d+) (\d+)/(\d+)")
# A time or a ratio, and a range or a difference: either reading could be meant.
_AMBIGUOUS = re.compile(r"\d:\d|^[\d.,]+ ?- ?[\d.,]+$")
# Working these out could take for ever.
_HUGE = re.compile(r"\^[^\s^]{0,12}?[{(][^})]*\^|\^\{?\d{5}|\d{5}!")
_LONGEST, _SECONDS = 300, 5


def answer_in(value: Any) -> Answer | None:
    """Return what is boxed, or follows ####, or is all of the text, or else the last number or expression in it."""
    if isinstance(value, numbers.Number) and not isinstance(value, bool):
        digits = f"{value:.15g}" if isinstance(value, float) else str(value)  # 0.1 + 0.2 is 0.3.
        return Decimal(digits) if math.isfinite(value) else None  # type: ignore[arg-type]
    if not isinstance(value, str):
        return None
    boxed = _last_boxed(value)
    text = _respelt(boxed or value.rpartition("####")[2])
    if several := _ASSIGNMENTS.search(text):
        names, values = zip(*re.findall(_ASSIGNMENT, several[0]), strict=True)
        return _parsed(f"({', '.join(values)})" if len(set(names)) > 1 else ", ".join(values))
    if not boxed and _COMPOUND.fullmatch(text):
        return None
    text = _MIXED.sub(r"\1\\frac{\2}{\3}", text)
    whole = _TRAILING_TEXT.sub("", text.strip("$ ").removesuffix("."))
    if not _WORD.search(whole) and len(whole) <= _LONGEST and "\n" not in whole:
        return _read(re.sub(r"(?<=\d) (?=\d{3}(?!\d))", ",", whole.rpartition("=")[2].strip()))
    found = [
        part for part in _EXPRESSION.findall(_SPACED_OPERATOR.sub(_tightened, text)) if re.search(r"\d|\\pi|π", part)
    ]
    last = re.sub(r"^\$|\$$|^\\\(|\\\)$", "", found[-1]).strip(" ,:").rstrip(".") if found else ""
    if _IS_EXPRESSION.search(last) and not _WORD.search(last := _TRAILING_TEXT.sub("", last)):
        return _read(last.rpartition("=")[2].strip())
    return next((_decimal(number) for number in reversed(list(_NUMBER.finditer(text)))), None)


def is_same(key: Answer, given: Answer | None) -> bool:
    if given is None or (isinstance(key, Decimal) and isinstance(given, Decimal)):
        return bool(key == given)
    sides = (_parsed(f"{side:f}") if isinstance(side, Decimal) else side for side in (key, given))
    return bool(_library().verify(*sides, timeout_seconds=_timeout()))


def _respelt(text: str) -> str:
    """Return the text with its units left off, and its numbers in plain digits or LaTeX."""
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    text = _UNIT.sub("", _SCALED.sub(_multiplied, _THOUSANDS.sub(",", text)))
    text = re.sub("[⁰¹²³⁴-⁹]+", lambda power: f"^{{{normalize('NFKC', power[0])}}}", text)
    return re.sub(" ?([¼-¾⅐-⅞])", _as_fraction, text).strip()


def _multiplied(found: re.Match[str]) -> str:
    digits, scale = filter(None, found.groups())
    return f"{Decimal(digits.replace(',', '')).scaleb(_SCALES[scale.lower()]):f}"


def _as_fraction(found: re.Match[str]) -> str:
    above, below = normalize("NFKC", found[1]).split("\u2044")
    is_mixed = found.string[: found.start()][-1:].isdigit()
    return rf"{'' if is_mixed else ' '}\frac{{{above}}}{{{below}}}"


def _tightened(found: re.Match[str]) -> str:
    return found[1] + found[2] + " " * found[2].startswith("\\")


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


class AnswerKeys:
    def __init__(self, kind: str, column: str) -> None:
        self.kind, self.column = kind, column
        self.read: Callable[[Any], Any] = answer_in if kind == "number" else _text

    def of(self, record: Record) -> list[Any]:
        """Return those that can be read. A list in the column holds several."""
        return [key for cell in self.cells(record) if (key := self.read(cell)) is not None]

    def cells(self, record: Record) -> list[Any]:
        column = column_for(self.column, record.row) or self.column
        # The table's reader knows whether 1,5 has a decimal comma, but 007 is not 7 as a text.
        value = (record.row if self.kind == "number" else record.read)[column]
        return list(value) if is_list(value) else [value]

    def none_found(self) -> InputError:
        what, other = ("number", f", or use exact:{self.column}") if self.kind == "number" else ("answer", "")
        return InputError(
            f"--reward {self.kind}:{self.column} finds no {what} in {self.column}. Name another column{other}."
        )


def with_keys(specs: Sequence[Spec], records: list[Record]) -> tuple[list[Record], dict[str, pd.Index]]:
    """Leave out the rows that no reward can judge, which happens only where all rewards are checks."""
    columns = [AnswerKeys(*check) for check in map(check_of, specs) if check]
    if not records or not columns or len(columns) < len(specs):
        return records, {}
    is_judged = [any(keys.of(record) for keys in columns) for record in records]
    if not any(is_judged):
        raise columns[0].none_found()
    lacking = [record.index for record, judged in zip(records, is_judged, strict=True) if not judged]
    return list(compress(records, is_judged)), {f"with no key that {listing(specs)} can read": pd.Index(lacking)}


def _text(value: Any) -> str | None:
    if isinstance(value, float) and value.is_integer():  # Whole numbers become floats in a column with a gap.
        return str(int(value))
    return None if value is None else (as_json(value) if isinstance(value, dict) else str(value).strip()) or None
