"""Write a Llama, Mistral or Qwen model as llama.cpp's GGUF file, a tensor at a time, with a Modelfile for Ollama."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFWriter, TokenType

from nbtrain.core.errors import InputError
from nbtrain.export.formats.gguf_runtimes import GGUF_FAMILIES, gguf_refusal
from nbtrain.export.formats.modelfile import ChatLayout, modelfile
from nbtrain.models.folders import GGUF_FILE, MODELFILE
from nbtrain.models.saving import merged_weights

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
# A recent Ollama takes the file's own template where that can do more than the Modelfile's, and tells so by these.
_OLLAMA_PREFERS = re.compile(r"tools|tool_call|<think>.*</think>|</think>.*<think>", re.DOTALL)
_FILE_TYPES = {
    Kind.F32: gguf.LlamaFileType.ALL_F32,
    Kind.F16: gguf.LlamaFileType.MOSTLY_F16,
    Kind.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
}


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


def write_gguf(model: Any, tokenizer: Any, folder: Path, precision: str, is_chat: bool, stop: str | None) -> list[str]:
    """`stop` is a text that ends a reply, besides the end tokens. Returns what the user must know."""
    config, generation = model.config, model.generation_config.to_diff_dict()
    if config.model_type not in GGUF_FAMILIES:
        raise gguf_refusal(f"it is of the family {config.model_type}")
    layout = ChatLayout.of(tokenizer) if is_chat else None
    if is_chat and not layout:
        raise gguf_refusal("its chat template does not show each turn once")
    vocabulary = Vocabulary(tokenizer, layout.opening or " " if layout else "")
    ends = generation.get("eos_token_id", tokenizer.eos_token_id)
    ends = ends if isinstance(ends, list) else [ends]
    kind = {"q8_0": Kind.Q8_0, "float32": Kind.F32, "float16": Kind.F16}[precision]

    writer = gguf.GGUFWriter(folder / GGUF_FILE, GGUF_FAMILIES[config.model_type])
    writer.add_file_type(_FILE_TYPES[kind])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _describe(writer, config)
    vocabulary.write(writer, model.get_input_embeddings().num_embeddings, ends)
    if layout:
        writer.add_chat_template(tokenizer.get_chat_template())
    # The header lists every tensor, so the weights are gone through twice rather than held.
    for name, tensor in _tensors(model):
        stored = _stored_as(tensor, kind)
        block, size = gguf.GGML_QUANT_SIZES[stored]
        writer.add_tensor_info(name, tuple(tensor.shape), np.dtype("float32"), tensor.numel() // block * size, stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in _tensors(model):
            if _stored_as(tensor, kind) == Kind.F16 and tensor.abs().max() > torch.finfo(torch.float16).max:
                raise InputError(f'{name} has weights too large for float16. Export with quantization="q8_0".')
            writer.write_tensor_data(gguf.quantize(tensor.numpy(), _stored_as(tensor, kind)))
    finally:
        writer.close()

    template = layout.as_go(tokenizer.bos_token if vocabulary.adds_bos else "") if layout else "{{ .Prompt }}"
    stops = [*tokenizer.convert_ids_to_tokens(ends), *filter(None, [stop])]
    (folder / MODELFILE).write_text(modelfile(template, stops, generation), "utf-8")
    return _notes(config, layout, tokenizer)


def _describe(writer: gguf.GGUFWriter, config: Any) -> None:
    if config.hidden_act != "silu":
        raise gguf_refusal(f"its activation is {config.hidden_act}")
    rope, width = config.rope_parameters, _head_width(config)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(_window(config) or config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(rope["rope_theta"])
    scaling = rope.get("rope_type", "default")
    is_usual_yarn = scaling == "yarn" and not any(map(rope.get, ("attention_factor", "mscale", "beta_fast")))
    if scaling == "linear" or is_usual_yarn:
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(
            rope.get("original_max_position_embeddings", config.max_position_embeddings)
        )
    elif scaling != "default" and (scaling, config.model_type) != ("llama3", "llama"):
        raise gguf_refusal(f"it scales its positions by {scaling}")


def _tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    config, family = model.config, GGUF_FAMILIES[model.config.model_type]
    architecture = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    if config.rope_parameters.get("rope_type") == "llama3":
        yield "rope_freqs.weight", _llama3_divisors(config.rope_parameters, _head_width(config))
    for name, tensor in merged_weights(model):
        if not (theirs := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise gguf_refusal(f"llama.cpp has no place for its {name}")
        if family == "llama" and re.search(r"\.[qk]_proj\.", name):
            # transformers rotates a head's two halves against each other, and llama.cpp its neighbouring pairs.
            halves = tensor.reshape(-1, 2, _head_width(config) // 2, *tensor.shape[1:])
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        yield theirs, tensor


def _stored_as(tensor: torch.Tensor, kind: Kind) -> Kind:
    """llama.cpp needs vectors in float32, and rows that fill whole blocks."""
    return Kind.F32 if tensor.ndim == 1 else Kind.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def _llama3_divisors(rope: dict[str, Any], width: int) -> torch.Tensor:
    """Llama 3.1 slows its long waves by `factor`, leaves the short ones, and blends those between."""
    lengths = 2 * math.pi * rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float64) / width)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((rope["original_max_position_embeddings"] / lengths - low) / (high - low)).clamp(0, 1)
    return (1 / ((1 - kept) / rope["factor"] + kept)).float()


def _head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _window(config: Any) -> int | None:
    window = getattr(config, "sliding_window", None)
    return window if window and window < config.max_position_embeddings else None


def _notes(config: Any, layout: ChatLayout | None, tokenizer: Any) -> list[str]:
    notes = []
    if window := _window(config):
        notes.append(f"llama.cpp ignores this model's sliding window, so keep its context to {window:,} tokens.")
    if layout and layout.differs_from(tokenizer):
        note = (
            "In a chat of several turns, the Modelfile's template differs from the model's own, which llama.cpp uses."
        )
        if _OLLAMA_PREFERS.search(str(tokenizer.chat_template)):
            note += " So does a recent Ollama, which prefers a template with tools or reasoning to the Modelfile's."
        notes.append(note)
    return notes
