"""The little that the API needs to know about running inside a notebook."""

import sys
from typing import Any


def is_present() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython and hasattr(ipython.get_ipython(), "kernel"))


def show(thing: Any) -> None:
    from IPython.display import display

    display(thing)
