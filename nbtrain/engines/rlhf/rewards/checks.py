"""The rewards exact:COLUMN and number:COLUMN."""

from typing import Any

from nbtrain.engines.rlhf.data.answers import is_same
from nbtrain.engines.rlhf.data.keys import AnswerKeys
from nbtrain.engines.rlhf.rewards.replies import Replies


class Check:
    """Gives 1 if the reply, or its answer, is one of the row's keys."""

    def __init__(self, kind: str, column: str) -> None:
        self._keys = AnswerKeys(kind, column)

    def __call__(self, replies: Replies) -> list[float | None]:
        return [
            float(self._is_right(text, keys)) if (keys := self._keys.of(record)) else None
            for record, text in zip(replies.records, replies.texts, strict=True)
        ]

    def _is_right(self, text: str, keys: list[Any]) -> bool:
        given = self._keys.read(text)
        return any(is_same(key, given) for key in keys) if self._keys.kind == "number" else given in keys
