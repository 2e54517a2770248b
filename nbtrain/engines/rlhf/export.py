"""How an actor or a reward model is handed over: its formats, what its check asks, and the code that uses it."""

import json
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.splits import FILES, NAMING_OPTIONS, read_rows
from nbtrain.engines.rlhf.stages import Online, last_method, only_scores
from nbtrain.export.exporter import (
    GENERATED_ROWS,
    GREEDY,
    Call,
    Menu,
    PretrainedExporter,
    Trial,
    as_source,
    menu_of,
    sampled,
)
from nbtrain.export.usage import (
    Usage,
    code_of,
    generation_defaults,
    gguf_usage,
    loading_blanks,
    packages_of,
    through_nbtrain,
)

_FORMATS = ("transformers", "adapter", "gguf")
_CANDIDATES, _SCORED_CHARACTERS = 8, 200
_CHAT = [{"role": "user", "content": "How do I make tea?"}]


class RlhfExporter(PretrainedExporter):
    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        super().__init__(model, settings)
        self._is_scorer, self._is_plain = self.notes.get("role") == "scorer", self.notes.get("plain", False)
        self._markers = self.notes.get("markers") and tuple(self.notes["markers"])
        self.formats, self.kind = (_FORMATS[:2], "A reward model") if self._is_scorer else (_FORMATS, "A chat model")

    @staticmethod
    def menu(options: Mapping[str, Any]) -> Menu:
        return menu_of(_FORMATS[:2] if only_scores(options) else _FORMATS, options)

    def columns(self) -> tuple[str, ...]:
        return tuple(filter(None, map(self.settings.get, NAMING_OPTIONS)))

    def held_out(self, stage: Path) -> pd.DataFrame | None:
        if not (path := stage / FILES[1]).exists():
            return None
        with path.open("rb") as file:
            return pd.DataFrame(map(json.loads, islice(file, 1000)), dtype=object)

    def trial(self, rows: pd.DataFrame, most: int | None, format: str) -> Trial:
        """Try the shortest of several dialogues, since a check should be quick on a large model too."""
        if rows.empty:
            return Trial([], None)
        most = most or GENERATED_ROWS
        found = read_rows(as_source(sampled(rows, _CANDIDATES * most)), self.settings, self._markers)[1]
        records = sorted(filter(None, found), key=_size)[:most]
        chats = [[_plain_turn(turn) for turn in record.prompt] for record in records]
        said = [record.reply or next((reply for reply, is_good in record.rated if is_good), "") for record in records]
        replies = [str(reply).strip()[:_SCORED_CHARACTERS].strip() for reply in said]
        if self._is_scorer:  # A critic's rows have no replies, and any will do to compare its values.
            pairs = [[chat, *record.pairs[0]] for chat, record in zip(chats, records, strict=True) if record.pairs]
            scored = [
                [*chat, {"role": "assistant", "content": reply or "Yes."}]
                for chat, reply in zip(chats, replies, strict=True)
            ]
            return Trial(scored, _frame(pairs, "prompt", "chosen", "rejected"))
        answered = [[chat, reply] for chat, reply in zip(chats, replies, strict=True) if reply]
        inputs = [chat[-1]["content"] for chat in chats] if self._is_plain else chats
        if isinstance(last_method(self.settings), Online):  # Its rewards may read any of the columns.
            return Trial(inputs, rows.loc[[record.index for record in records]], decoding=GREEDY)
        return Trial(inputs, _frame(answered, "prompt", "chosen"), decoding=GREEDY)

    def ask(self, call: Call, inputs: list[Any], decoding: Mapping[str, Any], format: str) -> list[Any]:
        if self._is_scorer:
            prompts = [chat[-2]["content"] if self._is_plain else chat[:-1] for chat in inputs]
            return list(call("score", prompts, [chat[-1]["content"] for chat in inputs]))
        return [replies[0] for replies in call("generate", inputs, **decoding)]

    def usage(self, export: Path, format: str) -> Usage:
        example, stop = _CHAT[0]["content"] if self._is_plain else _CHAT, self._markers and self._markers[0].strip()
        if format == "gguf":
            return gguf_usage(example, stop or None)
        if self._is_scorer and self.config["architectures"] == ["ScalarHeadModel"]:
            notes = "transformers has no token classifier for this family, so the head is nbtrain's own."
            return through_nbtrain((_CHAT[0]["content"], "Pour boiling water over the leaves."), None, notes)
        if self._is_scorer:
            blanks = loading_blanks(export, format, "AutoModelForTokenClassification", self.is_trusted)
            code = code_of("nbtrain.engines.rlhf.snippets.scorer", IS_PLAIN=self._is_plain, **blanks)
            example = [*_CHAT, {"role": "assistant", "content": "Pour boiling water over the leaves."}]
            return Usage("peft" if format == "adapter" else "transformers", packages_of(format), code, example)
        code = code_of(
            "nbtrain.engines.rlhf.snippets.actor",
            HUB_TASK="text-generation",
            USUAL_SETTINGS=generation_defaults(export),
            IS_PLAIN=self._is_plain,
            HAS_STOP=bool(stop),
            STOP_TEXT=stop,
            **loading_blanks(export, format, "AutoModelForCausalLM", self.is_trusted),
        )
        runtime = "peft" if format == "adapter" else "transformers' pipeline"
        return Usage(runtime, packages_of(format), code, example, "text-generation")


def _size(record: Record) -> tuple[bool, int]:
    """Dialogues with tools come last, since each runtime has its own way to pass them."""
    has_tools = any(turn.keys() & {"tools", "tool_calls"} or turn["role"] == "tool" for turn in record.prompt)
    return has_tools, sum(len(turn["content"]) for turn in record.prompt)


def _plain_turn(turn: Mapping[str, Any]) -> dict[str, str]:
    return {"role": "user" if turn["role"] == "tool" else turn["role"], "content": turn["content"].strip()}


def _frame(rows: list[list[Any]], *columns: str) -> pd.DataFrame | None:
    return pd.DataFrame(rows, columns=list(columns), dtype=object) if rows else None
