"""Fast paths that change a model's repeated layers. Those of a step leave evaluation alone."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nbtrain.training.model_setup import pretrained_parts

# From these modules on, a layer treats each token by itself: in BERT and its kin, DistilBERT and ModernBERT.
_AFTER_ATTENTION = ("attention.output", "sa_layer_norm", "mlp_norm")
_QUERIES = ("attention.self.query", "attention.q_lin")


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """Return the blocks of its transformers: what their outermost lists of modules hold."""

    def blocks(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, nn.ModuleList):
            return list(module)
        return [block for child in module.children() for block in blocks(child)]

    return [block for part in pretrained_parts(model) for block in blocks(part)]


def after_last_attention(model: nn.Module) -> nn.Module | None:
    return _in_last_layer(model, _AFTER_ATTENTION)


def _in_last_layer(model: nn.Module, names: tuple[str, ...]) -> nn.Module | None:
    modules = dict(blocks[-1].named_modules()) if (blocks := repeated_layers(model)) else {}
    return next((modules[name] for name in names if name in modules), None)


def keep_first_token(model: nn.Module, when: Callable[[], bool] = torch.is_grad_enabled) -> Callable[[], None]:
    """A classifier reads the first token, so its last layer needs only keys and values for the others."""

    def first_token(module: nn.Module, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...] | None:
        return tuple(states[:, :1] for states in arguments) if when() else None

    def first_query(states: torch.Tensor) -> torch.Tensor:
        """Repeat the first query without a copy, by which our attention function knows to attend once."""
        return project(states[:, :1]).expand(-1, states.shape[1], -1) if when() else project(states)

    module, queries, undo = after_last_attention(model), _in_last_layer(model, _QUERIES), ExitStack()
    assert module is not None
    undo.callback(module.register_forward_pre_hook(first_token).remove)
    if queries is not None:
        project = queries.forward
        _replace_forward(queries, first_query, undo)
    return undo.close


@contextmanager
def first_token_if_same(model: nn.Module, answer: Callable[[], torch.Tensor]) -> Iterator[None]:
    """Predict with a last layer for the first token alone, if a trial of `answer` shows that nothing else is read."""
    with ExitStack() as undo:
        if after_last_attention(model) is not None:
            whole = answer()
            undo.callback(keep_first_token(model, when=lambda: True))
            try:
                torch.testing.assert_close(answer(), whole, rtol=1e-5, atol=2e-5)
            except (AssertionError, RuntimeError, IndexError):
                undo.close()
        yield


def _replace_forward(module: nn.Module, forward: Callable[..., Any], undo: ExitStack) -> None:
    if "forward" in vars(module):
        undo.callback(setattr, module, "forward", module.forward)
    else:
        undo.callback(delattr, module, "forward")
    module.forward = forward


def last_feed_forward(model: nn.Module) -> nn.Module | None:
    return _in_last_layer(model, ("mlp",))


def keep_places(model: nn.Module, places: Callable[[], torch.Tensor]) -> Callable[[], None]:
    """The last feed-forward block is needed only at the flat positions that the loss reads."""
    module = last_feed_forward(model)
    assert module is not None
    plain = module.forward

    def at_places(states: torch.Tensor) -> torch.Tensor:
        flat, read = states.flatten(0, 1), places()
        results = plain(flat.index_select(0, read)[None])[0]
        return results.new_zeros(flat.shape).index_copy(0, read, results).view_as(states)

    module.forward = _when_training(at_places, plain)
    return lambda: delattr(module, "forward")


def compile_layers(model: nn.Module) -> Callable[[], None]:
    """Layers share their code, so this compiles about once however deep the model is."""
    blocks = repeated_layers(model)
    for block in blocks:
        block.forward = _when_training(torch.compile(block.forward, dynamic=True), block.forward)

    def undo() -> None:
        for block in blocks:
            del block.forward

    return undo


@contextmanager
def recomputed(model: nn.Module) -> Iterator[None]:
    """Checkpoint the gradients of a model in evaluation mode, where transformers leaves its own checkpointing off."""
    with ExitStack() as undo:
        for block in repeated_layers(model):
            _replace_forward(block, partial(checkpoint, block.forward, use_reentrant=False), undo)
        yield


def _when_training(fast: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **keywords: (fast if torch.is_grad_enabled() else plain)(*arguments, **keywords)
