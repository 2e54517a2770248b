"""Turn a model's scores into the chance that each prediction is right."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from nbtrain.engines.finetune.tasks.base import Task
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Tally
from nbtrain.training.reporter import panel_table

_BINS, _CURVE_POINTS = 15, 100


@dataclass(frozen=True, kw_only=True)
class Calibrated(Task):
    bounds: ClassVar[list[tuple[float, float]]]
    """For the logarithm of the temperature, and for any shift."""
    untuned = " or calibration"

    calibration: list[float] | None = None
    """A temperature and any shift, which turn `score` into `confidence`. None if no rows were held out."""

    @abstractmethod
    def confidence(self, tally: Tally) -> np.ndarray: ...

    @abstractmethod
    def success(self, tally: Tally) -> np.ndarray:
        """Return whether each prediction is right."""

    def tuned(self, tally: Tally) -> Self:
        from scipy.optimize import minimize

        success = self.success(tally)
        # Platt's targets, so that a few rows that are all right do not make the model certain.
        right, wrong = success.sum(), (~success).sum()
        targets = np.where(success, (right + 1) / (right + 2), 1 / (wrong + 2))

        def with_values(values: np.ndarray) -> Any:
            return dataclasses.replace(self, calibration=[float(np.exp(values[0])), *map(float, values[1:])])

        def loss(values: np.ndarray) -> float:
            sure = with_values(values).confidence(tally).clip(1e-9, 1 - 1e-9)
            # Without a prior, rows that are all right would be fitted by one confidence for any score.
            prior = values @ values / 2 / len(success)
            return float(prior - np.mean(targets * np.log(sure) + (1 - targets) * np.log1p(-sure)))

        if not np.isfinite(loss(start := np.zeros(len(self.bounds)))):
            return self
        best: Self = with_values(minimize(loss, start, bounds=self.bounds, tol=1e-6).x)
        return best

    def result_tables(self, tally: Tally, context: Context, units: np.ndarray | None) -> list[dict[str, Any]]:
        curve = coverage_curve(self.confidence(tally), self.success(tally))
        return [
            panel_table("Accuracy against the share answered", curve, "coverage"),
            *super().result_tables(tally, context, units),
        ]


def calibration_error(sure: np.ndarray, success: np.ndarray) -> float:
    """Return the expected calibration error, over 15 bins of equal width."""
    if not np.isfinite(sure).all():
        return float("nan")
    bins = np.minimum((sure * _BINS).astype(int), _BINS - 1)
    return float(abs(np.bincount(bins, sure - success)).sum() / len(sure))


def coverage_curve(sure: np.ndarray, success: np.ndarray) -> pd.DataFrame:
    """Return, for thresholds that can be typed, the share of rows that would be answered, and the accuracy on those."""
    quantiles = np.quantile(sure, np.linspace(0, 1, _CURVE_POINTS, endpoint=False)[1:], method="lower")
    thresholds = np.unique([0.0, *np.floor(quantiles * 1e4) / 1e4])
    answered = sure >= thresholds[:, None]
    rows = answered.sum(axis=1)
    curve = {"threshold": thresholds, "answered": rows / len(sure), "accuracy": (answered & success).sum(axis=1) / rows}
    return pd.DataFrame(curve | {"rows": rows}).drop_duplicates("rows")
