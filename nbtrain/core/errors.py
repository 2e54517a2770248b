"""The errors that users see, and helpers for wording them."""

import difflib
from collections.abc import Iterable


class _PlainError(Exception):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this instead of a traceback, which would only point into nbtrain."""
        return [f"{type(self).__name__}: {self}"]


class InputError(_PlainError, ValueError):
    """A mistake in the data or the options. The message says where it is and what to type instead."""


class RunFailed(_PlainError, RuntimeError):
    """A run or its model host ended in failure. The message gives the cause and a next step."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence with a leading space that names the nearest choice, or nothing if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    near = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.65)
    return f" Did you mean {by_folded[near[0]]}?" if near else ""


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, and a count of the rest."""
    items = list(items)
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
