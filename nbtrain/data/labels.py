"""Class labels of any type, with spelling variants merged."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, did_you_mean, listing

UNKNOWN = -1
_AFFIRMING = re.compile(
    r"1|true|t|yes|y|pos|positi[vf]\w?|\+1?|good|accept(ed)?|approved?|ja|oui|s[ií]|sim|да|👍|✓|✅|是|有|好评|正面|正向|积极"
)
_DENYING = re.compile(
    r"(false|no|none|not|non|neg|n[eé]gati[vf]\w?|without|never|nein|não|нет)\b.*|n|👎|否|无|差评|负面|负向|消极"
)
# What a detector looks for, whatever the other class is called.
_SOUGHT = re.compile(r"spam|fraud\w*|toxic|hate\w*|abnormal|anomal\w+|malignant|malicious|phishing|fake|defect\w*")
_NEGATIONS = ("not", "no", "non", "un", "in", "ir", "im", "il", "dis", "mis", "不", "未", "非", "没", "没有", "无")
_NUMBERING = re.compile(r"^_*(label|class)[_ ]+|^\d+ ?[-:.=)] ?(?=[^\W\d])")


def label_key(label: Any) -> str:
    """Return a key that is equal for labels that differ only by case, width, spaces or a final dot, and for 1, 1.0 and
    "1".
    """
    text = " ".join(unicodedata.normalize("NFKC", str(label)).split()).casefold()
    text = text.removesuffix(".").rstrip() or text
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


class Labels:
    """The classes of a task, each as the user most often wrote it."""

    def __init__(self, values: Sequence[Any], merged: Sequence[str] = ()) -> None:
        self.values = list(values)
        self.names = [
            str(int(value)) if isinstance(value, float) and value.is_integer() else str(value) for value in values
        ]
        self.merged = list(merged)
        self._ids = {label_key(value): number for number, value in enumerate(values)}

    @classmethod
    def of(cls, column: pd.Series) -> "Labels":
        spellings: dict[str, list[Any]] = {}
        for value, _ in Counter(column.tolist()).most_common():
            spellings.setdefault(label_key(value), []).append(value)
        values = [variants[0] for variants in spellings.values()]
        merged = [
            f"{listing(map(repr, variants[1:]))} into {variants[0]!r}"
            for variants in spellings.values()
            if variants[1:]
        ]
        try:
            return cls(sorted(values), merged)
        except TypeError:
            return cls(sorted(values, key=str), merged)

    def __len__(self) -> int:
        return len(self.values)

    def ids(self, column: pd.Series) -> np.ndarray:
        """Return each row's class number, or UNKNOWN."""
        values = column.tolist()
        known = {value: self._ids.get(label_key(value), UNKNOWN) for value in set(values)}
        return np.array([known[value] for value in values], dtype=np.int64)

    def take(self, ids: np.ndarray) -> list[Any]:
        return [self.values[number] for number in ids]

    def affirming(self) -> int | None:
        """Return the one of two classes that means yes, if their names show it."""
        names = (_NUMBERING.sub("", label_key(value)) for value in self.values)
        first, second = keys = [re.sub(r"(?<=.)[_-]+", " ", name) for name in names]
        for scores in (
            [_negates(second, first), _negates(first, second)],
            [bool(_AFFIRMING.fullmatch(key)) for key in keys],
            [bool(_DENYING.fullmatch(key)) for key in reversed(keys)],
            [bool(_SOUGHT.fullmatch(key)) for key in keys],
        ):
            if scores.count(True) == 1:
                return scores.index(True)
        return None

    def named_by_flag(self, given: str) -> int:
        """Return the number of the class that --positive names."""
        if label_key(given) not in self._ids:
            hint = did_you_mean(given, self.names)
            raise InputError(f"--positive {given} is not a label.{hint} The labels: {listing(self.names)}.")
        return self._ids[label_key(given)]

    def positive(self, given: str | None, counts: np.ndarray) -> int | None:
        """Return the positive one of two classes: as given, else by its meaning, else the rarer."""
        if given is not None:
            number = self.named_by_flag(given)
            if len(self) != 2:
                raise InputError(f"--positive needs two classes, and there are {len(self)}. Leave it out.")
            return number
        if len(self) != 2:
            return None
        return int(counts[1] <= counts[0]) if (meant := self.affirming()) is None else meant


def _negates(longer: str, shorter: str) -> bool:
    return longer.endswith(shorter) and longer.removesuffix(shorter).strip() in _NEGATIONS
