"""The images of a split, as files and as the encoder's features."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.errors import InputError
from nbtrain.data.images import BadImage, load_ahead
from nbtrain.engines.caption.model.captioner import Captioner


@dataclass
class Images:
    captioned: pd.DataFrame
    cached: tuple[np.ndarray, np.ndarray] | None = None
    """The cache's array, and each image's row in it."""

    def load(self, rows: np.ndarray, least_side: int) -> list[Any]:
        pictures = self.captioned["image"].iloc[rows].tolist()
        [images] = load_ahead(pictures, len(rows), least_side)
        for picture, image in zip(pictures, images, strict=True):
            if isinstance(image, BadImage):
                raise InputError(f"{picture} {image}, though it was fine at first. Put it back, then run.resume().")
        return images

    def cached_features(self, rows: np.ndarray) -> torch.Tensor:
        assert self.cached
        return torch.from_numpy(self.cached[0][self.cached[1][rows]])

    def features(self, rows: np.ndarray, captioner: Captioner) -> torch.Tensor:
        if self.cached:
            return self.cached_features(rows)
        encoder = captioner.encoder
        return encoder.features(encoder.pixels(self.load(rows, encoder.spec.size)))
