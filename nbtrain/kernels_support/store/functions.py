"""Notebook functions travel to workers by cloudpickle, and are known by their code and the values that they use."""

import dis
import hashlib
import inspect
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.core.files import digest
from nbtrain.data import snapshots

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def pack(function: Callable[..., Any], flag: str) -> tuple[bytes, str]:
    """The bytes to store, and a key that is the same in any kernel."""
    try:
        content, key = cloudpickle.dumps(function), digest(_describe(function, []))
    except Exception as error:
        raise InputError(
            f"{flag} cannot be sent to the worker, because of something that it uses ({error}). "
            "Create files, locks and connections inside the function."
        ) from None
    # The function may import the user's own modules.
    return pickle.dumps(([str(Path(entry).resolve()) for entry in sys.path], content)), key


def unpack(path: Path) -> Any:
    """This runs code from the run's folder, so only workers call it."""
    search_path, content = pickle.loads(path.read_bytes())
    sys.path += [entry for entry in search_path if entry not in sys.path]
    return pickle.loads(content)


def _describe(value: Any, within: list[int]) -> Any:
    """A pickle will not do as a key: it holds the cell's file name, and sets in any order."""
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    if id(value) in within:
        return within.index(id(value))
    each = partial(_describe, within=[*within, id(value)])
    match value:
        case ModuleType():
            return value.__name__
        case CodeType():
            return [value.co_code.hex(), value.co_names, each(value.co_consts)]
        case FunctionType() if _is_users(value):
            used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
            return each(
                [
                    value.__code__,
                    value.__defaults__,
                    value.__kwdefaults__,
                    used,
                    [cell.cell_contents for cell in value.__closure__ or ()],
                ]
            )
        case MethodType():
            return each([value.__func__, value.__self__])
        case partial():
            return each([value.func, value.args, value.keywords])
        case type() if _is_users(value):
            return each(
                [
                    value.__bases__,
                    {name: item for name, item in vars(value).items() if callable(item) or name[:1] != "_"},
                ]
            )
        case staticmethod() | classmethod():
            return each(value.__func__)
        case property():
            return each(value.fget)
        case dict():
            return [each(item) for item in value.items()]
        case list() | tuple():
            return [each(item) for item in value]
        case set() | frozenset():
            return sorted(digest(each(item)) for item in value)
        case pd.DataFrame():
            return hashlib.sha256(snapshots.to_bytes(value)).hexdigest()
    if hasattr(value, "detach") and hasattr(value, "numpy"):  # A tensor's pickle holds its address.
        return each(value.detach().cpu().float().numpy())
    if (
        hasattr(value, "__dict__")
        and not isinstance(value, type)
        and (_is_users(type(value)) or hasattr(value, "state_dict"))
    ):
        return each([type(value), vars(value)])
    return hashlib.sha256(cloudpickle.dumps(value)).hexdigest()


def _names(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_users(thing: Any) -> bool:
    file = getattr(inspect.getmodule(thing), "__file__", None)
    return thing.__module__ == "__main__" or (file is not None and not file.startswith(_INSTALLED))
