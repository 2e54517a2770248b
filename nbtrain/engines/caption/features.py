"""Captioned images with their features, which a frozen encoder gives through the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.data.findings import Findings
from nbtrain.data.images import BadImage, Picture, load_ahead, load_all
from nbtrain.engines.caption.data import without_broken
from nbtrain.engines.caption.lstm.captioner import Captioner
from nbtrain.engines.caption.lstm.encoder import Encoder
from nbtrain.models.image_features import FeatureCache
from nbtrain.training.context import Context


@dataclass
class Images:
    captioned: pd.DataFrame
    cached: tuple[np.ndarray, np.ndarray] | None = None
    """The cache's array, and each image's row in it."""

    @classmethod
    def through(
        cls, cache: FeatureCache, captioned: pd.DataFrame, name: str, context: Context, findings: Findings
    ) -> "Images":
        """Return the images that can be read, with their features."""
        numbers, pictures = pd.factorize(captioned["image"].to_numpy())
        rows, problems = cache.fill(list(pictures), context)
        broken = {row: problems[number] for row, number in enumerate(numbers.tolist()) if number in problems}
        kept = without_broken(captioned, broken, name, findings)
        return cls(kept, (cache.array(), np.delete(rows[numbers], list(broken))))

    def load(self, rows: np.ndarray, least_side: int) -> list[Any]:
        return load_all(self.captioned["image"].iloc[rows].tolist(), least_side, lambda image: image)

    def cached_features(self, rows: np.ndarray) -> torch.Tensor:
        assert self.cached
        return torch.from_numpy(self.cached[0][self.cached[1][rows]])

    def features(self, rows: np.ndarray, captioner: Captioner) -> torch.Tensor:
        if self.cached:
            return self.cached_features(rows)
        encoder = captioner.encoder
        return encoder.features(encoder.pixels(self.load(rows, encoder.spec.size)))


@dataclass
class TimmFeatures:
    encoder: Encoder
    pooled: bool

    @property
    def shape(self) -> tuple[int, int]:
        return 1 if self.pooled else self.encoder.grid[0] * self.encoder.grid[1], self.encoder.width

    def key(self) -> str:
        return self.encoder.key()

    def encoded(self, pictures: Sequence[Picture]) -> Iterator[list[torch.Tensor | BadImage]]:
        encoder = self.encoder
        # A CPU is quickest while a batch fits its cache.
        size = 8 if next(encoder.parameters()).device.type == "cpu" else 64
        for loaded in load_ahead(pictures, size, encoder.spec.size, lambda image: encoder.pixels([image])):
            good = [pixels for pixels in loaded if not isinstance(pixels, BadImage)]
            features = encoder.features(torch.cat(good)) if good else torch.zeros(0, 1, 1)
            rows = iter((features.float().mean(1, keepdim=True).half() if self.pooled else features).cpu())
            yield [pixels if isinstance(pixels, BadImage) else next(rows) for pixels in loaded]
