"""Which columns of a table are the prompt, the replies and what goes with them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data.labels import label_key
from nbtrain.data.tables.columns import column_names, find_column, match_column, quoted, spread
from nbtrain.data.tables.marks import has_verdicts
from nbtrain.data.tables.table import Table
from nbtrain.data.values import is_list, is_nested, printed
from nbtrain.engines.rlhf.data.turns import are_messages

SCORED_COLUMNS = ("completions", "responses", "answers", "candidates")
_PROMPT_COLUMNS = (
    *("conversations", "messages", "conversation", "prompt", "instruction", "question", "query", "input", "contents"),
)
_REPLY_COLUMNS = ("chosen", "output", "response", "completion", "answer", "reply")
_PAIR_COLUMNS = (
    ("response_chosen", "response_rejected"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
    ("response_j", "response_k"),
)
_LABEL_COLUMNS = ("label", "kto_tag", "is_good", "good", "desirable", "is_correct", "thumbs_up", "weight")
_BAD = ("false", "0", "-1", "no", "bad", "undesirable", "thumbs_down")
_GOOD = ("true", "1", "yes", "good", "desirable", "thumbs_up")
# These may as well be classes that a reply names, so only --label takes a column of them.
_ALSO_BAD = ("down", "thumbsdown", "👎", "dislike", "disliked", "negative", "unhelpful", "nothelpful", "downvote")
_ALSO_GOOD = ("+1", "up", "thumbsup", "👍", "like", "liked", "positive", "helpful", "upvote")
_UNRATED = ("neutral", "none", "n/a", "unrated", "skip", "skipped")


@dataclass(frozen=True)
class Shape:
    prompt: str | None
    chosen: str | None
    rejected: str | None
    label: str | None = None
    """Says whether the reply is one to learn."""
    zero_is_unrated: bool = False
    """The label also has -1."""
    system: str | None = None
    history: str | None = None
    tools: str | None = None
    context: tuple[str, ...] = ()
    media: tuple[str, ...] = ()
    has_json_replies: bool = False
    scores: str | None = None
    """A list with a number for each reply in a list of replies."""

    @property
    def columns(self) -> list[str]:
        single = (
            self.prompt,
            self.chosen,
            self.rejected,
            self.label,
            self.system,
            self.history,
            self.tools,
            self.scores,
        )
        return [*filter(None, single), *self.context, *self.media]

    def described(self) -> str:
        flags = {name: getattr(self, name) for name in ("prompt", "chosen", "rejected", "label")}
        beside = [name for name in self.columns if name not in flags.values()]
        typed = " ".join(f"--{flag} {quoted(name)}" for flag, name in flags.items() if name)
        return typed + (f", with {listing(beside)}" if beside else "")


def recognise(table: Table, given: Shape) -> Shape:
    shape = _main_columns(table, given)
    others = table.frame.drop(columns=shape.columns)

    def present(*names: str) -> tuple[str, ...]:
        return tuple(filter(None, (match_column(others, name) for name in names)))

    def first(*names: str) -> str | None:
        return next(iter(present(*names)), None)

    label = given.label and find_column(table, given.label, "--label")
    if label and not _holds_verdicts(table.frame[label]):
        raise InputError(
            f"--label {quoted(label)} must say whether each reply is good, as true and false, 1 and 0, 1 and -1, or up "
            f"and down. It holds {listing(dict.fromkeys(printed(spread(table.frame[label]))))}. Map those to True, "
            "False and None first."
        )
    replies = spread(table.frame[shape.chosen]) if shape.chosen else ()
    verdicts = (name for name in present(*_LABEL_COLUMNS) if _holds_verdicts(others[name], plain=True))
    are_lists = not shape.rejected and len(replies) and all(is_list(cell) and not is_nested(cell) for cell in replies)
    scores = [
        name for name in present("scores", "ratings", "rewards", "ranks") if all(map(is_list, spread(others[name])))
    ]
    label = label or next((name for name in verdicts if not _is_class(table.frame, shape, name)), None)
    return replace(
        shape,
        label=label,
        zero_is_unrated=bool(label and {"-1", "0"} <= _keys(table.frame[label])),
        scores=scores[0] if are_lists and scores else None,
        system=first("system", "system_prompt", "system_message", "system_instruction", "systemInstruction"),
        history=first("history"),
        tools=first("tools", "functions"),
        context=present("input", "context"),
        media=tuple(name for name in present("image", "images", "videos", "audios") if _is_shown(table, shape)),
        has_json_replies=any(is_list(cell) and is_nested(cell) and not are_messages(cell) for cell in replies),
    )


def _main_columns(table: Table, given: Shape) -> Shape:
    frame = table.frame

    def column(flag: str, usual: Sequence[str]) -> str | None:
        if name := getattr(given, flag):
            return find_column(table, name, f"--{flag}")
        return next(filter(None, (match_column(frame, name) for name in usual)), None)

    prompt, rejected = column("prompt", _PROMPT_COLUMNS), column("rejected", ["rejected"])
    chosen = column("chosen", [name for name in _REPLY_COLUMNS if name != "answer" or not _is_prodigy(frame)])
    if not given.chosen and not rejected:
        pairs = ([match_column(frame, name) for name in pair] for pair in _PAIR_COLUMNS)
        chosen, rejected = next(filter(all, pairs), (chosen, None))
    scored = column("chosen", SCORED_COLUMNS)
    if not chosen and scored and any(is_nested(cell) and _has_scores(cell) for cell in spread(frame[scored])[:20]):
        chosen = scored
    instruction = match_column(frame, "instruction")
    if (
        not given.prompt
        and prompt
        and instruction
        and prompt.casefold() == "prompt"
        and _is_built(frame, prompt, instruction)
    ):
        prompt = instruction
    if prompt or (chosen and rejected):
        return Shape(prompt, chosen, rejected)
    if frame.shape[1] == 1 or (not chosen and match_column(frame, "text")):
        return Shape(match_column(frame, "text") or frame.columns[0], None, None)
    raise InputError(
        f"{table.name} has none of the known shapes. Name its columns with --prompt, --chosen and --rejected. "
        f"Its columns: {listing(column_names(table), 20)}."
    )


def _is_prodigy(frame: pd.DataFrame) -> bool:
    """Where `answer` is a verdict on some other column's reply."""
    has_reply = any(match_column(frame, name) for name in ("reply", "conversations", "messages"))
    return has_reply and has_verdicts(frame)


