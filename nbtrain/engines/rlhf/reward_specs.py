"""What each --reward is, what it is called, and which arguments and columns it takes."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from types import CodeType
from typing import Any

from nbtrain.core.errors import InputError, did_you_mean, listing

Spec = str | Callable[..., Any]
"""A model, a check such as number:answer, or a function."""

CHECKS = ("exact", "number")
REPLY_ARGUMENTS = ("replies", "completions", "completion_ids")
OWN_ARGUMENTS = ("prompts", *REPLY_ARGUMENTS, "trainer_state", "log_metric", "log_extra")


def check_of(spec: Spec) -> tuple[str, str] | None:
    """Return the kind of check and its column."""
    kind, colon, column = spec.partition(":") if isinstance(spec, str) else ("", "", "")
    return (kind, column) if colon and kind in CHECKS else None


def is_model(spec: Spec) -> bool:
    return isinstance(spec, str) and not check_of(spec)


def name_of(spec: Spec) -> str:
    if isinstance(spec, str):
        return spec if check_of(spec) else PurePath(spec).name
    return name_of(spec.func) if isinstance(spec, partial) else getattr(spec, "__name__", type(spec).__name__)


def curve_names(specs: Sequence[Spec]) -> list[str]:
    """Return the metric of each reward. A name that is taken gets a number."""
    seen, names = Counter(["reward_before", "reward_after"]), []
    for spec in specs:
        name = "reward_" + re.sub(r"\W+", "_", name_of(spec)).strip("_")
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return names


@dataclass(frozen=True)
class Arguments:
    """How a function is called."""

    positional: bool
    """Its first two arguments are the prompts and the replies, both as text."""
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    takes_any: bool = False
    given: frozenset[str] = frozenset()
    """Those that already have a value, by their place or from `functools.partial`."""

    @property
    def named(self) -> tuple[str, ...]:
        return (*self.required, *self.optional)


def arguments_of(function: Callable[..., Any], columns: Collection[str] | None = None) -> Arguments:
    """Without `columns`, any name may be a column's. A ValueError completes the sentence "--reward ..."."""
    try:
        signature = inspect.signature(function)
    except (ValueError, TypeError):  # Compiled functions may not say.
        return Arguments(positional=True)
    parameters = list(signature.parameters.values())
    named = [one for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
    try:
        leading = signature.bind_partial("prompts", "replies").arguments
    except TypeError:
        leading = {}
    if any(one.name in REPLY_ARGUMENTS for one in named):
        first, second = [*leading, "", ""][:2]
        needs_more = any(one.default is one.empty and one.name not in leading for one in named)
        is_unknown = columns is not None and first not in OWN_ARGUMENTS and not column_for(first, columns)
        # TRL passes more than these two, so a function that takes no more was written for two lists of texts.
        is_plain = first in ("prompts", "prompt") and not takes_any
        positional = second in ("replies", "completions") and not needs_more and (is_unknown or is_plain)
    elif any(signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL for name in leading):
        return Arguments(positional=True)  # A wrapper would hand any keywords on to what may not take them.
    elif leading or takes_any:
        positional = bool(leading)
    else:
        bare = [one.replace(annotation=one.empty, default=one.empty) for one in parameters]
        raise ValueError(
            f"is called as f(prompts, replies), or by the names prompts, replies and any columns, and "
            f"{name_of(function)} takes {inspect.Signature(bare)}."
        )
    given = {*(leading if positional else ()), *(function.keywords if isinstance(function, partial) else ())}
    rest = [one for one in named if one.name not in given]
    required = tuple(one.name for one in rest if one.default is one.empty)
    optional = tuple(one.name for one in rest if one.name not in required)
    return Arguments(positional, required, optional, takes_any, frozenset(given))


def wanted_columns(specs: Sequence[Spec]) -> list[str]:
    """Return the columns that the rewards cannot do without."""
    return [check[1] for spec in specs if (check := check_of(spec))]


def columns_read(spec: Spec, columns: Sequence[str], source: str) -> list[str]:
    """Return the columns that a reward names: as its own, as arguments or, under **kwargs, as texts in its code."""
    if isinstance(spec, str):
        check = check_of(spec)
        required, optional = [check[1]] if check else [], []
    else:
        arguments = arguments_of(spec, columns)
        required = [name for name in arguments.required if name not in OWN_ARGUMENTS]
        optional = [*arguments.optional, *(_texts_in(spec) if arguments.takes_any else ())]
    for name in required:
        if not column_for(name, columns):
            known = [*columns, *(() if isinstance(spec, str) else OWN_ARGUMENTS[:3])]
            raise InputError(
                f"--reward {name_of(spec)} reads the column {name!r}, which {source} lacks.{did_you_mean(name, known)} "
                f"Its columns: {listing(columns, 20)}."
            )
    found = (column_for(name, columns) for name in (*required, *(n for n in optional if n not in OWN_ARGUMENTS)))
    return list(dict.fromkeys(filter(None, found)))


def misleading_name(spec: Spec, columns: Sequence[str]) -> str | None:
    """Return a warning, if the argument that gets the replies by its place is named as a column is."""
    if isinstance(spec, str) or not (arguments := arguments_of(spec, columns)).positional:
        return None
    names = list(inspect.signature(spec).parameters)[:2] if arguments.given else []
    if len(names) < 2 or not column_for(names[1], columns):
        return None
    return (
        f"--reward {name_of(spec)} is called as f(prompts, replies), so {names[0]} gets the prompts and {names[1]} the "
        f"model's replies. To give {names[1]} its column, name the other argument replies."
    )


def column_for(name: str, columns: Collection[str]) -> str | None:
    """An argument cannot have spaces, so `ground_truth` also finds "Ground Truth"."""

    def key(text: str) -> str:
        return re.sub(r"[\s-]+", "_", text.strip().casefold())

    matches = [name] if name in columns else [column for column in columns if key(column) == key(name)]
    return matches[0] if len(matches) == 1 else None


def _texts_in(function: Any) -> Iterator[str]:
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    pending: list[Any] = [code]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, CodeType | tuple):
            pending += value.co_consts if isinstance(value, CodeType) else value
