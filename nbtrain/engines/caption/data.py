"""Gather captions by image or by prompt, split them, and describe their words."""

import dataclasses
import hashlib
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data.columns import Table, find_column, marked_rows, match_column, quoted, without
from nbtrain.data.findings import EXAMPLES, Example, Findings, count_rows, histogram
from nbtrain.data.images import Picture
from nbtrain.data.joining import prompt_columns, with_joined
from nbtrain.data.limits import SENTENCE_CHARACTERS
from nbtrain.data.sources import Source
from nbtrain.data.split import Keys, Split, sample_positions, split_rows, units_of
from nbtrain.data.values import as_texts, is_blank
from nbtrain.engines.base import with_target
from nbtrain.engines.caption.options import CaptionOptions
from nbtrain.engines.caption.readers import FIRST_PROMPT, PROMPT_NAMES, Captions
from nbtrain.engines.caption.words import UNKNOWN, Vocabulary, split_words

_SHORT_WORDS = 3
_THRESHOLD = 5


def gather(located: pd.DataFrame, folder: str | None, name: str, findings: Findings) -> pd.DataFrame:
    """Return a row for each image, under the index of its first caption: `image` (a whole path, or bytes) and
    `captions`.

    With a column `prompt`, an image has a row for each of its prompts.
    """
    texts = [
        "" if gone else text[:SENTENCE_CHARACTERS]
        for text, gone in zip(as_texts(located["caption"]), is_blank(located["caption"]), strict=True)
    ]
    empty = np.array([not split_words(text) for text in texts])
    missing = (located["bytes"] < 0).to_numpy()
    reasons = {"with no image": missing} | marked_rows(located, ["caption"]) | {"with no words": empty}
    usable, dropped = without(located, reasons)
    count_rows(findings, name, len(located), dropped)
    if len(lost := located["image"][missing].dropna().unique()):
        findings.notes.append(f"{name}: {counted(len(lost), 'image')} not found in {folder}: {listing(lost, 20)}.")
    kept = located.assign(caption=texts)[usable]
    if kept.empty:
        raise InputError(f"{name} has no image with a caption. Check --image and --text.")
    numbers = pd.factorize(kept["image"].to_numpy())[0]
    if "prompt" in kept:
        numbers = pd.factorize(numbers * len(kept) + pd.factorize(kept["prompt"])[0])[0]
    captioned = kept[~pd.Series(numbers).duplicated().to_numpy()].drop(columns=["caption", "bytes"])
    captions: list[list[str]] = [[] for _ in range(len(captioned))]
    for number, text in zip(numbers, kept["caption"], strict=True):
        captions[number].append(" ".join(text.split()))
    paths = [
        os.path.normpath(Path(folder or "", image)) if isinstance(image, str) else image for image in captioned["image"]
    ]
    return captioned.assign(
        image=pd.Series(paths, dtype=object).to_numpy(), captions=pd.Series(captions, dtype=object).to_numpy()
    )


def prompts_of(captioned: pd.DataFrame, for_all: str | None) -> list[str]:
    return captioned["prompt"].tolist() if for_all is None else [for_all] * len(captioned)


def label_of(picture: Picture, index: object) -> str:
    return picture if isinstance(picture, str) else f"row {index}"


def without_broken(captioned: pd.DataFrame, problems: dict[int, str], name: str, findings: Findings) -> pd.DataFrame:
    """`problems` are by position."""
    if not problems:
        return captioned
    told = [
        f"{label_of(captioned['image'].iloc[row], captioned.index[row])} {problem}"
        for row, problem in sorted(problems.items())
    ]
    if len(problems) > len(captioned) / 2:
        raise InputError(f"{name}: {len(problems):,} of its {len(captioned):,} images cannot be used. {told[0]}.")
    findings.warnings.append(f"{name}: skipped {counted(len(problems), 'broken image')}: {listing(told, 10)}.")
    return captioned[~np.isin(np.arange(len(captioned)), list(problems))]


