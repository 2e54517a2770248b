"""Rewards that are functions or checks: how each is called, how several are summed, and their trial under --check."""

import asyncio
import copy
import dataclasses
import inspect
import math
import pickle
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from nbtrain.core import helper_process
from nbtrain.core.errors import InputError, RunFailed, counted, listing
from nbtrain.core.text import shortened
from nbtrain.data.findings import Findings
from nbtrain.engines.rlhf.data.answers import AnswerKeys, is_same
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import transcript
from nbtrain.engines.rlhf.reward_specs import Spec, arguments_of, check_of, column_for, curve_names, is_model, name_of

TITLE = "The rewards of two made-up replies"
_SHOWN_KEYS = 5
_REPLIES = ("The answer is 42.", "I do not know.")


@dataclass
class Replies:
    """An item for each reply in every list."""

    records: Sequence[Record]
    texts: Sequence[str]
    tokens: Sequence[list[int]]
    step: int = 0
    total_steps: int = 0
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """What functions have passed to `log_metric`."""
    extras: dict[str, list[Any]] = field(default_factory=dict)
    """What they have passed to `log_extra`."""


Reward = Callable[[Replies], Sequence[float | None]]
"""None stands for a row that the reward has nothing to say about."""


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


class FunctionReward:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, replies: Replies) -> list[float | None]:
        positional, named = self._arguments(replies)
        try:
            result = self._function(*positional, **named)
            if inspect.isawaitable(result):
                result = self._loop.run_until_complete(result)
        except Exception as error:  # The user's code may raise anything.
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise InputError(
                f"--reward {name_of(self._function)} raised {type(error).__name__}: {error} (line {place.lineno} of "
                f"{place.name}) for replies such as {shortened(replies.texts[0], 100)!r}. It must give a score to any "
                "text that the model may write. A mended function makes a new run."
            ) from error
        try:
            scores = [None if value is None else float(value) for value in result]
        except (TypeError, ValueError):
            scores = []
        if len(scores) != len(replies.texts) or not all(score is None or math.isfinite(score) for score in scores):
            raise InputError(
                f"--reward {name_of(self._function)} must return a finite number for each reply, or None. "
                f"For {len(replies.texts)} replies it returned {shortened(str(result), 200)}"
            )
        return scores

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """Return one event loop for all calls, since a client that the function keeps is bound to it."""
        return asyncio.new_event_loop()

    def _arguments(self, replies: Replies) -> tuple[list[Any], dict[str, Any]]:
        records, columns = replies.records, list(replies.records[0].row)
        arguments = arguments_of(self._function, columns)
        prompts = [transcript(record.prompt) for record in records]
        as_trl = not arguments.positional and "replies" not in arguments.named
        own: dict[str, Any] = {
            "prompts": [
                copy.deepcopy(record.prompt) if as_trl and record.is_chat else prompt
                for record, prompt in zip(records, prompts, strict=True)
            ],
            "completions": [
                [{"role": "assistant", "content": text}] if record.is_chat else text
                for record, text in zip(records, replies.texts, strict=True)
            ],
            "replies": list(replies.texts),
            "completion_ids": [list(tokens) for tokens in replies.tokens],
            "trainer_state": SimpleNamespace(global_step=replies.step, max_steps=replies.total_steps),
            "log_metric": lambda name, value: replies.metrics.setdefault(str(name), []).append(float(value)),
            "log_extra": lambda column, values: replies.extras.setdefault(str(column), []).extend(values),
        }
        sources = {name: name for name in columns} if arguments.takes_any else {}
        sources |= {name: column for name in arguments.named if (column := column_for(name, columns))}
        # Copies, so that a function which changes what it gets does not change the data.
        named = {
            name: [copy.deepcopy(record.row.get(column)) for record in records] for name, column in sources.items()
        }
        named |= {name: value for name, value in own.items() if arguments.takes_any or name in arguments.named}
        named = {name: value for name, value in named.items() if name not in arguments.given}
        return [prompts, list(replies.texts)] if arguments.positional else [], named


