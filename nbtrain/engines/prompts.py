"""What `generate` and `score` are given: texts, or conversations as transformers and chat services write them."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.core.text import shortened

Prompt = str | list[dict[str, Any]]
_FORMS = 'takes a text, a conversation such as [{"role": "user", "content": "Hello"}], or a list of either'


def as_prompts(value: Any, member: str) -> tuple[list[Prompt], bool]:
    """The prompts, and whether `value` was a single one and not a list of them."""
    if isinstance(value, str | numbers.Number):
        return [str(value)], isinstance(value, str)
    if isinstance(value, Mapping):
        if "messages" not in value:
            return [_conversation([value], member)], True
        messages = _conversation(list(value["messages"]), member)
        return [[messages[0] | {"tools": value["tools"]}, *messages[1:]] if value.get("tools") else messages], True
    if isinstance(value, pd.DataFrame | bytes) or not hasattr(value, "__iter__"):
        advice = " Give one of its columns, or use predict." if isinstance(value, pd.DataFrame) else ""
        raise InputError(f"{member} {_FORMS}, not a {type(value).__name__}.{advice}")
    items = list(value)
    if any(isinstance(item, Mapping) and "messages" not in item for item in items):
        return [_conversation(items, member)], True
    return [prompt for item in items for prompt in as_prompts(item, member)[0]], False


def texts_only(prompts: list[Prompt], why: str) -> list[str]:
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise InputError(f"This model takes texts and not conversations, since {why}.")
    return list(map(str, prompts))


def _conversation(messages: list[Any], member: str) -> list[dict[str, Any]]:
    for number, message in enumerate(messages, 1):
        keys = set(message) if isinstance(message, Mapping) else set()
        if not keys & {"role", "from"} or not keys & {"content", "value", "text", "parts", "tool_calls"}:
            raise InputError(
                f"{member} {_FORMS}. Message {number} lacks a role or content: {shortened(repr(message), 80)}"
            )
    if not messages:
        raise InputError(f"{member} was given a conversation with no messages.")
    return [dict(message) for message in messages]


def single_or_listed(texts: Sequence[Sequence[str | None]]) -> list[Any]:
    """Return each prompt's text, or its list of texts where several were asked for."""
    return [list(several) if len(several) > 1 else several[0] for several in texts]
