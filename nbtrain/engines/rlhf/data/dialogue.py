"""How dialogues become tokens for one model, and which of those tokens are the assistant's."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from nbtrain.core.errors import InputError
from nbtrain.engines.rlhf.data.records import DEFAULT_MARKERS, Markers, Turn
from nbtrain.models.notes import read_notes, write_notes

_SLOT = "\ue000"


@dataclass
class Encoded:
    ids: list[int]
    trained: list[int]
    """1 for the tokens of a reply, its end-of-turn token included."""
    prompt_length: int

    def last_reply_only(self) -> "Encoded":
        return Encoded(self.ids, [0] * self.prompt_length + self.trained[self.prompt_length :], self.prompt_length)

    def fitted(self, prompt_most: int, most: int) -> "Encoded":
        """Without the prompt's start and the reply's end, as far as need be. The end-of-turn token stays."""
        start = max(self.prompt_length - prompt_most, 0)
        ids, trained = (
            values[start:] if len(values) - start <= most else [*values[start : start + most - 1], values[-1]]
            for values in (self.ids, self.trained)
        )
        return Encoded(ids, trained, self.prompt_length - start)


class Dialogue:
    def __init__(self, tokenizer: Any, markers: Markers | None, *, plain: bool = False) -> None:
        """`plain` prompts are continued as they are. Markers become the tokenizer's chat template, and are saved with
        it.
        """
        if not tokenizer.is_fast:
            raise InputError(
                "%rlhf needs a tokenizer that tracks character offsets, and this one does not. Choose another --model."
            )
        self.tokenizer, self.plain = tokenizer, plain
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
        self._end = self._eos if plain else self._end_of_turn()
        self.end_ids = list(dict.fromkeys(tokenizer.convert_tokens_to_ids([self._end, self._eos])))

    @classmethod
    def saved_with(cls, tokenizer: Any, model: str) -> "Dialogue":
        notes = read_notes(Path(model), "rlhf") or {}
        dialogue = cls(tokenizer, notes.get("markers") and tuple(notes["markers"]), plain=notes.get("plain", False))
        dialogue.limits = notes.get("limits")
        return dialogue

    def save(self, folder: Path, role: str) -> None:
        write_notes(folder, "rlhf", {"role": role, "markers": self.markers, "plain": self.plain, "limits": self.limits})

    def prompt_ids(self, prompt: Sequence[Turn]) -> list[int]:
        if self.plain:
            return list(self.tokenizer(prompt[-1]["content"], verbose=False)["input_ids"])
        return list(
            self.tokenizer(self._render(prompt, ask=True)[0], add_special_tokens=False, verbose=False)["input_ids"]
        )

    def encode(self, dialogues: Sequence[tuple[Sequence[Turn], str]]) -> list[Encoded]:
        """Each prompt with its reply. Trained tokens are found by character position, so pad = EOS does no harm."""
        rendered = [
            self._render([*prompt, {"role": "assistant", "content": reply}], ask=False) for prompt, reply in dialogues
        ]
        if not rendered:
            return []
        tokens = self.tokenizer(
            [text for text, _ in rendered], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        results = []
        for (_, spans), ids, offsets in zip(rendered, tokens["input_ids"], tokens["offset_mapping"], strict=True):
            trained = [int(any(end > first and start < last for first, last in spans)) for start, end in offsets]
            results.append(
                Encoded(ids, trained, next((n for n, (_, end) in enumerate(offsets) if end > spans[-1][0]), len(ids)))
            )
        return results

    def cut(self, reply: str) -> str:
        """A reply up to any human turn that the model invented."""
        if self.plain:
            return reply
        return (reply.split(self.stop_text)[0] if self.stop_text else reply).strip()

    @property
    def stop_text(self) -> str | None:
        return self.markers[0].strip() if self.markers else None

    def _render(self, turns: Sequence[Turn], *, ask: bool) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the span of each reply through its end-of-turn token. A finished dialogue ends with that
        token.
        """
        if self.plain:
            prompt, text = turns[-2]["content"], turns[-2]["content"] + turns[-1]["content"] + self._eos
            return text, [(len(prompt), len(text))]
        replies = [turn["content"] for turn in turns if turn["role"] == "assistant"]
        text, *after_each = self._skeleton(turns, ask).split(_SLOT)
        if len(after_each) != len(replies):
            raise InputError(
                "The model's chat template does not show every reply. Give --human-text and --assistant-text instead."
            )
        spans = []
        for reply, after in zip(replies, after_each, strict=True):
            after = after if after.lstrip().startswith(self._end) else self._end + after
            spans.append((len(text), len(text) + len(reply) + after.index(self._end) + len(self._end)))
            text += reply + after
        return (text if ask else text[: spans[-1][1]]), spans

    def _skeleton(self, turns: Sequence[Turn], ask: bool) -> str:
        """The chat template's output with a placeholder for each reply. Stock templates mark no replies themselves."""
        messages = [
            turn | {"content": _SLOT if turn["role"] == "assistant" else turn["content"].replace(_SLOT, "").strip()}
            for turn in turns
        ]
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=ask))
        except jinja2.TemplateError as error:
            if len(turns) > 1 and turns[0]["role"] == "system":
                return self._skeleton(
                    [turns[1] | {"content": f"{turns[0]['content']}\n\n{turns[1]['content']}"}, *turns[2:]], ask
                )
            raise InputError(
                f"The model's chat template refuses a dialogue: {error}. "
                "Give --human-text and --assistant-text instead."
            ) from None

    def _end_of_turn(self) -> str:
        after = self._skeleton(
            [{"role": "user", "content": "a"}, {"role": "assistant", "content": ""}], False
        ).partition(_SLOT)[2]
        found = re.match("|".join(re.escape(token) for token in self._special if token.strip()), after.lstrip())
        return found[0] if found else str(self._eos)


def _template(markers: Markers, start: str, end: str) -> str:
    human, assistant, start, end = (json.dumps(text, ensure_ascii=False) for text in (*markers, start, end))
    return (
        f"{{{{ {start} }}}}{{% for turn in messages %}}"
        f"{{% if turn.role == 'user' %}}{{{{ {human} + ' ' + turn.content }}}}"
        f"{{% elif turn.role == 'assistant' %}}{{{{ {assistant} + ' ' + turn.content + {end} }}}}"
        "{% else %}{{ turn.content }}{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{{{{ {assistant} }}}}{{% endif %}}"
    )
