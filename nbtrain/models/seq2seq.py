"""What the engines that train encoder-decoder models share: batches, generation and cross-attention."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from nbtrain.models.attention import attention_example, eager_attention
from nbtrain.models.generation import Decoding, generate
from nbtrain.training.layout import AS_THEY_COME, IGNORED, Batch, Layout
from nbtrain.training.tokens import padded


def start_token(config: Any) -> int:
    """mBART names none, and begins with the end mark."""
    start = getattr(config, "decoder_start_token_id", None)
    return int(config.eos_token_id if start is None else start)


def pair_batch(
    config: Any, sources: list[Any], targets: list[Any], layout: Layout = AS_THEY_COME, longest: int = 0
) -> Batch:
    width = 1
    if layout.fixed_shapes:  # Both sides get one width, and rows that train nothing fill the batch.
        width, spare = layout.size(max(map(len, sources + targets)), longest), layout.size(len(sources)) - len(sources)
        sources, targets = sources + [[config.eos_token_id]] * spare, targets + [[]] * spare
    ids, labels = padded(sources, IGNORED, width=width), padded(targets, IGNORED, width=width)
    before = np.roll(labels, 1, axis=1)
    before[:, 0] = start_token(config)
    arrays = {
        "input_ids": np.where(ids < 0, config.pad_token_id, ids),
        "attention_mask": (ids >= 0).astype(np.int64),
        "before": np.where(before < 0, config.pad_token_id, before),
        "target_mask": np.ones_like(labels),  # Padding on the right is hidden from a causal decoder anyway.
        "labels": labels,
    }
    return layout.with_places({name: torch.from_numpy(array) for name, array in arrays.items()})


def source_inputs(model: Any, sources: Sequence[Any]) -> dict[str, torch.Tensor]:
    ids = padded(list(sources), model.config.pad_token_id)
    mask = np.arange(ids.shape[1]) < np.array([len(row) for row in sources])[:, None]
    return {
        "input_ids": torch.from_numpy(ids).to(model.device),
        "attention_mask": torch.from_numpy(mask).long().to(model.device),
    }


def generate_ids(
    model: Any,
    sources: Sequence[Any],
    decoding: Decoding,
    check_cancelled: Callable[[], None] = lambda: None,
    **inputs: Any,
) -> list[list[int]]:
    """Return each decoded sequence's ids, through the end mark. `inputs` may hold the encoder's outputs."""
    inputs |= source_inputs(model, sources)
    ends = [model.config.eos_token_id]
    return generate(model, inputs, decoding, start=1, end_ids=ends, after_token=lambda ids: check_cancelled())


@torch.no_grad()
def cross_attention(model: Any, tokenizer: Any, source: Sequence[int], target: Sequence[int]) -> dict[str, Any]:
    """Return where each piece of the target looked in the source."""
    before = torch.tensor([[start_token(model.config), *target[:-1]]], device=model.device)
    with eager_attention(model):
        layers = model(**source_inputs(model, [source]), decoder_input_ids=before, output_attentions=True)
    weights = torch.cat(list(layers.cross_attentions)).float().cpu().numpy()
    queries, keys = (
        [piece.replace("▁", " ").replace("Ġ", " ") for piece in tokenizer.convert_ids_to_tokens(list(ids))]
        for ids in (target, source)
    )
    return attention_example("".join(keys[:-1]).strip(), queries, keys, weights)
