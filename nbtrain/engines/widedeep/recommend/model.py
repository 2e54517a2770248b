"""A recommender's folder, and the model that answers from it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import load_npz, save_npz

from nbtrain.engines.widedeep.recommend.candidates import CANDIDATES, Finder
from nbtrain.engines.widedeep.recommend.catalogue import Catalogue
from nbtrain.engines.widedeep.recommend.log import Log, Queries
from nbtrain.engines.widedeep.recommend.network import Pairs, logits_of, prior, ranked
from nbtrain.engines.widedeep.recommend.notes import Notes
from nbtrain.engines.widedeep.recommend.retrieval import Retrievers, ease
from nbtrain.engines.widedeep.recommend.sparse import merged
from nbtrain.engines.widedeep.table import SignTable

RETRIEVAL = "retrieval"
"""The subfolder of all that training the network does not change."""
QUERIES_AT_ONCE = 256
_EVENTS = "events.npz"


def fit_retrievers(log: Log, catalogue: Catalogue, penalty: float) -> Retrievers:
    """`penalty` is EASE's for each event, so that its scores are alike on a part of a log and on the whole."""
    return Retrievers.fit(log, catalogue, ease(log, penalty * len(log)))


def save_retrieval(folder: Path, retrievers: Retrievers, is_held: np.ndarray) -> None:
    folder.mkdir(exist_ok=True)
    retrievers.catalogue.save(folder)
    np.savez(folder / _EVENTS, **dataclasses.asdict(retrievers.log), is_held=is_held)
    for name, weights in retrievers.weights.items():
        save_npz(folder / f"weights-{name}.npz", weights, compressed=False)


@dataclass
class Recommender:
    notes: Notes
    finder: Finder
    is_held: np.ndarray
    table: SignTable
    network: Any
    """The SavedModel of the dense part. None if the leading retriever answers alone."""
    check_cancelled: Callable[[], None] = lambda: None

    @classmethod
    def load(cls, folder: Path) -> "Recommender":
        notes, files = Notes.load(folder), folder / RETRIEVAL
        with np.load(files / _EVENTS) as saved:
            events = dict(saved)
        is_held, at_end = events.pop("is_held"), bool(events.pop("asks_at_end"))
        users, items = events.pop("shape").tolist()
        weights = {path.stem.removeprefix("weights-"): load_npz(path) for path in files.glob("weights-*.npz")}
        retrievers = Retrievers(Log(**events, shape=(users, items), asks_at_end=at_end), Catalogue.load(files), weights)
        table, network = SignTable(notes.embed_size, "adagrad"), None
        if notes.uses_network:
            from nbtrain.engines.widedeep.dense import open_saved

            table.load(folder, with_state=False)
            network = open_saved(folder)
        return cls(notes, Finder(retrievers, notes.leader), is_held, table, network)

    @property
    def log(self) -> Log:
        return self.finder.retrievers.log

    @property
    def catalogue(self) -> Catalogue:
        return self.finder.retrievers.catalogue

    @cached_property
    def as_evaluated(self) -> "Recommender":
        """Return the model as it was before it learned its held-out events."""
        retrievers = fit_retrievers(self.log.take(~self.is_held), self.catalogue, self.notes.penalty)
        return dataclasses.replace(self, finder=Finder(retrievers, self.notes.leader))

    def top(self, users: np.ndarray, count: int, *, at_end: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return each user's best items and their scores. A row ends in UNKNOWN if the catalogue runs out."""
        count = min(count, len(self.catalogue.items))
        items, scores = np.zeros((len(users), count), np.int32), np.zeros((len(users), count))
        for start in range(0, len(users), QUERIES_AT_ONCE):
            self.check_cancelled()
            rows = slice(start, start + QUERIES_AT_ONCE)
            items[rows], scores[rows] = self._top(self.log.after_all(users[rows], at_end=at_end), count)
        return items, scores

    def _top(self, queries: Queries, count: int) -> tuple[np.ndarray, np.ndarray]:
        retrievers = self.finder.retrievers
        if self.network is None:
            items = retrievers.top(queries, self.notes.leader, CANDIDATES)
            items, scores = ranked(items, prior(items))
        else:
            found = self.finder.find(queries)
            pairs = Pairs(self.catalogue, queries, found.items)
            weights = self.table.weights(self.table.find(pairs.signs, add=False))
            scaling = np.array(self.notes.scaling, np.float32)
            items, scores = ranked(found.items, logits_of(pairs, weights, found, scaling, self._outputs))
        if count <= CANDIDATES:
            return items[:, :count], scores[:, :count]
        wishes = np.hstack([items, retrievers.top(queries, self.notes.leader, count)])
        items = merged(wishes, queries.history.matrix(), retrievers.popular, count)
        return items, np.pad(scores, ((0, 0), (0, count - CANDIDATES)))

    def _outputs(self, vectors: np.ndarray, numbers: np.ndarray, wide: np.ndarray) -> np.ndarray:
        return np.asarray(self.network.serve(vectors, numbers, wide[:, 0]))
