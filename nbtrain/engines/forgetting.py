"""What tuning costs a language model elsewhere, and the replay that limits it.

Both rest on the starting model's own replies to general prompts, which are sampled before the first step.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.files import read_json, write_json
from nbtrain.engines.general_prompts import MEASURED, REPLAYED
from nbtrain.models.attention import affords_views
from nbtrain.models.lora import without_wrapper
from nbtrain.models.rollout.rollout import Rollout
from nbtrain.models.rollout.sampling import Sampling
from nbtrain.training.context import Context
from nbtrain.training.evaluation import FORGETTING, Metrics, shown
from nbtrain.training.layout import IGNORED, Batch
from nbtrain.training.losses import TokenScorer, next_token_labels
from nbtrain.training.objective import on_device
from nbtrain.training.reporter import panel_table
from nbtrain.training.tokens import padded

_FILE = "general_replies.json"
_LARGE = 0.5
"""In nats a token. The starting model's replies are then 1.6 times less likely at each token."""
_NEW_TOKENS, _SHOWN, _SCORED_AT_ONCE = 32, 3, 8
Reply = tuple[list[int], list[int]]
"""The tokens of a prompt, and those of the reply to it."""


@dataclass
class Speaker:
    """A language model with the way that it is prompted."""

    model: Any
    tokenizer: Any
    prompt_ids: Callable[[str], list[int]]
    end_ids: Sequence[int]
    limit: int
    """The most tokens that it reads at once."""

    def replies(self, prompts: Sequence[str], *, likeliest: bool = False) -> list[Reply]:
        new = min(_NEW_TOKENS, self.limit // 2)
        asked = [self.prompt_ids(prompt)[-(self.limit - new) :] for prompt in prompts]
        sampling = Sampling(new, self.end_ids, do_sample=not likeliest)
        sampled = Rollout(self.model).sample(asked, sampling, [[number] for number in range(len(asked))])
        return [(prompt, one.tokens) for prompt, one in zip(asked, sampled, strict=True)]

    def texts(self, prompts: Sequence[str]) -> list[str]:
        replies = self.replies(prompts, likeliest=True)
        return [self.tokenizer.decode(tokens, skip_special_tokens=True).strip() for _, tokens in replies]

    def loss(self, replies: Sequence[Reply]) -> float:
        scorer, total = TokenScorer(without_wrapper(self.model)), 0.0
        for start in range(0, len(replies), _SCORED_AT_ONCE):
            batch = on_device(self.batch(replies[start : start + _SCORED_AT_ONCE]), self.model.device)
            labels = batch.pop("labels")
            total -= float(scorer.log_probabilities(self.model, batch, labels)[0].sum())
        return total / sum(len(tokens) for _, tokens in replies)

    def batch(self, replies: Sequence[Reply]) -> Batch:
        ids = torch.from_numpy(padded([[*prompt, *tokens] for prompt, tokens in replies], self.tokenizer.pad_token_id))
        places = torch.arange(ids.shape[1])
        starts, lengths = (torch.tensor([len(reply[side]) for reply in replies])[:, None] for side in (0, 1))
        mask = places < starts + lengths
        labels = next_token_labels(ids, mask & (places >= starts))
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


class Forgetting:
    def __init__(
        self,
        speaker: Speaker,
        context: Context,
        remedy: str,
        *,
        replay: float | None = None,
        earlier: Path | None = None,
    ) -> None:
        """`earlier` is the folder of a stage that tuned the model before, from the start that counts."""
        self._speaker, self._context, self._remedy, self._replay = speaker, context, remedy, replay or 0.0
        self._start: dict[str, Any] | None = read_json((earlier or context.folder) / _FILE)
        self._is_first = earlier is None

    @property
    def longest(self) -> int:
        """Return the most tokens in a replayed row."""
        prompts = max(len(self._speaker.prompt_ids(prompt)) for prompt in REPLAYED) if self._replay else 0
        return min(prompts + _NEW_TOKENS, self._speaker.limit) if prompts else 0

    def evaluate(self, step: int, planned_rows: int) -> Metrics:
        """Return the figure, unless the run began without it. Every rank calls this, and does the same work."""
        speaker = self._speaker
        if step == 0 and self._is_first:
            count = min(math.ceil(planned_rows * self._replay / (1 - self._replay)), len(REPLAYED))
            replies = speaker.replies([*MEASURED, *REPLAYED[:count]])
            measured, replayed = replies[: len(MEASURED)], replies[len(MEASURED) :]
            self._start = {
                "replies": measured,
                "replayed": replayed,
                "loss": speaker.loss(measured),
                "texts": self.texts(),
            }
            if self._context.is_main:
                write_json(self._context.folder / _FILE, self._start, indent=None)
            return {FORGETTING: 0.0}
        return {FORGETTING: speaker.loss(self._start["replies"]) - self._start["loss"]} if self._start else {}

    def texts(self) -> list[str]:
        """Return the model's likeliest replies to the prompts that are shown."""
        is_affordable = affords_views(self._speaker.model, self._context.report, step=1)
        return self._speaker.texts(MEASURED[:_SHOWN]) if is_affordable else []

    def with_replay(self, batch: Batch, salt: Sequence[int]) -> Batch:
        """Add the starting model's replies to a batch that is padded on the right, as their share of its tokens."""
        if not self._start or not (replayed := self._start["replayed"]):
            return batch
        random = np.random.default_rng(salt)
        tokens = int((batch["labels"] != IGNORED).sum()) * self._replay / (1 - self._replay)
        count = int(tokens / np.mean([len(reply) for _, reply in replayed]) + random.random())
        count = min(count, len(batch["labels"]))  # More rows might not fit.
        if not count:
            return batch
        extra = self._speaker.batch([replayed[row] for row in random.integers(len(replayed), size=count)])
        fills = {"input_ids": self._speaker.tokenizer.pad_token_id, "attention_mask": 0, "labels": IGNORED}
        return {
            name: torch.from_numpy(padded([*batch[name].tolist(), *extra[name].tolist()], fill))
            for name, fill in fills.items()
        }

    def show(self, texts: list[str]) -> None:
        """Report the finished model's replies beside the starting model's."""
        if self._start and texts and self._start["texts"]:
            replies = pd.DataFrame({"prompt": MEASURED[:_SHOWN], "before": self._start["texts"], "after": texts})
            self._context.report.results([panel_table("Replies to general prompts", replies)])

    def caveat(self, metrics: Metrics) -> str:
        if not (rise := metrics.get(FORGETTING) or 0) > _LARGE:
            return ""
        return f"It has forgotten much: its loss on general prompts rose by {shown(rise)} nats a token. {self._remedy}"


def replay_remedy(replay: float | None) -> str:
    return f"{'A higher --replay' if replay else '--replay 0.2'} would keep more of what it knew"
