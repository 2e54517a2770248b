"""How much a slot's rare values say about each label, from rows that share one.

An id that is met twice has two steps in which to learn its weight. The best first step is the variance of such ids'
true effects, which is large in one slot and nothing in the next, so no one rate suits them all.
"""

import dataclasses

import numpy as np
import pandas as pd

from nbtrain.engines.widedeep.data.schema import Schema, Target
from nbtrain.engines.widedeep.data.signs import Rows

_RARE_ROWS = 30
_MOST_IN_ALL, _SWEEPS = 1.0, 3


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
    """What is left once the common values of all slots have been fitted. A rare id often just repeats those."""
    known = ~np.isnan(truth)
    residuals = np.where(known, truth - truth[known].mean() if known.any() else 0, 0)
    for _ in range(_SWEEPS):
        for own, codes in slots:
            sizes = np.bincount(codes, known[own])
            effects = np.where(sizes > _RARE_ROWS, np.bincount(codes, residuals[own]) / (sizes + _RARE_ROWS), 0)
            residuals -= known * np.bincount(own, effects[codes]) / np.bincount(own)
    return residuals


def _variance(codes: np.ndarray, truth: np.ndarray, residuals: np.ndarray, target: Target) -> tuple[float, int]:
    """Less two standard errors, so that chance gives 0. And how often a rare value occurs."""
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
