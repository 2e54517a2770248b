"""Every supported shape of dialogue data, read into one kind of record."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, UnknownLayout, listing
from nbtrain.data.columns import (
    Table,
    column_names,
    find_column,
    has_verdicts,
    marked_rows,
    match_column,
    quoted,
    without,
)
from nbtrain.data.kinds import spread
from nbtrain.data.labels import label_key
from nbtrain.data.values import as_plain, is_list, is_nested, parse_list, printed
from nbtrain.engines.rlhf.data.turns import (
    Markers,
    Turn,
    TurnReader,
    Unusable,
    are_messages,
    are_parts,
    as_json,
    as_reply,
    is_given,
    trimmed,
    with_tools,
)

SCORED_COLUMNS = ("completions", "responses", "answers", "candidates")
_PROMPT_COLUMNS = (
    *("conversations", "messages", "conversation", "prompt", "instruction", "question", "query", "input", "contents"),
    "problem",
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
_TEXT_KEYS = ("response", "text", "content", "completion", "output", "answer")
_SCORE_KEYS = ("overall_score", "score", "rating", "reward", "fine-grained_score", "rank")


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
    joined: tuple[str, ...] = ()
    """The columns that the prompt is made of."""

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
        return [*filter(None, single), *self.context, *self.media, *self.joined]

    def described(self) -> str:
        flags = {name: getattr(self, name) for name in ("prompt", "chosen", "rejected", "label")}
        beside = [name for name in self.columns if name not in (*flags.values(), *self.joined)]
        typed = " ".join(f"--{flag} {quoted(name)}" for flag, name in flags.items() if name)
        return typed + (f", with {listing(beside)}" if beside else "")


def recognise(table: Table, given: Shape, joined: tuple[str, ...] = ()) -> Shape:
    shape = replace(_main_columns(table, given), joined=joined)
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
    flags = "the column of prompts with --prompt" if chosen else "its columns with --prompt, --chosen and --rejected"
    raise UnknownLayout(
        f"{table.name} has none of the known shapes. Name {flags}. Its columns: {listing(column_names(table), 20)}."
    )


def _is_prodigy(frame: pd.DataFrame) -> bool:
    """Say whether `answer` is a verdict on some other column's reply."""
    has_reply = any(match_column(frame, name) for name in ("reply", "conversations", "messages"))
    return has_reply and has_verdicts(frame)


def _has_scores(cell: Any) -> bool:
    words = ("score", "rating", "reward", "rank")
    return all(isinstance(item, Mapping) and any(str(key).endswith(words) for key in item) for item in cell)


def _is_built(frame: pd.DataFrame, prompt: str, instruction: str) -> bool:
    """Say whether the prompts are the instructions inside some other model's template, often with the reply."""
    rows = list(zip(frame[prompt][:200], frame[instruction][:200], strict=True))
    built = [
        isinstance(whole, str) and isinstance(part, str) and part.strip() in whole and part != whole
        for whole, part in rows
    ]
    return sum(built) > len(rows) / 2


def _is_shown(table: Table, shape: Shape) -> bool:
    """Say whether the dialogues have a place for a picture, as LLaVA's do."""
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
    """Say whether instructions ask for a class, which the reply spells out and this column gives as a number."""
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
    """Return the unread columns that could say which replies are bad."""
    return [
        str(name)
        for name, column in table.frame.items()
        if name not in shape.columns
        and _holds_verdicts(sample := spread(column))
        and len(set(map(is_bad, sample))) == 2
    ]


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
    rated: list[tuple[str, bool]] = field(default_factory=list)
    """What KTO learns: replies, each with whether it is good."""
    is_chat: bool = False
    """The prompt was a list of messages."""
    row: dict[str, Any] = field(default_factory=dict)
    """Every column, where there is a reward."""
    read: dict[str, Any] = field(default_factory=dict)
    """The columns that rewards name, as the file has them."""
    whole_prompt: list[Turn] | None = None
    """With the oldest turns, if those had to go for its length."""

    @property
    def truth(self) -> Any:
        """Return, for --metric, the answer that a reward checks, or else the best reply if there is one."""
        return next(iter(self.read.values()), self.reply)

    @property
    def question(self) -> str:
        return self.prompt[-1]["content"]


