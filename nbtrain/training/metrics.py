"""Classification figures and the confusion matrix."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.data.labels import UNKNOWN
from nbtrain.training.reporter import Reporter, panel_table

_MATRIX_CLASSES = 12


def classification_metrics(
    truth: np.ndarray, predicted: np.ndarray, of_truth: np.ndarray, positive: int | None, probabilities: np.ndarray
) -> dict[str, float]:
    """`of_truth` is the probability of each row's label. Those of all classes are read only if one is `positive`.

    A row whose label the model never saw counts as wrong, and has no part in the loss.
    """
    from sklearn import metrics

    with warnings.catch_warnings(action="ignore"):
        scores = {
            "accuracy": (predicted == truth).mean(),
            "f1": metrics.f1_score(truth, predicted, labels=None if positive is None else [positive], average="macro"),
            "mcc": _matthews(truth, predicted, max(truth.max(), predicted.max()) + 1),
            "loss": -np.log(of_truth[truth != UNKNOWN].clip(1e-30)).mean(),
        }
    if positive is not None and 0 < (truth == positive).sum() < len(truth) and np.isfinite(probabilities).all():
        scores["roc_auc"] = metrics.roc_auc_score(truth == positive, probabilities[:, positive])
        scores["pr_auc"] = metrics.average_precision_score(truth == positive, probabilities[:, positive])
    return {name: float(value) for name, value in scores.items()}


def _matthews(truth: np.ndarray, predicted: np.ndarray, classes: int) -> float:
    """From the margins alone. scikit-learn builds the confusion matrix, which is gigabytes for many classes."""
    true, guessed = (np.bincount(ids - UNKNOWN, minlength=classes + 1).astype(float) for ids in (truth, predicted))
    rows = float(len(truth))
    spread = (rows**2 - true @ true) * (rows**2 - guessed @ guessed)
    return float(((truth == predicted).sum() * rows - true @ guessed) / np.sqrt(spread)) if spread else 0.0


def confusion_table(truth: np.ndarray, predicted: np.ndarray, names: list[str], report: Reporter) -> dict[str, Any]:
    """Beyond a dozen classes, the rarer ones share a row. Each evaluation row's cell is stored for selections."""
    commonest = np.argsort(-np.bincount(truth[truth != UNKNOWN], minlength=len(names)), kind="stable")
    shown = np.sort(commonest[:_MATRIX_CLASSES])
    place = np.full(len(names) + 1, len(shown))
    place[shown] = np.arange(len(shown))
    headings = [names[number] for number in shown]
    if len(shown) < len(names) or (truth == UNKNOWN).any():
        headings.append("(other)")
    cells = place[truth] * len(headings) + place[predicted]
    counts = np.bincount(cells, minlength=len(headings) ** 2).reshape(len(headings), -1)
    frame = pd.DataFrame([[name, *row] for name, row in zip(headings, counts.tolist(), strict=True)])
    frame.columns = pd.Index(["truth ↓ predicted →", *headings])
    return panel_table("Confusion matrix", frame, "matrix", cells=report.array(cells.astype(np.int16)))


def histogram(values: np.ndarray, name: str, counted: str = "rows", bins: int = 10) -> pd.DataFrame:
    """Counts over ranges, with the long tail in the last one."""
    whole = np.issubdtype(values.dtype, np.integer)
    low, high = values.min(), values.max()
    edges = np.linspace(low, np.quantile(values, 0.99), bins + 1)[:-1]
    edges = np.unique(edges.astype(int) if whole else edges)
    counts = np.bincount(np.searchsorted(edges, values, side="right") - 1, minlength=len(edges))
    ends = [*(edges[1:] - whole), high]
    ranges = [
        f"{start:.5g}" if start == end else f"{start:.5g} – {end:.5g}" for start, end in zip(edges, ends, strict=True)
    ]
    return pd.DataFrame({name: ranges, counted: counts})
