"""Tuning a vision-language model as an objective for the training loop. A row is an image with its captions."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtrain.engines.caption.data.grouping import prompts_of
from nbtrain.engines.caption.evaluation import evaluate_outputs, scorer_of
from nbtrain.engines.caption.model.images import Images
from nbtrain.engines.caption.model.pretrained import PretrainedCaptioner
from nbtrain.engines.caption.options import CaptionOptions
from nbtrain.engines.caption.views import Views
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation
from nbtrain.training.layout import Batch
from nbtrain.training.objective import Objective
from nbtrain.training.ranks import map_rows


class PretrainedObjective(Objective):
    evaluation_effort = 2.0

    def __init__(
        self, captioner: PretrainedCaptioner, train: Images, held: Images, options: CaptionOptions, context: Context
    ) -> None:
        assert options.best_by
        self.captioner, self.model, self.train, self.held = captioner, captioner.model, train, held
        self.options, self.context, self.best_by, self.eval_rows = (
            options,
            context,
            options.best_by,
            len(held.captioned),
        )
        self.prompts, self._held_prompts = (prompts_of(one.captioned, captioner.spec.prompt) for one in (train, held))
        self.captions, self._references = (
            [
                [captioner.prompter.caption_ids(text, options.max_length) for text in several]
                for several in one.captioned["captions"]
            ]
            for one in (train, held)
        )
        self.lengths = np.array([sum(map(len, several)) for several in self.captions])
        self._scorer, self._views = scorer_of(held.captioned), Views(captioner, held, options.seed, context.report)

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        arguments = _each_caption(rows, self.prompts, self.captions)
        return self.captioner.batch(self.train.cached_features(rows), *arguments), float(self.lengths[rows].sum())

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.captioner.summed_loss(model, batch, self.options.label_smoothing or 0.0)

    def evaluate(self, step: int) -> Evaluation:
        batches = np.array_split(np.arange(self.eval_rows), -(-self.eval_rows // (4 * (self.options.batch_size or 1))))
        captions, losses, vectors = zip(*map_rows(batches, self._evaluate_images, self.context), strict=True)
        evaluation = evaluate_outputs(self.held.captioned, self._scorer, captions)
        evaluation.metrics["loss"] = sum(losses) / sum(len(ids) for several in self._references for ids in several)
        if self.context.is_main:
            self._views.show(step, self.state, evaluation, vectors)
        return evaluation

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        self.captioner.save(models / "model", weights)

    def _evaluate_images(self, rows: np.ndarray) -> list[tuple[str, float, np.ndarray]]:
        captioner, features = self.captioner, self.held.cached_features(rows)
        arguments = _each_caption(rows, self._held_prompts, self._references)
        with self.autocast():
            losses = np.bincount(arguments[0], -captioner.log_probabilities(features, *arguments).sum(1).numpy())
        captions = captioner.write(features, [self._held_prompts[row] for row in rows], captioner.decoding())
        return list(zip(captions, losses.tolist(), features.float().mean(1).numpy(), strict=True))


def _each_caption(
    rows: np.ndarray, prompts: list[str], captions: list[list[list[int]]]
) -> tuple[list[int], list[str], list[list[int]]]:
    images = [image for image, row in enumerate(rows) for _ in captions[row]]
    return images, [prompts[rows[image]] for image in images], [ids for row in rows for ids in captions[row]]
