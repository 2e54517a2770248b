"""The models of %rlhf besides the actor: a scorer's head, the policy with its critic, and their layouts."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForTokenClassification, PreTrainedModel
from transformers.modeling_outputs import TokenClassifierOutput

from nbtrain.engines.rlhf.data.dialogue import Encoded
from nbtrain.models.lora import without_wrapper
from nbtrain.training.fast_paths.kernels import attention_span
from nbtrain.training.layout import AS_THEY_COME, Batch, Layout, at_actions, model_inputs
from nbtrain.training.losses import TokenScorer, next_token_labels
from nbtrain.training.objective import on_device
from nbtrain.training.tokens import padded

_OURS = "ScalarHeadModel"
Pair = tuple[Encoded, Encoded]

_PROMPT, _BETTER, _WORSE, _PADDING = range(4)


def scorer_class(config: Any, trust_remote_code: bool) -> tuple[Any, Any]:
    """Return what loads a scorer, and the configuration for it.

    That is transformers' token classifier where the family has one, since anyone can then load the export.
    """
    config.num_labels = 1
    has_own_code = "AutoModelForTokenClassification" in getattr(config, "auto_map", ())
    if (type(config) in AutoModelForTokenClassification._model_mapping or has_own_code) and config.architectures != [
        _OURS
    ]:
        return AutoModelForTokenClassification, config
    with torch.device("meta"):
        causal = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
    return _on_backbone_of(causal), causal.config


def _on_backbone_of(causal: Any) -> Any:
    prefix, backbone = next(item for item in causal.named_children() if isinstance(item[1], PreTrainedModel))
    family: Any = next(parent for parent in type(causal).__mro__ if parent.__name__.endswith("PreTrainedModel"))
    width = causal.get_output_embeddings().in_features

    class ScalarHeadModel(family):
        base_model_prefix, config_class = prefix, type(causal.config)

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            setattr(self, prefix, type(backbone)(config))
            self.score = torch.nn.Linear(width, 1)
            self.post_init()

        @classmethod
        def from_config(cls, config: Any, trust_remote_code: bool = False) -> Any:
            return cls._from_config(config)

        def forward(self, input_ids: torch.Tensor | None = None, **inputs: Any) -> Any:
            output = self.base_model(input_ids=input_ids, **inputs | {"use_cache": False})
            return TokenClassifierOutput(logits=self.score(output[0]), hidden_states=output.hidden_states)

    return ScalarHeadModel


def joined_length(pair: Pair) -> int:
    return len(pair[0].ids) + len(pair[1].ids) - _shared_length(pair)


def lay_out_pairs(
    pairs: Sequence[Pair], pad: int, longest_joined: int, layout: Layout = AS_THEY_COME, longest_side: int = 0
) -> Batch:
    """Return a row for each pair if none is over `longest_joined`.

    Otherwise all the better replies, then the worse ones.
    """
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
    """Sum a value at each position into the better replies' sums, and then the worse ones'."""
    if "parts" not in batch:
        return values.sum(1)
    return torch.cat([values.where(batch["parts"] == part, 0).sum(1) for part in (_BETTER, _WORSE)])


@torch.no_grad()
def longest_joined(model: Any) -> int:
    """Return the longest row in which this model reads each reply as if the other were not there, or 0.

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


class Policy(torch.nn.Module):
    """One module, so that DDP and DeepSpeed train the actor and the critic together."""

    def __init__(self, actor: Any, critic: Any, reference: Any, temperature: float) -> None:
        """Without a `reference`, it is the actor with its adapter off."""
        super().__init__()
        self.actor, self.critic, self.temperature = actor, critic, temperature
        self.config = actor.config
        self._scorer = TokenScorer(without_wrapper(actor))
        # In a tuple, so that it is no part of this module's parameters.
        self._reference = (
            None if reference is None else (reference.eval().requires_grad_(False), TokenScorer(reference))
        )

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        outputs = {"log_p": self.log_probabilities(batch)}
        if self.critic is not None:
            outputs["values"] = self.values(batch)
        if "text" in batch:
            inputs = {"input_ids": batch["text"], "attention_mask": batch["text_mask"]}
            outputs["text_loss"] = (
                self._scorer.summed_loss(self.actor, inputs, batch["text_labels"], places=batch["text_places"])
                / batch["text_mask"][:, 1:].sum()
            )
        return outputs

    def get_input_embeddings(self) -> Any:
        """Return the embedding, for the fast path used-rows.

        The critic's table is tied to nothing, and has no moving average.
        """
        return self.critic and self.critic.get_input_embeddings()

    def values(self, batch: Batch) -> torch.Tensor:
        return at_actions(token_values(self.critic, batch), batch)

    def log_probabilities(self, batch: Batch) -> torch.Tensor:
        return self._log_probabilities(self.actor, self._scorer, batch)

    def reference_log_probabilities(self, batch: Batch) -> torch.Tensor:
        if self._reference is None:
            with self.actor.disable_adapter():
                return self.log_probabilities(batch)
        return self._log_probabilities(*self._reference, batch)

    def _log_probabilities(self, model: Any, scorer: TokenScorer, batch: Batch) -> torch.Tensor:
        scores = scorer.log_probabilities(
            model, model_inputs(batch), batch["labels"], self.temperature, batch["places"]
        )
        return at_actions(scores[0], batch)


class MovingAverage:
    """An exponential moving average of a model's trained weights."""

    def __init__(self, model: Any, start: Any = None) -> None:
        self._model = model
        self._average = [weight.detach().float().clone() for weight in self._trained(start or model)]

    @torch.no_grad()
    def update(self, decay: float) -> None:
        for number, weight in enumerate(self._trained(self._model)):
            self._average[number] = self._average[number].to(weight.device).lerp_(weight.float(), 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        weights = self._trained(self._model)
        usual = [weight.data for weight in weights]
        for weight, average in zip(weights, self._average, strict=True):
            weight.data = average.to(weight)
        try:
            yield
        finally:
            for weight, data in zip(weights, usual, strict=True):
                weight.data = data

    @staticmethod
    def _trained(model: Any) -> list[Any]:
        return [weight for weight in model.parameters() if weight.requires_grad]


def pack(rows: Sequence[Encoded], pad: int, *, left: bool = False) -> Batch:
    """Return the model's inputs, and `labels` at the positions that predict trained tokens."""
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
    """Return a scalar for the sequence up to each token, from a token classifier with one output."""
    return model(**model_inputs(batch)).logits[..., 0].float()


def end_scores(model: Any, batch: Batch) -> torch.Tensor:
    """Return the value at each row's last real token."""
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
