"""Attention masks that need no look at the batch, and stand-ins for torch's slow kernels."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward, use_gqa_in_sdpa
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_SPANS = ("max_position_embeddings", "sliding_window", "window_size", "attention_chunk_size")
_torch_dropout, _torch_attention = functional.dropout, functional.scaled_dot_product_attention
# Beyond this, the scores that plain cpu_attention keeps would cost too much memory.
_MOST_KEYS = 1024
_PLACES = 1 << 20
_torch_linear = functional.linear
# oneDNN takes a millisecond to prepare for each new shape, which a product of few rows or weights would not repay.
_LEAST_ROWS, _LEAST_WEIGHTS = 128, 1 << 14


def attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **given: Any
) -> tuple[torch.Tensor, None]:
    """Stand in for transformers' "sdpa". Tensors are batch x heads x tokens x width."""
    if query.stride(2) == 0 and query.shape[2] > 1:  # Every token has the first one's query.
        mask = None if attention_mask is None else attention_mask[:, :, :1]
        first = attention(module, query[:, :, :1], key, value, mask, **given)[0]
        return first.expand(-1, query.shape[2], -1, -1), None
    if not query.is_cuda:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **given)
    groups = query.shape[1] // key.shape[1]
    # Of the fused kernels, the older cards' cannot share keys among heads, and the plain one keeps every score.
    if groups > 1 and not _has_flash_kernel(value) and _would_share_keys(attention_mask, key, value):
        key, value = repeat_kv(key, groups), repeat_kv(value, groups)
    # cuDNN plans anew for each shape, and the cache of `generate` has a new one at every token.
    is_decoding = query.shape[2] == 1 and not torch.is_grad_enabled()
    with sdpa_kernel(_WITHOUT_CUDNN) if is_decoding else nullcontext():
        return sdpa_attention_forward(module, query, key, value, attention_mask, **given)


def use_for_every_model() -> None:
    AttentionInterface.register("sdpa", attention)


def _has_flash_kernel(value: torch.Tensor) -> bool:
    is_narrow = torch.is_autocast_enabled("cuda") or value.dtype != torch.float32
    return is_narrow and torch.cuda.get_device_capability(value.device)[0] >= 8


def _would_share_keys(mask: Any, key: torch.Tensor, value: torch.Tensor) -> bool:
    """Otherwise transformers repeats them itself. Its early releases of version 5 do not look at the values."""
    return bool(use_gqa_in_sdpa(*(mask, key, value)[: use_gqa_in_sdpa.__code__.co_argcount]))


# These stand in for transformers' "sdpa" entries while the step runs, so a model's configuration is left as it is.
@contextmanager
def training_attention(*, right_padded: bool) -> Iterator[None]:
    """Cover the backward pass too, which may compute activations again."""
    ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = partial(_mask, right_padded=right_padded)
    ALL_ATTENTION_FUNCTIONS["sdpa"] = _attention
    try:
        yield
    finally:
        del ALL_MASK_ATTENTION_FUNCTIONS["sdpa"], ALL_ATTENTION_FUNCTIONS["sdpa"]


def attention_span(config: Any) -> int:
    """Return the longest row in which every token sees all those before it, or 0 if the model does not say."""
    spans = (getattr(config.get_text_config(), name, None) for name in _SPANS)
    return min((span for span in spans if isinstance(span, int) and span > 0), default=0)


def _mask(*, right_padded: bool, **given: Any) -> torch.Tensor | None:
    """transformers asks the device whether there is any padding. On the right of a causal row, none matters."""
    length = given["kv_length"]
    is_plain_causal = given.get("allow_is_causal_skip", True) and length < (given.get("local_size") or length + 1)
    queries = given["q_length"] if "q_length" in given else len(given["cache_position"])  # As transformers 5.0 has it.
    if right_padded and is_plain_causal and queries == length:
        return None
    return sdpa_mask(**given | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **given: Any
) -> tuple[torch.Tensor, None]:
    """Tensors are batch x heads x tokens x width, and the result is batch x tokens x heads x width."""
    if given.get("cu_seq_lens_q") is None:
        return attention(module, query, key, value, attention_mask, **given)
    attend = _variable_length_kernel if query.is_cuda else _row_by_row
    return attend(module, query, key, value, given), None


