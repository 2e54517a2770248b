"""One thread keeps all open widgets current."""

import logging
import threading
import time
from typing import Any

from nbtrain.kernels_support.store.folder import RunFolder

_PUSH_SECONDS = 0.25
_MOST_ALIKE = 3

_widgets: list[Any] = []
lock = threading.RLock()


def follow(widget: Any) -> None:
    with lock:
        if not any(thread.name == __name__ for thread in threading.enumerate()):
            threading.Thread(target=_watch, name=__name__, daemon=True).start()
        _widgets.append(widget)
        close_abandoned(widget)


def close_abandoned(newest: Any) -> None:
    """Running a cell again abandons its panel without telling us. One that was never shown closes none that was."""
    with lock:
        kind = newest._subject, newest._was_displayed
        alike = [one for one in _widgets if one._subject and (one._subject, one._was_displayed) == kind]
        for old in [one for one in alike if one is not newest][: 1 - _MOST_ALIKE]:
            old.close()
        _widgets[:] = [one for one in _widgets if one.comm is not None]


def catch_up(folder: RunFolder) -> None:
    """Bring a run's panels up to date now, so that a notebook saved after a wait holds the final summary."""
    for widget in list(_widgets):
        if folder in (widget._subject or ()) and widget.comm is not None:
            widget._push()


def _watch() -> None:
    while True:
        time.sleep(_PUSH_SECONDS)
        for widget in list(_widgets):
            try:
                if widget.comm is not None and widget._is_due():
                    widget._push()
            except Exception:  # One unreadable run must not freeze the other panels.
                logging.getLogger(__name__).debug("A panel could not be refreshed.", exc_info=True)
