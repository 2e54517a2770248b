"""Frozen weights stay as narrow as they were stored: in 16 bits, or quantised by bitsandbytes.

Each is widened for the one product that needs it, forward and again backward. The results are those of a model held in
float32, in whichever precision the step computes, and do not depend on the batch or on whether gradients are on.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from nbtrain.models.arithmetic import may_use_16_bits
from nbtrain.models.memory import WIDENED_BYTES
from nbtrain.training.fast_paths.layers import repeated_layers
from nbtrain.training.ranks import has_bf16

LINEAR = (nn.Linear, Conv1D)
_HALF = (torch.bfloat16, torch.float16)


class _Product(torch.autograd.Function):
    """Autograd would keep the widened weight for the backward pass, and so the whole model in float32."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, layer: Any) -> torch.Tensor:
        ctx.layer = layer
        bias = None if layer.bias is None else layer.bias.to(inputs.dtype)
        return functional.linear(inputs, matrix_of(layer, inputs.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return gradient @ matrix_of(ctx.layer, gradient.dtype), None


class _Narrow:
    weight: Any
    bias: Any
    computes_in = torch.float32
    """Outside autocast."""
    wide: torch.Tensor | None = None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        is_mixed = torch.is_autocast_enabled(inputs.device.type)
        inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type) if is_mixed else self._own_dtype())
        if self.weight.requires_grad or not (torch.is_grad_enabled() and inputs.requires_grad):
            outputs = self._plain_product(inputs)
        else:
            outputs = _Product.apply(inputs, self)
        return outputs if is_mixed else outputs.float()

    def _own_dtype(self) -> torch.dtype:
        return self.computes_in if self.computes_in != torch.float32 and may_use_16_bits() else torch.float32

    def _plain_product(self, inputs: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.to(inputs.dtype)
        is_decoding = inputs.is_cuda and inputs.ndim == 3 and inputs.shape[1] == 1
        if not is_decoding or getattr(self.weight, "quant_state", None) is None:
            return functional.linear(inputs, matrix_of(self, inputs.dtype), bias)
        # For one token, writing the whole matrix out would cost far more than the product itself.
        from bitsandbytes import matmul_4bit

        self.weight.quant_state.dtype = inputs.dtype
        return matmul_4bit(inputs, self.weight.data.t(), self.weight.quant_state, bias=bias)


class NarrowLinear(_Narrow, nn.Linear):
    pass


class NarrowConv1D(_Narrow, Conv1D):
    pass


@cache
def _narrow_class(kind: type) -> type:
    return {nn.Linear: NarrowLinear, Conv1D: NarrowConv1D}.get(kind) or type(kind.__name__, (_Narrow, kind), {})


def is_quantised(layer: Any) -> bool:
    return type(getattr(layer, "weight", None)).__name__ in ("Params4bit", "Int8Params")


def count_weights(weights: Iterable[Any]) -> int:
    """A byte holds two weights of 4 bits."""
    return sum(weight.numel() * (2 if weight.dtype == torch.uint8 else 1) for weight in weights)


def largest_matrix(model: Any) -> int:
    """Return the most weights in one of the repeated layers' linear maps."""
    return max((count_weights([one.weight]) for one in _in_layers(model) if isinstance(one, LINEAR)), default=0)


def matrix_of(layer: Any, dtype: torch.dtype) -> torch.Tensor:
    """Return a linear layer's weight as outputs x inputs, however it is stored."""
    weight = layer.weight
    if getattr(layer, "wide", None) is not None:
        return layer.wide.to(dtype)
    if not is_quantised(layer):
        return (weight.T if isinstance(layer, Conv1D) else weight).to(dtype)
    if weight.dtype == torch.int8:
        scales = layer.state.SCB if weight.SCB is None else weight.SCB  # bitsandbytes' own first pass moves them.
        return weight.data.to(dtype).mul_((scales / 127).to(dtype)[:, None])
    from bitsandbytes.functional import dequantize_4bit

    weight.quant_state.dtype = dtype
    return dequantize_4bit(weight.data, weight.quant_state)


def keep_narrow(model: Any, *, predicts: bool) -> None:
    """Leave the layers' matrices and the vocabulary as they were loaded, and turn all else to float32.

    A model that only `predicts` on a GPU multiplies in its own 16 bits, which is several times faster there.
    """
    native = model.dtype if model.device.type == "cuda" and predicts else torch.float32
    native = torch.float32 if native == torch.bfloat16 and not has_bf16(model.device) else native
    vocabulary = (model.get_input_embeddings(), model.get_output_embeddings())
    in_layers = _in_layers(model)
    kept: set[int] = set()
    for module in model.modules():
        weight: Any = getattr(module, "weight", None)
        kind: type = type(module)
        is_large = any(weight is getattr(table, "weight", False) for table in vocabulary) or module in in_layers
        if (is_quantised(module) and isinstance(module, LINEAR)) or (
            is_large and kind in LINEAR and weight.dtype in _HALF
        ):
            module.__class__, module.computes_in = _narrow_class(kind), native
        elif is_large and isinstance(module, nn.Embedding) and weight.dtype in _HALF:
            module.register_forward_hook(_in_float32)
        else:
            continue
        kept.add(id(weight))
    for module in in_layers:
        if experts := _stacked(module):
            module.register_forward_pre_hook(_widen_stacked)
            module.register_forward_hook(_narrow_stacked, always_call=True)
            kept |= set(map(id, experts.values()))
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.dtype in _HALF and id(tensor) not in kept:
            tensor.data = tensor.data.float()
    if not _runs(model):  # Some families multiply by a layer's weight without calling the layer.
        for weight in model.parameters():
            weight.data = weight.data.float() if weight.dtype in _HALF else weight.data


def _in_layers(model: Any) -> set[nn.Module]:
    return {module for block in repeated_layers(model) for module in block.modules()}


def _in_float32(table: Any, inputs: tuple[torch.Tensor, ...], vectors: torch.Tensor) -> torch.Tensor:
    if scale := getattr(table, "scalar_embed_scale", None):  # Gemma has rounded the scale and the product to 16 bits.
        return functional.embedding(inputs[0], table.weight, table.padding_idx).float() * scale
    return vectors.float()


def _stacked(module: nn.Module) -> dict[str, Any]:
    """A mixture of experts holds all its matrices of one kind in one parameter."""
    own = module.named_parameters(recurse=False) if hasattr(module, "num_experts") else ()
    return {name: weight for name, weight in own if weight.ndim == 3 and weight.dtype in _HALF}


def _widen_stacked(module: nn.Module, inputs: Any) -> None:
    # An instance's own attributes come before its parameters.
    vars(module).update({name: weight.float() for name, weight in _stacked(module).items()})


def _narrow_stacked(module: nn.Module, inputs: Any, outputs: Any) -> None:
    for name in _stacked(module):
        vars(module).pop(name, None)


@torch.no_grad()
def _runs(model: Any) -> bool:
    if any(map(is_quantised, model.modules())):
        return True
    ids = torch.full((1, 2), getattr(model.config, "bos_token_id", None) or 0, device=model.device)
    try:
        model.base_model(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))
    except RuntimeError as error:
        return "dtype" not in str(error) and "scalar type" not in str(error)
    except TypeError:  # BLIP runs only with an image.
        return True
    return True


