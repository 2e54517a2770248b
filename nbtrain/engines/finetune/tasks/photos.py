"""--image: a class, labels or a number for a photo."""

from __future__ import annotations

import dataclasses
import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from nbtrain.core.errors import listing
from nbtrain.core.files import read_json
from nbtrain.data.columns import Table, match_column
from nbtrain.data.findings import Example, Findings
from nbtrain.data.image_copies import fingerprints, image_families, miniatures
from nbtrain.data.image_files import find_images, image_column, relocated
from nbtrain.data.images import BadImage, as_picture, content_key, thumbnails
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import Keys
from nbtrain.data.values import is_missing
from nbtrain.engines.finetune.tasks.base import has_head
from nbtrain.engines.finetune.tasks.classify import Classify
from nbtrain.engines.finetune.tasks.multilabel import Multilabel
from nbtrain.engines.finetune.tasks.regress import Regress
from nbtrain.engines.finetune.tasks.whole_text import WholeText
from nbtrain.export.exporter import Trial, sampled

if TYPE_CHECKING:
    pass

_HEADS = "nbtrain.engines.finetune.heads.photos"
_CHECKED_PHOTOS = 50


@dataclass(frozen=True, kw_only=True)
class OfPhotos(WholeText):
    """Its one column of `text` holds whole paths, or the files' bytes."""

    architecture, model_kind, hub_task = "ForImageClassification", "IMAGE_CLASSIFICATION", "image-classification"
    input_name, most_shown = "image", 500

    image: bool = True

    @classmethod
    def of_foreign(cls, name: str, config: Any) -> Self | None:
        if has_head(config, cls.architecture):
            task = super().of_foreign(name, config)
            return task and dataclasses.replace(task, text=["image"])
        return None

    @classmethod
    def load_processor(cls, name: str, trust_remote_code: bool) -> Any:
        from nbtrain.models.tokenizers import load_image_processor

        return load_image_processor(name, trust_remote_code)

    def length_limit(self, config: Any, processor: Any) -> int:
        return self.max_length

    def located(self, table: Table, source: Source, hints: ReadHints) -> Table:
        return with_whole_paths(table, self.text[0], source, hints.images, role="test")

    def conformed(self, table: Table) -> Table:
        """A folder's table has an image and a label, whatever the training data called those."""
        frame = table.frame
        if match_column(frame, self.text[0]) or frame.shape[1] == 1 or all(map(str.isdigit, frame.columns)):
            names = {}
        else:
            names = {image_column(table, None): self.text[0]}
        if self.label and self.label not in frame and list(frame.columns) == ["image", "label"]:
            names["label"] = self.label
        return dataclasses.replace(table, frame=frame.rename(columns=names)) if names else table

    def input_table(self, source: Source, hints: ReadHints) -> Table:
        table = super().input_table(source, hints)
        frame = table.frame.set_axis(self.text, axis=1) if table.frame.shape[1] == 1 else table.frame
        return self.conformed(dataclasses.replace(table, frame=frame))

    def input_columns(self, frame: pd.DataFrame) -> tuple[list[str], list[str]]:
        return self.text, self.columns or self.text

    def unusable(self, frame: pd.DataFrame, source: str, findings: Findings) -> dict[str, np.ndarray]:
        reasons, cells = super().unusable(frame, source, findings), frame[self.text[0]]
        problems = np.array([problem.partition(" (")[0] for problem in self.problems(frame)], dtype=object)
        for problem in sorted(set(problems) - {""}):
            names = [Path(cell).name for cell in cells[problems == problem] if isinstance(cell, str)]
            reasons[f"whose image {problem}{f': {listing(names, 5)}' * bool(names)}"] = problems == problem
        return reasons

    def problems(self, frame: pd.DataFrame) -> list[str]:
        """Return what is wrong with each row's image, or an empty text."""
        cells = frame[self.text[0]]
        found = miniatures(cells.astype(object).mask(is_missing(cells), "").tolist())
        return [str(one) if isinstance(one, BadImage) else "" for one in found]

    def inputs_of(self, frame: pd.DataFrame) -> list[str]:
        return fingerprints(frame[self.text[0]].tolist())

    def keys(self, frame: pd.DataFrame) -> Keys:
        return dataclasses.replace(super().keys(frame), near=image_families)

    def helpful_columns(self, rows: Table, unread: list[str]) -> list[str]:
        return []

    def identities(self, frame: pd.DataFrame) -> pd.DataFrame | None:
        return frame.assign(**{self.text[0]: list(map(content_key, frame[self.text[0]].astype(object).fillna("")))})

    def input_names(self, rows: pd.DataFrame) -> list[str]:
        cells = rows[self.text[0]].items()
        return ["/".join(Path(cell).parts[-2:]) if isinstance(cell, str) else f"row {index}" for index, cell in cells]

    def plain_texts(self, rows: pd.DataFrame) -> list[list[str]]:
        return [self.input_names(rows)]

    def examples(self, tokenizer: Any, rows: pd.DataFrame) -> list[Example]:
        return self.plain_examples(rows)

    def thumbnails(self, rows: pd.DataFrame, side: int) -> list[str] | None:
        return thumbnails(rows[self.text[0]].tolist(), side)

    def shown_inputs(self, rows: pd.DataFrame, size: int) -> list[list[Any]]:
        return [[name] for name in self.input_names(rows)]

    def trial(self, rows: pd.DataFrame, most: int | None, longest: int) -> Trial:
        rows = sampled(rows[[not problem for problem in self.problems(rows)]], most or _CHECKED_PHOTOS)
        return Trial([io.BytesIO(one) if isinstance(one, bytes) else one for one in rows[self.text[0]]], rows)

    def asked(self, inputs: list[Any]) -> pd.DataFrame:
        return super().asked([one.getvalue() if isinstance(one, io.BytesIO) else one for one in inputs])

    def blanks(self, export: Path) -> dict[str, Any]:
        settings = read_json(export / "preprocessor_config.json", {})
        sizes = [settings.get("size", {}).get(side) for side in ("width", "height")]
        own = {"SIZE": tuple(sizes), "MEAN": settings.get("image_mean"), "DEVIATION": settings.get("image_std")}
        return super().blanks(export) | own | {"GIVES_LOGITS": True, "OF_TEXTS": False, "OF_PHOTOS": True}

    def card_packages(self, format: str) -> tuple[str, ...]:
        return (
            ("onnxruntime", "pillow") if format == "onnx" else (*super().card_packages(format), "torchvision", "pillow")
        )

    @property
    def card_example(self) -> Any:
        return "photo.jpg"


