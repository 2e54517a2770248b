"""A loaded Hugging Face model as a transformers folder, or as a peft adapter."""

from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json, write_json
from nbtrain.models.adapters import Adapter
from nbtrain.models.exports.choices import NO_ADAPTER
from nbtrain.models.exports.compatibility import make_portable
from nbtrain.models.exports.record import ADAPTER_FILE, SOURCE
from nbtrain.models.exports.snippets import QUANTIZATION_FILE
from nbtrain.models.lora import adapter_of
from nbtrain.models.saving import GENERATION_CONFIG, plain_config, save_model

_QUANTIZATION = ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant")


def write_transformers(model: Any, tokenizer: Any, folder: Path, dtype: str) -> None:
    save_model(model, tokenizer, folder, dtype=getattr(torch, dtype))
    make_portable(folder)


def write_adapter(model: Any, tokenizer: Any, folder: Path, dtype: str) -> list[str]:
    """One adapter for all the stages. Returns what the user must know."""
    if not getattr(model, "earlier", None):
        raise InputError(NO_ADAPTER)
    kind = getattr(torch, dtype)
    adapter = adapter_of(model)
    whole = {name: tensor.to(kind) for name, tensor in adapter.whole.items()}
    pairs = {name: (down.to(kind), up.to(kind)) for name, (down, up) in adapter.pairs.items()}
    Adapter(pairs, whole).write(folder, model.base)
    model.base.record(folder)
    write_json(folder / ADAPTER_FILE, read_json(folder / ADAPTER_FILE) | _for_peft(model))
    write_source(model, tokenizer, folder)
    notes = []
    if model.base.quantize:
        used = model.config.quantization_config.to_dict()
        settings = {name: used[name] for name in (*_QUANTIZATION, "llm_int8_skip_modules") if used[name]}
        write_json(folder / SOURCE / QUANTIZATION_FILE, settings)
        notes.append(
            f"It was trained over its base in {model.base.quantize}. Load the base so, as the card's code does."
        )
    return notes


def write_source(model: Any, tokenizer: Any, folder: Path) -> None:
    """What goes with weights in another format. A config.json at the top would promise transformers its own."""
    plain_config(model).save_pretrained(folder / SOURCE)
    tokenizer.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / GENERATION_CONFIG, use_diff=True)
    for place in (folder, folder / SOURCE):
        make_portable(place)


def _for_peft(model: Any) -> dict[str, Any]:
    """What peft's Auto classes and servers such as vLLM go by."""
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    is_transposed = any(isinstance(model.get_submodule(name), Conv1D) for name in model.earlier.pairs)
    return {
        "task_type": "CAUSAL_LM" if is_causal else "SEQ_2_SEQ_LM" if model.can_generate() else None,
        "auto_mapping": {"base_model_class": type(model).__name__, "parent_library": type(model).__module__},
        "fan_in_fan_out": is_transposed,
        "inference_mode": True,
    }
