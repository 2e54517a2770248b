"""What prediction and the views ask of a captioner of either kind."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from PIL import Image

from nbtrain.data.images import BadImage, Picture
from nbtrain.engines.caption.features import TimmFeatures
from nbtrain.engines.caption.lstm.captioner import Captioner
from nbtrain.engines.caption.words import join_words, split_words
from nbtrain.models.generation import Decoding


class Describer(Protocol):
    @property
    def image_side(self) -> int: ...

    @property
    def width(self) -> int:
        """Return the width of an image's features."""

    @property
    def prompt(self) -> str | None:
        """Return the prompt, or None if each image needs its own."""

    def native(self) -> Any: ...

    def decoding(self, **given: Any) -> Decoding: ...

    def crops(self, image: Image.Image) -> bool:
        """Say whether it sees less than the whole of this image."""

    def encoded(self, pictures: Sequence[Picture]) -> Iterator[list[torch.Tensor | BadImage]]:
        """Yield, batch by batch, each image's features as places x width, or what is wrong with it."""

    def write(self, features: torch.Tensor, prompts: Sequence[str], decoding: Decoding) -> list[str]: ...

    def write_scored(
        self, features: torch.Tensor, prompts: Sequence[str], decoding: Decoding
    ) -> list[tuple[str, float]]:
        """Return the captions with the mean log-probability of each caption."""

    def looks(
        self, features: torch.Tensor, prompt: str, caption: str, image: Image.Image, title: str
    ) -> dict[str, Any] | None:
        """Return where one image's caption looked, if the model says."""


@dataclass
class OwnDescriber:
    """A captioner with one of our own decoders, which take no prompt."""

    captioner: Captioner
    prompt = ""

    @property
    def image_side(self) -> int:
        return self.captioner.encoder.spec.size

    @property
    def width(self) -> int:
        return int(self.captioner.encoder.width)

    def crops(self, image: Image.Image) -> bool:
        return image.width != image.height or self.captioner.encoder.spec.crop < 1

    def native(self) -> Any:
        return self.captioner

    def decoding(self, **given: Any) -> Decoding:
        return self.captioner.decoding(**given)

    def encoded(self, pictures: Sequence[Picture]) -> Iterator[list[torch.Tensor | BadImage]]:
        return TimmFeatures(self.captioner.encoder, self.captioner.pooled).encoded(pictures)

    def write(self, features: torch.Tensor, prompts: Sequence[str], decoding: Decoding) -> list[str]:
        return [text for text, _ in self.write_scored(features, prompts, decoding)]

    def write_scored(
        self, features: torch.Tensor, prompts: Sequence[str], decoding: Decoding
    ) -> list[tuple[str, float]]:
        return [(join_words(words), log_p) for words, log_p in self.captioner.write(features, decoding)]

    def looks(
        self, features: torch.Tensor, prompt: str, caption: str, image: Image.Image, title: str
    ) -> dict[str, Any] | None:
        return self.captioner.looks(features, split_words(caption), image, title)
