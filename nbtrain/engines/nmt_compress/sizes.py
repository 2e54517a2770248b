"""The shapes of a new model."""

from typing import NamedTuple

from nbtrain.core.errors import InputError
from nbtrain.engines.nmt_compress.options import NmtOptions
from nbtrain.engines.nmt_compress.recipes import Recipe


class ModelSize(NamedTuple):
    layers: int
    """On each side."""
    width: int
    heads: int
    feed_forward: int
    pieces: int
    lr: float


SIZES = {
    "tiny": ModelSize(3, 128, 4, 512, 4000, 3e-3),
    "small": ModelSize(4, 256, 4, 1024, 16_000, 1.2e-3),
    "base": ModelSize(6, 512, 8, 2048, 32_000, 7e-4),
}


def require_fewer_layers(options: NmtOptions, decoder_layers: int) -> None:
    """Before the base is trained, and not hours later."""
    for name in options.compress or ():
        if Recipe.parse(name).distill >= decoder_layers:
            raise InputError(f"--compress {name} needs fewer decoder layers than the base, which has {decoder_layers}.")
