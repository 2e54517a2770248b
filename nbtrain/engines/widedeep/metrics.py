"""The figures and views of predictions. Arrays are rows x labels, with NaN where a row has no label."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.engines.widedeep.data.schema import Schema, Target
from nbtrain.training import evaluation
from nbtrain.training.evaluation import Evaluation, Measure, Measures, Tally, auc, pairs_of, rmse_of
from nbtrain.training.reporter import panel_table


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
    """Return the AUC of each group that has both labels."""
    codes = pd.factorize(groups)[0]
    ranks = pd.Series(scores).groupby(codes).rank().to_numpy()
    found, rest = np.bincount(codes, labels), np.bincount(codes, 1 - labels)
    both = found * rest > 0
    return np.asarray((np.bincount(codes, ranks * labels) - found * (found + 1) / 2)[both] / (found * rest)[both])


def group_ndcgs(gains: np.ndarray, scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the nDCG of each group whose gains differ, over all its rows.

    Tied rows share their places, and no gain is below 0.
    """
    codes, gains = pd.factorize(groups)[0], gains.clip(0)

    def summed(order_by: np.ndarray) -> np.ndarray:
        places = pd.Series(order_by).groupby(codes).rank(method="first", ascending=False)
        discounts = (1 / np.log2(places + 1)).groupby([codes, order_by], dropna=False).transform("mean").to_numpy()
        return np.bincount(codes, gains * discounts)

    differ = pd.Series(gains).groupby(codes).nunique().to_numpy() > 1
    return np.asarray(summed(scores)[differ] / summed(gains)[differ])


