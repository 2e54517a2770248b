"""The simple methods that find a user's candidates. Each is a sparse query times a sparse matrix of weights.

Every matrix keeps a fixed number of entries in a row, so memory grows in step with the items.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack
from scipy.sparse import csr_matrix, diags, identity, vstack

from nbtrain.engines.widedeep.recommend.catalogue import Catalogue
from nbtrain.engines.widedeep.recommend.log import Log, Queries
from nbtrain.engines.widedeep.recommend.sparse import as_matrix, merged, top_of_product

EASE_ITEMS = 5000
"""EASE inverts a dense matrix, and so takes only this many of the commonest items."""
_EASE_WEIGHTS, _NEIGHBOURS, _BY_TRAIT = 500, 50, 200
_LONGEST_HISTORY, _FOLLOWING_EVENTS = 200, 3
_SHRINKAGE = 5.0
"""This is added to a count before dividing by it, so that rare items do not seem alike by chance."""
_PERIODS = 64
_BLOCK_ROWS = 50_000
EASE, POPULARITY, NEIGHBOURS = "EASE", "popularity", "item neighbours"


def recency(history: Log) -> np.ndarray:
    """Weigh a user's last event 1, and earlier ones less and less."""
    return np.asarray(1 / (1 + history.later))


def _inverse(gram: np.ndarray) -> np.ndarray:
    """Invert by Cholesky's method, which takes a third of the time. LAPACK fills in only one triangle."""
    factor, has_failed = lapack.spotrf(gram)
    if has_failed:  # Beside huge counts, float32 has lost the penalty.
        return np.linalg.pinv(gram, hermitian=True)
    upper = lapack.spotri(factor, overwrite_c=True)[0]
    return np.ascontiguousarray(upper + np.triu(upper, 1).T)


def ease(log: Log, penalty: float) -> csr_matrix:
    """Return the weights of Steck's EASE (arXiv 1905.03375), of which each item keeps the largest."""
    counts = np.bincount(log.items, minlength=log.shape[1])
    head = np.sort(np.argsort(-counts, kind="stable")[: min(EASE_ITEMS, max((counts > 1).sum(), 2))])
    events = log.matrix()[:, head]
    gram = (events.T @ events).toarray()
    gram[np.diag_indices(len(head))] += penalty
    weights = _inverse(gram)
    weights /= -np.diag(weights).copy()
    np.fill_diagonal(weights, 0)
    count = min(_EASE_WEIGHTS, len(head))
    kept = np.sort(np.array([np.argpartition(-np.abs(row), count - 1)[:count] for row in weights]))
    entries = np.take_along_axis(weights, kept, 1).ravel(), (np.repeat(head, count), head[kept].ravel())
    return csr_matrix(entries, (log.shape[1], log.shape[1]))


def _pruned_product(left: csr_matrix, right: csr_matrix, count: int, *, barred: csr_matrix | None = None) -> csr_matrix:
    barred = csr_matrix((left.shape[0], right.shape[1])) if barred is None else barred
    blocks = (slice(start, start + _BLOCK_ROWS) for start in range(0, left.shape[0], _BLOCK_ROWS))
    parts = (top_of_product(left[rows], right, barred[rows], count) for rows in blocks)
    return csr_matrix(vstack([as_matrix(*part, right.shape[1]) for part in parts]))


def _shares(counts: csr_matrix, kept: int) -> csr_matrix:
    """Return each row's largest counts as shares of the row."""
    return _pruned_product(csr_matrix(diags(1 / (np.ravel(counts.sum(1)) + _SHRINKAGE))), counts, kept)


def _neighbours(log: Log) -> csr_matrix:
    """Return the cosines between items. The work is the square of a history's length, so long ones are cut."""
    events = log.take(log.later < _LONGEST_HISTORY).matrix()
    scaled = csr_matrix(events @ diags((np.ravel(events.sum(0)) + _SHRINKAGE) ** -0.5))
    return _pruned_product(csr_matrix(scaled.T), scaled, _NEIGHBOURS, barred=identity(log.shape[1], format="csr"))


