"""What a colleague would try first on texts: TF-IDF with a linear model, or BM25."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import counted
from nbtrain.data.split import sample_positions
from nbtrain.data.values import as_texts

# These bounds keep it to a few seconds.
_TEXT_CHARACTERS, _MOST_CHARACTERS, _SPELT_CHARACTERS = 2000, 8_000_000, 1_000_000
_MOST_ROWS, _MOST_TARGETS, _SOLVED_ROWS = 50_000, 1_000_000, 2000
_FOLDS = 3
_WORD = r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]|\w+|\S"
"""In a script with no spaces, each character counts as a word."""


def texts_of(frame: pd.DataFrame, columns: list[str]) -> list[str]:
    rows = zip(*(as_texts(frame[name]) for name in columns), strict=True)
    return [" ".join(text[:_TEXT_CHARACTERS] for text in row) for row in rows]


def affordable_rows(texts: list[str], outputs: int) -> np.ndarray:
    """Return the positions of the training rows that there is time for."""
    by_length = len(texts) * _MOST_CHARACTERS // max(sum(map(len, texts)), 1)
    return sample_positions(len(texts), min(_MOST_ROWS, _MOST_TARGETS // outputs, by_length), seed=0)


def ridge_scores(
    texts: list[str], targets: np.ndarray, asked: list[str], columns: tuple[np.ndarray, np.ndarray] | None = None
) -> np.ndarray:
    """Fit a ridge regression to each column of `targets`, and return what they give for the `asked` texts.

    `columns` are further numbers for the texts, and for those that are asked.
    """
    from scipy.sparse import hstack
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_union

    views = [TfidfVectorizer(token_pattern=_WORD, ngram_range=(1, 2), sublinear_tf=True)]
    if sum(map(len, [*texts, *asked])) <= _SPELT_CHARACTERS:  # Pieces of words matter most where rows are few.
        views.append(TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True))
    features, means = make_union(*views), targets.mean(axis=0)
    model = Ridge(fit_intercept=False, solver="cholesky" if len(texts) <= _SOLVED_ROWS else "sparse_cg", tol=1e-2)
    sides = [features.fit_transform(texts), features.transform(asked)]
    if columns and columns[0].size:
        sides = [hstack([side, own - columns[0].mean(axis=0)], "csr") for side, own in zip(sides, columns, strict=True)]
    return np.asarray(model.fit(sides[0], targets - means).predict(sides[1]).reshape(len(asked), -1) + means)


def cross_fitted_scores(texts: list[str], targets: np.ndarray, asked: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Score each of the texts by a model of the others, and the asked ones by the mean of those models."""
    rows, own, others = np.array(texts, dtype=object), np.zeros(targets.shape), []
    for fold in range(_FOLDS):
        is_held = np.arange(len(texts)) % _FOLDS == fold
        scores = ridge_scores(list(rows[~is_held]), targets[~is_held], [*rows[is_held], *asked])
        own[is_held] = scores[: is_held.sum()]
        others.append(scores[is_held.sum() :])
    return own, np.mean(others, axis=0)


def in_words(used: int, rows: int, also: str = "") -> str:
    sample = f" on {counted(used, 'row')}" if used < rows else ""
    return f"TF-IDF {also}with a linear model{sample} gives"


def spelling_vectors(texts: list[str]) -> Any:
    """Return a sparse TF-IDF vector for each text, of pieces of words, which serve every script."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    pieces = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True)
    return pieces.fit_transform([text[:_TEXT_CHARACTERS] for text in texts])


def bm25(texts: list[str], corpus: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Index the texts at the positions `corpus`, and return the function that scores other positions against them."""
    from bm25s import BM25

    words = [re.findall(_WORD, text.casefold()) for text in texts]
    index = BM25()
    index.index([words[text] for text in corpus], show_progress=False)
    return lambda queries, _: np.array([index.get_scores(words[query]) for query in queries])
