"""Keep transformers' attention away from two slow paths that torch takes on a GPU without saying so."""

from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward, use_gqa_in_sdpa

_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **given: Any
) -> tuple[torch.Tensor, None]:
    """Stand in for transformers' "sdpa". Tensors are batch x heads x tokens x width."""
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
