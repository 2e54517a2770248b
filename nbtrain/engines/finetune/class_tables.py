"""How a classifier does class by class, and which classes it confuses."""

from typing import Any

import numpy as np
import pandas as pd

from nbtrain.data.labels import UNKNOWN
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.engines.finetune.scores import Tally, class_counts
from nbtrain.training.reporter import Reporter, panel_table

_MATRIX_CLASSES, _MAP_CLASSES, _MAP_CELLS, _SHOWN_CLASSES, _BARS = 12, 150, 1500, 200, 10
_UNSEEN = "(not in training)"


def by_class(spec: Spec, tally: Tally) -> pd.DataFrame:
    right, true, predicted = class_counts(spec, tally)[:, :-1]
    with np.errstate(invalid="ignore"):
        scores = {"precision": right / predicted, "recall": right / true, "f1": 2 * right / (true + predicted)}
    table = pd.DataFrame({"rows": true} | scores, index=pd.Index(spec.classes, name="label", tupleize_cols=False))
    if spec.task == "multilabel":
        return table.assign(threshold=spec.thresholds or 0.5)
    mistakes = _pairs(spec, tally).query("truth != predicted").drop_duplicates("truth")
    usual = dict(zip(mistakes["truth"], spec.labels.take(mistakes["predicted"].to_numpy()), strict=True))
    return table.assign(mistaken_for=pd.Series([usual.get(row) for row in range(len(table))], dtype=object).array)


def weakest(table: pd.DataFrame) -> dict[str, Any]:
    shown = table.sort_values("f1", kind="stable").head(_SHOWN_CLASSES).reset_index().astype({"label": str})
    if "mistaken_for" in shown:
        shown["mistaken for"] = ["" if pd.isna(label) else str(label) for label in shown.pop("mistaken_for")]
    return panel_table("By class, weakest first", shown)


def confusion(spec: Spec, tally: Tally, report: Reporter) -> dict[str, Any]:
    """A matrix for a dozen classes, and otherwise a map. Each evaluation row's cell is stored for selections."""
    names = [*spec.labels.names, *([_UNSEEN] if (tally["truth"] == UNKNOWN).any() else [])]
    cells = tally["truth"] % len(names) * len(names) + tally["predicted"]
    if len(spec.classes) <= _MATRIX_CLASSES:
        counts = np.bincount(cells, minlength=len(names) ** 2).reshape(len(names), -1)
        frame = pd.DataFrame([[name, *row] for name, row in zip(names, counts.tolist(), strict=True)])
        frame.columns = pd.Index(["truth ↓ predicted →", *names])
        return panel_table("Confusion matrix", frame, "matrix", cells=report.array(cells.astype(np.int16)))
    pairs = _pairs(spec, tally)
    order = _confused_together(pairs[pairs["truth"] != pairs["predicted"]], len(names))
    places = {number: place for place, number in enumerate(order)}
    pairs = pairs[pairs["truth"].isin(places) & pairs["predicted"].isin(places)].head(_MAP_CELLS)
    frame = pairs.assign(
        truth=pairs["truth"].map(places),
        predicted=pairs["predicted"].map(places),
        cell=pairs["truth"] * len(names) + pairs["predicted"],
    )
    title = "Confusions" if len(order) == len(names) else f"Confusions among {len(order)} of {len(names):,} classes"
    return panel_table(title, frame, "confusion", names=[names[number] for number in order], cells=report.array(cells))


def likeliest(result: pd.Series) -> list[list[Any]]:
    """A prediction's highest probabilities, as the playground's bars."""
    ranked = result.filter(regex="^p_").sort_values(ascending=False)
    return [[str(name)[2:], value] for name, value in ranked.iloc[:_BARS].items()]


def _pairs(spec: Spec, tally: Tally) -> pd.DataFrame:
    """The cells that are not empty, fullest first."""
    frame = pd.DataFrame({"truth": tally["truth"] % (len(spec.classes) + 1), "predicted": tally["predicted"]})
    return frame.value_counts().rename("rows").reset_index()


def _confused_together(mistakes: pd.DataFrame, classes: int) -> list[int]:
    """An order in which classes that are mistaken for each other are neighbours, with the worst groups first."""
    from scipy.cluster.hierarchy import leaves_list, linkage
    from scipy.spatial.distance import squareform

    errors = sum(np.bincount(mistakes[side], mistakes["rows"], classes) for side in ("truth", "predicted"))
    shown = np.argsort(-np.asarray(errors), kind="stable")[:_MAP_CLASSES]
    places = pd.Series(np.arange(len(shown)), shown)
    inside = mistakes[mistakes["truth"].isin(shown) & mistakes["predicted"].isin(shown)]
    counts = np.zeros((len(shown), len(shown)))
    counts[places[inside["truth"]], places[inside["predicted"]]] = inside["rows"]
    order = leaves_list(linkage(squareform(1 / (1 + counts + counts.T), checks=False), "average"))
    is_confused = (counts + counts.T).sum(axis=1)[order] > 0
    return [int(number) for number in shown[np.concatenate([order[is_confused][::-1], order[~is_confused]])]]
