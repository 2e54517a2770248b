"""Compress a whole model by a recipe, and put it back together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from nbtrain.engines.nmt_compress.compress.codes import CodedEmbedding, CodedHead
from nbtrain.engines.nmt_compress.compress.storage import Tensors, pack, unpack
from nbtrain.engines.nmt_compress.options import Recipe

_TOKEN_SETTINGS = ("bos", "eos", "pad", "decoder_start", "forced_bos", "forced_eos")
_VOCABULARY_LAYERS = ("shared", "embed_tokens", "lm_head")


def decoder_layers(model: Any) -> Any:
    decoder = model.get_decoder()
    return decoder.block if hasattr(decoder, "block") else decoder.layers


def keep_decoder_layers(model: Any, count: int) -> None:
    """Keep layers evenly spaced from the first, which in T5 holds the position biases."""
    layers = decoder_layers(model)
    kept = [layers[place] for place in np.linspace(0, len(layers) - 1, count).round().astype(int).tolist()]
    del layers[:]
    layers.extend(kept)
    for number, layer in enumerate(kept):
        for module in (module for module in layer.modules() if hasattr(module, "layer_idx")):
            module.layer_idx = number
    for config in (model.config, model.get_decoder().config):
        setattr(config, "num_decoder_layers" if hasattr(config, "num_decoder_layers") else "decoder_layers", count)
    if hasattr(model.get_decoder(), "block"):  # T5's decoder has a configuration of its own.
        model.get_decoder().config.num_layers = count


@torch.no_grad()
def keep_rows(model: Any, kept: list[int]) -> None:
    """Each of these ids becomes its place among them."""
    new_id = {old: new for new, old in enumerate(kept)}
    for first, names in vocabulary_tables(model).items():
        weight = torch.nn.Parameter(model.get_submodule(first).weight[kept])
        for layer in map(model.get_submodule, names):
            layer.weight = weight
            setattr(layer, "out_features" if hasattr(layer, "out_features") else "num_embeddings", len(kept))
            if getattr(layer, "padding_idx", None) is not None:
                layer.padding_idx = new_id[layer.padding_idx]
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias = model.final_logits_bias[:, kept]
    for settings in (model.config, model.generation_config):
        for name in (f"{kind}_token_id" for kind in _TOKEN_SETTINGS):
            if (ids := getattr(settings, name, None)) is not None:
                setattr(settings, name, [new_id[one] for one in ids] if isinstance(ids, list) else new_id[ids])
    if banned := model.generation_config.bad_words_ids:
        model.generation_config.bad_words_ids = [
            [new_id[one] for one in ids] for ids in banned if set(ids) <= new_id.keys()
        ] or None
    for name in ("vocab_size", "decoder_vocab_size"):
        if hasattr(model.config, name):
            setattr(model.config, name, len(kept))


class ScaledTable(torch.nn.Module):
    """NLLB's and mBART's embedding layers also scale their vectors, which their output layers do not."""

    def __init__(self, table: CodedEmbedding, replaced: Any) -> None:
        super().__init__()
        self.table, self.kind = table, type(replaced)
        self.embed_scale, self.padding_idx = replaced.embed_scale, replaced.padding_idx

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.table(ids) * self.embed_scale


def input_table(model: Any) -> Any:
    layer = model.get_input_embeddings()
    return getattr(layer, "table", layer)


def sinusoids(model: Any) -> tuple[str, ...]:
    """Return the starts of the names of weights that are computed, and neither trained nor stored."""
    return tuple(f"{name}." for name, module in model.named_modules() if "Sinusoidal" in type(module).__name__)


def vocabulary_tables(model: Any) -> dict[str, list[str]]:
    """Return each distinct table of word vectors, under the first of the names of the layers that share it."""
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
            old = model.get_submodule(name)
            layer = ScaledTable(table, old) if hasattr(old, "embed_scale") else table
            model.set_submodule(name, CodedHead(table) if name == "lm_head" else layer)


@torch.no_grad()
def remove_codes(model: Any) -> None:
    """Put ordinary embeddings of full size in the place of the codes."""
    for first, names in vocabulary_tables(model).items():
        table = getattr(model.get_submodule(first), "table", model.get_submodule(first))
        if not isinstance(table, CodedEmbedding):
            continue
        weight = torch.nn.Parameter(table.weight.detach())
        for name in names:
            old = model.get_submodule(name)
            with torch.device("meta"):
                layer = (
                    torch.nn.Linear(*weight.shape[::-1], False)
                    if name == "lm_head"
                    else torch.nn.Embedding(*weight.shape)
                )
                layer = (
                    old.kind(*weight.shape, old.padding_idx, old.embed_scale) if isinstance(old, ScaledTable) else layer
                )
            layer.weight = weight
            model.set_submodule(name, layer)


def prunable(model: Any) -> dict[str, torch.nn.Parameter]:
    """Return the matrices of attention and feed-forward layers. Word vectors are left to codes."""
    layers = ((name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.Linear))
    return {f"{name}.weight": module.weight for name, module in layers if name != "lm_head"}


def named_weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Return each weight once, however it is tied."""
    saved, computed = model.state_dict().keys(), sinusoids(model)
    for name, weight in (*model.named_parameters(), *model.named_buffers()):
        if name in saved and not name.startswith(computed):
            yield name.replace(".table.", "."), weight


def matrices(model: Any) -> Tensors:
    """Return what int8 and int4 round."""
    return {
        name: weight
        for name, weight in named_weights(model)
        if isinstance(weight, torch.nn.Parameter) and weight.ndim > 1 and "relative_attention" not in name
    }


def compress(model: Any, recipe: Recipe, exact: Mapping[str, torch.Tensor] | None = None) -> Tensors:
    """`exact` weights take the place of the model's own, where those are rounded."""
    pruned, rounded = prunable(model), matrices(model)
    stored: Tensors = {}
    for name, own in named_weights(model):
        weight, is_matrix = (exact or {}).get(name, own), name in rounded
        if recipe.int4 and not is_matrix and weight.is_floating_point():  # Beside 4 bits, even biases weigh.
            weight = weight.clamp(-6e4, 6e4).half()
        bits = {"int8": recipe.int8 and is_matrix, "int4": recipe.int4 and is_matrix}
        stored |= pack(name, weight, sparsity=recipe.prune * (name in pruned), **bits)
    return stored


@torch.no_grad()
def restore(model: Any, stored: Mapping[str, torch.Tensor], recipe: Recipe) -> None:
    """Load the stored weights into a model of the right architecture.

    Pruned and rounded matrices become dense float32 in memory.
    """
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