def _each(
    schema: Schema, truth: np.ndarray, outputs: np.ndarray
) -> Iterator[tuple[Target, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each label that some row has, with those rows, their truth and their predictions."""
    for target, values, predicted in zip(schema.targets, truth.T, outputs.T, strict=True):
        if (known := ~np.isnan(values)).any():
            yield target, known, values[known], predicted[known]


def evaluate_outputs(
    schema: Schema, truth: np.ndarray, outputs: np.ndarray, groups: np.ndarray | None, index: pd.Index
) -> Evaluation:
    """A click's `score` is the probability that was given to the truth, and a number's is its error."""
    metrics: dict[str, float] = {}
    columns: dict[str, Any] = {}
    losses = []
    for target, known, values, predicted in _each(schema, truth, outputs):
        own = click_metrics(values, predicted) if target.classes else number_metrics(values, predicted)
        losses.append(own["logloss"] if target.classes else (own["rmse"] / target.scale) ** 2 / 2)
        if groups is not None:
            own |= _ranking(target, values, predicted, groups[known])
        metrics |= {schema.named(name, target): value for name, value in own.items()}
    for target, values, predicted in zip(schema.targets, truth.T, outputs.T, strict=True):
        own_columns = {"truth": values, "prediction": predicted, "score": abs(predicted - values)}
        if target.classes:
            own_columns |= {"truth": as_written(target, values), "score": 1 - own_columns["score"]}
        columns |= {schema.named(name, target): column for name, column in own_columns.items()}
    predictions = pd.DataFrame(columns, index=index)
    if not schema.targets[1:]:
        return Evaluation(metrics | ({} if schema.classes else {"loss": losses[0]}), predictions)
    sides = (
        predictions[[schema.named(side, one) for one in schema.targets]].set_axis(schema.label_columns, axis=1)
        for side in ("truth", "prediction")
    )
    compared = pairs_of(*(side.to_dict("records") for side in sides))
    return Evaluation({"loss": float(np.mean(losses)), **metrics}, predictions, compared)


def as_written(target: Target, values: np.ndarray) -> np.ndarray:
    """Return labels in the user's own terms."""
    if not target.classes:
        return values
    classes = pd.Series(target.classes, dtype=object if np.isnan(values).any() else None)
    return classes.reindex(np.nan_to_num(values, nan=-1).astype(int)).to_numpy()


def _ranking(target: Target, values: np.ndarray, predicted: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    arguments = values[groups != 0], predicted[groups != 0], groups[groups != 0]
    ndcgs = group_ndcgs(*arguments)
    each = ({"gauc": group_aucs(*arguments)} if target.classes else {}) | {"ndcg": ndcgs}
    return {name: float(one.mean()) if len(one) else float("nan") for name, one in each.items()} | {
        "groups": len(ndcgs)
    }


def headline_of(target: Target) -> str:
    return "auc" if target.classes else "rmse"


def headline_measures(schema: Schema) -> Measures:
    """Return each label's AUC or RMSE, as a measure of the predictions' columns."""
    return {schema.named(headline_of(target), target): _measure(schema, target) for target in schema.targets}


def _measure(schema: Schema, target: Target) -> Measure:
    truth, prediction = (schema.named(side, target) for side in ("truth", "prediction"))
    if not target.classes:
        return rmse_of(truth, prediction)

    def sides(tally: Tally) -> tuple[np.ndarray, np.ndarray]:
        known = pd.notna(tally[truth])
        return (tally[truth][known] == target.classes[1]).astype(bool), tally[prediction][known]

    return Measure(lambda tally: auc(*sides(tally)), formula=lambda tally: evaluation.of_auc(*sides(tally)))


def curves(schema: Schema, truth: np.ndarray, outputs: np.ndarray) -> list[dict[str, Any]]:
    tables = []
    for target, _, values, predicted in _each(schema, truth, outputs):
        of, order = f" of {target.label}" if schema.targets[1:] else "", np.argsort(-predicted, kind="stable")
        if target.classes:
            tables.append(panel_table(f"ROC{of}", _roc(values[order]).round(4), "lines"))
        tenths = [rows for rows in np.array_split(order[::-1], 10) if len(rows)]
        means = [float(predicted[rows].mean()) for rows in tenths]
        calibration = {"predicted": means, "observed": [float(values[rows].mean()) for rows in tenths], "ideal": means}
        tables.append(panel_table(f"Calibration{of}", pd.DataFrame(calibration).round(4), "lines"))
    return tables


def _roc(ranked: np.ndarray) -> pd.DataFrame:
    hits = np.concatenate([[0], np.cumsum(ranked)])
    at = np.unique(np.linspace(0, len(ranked), 100).astype(int))
    false = (at - hits[at]) / max(len(ranked) - hits[-1], 1)
    return pd.DataFrame(
        {"false positive rate": false, "true positive rate": hits[at] / max(hits[-1], 1), "chance": false}
    )


def importance(
    schema: Schema,
    inputs: tuple[np.ndarray, ...],
    truth: np.ndarray,
    predict: Callable[..., np.ndarray],
    repeats: int = 1,
    most: int | None = None,
) -> pd.DataFrame:
    """Return the AUC lost, or the RMSE gained, when a slot is shuffled. `inputs` is wide, vectors and numbers.

    Each slot costs a pass over all of them, so `most` keeps to those that go most closely with the predictions.
    """

    def errors(*arrays: np.ndarray) -> pd.Series:
        return pd.Series(
            {
                schema.named("auc_lost" if target.classes else "rmse_gained", target): (
                    -auc(values == 1, predicted) if target.classes else number_metrics(values, predicted)["rmse"]
                )
                for target, _, values, predicted in _each(schema, truth, predict(*arrays))
            }
        )

    whole, random = errors(*inputs), np.random.default_rng(0)
    shuffles, losses = [random.permutation(len(truth)) for _ in range(repeats)], {}
    views: dict[str, list[np.ndarray]] = {slot.name: [] for slot in schema.used}
    for array, members in zip(inputs, (schema.used, schema.deep, schema.numbers), strict=True):
        for place, slot in enumerate(members):
            views[slot.name].append(array[:, place])
    for name in _likeliest(views, predict(*inputs), most) if most and most < len(views) else views:
        originals, each = [view.copy() for view in views[name]], []
        for shuffle in shuffles:
            for view, original in zip(views[name], originals, strict=True):
                view[:] = original[shuffle]
            each.append(errors(*inputs) - whole)
        for view, original in zip(views[name], originals, strict=True):
            view[:] = original
        losses[name] = pd.DataFrame(each).mean()
    table = pd.DataFrame(losses).T.rename_axis("slot")
    return table.sort_values(table.columns[0], ascending=False)


def _likeliest(views: dict[str, list[np.ndarray]], outputs: np.ndarray, most: int) -> list[str]:
    outputs = (outputs - outputs.mean(0)) / (outputs.std(0) + 1e-12)

    def correlation(name: str) -> float:
        values = np.column_stack(views[name]).astype(np.float64)
        return float(np.abs(((values - values.mean(0)) / (values.std(0) + 1e-12)).T @ outputs).max())

    return sorted(views, key=correlation, reverse=True)[:most]


def importance_table(table: pd.DataFrame) -> dict[str, Any]:
    names = table.columns.str.replace("auc_lost", "AUC lost").str.replace("rmse_gained", "RMSE gained")
    shown = table.set_axis(names.str.replace("_", " in ", n=1) + " when shuffled", axis=1)
    return panel_table("Slot importance", shown.clip(lower=0).round(4).head(15).reset_index(), "bars")
