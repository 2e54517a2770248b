"""Karpathy's files of captions, which hold their own splits."""

from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError

FIELDS = tuple(
    f"images.{name}"
    for name in ("filepath", "filename", "cocoid", "imgid", "split", "sentences.raw", "sentences.tokens")
)
_SPLITS = {"train": ("train", "restval"), "eval": ("val",), "test": ("test",)}


def read_karpathy(document: dict[str, Any], path: Path, role: str) -> pd.DataFrame:
    try:
        rows = [
            (
                str(Path(image.get("filepath", ""), image["filename"])),
                sentence.get("raw") or " ".join(sentence["tokens"]),
                image.get("cocoid", image.get("imgid")),
            )
            for image in document["images"]
            if image.get("split", "train") in _SPLITS[role]
            for sentence in image["sentences"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a Karpathy file ({error}). Each image needs filename and sentences.") from None
    return pd.DataFrame(rows, columns=["image", "caption", "image_id"], dtype=object)
