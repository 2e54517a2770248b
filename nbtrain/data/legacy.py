"""A run that began under nbtrain 0.1.0 goes on with the rows that it began with, even where that release misread them.

Each corrected reading asks `keeps`, and only where the correction would change something.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

_WARN: ContextVar[Callable[[str], None] | None] = ContextVar("warn", default=None)


@contextmanager
def reading(warn: Callable[[str], None]) -> Iterator[None]:
    token = _WARN.set(cache(warn))
    try:
        yield
    finally:
        _WARN.reset(token)


def is_on() -> bool:
    return _WARN.get() is not None


def keeps(misreading: str) -> bool:
    """Whether to misread. If so, the user is told."""
    if warn := _WARN.get():
        warn(
            f"This run began under an earlier nbtrain, which took {misreading}. It goes on with the same rows. "
            "Run its line with --fresh to have the data read rightly."
        )
    return warn is not None
