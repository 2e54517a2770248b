"""Log-probabilities, values and rewards of token sequences. None of them depends on the padding."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForMaskedLM

from nbtrain.engines.rlhf.data.dialogue import Encoded
from nbtrain.training.layout import Batch, model_inputs
from nbtrain.training.losses import next_token_labels
from nbtrain.training.tokens import padded


def pack(rows: Sequence[Encoded], pad: int, *, left: bool = False) -> Batch:
    """The model's inputs, and `labels` at the positions that predict trained tokens."""
    ids, mask, trained = (
        torch.from_numpy(padded(values, fill, left=left))
        for values, fill in (
            ([row.ids for row in rows], pad),
            ([[1] * len(row.ids) for row in rows], 0),
            ([row.trained for row in rows], 0),
        )
    )
    trained[:, 1:] *= mask[:, :-1]  # A first token has nothing to be predicted from.
    return batch_of(ids, mask, trained)


def batch_of(ids: torch.Tensor, mask: torch.Tensor, trained: torch.Tensor) -> Batch:
    """Positions count from each row's first real token, wherever the padding is."""
    batch = {"input_ids": ids, "attention_mask": mask, "labels": next_token_labels(ids, trained)}
    return batch if mask[:, 0].all() else batch | {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}


def token_values(model: Any, batch: Batch) -> torch.Tensor:
    """A scalar for the sequence up to each token, from a token classifier with one output."""
    return model(**model_inputs(batch)).logits[..., 0].float()


def end_scores(model: Any, batch: Batch) -> torch.Tensor:
    """The value at each row's last real token."""
    mask = batch["attention_mask"]
    last = (mask * torch.arange(mask.shape[1], device=mask.device)).argmax(1)
    return token_values(model, batch).gather(1, last[:, None])[:, 0]


def is_causal(config: Any) -> bool:
    return type(config) not in AutoModelForMaskedLM._model_mapping or bool(getattr(config, "is_decoder", False))


def without_dropout(config: Any) -> Any:
    """Set in the configuration, since every family names it differently and some apply it without a module."""
    for name, value in config.to_dict().items():
        if "drop" in name and (isinstance(value, float) or name == "classifier_dropout"):
            setattr(config, name, 0.0)
    config.classifier_dropout = 0.0
    return config
