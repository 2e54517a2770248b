"""Fast paths that change a model's repeated layers. Both leave evaluation alone, and return how to undo them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from nbtrain.training.model_setup import pretrained_parts

# From these modules on, a layer treats each token by itself: in BERT and its kin, DistilBERT and ModernBERT.
_AFTER_ATTENTION = ("attention.output", "sa_layer_norm", "mlp_norm")


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """The blocks of its transformers: what their outermost lists of modules hold."""

    def blocks(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, nn.ModuleList):
            return list(module)
        return [block for child in module.children() for block in blocks(child)]

    return [block for part in pretrained_parts(model) for block in blocks(part)]


def after_last_attention(model: nn.Module) -> nn.Module | None:
    modules = dict(blocks[-1].named_modules()) if (blocks := repeated_layers(model)) else {}
    return next((modules[name] for name in _AFTER_ATTENTION if name in modules), None)


def keep_first_token(model: nn.Module) -> Callable[[], None]:
    """A classifier reads the first token, so three quarters of its last layer's work is needed for that one alone."""

    def first_token(module: nn.Module, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...] | None:
        return tuple(states[:, :1] for states in arguments) if torch.is_grad_enabled() else None

    module = after_last_attention(model)
    assert module is not None
    return module.register_forward_pre_hook(first_token).remove


def compile_layers(model: nn.Module) -> Callable[[], None]:
    """Layers share their code, so this compiles about once however deep the model is."""
    blocks = repeated_layers(model)
    for block in blocks:
        block.forward = _when_training(torch.compile(block.forward, dynamic=True), block.forward)

    def undo() -> None:
        for block in blocks:
            del block.forward

    return undo


def _when_training(compiled: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **keywords: (compiled if torch.is_grad_enabled() else plain)(*arguments, **keywords)
