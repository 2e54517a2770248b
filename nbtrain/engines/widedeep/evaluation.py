"""The figures and views of a click model."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.engines.widedeep.data.feed import Feed
from nbtrain.engines.widedeep.data.profile import auc
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.model.table import distinct
from nbtrain.training import intervals
from nbtrain.training.reporter import panel_table

_BASELINE_ROWS = 50_000
_BASELINE_STRENGTHS = (0.02, 0.1, 0.5)


def click_metrics(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    positive = labels == 1
    of_truth = np.where(positive, probabilities, 1 - probabilities.astype(np.float64))
    return {
        "auc": auc(positive, probabilities),
        "logloss": float(-np.log(of_truth.clip(1e-7)).mean()),
        "accuracy": float(((probabilities > 0.5) == positive).mean()),
        "copc": float(positive.sum() / max(probabilities.sum(dtype=np.float64), 1e-12)),
    }


def scored_rows(schema: Schema, labels: np.ndarray, probabilities: np.ndarray, index: pd.Index) -> pd.DataFrame:
    """`score` is the probability that was given to the truth."""
    truth = pd.Series(schema.classes).to_numpy()[labels]
    return pd.DataFrame(
        {"truth": truth, "prediction": probabilities, "score": np.where(labels, probabilities, 1 - probabilities)},
        index=index,
    )


def auc_interval(schema: Schema, scored: pd.DataFrame) -> dict[str, float]:
    positive = (scored["truth"] == schema.classes[1]).to_numpy(dtype=bool)
    return intervals.as_metrics("auc", intervals.of_auc(positive, scored["prediction"].to_numpy()))


def curves(labels: np.ndarray, probabilities: np.ndarray) -> list[dict[str, Any]]:
    order = np.argsort(-probabilities, kind="stable")
    hits = np.concatenate([[0], np.cumsum(labels[order], dtype=np.int64)])
    at = np.unique(np.linspace(0, len(order), 100).astype(int))
    false = (at - hits[at]) / max(len(order) - hits[-1], 1)
    roc = pd.DataFrame(
        {"false positive rate": false, "true positive rate": hits[at] / max(hits[-1], 1), "chance": false}
    )
    tenths = [rows for rows in np.array_split(order[::-1], 10) if len(rows)]
    predicted = [float(probabilities[rows].mean()) for rows in tenths]
    calibration = pd.DataFrame(
        {"predicted": predicted, "observed": [float(labels[rows].mean()) for rows in tenths], "ideal": predicted}
    )
    return [panel_table("ROC", roc.round(4), "lines"), panel_table("Calibration", calibration.round(4), "lines")]


def importance(
    schema: Schema, inputs: tuple[np.ndarray, ...], labels: np.ndarray, predict: Callable[..., np.ndarray]
) -> dict[str, Any]:
    """How far AUC falls when a slot's values are shuffled among the rows. `inputs` is wide, vectors and numbers."""
    whole, shuffle = auc(labels == 1, predict(*inputs)), np.random.default_rng(0).permutation(len(labels))
    drops = {}
    for slot in schema.used:
        changed = [array.copy() for array in inputs]
        for array, members in zip(changed, (schema.used, schema.deep, schema.numbers), strict=True):
            if slot in members:
                array[:, members.index(slot)] = array[shuffle, members.index(slot)]
        drops[slot.name] = round(max(whole - auc(labels == 1, predict(*changed)), 0), 4)
    frame = pd.DataFrame({"slot": list(drops), "AUC lost when shuffled": list(drops.values())})
    return panel_table("Slot importance", frame.sort_values(frame.columns[1], ascending=False).head(15), "bars")


def logistic_regression(train: Feed, held: Feed, seed: int) -> tuple[float, int]:
    """Its AUC on the same signs, at the best of three strengths, and the number of rows that it learned from."""
    from scipy.sparse import csr_matrix
    from sklearn.linear_model import LogisticRegression

    learned = next(train.shuffled(seed, 0, 0, _BASELINE_ROWS))
    batches = [learned, *held.in_order(_BASELINE_ROWS)]
    signs, columns = distinct(np.concatenate([batch.rows.signs for batch in batches]))
    ends = np.cumsum(np.concatenate([[0], *(batch.rows.counts.sum(1, dtype=np.int64) for batch in batches)]))
    matrix = csr_matrix((np.ones(len(columns), np.float32), columns, ends), shape=(len(ends) - 1, len(signs)))
    rows, positive = len(learned.labels), held.labels() == 1
    if len(set(learned.labels)) < 2:
        return float("nan"), rows
    with warnings.catch_warnings(action="ignore"):
        models = [
            LogisticRegression(C=strength, solver="liblinear", dual=True, max_iter=50, random_state=0).fit(
                matrix[:rows], learned.labels
            )
            for strength in _BASELINE_STRENGTHS
        ]
    return max(auc(positive, model.decision_function(matrix[rows:])) for model in models), rows
