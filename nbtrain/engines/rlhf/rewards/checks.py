"""The rewards exact:COLUMN and number:COLUMN."""

import math
import numbers
import re
from decimal import Decimal
from typing import Any

from nbtrain.data.values import is_list
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import as_json
from nbtrain.engines.rlhf.reward_specs import column_for
from nbtrain.engines.rlhf.rewards.replies import Replies

# A dash after a digit or a letter is a range, a subtraction or a hyphen, and no sign.
_NUMBER = re.compile(
    r"(?P<minus>(?<![A-Za-z\d)])[-\u2212][$€£¥]?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?P<power>[eE][-+]?\d{1,3}(?!\d))?"
)
_ENDS_IN_FRACTION = re.compile(r"(\d ?/ ?|frac\{[^{}]*\}\{)\d+\D*$")


def last_number(value: Any) -> Decimal | None:
    if isinstance(value, numbers.Number) and not isinstance(value, bool):
        return Decimal(str(value)) if math.isfinite(value) else None  # type: ignore[arg-type]
    found = _NUMBER.findall(value) if isinstance(value, str) else []
    if not found:
        return None
    minus, digits, power = found[-1]
    return Decimal("-" * bool(minus) + digits.replace(",", "") + power)


def _text(value: Any) -> str | None:
    if isinstance(value, float) and value.is_integer():  # Whole numbers become floats in a column with a gap.
        return str(int(value))
    return None if value is None else as_json(value) if isinstance(value, dict) else str(value).strip()


class Check:
    """1 if the reply, or its last number, is the column's. A list in the column holds several right answers."""

    def __init__(self, kind: str, column: str) -> None:
        self._read, self._column = last_number if kind == "number" else _text, column

    def __call__(self, replies: Replies) -> list[float | None]:
        return [
            float(self._read(text) in answers) if (answers := self.answers(record)) else None
            for record, text in zip(replies.records, replies.texts, strict=True)
        ]

    def answers(self, record: Record) -> list[Any]:
        return [one for item in self._cells(record) if (one := self._read(item)) not in (None, "")]

    def has_fraction(self, record: Record) -> bool:
        return any(isinstance(item, str) and _ENDS_IN_FRACTION.search(item) for item in self._cells(record))

    def _cells(self, record: Record) -> list[Any]:
        column = column_for(self._column, record.row) or self._column
        # The table's reader knows whether 1,5 has a decimal comma, but 007 is not 7 as a text.
        value = (record.row if self._read is last_number else record.read)[column]
        return list(value) if is_list(value) else [value]
