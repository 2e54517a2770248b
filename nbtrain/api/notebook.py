"""The little that the API needs to know about running inside a notebook."""

import os
import sys
from pathlib import Path
from typing import Any


def is_present() -> bool:
    return hasattr(_shell(), "kernel")


def show(thing: Any) -> None:
    from IPython.display import display

    display(thing)


def origin() -> dict[str, str]:
    """The notebook and the cell that are running, as far as the front end tells the kernel."""
    if not is_present():
        return {}
    shell = _shell()
    # The first follows a renaming. Either may be relative to the server's root, which the kernel does not know.
    name = shell.user_ns.get("__session__") or os.environ.get("JPY_SESSION_NAME") or ""
    known = {
        "notebook": name.endswith(".ipynb")
        and str(Path(name) if Path(name).is_absolute() else Path.cwd() / Path(name).name),
        "cell": (shell.parent_header or {}).get("metadata", {}).get("cellId"),
    }
    return {key: value for key, value in known.items() if value}


def has_magic(name: str) -> bool:
    shell = _shell()
    return bool(shell and (shell.find_line_magic(name) or shell.find_cell_magic(name)))


def renew_magics() -> None:
    """Give every engine its magic, in a shell that has loaded nbtrain."""
    if (shell := _shell()) and "nbtrain" in shell.extension_manager.loaded:
        sys.modules["nbtrain"].load_ipython_extension(shell)


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()
