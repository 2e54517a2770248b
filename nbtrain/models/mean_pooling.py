"""Make a sentence encoder a classifier of its mean vector, in a form that plain transformers runs.

A stock classifier reads the first token, which costs a sentence encoder several points. So it gets one more ordinary
layer, with fixed weights: its attention is even, and its output so large that the residual vanishes in the norm. That
leaves every token with the centred and normalised mean.
"""

import copy
from typing import Any

import torch

_FAMILIES = ("bert", "roberta", "xlm-roberta")
_MARK = "has_mean_pooling_layer"
_GAIN = 300.0
"""The residual is then lost, and half precision still holds the result."""


def can_pool(config: Any) -> bool:
    return config.model_type in _FAMILIES and not has_mean_pooling(config)


@torch.no_grad()
def add_mean_pooling(model: Any, centre: torch.Tensor) -> None:
    """`centre` is the mean of the texts' mean vectors."""
    layers, width = model.base_model.encoder.layer, model.config.hidden_size
    layers.append(layer := copy.deepcopy(layers[-1], {id(model.config): model.config}))
    identity = torch.eye(width).to(centre)
    for weight in (*layer.parameters(), _pooler(model).bias):
        weight.zero_()
    layer.attention.self.value.weight.copy_(identity)
    layer.attention.self.value.bias.copy_(-centre)
    layer.attention.output.dense.weight.copy_(_GAIN * identity)
    for norm in (layer.attention.output.LayerNorm, layer.output.LayerNorm):
        norm.weight.fill_(1)
    _pooler(model).weight.copy_(identity / width**0.5)  # So small that its tanh is all but straight.
    model.config.num_hidden_layers += 1
    setattr(model.config, _MARK, True)


def centred(means: torch.Tensor, centre: torch.Tensor) -> torch.Tensor:
    """Return the last hidden state of such a model for these mean vectors."""
    return torch.nn.functional.layer_norm(means - centre, centre.shape)


def pooled(means: torch.Tensor, centre: torch.Tensor) -> torch.Tensor:
    """Return what the output layer of such a model gets for these mean vectors."""
    return torch.tanh(centred(means, centre) / len(centre) ** 0.5)


def fix_mean_pooling(model: Any) -> None:
    """Keep the pooling out of training."""
    for part in (model.base_model.encoder.layer[-1], _pooler(model)):
        part.requires_grad_(False)


def drop_mean_pooling(config: Any) -> None:
    """Leave the layer out of a model that is about to be loaded for a task which needs each token's own vector."""
    if has_mean_pooling(config):
        config.num_hidden_layers -= 1
        delattr(config, _MARK)


def has_mean_pooling(config: Any) -> bool:
    return bool(getattr(config, _MARK, False))


def _pooler(model: Any) -> Any:
    return model.base_model.pooler.dense if model.config.model_type == "bert" else model.classifier.dense
