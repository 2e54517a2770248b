"""A set of encoded rows, and the order in which they come."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from nbtrain.engines.widedeep.data.copies import row_keys
from nbtrain.engines.widedeep.data.parts import OpenPart, Part
from nbtrain.engines.widedeep.data.schema import Schema, Target
from nbtrain.engines.widedeep.data.signs import Rows, take_signs

_RARE_ROWS = 30
_MOST_IN_ALL, _SWEEPS = 1.0, 3
# Rows are shuffled within windows, which are made anew each epoch of slices from all over the data.
_WINDOW_ROWS, _SLICE_ROWS = 1 << 17, 1 << 10

Slice = tuple[Part, slice]


# An id that is met twice has two steps in which to learn its weight. The best first step is the variance of such ids'
# true effects, which is large in one slot and nothing in the next, so no one rate suits them all.
def with_priors(schema: Schema, rows: Rows, values: np.ndarray) -> Schema:
    counts = rows.counts.astype(np.int64)
    row_of, slot_of = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1])
    slots = [(row_of[own], pd.factorize(rows.signs[own])[0]) for own in (slot_of == n for n in range(counts.shape[1]))]
    variances, shares = np.zeros((2, len(schema.used), len(schema.targets)))
    for place, target in enumerate(schema.targets):
        truth = values[:, place] / target.scale
        residuals = _without_common_values(truth, slots)
        for number, (slot, (own, codes)) in enumerate(zip(schema.used, slots, strict=True)):
            if slot.wide and slot.kind != "number":
                variances[number, place], rare = _variance(codes, truth[own], residuals[own], target)
                shares[number, place] = rare / len(values)
    # Slots tell the same story many times over, and each would take the whole step.
    variances /= np.maximum((variances * shares).sum(0) / _MOST_IN_ALL, 1)
    found = dict(zip((slot.name for slot in schema.used), variances.round(4).tolist(), strict=True))
    return dataclasses.replace(
        schema, slots=[dataclasses.replace(slot, variances=found.get(slot.name, [])) for slot in schema.slots]
    )


def _without_common_values(truth: np.ndarray, slots: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return what is left once the common values of all slots have been fitted. A rare id often just repeats those."""
    known = ~np.isnan(truth)
    residuals = np.where(known, truth - truth[known].mean() if known.any() else 0, 0)
    for _ in range(_SWEEPS):
        for own, codes in slots:
            sizes = np.bincount(codes, known[own])
            effects = np.where(sizes > _RARE_ROWS, np.bincount(codes, residuals[own]) / (sizes + _RARE_ROWS), 0)
            residuals -= known * np.bincount(own, effects[codes]) / np.bincount(own)
    return residuals


def _variance(codes: np.ndarray, truth: np.ndarray, residuals: np.ndarray, target: Target) -> tuple[float, int]:
    """Return the variance less two standard errors, so that chance gives 0. And how often a rare value occurs."""
    known = ~np.isnan(truth)
    codes, truth, residuals = codes[known], truth[known], residuals[known]
    sizes = np.bincount(codes)
    repeated, is_rare = (sizes > 1) & (sizes <= _RARE_ROWS), sizes[codes] <= _RARE_ROWS
    if repeated.sum() < _RARE_ROWS or not (rare := truth[is_rare]).var():
        return 0.0, 0
    residuals = residuals - residuals[is_rare].mean()
    pairs = (np.bincount(codes, residuals) ** 2 - np.bincount(codes, residuals**2))[repeated]
    products, weights = pairs / (sizes * (sizes - 1))[repeated], sizes[repeated] - 1
    covariance = np.average(products, weights=weights)
    error = np.sqrt(np.square((products - covariance) * weights).sum()) / weights.sum()
    slope = rare.var() if target.classes else 1.0  # Of a probability by its logit.
    return float(max(covariance - 2 * error, 0) / slope**2), len(rare)


@dataclass
class Batch:
    rows: Rows
    """This rank's share."""
    labels: np.ndarray
    """Rows x labels, with NaN where there is none."""
    weights: np.ndarray
    everyone: int
    """The rows of all ranks."""


@dataclass
class Totals:
    """Each array has a value for each label."""

    counts: np.ndarray
    sums: np.ndarray
    weighted_means: np.ndarray
    mean_weight: float


