"""Which texts match, and what vectors find: each evaluation query searches the evaluation texts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nbtrain.data.labels import Labels
from nbtrain.data.values import as_numbers, as_texts
from nbtrain.training.evaluation import Tally

if TYPE_CHECKING:
    from nbtrain.engines.finetune.tasks.embed import Embed

_ONE_CHAIN = 0.9
DEPTH, SCALE = 10, 20.0
"""Results that count, and the factor from a cosine to a logit."""
_CHUNK_CELLS = 1 << 23


def distinct_texts(frame: pd.DataFrame, task: Embed, *, as_read: bool = False) -> tuple[np.ndarray, list[str]]:
    """Return the number of each cell's text, as rows x columns, and the texts. `as_read` puts their prefixes first."""
    numbers: dict[tuple[str, str], int] = {}
    codes = [
        [numbers.setdefault((task.prefix_of(side), text), len(numbers)) for text in as_texts(frame[name])]
        for side, name in enumerate(task.text)
        if name in frame.columns
    ]
    return np.array(codes, dtype=np.int64).T, [prefix + text if as_read else text for prefix, text in numbers]


@dataclass
class Matches:
    texts: np.ndarray
    """From `distinct_texts`."""
    classes: np.ndarray | None = None
    scores: np.ndarray | None = None

    @classmethod
    def of(cls, frame: pd.DataFrame, task: Embed) -> Matches:
        texts = distinct_texts(frame, task)[0]
        if task.pairing == "labels":  # Any classes will do, also ones that training never showed.
            return cls(texts, classes=Labels.of(frame[task.label]).ids(frame[task.label]))
        return cls(texts, scores=scores_of(frame[task.label]) if task.pairing == "scored" else None)

    def partners(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """For labelled texts: another row of each row's class, or the row itself if it has the class alone."""
        assert self.classes is not None
        members, firsts, sizes, places = self._by_class
        own = self.classes[rows]
        steps = 1 + random.integers(np.maximum(sizes[own] - 1, 1))
        return np.asarray(members[firsts[own] + (places[rows] + steps) % sizes[own]])

    def are_linked(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """For each of some texts and each of some others: whether the data says anywhere that they match."""
        if self._clusters is not None:
            return np.asarray(self._clusters[first][:, None] == self._clusters[second])
        shared = self._links[first] @ self._links[second].T
        return np.asarray(shared.toarray() > 0) | (first[:, None] == second)

    @cached_property
    def _by_class(self) -> tuple[np.ndarray, ...]:
        assert self.classes is not None
        members, sizes = np.argsort(self.classes, kind="stable"), np.bincount(self.classes)
        firsts = np.cumsum(sizes) - sizes
        return members, firsts, sizes, np.argsort(members) - firsts[self.classes]

    @cached_property
    def _links(self) -> Any:
        """Texts x what ties them together: their classes, or the rows in which they are a pair."""
        from scipy.sparse import csr_array

        rows = np.arange(len(self.texts))
        texts, ties = self.texts[:, :2].T.ravel(), np.tile(rows, 2) if self.classes is None else self.classes
        return csr_array((np.ones(len(texts)), (texts, ties)), shape=(self.texts.max() + 1, ties.max() + 1))

    @cached_property
    def _clusters(self) -> np.ndarray | None:
        """If a matches b and b matches c, a is no negative for c. None where such chains join nearly everything."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import connected_components

        if self.classes is not None:
            return None
        size = self.texts.max() + 1
        graph = csr_array((np.ones(len(self.texts)), (self.texts[:, 0], self.texts[:, 1])), shape=(size, size))
        clusters = connected_components(graph, directed=False)[1]
        return None if np.bincount(clusters[self.texts[:, 0]]).max() > _ONE_CHAIN * len(self.texts) else clusters


def scores_of(column: pd.Series) -> np.ndarray:
    return as_numbers(
        column,
        "Beside a pair of texts, --task embed takes a number that rises with their likeness, such as 0 and 1",
    )


def tally_of(vectors: Any, matches: Matches) -> Tally:
    """`vectors` are of unit length, one for each distinct text, and may be a sparse matrix."""
    texts = matches.texts
    if matches.scores is not None:
        first, second = vectors[texts[:, 0]], vectors[texts[:, 1]]
        products = first * second if isinstance(vectors, np.ndarray) else first.multiply(second)
        similarity = np.asarray(products.sum(axis=1), dtype=float).ravel()
        standard = (matches.scores - matches.scores.min()) / (np.ptp(matches.scores) or 1)
        return {"similarity": similarity, "truth": matches.scores, "loss": (similarity - standard) ** 2}
    corpus = texts[:, 0] if matches.classes is not None else np.unique(texts[:, 1:])
    size = max(_CHUNK_CELLS // len(corpus), 1)
    chunks = (np.arange(start, min(start + size, len(texts))) for start in range(0, len(texts), size))
    parts = [_search(vectors, matches, rows, corpus) for rows in chunks]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _search(vectors: Any, matches: Matches, rows: np.ndarray, corpus: np.ndarray) -> Tally:
    """A query with nothing to find has NaN for its scores."""
    from scipy.sparse import csr_array
    from scipy.special import logsumexp

    queries = matches.texts[rows, 0]
    similarity = vectors[queries] @ vectors[corpus].T
    similarity = similarity if isinstance(similarity, np.ndarray) else similarity.toarray()
    if matches.classes is not None:
        relevant, is_itself = matches.classes[rows, None] == matches.classes, rows[:, None] == np.arange(len(corpus))
    else:
        size = matches.texts.max() + 1
        pairs = csr_array((np.ones(len(matches.texts)), tuple(matches.texts[:, :2].T)), shape=(size, size))
        relevant = pairs[queries][:, corpus].toarray() > 0
        is_itself = (queries[:, None] == corpus) & ~relevant
    similarity, relevant = np.where(is_itself, -1e3, similarity), relevant & ~is_itself
    depth = min(DEPTH, len(corpus))
    top = np.argpartition(-similarity, depth - 1, axis=1)[:, :depth]
    top = np.take_along_axis(top, np.argsort(-np.take_along_axis(similarity, top, 1), axis=1, kind="stable"), 1)
    hits, wanted = np.take_along_axis(relevant, top, 1), relevant.sum(axis=1)
    discounts = 1 / np.log2(np.arange(depth) + 2)
    logits = SCALE * similarity
    scores = {
        "ndcg": hits @ discounts / np.cumsum(discounts)[wanted.clip(1, depth) - 1],
        "mrr": hits.any(axis=1) / (hits.argmax(1) + 1),
        "recall": hits.sum(axis=1) / wanted.clip(1),
        "accuracy": hits[:, 0],
        "loss": logsumexp(logits, 1) - logsumexp(np.where(relevant, logits, -1e5), 1),
    }
    nearest = top[:, 0] if matches.classes is not None else corpus[top[:, 0]]
    return {name: np.where(wanted > 0, values, np.nan) for name, values in scores.items()} | {"nearest": nearest}
