"""Panels that follow runs. One thread reads their folders and pushes what changed."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import traitlets

from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.widgets.base import Displayed

_PUSH_SECONDS, _RESTING_SECONDS, _SUMMARY_SECONDS = 0.25, 1.0, 20.0
_PANELS_PER_RUN = 3

_panels: list["Following"] = []
lock = threading.RLock()


class Following(Displayed):
    # Traits and not messages: a view that opens while a cell blocks cannot ask for anything.
    _header = traitlets.Any().tag(sync=True)
    _versions = traitlets.Any().tag(sync=True)

    def __init__(self, folders: Sequence[RunFolder]) -> None:
        self._folders, self._changes = tuple(folders), Counter[str]()
        self._refreshed = self._summarised = time.monotonic()
        super().__init__(_versions={}, **{f"_{name}": value for name, value in self._news().items()})
        self.on_msg(self._on_message)
        _follow(self)

    def _news(self) -> dict[str, Any]:
        """The header, and the sections that may have changed. At first, all of them."""
        raise NotImplementedError

    def _act(self, action: str) -> str | None:
        """Answer a button, and return any refusal."""
        return None

    def _push(self) -> None:
        with lock:
            before = self._header["status"], self._header["name"]
            # The status is read last but may be newer than the log, so an ending is followed by one more look.
            for _ in range(2):
                news = {name: value for name, value in self._news().items() if value != getattr(self, f"_{name}")}
                self._changes.update(news.keys())
                with self.hold_sync():
                    for name, value in (news | {"versions": dict(self._changes)}).items():
                        setattr(self, f"_{name}", value)
                if self._header["status"] == before[0]:
                    break
            self._refreshed = time.monotonic()
            is_stale = self._header["status"] in ACTIVE and self._refreshed - self._summarised > _SUMMARY_SECONDS
            if is_stale or before != (self._header["status"], self._header["name"]):
                self._summarised = self._refreshed
                self._update_summary()

    def _on_message(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        error = self._act(message["action"])
        self._push()
        if message["action"] == "poll":
            # Some front ends drop what a thread pushes, and take only what answers them.
            with lock:
                missed = [name for name, count in self._changes.items() if message["versions"].get(name) != count]
                self.send_state(["_versions", *(f"_{name}" for name in missed)])
        self.send({"answered": message["action"], "error": error})


def catch_up(folder: RunFolder) -> None:
    """Bring a run's panels up to date now, so that a notebook saved after a wait holds the final summary."""
    for panel in list(_panels):
        if folder in panel._folders and panel.comm is not None:
            panel._push()


def _follow(panel: Following) -> None:
    with lock:
        if not any(thread.name == __name__ for thread in threading.enumerate()):
            threading.Thread(target=_watch, name=__name__, daemon=True).start()
        _panels.append(panel)
        # Running a cell again abandons its panel without telling us.
        for old in [other for other in _panels if other._folders == panel._folders][:-_PANELS_PER_RUN]:
            old.close()
        _panels[:] = [other for other in _panels if other.comm is not None]


def _watch() -> None:
    while True:
        time.sleep(_PUSH_SECONDS)
        for panel in list(_panels):
            is_due = panel._header["status"] in ACTIVE or time.monotonic() - panel._refreshed > _RESTING_SECONDS
            try:
                if is_due and panel.comm is not None:
                    panel._push()
            except Exception:  # One unreadable run must not freeze the other panels.
                logging.getLogger(__name__).debug("A panel could not be refreshed.", exc_info=True)
