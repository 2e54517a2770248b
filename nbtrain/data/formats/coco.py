"""COCO's captions files."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError

FIELDS = ("images.id", "images.file_name", "annotations.image_id", "annotations.caption")


def read_coco(document: dict[str, Any], path: Path) -> pd.DataFrame:
    try:
        from pycocotools.coco import COCO
    except ImportError:
        raise InputError(
            'Reading COCO files needs pycocotools. In nbtrain\'s source folder: pip install ".[caption]"'
        ) from None
    coco = COCO()
    coco.dataset = {"images": document["images"], "annotations": document["annotations"]}
    try:
        # Its index wants an id on each annotation, which files made by hand often lack.
        coco.dataset["annotations"] = [note | {"id": number} for number, note in enumerate(document["annotations"])]
        with redirect_stdout(io.StringIO()):
            coco.createIndex()
        by_text = {str(number): image for number, image in coco.imgs.items()}
        rows = [
            (
                image["file_name"] if (image := by_text.get(str(number))) else None,
                note["caption"],
                image["id"] if image else number,
            )
            for number, notes in coco.imgToAnns.items()
            for note in notes
        ]
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not a COCO captions file ({error} is missing or malformed). "
            "Its images need id and file_name, and its annotations image_id and caption."
        ) from None
    return pd.DataFrame(rows, columns=["image", "caption", "image_id"], dtype=object)
