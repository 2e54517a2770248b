"""Captioning as an objective for the training loop."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.data.images import data_uri
from nbtrain.data.split import sample_positions
from nbtrain.engines.caption.data.words import END, join_words, split_words
from nbtrain.engines.caption.evaluation import evaluate_outputs, scorer_of
from nbtrain.engines.caption.model.captioner import Captioner
from nbtrain.engines.caption.model.images import Images
from nbtrain.engines.caption.model.interface import OwnDescriber
from nbtrain.engines.caption.options import CaptionOptions
from nbtrain.engines.caption.views import Views
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation
from nbtrain.training.layout import IGNORED, Batch
from nbtrain.training.objective import Objective
from nbtrain.training.ranks import map_rows
from nbtrain.training.tokens import Tokens, padded

_EVALUATION_IMAGES = 32
_ENCODER_RATE = 0.1


class CaptionObjective(Objective):
    evaluation_effort = 4.0

    def __init__(
        self,
        captioner: Captioner,
        train: Images,
        held: Images,
        frozen: Path | None,
        options: CaptionOptions,
        context: Context,
    ) -> None:
        assert options.best_by
        self.model, self.train, self.held, self.options, self.context = captioner, train, held, options, context
        self._frozen, self.best_by, self.eval_rows = frozen, options.best_by, len(held.captioned)
        texts = (text for several in train.captioned["captions"] for text in several)
        self._captions = Tokens.of(
            {"input_ids": [[*captioner.vocabulary.ids(split_words(text)[: options.max_length]), END] for text in texts]}
        )
        self._image_of = np.repeat(np.arange(len(train.captioned)), train.captioned["captions"].map(len))
        self.lengths, self._scorer = self._captions.lengths, scorer_of(held.captioned)
        self.lr_groups = ((list(captioner.encoder.parameters()), _ENCODER_RATE),)
        # An encoder's batch norm has side effects, and nothing is known of a user's own decoder.
        if train.cached and captioner.spec.decoder != "own":
            self.fast_paths = frozenset({"graphs"})
        self._views = Views(OwnDescriber(captioner), held, options.seed, context.report)

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        images, encoder = self._image_of[rows], self.model.encoder
        if self.train.cached:
            seen = {"features": self.train.features(images, self.model)}
        else:
            seen = {"pixels": encoder.pixels(self.train.load(images, encoder.spec.size), augment=self.options.augment)}
        width = self.layout.size(int(self.lengths[rows].max()), (self.options.max_length or 0) + 1)
        labels = torch.from_numpy(padded([self._captions.row(row) for row in rows], IGNORED, width=width))
        return seen | {"labels": labels}, float(self.lengths[rows].sum())

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return model(batch, self.options.label_smoothing, self.options.attention_penalty).sum()

    def evaluate(self, step: int) -> Evaluation:
        batches = np.array_split(np.arange(self.eval_rows), -(-self.eval_rows // _EVALUATION_IMAGES))
        captions, losses, vectors = zip(*map_rows(batches, self._evaluate_images, self.context), strict=True)
        evaluation = evaluate_outputs(self.held.captioned, self._scorer, captions)
        words = sum(len(reference) + 1 for several in self._scorer.references for reference in several)
        evaluation.metrics["loss"] = sum(losses) / words
        if self.context.is_main:
            self._views.show(step, self.state, evaluation, vectors)
        return evaluation

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        self.model.save(models / "model", self._frozen)

    def report_batch(self) -> None:
        """Captions of one length as the model gets them, with its marks and unknown words."""
        alike = np.flatnonzero(self.lengths == np.bincount(self.lengths).argmax())
        rows, words = alike[sample_positions(len(alike), 4, 0)], self.model.vocabulary.words
        encoder = self.model.encoder
        crop = encoder.random_crop if self.options.augment else encoder.crop
        table = {
            "image": [
                {"image": data_uri(crop(image), 160)}
                for image in self.train.load(self._image_of[rows], encoder.spec.size)
            ],
            "words": [" ".join([words[0], *(words[number] for number in self._captions.row(row))]) for row in rows],
        }
        self.context.report.table("Part of a batch", pd.DataFrame(table), style="gallery")

    def _evaluate_images(self, rows: np.ndarray) -> list[tuple[str, float, np.ndarray]]:
        model, references = self.model, [self._scorer.references[row] for row in rows]
        features = self.held.features(rows, model).to(model.device).float()
        owners = torch.from_numpy(np.repeat(np.arange(len(rows)), list(map(len, references)))).to(model.device)
        labels = model.labels([words for several in references for words in several]).to(model.device)
        with self.autocast():
            each = model({"features": features[owners], "labels": labels})
        losses = each.new_zeros(len(rows)).index_add_(0, owners, each)
        first = next((part for part in model.decoder.start(features) if part.ndim == 2), features.mean(1))
        captions = [join_words(words) for words, _ in model.write(features, model.decoding())]
        return list(zip(captions, losses.tolist(), first.float().cpu().numpy(), strict=True))