def without_model(spec: Spec) -> Reward | None:
    if callable(spec):
        return FunctionReward(spec)
    return Check(*check) if (check := check_of(spec)) else None


class WeightedRewards:
    def __init__(
        self, specs: Sequence[Spec], weights: Sequence[float] | None, open_model: Callable[[str], Reward]
    ) -> None:
        self._parts = [without_model(spec) or open_model(str(spec)) for spec in specs]
        self._weights = np.array(weights or [1.0] * len(specs))
        self._names = curve_names(specs) if len(specs) > 1 else []

    def __call__(self, replies: Replies) -> pd.DataFrame:
        """`reward` is the weighted sum, NaN where no reward had a score. Several rewards have a column each too."""
        scores = np.array([part(replies) for part in self._parts], dtype=float).T
        total = np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * self._weights, axis=1))
        return pd.DataFrame({"reward": total, **dict(zip(self._names, scores.T, strict=False))})


def look_for_answers(specs: Sequence[Spec], records: list[Record], findings: Findings) -> None:
    """Show the keys that each check takes, and count the rows that it skips where other rewards still judge them."""
    for kind, column in filter(None, map(check_of, specs)):
        keys = AnswerKeys(kind, column)
        if lacking := [record.index for record in records if not keys.of(record)]:
            if len(lacking) == len(records):
                raise keys.none_found()
            text = f"{kind}:{column} skips {counted(len(lacking), 'row')} with no key (index {listing(lacking)})."
            (findings.warnings if len(lacking) > len(records) / 5 else findings.notes).append(text)
        if kind == "number":
            findings.tables[f"The keys that number:{column} takes"] = _keys_taken(keys, records)


def _keys_taken(keys: AnswerKeys, records: list[Record]) -> pd.DataFrame:
    """Return the first rows, and the first whose key does not stand in the text as it is taken."""
    rows = [(record.index, listing(keys.cells(record)), listing(keys.of(record))) for record in records]
    odd = [row for row in rows[_SHOWN_KEYS:] if not row[1].endswith(row[2])]
    shown = [
        (index, text if len(text) < 80 else f"…{text[-79:]}", key) for index, text, key in rows[:_SHOWN_KEYS] + odd
    ]
    return pd.DataFrame(shown[: 4 * _SHOWN_KEYS], columns=["row", f"{keys.column} as written", "key"])


def try_rewards(specs: Sequence[Spec], records: list[Record], findings: Findings) -> None:
    """A function is called in a process of its own, as it will be in training."""
    rows = [dataclasses.replace(record, index=None) for record in (records * 2)[:2]]
    # There is no tokenizer here, so bytes stand in for tokens.
    replies, scores = Replies(rows, _REPLIES, [list(text.encode()) for text in _REPLIES]), []
    for spec in (spec for spec in specs if not is_model(spec)):
        if isinstance(spec, str):
            scores.append(pd.Series(_scores(spec, replies), name=spec))
            continue
        try:
            packed = cloudpickle.dumps((spec, replies))
        except Exception:  # Storing the function fails too, and explains.
            continue
        try:
            scores.append(pd.Series(helper_process.call(f"{__name__}:in_helper", sys.path, packed), name=name_of(spec)))
        except RunFailed as error:
            raise InputError(f"--reward {name_of(spec)} does not run in a process of its own: {error}") from None
    if scores:
        asked = [shortened(transcript(record.prompt), 80) for record in rows]
        findings.tables[TITLE] = pd.concat([pd.DataFrame({"prompt": asked, "reply": _REPLIES}), *scores], axis=1)


def in_helper(search_path: list[str], packed: bytes) -> list[float | None]:
    sys.path += search_path
    return _scores(*pickle.loads(packed))


def _scores(spec: Spec, replies: Replies) -> list[float | None]:
    reward = without_model(spec)
    assert reward
    return list(reward(replies))
