"""What the panels of one run and of several share. They are fed from here where there is no server to ask."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import traitlets

from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.widgets.base import Displayed
from nbtrain.widgets.following import lock
from nbtrain.widgets.group_view import GroupView
from nbtrain.widgets.summary import state_of, summarise
from nbtrain.widgets.view_model import RunView

_RESTING_SECONDS, _SUMMARY_SECONDS = 1.0, 20.0
_SUMMARY_TYPE = "application/vnd.nbtrain.summary+json"
"""JupyterLab's extension shows this as a live panel, once the widget is gone."""


class LivePanel(Displayed):
    # Traits and not messages: a view that opens while a cell blocks cannot ask for anything.
    _header = traitlets.Any().tag(sync=True)
    _curves = traitlets.Any().tag(sync=True)
    _versions = traitlets.Any().tag(sync=True)

    def __init__(self, view: RunView | GroupView, folders: Sequence[RunFolder], **traits: Any) -> None:
        self._view, self._subject, self._changes = view, tuple(folders), Counter[str]()
        self._refreshed = self._summarised = time.monotonic()
        super().__init__(_versions={}, **traits, **{f"_{name}": value for name, value in self._news().items()})

    def _news(self) -> dict[str, Any]:
        return {name: self._view.section(name) for name in self._view.refresh()}

    def _is_due(self) -> bool:
        return self._header["status"] in ACTIVE or time.monotonic() - self._refreshed > _RESTING_SECONDS

    def _push(self) -> None:
        with lock:
            before = state_of(self._header)
            # The status is read last but may be newer than the log, so an ending is followed by one more look.
            for _ in range(2):
                news = {name: value for name, value in self._news().items() if value != getattr(self, f"_{name}")}
                self._changes.update(news.keys())
                with self.hold_sync():
                    for name, value in (news | {"versions": dict(self._changes)}).items():
                        setattr(self, f"_{name}", value)
                if state_of(self._header) == before:
                    break
            self._refreshed = time.monotonic()
            is_stale = self._header["status"] in ACTIVE and self._refreshed - self._summarised > _SUMMARY_SECONDS
            if is_stale or before != state_of(self._header):
                self._summarised = self._refreshed
                self._update_summary()

    def _act(self, action: str, message: dict[str, Any]) -> None:
        # Those that wait go first, or each would start as the one before it stopped.
        for status in ACTIVE if action == "stop" else ():
            for folder in (folder for folder in self._subject if folder.state()["status"] == status):
                folder.request_stop()
        self._push()
        if action == "poll":  # Some front ends drop what a thread pushes, and take only what answers them.
            with lock:
                missed = [name for name, count in self._changes.items() if message["versions"].get(name) != count]
                self.send_state(["_versions", *(f"_{name}" for name in missed)])

    def _summary(self) -> tuple[str, str]:
        with lock:
            return summarise(self._view)

    def _summary_bundle(self) -> dict[str, Any]:
        saved = {
            "id": self._summary_id,
            "runs": [folder.id for folder in self._subject],
            "isGroup": isinstance(self._view, GroupView),
            "state": state_of(self._header),
        }
        return super()._summary_bundle() | {_SUMMARY_TYPE: saved}
