"""Flatten vectors to a map that holds still from one step to the next."""

import numpy as np

MOST_POINTS = 5000


def project(vectors: np.ndarray, previous: np.ndarray | None = None) -> np.ndarray:
    """The two principal components at unit spread, turned or mirrored to lie as close as they can to `previous`."""
    centred = np.nan_to_num(vectors.astype(np.float64))
    centred -= centred.mean(axis=0)
    _, axes = np.linalg.eigh(centred.T @ centred)
    places = np.zeros((len(centred), 2))
    places[:, : min(2, len(axes))] = centred @ axes[:, :-3:-1]
    places /= max(float(np.sqrt((places**2).mean())), 1e-12)
    if previous is not None and previous.shape == places.shape:
        left, _, right = np.linalg.svd(places.T @ previous)
        places = places @ left @ right
    return places
