"""Attention during a training step: masks that are built without a look at the batch, and packed rows.

Both stand in for transformers' "sdpa" entries while the step runs, so a model's configuration is left as it is.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from nbtrain.training import gpu_attention

_SPANS = ("max_position_embeddings", "sliding_window", "window_size", "attention_chunk_size")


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
    """The longest row in which every token sees all those before it, or 0 if the model does not say."""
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
    if query.stride(2) == 0:  # Every token has the first one's query.
        mask = None if attention_mask is None else attention_mask[:, :, :1]
        first = gpu_attention.attention(module, query[:, :, :1], key, value, mask, **given)[0]
        return first.expand(-1, query.shape[2], -1, -1), None
    if given.get("cu_seq_lens_q") is None:
        return gpu_attention.attention(module, query, key, value, attention_mask, **given)
    attend = _variable_length_kernel if query.is_cuda else _row_by_row
    return attend(module, query, key, value, given), None


@torch.compiler.disable
def _row_by_row(module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, given: Any) -> torch.Tensor:
    lengths = [length for length in given["cu_seq_lens_q"].diff().tolist() if length]
    rows = zip(*(part.split(lengths, dim=2) for part in (query, key, value)), strict=True)
    return torch.cat([gpu_attention.attention(module, q, k, v, None, **given)[0] for q, k, v in rows], dim=1)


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
