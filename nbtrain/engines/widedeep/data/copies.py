"""Find the copies of held-out rows in a log that is too large to hold, and keep each set on one side."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nbtrain.engines.widedeep.data.parts import Part
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.data.signs import mix

_MOST_COPIES = 20
"""Where the typical row has more equals than this, they come from having few categories."""
Chooser = Callable[[Part], np.ndarray]


@dataclass(frozen=True)
class Copies:
    keys: np.ndarray
    """The sorted keys of the rows that a plain split holds out."""
    is_held: np.ndarray
    """For each key, whether all its rows are held out. If not, they are all trained on."""

    def held(self, part: Part, rows: np.ndarray) -> np.ndarray:
        places, is_known = _places(self.keys, row_keys(part, rows))
        return np.asarray(is_known & self.is_held[places])


def row_keys(part: Part, rows: np.ndarray) -> np.ndarray:
    """Return a number for each row, which only rows with the same inputs share."""
    keys = np.add.reduceat(part.array("signs").view(np.uint64), part.array("starts")[:-1])[rows]
    for column in part.array("numbers")[rows].T:
        keys = mix(keys ^ column.astype(np.float64).view(np.uint64))
    return keys


def find_copies(parts: list[Part], kept: Chooser, held: Chooser, schema: Schema, seed: int) -> Copies | None:
    """Return None unless rows of a plain split recur across it, and far more often than chance would have them."""
    keys, in_held = np.unique(np.concatenate([row_keys(part, held(part)) for part in parts]), return_counts=True)
    in_all, total = _counts(keys, parts, kept)
    if (in_all == in_held).all() or _are_chance(np.repeat(in_all - 1, in_held), total, parts, schema):
        return None
    # A set is held out as often as one of its rows was, which keeps the evaluation at its size.
    is_held = np.random.default_rng(seed).random(len(keys)) < in_held / in_all
    return Copies(keys, is_held) if is_held.any() else None


def find_recurring(parts: list[Part], trained: Chooser, scored: np.ndarray, schema: Schema) -> tuple[Copies, int]:
    """Return which of the `scored` keys training has copies of, and in how many rows."""
    keys, in_scored = np.unique(scored, return_counts=True)
    in_training, total = _counts(keys, parts, trained)
    if not in_training.any() or _are_chance(np.repeat(in_training, in_scored), total, parts, schema):
        in_training[:] = 0
    return Copies(keys, in_training > 0), int(in_training.sum())


def copy_units(keys: np.ndarray) -> np.ndarray | None:
    """Number the rows so that copies share a number, unless equal rows come from having few categories."""
    units = pd.factorize(keys)[0]
    return None if np.median(np.bincount(units)[units]) > _MOST_COPIES else units


def _counts(keys: np.ndarray, parts: list[Part], choose: Chooser) -> tuple[np.ndarray, int]:
    """Count the chosen rows that have each key, and all of them."""
    counts, total = np.zeros(len(keys), dtype=np.int64), 0
    for part in parts if len(keys) else ():
        places, is_known = _places(keys, row_keys(part, choose(part)))
        counts += np.bincount(places[is_known], minlength=len(keys))
        total += len(places)
    return counts, total


def _are_chance(equals: np.ndarray, rows: int, parts: list[Part], schema: Schema) -> bool:
    """Say whether the `equals` that each scored row has among these rows come from having few categories."""
    expected = rows * _chance_of_equality(max(parts, key=lambda part: part.rows), schema)
    return bool(np.median(equals) > _MOST_COPIES or equals.mean() < 2 * expected)


def _places(known: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    places = np.searchsorted(known, keys).clip(max=len(known) - 1)
    return places, known[places] == keys


def _chance_of_equality(part: Part, schema: Schema) -> float:
    """Return how often two rows would be equal if their slots were independent."""
    counts = part.array("counts")
    starts = np.cumsum(counts.ravel(), dtype=np.int64) - counts.ravel()
    cells = np.add.reduceat(part.array("signs").view(np.uint64), starts).reshape(counts.shape)
    chance = 1.0
    for slot, column in zip(schema.used, cells.T, strict=True):
        if slot.kind != "cross":
            chance *= float(np.square(np.bincount(pd.factorize(column)[0]) / len(column)).sum())
    return chance
