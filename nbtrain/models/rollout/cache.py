"""Keys and values at fixed addresses, with the attention that reads them.

The model is run without a cache of its own, under an attention function that stores the new keys and values here. So
any family that goes through transformers' attention interface works, whatever its layers look like.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

UNUSED = 1 << 30
"""The position of a slot that holds no token. No token sees a later position."""

_NAME = "nbtrain_rollout"
_active: ContextVar["Cache"] = ContextVar("cache")


class Cache:
    def __init__(self, model: Any, rows: int, slots: int) -> None:
        self.model, self.rows, self.slots = model, rows, slots
        self.positions = torch.full((rows, slots), UNUSED, device=model.device)
        """Of the token that each slot holds or will hold. Masks follow from these alone."""
        self.tensors: list[torch.Tensor] = []
        """Each layer's keys, then its values: rows x heads x slots x width."""
        # transformers 5.0 lets a capped model run under sdpa, which ignores the cap.
        self._caps_scores = model.config._attn_implementation != "sdpa"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        config = self.model.config.get_text_config()
        usual, token = config._attn_implementation, _active.set(self)
        config._attn_implementation = _NAME
        try:
            yield
        finally:
            config._attn_implementation = usual
            _active.reset(token)

    def forward(self, ids: torch.Tensor, first_row: int, slots: torch.Tensor, width: int) -> torch.Tensor:
        """Put these tokens into `slots`, let them attend to the first `width`, and return the last one's logits."""
        self._rows, self._slots, self._width, self._next = slice(first_row, first_row + len(ids)), slots, width, 0
        self._asking = self.positions[self._rows].index_select(1, slots)
        return self.model(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),  # With none, transformers would search the positions for packed rows.
            position_ids=self._asking.masked_fill(self._asking == UNUSED, 0),
            use_cache=False,
            logits_to_keep=1,
        ).logits[:, -1]

    def copy_rows(self, sources: list[int], targets: list[int], width: int) -> None:
        if targets:
            source, target = torch.tensor([sources, targets], device=self.positions.device)
            for tensor in self.tensors:
                used = tensor[:, :, :width]
                used.index_copy_(0, target, used.index_select(0, source))

    def mask(self, window: int | None) -> torch.Tensor:
        distance = self._asking[:, None, :, None] - self.positions[self._rows, None, None, : self._width]
        return (distance >= 0) & (distance < window) if window else distance >= 0

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, given: dict[str, Any]
    ) -> torch.Tensor:
        if any(given.get(name) is not None for name in ("s_aux", "position_bias")) or mask.dtype != torch.bool:
            raise NotImplementedError("its attention has sinks or a bias")
        keys, values = (self._stored(new.to(value.dtype)) for new in (key, value))
        rows, heads, length, width = query.shape
        # The heads that share keys become further queries of one head, so that no key is copied.
        query = query.to(value.dtype).reshape(rows, key.shape[1], -1, width)
        mask = mask if length == 1 else mask.repeat(1, 1, heads // key.shape[1], 1)
        scale = given.get("scaling") or width**-0.5
        if self._caps_scores and (cap := given.get("softcap")):
            scores = (query @ keys.mT * (scale / cap)).tanh() * cap
            result = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(values.dtype) @ values
        else:
            result = functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        return result.reshape(rows, heads, length, -1).transpose(1, 2).contiguous()

    def _stored(self, new: torch.Tensor) -> torch.Tensor:
        if self._next == len(self.tensors):
            self.tensors.append(new.new_zeros(self.rows, new.shape[1], self.slots, new.shape[3]))
        tensor = self.tensors[self._next][self._rows]
        self._next += 1
        return tensor.index_copy_(2, self._slots, new)[:, :, : self._width]


def _attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **given: Any) -> tuple[Any, None]:
    return _active.get().attend(query, key, value, attention_mask, given), None


def _mask(local_size: int | None = None, **_: Any) -> torch.Tensor:
    """A model asks once for each kind of layer, and names the window of those that have one."""
    return _active.get().mask(local_size)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
