"""Every supported shape of dialogue data, read into one kind of record."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data.columns import find_column, match_column
from nbtrain.data.tables import Table
from nbtrain.data.values import is_list, parse_list

Turn = dict[str, str]
"""{"role": "system" | "user" | "assistant", "content": text}"""

Markers = tuple[str, str]
DEFAULT_MARKERS = ("\n\nHuman:", "\n\nAssistant:")
_KNOWN_MARKERS = (
    DEFAULT_MARKERS,
    ("\nUser:", "\nAssistant:"),
    ("\n人類:", "\n助理:"),
    ("\n人类:", "\n助手:"),
    ("\n### Human:", "\n### Assistant:"),
)
_ROLES = {
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "system": "system",
}
_PROMPT_COLUMNS = ("conversations", "messages", "conversation", "prompt", "instruction", "question", "query", "input")
_REPLY_COLUMNS = ("chosen", "output", "response", "completion", "answer", "reply")


@dataclass
class Record:
    index: Any
    prompt: list[Turn]
    reply: str | None = None
    """What SFT learns: the best reply, unless the conversation is labelled bad."""
    pairs: list[tuple[str, str]] = field(default_factory=list)
    is_bare: bool = False
    """The prompt was plain text, with no markers or roles."""
    columns: dict[str, Any] = field(default_factory=dict)
    """Values of the columns that shape the split."""

    @property
    def question(self) -> str:
        return self.prompt[-1]["content"]


@dataclass(frozen=True)
class Shape:
    prompt: str | None
    chosen: str | None
    rejected: str | None


class _Unusable(Exception):
    """The message completes "dropped 3 rows ..."."""


def recognise(table: Table, given: Shape) -> Shape:
    frame = table.frame

    def column(flag: str, usual: Sequence[str]) -> str | None:
        if name := getattr(given, flag):
            return find_column(table, name, f"--{flag}")
        return next(filter(None, (match_column(frame, name) for name in usual)), None)

    shape = Shape(column("prompt", _PROMPT_COLUMNS), column("chosen", _REPLY_COLUMNS), column("rejected", ["rejected"]))
    if shape.prompt or (shape.chosen and shape.rejected):
        return shape
    if frame.shape[1] == 1 or (not shape.chosen and match_column(frame, "text")):
        return Shape(match_column(frame, "text") or frame.columns[0], None, None)
    raise InputError(
        f"{table.name} has none of the known shapes. Name its columns with --prompt, --chosen and --rejected. "
        f"Its columns: {listing(frame.columns, 20)}."
    )


def read_records(
    table: Table, shape: Shape, markers: Markers | None, keep: Sequence[str] = ()
) -> tuple[list[Record], dict[str, pd.Index]]:
    """The usable records, and the index of the others by reason."""
    records = []
    dropped: defaultdict[str, list[Any]] = defaultdict(list)
    for index, row in zip(table.frame.index, table.frame.to_dict("records"), strict=True):
        try:
            records.append(_record(index, row, shape, markers))
            records[-1].columns = {name: row[name] for name in keep}
        except _Unusable as reason:
            dropped[str(reason)].append(index)
    return records, {reason: pd.Index(index) for reason, index in dropped.items()}


def as_prompt(value: Any, markers: Markers | None) -> list[Turn]:
    """A text, a transcript or a list of messages as turns. It may be empty."""
    try:
        return _turns(value, markers) or ([{"role": "user", "content": _text(value)}] if _text(value).strip() else [])
    except _Unusable as reason:
        raise InputError(f"A prompt {reason} cannot be answered.") from None


def _record(index: Any, row: Mapping[Any, Any], shape: Shape, markers: Markers | None) -> Record:
    others = {
        name.casefold(): value
        for name, value in row.items()
        if name not in (shape.prompt, shape.chosen, shape.rejected)
    }
    given = row[shape.prompt] if shape.prompt else None
    prompt = _turns(given, markers)
    is_bare = not prompt and not shape.chosen and (shape.prompt or "").casefold() != "instruction"
    if not prompt and _text(given).strip():
        prompt = _alpaca_prompt(others, _text(given), keep_spaces=is_bare)

    replies: list[str] = []
    columns = [
        name for name in (shape.chosen, shape.rejected) if name and (_is_given(row[name]) or name == shape.rejected)
    ]
    for value in (row[name] for name in columns):
        # A reply column may hold the whole dialogue again, as in hh-rlhf.
        whole = _turns(value, markers, closed=True)
        if (
            isinstance(value, str)
            and shape.prompt
            and prompt
            and not any(turn in whole for turn in prompt)
            and not parse_list(value)
        ):
            whole = []  # The reply merely looks like a dialogue.
        if whole and (len(whole) > 1 or not prompt):
            if replies and whole[:-1] != prompt:
                raise _Unusable("whose two dialogues differ before the last reply")
            prompt, value = (whole[:-1], whole[-1]["content"]) if whole[-1]["role"] == "assistant" else (whole, "")
        elif whole:
            value = whole[0]["content"]
        replies += [_text(reply).strip() for reply in (value if is_list(value) else [value])]
    if not shape.chosen and prompt and prompt[-1]["role"] == "assistant":
        prompt, replies = prompt[:-1], [prompt[-1]["content"]]
    elif (
        not shape.chosen
        and len(answered := [n for n, turn in enumerate(prompt) if turn["role"] == "assistant"])
        and shape.prompt != "prompt"
    ):
        prompt, replies = prompt[: answered[-1]], [prompt[answered[-1]]["content"]]
    elif prompt and prompt[-1]["role"] == "assistant":  # Two assistant turns in a row are one reply.
        prompt, replies = prompt[:-1], [reply and f"{prompt[-1]['content']}\n\n{reply}" for reply in replies]

    if prompt and prompt[0]["role"] != "system" and (system := _text(others.get("system")).strip()):
        prompt = [{"role": "system", "content": system}, *prompt]
    if not prompt or prompt[-1]["role"] != "user":
        raise _Unusable("with no human turn before the reply")
    if shape.chosen and (not replies or not replies[0] or (shape.rejected and (len(replies) < 2 or not replies[-1]))):
        raise _Unusable("with an empty reply")
    pairs = [(better, worse) for better, worse in combinations(dict.fromkeys(replies), 2) if worse]
    if len(replies) > 1 and not pairs:
        raise _Unusable("whose replies are identical")
    is_bad = str(others.get("label", others.get("kto_tag"))).lower() in ("false", "0", "0.0") and not is_bare
    return Record(index, prompt, replies[0] if replies and not is_bad else None, pairs, is_bare)


def _alpaca_prompt(others: Mapping[str, Any], text: str, *, keep_spaces: bool) -> list[Turn]:
    history = parse_list(others["history"]) if isinstance(others.get("history"), str) else others.get("history")
    turns = _turns(history, None)
    if not turns and history is not None and is_list(history):
        said = [
            part
            for exchange in history
            for part in (exchange if is_list(exchange) or isinstance(exchange, tuple) else [exchange])
        ]
        turns = [
            {"role": "assistant" if number % 2 else "user", "content": _text(part).strip()}
            for number, part in enumerate(said)
        ]
    extra = _text(others.get("input", others.get("context"))).strip()
    return [
        *turns,
        {"role": "user", "content": f"{text.strip()}\n{extra}" if extra else text if keep_spaces else text.strip()},
    ]


def _is_given(value: Any) -> bool:
    return is_list(value) or isinstance(value, Mapping) or not pd.isna(value)


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return _text(value.get("content", value.get("value", value.get("text"))))
    if is_list(value):
        return "".join(map(_text, value))
    return "" if pd.isna(value) else str(value)


def _turns(value: Any, markers: Markers | None, *, closed: bool = False) -> list[Turn]:
    """No turns unless the value is a transcript or a list of messages. Unless `closed`, a last empty reply goes."""
    if isinstance(value, str) and re.match(r"\[\s*\{", value) and (value := parse_list(value.strip())) is None:
        raise _Unusable("whose list of messages cannot be parsed")
    if isinstance(value, str):
        said = _split_transcript(value, markers)
    elif is_list(value) and len(value) and all(isinstance(item, Mapping) for item in value):
        said = [(str(item.get("role", item.get("from"))).lower(), _text(item)) for item in value]
    else:
        return []
    turns: list[Turn] = []
    for number, (speaker, text) in enumerate(said, 1):
        if speaker not in _ROLES:
            raise _Unusable(f"with a turn by {speaker!r}")
        if turns and turns[-1]["role"] == _ROLES[speaker]:
            turns[-1]["content"] = f"{turns[-1]['content']}\n\n{text.strip()}".strip()
        elif text.strip() or (closed and number == len(said)):
            turns.append({"role": _ROLES[speaker], "content": text.strip()})
    return turns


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
    """A prompt for people and reward functions to read: the question alone, or the dialogue with plain markers."""
    if len(prompt) == 1:
        return prompt[0]["content"]
    names = {"user": DEFAULT_MARKERS[0] + " ", "assistant": DEFAULT_MARKERS[1] + " ", "system": ""}
    return "".join(names[turn["role"]] + turn["content"] for turn in prompt).strip()
