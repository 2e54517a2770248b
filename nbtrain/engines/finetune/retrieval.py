"""Score vectors by what they find: each evaluation query searches the evaluation texts."""

from typing import Any

import numpy as np

from nbtrain.engines.finetune.data.pairs import Matches
from nbtrain.engines.finetune.scores import Tally

DEPTH, SCALE = 10, 20.0
"""Results that count, and the factor from a cosine to a logit."""
_CHUNK_CELLS = 1 << 23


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
