"""A timm model that turns images into a grid of features, with the preprocessing that it was trained with."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from safetensors.torch import load_model, save_model
from torch.nn import functional
from torchvision.transforms import InterpolationMode, v2

from nbtrain.core.errors import InputError, did_you_mean
from nbtrain.core.files import digest
from nbtrain.models.revisions import revision_of, use_the_cache_if_offline
from nbtrain.training.ranks import has_bf16

_MOST_GRID = 14
_MOST_ASPECT = 21


def _middle(image: Image.Image) -> Image.Image:
    """Return the part of a thin strip that lies around the crop.

    Resizing all of it to the crop's width would take gigabytes.
    """
    width, height = (min(side, _MOST_ASPECT * min(image.size)) for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height)) if left or top else image


@dataclasses.dataclass(frozen=True)
class EncoderSpec:
    architecture: str
    size: int
    crop: float
    interpolation: str
    mean: Sequence[float]
    std: Sequence[float]
    arguments: dict[str, Any]


class Encoder(torch.nn.Module):
    def __init__(self, body: Any, spec: EncoderSpec) -> None:
        super().__init__()
        self.body, self.spec = body.eval().requires_grad_(False), spec
        way = InterpolationMode(spec.interpolation)
        self.crop = v2.Compose([_middle, v2.Resize(math.floor(spec.size / spec.crop), way), v2.CenterCrop(spec.size)])
        """The part of an image that the model sees."""
        self.random_crop = v2.Compose(
            [_middle, v2.Resize(spec.size * 256 // 224, way), v2.RandomCrop(spec.size), v2.RandomHorizontalFlip()]
        )
        with torch.no_grad():
            _, self.width, *self.grid = self._maps(torch.zeros(1, 3, spec.size, spec.size)).shape

    @classmethod
    def pretrained(cls, name: str, size: int | None) -> "Encoder":
        address = f"local-dir:{name}" if Path(name).is_absolute() else f"hf-hub:{name}" if "/" in name else name
        if address == name and not timm.is_model(name):
            raise InputError(f"--encoder {name} is not a timm model.{did_you_mean(name, timm.list_models())}")
        if not Path(name).is_absolute():
            use_the_cache_if_offline()
        try:
            body = timm.create_model(address, pretrained=True, num_classes=0)
            arguments = {"img_size": size} if size and body.pretrained_cfg.get("fixed_input_size") else {}
            if arguments:
                body = timm.create_model(address, pretrained=True, num_classes=0, **arguments)
        except Exception as error:  # The hub's client raises many unrelated types.
            raise InputError(
                f"The encoder {name} could not be loaded. It must be a timm model. Check the spelling and the network."
                f"\n{str(error).strip().splitlines()[0] if str(error).strip() else repr(error)}"
            ) from error
        if not Path(name).is_absolute() and (hub_id := body.pretrained_cfg.get("hf_hub_id")):
            revision_of(hub_id)  # Only for the record, since the run keeps the encoder's weights.
        own = timm.data.resolve_model_data_config(body)
        settings = (own["crop_pct"], own["interpolation"], list(own["mean"]), list(own["std"]))
        return cls(
            body, EncoderSpec(body.pretrained_cfg["architecture"], size or own["input_size"][-1], *settings, arguments)
        )

    @classmethod
    def load(cls, path: Path, spec: EncoderSpec) -> "Encoder":
        if not timm.is_model(spec.architecture):
            raise InputError(f"This timm has no {spec.architecture}. Run: pip install --upgrade timm")
        body = timm.create_model(spec.architecture, num_classes=0, **spec.arguments)
        load_model(body, path)
        return cls(body, spec)

    def save(self, path: Path) -> None:
        save_model(self.body, str(path))

    def key(self) -> str:
        """Identify the features that this encoder gives."""
        hasher = hashlib.sha256()
        for weight in self.body.state_dict().values():
            hasher.update(weight.cpu().contiguous().numpy().tobytes())
        return digest([hasher.hexdigest(), dataclasses.asdict(self.spec)])

    def train(self, mode: bool = True) -> "Encoder":
        """Batch norm keeps its statistics, even while the weights are tuned."""
        return self

    def pixels(self, images: Sequence[Image.Image], *, augment: bool = False) -> torch.Tensor:
        crop = self.random_crop if augment else self.crop
        return torch.stack([v2.functional.pil_to_tensor(crop(image)) for image in images])

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Turn bytes into a tensor of images x places x width."""
        scaled = v2.functional.normalize(pixels / 255, list(self.spec.mean), list(self.spec.std))
        return self._maps(scaled.contiguous(memory_format=torch.channels_last)).flatten(2).transpose(1, 2)

    @torch.no_grad()
    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return the features as the cache holds them, so that prediction sees what training saw."""
        device = next(self.parameters()).device
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device)):
            return self(pixels.to(device)).float().clamp(-6e4, 6e4).half()

    def _maps(self, scaled: torch.Tensor) -> torch.Tensor:
        maps = self.body.forward_features(scaled)
        if maps.ndim == 3:  # A vision transformer's patches, after its class and register tokens.
            side = math.isqrt(maps.shape[1] - getattr(self.body, "num_prefix_tokens", 0))
            maps = maps[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
        elif maps.shape[1] != self.body.num_features:
            maps = maps.permute(0, 3, 1, 2)
        return functional.adaptive_avg_pool2d(maps, _MOST_GRID) if maps.shape[2] > _MOST_GRID else maps
