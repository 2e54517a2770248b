"""Each task's metrics, as functions of a tally. The same ones score an evaluation, its resamples and pooled folds."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.data.labels import UNKNOWN
from nbtrain.engines.finetune import decisions
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.training import intervals
from nbtrain.training.progress import Evaluation

Tally = dict[str, np.ndarray]
"""What the metrics need of each evaluation row."""
Measure = Callable[[Tally], float | None]

TALLY = "tally.npz"
_NO_SHARES = ("loss", "perplexity", "rmse", "mae", "pearson", "spearman", "mcc", "ece")


@dataclass
class Scored(Evaluation):
    tally: Tally = field(default_factory=dict)


def metrics_of(spec: Spec, tally: Tally) -> dict[str, float]:
    with warnings.catch_warnings(action="ignore"):
        values = {name: measure(tally) for name, measure in _MEASURES[spec.task](spec).items()}
    return {name: float(value) for name, value in values.items() if value is not None}


def intervals_of(spec: Spec, tally: Tally, *names: str | None) -> dict[str, float]:
    """For the task's first metric, and for those of `names` that are its own."""
    measures, rows = _MEASURES[spec.task](spec), len(next(iter(tally.values())))
    found: dict[str, float] = {}
    for name in dict.fromkeys(name for name in (next(iter(measures)), *names) if name in measures):
        if name == "accuracy" and spec.task == "classify":
            interval = intervals.of_share(measures[name](tally) or 0.0, rows)
        else:
            resampled = partial(lambda name, rows: measures[name](_Rows(tally, rows)), name)
            interval = intervals.bootstrap(resampled, rows, is_share=name not in _NO_SHARES)
        found |= intervals.as_metrics(name, interval)
    return found


class _Rows(dict[str, np.ndarray]):
    """Some rows of a tally. Only the arrays that a metric reads are copied."""

    def __init__(self, tally: Tally, rows: np.ndarray) -> None:
        self._tally, self._rows = tally, rows

    def __missing__(self, name: str) -> np.ndarray:
        self[name] = self._tally[name][self._rows]
        return self[name]


def save_tally(tally: Tally, folder: Path) -> None:
    """Without its texts, which the predictions hold."""
    numbers: dict[str, Any] = {name: values for name, values in tally.items() if values.dtype != object}
    np.savez(folder / TALLY, **numbers)


def load_tally(folder: Path) -> Tally | None:
    """Return the tally that was saved in this folder, if there is one."""
    if not (folder / TALLY).exists():
        return None
    with np.load(folder / TALLY) as saved:
        return dict(saved)


def class_counts(spec: Spec, tally: Tally) -> np.ndarray:
    """For each class: how often it is rightly predicted, true, and predicted. Unseen labels share a last column."""
    if spec.task == "multilabel":
        truth, predicted = tally["truth"], decisions.chosen_labels(tally["probabilities"], spec)
        counts = np.stack([(truth & predicted).sum(0), truth.sum(0), predicted.sum(0)])
        return np.column_stack([counts, [0, tally["unseen"].sum(), 0]])
    size = len(spec.classes) + 1
    truth, predicted = tally["truth"] % size, tally["predicted"]
    return np.stack([np.bincount(ids, minlength=size) for ids in (truth[truth == predicted], truth, predicted)])


