"""Transcripts and every service's lists of messages, read into one kind of turn."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.data.values import is_list, leaves, parse_list

Turn = dict[str, Any]
"""`role` (system, user, assistant or tool) and `content`.

An assistant's may have `tool_calls`, and a `weight` of 0 if it is only context. The first may have the `tools`.
"""

Markers = tuple[str, str]
DEFAULT_MARKERS = ("\n\nHuman:", "\n\nAssistant:")
_KNOWN_MARKERS = (
    DEFAULT_MARKERS,
    ("\nUser:", "\nAssistant:"),
    ("\n人類:", "\n助理:"),
    ("\n人类:", "\n助手:"),
    ("### Human:", "### Assistant:"),
)
_ROLES = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(
        ("gpt", "assistant", "chatgpt", "chatbot", "bot", "model", "function_call", "tool_call"), "assistant"
    ),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
_SPEAKER_KEYS, _CONTENT_KEYS = ("role", "from"), ("content", "value", "text", "parts")
_CALL_KEYS, _WEIGHT_KEYS = (
    ("tool_calls", "function_call"),
    ("weight", "loss_weight", "loss_mask", "train", "training", "loss"),
)
_TOOL_RESULT_KEYS = ("tool_call_id", "name")
_TEXT_PARTS = ("text", "input_text", "output_text")
_PRIVATE_PARTS = ("reasoning", "thinking", "redacted_thinking")
_CALL_PARTS, _RESULT_PARTS = ("tool_use", "tool_call", "functionCall"), ("tool_result", "functionResponse")
_INDENTED = re.compile(r"\s*?^(?=(\t| {4})[ \t]*\S)", re.MULTILINE)
_MEDIA = re.compile("image|audio|video|file|document|inline_?data", re.IGNORECASE)


class Unusable(Exception):
    """The message completes "dropped 3 rows ..."."""


class Reply(str):
    """A last turn that calls tools. As text it has the calls written out, for whatever knows nothing of them."""

    turn: Turn


@dataclass
class TurnReader:
    markers: Markers | None
    unused: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)

    def leave(self, value: Mapping[str, Any], read: Sequence[str | None], path: str) -> None:
        """Record an object's other fields as unused."""
        if others := {key: item for key, item in value.items() if key not in read and is_given(item)}:
            self.unused |= leaves(others, path)

    def turns(self, value: Any, path: str, *, closed: bool = False) -> list[Turn]:
        """Return the turns, of which there are none unless the value is a transcript or holds messages.

        Unless `closed`, a last empty reply goes.
        """
        if isinstance(value, str) and re.match(r"""\[\s*\{""", value):
            parsed = parse_list(value.strip())
            if parsed is None and re.match(r"""\[\s*\{\s*["'](role|from|content)["']""", value):
                raise Unusable("whose list of messages cannot be parsed")
            value = parsed if are_messages(parsed) else value
        if isinstance(value, Mapping) and are_messages(value.get("messages")):
            self.leave(value, ("messages", "tools"), path)
            return with_tools(self.turns(value["messages"], f"{path}.messages", closed=closed), value.get("tools"))
        if isinstance(value, str):
            said = [{"role": role, "content": text.strip()} for role, text in _split_transcript(value, self.markers)]
        elif are_messages(messages := [value] if isinstance(value, Mapping) else value):
            said = [turn for message in messages for turn in self._message(message, path)]
        else:
            return []
        turns: list[Turn] = []
        for number, turn in enumerate(said, 1):
            if turns and _continues(turns[-1], turn):
                turns[-1] = turn | {"content": f"{turns[-1]['content']}\n\n{turn['content']}".strip()}
            elif turn["content"] or "tool_calls" in turn or turn["role"] == "tool" or (closed and number == len(said)):
                turns.append(turn)
        return turns

    def quotes_a_dialogue(self, value: Any) -> bool:
        """Say whether a text opens like a transcript, but leaves the assistant no turn to take."""
        said = _split_transcript(value, self.markers) if isinstance(value, str) else []
        return bool(said) and said[-1][0] == "assistant" and bool(said[-1][1].strip())

    def text(self, value: Any, path: str) -> str:
        """Return plain values as they are, parts on a line each, and any other object as JSON."""
        if isinstance(value, Mapping) and _is_wrapped_text(value):
            key = _first_key(value, _CONTENT_KEYS)
            self.leave(value, [key], path)
            return self.text(value[key], f"{path}.{key}")
        if are_parts(value):
            return self._parts(value, path)[0]
        if is_list(value) and len(value) and all(isinstance(item, str) for item in value):
            return "\n".join(value)
        if isinstance(value, Mapping) or is_list(value) or isinstance(value, tuple):
            return as_json(value) if len(value) else ""
        return value.decode(errors="replace") if isinstance(value, bytes) else "" if pd.isna(value) else str(value)

    def _message(self, message: Mapping[str, Any], path: str) -> list[Turn]:
        """Return one turn, after any tool results that were among its parts."""
        keys = [_first_key(message, names) for names in (_SPEAKER_KEYS, _CONTENT_KEYS, _CALL_KEYS, _WEIGHT_KEYS)]
        speaker, content, calls, weight = (message[key] if key else None for key in keys)
        if (speaker := str(speaker).lower()) not in _ROLES:
            raise Unusable(f"with a turn by {speaker!r}")
        role, inside = _ROLES[speaker], f"{path}.{keys[1]}"
        if any(_MEDIA.match(key) and is_given(item) and np.size(item) for key, item in message.items()):
            raise Unusable("with image or other media parts, which a text model cannot see")
        if speaker in ("function_call", "tool_call"):
            content, calls = None, content
        text, called, results = (
            self._parts(content, inside) if are_parts(content) else (self.text(content, inside), [], [])
        )
        turn: Turn = {"role": role, "content": trimmed(text) if role == "assistant" else text.strip()}
        if called := called + _calls(calls):
            turn["tool_calls"] = called
        if role == "tool":
            turn |= {key: message[key] for key in _TOOL_RESULT_KEYS if is_given(message.get(key))}
        is_mask = weight is None or (np.isscalar(weight) and weight in (0, 1))
        if role == "assistant" and is_mask and weight == 0:
            turn["weight"] = 0
        self.leave(message, [*keys[: 4 if is_mask else 3], *(_TOOL_RESULT_KEYS if role == "tool" else ())], path)
        return [*results, turn]

    def _parts(self, parts: Any, path: str) -> tuple[str, list[dict[str, Any]], list[Turn]]:
        """Return the text, the tool calls and the tool results."""
        texts, calls, results = [], [], []
        for part in parts:
            part = {"text": part} if isinstance(part, str) else part
            kind = _kind_of(part)
            if _MEDIA.search(kind):
                raise Unusable(f"with {_MEDIA.findall(kind)[0].lower()} parts, which a text model cannot see")
            if kind in _TEXT_PARTS:
                key = _first_key(part, _CONTENT_KEYS)
                texts.append(str(part[key]) if key else "")
                self.leave(part, ("type", key), path)
            elif kind in _PRIVATE_PARTS:
                self.notes[f"Left out the {kind} parts of messages."] = self.unused[f"{path}.{kind}"] = None
            elif kind in _CALL_PARTS:
                calls += _calls(part.get(kind) or part)
            elif kind in _RESULT_PARTS:
                result = part[kind].get("response") if part.get(kind) else part.get("content")
                results.append({"role": "tool", "content": self.text(result, path).strip()})
            else:
                raise Unusable(f"with a part of the type {kind!r}")
        return "\n".join(texts), calls, results


