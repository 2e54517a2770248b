"""Stand-ins for two of torch's functions that are slow in training on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional

_torch_dropout, _torch_attention = functional.dropout, functional.scaled_dot_product_attention
# Beyond this, the scores that plain attention keeps would cost too much memory.
_MOST_KEYS = 1024
_PLACES = 1 << 20


def dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """torch draws a random number for each element, on one thread. This draws one for every four."""
    if not training or not 0 < p < 1 or input.device.type != "cpu":
        return _torch_dropout(input, p, training, inplace)
    return input * _mask(input.numel(), p, input.dtype).view(input.shape)


def _mask(size: int, p: float, dtype: torch.dtype, generator: torch.Generator | None = None) -> torch.Tensor:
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
            self._masks[key] = _mask(size * 5 // 4 + _PLACES, *key, torch.Generator().manual_seed(self._seed))
        return input * self._masks[key].narrow(0, int(torch.randint(_PLACES, ())), size).view(input.shape)


def attention(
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
        functional.dropout, functional.scaled_dot_product_attention = pool or dropout, attention  # type: ignore[assignment]
    try:
        yield
    finally:
        functional.dropout, functional.scaled_dot_product_attention = _torch_dropout, _torch_attention
