"""What a colleague would try first on a table of clicks: a linear model, and boosted trees."""

import warnings
from typing import Any

import numpy as np

from nbtrain.core.errors import counted
from nbtrain.engines.widedeep.data.feed import Batch, Feed
from nbtrain.engines.widedeep.data.schema import Schema, Target
from nbtrain.engines.widedeep.metrics import as_written, headline_measures
from nbtrain.engines.widedeep.table import distinct
from nbtrain.training.evaluation import Tally
from nbtrain.training.verdict import Baseline, strongest

_ROWS, _TREE_CELLS, _FEWEST_TREE_ROWS = 50_000, 1_000_000, 100
_STRENGTHS = (0.02, 0.1, 0.5)


def simple_models(schema: Schema, train: Feed, held: Feed, seed: int) -> list[Baseline]:
    """Fit both for each label, on a sample of the training rows. The linear model gets the best of three strengths."""
    learned = next(train.shuffled(seed, 0, 0, _ROWS))
    batches, rows = [learned, *held.in_order(_ROWS)], len(learned.labels)
    matrix, measures, found = _one_hot(batches), headline_measures(schema), []
    for name, target, taught, truth in zip(measures, schema.targets, learned.labels.T, held.labels().T, strict=True):
        seen = np.flatnonzero(~np.isnan(taught))
        kind = "logistic" if target.classes else "ridge"
        words = f"{kind} regression{_on(rows, train.rows)} gives"
        if len(set(taught[seen])) < 2 or np.isnan(truth).all():
            found.append(Baseline(name, float("nan"), words))
            continue
        with warnings.catch_warnings(action="ignore"):
            given = matrix[seen], taught[seen], learned.weights[seen]
            fits = [_scores(_linear(target, strength).fit(*given), matrix[rows:]) for strength in _STRENGTHS]
            found.append(
                strongest([Baseline.of(measures, name, _tally(schema, target, truth, one), words) for one in fits])
            )
            seen = seen[: _TREE_CELLS // len(schema.used)]
            if len(seen) >= _FEWEST_TREE_ROWS and len(set(taught[seen])) > 1:
                tally = _tally(schema, target, truth, _tree_scores(target, batches, seen, taught[seen]))
                found.append(Baseline.of(measures, name, tally, f"gradient boosting{_on(len(seen), train.rows)} gives"))
    return found


def _on(used: int, rows: int) -> str:
    return f" on {counted(used, 'row')}" if used < rows else ""


def _one_hot(batches: list[Batch]) -> Any:
    from scipy.sparse import csr_matrix

    signs, columns = distinct(np.concatenate([batch.rows.signs for batch in batches]))
    ends = np.cumsum(np.concatenate([[0], *(batch.rows.counts.sum(1, dtype=np.int64) for batch in batches)]))
    return csr_matrix((np.ones(len(columns), np.float32), columns, ends), shape=(len(ends) - 1, len(signs)))


def _linear(target: Target, strength: float) -> Any:
    from sklearn.linear_model import LogisticRegression, Ridge

    if target.classes:
        return LogisticRegression(C=strength, solver="liblinear", dual=True, max_iter=50, random_state=0)
    return Ridge(alpha=1 / strength, max_iter=100)


def _tree_scores(target: Target, batches: list[Batch], seen: np.ndarray, taught: np.ndarray) -> np.ndarray:
    """Fit trees to the numbers and to each value's cross-fitted mean label. A list counts as its first value."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from sklearn.preprocessing import TargetEncoder

    counts, signs, numbers = (
        np.concatenate([getattr(batch.rows, name) for batch in batches]) for name in ("counts", "signs", "numbers")
    )
    firsts = signs[np.cumsum(counts.ravel(), dtype=np.int64) - counts.ravel()].reshape(counts.shape)
    asked = slice(len(batches[0].labels), None)
    encoder = TargetEncoder(target_type="continuous", random_state=0)
    learned = np.hstack([encoder.fit_transform(firsts[seen], taught), numbers[seen]])
    trees = HistGradientBoostingClassifier if target.classes else HistGradientBoostingRegressor
    can_stop = not target.classes or min(taught.sum(), (1 - taught).sum()) > 10  # It holds out some of each class.
    model = trees(early_stopping=bool(can_stop), random_state=0)
    model.fit(learned, taught, batches[0].weights[seen])
    return _scores(model, np.hstack([encoder.transform(firsts[asked]), numbers[asked]]))


def _scores(model: Any, rows: Any) -> np.ndarray:
    return np.asarray(getattr(model, "decision_function", model.predict)(rows))


def _tally(schema: Schema, target: Target, truth: np.ndarray, scores: np.ndarray) -> Tally:
    return {schema.named("truth", target): as_written(target, truth), schema.named("prediction", target): scores}
