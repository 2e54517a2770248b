"""Split by image, and describe the words."""

import dataclasses
import hashlib
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.data.findings import EXAMPLES, Example, Findings
from nbtrain.data.sources import Source
from nbtrain.data.split import Keys, Split, sample_positions, split_rows
from nbtrain.data.tables.table import Table
from nbtrain.engines.caption.data.grouping import gather, label_of
from nbtrain.engines.caption.data.words import UNKNOWN, Vocabulary, split_words
from nbtrain.engines.caption.options import CaptionOptions
from nbtrain.engines.examples import with_target
from nbtrain.training.metrics import histogram

_THRESHOLD = 5


def captions_by_image(source: Source, folder: str | None, findings: Findings) -> pd.DataFrame:
    """`source` must have been through the engine's `check`."""
    assert source.frame is not None
    return gather(source.frame, folder, source.name, findings)


def prepare(options: CaptionOptions, findings: Findings) -> Split:
    """Split the rows, of which there is one for each image, or for each prompt on one."""
    captioned = captions_by_image(options.data, options.images, findings)
    settings = options.split_settings
    if is_asked := "prompt" in captioned:  # --limit counts images.
        numbers, images = pd.factorize(captioned["image"].to_numpy())
        captioned = captioned[np.isin(numbers, sample_positions(len(images), options.limit, options.seed))]
        settings = dataclasses.replace(settings, limit=None)
    held = captions_by_image(options.eval, options.eval_images, findings) if isinstance(options.eval, Source) else None

    def keys(frame: pd.DataFrame) -> Keys:
        return Keys([_image_key(image, options.images) for image in frame["image"]])

    split = split_rows(Table(options.data.name, captioned), held, keys, settings, findings)
    if len(split.eval) < 10:
        few = counted(len(split.eval), "question" if is_asked else "image")
        findings.warnings.append(f"CIDEr means little on {few}. Give more to --eval.")
    findings.train_rows = int(split.train["captions"].map(len).sum())
    return split


def _image_key(image: str | bytes, folder: str | None) -> str:
    """Name an image in a way that stays when its project is moved, and that tells a.jpg from A.jpg."""
    name = image if isinstance(image, bytes) else os.fsencode(image.removeprefix(f"{folder}/"))
    return hashlib.sha256(name).hexdigest()


def choose_vocabulary(
    train: pd.DataFrame, options: CaptionOptions, findings: Findings, given: Vocabulary | None = None
) -> Vocabulary:
    captions = [split_words(text) for several in train["captions"] for text in several]
    counts, threshold = Counter(word for words in captions for word in words), options.vocab_threshold or _THRESHOLD
    vocabulary = given or (
        Vocabulary.load(options.vocab.paths[0]) if options.vocab else Vocabulary.of(counts, threshold)
    )
    lower = f"--vocab-threshold {1 if threshold <= 2 else 2}"
    if len(vocabulary) <= UNKNOWN + 1:
        raise InputError(f"No word occurs {threshold} times in the training captions. Give {lower}.")
    unknown = (
        sum(
            count
            for count, number in zip(counts.values(), vocabulary.ids(list(counts)), strict=True)
            if number == UNKNOWN
        )
        / counts.total()
    )
    message = f"The vocabulary has {len(vocabulary):,} words, and misses {unknown:.1%} of the training text."
    if unknown > 0.15:
        findings.warnings.append(message + ("" if given or options.vocab else f" {lower} would keep more."))
    else:
        findings.notes.append(message)
    assert options.max_length
    lengths, sizes = np.array([len(words) for words in captions]), np.array(list(counts.values()))
    if cut := int((lengths > options.max_length).sum()):
        message = (
            f"Cut {counted(cut, 'caption')} to {options.max_length} words. --max-length {lengths.max()} keeps all."
        )
        (findings.warnings if cut > len(lengths) / 5 else findings.notes).append(message)
    findings.tables["Words in a caption"] = histogram(lengths, "words", "captions")
    thresholds = sorted({1, 2, 3, 5, 10, 20, threshold})
    findings.tables["Vocabulary by threshold"] = pd.DataFrame(
        {"threshold": thresholds, "words": [UNKNOWN + 1 + int((sizes >= least).sum()) for least in thresholds]}
    )
    findings.marked = examples(train, vocabulary, options)
    return vocabulary


def prompted_examples(train: pd.DataFrame, prompt: str | None) -> list[Example]:
    """Without the model's template, which the Data tab adds."""
    head = train[:EXAMPLES]
    return [
        with_target(
            f"{Path(label_of(row['image'], index)).name} {row.get('prompt', prompt) or ''}".strip(), row["captions"][0]
        )
        for index, row in head.iterrows()
    ]


def examples(train: pd.DataFrame, vocabulary: Vocabulary | None, options: CaptionOptions) -> list[Example]:
    """Without a vocabulary, as before an earlier run has been opened, every word counts as known."""
    head = train[:EXAMPLES]
    names = [Path(label_of(image, index)).name for index, image in head["image"].items()]
    texts = [several[0] for several in head["captions"]]
    known = vocabulary or Vocabulary(word for text in texts for word in split_words(text))
    return [
        with_target(
            name, " ".join(known.words[number] for number in known.encode(text, options.max_length or len(text)))
        )
        for name, text in zip(names, texts, strict=True)
    ]
