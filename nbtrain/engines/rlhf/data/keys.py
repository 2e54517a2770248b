"""The right answers that exact:COLUMN and number:COLUMN take from a row."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data.values import is_list
from nbtrain.engines.rlhf.data.answers import answer_in
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import as_json
from nbtrain.engines.rlhf.reward_specs import Spec, check_of, column_for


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
