"""Attention weights as the view takes them, and whether a model is quick enough for such views."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from nbtrain.models.frozen import count_weights
from nbtrain.models.mean_pooling import has_mean_pooling
from nbtrain.training.reporter import Reporter

_MOST_WEIGHTS = 150_000
# Beyond this a CPU takes seconds for each token, and a few samples would take longer than the training.
_MOST_CPU_WEIGHTS = 2_000_000_000


@contextmanager
def eager_attention(model: Any) -> Iterator[None]:
    """The fast attention kernels return no weights, and no error either."""
    usual = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(usual)


def attention_example(
    title: str, queries: Sequence[str], keys: Sequence[str] | None, weights: np.ndarray, **extra: Any
) -> dict[str, Any]:
    """`weights` is layers x heads x queries x keys. Without `keys`, the queries attend to themselves.

    Over an image, pass `image` (a data URI) and `grid` ([rows, columns]) instead of keys.
    """
    # The square root keeps small weights apart within a byte.
    coded = np.round(np.sqrt(np.nan_to_num(weights).clip(0, 1)) * 255).astype(np.uint8)
    packed = base64.b64encode(coded.tobytes()).decode()
    return {
        "title": title,
        "queries": list(queries),
        "keys": keys,
        "shape": list(weights.shape),
        "weights": packed,
        **extra,
    }


def token_texts(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    return [tokenizer.decode([token]).replace("\n", "↵") for token in ids]


def most_tokens(config: Any, wanted: int) -> int:
    """Allow fewer tokens for a model with many heads, so that an example stays small enough to send."""
    config = config if config.is_encoder_decoder else config.get_text_config()
    heads = getattr(config, "num_hidden_layers", 12) * getattr(config, "num_attention_heads", 12)
    return max(min(wanted, int((_MOST_WEIGHTS / heads) ** 0.5)), 8)


@torch.no_grad()
def self_attention(model: Any, tokenizer: Any, inputs: dict[str, Sequence[int]]) -> dict[str, Any] | None:
    """Return one row's attention example, or None if this model gives no weights. Of T5 and its kin, the encoder's."""
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    ids = list(inputs["input_ids"])
    batch = {name: torch.tensor([list(values)], device=model.device) for name, values in inputs.items()}
    with eager_attention(model):
        layers = getattr(model(**batch, output_attentions=True), "attentions", None)
    if not layers or any(layer is None or layer.shape[-2:] != (len(ids), len(ids)) for layer in layers):
        return None
    weights = torch.cat(list(layers[:-1] if has_mean_pooling(model.config) else layers)).float().cpu().numpy()
    return attention_example(
        tokenizer.decode(ids, skip_special_tokens=True), token_texts(tokenizer, ids), None, weights
    )


def affords_views(model: Any, report: Reporter, step: int) -> bool:
    if model.device.type != "cpu" or count_weights(model.parameters()) <= _MOST_CPU_WEIGHTS:
        return True
    if step == 0:
        report.note("Samples and attention are not shown, since a model of this size would take too long on a CPU.")
    return False
