"""The runs and comparisons that are open in a browser, kept so that each request reads only what is new."""

import secrets
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.widgets.group_view import GroupView
from nbtrain.widgets.summary import state_of, summarise
from nbtrain.widgets.view_model import RunView

Subject = RunFolder | Mapping[str, RunFolder | None]
"""A run, or several by their ids."""
_MOST_VIEWS = 32


@dataclass
class _Open:
    view: RunView | GroupView
    serial: str = field(default_factory=lambda: secrets.token_hex(4))
    changes: Counter[str] = field(default_factory=Counter)
    summary: dict[str, str] = field(default_factory=dict)


class Views:
    def __init__(self) -> None:
        self._open: dict[Any, _Open] = {}
        self._lock = threading.Lock()

    def news(self, subject: Subject, have: list[str]) -> dict[str, Any]:
        """A view says which versions of its sections it has, and gets what is newer."""
        with self._lock:
            own = self._refreshed(subject)
            versions = {name: f"{name}-{own.serial}-{count}" for name, count in own.changes.items()}
            sections = {name: own.view.section(name) for name, version in versions.items() if version not in have}
            return {"versions": list(versions.values()), "sections": sections}

    def summary(self, subject: Subject) -> dict[str, str]:
        with self._lock:
            own = self._refreshed(subject)
            state = state_of(own.view.header())
            own.changes.update(own.view.refresh())  # The status may be newer than the log was.
            version = f"{state} {own.changes['curves']}"
            if own.summary.get("version") != version:  # Its picture takes a while.
                html, text = summarise(own.view)
                own.summary = {"html": html, "text": text, "state": state, "version": version}
            return own.summary

    def _refreshed(self, subject: Subject) -> _Open:
        key = subject if isinstance(subject, RunFolder) else tuple(subject)
        own = self._open.pop(key, None) or _Open(
            RunView(subject) if isinstance(subject, RunFolder) else GroupView(subject)
        )
        self._open[key] = own
        if len(self._open) > _MOST_VIEWS:
            del self._open[next(iter(self._open))]
        own.changes.update(own.view.refresh())
        return own
