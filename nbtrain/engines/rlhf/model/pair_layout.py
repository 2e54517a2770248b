"""Both replies of a pair in one row, after a single copy of their prompt, which is most of a dialogue's tokens."""

from collections.abc import Sequence
from typing import Any

import torch

from nbtrain.engines.rlhf.data.dialogue import Encoded
from nbtrain.engines.rlhf.model.scoring import pack
from nbtrain.training.attention import attention_span
from nbtrain.training.layout import AS_THEY_COME, Batch, Layout, model_inputs
from nbtrain.training.losses import next_token_labels
from nbtrain.training.objective import on_device
from nbtrain.training.tokens import padded

Pair = tuple[Encoded, Encoded]

_PROMPT, _BETTER, _WORSE, _PADDING = range(4)


def joined_length(pair: Pair) -> int:
    return len(pair[0].ids) + len(pair[1].ids) - _shared_length(pair)


def lay_out_pairs(
    pairs: Sequence[Pair], pad: int, longest_joined: int, layout: Layout = AS_THEY_COME, longest_side: int = 0
) -> Batch:
    """A row for each pair if none is over `longest_joined`. Otherwise all the better replies, then the worse ones."""
    if (width := max(map(joined_length, pairs))) > longest_joined:
        batch = layout.arrange(pack([pair[side] for side in (0, 1) for pair in pairs], pad), pad, longest_side)
        mask = batch["attention_mask"]
        return batch | {"is_last": torch.arange(mask.shape[1]) == mask.sum(1, keepdim=True) - 1}
    ids, trained, positions, parts = (
        torch.from_numpy(padded(list(values), fill, width=layout.size(width, longest_joined)))
        for values, fill in zip(zip(*map(_joined, pairs), strict=True), (pad, 0, 0, _PADDING), strict=True)
    )
    asking, seen = parts[:, None, :, None], parts[:, None, None, :]
    is_last = parts != torch.nn.functional.pad(parts[:, 1:], (0, 1), value=_PADDING)
    return {
        "input_ids": ids,
        "attention_mask": ((seen == _PROMPT) | (seen == asking)).tril(),
        "position_ids": positions,
        "labels": next_token_labels(ids, trained),
        "is_last": is_last,
        "parts": parts,
    }


def sum_by_reply(values: torch.Tensor, batch: Batch) -> torch.Tensor:
    """From a value at each position: the better replies' sums, then the worse ones'."""
    if "parts" not in batch:
        return values.sum(1)
    return torch.cat([values.where(batch["parts"] == part, 0).sum(1) for part in (_BETTER, _WORSE)])


@torch.no_grad()
def longest_joined(model: Any) -> int:
    """The longest row in which this model reads each reply as if the other were not there, or 0.

    It must be causal and take our mask and positions, which a trial shows. Our mask knows nothing of windows.
    """
    pair = (Encoded([1, 2, 3, 4, 5, 6], [0] * 6, 3), Encoded([1, 2, 3, 7, 8], [0] * 5, 3))
    try:
        apart, joined = (
            model(**model_inputs(on_device(batch, model.device)), output_hidden_states=True).hidden_states[-1]
            for batch in (lay_out_pairs([pair], 0, 0), lay_out_pairs([pair], 0, joined_length(pair)))
        )
        expected = torch.cat([apart[0], apart[1, _shared_length(pair) : len(pair[1].ids)]])
        if not (joined[0] - expected).norm() < 1e-4 * expected.norm():
            return 0
    except Exception:  # Each family refuses a mask of this shape in its own way.
        return 0
    return attention_span(model.config)


def _shared_length(pair: Pair) -> int:
    """Each reply keeps the prompt's last token, which predicts its first."""
    better, worse = pair
    most = max(min(better.prompt_length, worse.prompt_length) - 1, 0)
    return next((at for at in range(most) if better.ids[at] != worse.ids[at]), most)


def _joined(pair: Pair) -> tuple[list[int], list[int], list[int], list[int]]:
    (better, worse), shared = pair, _shared_length(pair)
    return (
        better.ids + worse.ids[shared:],
        [*better.trained, 0, *worse.trained[shared + 1 :]],
        [*range(len(better.ids)), *range(shared, len(worse.ids))],
        [_PROMPT] * shared + [_BETTER] * (len(better.ids) - shared) + [_WORSE] * (len(worse.ids) - shared),
    )
