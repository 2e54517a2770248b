"""The wide & deep network as a ranker: it gives each of a user's candidates a logit, and learns by a softmax."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from nbtrain.engines.widedeep.data.signs import mix
from nbtrain.engines.widedeep.exchange import pool, sum_rows, unpool
from nbtrain.engines.widedeep.recommend.candidates import Candidates
from nbtrain.engines.widedeep.recommend.catalogue import Catalogue, Signs
from nbtrain.engines.widedeep.recommend.ids import UNKNOWN
from nbtrain.engines.widedeep.recommend.log import Queries
from nbtrain.engines.widedeep.table import distinct

_RECENT_ITEMS = 20
_NO_ITEM = -1e4
"""The logit of a place that has no candidate."""
_AS_CANDIDATE, _AS_HISTORY = 1 << 40, 2 << 40
_RARE = -2


@njit(cache=True)
def _item_signs(items: Any, is_common: Any, role: int) -> Any:
    signs = np.empty(len(items), np.uint64)
    for place, item in enumerate(items):
        signs[place] = mix(np.uint64(role + (item if item == UNKNOWN or is_common[item] else _RARE)))
    return signs


def slot_count(catalogue: Catalogue) -> int:
    """Count the history, the candidate's id, and the slots of both tables."""
    return int(2 + catalogue.user_signs.counts.shape[1] + catalogue.item_signs.counts.shape[1])


def prior(items: np.ndarray) -> np.ndarray:
    """Return the logits that keep the candidates in their order. The network's are added to them."""
    return np.where(items == UNKNOWN, _NO_ITEM, -np.log(np.arange(items.shape[1]) + 3)).astype(np.float32)


class Pairs:
    """The signs of some users and of their candidates. Each user and each item is pooled once, and then paired."""

    def __init__(self, catalogue: Catalogue, queries: Queries, items: np.ndarray) -> None:
        recent = queries.history.take(queries.history.later < _RECENT_ITEMS)
        # A slot needs a value, so an empty history gets one of its own.
        history = np.insert(recent.items, recent.starts[:-1][recent.sizes == 0], UNKNOWN).astype(np.int64)
        users = catalogue.user_signs.take(np.where(queries.users == UNKNOWN, len(catalogue.users), queries.users))
        asked, self._item_rows = np.unique(items.clip(0).ravel().astype(np.int64), return_inverse=True)
        self._user_rows = np.repeat(np.arange(len(items)), items.shape[1])
        own_signs = _item_signs(asked, catalogue.is_common, _AS_CANDIDATE)
        self._sides: list[Signs] = [
            users.after(recent.sizes.clip(1), _item_signs(history, catalogue.is_common, _AS_HISTORY)),
            catalogue.item_signs.take(asked).after(np.ones(len(asked), int), own_signs),
        ]
        self.signs, positions = distinct(np.concatenate([side.signs for side in self._sides]))
        self._positions = np.split(positions, [len(self._sides[0].signs)])

    def pooled(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's vectors and its summed wide weights, given the weights of the `signs`."""
        (_, of_users), (wide, of_items) = (
            pool(weights, positions, side.counts, *_roles(side), 1, len(side.counts))
            for side, positions in zip(self._sides, self._positions, strict=True)
        )
        # A user's own wide weights would add the same to all of their candidates.
        vectors = np.concatenate([of_users.take(self._user_rows, 0), of_items.take(self._item_rows, 0)], axis=1)
        return vectors, wide.sum(1).take(self._item_rows, 0)

    def updates(self, of_vectors: np.ndarray, of_wide: np.ndarray) -> np.ndarray:
        """Return the gradients of the `signs` as `unpool` does, given those of what `pooled` gave."""
        parts, updates = np.split(of_vectors, [self._sides[0].counts.shape[1]], axis=1), []
        for side, positions, rows, part in zip(
            self._sides, self._positions, (self._user_rows, self._item_rows), parts, strict=True
        ):
            size, slots = side.counts.shape
            vectors = sum_rows(part.reshape(len(rows), slots * part.shape[2]).copy(), rows, size)
            gradients = sum_rows(of_wide, rows, size), vectors.reshape(size, slots, part.shape[2])
            clicks, variances = np.zeros(size, np.float32), np.zeros((slots, 1), np.float32)
            updates.append(
                unpool(*gradients, clicks, positions, side.counts, *_roles(side), variances, len(self.signs))
            )
        return np.asarray(updates[0] + updates[1])


def _roles(side: Signs) -> tuple[np.ndarray, np.ndarray]:
    """Every slot is both wide and deep."""
    return np.ones(side.counts.shape[1], bool), np.arange(side.counts.shape[1])


def standardised(numbers: np.ndarray, scaling: np.ndarray) -> np.ndarray:
    """Return a row for each candidate. `scaling` has each feature's mean and deviation."""
    return np.asarray((numbers.reshape(-1, numbers.shape[2]).astype(np.float32) - scaling[0]) / scaling[1])


def logits_of(
    pairs: Pairs, weights: np.ndarray, found: Candidates, scaling: np.ndarray, network: Callable[..., np.ndarray]
) -> np.ndarray:
    """`network` takes vectors, numbers and wide sums, and gives a logit for each row."""
    vectors, wide = pairs.pooled(weights)
    outputs = network(vectors, standardised(found.numbers, scaling), wide)
    return np.asarray(outputs.reshape(found.items.shape) + prior(found.items))


def ranked(items: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the candidates from best to worst, with each one's probability of being the next among them."""
    order = np.argsort(-logits, axis=1, kind="stable")
    chances = np.exp(logits.astype(np.float64) - logits.max(1, keepdims=True))
    chances /= chances.sum(1, keepdims=True)
    return np.take_along_axis(items, order, 1), np.take_along_axis(chances, order, 1)