def read_records(
    table: Table, shape: Shape, markers: Markers | None, keep: Sequence[str] = (), read: Sequence[str] | None = None
) -> tuple[list[Record], dict[str, pd.Index]]:
    """Return the usable records, and the index of the others by reason.

    The table learns which nested fields went unread.

    `read` are the columns that rewards name, or None if there is no reward.
    """
    frame = table.as_written(name for name in shape.columns if name != shape.label)
    usable, marked = without(frame, marked_rows(frame, [shape.prompt, shape.chosen, shape.rejected, *(read or ())]))
    records, reader = [], TurnReader(markers)
    dropped: defaultdict[str, list[Any]] = defaultdict(list)
    frame = frame[usable][list(dict.fromkeys([*shape.columns, *keep]))]
    whole = as_plain(table.frame[usable].to_dict("records")) if read is not None else []
    written = as_plain(table.as_written(read)[usable][list(read)].to_dict("records")) if read else []
    for number, (index, row) in enumerate(zip(frame.index, frame.to_dict("records"), strict=True)):
        try:
            records.append(record := _record(index, row, shape, reader))
            record.columns = {name: row[name] for name in keep}
            record.row, record.read = (rows[number] if rows else {} for rows in (whole, written))
        except Unusable as reason:
            dropped[str(reason)].append(index)
    table.declared.skipped |= reader.unused
    table.declared.notes += reader.notes
    return records, marked | {reason: pd.Index(index) for reason, index in dropped.items()}


def as_prompt(value: Any, markers: Markers | None) -> list[Turn]:
    """Return a text, a transcript or a list of messages as turns. It may be empty."""
    reader = TurnReader(markers)
    try:
        if turns := reader.turns(value, ""):
            return turns
        return [{"role": "user", "content": text}] if (text := reader.text(value, "")).strip() else []
    except Unusable as reason:
        raise InputError(f"A prompt {reason} cannot be answered.") from None


def _record(index: Any, row: Mapping[Any, Any], shape: Shape, reader: TurnReader) -> Record:
    if any(is_given(row[name]) and reader.text(row[name], name) for name in shape.media):
        raise Unusable("with an image or other media, which a text model cannot see")
    prompt = reader.turns(row[shape.prompt], shape.prompt) if shape.prompt else []
    if shape.prompt and shape.chosen and reader.quotes_a_dialogue(row[shape.prompt]):
        prompt = []
    elif shape.chosen == "completion" and not shape.rejected:  # In this format, the completion alone is learned.
        prompt = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
    is_bare = not prompt and not shape.chosen and (shape.prompt or "").casefold() != "instruction"
    if shape.prompt and not prompt and (text := reader.text(row[shape.prompt], shape.prompt)).strip():
        prompt = _alpaca_prompt(row, shape, reader, text, keep_spaces=is_bare)
    else:
        reader.leave({name: row[name] or None for name in shape.context if isinstance(row[name], str)}, (), "")
        reader.leave({name: row[name] for name in filter(None, [shape.history]) if reader.text(row[name], "")}, (), "")

    scores = None
    if (
        shape.chosen
        and not shape.rejected
        and (scored := _scored(_replies_with_scores(row, shape), shape.chosen, reader))
    ):
        replies, scores = list(scored), scored
    else:
        prompt, replies = _replies(row, shape, prompt, reader)
    if not shape.chosen:
        prompt, replies = _last_reply(prompt, may_end_with_question=shape.prompt == "prompt")
    elif prompt and prompt[-1].keys() == {"role", "content"} and prompt[-1]["role"] == "assistant":
        # Two assistant turns in a row are one reply.
        prompt, replies = prompt[:-1], [reply and f"{prompt[-1]['content']}\n\n{reply}" for reply in replies]

    if prompt and shape.system and (system := reader.text(row[shape.system], shape.system).strip()):
        if prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": system}, *prompt]
        elif prompt[0]["content"] != system:
            reader.unused[shape.system] = None
    prompt = with_tools(prompt, row[shape.tools]) if shape.tools else prompt
    if not any(turn["role"] == "user" for turn in prompt) or prompt[-1]["role"] == "system":
        raise Unusable("with no human turn before the reply")
    if shape.chosen and (not replies or not replies[0] or (shape.rejected and (len(replies) < 2 or not replies[-1]))):
        raise Unusable("with an empty reply")
    pairs = [(better, worse) for better, worse in combinations(dict.fromkeys(replies), 2) if worse]
    if len(replies) > 1 and not pairs:
        raise Unusable("whose replies are identical")
    pairs = [pair for pair in pairs if not scores or scores[pair[0]] > scores[pair[1]]]
    is_learned = bool(replies) and not (shape.label and is_bad(row[shape.label]))
    rated = [(pairs[0][0], True), (pairs[-1][1], False)] if pairs else []
    is_unrated = shape.zero_is_unrated and label_key(row[shape.label]) == "0"
    if len(replies) == 1 and shape.label and (is_good(row[shape.label]) or not (is_learned or is_unrated)):
        rated = [(replies[0], is_learned)]
    is_chat = shape.prompt is not None and not is_bare and _holds_messages(row[shape.prompt])
    return Record(index, prompt, replies[0] if is_learned else None, pairs, is_bare, rated=rated, is_chat=is_chat)


def _holds_messages(cell: Any) -> bool:
    return isinstance(cell, Mapping) or are_messages(parse_list(cell.strip()) if isinstance(cell, str) else cell)


