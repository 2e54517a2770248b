"""Write a Llama, Mistral or Qwen model as llama.cpp's GGUF file, a tensor at a time, with a Modelfile for Ollama."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from nbtrain.core.errors import InputError
from nbtrain.models.exports.choices import GGUF_FAMILIES, Choice, gguf_refusal
from nbtrain.models.exports.gguf_vocabulary import Vocabulary
from nbtrain.models.exports.modelfile import ChatLayout, modelfile
from nbtrain.models.exports.record import GGUF_FILE, MODELFILE
from nbtrain.models.saving import merged_weights

# A recent Ollama takes the file's own template where that can do more than the Modelfile's, and tells so by these.
_OLLAMA_PREFERS = re.compile(r"tools|tool_call|<think>.*</think>|</think>.*<think>", re.DOTALL)
_FILE_TYPES = {
    Kind.F32: gguf.LlamaFileType.ALL_F32,
    Kind.F16: gguf.LlamaFileType.MOSTLY_F16,
    Kind.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
}


def write_gguf(model: Any, tokenizer: Any, folder: Path, choice: Choice, is_chat: bool, stop: str | None) -> list[str]:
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
    kind = Kind.Q8_0 if choice.quantization else Kind.F32 if choice.dtype == "float32" else Kind.F16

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
