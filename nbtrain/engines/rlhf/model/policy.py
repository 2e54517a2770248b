"""The actor with its reference and any critic, which score the tokens of replies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from nbtrain.engines.rlhf.model.scoring import token_values
from nbtrain.models.lora import without_wrapper
from nbtrain.training.layout import Batch, model_inputs
from nbtrain.training.losses import TokenScorer
from nbtrain.training.tree_layout import at_actions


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
        """For the fast path used-rows. The critic's table is tied to nothing, and has no moving average."""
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