def trimmed(reply: str) -> str:
    """Return the text without the white space around it, except for the indentation of code."""
    indented = _INDENTED.match(reply)
    return reply[indented.end() :].rstrip() if indented else reply.strip()


def is_given(value: Any) -> bool:
    return is_list(value) or isinstance(value, Mapping | tuple | set) or not pd.isna(value)


def are_messages(value: Any) -> bool:
    return (
        is_list(value)
        and len(value) > 0
        and all(isinstance(item, Mapping) and _first_key(item, _SPEAKER_KEYS) for item in value)
        and all(not item.keys().isdisjoint((*_CONTENT_KEYS, *_CALL_KEYS)) for item in value)
    )


def are_parts(value: Any) -> bool:
    known = (*_TEXT_PARTS, *_PRIVATE_PARTS, *_CALL_PARTS, *_RESULT_PARTS)
    if not is_list(value) or not all(isinstance(item, Mapping | str) for item in value):
        return False
    kinds = [_kind_of(item) for item in value if isinstance(item, Mapping)]
    return any(kind in known or re.fullmatch("(input_)?(image|audio|video)(_url)?", kind) for kind in kinds)


def _kind_of(part: Mapping[str, Any]) -> str:
    """Gemini's parts have no type, and one key besides what they say of thinking."""
    if part.get("thought"):
        return "thinking"
    given = [key for key, item in part.items() if item is not None and not key.startswith("thought")]
    return str(part.get("type") or (given[0] if len(given) == 1 else ""))


