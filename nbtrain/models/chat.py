"""Conversations for a model that has a chat template of its own."""

from collections.abc import Sequence
from typing import Any

import jinja2

from nbtrain.core.errors import InputError


def alternating(texts: Sequence[str]) -> list[dict[str, Any]]:
    """Return the texts as the turns of a human and a model, the human's first."""
    return [{"role": "assistant" if number % 2 else "user", "content": text} for number, text in enumerate(texts)]


def chat_ids(tokenizer: Any, messages: list[dict[str, Any]]) -> list[int]:
    """Return the ids up to where the reply begins. The first message may carry the `tools`."""
    if not tokenizer.chat_template:
        raise InputError("This model has no chat template, so it takes texts and not conversations. Give a chat model.")
    if not all("role" in message and ("content" in message or "tool_calls" in message) for message in messages):
        raise InputError('This model takes messages as {"role": ..., "content": ...}.')
    try:
        text = tokenizer.apply_chat_template(
            messages, tools=messages[0].get("tools"), tokenize=False, add_generation_prompt=True
        )
    except (jinja2.TemplateError, TypeError) as error:
        raise InputError(f"The model's chat template refuses this conversation: {error}") from None
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
