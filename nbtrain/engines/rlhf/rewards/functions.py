"""Call a user's reward function with the arguments that it names, as TRL would."""

import asyncio
import copy
import inspect
import math
import traceback
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.text import shortened
from nbtrain.engines.rlhf.data.turns import transcript
from nbtrain.engines.rlhf.reward_specs import arguments_of, column_for, name_of
from nbtrain.engines.rlhf.rewards.replies import Replies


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
        """One for all calls, since a client that the function keeps is bound to it."""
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