def macro_f1(right: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> float:
    """Over the classes that occur or are predicted."""
    occurs = true + predicted > 0
    return float(np.mean(2 * right[occurs] / (true + predicted)[occurs])) if occurs.any() else 0.0


def _mean(name: str) -> Measure:
    return lambda tally: float(np.nanmean(tally[name]))


def _ratio(above: str, below: str) -> Callable[[Tally], float]:
    return lambda tally: float(tally[above].sum() / max(tally[below].sum(), 1))


def _correlation(first: np.ndarray, second: np.ndarray, *, of_ranks: bool = False) -> float:
    if of_ranks:
        first, second = (pd.Series(values).rank().to_numpy() for values in (first, second))
    return float(np.corrcoef(first, second)[0, 1])


def _classify(spec: Spec) -> dict[str, Measure]:
    """A row whose label the model never saw counts as wrong, and has no part in the loss."""

    def f1(tally: Tally) -> float:
        return macro_f1(*class_counts(spec, tally)[:, slice(None) if spec.positive is None else [spec.positive]])

    def mcc(tally: Tally) -> float:
        """From the margins alone. scikit-learn builds the confusion matrix, which is gigabytes for many classes."""
        right, true, guessed = class_counts(spec, tally).astype(float)
        rows = true.sum()
        spread = (rows**2 - true @ true) * (rows**2 - guessed @ guessed)
        return float((right.sum() * rows - true @ guessed) / np.sqrt(spread)) if spread else 0.0

    def ranking(name: str, tally: Tally) -> float | None:
        from sklearn import metrics

        is_positive = tally["truth"] == spec.positive
        if spec.positive is None or is_positive.all() or not is_positive.any():
            return None
        scores = tally["of_positive"]
        return float(getattr(metrics, name)(is_positive, scores)) if np.isfinite(scores).all() else None

    return {
        "accuracy": lambda tally: (tally["truth"] == tally["predicted"]).mean(),
        "f1": f1,
        "mcc": mcc,
        "loss": lambda tally: -np.log(tally["of_truth"][tally["truth"] != UNKNOWN].clip(1e-30)).mean(),
        "roc_auc": partial(ranking, "roc_auc_score"),
        "pr_auc": partial(ranking, "average_precision_score"),
        "ece": lambda tally: decisions.calibration_error(*decisions.confidence_and_success(spec, tally)),
    }


def _multilabel(spec: Spec) -> dict[str, Measure]:
    def share(below: int, tally: Tally) -> float:
        counts = class_counts(spec, tally)
        return float(np.mean((counts[0] / counts[below].clip(1))[counts[1] + counts[2] > 0]))

    def exact(tally: Tally) -> float:
        same = decisions.chosen_labels(tally["probabilities"], spec) == tally["truth"]
        return float((same.all(axis=1) & (tally["unseen"] == 0)).mean())

    return {
        "f1": lambda tally: macro_f1(*class_counts(spec, tally)),
        "micro_f1": lambda tally: macro_f1(*class_counts(spec, tally).sum(axis=1, keepdims=True)),
        "precision": partial(share, 2),
        "recall": partial(share, 1),
        "exact_match": exact,
        "loss": _mean("loss"),
    }


def _regress(spec: Spec) -> dict[str, Measure]:
    def squared(tally: Tally) -> float:
        return float(np.mean((tally["predicted"] - tally["truth"]) ** 2))

    return {
        "rmse": lambda tally: math.sqrt(squared(tally)),
        "pearson": lambda tally: _correlation(tally["predicted"], tally["truth"]),
        "spearman": lambda tally: _correlation(tally["predicted"], tally["truth"], of_ranks=True),
        "mae": lambda tally: np.mean(abs(tally["predicted"] - tally["truth"])),
        "loss": lambda tally: squared(tally) / (spec.loss_scale or spec.target_spread) ** 2,
    }


def _ner(spec: Spec) -> dict[str, Measure]:
    return {
        "f1": lambda tally: 2 * tally["right"].sum() / max(tally["true"].sum() + tally["found"].sum(), 1),
        "precision": _ratio("right", "found"),
        "recall": _ratio("right", "true"),
        "loss": _ratio("loss", "tokens"),
    }


def _language(spec: Spec) -> dict[str, Measure]:
    loss = _ratio("loss", "tokens")
    return {
        "perplexity": lambda tally: math.exp(min(loss(tally), 700)),
        "accuracy": _ratio("right", "tokens"),
        "loss": loss,
    }


def _seq2seq(spec: Spec) -> dict[str, Measure]:
    return {name: _mean(name) for name in ("rouge_l", "rouge_1", "rouge_2", "exact_match")} | {
        "loss": _ratio("loss", "tokens")
    }


def _qa(spec: Spec) -> dict[str, Measure]:
    def f1_where(answerable: bool, tally: Tally) -> float | None:
        rows = tally["answerable"] == answerable
        return float(tally["f1"][rows].mean()) if 0 < rows.sum() < len(rows) else None

    return {
        "f1": _mean("f1"),
        "exact_match": _mean("exact_match"),
        "has_answer_f1": partial(f1_where, True),
        "no_answer_accuracy": partial(f1_where, False),
        "loss": _ratio("loss", "windows"),
    }


def _embed(spec: Spec) -> dict[str, Measure]:
    if spec.pairing != "scored":
        return {name: _mean(name) for name in ("ndcg", "mrr", "recall", "accuracy", "loss")}

    def ndcg(tally: Tally) -> float | None:
        """Of all pairs in one ranking, with their scores as gains."""
        gains, discounts = tally["truth"] - tally["truth"].min(), 1 / np.log2(np.arange(len(tally["truth"])) + 2)
        best = np.sort(gains)[::-1] @ discounts
        return float(gains[np.argsort(-tally["similarity"], kind="stable")] @ discounts / best) if best else None

    return {
        "ndcg": ndcg,
        "spearman": lambda tally: _correlation(tally["similarity"], tally["truth"], of_ranks=True),
        "pearson": lambda tally: _correlation(tally["similarity"], tally["truth"]),
        "loss": _mean("loss"),
    }


_MEASURES: dict[str, Callable[[Spec], dict[str, Measure]]] = {
    "classify": _classify,
    "multilabel": _multilabel,
    "regress": _regress,
    "ner": _ner,
    "lm": _language,
    "mlm": _language,
    "seq2seq": _seq2seq,
    "qa": _qa,
    "embed": _embed,
}