@torch.compiler.disable
def _row_by_row(module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, given: Any) -> torch.Tensor:
    lengths = [length for length in given["cu_seq_lens_q"].diff().tolist() if length]
    rows = zip(*(part.split(lengths, dim=2) for part in (query, key, value)), strict=True)
    return torch.cat([attention(module, q, k, v, None, **given)[0] for q, k, v in rows], dim=1)


def _variable_length_kernel(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, given: Any
) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    if given.get("softcap") is not None or given.get("position_bias") is not None:
        raise NotImplementedError("the kernel for packed rows has no soft cap or bias")
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    ends, widest = given["cu_seq_lens_q"], given["max_length_q"]
    parts = (part[0].transpose(0, 1).to(dtype) for part in (query, key, value))
    grouped = query.shape[1] != key.shape[1]
    return varlen_attn(
        *parts, ends, ends, widest, widest, scale=given.get("scaling"), window_size=(-1, 0), enable_gqa=grouped
    )[None]


def dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """torch draws a random number for each element, on one thread. This draws one for every four."""
    if not training or not 0 < p < 1 or input.device.type != "cpu":
        return _torch_dropout(input, p, training, inplace)
    return input * _dropout_mask(input.numel(), p, input.dtype).view(input.shape)


def _dropout_mask(size: int, p: float, dtype: torch.dtype, generator: torch.Generator | None = None) -> torch.Tensor:
    draws = torch.empty((size + 3) // 4, dtype=torch.int64).random_(-(2**63), None, generator=generator)
    kept = draws.view(torch.int16)[:size] >= min(round(p * 2**16), 2**16 - 1) - 2**15
    return torch.where(kept, torch.full((), 1 / (1 - p), dtype=dtype), 0)


class MaskPool:
    """Dropout whose mask is a window into one long mask, at a random place. It draws one number and keeps no copy."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._masks: dict[tuple[float, torch.dtype], torch.Tensor] = {}

    def __call__(
        self, input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> torch.Tensor:
        if not training or not 0 < p < 1 or input.device.type != "cpu":
            return _torch_dropout(input, p, training, inplace)
        size, key = input.numel(), (p, input.dtype)
        if len(self._masks.get(key, ())) < size + _PLACES:
            # A longer one starts with the shorter, so a resumed run sees the same masks.
            self._masks[key] = _dropout_mask(size * 5 // 4 + _PLACES, *key, torch.Generator().manual_seed(self._seed))
        return input * self._masks[key].narrow(0, int(torch.randint(_PLACES, ())), size).view(input.shape)


def cpu_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **others: Any,
) -> torch.Tensor:
    """The fused kernel's backward pass is several times slower in bf16 than two products and a softmax."""
    is_slow = dropout_p > 0 or (torch.is_autocast_enabled("cpu") and query.requires_grad)
    if not is_slow or others or key.shape[-2] > _MOST_KEYS:
        return _torch_attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **others)
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-1, -2)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        # Finite, so that a row of padding which may attend to nothing gives no NaN.
        lowest = torch.finfo(scores.dtype).min / 2
        bias = torch.where(attn_mask, 0, lowest) if attn_mask.dtype == torch.bool else attn_mask.clamp(min=lowest)
        scores = scores + bias.to(scores.dtype)
    return functional.dropout(scores.softmax(-1), dropout_p) @ value


@contextmanager
def quicker_on_cpu(wanted: bool, pool: MaskPool | None = None) -> Iterator[None]:
    """Models call these functions by name. Cover the backward pass too, which may compute activations again."""
    if wanted:
        functional.dropout, functional.scaled_dot_product_attention = pool or dropout, cpu_attention  # type: ignore[assignment]
    try:
        yield
    finally:
        functional.dropout, functional.scaled_dot_product_attention = _torch_dropout, _torch_attention


def onednn_linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """torch gives float32 products to MKL, which on AMD's Zen 5 is half as fast as oneDNN with AVX-512."""
    is_large = weight.ndim == 2 and weight.numel() >= _LEAST_WEIGHTS and input.numel() >= _LEAST_ROWS * weight.shape[1]
    is_plain = input.is_cpu and input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (is_large and is_plain) or torch.is_grad_enabled():
        return _torch_linear(input, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


@contextmanager
def quicker_inference() -> Iterator[None]:
    """Wrap passes that need no gradients."""
    usual = functional.linear
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512":
        functional.linear = onednn_linear
    try:
        yield
    finally:
        functional.linear = usual