def _replies(
    row: Mapping[Any, Any], shape: Shape, prompt: list[Turn], reader: TurnReader
) -> tuple[list[Turn], list[str]]:
    """Return the replies, best first.

    A reply column may hold the whole dialogue again, as in hh-rlhf, which then gives the prompt.
    """
    replies: list[str] = []
    for name in filter(None, (shape.chosen, shape.rejected)):
        if len(ranked := _ranking(row[name])) > 1:
            reader.notes[
                f"Each list in {name} is read as several replies, best first. If it is one reply, join it."
            ] = None
        for value in ranked if is_given(row[name]) or name == shape.rejected else ():
            whole = reader.turns(value, name, closed=True)
            is_transcript = isinstance(value, str) and not parse_list(value)
            if is_transcript and shape.prompt and prompt and not any(turn in whole for turn in prompt):
                whole = []  # The reply merely looks like a dialogue.
            if not whole:
                is_empty_list = shape.has_json_replies and is_list(value) and not len(value)
                replies.append(as_json([]) if is_empty_list else trimmed(reader.text(value, name)))
                continue
            if prompt and not any(turn["role"] == "user" for turn in whole[:-1]):
                whole = [*prompt, *whole[:-1], whole[-1] | {"role": "assistant"}]
            if replies and whole[:-1] != prompt:
                raise Unusable("whose two dialogues differ before the last reply")
            if whole[-1].get("weight") == 0:
                raise Unusable("whose reply has weight 0")
            prompt, reply = (whole[:-1], as_reply(whole[-1])) if whole[-1]["role"] == "assistant" else (whole, "")
            replies.append(reply)
    return prompt, replies


def _ranking(value: Any) -> list[Any]:
    """A list of texts or of dialogues holds several replies. Any other value is one."""
    is_ranking = is_list(value) and len(value) and not are_parts(value)
    is_ranking = is_ranking and all(item is None or isinstance(item, str) or are_messages(item) for item in value)
    return list(value) if is_ranking else [value]


def _keys_of(item: Mapping[str, Any]) -> list[Any]:
    return [next((key for key in keys if key in item), None) for keys in (_TEXT_KEYS, _SCORE_KEYS)]


def _replies_with_scores(row: Mapping[Any, Any], shape: Shape) -> Any:
    assert shape.chosen
    replies = row[shape.chosen]
    if not shape.scores:
        return replies if shape.chosen.casefold() in SCORED_COLUMNS else None
    if not is_list(replies) or not is_list(scores := row[shape.scores]) or len(replies) != len(scores):
        raise Unusable(f"whose {shape.scores} are not one for each reply")
    key = "rank" if shape.scores.casefold().startswith("rank") else "score"
    return [{"text": reply, key: score} for reply, score in zip(replies, scores, strict=True)]


def _scored(value: Any, name: str, reader: TurnReader) -> dict[str, float]:
    """Read UltraFeedback's completions and their kin, best first."""
    if not is_list(value) or not len(value):
        return {}
    scores: dict[str, float] = {}
    for item in value:
        text, score = _keys_of(item) if isinstance(item, Mapping) else (None, None)
        if not text or not score:
            return {}
        reader.leave(item, (text, score), name)
        try:
            number = float(item[score])
        except (TypeError, ValueError):
            raise Unusable(f"with a {score} that is not a number") from None
        if reply := trimmed(reader.text(item[text], f"{name}.{text}")):
            scores[reply] = -number if score == "rank" else number
    return dict(sorted(scores.items(), key=lambda both: -both[1]))


def _last_reply(turns: list[Turn], *, may_end_with_question: bool) -> tuple[list[Turn], list[str]]:
    """Return a conversation up to its last reply that is to be learned, and that reply."""
    answers = [number for number, turn in enumerate(turns) if turn["role"] == "assistant"]
    if not answers or (may_end_with_question and turns[-1]["role"] != "assistant"):
        return turns, []
    if not (learned := [number for number in answers if turns[number].get("weight") != 0]):
        raise Unusable("whose replies all have weight 0")
    return turns[: learned[-1]], [as_reply(turns[learned[-1]])]


def _alpaca_prompt(
    row: Mapping[Any, Any], shape: Shape, reader: TurnReader, text: str, *, keep_spaces: bool
) -> list[Turn]:
    turns: list[Turn] = []
    if shape.history:
        given = row[shape.history]
        history = parse_list(given) if isinstance(given, str) else given
        turns = reader.turns(given, shape.history)
        if not turns and history is not None and is_list(history):
            said = [
                part
                for exchange in history
                for part in (exchange if is_list(exchange) or isinstance(exchange, tuple) else [exchange])
            ]
            turns = [
                {"role": "assistant" if number % 2 else "user", "content": reader.text(part, shape.history).strip()}
                for number, part in enumerate(said)
            ]
        elif not turns and reader.text(given, "").strip():
            reader.unused[shape.history] = None
    extra = "\n".join(dict.fromkeys(filter(None, (reader.text(row[name], name).strip() for name in shape.context))))
    return [
        *turns,
        {"role": "user", "content": f"{text.strip()}\n{extra}" if extra else text if keep_spaces else text.strip()},
    ]
