"""Events as arrays, user by user and in order of time, and the questions that are asked of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_matrix

from nbtrain.engines.widedeep.recommend.ids import UNKNOWN


def ranges(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the numbers from each start up to its end, one range after another."""
    sizes = ends - starts
    return np.asarray(np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum()))


@dataclass(frozen=True)
class Log:
    """Its events are sorted by user and then by time, and a user has each item once."""

    users: np.ndarray
    items: np.ndarray
    times: np.ndarray
    ratings: np.ndarray
    """In standard deviations from the mean, and 0 where there is none."""
    shape: tuple[int, int]
    """The number of users and of items, with those that have no events."""
    asks_at_end: bool = False
    """Whether what comes next is asked as of the log's end, and not as of each user's own last event."""

    def __len__(self) -> int:
        return len(self.users)

    def take(self, rows: np.ndarray) -> Self:
        return replace(
            self, users=self.users[rows], items=self.items[rows], times=self.times[rows], ratings=self.ratings[rows]
        )

    @cached_property
    def starts(self) -> np.ndarray:
        """Return where each user's events begin, and then their end."""
        return np.searchsorted(self.users, np.arange(self.shape[0] + 1))

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.starts)

    @cached_property
    def later(self) -> np.ndarray:
        """Return how many of its user's events follow each event."""
        return np.asarray(self.starts[self.users + 1] - 1 - np.arange(len(self)))

    @cached_property
    def first_of_tie(self) -> np.ndarray:
        """Return, for each event, the position of the first that has the same user and the same time."""
        is_first = np.ones(len(self), bool)
        is_first[1:] = (np.diff(self.users) != 0) | (np.diff(self.times) != 0)
        return np.maximum.accumulate(np.where(is_first, np.arange(len(self)), 0))

    @cached_property
    def end(self) -> float:
        return float(self.times.max())

    def matrix(self, values: np.ndarray | None = None) -> csr_matrix:
        """Return users x items, with a value for each event. The default is 1."""
        values = np.ones(len(self)) if values is None else values
        return csr_matrix((values.astype(np.float32), self.items.copy(), self.starts), self.shape)

    def has(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Say of each pair whether it is among the events."""
        own, asked = (
            who.astype(np.int64) * self.shape[1] + what for who, what in ((self.users, self.items), (users, items))
        )
        return np.asarray(np.isin(asked, own) & (users != UNKNOWN) & (items != UNKNOWN))

    def after_all(self, users: np.ndarray, *, at_end: bool = False) -> "Queries":
        """Ask what each user does after all of their events."""
        is_known = users != UNKNOWN
        starts, ends = (np.where(is_known, self.starts[users + step], 0) for step in (0, 1))
        now = np.where((ends == starts) | (at_end or self.asks_at_end), self.end, self.times[ends - 1])
        return self._queries(users, starts, ends, now)

    def before(self, events: np.ndarray) -> "Queries":
        """Ask what the users of these events do next, knowing only what they did strictly earlier."""
        users, ends = self.users[events], self.first_of_tie[events]
        starts, just_before = self.starts[users], np.nextafter(self.times[events], -np.inf)
        return self._queries(users, starts, ends, np.where(ends > starts, self.times[ends - 1], just_before))

    def _queries(self, users: np.ndarray, starts: np.ndarray, ends: np.ndarray, now: np.ndarray) -> "Queries":
        owners = np.repeat(np.arange(len(users)), ends - starts)
        history = replace(self.take(ranges(starts, ends)), users=owners, shape=(len(users), self.shape[1]))
        return Queries(users, history, now)


@dataclass(frozen=True)
class Queries:
    users: np.ndarray
    history: Log
    """What is known of each. Its users are the queries' positions."""
    now: np.ndarray
    """The time as of which an item counts as popular."""

    def __len__(self) -> int:
        return len(self.users)
