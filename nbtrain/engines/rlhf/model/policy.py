"""The actor with its reference and critic: sampling replies, and scoring their tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from nbtrain.engines.rlhf.data.dialogue import Dialogue
from nbtrain.engines.rlhf.model.scoring import batch_of, token_values
from nbtrain.models.generation import Generator
from nbtrain.models.loading import without_wrapper
from nbtrain.training.layout import AS_THEY_COME, Batch, model_inputs
from nbtrain.training.losses import TokenScorer
from nbtrain.training.tokens import padded

# Replies must come from exactly the distribution that is scored, whatever the model's own defaults are.
_PURE_SAMPLING = {
    "do_sample": True,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": None,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_length": 0,
}


def lay_out(prompts: Sequence[list[int]], replies: Sequence[list[int]], pad: int) -> Batch:
    """Prompts padded on the left and replies on the right. Masks come from lengths, never from the pad id."""
    ids, mask = (
        torch.cat(
            [torch.from_numpy(padded(list(asked), fill, left=True)), torch.from_numpy(padded(list(said), fill))], dim=1
        )
        for asked, said, fill in (
            (prompts, replies, pad),
            ([[1] * len(row) for row in prompts], [[1] * len(row) for row in replies], 0),
        )
    )
    width = max(map(len, prompts))
    in_reply = mask * (torch.arange(mask.shape[1]) >= width)
    return AS_THEY_COME.with_places(batch_of(ids, mask, in_reply)) | {"mask": mask[:, width:].float()}


def at_actions(values: torch.Tensor, batch: Batch) -> torch.Tensor:
    """The positions that choose the reply's tokens."""
    return values[:, -batch["mask"].shape[1] - 1 : -1]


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
        log_p, entropy = self.log_probabilities(batch)
        outputs = {"log_p": log_p, "entropy": entropy, "values": at_actions(token_values(self.critic, batch), batch)}
        if "text" in batch:
            inputs = {"input_ids": batch["text"], "attention_mask": batch["text_mask"]}
            outputs["text_loss"] = (
                self._scorer.summed_loss(self.actor, inputs, batch["text_labels"], places=batch["text_places"])
                / batch["text_mask"][:, 1:].sum()
            )
        return outputs

    def log_probabilities(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        log_p, entropy, _ = self._scorer.log_probabilities(
            self.actor, model_inputs(batch), batch["labels"], self.temperature, batch["places"]
        )
        return at_actions(log_p, batch), at_actions(entropy, batch)

    def reference_log_probabilities(self, batch: Batch) -> torch.Tensor:
        if self._reference is None:
            with self.actor.disable_adapter():
                return self.log_probabilities(batch)[0]
        model, scorer = self._reference
        return at_actions(
            scorer.log_probabilities(model, model_inputs(batch), batch["labels"], self.temperature, batch["places"])[0],
            batch,
        )

    def sample(
        self, prompts: Sequence[list[int]], dialogue: Dialogue, most_tokens: int
    ) -> tuple[list[list[int]], list[str]]:
        """The replies as tokens and as text. An empty reply is its end-of-turn token alone, still an action."""
        generator = Generator(self.actor, dialogue.tokenizer)
        settings = {"temperature": self.temperature, "max_new_tokens": most_tokens, "eos_token_id": dialogue.end_ids}
        replies = generator.new_tokens(prompts, _PURE_SAMPLING | settings)
        texts = [generator.text_after(prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]
        return replies, texts if dialogue.plain else [text.strip() for text in texts]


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
