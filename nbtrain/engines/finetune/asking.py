"""Which rows to ask a person about, and how good their labels have made a linear model so far."""

from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from nbtrain.engines.finetune.ridge import fit_ridge
from nbtrain.training.evaluation import FEWEST_ROWS, Interval, of_share

_RANDOM_EVERY = 5
_VARIED_ROWS, _VARIED_PER_CLASS = 20, 2
_CANDIDATES, _CLOSE_CALLS_PER_PICK = 1500, 5
_CURVE_POINTS = 6


@dataclass(frozen=True)
class Known:
    """What has been decided. Rows are numbered in a random order, so the first of them are a random sample."""

    labels: dict[int, int]
    """Each labelled row's class, in the order in which they were labelled."""
    skipped: frozenset[int]

    def is_open(self, row: int) -> bool:
        return row not in self.labels and row not in self.skipped

    def scoring_rows(self, rows: int) -> list[int]:
        """Return the labelled rows before the first open one. No model had a say in their being among those."""
        return [row for row in takewhile(lambda row: not self.is_open(row), range(rows)) if row in self.labels]


@dataclass(frozen=True)
class Score:
    accuracy: float
    interval: Interval | None
    rows: int
    curve: list[tuple[int, float]]
    """The accuracy on the same rows, had fewer labels been given."""


def class_scores(vectors: np.ndarray, labels: dict[int, int]) -> np.ndarray | None:
    """Return each row's score for each class, or None before there are two. A labelled row's is from the other rows."""
    rows, classes = np.array(list(labels), dtype=int), np.array(list(labels.values()), dtype=int)
    if len(set(classes)) < 2:
        return None
    ridge = fit_ridge(vectors[rows], np.eye(classes.max() + 1, dtype=vectors.dtype)[classes])
    scores = ridge.scores(vectors)
    scores[rows] = ridge.left_out
    return scores


def next_rows(vectors: np.ndarray, known: Known, scores: np.ndarray | None, count: int) -> list[int]:
    """Return varied rows at first, and close calls later. Every fifth is the next at random."""
    open_rows = [row for row in range(len(vectors)) if known.is_open(row)]
    classes, count = len(set(known.labels.values())), min(count, len(open_rows))
    if not count:
        return []
    if scores is None or len(known.labels) < max(_VARIED_ROWS, _VARIED_PER_CLASS * classes):
        candidates, covering = np.array(open_rows[: max(_CANDIDATES, count)]), list(known.labels)
    else:
        best = np.sort(scores[open_rows], axis=1)
        closest = np.argsort(best[:, -1] - best[:, -2], kind="stable")[: _CLOSE_CALLS_PER_PICK * count]
        candidates, covering = np.array(open_rows)[closest], []
    chosen: list[int] = []
    sides = iter(_most_typical(vectors, candidates, covering, count)), iter(open_rows)
    for turn in range(len(known.labels), len(known.labels) + count):
        chosen.append(next(row for row in sides[turn % _RANDOM_EVERY == 0] if row not in chosen))
    return chosen


def _most_typical(vectors: np.ndarray, candidates: np.ndarray, covering: list[int], count: int) -> list[int]:
    """Take in turn the candidate that is like the most others which no row so far is like."""
    own = vectors[candidates]
    likeness, covered = own @ own.T, (own @ vectors[covering].T).max(axis=1, initial=0)
    places: list[int] = []
    for _ in range(count):
        gains = (likeness - covered).clip(0).sum(axis=1)
        gains[places] = -1
        places.append(int(gains.argmax()))
        covered = np.maximum(covered, likeness[places[-1]])
    return [int(row) for row in candidates[places]]


def score_of(vectors: np.ndarray, known: Known) -> Score | None:
    """Score the rows that were drawn at random, each by a model that did not learn it."""
    scoring, labels = known.scoring_rows(len(vectors)), list(known.labels.items())
    if len(scoring) < FEWEST_ROWS:
        return None
    truth, curve = [known.labels[row] for row in scoring], []
    for count in np.unique(np.linspace(0, len(labels), _CURVE_POINTS + 1).astype(int)).tolist():
        if (scores := class_scores(vectors, dict(labels[:count]))) is not None:
            curve.append((count, float(np.mean(scores[scoring].argmax(axis=1) == truth))))
    return Score(curve[-1][1], of_share(curve[-1][1], len(scoring)), len(scoring), curve) if curve else None
