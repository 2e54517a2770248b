"""Compress a whole model by a recipe, and put it back together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from nbtrain.engines.nmt_compress.model.codes import CodedEmbedding, CodedHead
from nbtrain.engines.nmt_compress.model.storage import Tensors, pack, unpack
from nbtrain.engines.nmt_compress.recipes import Recipe

_VOCABULARY_LAYERS = ("shared", "embed_tokens", "lm_head")


def vocabulary_tables(model: Any) -> dict[str, list[str]]:
    """Each distinct table of word vectors, under the first of the names of the layers that share it."""
    sharing = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if name.rpartition(".")[2] in _VOCABULARY_LAYERS:
            holder = getattr(module, "table", module)
            sharing[id(holder if isinstance(holder, CodedEmbedding) else holder.weight)].append(name)
    return {names[0]: names for names in sharing.values()}


def output_rows(model: Any) -> int:
    config = model.config
    return int(getattr(config, "decoder_vocab_size", None) or config.vocab_size)


def start_row(model: Any) -> int | None:
    """Marian's decoder starts from the zero vector in the last row, which is also its padding."""
    config = model.config
    is_last = config.model_type == "marian" and config.pad_token_id == output_rows(model) - 1
    return int(config.pad_token_id) if is_last else None


def install_codes(model: Any, coded: Mapping[str, tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Replace each table by its packed codes and codebooks."""
    for first, names in vocabulary_tables(model).items():
        packed, books = coded[first]
        table = CodedEmbedding(packed, books, start_row(model) if len(packed) == output_rows(model) else None)
        for name in names:
            model.set_submodule(name, CodedHead(table) if name == "lm_head" else table)


def prunable(model: Any) -> dict[str, torch.nn.Parameter]:
    """The matrices of attention and feed-forward layers. Word vectors are left to codes."""
    layers = ((name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    return {f"{name}.weight": module.weight for name, module in layers if name != "lm_head"}


def named_weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Each once, however it is tied. Sinusoidal positions are computed, and not stored."""
    saved = model.state_dict().keys()
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if name in saved and "embed_positions" not in name:
            yield name.replace("lm_head.table.", "lm_head."), weight


def compress(model: Any, recipe: Recipe) -> Tensors:
    pruned = prunable(model)
    stored: Tensors = {}
    for name, weight in named_weights(model):
        is_matrix = isinstance(weight, torch.nn.Parameter) and weight.ndim > 1 and "relative_attention" not in name
        stored |= pack(name, weight, sparsity=recipe.prune * (name in pruned), int8=recipe.int8 and is_matrix)
    return stored


@torch.no_grad()
def restore(model: Any, stored: Mapping[str, torch.Tensor], recipe: Recipe) -> None:
    """Into a model of the right architecture. Pruned and int8 matrices become dense float32 in memory."""
    if recipe.codes:
        coded = {}
        for name in vocabulary_tables(model):
            shape = torch.Size((*recipe.codes, model.config.d_model))
            coded[name] = (stored[f"{name}.packed"].clone(), unpack(f"{name}.books", stored, shape).clone())
        device = model.device
        install_codes(model, coded)
        model.to(device)
    for name, weight in named_weights(model):
        weight.copy_(unpack(name, stored, weight.shape))