def _has_scores(cell: Any) -> bool:
    words = ("score", "rating", "reward", "rank")
    return all(isinstance(item, Mapping) and any(str(key).endswith(words) for key in item) for item in cell)


def _is_built(frame: pd.DataFrame, prompt: str, instruction: str) -> bool:
    """Whether the prompts are the instructions inside some other model's template, often with the reply."""
    rows = list(zip(frame[prompt][:200], frame[instruction][:200], strict=True))
    built = [
        isinstance(whole, str) and isinstance(part, str) and part.strip() in whole and part != whole
        for whole, part in rows
    ]
    return sum(built) > len(rows) / 2


def _is_shown(table: Table, shape: Shape) -> bool:
    """Whether the dialogues have a place for a picture, as LLaVA's do."""
    cells = printed(spread(table.frame[shape.prompt])[:50]) if shape.prompt else []
    return any(mark in cell for cell in cells for mark in ("<image>", "<video>", "<audio>"))


def _holds_verdicts(column: pd.Series, *, plain: bool = False) -> bool:
    values = _keys(column)
    if plain:
        return bool(values) and values <= {*_BAD, *_GOOD}
    return bool(rated := values - set(_UNRATED)) and all(is_bad(value) or is_good(value) for value in rated)


def _keys(column: pd.Series) -> set[str]:
    return {label_key(value) for value in set(printed(column.dropna())) if value.strip()}


def _is_class(frame: pd.DataFrame, shape: Shape, name: str) -> bool:
    """Whether instructions ask for a class, which the reply spells out and this column gives as a number."""
    if (shape.prompt or "").casefold() != "instruction" or not shape.chosen or frame[name].dtype.kind not in "iuf":
        return False
    both = set(zip(printed(frame[shape.chosen]), frame[name].tolist(), strict=True))
    return len(both) == len({reply for reply, _ in both}) == 2 < len(frame) / 2


def is_bad(value: Any) -> bool:
    return label_key(value) in _BAD or _joined(value) in _ALSO_BAD


def is_good(value: Any) -> bool:
    return label_key(value) in _GOOD or _joined(value) in _ALSO_GOOD


def _joined(value: Any) -> str:
    return re.sub(r"[ _-]", "", label_key(value))


def without_targets(shape: Shape, read: Sequence[str]) -> Shape:
    """A column that a reward reads is neither a reply to imitate nor a verdict on one."""
    is_reply = shape.chosen in read and shape.prompt and not shape.rejected
    shape = replace(shape, chosen=None, scores=None) if is_reply else shape
    return replace(shape, label=None) if shape.label in read else shape


def possible_labels(table: Table, shape: Shape) -> list[str]:
    """Unread columns that could say which replies are bad."""
    return [
        str(name)
        for name, column in table.frame.items()
        if name not in shape.columns
        and _holds_verdicts(sample := spread(column))
        and len(set(map(is_bad, sample))) == 2
    ]
