"""What %label needs of the things that are labelled, which are texts or photos."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.text import shortened
from nbtrain.data.columns import Table
from nbtrain.data.images import Picture, content_key, thumbnails
from nbtrain.data.sources import Source
from nbtrain.data.values import as_texts
from nbtrain.engines.finetune.recipe import IMAGE_ENCODER, frozen_encoders
from nbtrain.engines.finetune.tasks.photos import with_whole_paths

_SHOWN_CHARACTERS, _SHOWN_SIDE = 1500, 300


class Texts:
    noun, pool_rows = "text", 5000
    """How many rows the encoder reads."""

    def __init__(self, table: Table, column: str) -> None:
        self.frame, self.column = table.as_written([column]), column
        self.identities = as_texts(self.frame[column].fillna(""))
        """A text for each row, which its copies share."""
        self.keyed: Any = self.frame[column].array
        """What a stored label knows each row by."""

    def encoders(self) -> list[str]:
        return frozen_encoders(self.frame[self.column])

    def for_encoder(self, positions: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame({"text": [self.identities[position] for position in positions]})

    def shown(self, position: int) -> dict[str, str | None]:
        return {"text": shortened(self.identities[position], _SHOWN_CHARACTERS), "image": None}


class Photos(Texts):
    noun, pool_rows = "image", 1000

    def __init__(self, table: Table, column: str, source: Source) -> None:
        self.frame, self.column = with_whole_paths(table, column, source, None).frame, column
        self._pictures: list[Picture] = self.frame[column].fillna("").tolist()
        self.identities = self.keyed = list(map(content_key, self._pictures))

    def encoders(self) -> list[str]:
        return [IMAGE_ENCODER]

    def for_encoder(self, positions: np.ndarray) -> pd.DataFrame:
        return self.frame[[self.column]].iloc[positions]

    def shown(self, position: int) -> dict[str, str | None]:
        picture = self._pictures[position]
        image, name = (
            _thumbnail(picture, self.identities[position]),
            Path(picture).name if isinstance(picture, str) else "",
        )
        return {"text": name if image else f"{name} cannot be read as an image.", "image": image}


@lru_cache(maxsize=64)
def _thumbnail(picture: Picture, version: str) -> str:
    return thumbnails([picture], _SHOWN_SIDE)[0]
