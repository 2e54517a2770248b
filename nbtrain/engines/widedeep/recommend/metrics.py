"""nDCG and recall at 10 over the whole catalogue, from a tally with a row for each held-out event."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from nbtrain.engines.widedeep.recommend.columns import Columns
from nbtrain.engines.widedeep.recommend.ids import UNKNOWN, Ids, keys_of
from nbtrain.engines.widedeep.recommend.log import Log
from nbtrain.training.evaluation import Evaluation, Interval, Measure, Measures, Tally, bootstrap

TOP = 10
DISCOUNTS = np.concatenate([[0], 1 / np.log2(np.arange(TOP) + 2)])
"""By rank. Rank 0 stands for an item that was not recommended."""


def _ndcg(users: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    ideal = np.cumsum(DISCOUNTS)[np.bincount(users).clip(max=TOP)]
    return np.asarray(np.bincount(users, DISCOUNTS[ranks]) / ideal)


def _recall(users: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    return np.asarray(np.bincount(users, ranks > 0) / np.bincount(users))


def _mean_over_users(figure: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Measure:
    """Return a measure in which each user counts once, and whose interval resamples users."""

    def by_user(tally: Tally) -> np.ndarray:
        return figure(pd.factorize(tally["user"])[0], tally["rank"])

    def interval(tally: Tally) -> Interval | None:
        values = by_user(tally)
        return bootstrap(lambda users: float(values[users].mean()), len(values), is_share=True)

    return Measure(lambda tally: float(by_user(tally).mean()), formula=interval)


def is_ahead(ours: Tally, theirs: Tally) -> bool:
    """Say whether our nDCG is higher on the same users by more than a standard error."""
    gains = _ndcg(ours["user"], ours["rank"]) - _ndcg(theirs["user"], theirs["rank"])
    return bool(gains.mean() > gains.std() / np.sqrt(len(gains)))


MEASURES: Measures = {"ndcg": _mean_over_users(_ndcg), "recall": _mean_over_users(_recall)}


@dataclass
class Truth:
    """The events that recommendations are scored against."""

    frame: pd.DataFrame
    """The user's own rows."""
    columns: Columns
    users: np.ndarray
    items: np.ndarray

    @classmethod
    def of(cls, frame: pd.DataFrame, columns: Columns, users: Ids, items: Ids) -> "Truth":
        return cls(frame, columns, users.find(frame[columns.user]), items.find(frame[columns.item]))

    def __len__(self) -> int:
        return len(self.frame)

    def without_repeats(self, log: Log) -> "Truth":
        """Leave out the pairs that the log or an earlier row has, since no user is offered an item twice."""
        pairs = pd.DataFrame({"user": self.owners, "item": keys_of(self.frame[self.columns.item])})
        kept = ~(pairs.duplicated().to_numpy() | log.has(self.users, self.items))
        return Truth(self.frame[kept], self.columns, self.users[kept], self.items[kept])

    @cached_property
    def owners(self) -> np.ndarray:
        """Number each event's user from 0, and so tell unknown users apart too."""
        strangers = pd.factorize(keys_of(self.frame[self.columns.user]))[0]
        return np.asarray(pd.factorize(np.where(self.users == UNKNOWN, -1 - strangers, self.users))[0])

    @cached_property
    def asked(self) -> np.ndarray:
        """Return the users to recommend for, in the order of `owners`."""
        return np.asarray(self.users[np.unique(self.owners, return_index=True)[1]])

    def tally(self, recommended: np.ndarray) -> Tally:
        """`recommended` has a row of items for each of the `asked` users."""
        is_hit = (recommended[self.owners, :TOP] == self.items[:, None]) & (self.items != UNKNOWN)[:, None]
        return {"user": self.owners, "rank": np.where(is_hit.any(1), is_hit.argmax(1) + 1, 0)}

    def evaluation(self, recommended: np.ndarray, items: Ids) -> Evaluation:
        tally, lists = self.tally(recommended), as_lists(recommended[:, :TOP], items)
        predictions = pd.DataFrame(
            {
                "user": self.frame[self.columns.user].array,
                "truth": self.frame[self.columns.item].array,
                "prediction": [lists[owner] for owner in self.owners],
                "rank": np.where(tally["rank"] > 0, tally["rank"], np.nan),
                "score": DISCOUNTS[tally["rank"]],
            },
            self.frame.index,
        )
        result = Evaluation.of(MEASURES, predictions, tally)
        result.rows, result.units = self.frame, self.owners
        return result


def as_lists(recommended: np.ndarray, items: Ids) -> list[list[object]]:
    """Return each row's items in the user's own ids."""
    is_item = recommended != UNKNOWN
    own, ends = items.values.iloc[recommended[is_item]].tolist(), np.cumsum(is_item.sum(1)).tolist()
    return [own[start:end] for start, end in zip([0, *ends], ends, strict=False)]
