"""The shapes of a new model."""

from nbtrain.core.errors import InputError
from nbtrain.engines.nmt_compress.options import NmtOptions
from nbtrain.engines.nmt_compress.recipes import Recipe

# Layers a side, width, heads, feed-forward width, most pieces, peak learning rate.
SIZES = {
    "tiny": (3, 128, 4, 512, 4000, 3e-3),
    "small": (4, 256, 4, 1024, 16_000, 1.2e-3),
    "base": (6, 512, 8, 2048, 32_000, 7e-4),
}


def require_fewer_layers(options: NmtOptions, decoder_layers: int) -> None:
    """Before the base is trained, and not hours later."""
    for name in options.compress or ():
        if Recipe.parse(name).distill >= decoder_layers:
            raise InputError(f"--compress {name} needs fewer decoder layers than the base, which has {decoder_layers}.")
