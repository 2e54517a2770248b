"""Gather captions by image."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data.findings import Findings, count_rows
from nbtrain.data.images import Picture
from nbtrain.data.limits import SENTENCE_CHARACTERS
from nbtrain.data.tables.marks import marked_rows, without
from nbtrain.data.values import as_texts, is_blank
from nbtrain.engines.caption.data.words import split_words


def gather(located: pd.DataFrame, folder: str | None, name: str, findings: Findings) -> pd.DataFrame:
    """A row for each image, under the index of its first caption: `image` (a whole path, or bytes) and `captions`.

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


def key_of(picture: Picture) -> bytes:
    """Changes whenever the image may have."""
    if isinstance(picture, str):
        try:
            status = Path(picture).stat()
            picture = os.fsencode(f"{picture} {status.st_size} {status.st_mtime_ns}")
        except OSError:
            picture = os.fsencode(picture)
    return hashlib.blake2b(picture, digest_size=16).digest()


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