def with_prompts(
    frame: pd.DataFrame, captions: Captions, options: CaptionOptions, chosen: str | None, *, is_first: bool
) -> tuple[pd.DataFrame, str | None]:
    """Return the frame with `prompt`, and the user's name for that column.

    Later sources follow what the first `chose`.
    """
    column = options.prompt_column if is_first else chosen
    if column is None and is_first and options.prompt is None:
        found = [name for wanted in (*PROMPT_NAMES, FIRST_PROMPT) if (name := match_column(frame, wanted))]
        if len(found) > 1:
            raise InputError(
                f"{captions.name} has the columns {listing(found)}. Say which holds the prompts, as in "
                f"--prompt-column {quoted(found[0])}, or give one --prompt for all images."
            )
        column = next(iter(found), None)
        if column and column != FIRST_PROMPT:
            unread = [name for name in frame.columns if name in captions.unused and name != column]
            column = ",".join(prompt_columns(Table(captions.name, frame), column, unread, "--prompt-column"))
    if column is None:
        return frame, None
    if captions.columns and captions.columns[1].casefold() == column.casefold():
        raise InputError(f"{column} cannot hold both the prompts and the answers. Name the answers with --text.")
    return frame.assign(prompt=read_prompts(Table(captions.name, frame), column)), column


def read_prompts(table: Table, column: str) -> list[str]:
    """A run's own rows have them under `prompt`."""
    if any(match_column(table.frame, part) for part in column.split(",") if part != "prompt"):
        table = with_joined(table, column, "--prompt-column")[0]
    name = match_column(table.frame, column) or match_column(table.frame, "prompt")
    cells = table.frame[name or find_column(table, column, "--prompt-column")]
    if (blank := is_blank(cells)).any():
        raise InputError(
            f"{table.name} has no {column} in the rows {listing(cells.index[blank].unique())}. "
            "Fill them in or drop them."
        )
    return [text.strip() for text in as_texts(cells)]


def are_short_answers(captions: pd.Series) -> bool:
    """Say whether exact match is the measure for them."""
    return bool(pd.Series([len(text.split()) for text in as_texts(captions[:5000])]).median() <= _SHORT_WORDS)


def captions_by_image(source: Source, folder: str | None, findings: Findings) -> pd.DataFrame:
    """`source` must have been through the engine's `check`."""
    assert source.frame is not None
    return gather(source.frame, folder, source.name, findings)


def prepare(options: CaptionOptions, findings: Findings) -> Split:
    """Split the rows, of which there is one for each image, or for each prompt on one."""
    captioned = captions_by_image(options.data, options.images, findings)
    settings = options.split_settings
    if settings.begun.train_rows:  # It counts captions, and the split counts rows.
        has_all = (
            settings.begun.train_rows
            == captioned["captions"].map(len)[~captioned.index.isin(_begun_held(options))].sum()
        )
        settings = dataclasses.replace(settings, keep_overlap=settings.keep_overlap or bool(has_all))
    if is_asked := "prompt" in captioned:  # --limit counts images.
        numbers, images = pd.factorize(captioned["image"].to_numpy())
        captioned = captioned[np.isin(numbers, sample_positions(len(images), options.limit, options.seed))]
        settings = dataclasses.replace(settings, limit=None)
    held = captions_by_image(options.eval, options.eval_images, findings) if isinstance(options.eval, Source) else None
    tested = captions_by_image(options.test, options.test_images, findings) if options.test else None

    def keys(frame: pd.DataFrame) -> Keys:
        return Keys([_image_key(image, options.images) for image in frame["image"]])

    split = split_rows(Table(options.data.name, captioned), held, tested, keys, settings, findings)
    if len(split.eval) < 10:
        few = counted(len(split.eval), "question" if is_asked else "image")
        findings.warnings.append(f"CIDEr means little on {few}. Give more to --eval.")
    findings.train_rows = int(split.train["captions"].map(len).sum())
    return split


def _begun_held(options: CaptionOptions) -> pd.Index:
    """Return the rows of DATA that a stage held out when it began."""
    held = options.begun.held
    return pd.Index([]) if held is None or isinstance(options.eval, Source) else held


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
    """Return the first rows without the model's template, which the Data tab adds."""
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


def image_units(captioned: pd.DataFrame, group: str | None) -> np.ndarray | None:
    """Number the rows so that the questions on one image, and the images of one group, share a number."""
    return units_of(captioned, Keys([_image_key(image, None) for image in captioned["image"]]), group)