def _followers(log: Log) -> csr_matrix:
    """Return how often each item comes soon after each other one."""
    counts = csr_matrix((log.shape[1], log.shape[1]), dtype=np.float32)
    for distance in range(1, _FOLLOWING_EVENTS + 1):
        first = np.flatnonzero(log.later >= distance)
        pairs = log.items[first], log.items[first + distance]
        counts += csr_matrix((np.full(len(first), 1 / distance, np.float32), pairs), counts.shape)
    return _shares(counts, _NEIGHBOURS)


@dataclass
class Retrievers:
    """All the methods, fitted to one log."""

    log: Log
    catalogue: Catalogue
    weights: Mapping[str, csr_matrix]

    @classmethod
    def fit(cls, log: Log, catalogue: Catalogue, ease_weights: csr_matrix) -> "Retrievers":
        weights = {"ease": ease_weights, "neighbours": _neighbours(log), "followers": _followers(log)}
        fitted = cls(log, catalogue, weights)
        periods = np.searchsorted(fitted._period_ends, log.times)
        counts = csr_matrix((np.ones(len(log), np.float32), (periods, log.items)), (_PERIODS, log.shape[1]))
        # Row p sums the periods before p, with the nearest counting most.
        ages = np.arange(_PERIODS + 1)[:, None] - np.arange(_PERIODS)
        weights["trends"] = _shares(csr_matrix(np.where(ages > 0, 0.5 ** ages.clip(0), 0)) @ counts, _BY_TRAIT)
        if catalogue.item_traits.nnz:
            # Among the many items of a broad trait, the popular ones are kept.
            popular = csr_matrix(catalogue.item_traits.T @ diags(1 + np.log1p(fitted.counts) / 10))
            weights["traits"] = _pruned_product(identity(popular.shape[0], format="csr"), popular, _BY_TRAIT)
        if catalogue.user_traits.nnz:
            weights["peers"] = _shares(csr_matrix((catalogue.user_traits > 0).T @ log.matrix()), _BY_TRAIT)
        return fitted

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.log.items, minlength=self.log.shape[1])

    @cached_property
    def popular(self) -> np.ndarray:
        """Return every item that has events or is in the table of items, the commonest first."""
        order = np.argsort(-self.counts, kind="stable")
        return order[((self.counts > 0) | self.catalogue.is_listed)[order]].astype(np.int32)

    @cached_property
    def _period_ends(self) -> np.ndarray:
        return np.asarray(np.quantile(self.log.times, np.arange(1, _PERIODS + 1) / _PERIODS, method="higher"))

    def products(self, queries: Queries) -> dict[str, tuple[csr_matrix, csr_matrix]]:
        """Return, by each method's name, the two matrices whose product is its scores."""
        history, catalogue = queries.history, self.catalogue
        had, recent = history.matrix(), history.matrix(recency(history))
        periods = np.searchsorted(self._period_ends, queries.now, "right")
        asked: dict[str, tuple[str, Callable[[], csr_matrix]]] = {
            EASE: ("ease", lambda: had),
            "EASE on recent events": ("ease", lambda: recent),
            NEIGHBOURS: ("neighbours", lambda: had),
            "what comes next": ("followers", lambda: history.matrix(recency(history) ** 2)),
            "recent popularity": ("trends", lambda: identity(_PERIODS + 1, format="csr")[periods]),
            "items with like traits": ("traits", lambda: catalogue.tastes(history, recency(history))),
            "popularity among like users": ("peers", lambda: catalogue.traits_of_users(queries.users)),
        }
        return {name: (query(), self.weights[key]) for name, (key, query) in asked.items() if key in self.weights}

    def top(self, queries: Queries, name: str, count: int) -> np.ndarray:
        """Return one method's best items for each query. Popularity fills in where it has too few."""
        had = queries.history.matrix()
        best = np.zeros((len(queries), 0), np.int32)
        if name != POPULARITY:
            best = top_of_product(*self.products(queries)[name], had, min(count, _EASE_WEIGHTS))[0]
        return merged(best, had, self.popular, count)