def _is_wrapped_text(value: Mapping[str, Any]) -> bool:
    """Say whether this is a text with no more than where it came from, as opposed to a structured reply."""
    key = _first_key(value, _CONTENT_KEYS)
    beside = ("id", "model", "score", "answer_start", *_SPEAKER_KEYS)
    return key is not None and all(name == key or name in beside or item is None for name, item in value.items())


def _first_key(value: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((key for key in keys if value.get(key) is not None), None)


def _continues(before: Turn, turn: Turn) -> bool:
    """Two turns in a row by one speaker are one, unless they are to be treated differently."""
    is_same = before["role"] == turn["role"] != "tool" and before.get("weight") == turn.get("weight")
    return is_same and "tool_calls" not in before


def as_json(value: Any) -> str:
    return json.dumps(
        value, ensure_ascii=False, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item)
    )


def _parsed(value: Any) -> Any:
    """Return plain lists and dictionaries, from those or from JSON text."""
    with suppress(ValueError):
        return json.loads(value if isinstance(value, str) else as_json(value))
    return value


def _calls(given: Any) -> list[dict[str, Any]]:
    """Return the calls in the form that transformers' chat templates take, with the arguments as a dictionary."""
    given = _parsed(given) or []
    calls = []
    for call in given if isinstance(given, list) else [given]:
        function = (call.get("function") or call) if isinstance(call, dict) else {}
        if not isinstance(function, dict) or not function.get("name"):
            raise Unusable("with a tool call that has no name")
        arguments = _parsed(function.get(_first_key(function, ("arguments", "input", "parameters", "args")), {}))
        own_id = {"id": call["id"]} if call.get("id") else {}
        calls.append({**own_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def with_tools(turns: list[Turn], tools: Any) -> list[Turn]:
    tools = _parsed(tools) if is_given(tools) else None
    if not turns or not tools:
        return turns
    listed = tools if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) for tool in listed):
        raise Unusable("whose tools are not JSON objects")
    wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in listed]
    return [turns[0] | {"tools": wrapped}, *turns[1:]]


def tools_of(turns: Sequence[Turn]) -> Any:
    return next((turn["tools"] for turn in turns if "tools" in turn), None)


def written_out(turn: Turn) -> str:
    """Return a turn's text with its tool calls, in the form that Hermes and Qwen models use."""
    calls = (f"<tool_call>\n{as_json(call['function'])}\n</tool_call>" for call in turn.get("tool_calls", ()))
    return "\n".join(filter(None, [turn["content"], *calls]))


def as_reply(turn: Turn) -> str:
    if "tool_calls" not in turn:
        return str(turn["content"])
    reply = Reply(written_out(turn))
    reply.turn = turn
    return reply


def as_turn(reply: str) -> Turn:
    return reply.turn if isinstance(reply, Reply) else {"role": "assistant", "content": reply}


def _split_transcript(text: str, markers: Markers | None) -> list[tuple[str, str]]:
    """Only the pair of markers that opens the text counts, so that "User:" inside a reply stays text."""
    for human, assistant in (*([markers] if markers else []), *_KNOWN_MARKERS):
        if text.lstrip().startswith(human.strip()):
            patterns = [
                ("^[ \t]*" if marker[0] == "\n" else "") + re.escape(marker.strip()) for marker in (human, assistant)
            ]
            pieces = re.split(f"({patterns[0]}|{patterns[1]})", text, flags=re.MULTILINE)[1:]
            return [
                ("user" if marker.strip() == human.strip() else "assistant", said)
                for marker, said in zip(pieces[::2], pieces[1::2], strict=True)
            ]
    return []


def transcript(prompt: Sequence[Turn]) -> str:
    """Return a prompt for people and rewards to read: the question alone, or the dialogue with plain markers."""
    if len(prompt) == 1:
        return prompt[0]["content"]
    names = {
        "user": DEFAULT_MARKERS[0] + " ",
        "assistant": DEFAULT_MARKERS[1] + " ",
        "system": "",
        "tool": "\n\nTool: ",
    }
    return "".join(names[turn["role"]] + written_out(turn) for turn in prompt).strip()