def with_whole_paths(table: Table, column: str, source: Source, folder: str | None, *, role: str = "train") -> Table:
    """Return the table with each image as a whole path or as bytes. Held-out data's own folder is tried first."""
    cells = relocated(table.as_written([column])[[column]], {"images": folder}, column)[column]
    pictures = [None if gone else as_picture(cell) for cell, gone in zip(cells, is_missing(cells), strict=True)]
    own = [source.paths[0].parent] if source.paths else []
    places = [*map(Path, filter(None, [folder])), *own, Path.cwd(), *(place.parent for place in own)]
    found, start = find_images(table.name, pictures, [*own, *places] if role != "train" else places, "--images", role)
    whole = [os.path.normpath(Path(start or "", one)) if isinstance(one, str) else one for one, _ in found]
    frame = table.frame.assign(**{column: pd.Series(whole, dtype=object).array})
    written = {name: cells for name, cells in table.written.items() if name != column}
    return dataclasses.replace(table, frame=frame, written=written)


@dataclass(frozen=True, kw_only=True)
class ClassifyPhotos(OfPhotos, Classify):
    head = f"{_HEADS}:ClassifyOfPhotos"

    @classmethod
    def of_foreign(cls, name: str, config: Any) -> Self | None:
        """A backbone has no classes, and gives only vectors."""
        is_backbone = hasattr(config, "num_channels") and not has_head(config, cls.architecture)
        return cls(text=["image"]) if is_backbone else super().of_foreign(name, config)


@dataclass(frozen=True, kw_only=True)
class MultilabelPhotos(OfPhotos, Multilabel):
    head = f"{_HEADS}:MultilabelOfPhotos"


@dataclass(frozen=True, kw_only=True)
class RegressPhotos(OfPhotos, Regress):
    head = f"{_HEADS}:RegressOfPhotos"
