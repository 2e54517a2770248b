"""Which images are copies of each other, though they were resized, saved again, mirrored or turned."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from nbtrain.data.copies import linked_families
from nbtrain.data.images import BadImage, Picture, key_of, load_ahead

_SIDE, _COARSE, _NEIGHBOURS = 12, 4, 4
_SHARE_OF_CONTRAST = 0.15
"""A small, coarse JPEG differs from its original by up to 0.11, and two like photos of clothes by 0.24 or more."""
_known: dict[bytes, np.ndarray | BadImage] = {}
"""A split asks for the same images many times."""


def miniatures(pictures: Sequence[Picture]) -> list[np.ndarray | BadImage]:
    """Return each image in 12 x 12 pixels, or what is wrong with it."""
    keys = list(map(key_of, pictures))
    new = {key: picture for key, picture in zip(keys, pictures, strict=True) if key not in _known}
    loaded = load_ahead(list(new.values()), 64, 8 * _SIDE, _shrunk)
    _known.update(zip(new, (one for batch in loaded for one in batch), strict=True))
    return [_known[key] for key in keys]


def _shrunk(image: Image.Image) -> np.ndarray:
    return np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))


def fingerprints(pictures: Sequence[Picture]) -> list[str]:
    """Return a text for each image, from which `image_families` finds its copies."""
    blank = np.zeros((_SIDE, _SIDE, 3), np.uint8)
    return [(blank if isinstance(one, BadImage) else one).tobytes().hex() for one in miniatures(pictures)]


def image_families(prints: list[str]) -> np.ndarray:
    """Give near copies the same number. A coarser grey picture proposes them."""
    from scipy.spatial import KDTree

    pixels = np.frombuffer(bytes.fromhex("".join(prints)), np.uint8).reshape(-1, _SIDE, _SIDE, 3).astype(np.float32)
    allowed = _SHARE_OF_CONTRAST * pixels.std(axis=(1, 2)).mean(axis=1)
    tree, alike = KDTree(_coarse(pixels)), list[int]()
    for turned in (np.rot90(side, turns, (1, 2)) for side in (pixels, pixels[:, :, ::-1]) for turns in range(4)):
        _, nearest = tree.query(_coarse(turned), _NEIGHBOURS, distance_upper_bound=_COARSE * allowed.max() + 1e-6)
        rows, ranks = np.nonzero(nearest < len(pixels))
        others = nearest[rows, ranks]
        is_copy = np.sqrt(np.square(turned[rows] - pixels[others]).mean(axis=(1, 2, 3))) <= allowed[rows]
        alike += np.column_stack([rows, others])[is_copy].ravel().tolist()
    return linked_families(len(prints), alike)


def _coarse(pixels: np.ndarray) -> np.ndarray:
    blocks = pixels.reshape(len(pixels), _COARSE, _SIDE // _COARSE, _COARSE, -1)
    return np.asarray(blocks.mean(axis=(2, 4)).reshape(len(pixels), -1))