class Feed:
    def __init__(self, parts: list[Part], choose: Callable[[Part], np.ndarray]) -> None:
        """`choose` gives a part's rows that belong to this feed."""
        self._members: dict[Part, np.ndarray] = {}
        self._slices: list[Slice] = []
        positives = []
        for part in parts:
            rows = choose(part)
            if len(rows):
                self._members[part] = np.packbits(np.bincount(rows, minlength=part.rows))
                starts = np.arange(0, len(rows), _SLICE_ROWS)
                self._slices += [(part, slice(start, start + _SLICE_ROWS)) for start in starts]
                labels = part.array("labels")[rows]
                positives += [(int(piece.sum()), len(piece)) for piece in np.split(labels, starts[1:])]
        self._positives, self._sizes = np.array(positives, dtype=np.int64).reshape(-1, 2).T
        self.rows = int(self._sizes.sum())
        self.units: np.ndarray | None = None
        """A number for each row, which copies and the rows of one group share."""

    @cached_property
    def totals(self) -> "Totals":
        counts, sums, weight = 0, 0, 0.0
        weighted = np.zeros((2, 1))
        for part in self._members:
            rows = self.rows_of(part)
            values, weights = part.targets()[rows].astype(float), part.weights()[rows].astype(float)
            known, values = ~np.isnan(values), np.nan_to_num(values)
            counts, sums, weight = counts + known.sum(0), sums + values.sum(0), weight + weights.sum()
            weighted = weighted + np.stack([weights @ values, weights @ known])
        return Totals(np.asarray(counts), np.asarray(sums), weighted[0] / weighted[1].clip(1e-300), weight / self.rows)

    def rows_of(self, part: Part) -> np.ndarray:
        return np.flatnonzero(np.unpackbits(self._members[part]))

    @property
    def has_both_labels(self) -> bool:
        return bool(0 < self._positives.sum() < self.rows)

    @property
    def parts(self) -> list[Part]:
        return list(self._members)

    def positions(self) -> np.ndarray:
        """Return each row's number in its source, in the order of `in_order`."""
        return np.concatenate([part.first_row + self.rows_of(part) for part in self._members])

    def labels(self) -> np.ndarray:
        return np.concatenate([part.targets()[self.rows_of(part)] for part in self._members]).astype(float)

    def groups(self) -> np.ndarray:
        return np.concatenate([part.array("groups")[self.rows_of(part)] for part in self._members])

    def row_keys(self) -> np.ndarray:
        return np.concatenate([row_keys(part, self.rows_of(part)) for part in self._members])

    def in_order(self, size: int, rank: int = 0, world_size: int = 1) -> Iterator[Batch]:
        for part in self._members:
            yield from self._batches([(part, slice(None))], np.arange(len(self.rows_of(part))), size, rank, world_size)

    def shuffled(
        self, seed: int, epoch: int, done: int, size: int, rank: int = 0, world_size: int = 1
    ) -> Iterator[Batch]:
        """Yield an epoch after its first `done` rows. The order is the same for any batch size and number of ranks."""
        for number, (slices, count) in enumerate(self._windows(seed, epoch)):
            if done < count:
                order = np.random.default_rng([seed, epoch, number]).permutation(count)
                yield from self._batches([self._slices[n] for n in slices], order[done:], size, rank, world_size)
            done = max(done - count, 0)

    def steps(self, seed: int, epoch: int, done: int, until: int, size: int) -> int:
        """Return how many batches take an epoch from `done` rows to `until`."""
        steps = start = 0
        for _, count in self._windows(seed, epoch):
            steps += math.ceil(max(min(start + count, until) - max(start, done), 0) / size)
            start += count
        return steps

    def _windows(self, seed: int, epoch: int) -> list[tuple[np.ndarray, int]]:
        """Slices are dealt out in order of their share of positives, so that even a file sorted by label is mixed."""
        order = np.random.default_rng([seed, epoch]).permutation(len(self._slices))
        order = order[np.argsort((self._positives / self._sizes).round(1)[order], kind="stable")]
        count = math.ceil(self.rows / _WINDOW_ROWS)
        return [(order[start::count], int(self._sizes[order[start::count]].sum())) for start in range(count)]

    def _read(self, slices: list[Slice], places: np.ndarray) -> list[tuple[Rows, np.ndarray, np.ndarray]]:
        """Return each slice's rows at these places, which count through all the slices. A part is opened once."""
        by_part: dict[Part, list[int]] = defaultdict(list)
        for number, (part, _) in enumerate(slices):
            by_part[part].append(number)
        sizes = {part: int(np.unpackbits(self._members[part]).sum()) for part in by_part}
        starts = np.cumsum([0, *(len(range(sizes[part])[rows]) for part, rows in slices)])
        wanted = np.split(places, np.searchsorted(places, starts[1:-1]))
        pieces: dict[int, tuple[Rows, np.ndarray, np.ndarray]] = {}
        for part, numbers in by_part.items():
            opened, members = OpenPart(part), self.rows_of(part)
            pieces |= {n: opened.take(members[slices[n][1]][wanted[n] - starts[n]]) for n in numbers}
        return [pieces[number] for number in range(len(slices))]

    def _batches(
        self, slices: list[Slice], order: np.ndarray, size: int, rank: int, world_size: int
    ) -> Iterator[Batch]:
        """Read only this rank's rows: every `world_size`-th of each batch."""
        mine = order[rank::world_size]
        ranked = np.sort(mine)
        pieces = self._read(slices, ranked)
        counts, signs, numbers = (
            np.concatenate([getattr(rows, name) for rows, *_ in pieces]) for name in ("counts", "signs", "numbers")
        )
        labels = np.concatenate([labels for _, labels, _ in pieces]).astype(float)
        weights = np.concatenate([weights for *_, weights in pieces])
        starts, places = np.concatenate([[0], np.cumsum(counts.sum(1, dtype=np.int64))]), np.searchsorted(ranked, mine)
        for start in range(0, len(order), size):
            rows = places[start // world_size : (start + size) // world_size]
            yield Batch(
                Rows(counts[rows], take_signs(signs, starts, rows), numbers[rows]),
                labels[rows],
                weights[rows],
                min(size, len(order) - start),
            )
