"""The errors that users see, and helpers for wording them."""

import difflib
import functools
import importlib.util
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from nbtrain.core.text import without_escapes

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)


class _PlainError(Exception):
    def __str__(self) -> str:
        """A message quotes the user's data, and Python prints it to the terminal as it is."""
        return without_escapes(super().__str__())

    def _render_traceback_(self) -> list[str]:
        """IPython shows this instead of a traceback, which would only point into nbtrain."""
        return [f"{type(self).__name__}: {self}"]


class InputError(_PlainError, ValueError):
    """A mistake in the data or the options. The message says where it is and what to type instead."""


class UnknownLayout(InputError):
    """The fields that an engine wants were not found. A launch adds the first record, and a --map to start from."""


class OtherEngine(InputError):
    """The data is for another engine, which does what was asked when it gets these further options."""

    def __init__(self, reason: str, engine: str, options: dict[str, str], replaced: tuple[str, ...] = ()) -> None:
        """The `replaced` options are the ones that those take the place of."""
        self.reason, self.engine, self.options, self.replaced = reason, engine, options, replaced
        self.line = " ".join([f"%{engine}", *(f"--{name} {value}" for name, value in options.items())])
        super().__init__(f"{reason}, which {self.line} trains on.")


class RunFailed(_PlainError, RuntimeError):
    """A run or its model server ended in failure. The message gives the cause and a next step."""


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch and the libraries under it raise a RuntimeError that says so in their own words."""
    signs = ("out of memory", "can't allocate memory", "bad_alloc", "cublas_status_alloc_failed")
    is_named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_named or any(sign in str(error).lower() for sign in signs)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence with a leading space that names the nearest choice, or nothing if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    folded = word.casefold()
    for near in difflib.get_close_matches(folded, by_folded, cutoff=0.65):
        shorter, longer = sorted((folded, near), key=len)
        # Short words share many letters by chance, as loss and hosts do.
        if shorter in longer or sorted(folded) == sorted(near) or _likeness(folded, near) >= 0.75:
            return f" Did you mean {by_folded[near]}?"
    return ""


def _likeness(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first, second).ratio()


def listing(items: Iterable[object], most: int = 8) -> str:
    """Return the first few items, and a count of the rest."""
    items = list(items)
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def require_package(module: str, needed_by: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"{needed_by} needs {module}, which is not installed. "
            f'In nbtrain\'s source folder, run: pip install ".[{extra}]"'
        )


def check_keywords(function: Callable[..., Any], given: Iterable[str], name: str, *, filled: int = 0) -> None:
    """The first `filled` parameters are the caller's own, and no keyword may name them."""
    parameters = list(inspect.signature(function).parameters.values())
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    named = [one for one in parameters[filled:] if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    known, taken = [one.name for one in named], [one.name for one in parameters[:filled]]
    for keyword in given:
        if keyword in taken or (keyword not in known and not takes_any):
            others = f" It takes {listing(known, 20)}." if known else ""
            raise InputError(f"{name} does not take {keyword}.{did_you_mean(keyword, known)}{others}")


def checking_keywords(function: _Function, filled: int = 0) -> _Function:
    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        if keywords:
            check_keywords(function, keywords, function.__name__, filled=filled)
        return function(*arguments, **keywords)

    return checked  # type: ignore[return-value]


def members_checking_keywords(cls: _Class) -> _Class:
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, checking_keywords(member, filled=1))
    return cls
