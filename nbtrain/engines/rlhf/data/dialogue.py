"""How dialogues become tokens for one model, and which of those tokens are the assistant's."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from pathlib import Path
from typing import Any

import jinja2

from nbtrain.core.errors import InputError
from nbtrain.data.limits import clipped
from nbtrain.engines.rlhf.data.turns import DEFAULT_MARKERS, Markers, Turn, as_json, as_turn, tools_of, written_out
from nbtrain.models.folders import read_notes, write_notes

_SLOT = "\ue000"
_THINK, _THOUGHT = "<think>", "</think>"
_QUESTION = {"role": "user", "content": "a"}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {}}}],
}

Span = tuple[int, int]


@dataclass
class Encoded:
    ids: list[int]
    trained: list[int]
    """1 for the tokens of a reply, its end-of-turn token included."""
    prompt_length: int

    def last_reply_only(self) -> "Encoded":
        return Encoded(self.ids, [0] * self.prompt_length + self.trained[self.prompt_length :], self.prompt_length)

    def fitted(self, prompt_most: int, most: int) -> "Encoded":
        """Return the row without the prompt's start and the reply's end, as far as need be.

        The end-of-turn token stays.
        """
        start = max(self.prompt_length - prompt_most, 0)
        ids, trained = (
            values[start:] if len(values) - start <= most else [*values[start : start + most - 1], values[-1]]
            for values in (self.ids, self.trained)
        )
        return Encoded(ids, trained, self.prompt_length - start)


class Dialogue:
    def __init__(
        self, tokenizer: Any, markers: Markers | None, *, plain: bool = False, own_ends: Sequence[int] = ()
    ) -> None:
        """`plain` prompts are continued as they are, and `own_ends` are the tokens at which the model stops.

        Markers become the tokenizer's chat template, and are saved with it.
        """
        if not tokenizer.is_fast:
            raise InputError(
                "%rlhf needs a tokenizer that tracks character offsets, and this one does not. Choose another --model."
            )
        self.tokenizer, self.plain = tokenizer, plain
        self.most_tokens = 10_000
        """Text that lies far beyond this many tokens is never tokenised."""
        self.joined: str | None = None
        """The columns that its prompts were made of, as a,b, so that an export reads a table as its run does."""
        self.limits: list[int] | None = None
        """The most tokens of a prompt and of a whole dialogue that a reward model was trained on, and so reads."""
        self.markers = markers or (None if tokenizer.chat_template or plain else DEFAULT_MARKERS)
        self._eos = tokenizer.eos_token or tokenizer.sep_token
        if self._eos is None:
            raise InputError(
                "This model's tokenizer has no end-of-text token, so replies could not end. Choose another --model."
            )
        if self.markers:
            first = tokenizer.convert_ids_to_tokens(tokenizer("a")["input_ids"][0])
            tokenizer.chat_template = _template(
                self.markers, first if first in tokenizer.all_special_tokens else "", self._eos
            )
        self._special = sorted(
            {*tokenizer.all_special_tokens, *map(str, tokenizer.added_tokens_decoder.values())} - {""},
            key=len,
            reverse=True,
        )
        self.ends_every_reply = False
        """Whether earlier replies get the end token too, where the template does not give them one."""
        self.eos_id: int = tokenizer.convert_tokens_to_ids(self._eos)
        known = tokenizer.convert_ids_to_tokens([token for token in own_ends if token < len(tokenizer)])
        self._ends = [self._eos, *(token for token in known if token in self._special)]
        self._end = self._eos if plain else self._end_of_turn({"role": "user", "content": "b"})
        self._ends = list(dict.fromkeys([self._end, *self._ends]))
        self.end_ids: list[int] = tokenizer.convert_tokens_to_ids(self._ends)

    @classmethod
    def saved_with(cls, tokenizer: Any, model: str) -> "Dialogue":
        notes = read_notes(Path(model), "rlhf") or {}
        markers = notes.get("markers") and tuple(notes["markers"])
        dialogue = cls(tokenizer, markers, plain=notes.get("plain", False), own_ends=notes.get("end_ids", ()))
        dialogue.limits, dialogue.ends_every_reply = notes.get("limits"), notes.get("ends_every_reply", False)
        dialogue.joined = notes.get("joined")
        return dialogue

    def save(self, folder: Path, role: str) -> None:
        notes = {name: getattr(self, name) for name in ("markers", "plain", "limits", "end_ids", "ends_every_reply")}
        write_notes(folder, "rlhf", {"role": role, **notes, **({"joined": self.joined} if self.joined else {})})

    def as_served(self, turns: Sequence[Turn]) -> str:
        """Return a finished dialogue just as the chat template writes it."""
        messages = [{"role": turn["role"], "content": written_out(turn)} for turn in self._as_template_takes(turns)]
        return self._templated(messages, add_generation_prompt=False)

    def prompt_ids(self, prompt: Sequence[Turn]) -> list[int]:
        prompt = self._clipped(prompt)
        if self.plain:
            return list(self.tokenizer(prompt[-1]["content"], verbose=False)["input_ids"])
        return list(
            self.tokenizer(self._render(prompt, ask=True)[0], add_special_tokens=False, verbose=False)["input_ids"]
        )

    def encode(self, dialogues: Sequence[tuple[Sequence[Turn], str]]) -> list[Encoded]:
        """Return each prompt with its reply.

        Trained tokens are found by character position, so pad = EOS does no harm.
        """
        if not (rendered := [self._answered(self._clipped(prompt), as_turn(reply)) for prompt, reply in dialogues]):
            return []
        results = []
        wholes, prompts = (
            self._tokens([text[: asked if cut else None] for text, _, asked in rendered]) for cut in (0, 1)
        )
        for (text, spans, asked), (ids, offsets), prompt in zip(rendered, wholes, prompts, strict=True):
            if ids[: len(prompt[0])] != prompt[0]:  # The reply's start changed how the prompt's end is cut into tokens.
                [(rest, later)] = self._tokens([text[asked:]])
                ids, offsets = prompt[0] + rest, prompt[1] + [(start + asked, end + asked) for start, end in later]
            trained = [int(any(end > first and start < last for first, last in spans)) for start, end in offsets]
            results.append(
                Encoded(ids, trained, next((n for n, (_, end) in enumerate(offsets) if end > spans[-1][0]), len(ids)))
            )
        return results

    def _tokens(self, texts: list[str]) -> list[tuple[list[int], list[Span]]]:
        tokens = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return list(zip(tokens["input_ids"], tokens["offset_mapping"], strict=True))

    def _answered(self, prompt: list[Turn], turn: Turn) -> tuple[str, list[Span], int]:
        """Render as `_render` does, and add the length of the prompt that the model is given when it has to answer.

        Some templates write a finished dialogue differently from that prompt. The prompt decides, since whoever
        serves the model will use it, and whatever has to follow it is trained.
        """
        turn = turn | {"content": clipped(turn["content"], self.most_tokens)}
        text, spans = self._render([*prompt, turn], ask=False)
        if self.plain or turn.get("weight") == 0:
            return text, spans, 0
        (asked, earlier), start = self._render(prompt, ask=True), spans[-1][0]
        if text.startswith(asked) and text[len(asked) : start] in ("", " ") and not asked.rstrip().endswith(_THINK):
            return text, spans, len(asked)
        if text.startswith(asked) and self._calls_stand_apart and self._native_calls(turn):
            return text, [*earlier, (len(asked), len(text))], len(asked)
        reply, lead = text[start:], self._lead
        if _THOUGHT in reply and asked.rstrip().endswith(_THINK):
            reply, lead = reply.removeprefix(_THINK).lstrip(), ""
        elif _THOUGHT in reply:
            lead = lead.partition(_THINK)[0].removesuffix(_THOUGHT)
        return asked + lead + reply, [*earlier, (len(asked), len(asked + lead + reply))], len(asked)

    @cached_property
    def _lead(self) -> str:
        """Return what lies between the prompt and a reply that has no reasoning, such as an empty <think> block."""
        asked = self._skeleton([_QUESTION], True)
        answered = self._skeleton([_QUESTION, {"role": "assistant", "content": ""}], False).partition(_SLOT)[0]
        lead = answered[len(asked) :] if answered.startswith(asked) else ""
        return f"\n{_THOUGHT}\n\n" if asked.rstrip().endswith(_THINK) and _THOUGHT not in lead else lead

    @cached_property
    def _shown_lead(self) -> str:
        [(ids, _)] = self._tokens([self._lead])
        return str(self.tokenizer.decode(ids, skip_special_tokens=True)).strip()

    def cut(self, reply: str) -> str:
        """Return a reply without the template's lead, and up to any human turn that the model invented."""
        if self.plain:
            return reply
        reply = reply.lstrip().removeprefix(self._shown_lead)
        return (reply.split(self.stop_text)[0] if self.stop_text else reply).strip()

    @property
    def stop_text(self) -> str | None:
        return self.markers[0].strip() if self.markers else None

    def _clipped(self, prompt: Sequence[Turn]) -> list[Turn]:
        return [turn | {"content": clipped(turn["content"], self.most_tokens, keep_end=True)} for turn in prompt]

    def _render(self, turns: Sequence[Turn], *, ask: bool) -> tuple[str, list[Span]]:
        """Return the text, and the span of each reply through its end-of-turn token.

        A finished dialogue ends with that token.
        """
        if self.plain:
            prompt, text = turns[-2]["content"], turns[-2]["content"] + turns[-1]["content"] + self._eos
            return text, [(len(prompt), len(text))]
        replies = [turn for turn in turns if turn["role"] == "assistant"]
        text, *after_each = self._skeleton(self._as_template_takes(turns), ask).split(_SLOT)
        if len(after_each) != len(replies):
            raise InputError(
                "The model's chat template does not show every reply. Give --human-text and --assistant-text instead."
            )
        spans = []
        for number, (turn, after) in enumerate(zip(replies, after_each, strict=True), 1):
            reply, closing = self._native_calls(turn) or written_out(turn), self._closing(after)
            # Earlier replies stay as whoever serves the model will write them. The last must teach it to stop.
            if not closing and (self.ends_every_reply or (number == len(replies) and not ask)):
                closing = self._end_of_call if self._native_calls(turn) else self._end
                after = closing + after
            if turn.get("weight") != 0:
                spans.append((len(text), len(text) + len(reply) + len(closing)))
            text += reply + after
        return (text if ask else text[: spans[-1][1]]), spans

    def _closing(self, after: str) -> str:
        """Return the start of what follows a reply, through the token that stops the model, if it begins with one."""
        token = self._first_special(after)
        return after[: after.index(token) + len(token)] if token and token in self._ends else ""

    def _first_special(self, text: str) -> str | None:
        found = re.match("|".join(re.escape(token) for token in self._special if token.strip()), text.lstrip())
        return found[0] if found else None

    def writes_out_tools(self, turns: Sequence[Turn]) -> bool:
        """Say whether these turns have tools, calls or results that the chat template has no form for."""
        return any(
            ("tools" in turn and not self._shows_tools)
            or (turn["role"] == "tool" and not self._shows_results(turns))
            or ("tool_calls" in turn and not self._native_calls(turn))
            for turn in turns
        )

    def _as_template_takes(self, turns: Sequence[Turn]) -> list[Turn]:
        """What the template would drop is written into the system's and the human's turns instead."""
        turns = list(turns)
        if (tools := tools_of(turns)) and not self._shows_tools:
            listed = "\n".join(["<tools>", *map(as_json, tools), "</tools>"])
            system = turns.pop(0)["content"] + "\n\n" if turns[0]["role"] == "system" else ""
            turns = [{"role": "system", "content": f"{system}You may call these tools:\n{listed}"}, *turns]
        if not any(turn["role"] == "tool" for turn in turns) or self._shows_results(turns):
            return turns
        written: list[Turn] = []
        for is_result, run in groupby(turns, lambda turn: turn["role"] == "tool"):
            if is_result:
                results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
                written.append({"role": "user", "content": "\n".join(results)})
            else:
                written += run
        return written

    def _native_calls(self, turn: Turn) -> str | None:
        """Return a turn with tool calls as the template itself writes it, if it does."""
        if "tool_calls" not in turn or not self._shows_calls:
            return None
        content = "" if self._calls_stand_apart else turn["content"]
        whole = self._trial([_QUESTION, {"role": "assistant", "content": content, "tool_calls": turn["tool_calls"]}])
        said = whole[len(commonprefix([self._before_reply, whole])) :]  # noqa: RUF071 - these are no paths
        said = said[: max(map(said.rfind, self._ends))] if any(end in said for end in self._ends) else said
        if not all(call["function"]["name"] in said.replace(content, "", 1) for call in turn["tool_calls"]):
            return None
        return said if content in said else f"{content}\n{said}"

    @cached_property
    def _before_reply(self) -> str:
        return self._trial([_QUESTION, {"role": "assistant", "content": _SLOT}]).partition(_SLOT)[0]

    @cached_property
    def _calls_stand_apart(self) -> bool:
        """Say whether a call opens otherwise than a reply does, as in gpt-oss, where it goes to another channel."""
        opening = self._before_reply.rstrip()
        return any(map(opening.endswith, self._special)) and not self._trial([_QUESTION, _CALL]).startswith(opening)

    @cached_property
    def _shows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": "probe", "description": "", "parameters": parameters}}
        return "probe" in self._trial([_QUESTION], tools=[tool])

    @cached_property
    def _shows_calls(self) -> bool:
        return "probe" in self._trial([_QUESTION, _CALL])

    def _shows_results(self, turns: Sequence[Turn]) -> bool:
        if self._calls_stand_apart:  # Such a template looks up the call that a result answers.
            calls = [turn for turn in turns if "tool_calls" in turn]
            return bool(calls) and all(map(self._native_calls, calls))
        return self._shows_any_result

    @cached_property
    def _shows_any_result(self) -> bool:
        turns = [_QUESTION, {"role": "assistant", "content": "b"}, {"role": "tool", "content": "probe"}]
        return not self.markers and "probe" in self._trial(turns)

    def _trial(self, messages: list[Turn], **settings: Any) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **settings))
        except (jinja2.TemplateError, TypeError):
            return ""

    def _skeleton(self, turns: Sequence[Turn], ask: bool) -> str:
        """Return the chat template's output with a placeholder for each reply.

        Stock templates mark no replies themselves.
        """
        messages, calls = [], []
        for turn in turns:
            message = {key: value for key, value in turn.items() if key not in ("tools", "weight")}
            message["content"] = turn["content"].replace(_SLOT, "").strip()
            if self._calls_stand_apart and (said := self._native_calls(turn)):
                calls.append(said)
            elif turn["role"] == "assistant":
                message.pop("tool_calls", None)
                message["content"] = _SLOT
            messages.append(message)
        tools = {"tools": found} if (found := tools_of(turns)) and self._shows_tools else {}
        skeleton = self._templated(messages, add_generation_prompt=ask, **tools)
        for said in calls:
            skeleton = skeleton.replace(said, _SLOT, 1)
        return skeleton

    def _templated(self, messages: list[Turn], **settings: Any) -> str:
        """A system turn that the template refuses goes at the start of the first question."""
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **settings))
        except jinja2.TemplateError as error:
            if len(messages) > 1 and messages[0]["role"] == "system":
                system, first, *rest = messages
                joined = first | {"content": f"{system['content']}\n\n{first['content']}"}
                return self._templated([joined, *rest], **settings)
            raise InputError(
                f"The model's chat template refuses a dialogue: {error}. "
                "Give --human-text and --assistant-text instead."
            ) from None

    def _end_of_turn(self, following: Turn) -> str:
        """Return the token that ends a last reply. GLM has none, and stops by opening the `following` turn."""
        answered = [_QUESTION, {"role": "assistant", "content": _SLOT}]
        if own := self._first_special(self._skeleton(answered, False).partition(_SLOT)[2]):
            return own
        opening = self._first_special(self._trial([*answered, following]).partition(_SLOT)[2])
        return opening if opening and opening in self._ends else str(self._eos)

    @cached_property
    def _end_of_call(self) -> str:
        return self._end_of_turn({"role": "tool", "content": "b"})


def _template(markers: Markers, start: str, end: str) -> str:
    human, assistant, start, end = (json.dumps(text, ensure_ascii=False) for text in (*markers, start, end))
    return (
        f"{{{{ {start} }}}}{{% for turn in messages %}}"
        f"{{% if turn.role == 'user' %}}{{{{ {human} + ' ' + turn.content }}}}"
        f"{{% elif turn.role == 'assistant' %}}{{{{ {assistant} + ' ' + turn.content + {end} }}}}"
        "{% else %}{{ turn.content }}{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {assistant} }}}}{{% endif %}}"
    )
