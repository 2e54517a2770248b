"""How a batch's tokens are arranged: as they come, padded to one of a few shapes, or packed into one row."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

Batch = dict[str, Any]

IGNORED = -100
"""The label of a position that is not trained."""

_MODEL_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
# transformers hands these on to the attention function, under the names that flash attention uses.
_PACKING_INPUTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_LABEL_SHARES = 8


def model_inputs(batch: Batch) -> Batch:
    return {name: batch[name] for name in (*_MODEL_INPUTS, *_PACKING_INPUTS) if name in batch}


def round_up(size: int) -> int:
    """To a multiple of 8, with four sizes to each doubling: 8, 16 ... 64, 80, 96, 112, 128, 160."""
    unit = max(1 << max((size - 1).bit_length() - 3, 0), 8)
    return -(-size // unit) * unit


@dataclass(frozen=True)
class Layout:
    fixed_shapes: bool = False
    packed: bool = False

    def size(self, needed: int, limit: int | None = None) -> int:
        """The size to give a dimension. `limit` is one that the model is known to take."""
        if not self.fixed_shapes:
            return needed
        return max(min(round_up(needed), limit or round_up(needed)), needed)

    def arrange(self, batch: Batch, pad: int, longest: int) -> Batch:
        """`batch` is padded on the right, and `longest` is the longest row of the data."""
        if self.packed:
            return self._pack(batch, pad, longest)
        shape = batch["input_ids"].shape
        if not (extra := self.size(shape[1], longest) - shape[1]):
            return batch
        fills = {"input_ids": pad, "labels": IGNORED}
        return {
            name: functional.pad(value, (0, extra), value=fills.get(name, 0)) if value.shape == shape else value
            for name, value in batch.items()
        }

    def with_places(self, batch: Batch) -> Batch:
        """Add `places`, the flat positions of the labels. To keep shapes few, it may repeat one that has none."""
        is_label = batch["labels"].numpy().ravel() != IGNORED
        places = np.flatnonzero(is_label)
        if self.fixed_shapes:
            unit = -(-len(is_label) // _LABEL_SHARES)
            count = min(max(-(-len(places) // unit), 1) * unit, len(is_label))
            places = np.pad(places, (0, count - len(places)), constant_values=is_label.argmin())
        return batch | {"places": torch.from_numpy(places)}

    def _pack(self, batch: Batch, pad: int, longest: int) -> Batch:
        real = batch["attention_mask"].bool()
        lengths = real.sum(1).tolist()
        total = sum(lengths)
        extra = self.size(total) - total
        if self.fixed_shapes:  # The filling is a row of its own, even when it is empty.
            lengths.append(extra)
        ends = torch.tensor([0, *np.cumsum(lengths)], dtype=torch.int32)
        positions = torch.arange(real.shape[1]).expand_as(real)
        fields = {"input_ids": (batch["input_ids"], pad), "labels": (batch["labels"], IGNORED)}
        fields |= {"position_ids": (positions, 0)}
        fields |= {"token_type_ids": (batch["token_type_ids"], 0)} if "token_type_ids" in batch else {}
        packed = {
            name: functional.pad(value[real], (0, extra), value=fill)[None] for name, (value, fill) in fields.items()
        }
        # A bound will do, and one that follows from the total adds no shapes.
        widest = max(longest, (total + extra) // 4) if self.fixed_shapes else max(lengths)
        return packed | {
            # With no mask at all, transformers would search the positions for the rows' starts.
            "attention_mask": torch.ones_like(packed["input_ids"]),
            **dict(zip(_PACKING_INPUTS, (ends, ends, widest, widest), strict=True)),
        }


AS_THEY_COME = Layout()