@contextmanager
def widened(model: Any) -> Iterator[None]:
    """Widen a small model on a CPU once for many passes over few tokens, as in sampling."""
    layers = [layer for layer in model.modules() if isinstance(layer, _Narrow) and layer.wide is None]
    weights = count_weights(layer.weight for layer in layers)
    if not layers or not layers[0].weight.is_cpu or 4 * weights > WIDENED_BYTES:
        layers = []
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    try:
        for layer in layers:
            layer.wide = matrix_of(layer, dtype).detach()
        yield
    finally:
        for layer in layers:
            layer.wide = None


def share_weights(model: Any, other: Any) -> None:
    """Let `model` use the other's frozen weights wherever its own are the same."""
    theirs: dict[Any, list[Any]] = {}
    for weight in other.parameters():
        if not weight.requires_grad:
            theirs.setdefault(_signature(weight), []).append(weight)
    for weight in (weight for weight in model.parameters() if not weight.requires_grad):
        same = next((one for one in theirs.get(_signature(weight), ()) if torch.equal(one.data, weight.data)), None)
        if same is not None:
            weight.data = same.data
            if weight.dtype == torch.int8:
                weight.CB = same.data


def _signature(weight: Any) -> tuple[Any, ...]:
    return weight.shape, weight.dtype, weight.device, *weight.data.flatten()[:4].tolist()


def quantization_config(kind: str, skeleton: Any) -> Any:
    """Return QLoRA's settings (arXiv 2305.14314).

    Only the repeated layers are quantised, since a head may have to train.
    """
    in_layers = _in_layers(skeleton)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=kind == "4bit",
        load_in_8bit=kind == "8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=patterns_of(
            [name for name, one in skeleton.named_modules() if isinstance(one, LINEAR) and one not in in_layers]
        ),
    )


def patterns_of(names: list[str]) -> list[str]:
    """transformers would also skip every module whose name ends in one of these."""
    return [f"{name}$" for name in names]
