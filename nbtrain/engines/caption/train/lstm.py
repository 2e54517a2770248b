"""Train a captioner with one of our own decoders: build the model, encode the images, and fit."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import set_seed

from nbtrain.core.files import new_folder
from nbtrain.data.findings import Findings
from nbtrain.data.images import data_uri, unreadable
from nbtrain.data.split import Split, sample_positions
from nbtrain.engines.caption.data import choose_vocabulary, without_broken
from nbtrain.engines.caption.describer import OwnDescriber
from nbtrain.engines.caption.features import Images, TimmFeatures
from nbtrain.engines.caption.lstm.captioner import ENCODER, Captioner, Spec
from nbtrain.engines.caption.lstm.encoder import Encoder
from nbtrain.engines.caption.metrics import evaluate_outputs, scorer_of
from nbtrain.engines.caption.options import CaptionOptions
from nbtrain.engines.caption.train.results import Views, finish
from nbtrain.engines.caption.words import END, join_words, split_words
from nbtrain.models.image_features import FeatureCache
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics
from nbtrain.training.fit import fit
from nbtrain.training.layout import IGNORED, Batch
from nbtrain.training.objective import Objective
from nbtrain.training.ranks import join, map_rows
from nbtrain.training.results import record_split
from nbtrain.training.stage import resolve
from nbtrain.training.tokens import Tokens, padded

_EVALUATION_IMAGES = 32
_ENCODER_RATE = 0.1
_EPOCHS, _LEAST_STEPS = 10, 400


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
        """Report captions of one length as the model gets them, with its marks and unknown words."""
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


def train(options: CaptionOptions, split: Split, context: Context) -> Metrics:
    device, findings = join(context), Findings()
    captioner = _captioner(options, split.train, context, findings).to(device)
    context.report.findings(findings)
    captioner.encoder.requires_grad_(options.tune_encoder)
    frozen = None if options.tune_encoder else context.folder / "frozen" / ENCODER
    if frozen and context.is_main and not frozen.exists():
        with new_folder(frozen.parent) as scratch:
            captioner.encoder.save(scratch / ENCODER)
    train, held = _images(split, captioner, options, context)
    if captioner.pooled and not options.model and not context.checkpoints.last():
        chosen_rows = sample_positions(len(train.captioned), 2000 if train.cached else 64, options.seed)
        captioner.decoder.centre(train.features(chosen_rows, captioner))
    captions = int(train.captioned["captions"].map(len).sum())
    record_split(context, captions, held.captioned)

    batch_size = options.batch_size or (64 if train.cached and captions > 5000 else 32)
    epochs = min(max(_EPOCHS, math.ceil(_LEAST_STEPS * batch_size / captions)), 60)
    epochs_or_none = options.epochs or (None if options.max_steps else epochs)
    options = resolve(options, context, batch_size=batch_size, lr=options.lr or 1e-3, epochs=epochs_or_none)
    spec, encoder = captioner.spec, captioner.encoder.spec
    shape = {"embed_size": spec.embed_size, "hidden_size": spec.hidden_size, "image_size": encoder.size}
    names = {"encoder": options.encoder or encoder.architecture} | (
        {} if options.decoder else {"decoder": spec.decoder}
    )
    context.record_choices(shape | names)
    objective = CaptionObjective(captioner, train, held, frozen, options, context)
    with context.report.view("Data"):
        objective.report_batch()
    outcome = fit(objective, options, context, device)
    return finish(outcome, train, held, options.group, context)


def _captioner(options: CaptionOptions, train: pd.DataFrame, context: Context, findings: Findings) -> Captioner:
    assert options.max_length
    set_seed(options.seed)
    lengths = [len(split_words(text)) for several in train["captions"].iloc[:20_000] for text in several]
    max_words = min(int(np.percentile(lengths, 99)) + 2, options.max_length)
    last = context.checkpoints.last()
    if folder := last.path / "models" / "model" if last else options.model and Path(options.model):
        # An earlier train's model is linked in beside the stages, and its class is the user's own.
        is_own = bool(last) or context.folder.parent.parent in folder.parents
        captioner = Captioner.load(folder, is_own or options.trust_remote_code, options.dropout)
        choose_vocabulary(train, options, findings, captioner.vocabulary if options.model else None)
        captioner.spec = dataclasses.replace(captioner.spec, num_beams=options.num_beams, max_words=max_words)
        return captioner
    own_class = options.decoder if isinstance(options.decoder, type) else None
    kind = "own" if own_class else options.decoder or "attention"
    spec = Spec(kind, options.embed_size or 256, options.hidden_size or 512, options.num_beams, max_words)
    vocabulary = choose_vocabulary(train, options, findings)
    return Captioner(
        Encoder.pretrained(options.encoder or "resnet50", options.image_size),
        vocabulary,
        spec,
        own_class,
        options.dropout,
    )


def _images(split: Split, captioner: Captioner, options: CaptionOptions, context: Context) -> tuple[Images, Images]:
    findings, cache = (
        Findings(),
        None
        if options.tune_encoder
        else FeatureCache(context.cache, TimmFeatures(captioner.encoder, captioner.pooled)),
    )

    def images_of(captioned: pd.DataFrame, name: str, cache: FeatureCache | None) -> Images:
        if cache is None:
            context.report.progress("Checking the images")
            return Images(without_broken(captioned, unreadable(captioned["image"].tolist()), name, findings))
        return Images.through(cache, captioned, name, context, findings)

    images = (
        images_of(split.train, "Training", None if options.augment else cache),
        images_of(split.eval, "Evaluation", cache),
    )
    context.report.findings(findings)
    return images
