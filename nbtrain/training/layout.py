"""How a batch's tokens are arranged: as they come, padded to one shape, packed, or as a tree."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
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
# Attention's share of the work grows with a row's length, so rows are only as long as sharing needs.
_USUAL_ROW = 1024


def model_inputs(batch: Batch) -> Batch:
    return {name: batch[name] for name in (*_MODEL_INPUTS, *_PACKING_INPUTS) if name in batch}


def round_up(size: int) -> int:
    """Round up to a multiple of 8, with four sizes to each doubling: 8, 16 ... 64, 80, 96, 112, 128, 160."""
    unit = max(1 << max((size - 1).bit_length() - 3, 0), 8)
    return -(-size // unit) * unit


@dataclass(frozen=True)
class Layout:
    fixed_shapes: bool = False
    packed: bool = False

    def size(self, needed: int, limit: int | None = None) -> int:
        """Return the size to give a dimension. `limit` is one that the model is known to take."""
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


# A system prompt, a prompt with several replies, and replies that begin alike each appear once in a row. The mask lets
# a token see only its ancestors, so the scores and gradients are those of the episodes apart.
def lay_out(prompts: Sequence[list[int]], replies: Sequence[list[int]], pad: int, longest_row: int = 0) -> Batch:
    """`longest_row` is from `longest_joined`. With 0, each episode has a plain row of its own.

    `actions` has the flat position that predicts each token of each reply, and `mask` marks the real ones.
    """
    paths = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    rows = _rows(paths, longest_row)
    shape = len(rows), max(sum(len(paths[episode]) - 1 - shared for episode, shared in row) for row in rows)
    ids, labels, positions = np.full(shape, pad), np.full(shape, IGNORED), np.zeros(shape, np.int64)
    real, last_descendant = np.zeros(shape, np.int64), np.tile(np.arange(shape[1]), (len(rows), 1))
    actions = np.zeros((len(paths), max(map(len, replies))), np.int64)
    for number, row in enumerate(rows):
        places, used = np.zeros(0, np.int64), 0
        for episode, shared in row:
            path, first = paths[episode], len(prompts[episode]) - 1
            new = np.arange(used, used := used + len(path) - 1 - shared)
            places = np.concatenate([places[:shared], new])
            ids[number, new], positions[number, new] = path[shared:-1], np.arange(shared, len(places))
            real[number, new], last_descendant[number, places] = 1, places[-1]
            labels[number, places[first:]] = replies[episode]
            actions[episode, : len(replies[episode])] = number * shape[1] + places[first:]
    batch = {"input_ids": ids, "attention_mask": real, "labels": labels, "actions": actions}
    batch["mask"] = (np.arange(actions.shape[1]) < np.array([[len(reply)] for reply in replies])).astype(np.float32)
    if len(rows) < len(paths):
        sees = np.tril(np.arange(shape[1])[:, None] <= last_descendant[:, None, None, :])
        batch |= {"attention_mask": sees, "position_ids": positions}
    return AS_THEY_COME.with_places({name: torch.from_numpy(values) for name, values in batch.items()})


def at_actions(values: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Gather from a value at each position to episodes x reply tokens, with 0 after a reply's end."""
    return values.flatten().index_select(0, batch["actions"].flatten()).view_as(batch["mask"]) * batch["mask"]


def _rows(paths: list[list[int]], longest_row: int) -> list[list[tuple[int, int]]]:
    """Return each row's episodes, each with the number of positions that it shares with the one before it."""
    longest = max(map(len, paths)) - 1
    if longest > longest_row:
        return [[(episode, 0)] for episode in range(len(paths))]
    order = sorted(range(len(paths)), key=paths.__getitem__)
    # A position has one label, so the last token that two paths have in common appears in both branches.
    common = [len(commonprefix([paths[one], paths[other]])) for one, other in zip(order, order[1:], strict=False)]  # noqa: RUF071, RUF007
    shared = [0, *(max(count - 1, 0) for count in common)]

    def filled(width: int) -> list[list[tuple[int, int]]]:
        rows: list[list[tuple[int, int]]] = []
        used = width + 1
        for episode, count in zip(order, shared, strict=True):
            used += len(paths[episode]) - 1 - count
            if used > width:
                rows.append([])
                used, count = len(paths[episode]) - 1, 0
            rows[-1].append((episode, count))
        return rows

    # As few rows as fit, and then the narrowest that are no more, which evens them out.
    widths = range(longest, min(longest_row, max(_USUAL_ROW, 2 * longest)) + 1)
    fewest = len(filled(widths[-1]))
    return filled(widths[bisect_left(widths, True, key=lambda width: len(filled(width)) <= fewest)])
