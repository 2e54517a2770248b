"""Notebook functions travel to workers by cloudpickle, and are known by their code and the values that they use."""

import dis
import hashlib
import importlib.util
import inspect
import json
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import pandas as pd

from nbtrain.core import migrate
from nbtrain.core.errors import InputError
from nbtrain.core.files import digest, read_json
from nbtrain.data import snapshots
from nbtrain.kernels_support.store import user_modules
from nbtrain.kernels_support.store.folder import ON_ANOTHER_MACHINE
from nbtrain.training.evaluation import Measure


class Packed(NamedTuple):
    files: dict[str, bytes]
    """By their suffix."""
    key: str
    """Of its code and the values that it uses. It is the same in any kernel."""
    imports: str
    """Of the user's modules that it uses as a whole, which `key` knows only by name."""
    texts: list[str]
    """The strings and paths that it holds."""


@dataclass
class _Modules:
    """Those that a description comes across."""

    defining: set[str] = field(default_factory=set)
    used_whole: set[str] = field(default_factory=set)
    texts: dict[str, None] = field(default_factory=dict)
    """Its strings and paths, in order."""
    is_copy: bool = False
    """Whether it was unpickled, so that a function of the user's may have come without its module."""


def pack(function: Callable[..., Any], flag: str) -> Packed:
    modules = _Modules()
    try:
        content, key = cloudpickle.dumps(function), digest(_describe(function, [], modules))
    except Exception as error:
        raise InputError(
            f"{flag} cannot be sent to the worker, because of something that it uses ({error}). "
            "Create files, locks and connections inside the function."
        ) from None
    # The function may import the user's own modules.
    files = {".pickle": pickle.dumps(([str(Path(entry).resolve()) for entry in sys.path], content))}
    used_whole = user_modules.sources_of(modules.used_whole)
    if sources := user_modules.sources_of(modules.defining) | used_whole:
        files[".json"] = json.dumps(sources).encode()
        if held := _by_value(function, (modules.defining & sources.keys()) - modules.used_whole):
            files[".held"] = pickle.dumps((key, held))
    return Packed(files, key, digest({name: kept["source"] for name, kept in used_whole.items()}), list(modules.texts))


def _by_value(function: Callable[..., Any], names: set[str]) -> bytes | None:
    """Pickle a function as the kernel holds it, which its modules' files may no longer give."""
    with ExitStack() as undo, suppress(Exception):  # Then the worker warns of any difference.
        for name in names - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        return bytes(cloudpickle.dumps(function)) if names else None
    return None


def unpack(path: Path) -> Any:
    """This runs code from the run's folder, so only workers call it."""
    search_path, content = pickle.loads(path.read_bytes())
    if ON_ANOTHER_MACHINE in os.environ:  # A shared disk would otherwise mix the notebook's packages with its own.
        search_path = [entry for entry in search_path if not re.search(r"/lib(64)?/python\d", entry)]
    sys.path += [entry for entry in search_path if entry not in sys.path]
    if sources := read_json(path.with_suffix(".json")):
        user_modules.import_from(sources)
    function = migrate.unpickle(content)
    if (path := path.with_suffix(".held")).exists():  # Only at need: multiprocessing cannot send such a function.
        key, held = pickle.loads(path.read_bytes())
        return migrate.unpickle(held) if differs_from(function, key) else function
    return function


def differs_from(function: Callable[..., Any], key: str) -> bool:
    """Say whether a module has given this process another function than the one that the notebook held."""
    modules = _Modules()
    try:
        own_key = digest(_describe(function, [], modules))
    except Exception:
        return False
    return own_key != key and bool(user_modules.sources_of(modules.defining))


def texts_in(function: Callable[..., Any]) -> list[str]:
    """Return the strings and paths in a function's code and in the values that it uses."""
    modules = _Modules(is_copy=True)
    with suppress(Exception):  # Not all that a worker's copy holds can be described.
        _describe(function, [], modules)
    return list(modules.texts)


def _describe(value: Any, within: list[int], modules: _Modules) -> Any:
    """A pickle will not do as a key: it holds the cell's file name, and sets in any order."""
    if isinstance(value, str | Path):
        modules.texts[str(value)] = None
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    if id(value) in within:
        return within.index(id(value))
    each = partial(_describe, within=[*within, id(value)], modules=modules)
    match value:
        case ModuleType():
            modules.used_whole.add(value.__name__)
            return value.__name__
        case CodeType():
            return [value.co_code.hex(), value.co_names, each(value.co_consts)]
        case FunctionType() if _is_users(value) or (modules.is_copy and not inspect.getmodule(value)):
            used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
            modules.defining.add(value.__module__)
            modules.used_whole.update(_imports(value.__code__, value.__globals__.get("__package__")))
            modules.used_whole.update(name for item in used.values() for name in _submodules(item, value.__code__))
            return each(
                [
                    value.__code__,
                    value.__defaults__,
                    value.__kwdefaults__,
                    used,
                    [cell.cell_contents for cell in value.__closure__ or ()],
                ]
            )
        case FunctionType() if _is_ours(value) and "<locals>" in value.__qualname__:
            # Its pickle would hold our code and its place, which change with every release.
            return [value.__qualname__, each([cell.cell_contents for cell in value.__closure__ or ()])]
        case Measure():
            return each(vars(value))
        case MethodType():
            return each([value.__func__, value.__self__])
        case partial():
            return each([value.func, value.args, value.keywords])
        case type() if _is_users(value):
            modules.defining.add(value.__module__)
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
    if inspect.isfunction(wrapped := getattr(value, "__wrapped__", None)) and _is_users(wrapped):
        modules.used_whole.add(wrapped.__module__)  # As under functools.cache, whose pickle holds only the name.
    return hashlib.sha256(cloudpickle.dumps(value)).hexdigest()


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _names(code: CodeType) -> Iterator[str]:
    steps = (step for part in _nested(code) for step in dis.get_instructions(part))
    return (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))


def _imports(code: CodeType, package: str | None) -> Iterator[str]:
    """Return what import statements inside a function may name."""
    steps = [step for part in _nested(code) for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (package or not level.argval):
            module = importlib.util.resolve_name("." * level.argval + step.argval, package)
            yield from (module, *(f"{module}.{member}" for member in members.argval or ()))


def _submodules(package: Any, code: CodeType) -> Iterator[str]:
    """Yield the submodules that the code reaches as attributes, as in project.rewards.score(...)."""
    for name in {name for part in _nested(code) for name in part.co_names} if isinstance(package, ModuleType) else ():
        inner = vars(package).get(name)
        if isinstance(inner, ModuleType) and inner.__name__ == f"{package.__name__}.{name}":
            yield from (inner.__name__, *_submodules(inner, code))


def _is_ours(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] == "nbtrain"


def _is_users(thing: Any) -> bool:
    file = getattr(inspect.getmodule(thing), "__file__", None)
    is_outside_libraries = file is not None and not file.startswith(user_modules.INSTALLED) and not _is_ours(thing)
    return thing.__module__ == "__main__" or is_outside_libraries
