"""The metrics of clicks, of numbers, and of the order within groups."""

import numpy as np
import pandas as pd

from nbtrain.training.evaluation import auc


def click_metrics(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    positive = labels == 1
    of_truth = np.where(positive, probabilities, 1 - probabilities.astype(np.float64))
    return {
        "auc": auc(positive, probabilities),
        "logloss": float(-np.log(of_truth.clip(1e-7)).mean()),
        "accuracy": float(((probabilities > 0.5) == positive).mean()),
        "copc": float(positive.sum() / max(probabilities.sum(dtype=np.float64), 1e-12)),
    }


def number_metrics(truth: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    errors = predictions - truth
    squared = float(np.square(errors).mean())
    r2 = 1 - squared / float(truth.var()) if truth.var() else float("nan")
    return {"rmse": squared**0.5, "mae": float(abs(errors).mean()), "r2": r2}


def group_aucs(labels: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Of each group that has both labels."""
    codes = pd.factorize(groups)[0]
    ranks = pd.Series(scores).groupby(codes).rank().to_numpy()
    found, rest = np.bincount(codes, labels), np.bincount(codes, 1 - labels)
    both = found * rest > 0
    return np.asarray((np.bincount(codes, ranks * labels) - found * (found + 1) / 2)[both] / (found * rest)[both])


def group_ndcgs(gains: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Of each group whose gains differ, over all its rows. Tied rows share their places, and no gain is below 0."""
    codes, gains = pd.factorize(groups)[0], gains.clip(0)

    def summed(order_by: np.ndarray) -> np.ndarray:
        places = pd.Series(order_by).groupby(codes).rank(method="first", ascending=False)
        discounts = (1 / np.log2(places + 1)).groupby([codes, order_by], dropna=False).transform("mean").to_numpy()
        return np.bincount(codes, gains * discounts)

    differ = pd.Series(gains).groupby(codes).nunique().to_numpy() > 1
    return np.asarray(summed(scores)[differ] / summed(gains)[differ])
