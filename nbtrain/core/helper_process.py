"""Call a function in a process of its own, so that what it imports stays out of the kernel."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from nbtrain.core.errors import InputError, RunFailed


def call(function: str, *arguments: Any, without: tuple[str, ...] = ()) -> Any:
    """`function` is "module:name". The helper acts as if the modules in `without` were not installed."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, function, *without], input=pickle.dumps(arguments), capture_output=True
    )
    if child.returncode:
        last_lines = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise RunFailed("".join(last_lines) or f"A helper process exited with status {child.returncode}.")
    result = pickle.loads(child.stdout)
    if isinstance(result, InputError):
        raise result
    return result


def imported(function: str) -> Callable[..., Any]:
    """Return the function that "module:name" stands for."""
    module, name = function.split(":")
    found: Callable[..., Any] = getattr(import_module(module), name)
    return found


def _serve(function: str, *without: str) -> None:
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print must not run into the answer.
    sys.modules.update(dict.fromkeys(without))  # type: ignore[arg-type]
    try:
        result = imported(function)(*pickle.load(sys.stdin.buffer))
    except InputError as error:
        result = error
    with answer:
        pickle.dump(result, answer)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
