"""Write a model: its adapter while it trains with one, and otherwise whole, with any adapters merged in."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import safe_open
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from nbtrain.core.files import write_json
from nbtrain.models.bases import ADAPTER
from nbtrain.models.frozen import LINEAR, is_quantised, matrix_of
from nbtrain.models.lora import has_adapter, update_of, without_wrapper

EARLIER = "earlier"
"""Inside an adapter's folder: what it was trained on top of, besides the base."""
GENERATION_CONFIG = "generation_config.json"
_FILE_BYTES = 1_000_000_000


def save_model(
    model: Any, tokenizer: Any, folder: Path, weights: dict[str, Any] | None = None, dtype: torch.dtype = torch.float32
) -> None:
    """`weights` are the gathered ones, where the model holds only shards."""
    inner = without_wrapper(model)
    with _generation_config_as_it_is(inner, folder):
        if has_adapter(model):
            model.save_pretrained(folder / ADAPTER, state_dict=weights, save_embedding_layers=False)
            plain_config(inner).save_pretrained(folder)
            inner.base.record(folder / ADAPTER)
            if inner.earlier:
                inner.earlier.write(folder / ADAPTER / EARLIER, inner.base)
        elif weights or all(weight.dtype == dtype for weight in model.parameters()):
            model.save_pretrained(folder, state_dict=weights)
        else:
            _save_merged(model, folder, dtype)
    tokenizer.save_pretrained(folder)


def merged_weights(model: Any, dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield a loaded model's state, a tensor at a time on the CPU.

    Adapters are merged in float32. Tied weights come once.
    """
    seen: set[int] = set()
    for prefix, module in model.named_modules():
        buffers = {
            name: one
            for name, one in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }
        for name, tensor in (dict(module.named_parameters(recurse=False)) | buffers).items():
            if id(tensor) in seen:
                continue
            seen.add(id(tensor))
            if name == "weight" and isinstance(module, LINEAR):
                tensor, update = matrix_of(module, torch.float32).detach(), update_of(module)
                tensor = tensor if update is None else tensor + update
                tensor = tensor.T if isinstance(module, Conv1D) or getattr(module, "was_conv1d", False) else tensor
            tensor = tensor.detach().to("cpu", dtype if tensor.is_floating_point() else None)
            yield f"{prefix}.{name}".lstrip("."), tensor.contiguous()


def standalone(model: Any) -> Any:
    """Return a plain transformers model for the user's own code. In float32 it holds what its adapters learned."""
    has_parts = any(hasattr(layer, "update_up") or is_quantised(layer) for layer in model.modules())
    return merged_copy(model) if has_parts else model


def merged_copy(model: Any) -> Any:
    """Return a copy in float32 on the CPU, with none of our own layers or hooks."""
    merged = type(model).from_pretrained(
        None, config=plain_config(model), state_dict=dict(merged_weights(model)), dtype=torch.float32, use_kernels=False
    )
    if model.can_generate():
        merged.generation_config = model.generation_config
    return merged


def plain_config(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        for name in ("quantization_config", "_is_quantized", "_pre_quantization_dtype"):
            getattr(part, "__dict__", {}).pop(name, None)
    return config


def _save_merged(model: Any, folder: Path, dtype: torch.dtype) -> None:
    """Save a file at a time. transformers writes each, since only it knows the names that a family has on disk."""
    with torch.device("meta"):
        skeleton = type(model)._from_config(plain_config(model), dtype=dtype)
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as scratch:
        parts = []
        for number, weights in enumerate(_in_files(merged_weights(model, dtype))):
            skeleton.save_pretrained(Path(scratch, str(number)), state_dict=weights)
            parts.append(Path(scratch, str(number), "model.safetensors"))
            weights.clear()
        places: dict[str, str] = {}
        size = sum(part.stat().st_size for part in parts)
        for number, part in enumerate(parts, 1):
            name = f"model-{number:05}-of-{len(parts):05}.safetensors" if len(parts) > 1 else part.name
            with safe_open(part.rename(folder / name), "pt") as file:
                places |= dict.fromkeys(file.keys(), name)
        for path in parts[0].parent.iterdir():
            path.rename(folder / path.name)
    if len(parts) > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places})


def _in_files(weights: Iterator[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    """A layer's tensors stay together, since several of them may be one on disk."""
    file: dict[str, torch.Tensor] = {}
    for _, layer in groupby(weights, lambda item: re.split(r"(?<=\d)\.", item[0])[0]):
        if sum(tensor.nbytes for tensor in file.values()) > _FILE_BYTES:
            yield file
            file = {}
        file.update(layer)
    yield file


@contextmanager
def _generation_config_as_it_is(model: Any, folder: Path) -> Iterator[None]:
    """transformers loads settings that it refuses to save, such as a temperature without do_sample."""
    if not model.can_generate():
        yield
        return
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own
    own.to_json_file(folder / GENERATION_CONFIG, use_diff=True)
