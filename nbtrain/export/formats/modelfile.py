"""Ollama's Modelfile. Its template is Go's and not Jinja, so it is rebuilt from what the chat template renders."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from nbtrain.export.formats.gguf_runtimes import native_settings
from nbtrain.models.folders import GGUF_FILE

_SLOT = "\ue000{}\ue001"
_SLOTS = re.compile("\ue000\\d\ue001")


@dataclass(frozen=True)
class ChatLayout:
    """The text around a conversation's turns."""

    opening: str
    before_system: str
    after_system: str
    before_reply: str
    after_reply: str
    asking: str
    """After the last of the user's turns."""

    @classmethod
    def of(cls, tokenizer: Any) -> "ChatLayout | None":
        """Return the template's parts, or None for one that does not show each turn once."""
        between = _rendered(tokenizer, "user", "assistant", "user")
        if len(parts := _SLOTS.split(between)) != 4:
            return None
        with_system = _SLOTS.split(_rendered(tokenizer, "system", "user"))
        # Training puts a system turn that the template refuses at the start of the first question.
        before, after = with_system[:2] if len(with_system) == 3 else (parts[0], "\n\n")
        return cls(parts[0], before, after, *parts[1:])

    def differs_from(self, tokenizer: Any) -> bool:
        """Say whether the template acts otherwise in a longer conversation, as by moving the system turn."""
        slots = [_SLOT.format(number) for number in range(6)]
        ends = [self.after_system, *[self.before_reply, self.after_reply] * 2, self.asking]
        ours = self.before_system + "".join(slot + end for slot, end in zip(slots, ends, strict=True))
        return _rendered(tokenizer, "system", *["user", "assistant"] * 2, "user") not in ("", ours)

    def as_go(self, skipped: str) -> str:
        """Return the template in Go, without the `skipped` first token, which the runtime adds itself."""

        def text(part: str) -> str:
            return f"{{{{ {_go_string(part)} }}}}" if part else ""

        return (
            f"{{{{ if .System }}}}{text(self.before_system.removeprefix(skipped))}{{{{ .System }}}}"
            f"{text(self.after_system)}{{{{ else }}}}{text(self.opening.removeprefix(skipped))}{{{{ end }}}}\n"
            "{{- range $i, $turn := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}\n"
            '{{- if eq .Role "assistant" }}{{ .Content }}'
            f"{{{{ if not $last }}}}{text(self.after_reply)}{{{{ end }}}}\n"
            '{{- else if ne .Role "system" }}{{ .Content }}'
            f"{{{{ if $last }}}}{text(self.asking)}{{{{ else }}}}{text(self.before_reply)}{{{{ end }}}}\n"
            "{{- end }}{{ end }}"
        )


def modelfile(template: str, stops: Sequence[str], generation: Mapping[str, Any]) -> str:
    """Ollama's own defaults sample and penalise repeats, so the model's settings are spelt out."""
    settings = {name: value for name, value in native_settings(generation, {}).items() if name != "n_predict"}
    lines = [f"FROM ./{GGUF_FILE}", f'TEMPLATE """{template}"""']
    lines += [f'PARAMETER stop """{stop}"""' for stop in stops if '"' not in stop]
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in settings.items())]) + "\n"


def _rendered(tokenizer: Any, *roles: str) -> str:
    messages = [{"role": role, "content": _SLOT.format(number)} for number, role in enumerate(roles)]
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    except jinja2.TemplateError:
        return ""


def _go_string(text: str) -> str:
    """A quotation mark is spelt as a code, since three in a row would end the Modelfile's own string."""
    return '"' + "\\x22".join(json.dumps(part, ensure_ascii=False)[1:-1] for part in text.split('"')) + '"'
