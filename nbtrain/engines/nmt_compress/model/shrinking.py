"""Make a model's architecture smaller: fewer decoder layers, or fewer words."""

from typing import Any

import numpy as np
import torch

from nbtrain.engines.nmt_compress.model.compact import vocabulary_tables

_TOKEN_SETTINGS = ("bos", "eos", "pad", "decoder_start", "forced_bos", "forced_eos")


def decoder_layers(model: Any) -> Any:
    decoder = model.get_decoder()
    return decoder.block if hasattr(decoder, "block") else decoder.layers


def keep_decoder_layers(model: Any, count: int) -> None:
    """Evenly spaced from the first, which in T5 holds the position biases."""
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
