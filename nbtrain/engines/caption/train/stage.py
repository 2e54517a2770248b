"""The train stage of our own decoders: build the model, encode the images, fit, and leave the result."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import pandas as pd
from transformers import set_seed

from nbtrain.core.files import new_folder
from nbtrain.data.findings import Findings
from nbtrain.data.images import unreadable
from nbtrain.data.split import Split, sample_positions
from nbtrain.engines.caption.data.grouping import without_broken
from nbtrain.engines.caption.data.splits import choose_vocabulary
from nbtrain.engines.caption.data.words import split_words
from nbtrain.engines.caption.model.captioner import ENCODER, Captioner, Spec
from nbtrain.engines.caption.model.encoder import Encoder
from nbtrain.engines.caption.model.features import FeatureCache, TimmFeatures
from nbtrain.engines.caption.model.images import Images
from nbtrain.engines.caption.options import CaptionOptions
from nbtrain.engines.caption.spec import PRETRAINED
from nbtrain.engines.caption.train import pretrained
from nbtrain.engines.caption.train.objective import CaptionObjective
from nbtrain.engines.caption.train.results import finish
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Metrics
from nbtrain.training.fit import fit
from nbtrain.training.ranks import join
from nbtrain.training.results import record_split
from nbtrain.training.stage import resolve

_EPOCHS, _LEAST_STEPS = 10, 400


def train(options: CaptionOptions, split: Split, context: Context) -> Metrics:
    return (pretrained.run if options.decoder == PRETRAINED else _train_own)(options, split, context)


def _train_own(options: CaptionOptions, split: Split, context: Context) -> Metrics:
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
    return finish(outcome, train, held, context)


def _captioner(options: CaptionOptions, train: pd.DataFrame, context: Context, findings: Findings) -> Captioner:
    assert options.max_length
    set_seed(options.seed)
    lengths = [len(split_words(text)) for several in train["captions"].iloc[:20_000] for text in several]
    max_words = min(int(np.percentile(lengths, 99)) + 2, options.max_length)
    last = context.checkpoints.last()
    if folder := last.path / "models" / "model" if last else options.model and Path(options.model):
        # An earlier run's model is linked in beside the stages, and its class is the user's own.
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
        return cache.images(captioned, name, context, findings)

    images = (
        images_of(split.train, "Training", None if options.augment else cache),
        images_of(split.eval, "Evaluation", cache),
    )
    context.report.findings(findings)
    return images
