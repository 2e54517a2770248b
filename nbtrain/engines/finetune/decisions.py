"""From a model's scores to decisions: calibrated confidence, and a threshold for each label."""

import dataclasses

import numpy as np
import pandas as pd

from nbtrain.engines.finetune.data.spec import Spec

_Tally = dict[str, np.ndarray]

RIVALS = 128
"""A confidence is worked out from this many of a row's highest logits."""
_BINS, _CURVE_POINTS = 15, 100
_THRESHOLDS = 1 / (1 + np.exp(-np.linspace(-5, 3, 81)))
_SMOOTHING = np.exp(-0.5 * ((np.arange(81)[:, None] - np.arange(81)) / 3) ** 2)
_FEWEST_POSITIVES = 10


def tuned(spec: Spec, tally: _Tally) -> Spec:
    """With what is fitted to held-out rows: a calibration, or thresholds."""
    if spec.task == "multilabel":
        return dataclasses.replace(spec, thresholds=_best_thresholds(tally["probabilities"], tally["truth"]))
    if spec.task not in ("classify", "qa"):
        return spec
    from scipy.optimize import minimize

    success = confidence_and_success(spec, tally)[1]
    # Platt's targets, so that a few rows that are all right do not make the model certain.
    right, wrong = success.sum(), (~success).sum()
    targets = np.where(success, (right + 1) / (right + 2), 1 / (wrong + 2))

    def with_values(values: np.ndarray) -> Spec:
        return dataclasses.replace(spec, calibration=[float(np.exp(values[0])), *map(float, values[1:])])

    def loss(values: np.ndarray) -> float:
        sure = confidence(with_values(values), tally).clip(1e-9, 1 - 1e-9)
        return float(-np.mean(targets * np.log(sure) + (1 - targets) * np.log1p(-sure)))

    bounds = [(-5.0, 4.0)] if spec.task == "classify" else [(-2.0, 4.0), (-10.0, 10.0)]
    if not np.isfinite(loss(start := np.zeros(len(bounds)))):
        return spec
    return with_values(minimize(loss, start, bounds=bounds, tol=1e-6).x)


def confidence(spec: Spec, tally: _Tally) -> np.ndarray:
    """The chance that each prediction is right: by a temperature for a class, and by Platt's scaling for an answer."""
    temperature, shift, *_ = (*(spec.calibration or [1.0]), 0.0)
    if spec.task == "qa":
        score = tally["score"].clip(1e-9, 1 - 1e-9)
        return np.asarray(1 / (1 + np.exp(-np.log(score / (1 - score)) / temperature - shift)))
    if not spec.calibration:
        return tally["score"]
    return np.asarray(1 / np.exp(tally["gaps"].astype(float) / temperature).sum(axis=1))


def confidence_and_success(spec: Spec, tally: _Tally) -> tuple[np.ndarray, np.ndarray]:
    return confidence(spec, tally), tally["exact_match"] > 0 if spec.task == "qa" else tally["truth"] == tally[
        "predicted"
    ]


def calibration_error(sure: np.ndarray, success: np.ndarray) -> float:
    """The expected calibration error, over 15 bins of equal width."""
    if not np.isfinite(sure).all():
        return float("nan")
    bins = np.minimum((sure * _BINS).astype(int), _BINS - 1)
    return float(abs(np.bincount(bins, sure - success)).sum() / len(sure))


def coverage_curve(sure: np.ndarray, success: np.ndarray) -> pd.DataFrame:
    """For thresholds that can be typed: the share of rows that would be answered, and the accuracy on those."""
    quantiles = np.quantile(sure, np.linspace(0, 1, _CURVE_POINTS, endpoint=False)[1:], method="lower")
    thresholds = np.unique([0.0, *np.floor(quantiles * 1e4) / 1e4])
    answered = sure >= thresholds[:, None]
    rows = answered.sum(axis=1)
    curve = {"threshold": thresholds, "answered": rows / len(sure), "accuracy": (answered & success).sum(axis=1) / rows}
    return pd.DataFrame(curve | {"rows": rows}).drop_duplicates("rows")


def chosen_labels(probabilities: np.ndarray, spec: Spec) -> np.ndarray:
    return np.asarray(probabilities >= np.array(spec.thresholds or 0.5))


def _best_thresholds(probabilities: np.ndarray, truth: np.ndarray) -> list[float]:
    """The peak of each label's F1, smoothed so as not to follow single rows. Rare labels share the best overall one."""
    f1 = np.array(
        [
            2 * (chosen & truth).sum(0) / (chosen.sum(0) + truth.sum(0)).clip(1)
            for chosen in (probabilities >= threshold for threshold in _THRESHOLDS)
        ]
    )
    # Among equals, the one nearest to a half.
    smooth = (f1 + _SMOOTHING @ f1 / _SMOOTHING.sum(1, keepdims=True) * 3) - 1e-4 * abs(_THRESHOLDS - 0.5)[:, None]
    best = np.where(truth.sum(0) < _FEWEST_POSITIVES, smooth.mean(axis=1).argmax(), smooth.argmax(axis=0))
    return [round(float(threshold), 4) for threshold in _THRESHOLDS[best]]
