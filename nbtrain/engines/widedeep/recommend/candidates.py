"""A query's candidates, and the numbers that the network reads of each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nbtrain.engines.widedeep.recommend.log import Log, Queries
from nbtrain.engines.widedeep.recommend.retrieval import Retrievers, recency
from nbtrain.engines.widedeep.recommend.sparse import merged, overlaps, product_at, top_of_product

CANDIDATES, _FROM_THE_LEADER = 100, 40
_WINDOWS = (1 / 512, 1 / 64, 1 / 8, 1)
"""An item's popularity is counted among these shares of the log, going back from the query's time."""
_RATINGS_OF_A_MEAN = 5


@dataclass
class Candidates:
    items: np.ndarray
    """Queries x candidates, beginning with the leader's list. Rows end in UNKNOWN where the catalogue runs out."""
    numbers: np.ndarray
    """Queries x candidates x features."""

    def take(self, rows: np.ndarray | slice) -> "Candidates":
        return Candidates(self.items[rows], self.numbers[rows])


class Timeline:
    """Counts an item's events up to a moment, so that nothing after a query's time tells how popular the item is."""

    def __init__(self, log: Log) -> None:
        by_time = np.argsort(log.times, kind="stable")
        self.times, self._stride = log.times[by_time], len(log) + 1
        keys = log.items[by_time].astype(np.int64) * self._stride + np.arange(len(log))
        by_item = np.argsort(keys)
        self._keys = keys[by_item]
        self._ratings = np.concatenate([[0], np.cumsum(log.ratings[by_time][by_item], dtype=np.float64)])

    def clock(self, times: np.ndarray) -> np.ndarray:
        """Return how many events there had been by each time."""
        return np.searchsorted(self.times, times, "right")

    def features(self, items: np.ndarray, now: np.ndarray) -> list[np.ndarray]:
        total, clock = len(self.times), self.clock(now)[:, None]
        first_keys = items.astype(np.int64) * self._stride
        ends, features = np.searchsorted(self._keys, first_keys + clock), []
        for share in _WINDOWS:
            window = np.minimum(max(round(share * total), 1), clock)
            starts = np.searchsorted(self._keys, first_keys + clock - window)
            features.append(np.log1p(1000 * (ends - starts) / window.clip(1)))
        # The last window reaches back to the start of the log.
        for event in (starts.clip(max=total - 1), ends - 1):
            age = np.where(ends > starts, first_keys + clock - self._keys[event], total)
            features.append(np.log(age / total + 1e-4))
        return [*features, (self._ratings[ends] - self._ratings[starts]) / (ends - starts + _RATINGS_OF_A_MEAN)]


@dataclass
class Finder:
    retrievers: Retrievers
    leader: str
    """The method that did best on the evaluation events."""

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self.retrievers.log)

    def find(self, queries: Queries) -> Candidates:
        """Take the leader's list, and then one item from each method in turn."""
        retrievers, had = self.retrievers, queries.history.matrix()
        products = retrievers.products(queries)
        lists = [top_of_product(*product, had, CANDIDATES // 2)[0] for product in products.values()]
        in_turn = np.stack(lists, axis=2).reshape(len(queries), -1)
        leading = dict(zip(products, lists, strict=True)).get(self.leader, in_turn[:, :0])
        wishes = np.hstack([merged(leading, had, retrievers.popular, _FROM_THE_LEADER), in_turn])
        items = merged(wishes, had, retrievers.popular, CANDIDATES)

        features = [np.log(np.arange(1, CANDIDATES + 1))[None]]
        for scores in (product_at(*product, items) for product in products.values()):
            features += [np.arcsinh(1000 * scores), scores / np.abs(scores).max(1, keepdims=True).clip(1e-9)]
        features += self._timeline.features(items, queries.now)
        features += self._matches(queries.history, items)
        features += [one[:, None] for one in self._of_users(queries)]
        numbers = np.empty((*items.shape, len(features)), np.float16)
        for place, feature in enumerate(features):
            numbers[:, :, place] = feature
        return Candidates(items, numbers)

    def _matches(self, history: Log, items: np.ndarray) -> list[np.ndarray]:
        """Return how well each candidate goes with what the user liked, and with the traits of what they had."""
        catalogue = self.retrievers.catalogue
        liked = product_at(history.matrix(history.ratings), self.retrievers.weights["ease"], items)
        weightings = (np.ones(len(history)), recency(history) ** 2) if catalogue.item_traits.nnz else ()
        alike = [overlaps(catalogue.tastes(history, weights), catalogue.item_traits, items) for weights in weightings]
        return [np.arcsinh(1000 * liked), *alike]

    def _of_users(self, queries: Queries) -> list[np.ndarray]:
        """Return how much each user has done, how long ago, and how popular their items are."""
        history, timeline = queries.history, self._timeline
        total, weights = len(timeline.times), recency(history)

        def mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
            sums = [np.bincount(history.users, part, len(queries)) for part in (values * weights, weights)]
            return np.asarray(sums[0] / sums[1].clip(1e-9))

        ages = np.log((timeline.clock(queries.now)[history.users] - timeline.clock(history.times)) / total + 1e-4)
        popularity = np.log1p(1e4 * self.retrievers.counts[history.items] / total)
        everything = np.ones(len(history))
        return [
            np.log1p(history.sizes),
            mean(ages, weights),
            mean(popularity, everything),
            mean(popularity, weights**2),
        ]
