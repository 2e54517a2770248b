"""The linear model that a verdict is set against."""

import warnings

import numpy as np

from nbtrain.engines.widedeep.data.feed import Feed
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.metrics import number_metrics
from nbtrain.engines.widedeep.model.table import distinct
from nbtrain.training.evaluation import auc

_ROWS = 50_000
_STRENGTHS = (0.02, 0.1, 0.5)


def linear_baselines(schema: Schema, train: Feed, held: Feed, seed: int) -> tuple[list[float], int]:
    """Each label's AUC or RMSE on the same signs, at the best of three strengths, and the rows learned from."""
    from scipy.sparse import csr_matrix
    from sklearn.linear_model import LogisticRegression, Ridge

    learned = next(train.shuffled(seed, 0, 0, _ROWS))
    batches = [learned, *held.in_order(_ROWS)]
    signs, columns = distinct(np.concatenate([batch.rows.signs for batch in batches]))
    ends = np.cumsum(np.concatenate([[0], *(batch.rows.counts.sum(1, dtype=np.int64) for batch in batches)]))
    matrix = csr_matrix((np.ones(len(columns), np.float32), columns, ends), shape=(len(ends) - 1, len(signs)))
    rows, results = len(learned.labels), []
    for target, taught, truth in zip(schema.targets, learned.labels.T, held.labels().T, strict=True):
        seen, known = ~np.isnan(taught), ~np.isnan(truth)
        given, asked = (matrix[:rows][seen], taught[seen], learned.weights[seen]), matrix[rows:][known]
        with warnings.catch_warnings(action="ignore"):
            if len(set(taught[seen])) < 2 or not known.any():
                results.append(float("nan"))
            elif target.classes:
                models = (
                    LogisticRegression(C=one, solver="liblinear", dual=True, max_iter=50, random_state=0)
                    for one in _STRENGTHS
                )
                results.append(
                    max(auc(truth[known] == 1, model.fit(*given).decision_function(asked)) for model in models)
                )
            else:
                predictions = (Ridge(alpha=1 / one, max_iter=100).fit(*given).predict(asked) for one in _STRENGTHS)
                results.append(min(number_metrics(truth[known], predicted)["rmse"] for predicted in predictions))
    return results, rows
