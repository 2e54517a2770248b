"""A tokenizer as llama.cpp describes one. It is recognised by what it does, and never by its name."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter, TokenType

from nbtrain.models.exports.choices import gguf_refusal

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PRE_TOKENIZERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_ENDINGS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "llama-bpe",
    (_ENDINGS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "qwen2",
    (
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
        + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
        + _SPACES,
    ): "tekken",
}
"""llama.cpp's name for each way of cutting text before the merges. A wrong one silently gives other tokens."""
_NEVER_MERGED = -1e9


@dataclass
class Vocabulary:
    tokenizer: Any
    opening: str
    """How a chat begins, or nothing for a model that continues plain text."""

    def __post_init__(self) -> None:
        if not self.tokenizer.is_fast:
            raise gguf_refusal("its tokenizer has no tokenizer.json")
        self._described = json.loads(self.tokenizer.backend_tokenizer.to_str())
        self._model = self._described["model"]
        self._steps = [*_steps(self._described["normalizer"]), *_steps(self._described["pre_tokenizer"])]
        kinds = {step["type"] for step in self._steps}
        if self._model["type"] != "BPE":
            raise gguf_refusal(f"its tokenizer is of the kind {self._model['type']}")
        if "ByteLevel" in kinds:
            cuts = tuple(cut for step in self._steps if (cut := _cut(step)))
            if cuts not in _PRE_TOKENIZERS:
                raise gguf_refusal("its tokenizer cuts words in a way that nbtrain does not know llama.cpp's name for")
            self.pre_tokenizer = _PRE_TOKENIZERS[cuts]
        elif self._model["byte_fallback"] and kinds <= {"Metaspace", "Prepend", "Replace"}:
            self.pre_tokenizer = "default"
        else:
            raise gguf_refusal("its tokenizer is neither byte-level BPE nor SentencePiece's BPE with byte fallback")

    @property
    def adds_bos(self) -> bool:
        """A template that does not begin with the token was trained without it, whatever the tokenizer adds."""
        adds = self.tokenizer("a")["input_ids"][0] == self.tokenizer.bos_token_id
        return bool(adds and (not self.opening or self.opening.startswith(self.tokenizer.bos_token)))

    def write(self, writer: GGUFWriter, size: int, end_ids: Sequence[int]) -> None:
        """`size` is the embedding's, which may be padded."""
        tokenizer, is_pieces = self.tokenizer, self.pre_tokenizer == "default"
        tokens, types = [f"[PAD{number}]" for number in range(size)], [TokenType.UNUSED] * size
        for token, number in self._model["vocab"].items():
            if number < size:
                is_byte = is_pieces and len(token) == 6 and token.startswith("<0x") and token.endswith(">")
                tokens[number], types[number] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
        for added in self._described["added_tokens"]:
            if (number := added["id"]) < size:
                is_control = added["special"] or number in end_ids
                tokens[number] = added["content"]
                types[number] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in self._model["merges"]]
        writer.add_tokenizer_model("llama" if is_pieces else "gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        if is_pieces:  # llama.cpp joins the pair whose result scores highest, which is the earliest merge.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks[token]) if token in ranks else _NEVER_MERGED for token in tokens])
            writer.add_add_space_prefix(self._adds_space())
        else:
            writer.add_token_merges([" ".join(pair) for pair in merges])
        special = {
            writer.add_bos_token_id: tokenizer.bos_token_id,
            writer.add_unk_token_id: tokenizer.unk_token_id,
            writer.add_pad_token_id: tokenizer.pad_token_id,
        }
        special |= zip(
            (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), end_ids, strict=False
        )
        for add, number in special.items():
            if number is not None:
                add(number)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)

    def _adds_space(self) -> bool:
        """llama.cpp adds it after every special token too, where the scheme "first" adds none."""
        schemes = {step.get("prepend_scheme", step["type"]) for step in self._steps}
        opens_with_special = self.opening.startswith(tuple(self.tokenizer.get_added_vocab()))
        return bool(schemes & {"always", "Prepend"} or ("first" in schemes and not opens_with_special))


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part and part["type"] == "Sequence":
        return [step for inner in part.get("normalizers") or part.get("pretokenizers", ()) for step in _steps(inner)]
    return [part] if part else []


def _cut(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step["use_regex"] else None
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
            return pattern
        case {"type": "NFC"}:  # llama.cpp leaves it out for Qwen too. Nearly all text is composed already.
            return None
    return str(step["type"])
