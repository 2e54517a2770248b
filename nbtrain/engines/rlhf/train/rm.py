"""The reward model: a scalar at a dialogue's last token, trained to be higher for the better reply."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtrain.engines.rlhf.data.dialogue import Dialogue
from nbtrain.engines.rlhf.model import sum_by_reply, token_values
from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.engines.rlhf.setup import Setup, load_scorer, save
from nbtrain.engines.rlhf.stages import RM
from nbtrain.engines.rlhf.train.pairs import PairObjective, Pairs
from nbtrain.models.tokenizers import length_limit, load_tokenizer
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics
from nbtrain.training.layout import AS_THEY_COME, IGNORED, Batch, Layout
from nbtrain.training.reporter import panel_table

# The loss sees only differences. This keeps the scores themselves near zero, where PPO clips them.
_CENTRING = 0.01
_HAS_FAST_HEAD = "fast_head"
_HEAD_SPEED, _HEAD_STEP = 100.0, 0.5
"""The head learns so much faster than the body, as long as a step moves a score by no more than about this."""


def train(options: RlhfOptions, context: Context) -> Metrics:
    return RewardObjective(Setup(options, context, RM)).run()


class RewardObjective(PairObjective):
    def __init__(self, setup: Setup) -> None:
        backbone = setup.options.rm_model
        model = setup.trainable(load_scorer, "reward", backbone or setup.start)
        self.dialogue = (
            Dialogue(load_tokenizer(backbone, setup.trust), setup.dialogue.markers) if backbone else setup.dialogue
        )
        most = length_limit(model.config, self.dialogue.tokenizer) if backbone else setup.most
        prompt_most = most * 3 // 4 if backbone else setup.prompt_most
        self.dialogue.limits = [prompt_most, most]
        super().__init__(
            setup,
            model,
            lambda dialogues: [row.fitted(prompt_most, most) for row in self.dialogue.encode(dialogues)],
            self.dialogue.tokenizer.pad_token_id,
        )
        # A checkpoint's optimiser fits only the groups that its stage began with.
        if not setup.context.checkpoints.last() or (setup.context.folder / _HAS_FAST_HEAD).exists():
            (setup.context.folder / _HAS_FAST_HEAD).touch()
            self._speed_up_head()

    def _speed_up_head(self) -> None:
        """The head starts at zero, and until it has grown the body gets no gradient."""
        heads = [layer for layer in self.model.modules() if getattr(layer, "out_features", None) == 1]
        speed = min(_HEAD_SPEED, _HEAD_STEP / heads[-1].in_features / (self._resolved().lr or 1))
        self.lr_groups = (([weight for layer in heads for weight in layer.parameters()], max(speed, 1.0)),)

    def batch_of(self, pairs: Pairs, rows: np.ndarray, layout: Layout = AS_THEY_COME) -> Batch:
        batch = pairs.batch(rows, layout)
        return layout.with_places(batch | {"labels": torch.where(batch["is_last"], 0, IGNORED)})

    def scores(self, model: Any, batch: Batch) -> torch.Tensor:
        return sum_by_reply(token_values(model, batch).where(batch["is_last"], 0), batch)

    def pair_losses(self, better: torch.Tensor, worse: torch.Tensor) -> torch.Tensor:
        return super().pair_losses(better, worse) + _CENTRING * (better + worse) ** 2

    def untrained(self) -> bool:
        return bool(getattr(self.model, "new_modules", None))

    def evaluate(self, step: int) -> Evaluation:
        evaluation = super().evaluate(step)
        if step and evaluation.predictions is not None:
            worst = evaluation.predictions.sort_values("score").head(8)[["prompt", "chosen", "rejected", "score"]]
            self.setup.context.report.samples(step, [panel_table("Pairs that the reward model gets most wrong", worst)])
        return evaluation

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        save(self.model, self.dialogue, models / "reward", "scorer", weights)
