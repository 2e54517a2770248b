"""A misspelt keyword is a mistake in the input like any other, and gets the same kind of message."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from nbtrain.core.errors import InputError, did_you_mean, listing

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)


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
