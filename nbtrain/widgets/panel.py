"""The live panel. One thread follows the runs' folders and pushes what changed."""

import logging
import threading
import time
from typing import Any

import numpy as np
import pandas as pd
import traitlets

from nbtrain.core.errors import InputError
from nbtrain.data import snapshots
from nbtrain.engines.results import EVAL_ROWS
from nbtrain.kernels_support import launch
from nbtrain.kernels_support.folder import ACTIVE, RunFolder
from nbtrain.widgets.base import Displayed, bundle
from nbtrain.widgets.summary import summarise
from nbtrain.widgets.view_model import SECTIONS, RunView

_PUSH_SECONDS, _RESTING_SECONDS, _SUMMARY_SECONDS = 0.3, 1.0, 20.0
_PANELS_PER_RUN = 3

_panels: list["Panel"] = []
_lock = threading.RLock()


class Panel(Displayed):
    # Traits and not messages: a view that opens while a cell blocks cannot ask for anything.
    _esm = bundle("panel.js")
    _header = traitlets.Any().tag(sync=True)
    _curves = traitlets.Any().tag(sync=True)
    _samples = traitlets.Any().tag(sync=True)
    _attention = traitlets.Any().tag(sync=True)
    _embeddings = traitlets.Any().tag(sync=True)
    _data = traitlets.Any().tag(sync=True)
    _logs = traitlets.Any().tag(sync=True)
    _selected = traitlets.Any().tag(sync=True)

    def __init__(self, folder: RunFolder) -> None:
        self._view = RunView(folder)
        self._view.refresh()
        self._refreshed = self._summarised = time.monotonic()
        super().__init__(**{f"_{name}": self._view.section(name) for name in SECTIONS})
        self.on_msg(self._on_message)
        _follow(self)

    @property
    def selection(self) -> pd.DataFrame:
        """Your own rows, with their index, for the points or the confusion-matrix cell selected in the panel."""
        chosen = self._selected or {"stage": self._header["stages"][0]["name"], "rows": []}
        if chosen["stage"] not in [stage["name"] for stage in self._header["stages"]]:
            raise InputError(f"This run has no stage {chosen['stage']}.")
        path = self._view.folder.stage(chosen["stage"]) / EVAL_ROWS
        if not path.exists():
            return pd.DataFrame()
        if "cell" in chosen:
            return snapshots.load(path)[
                np.load(self._view.view_file(chosen["stage"], chosen["cells"])) == chosen["cell"]
            ]
        return snapshots.load(path).iloc[chosen["rows"]]

    def __repr__(self) -> str:
        return f"<Panel of {self._header['name']}>"

    def _summary(self) -> tuple[str, str]:
        with _lock:
            return summarise(self._view)

    def _push(self) -> None:
        with _lock:
            before = self._header["status"], self._header["name"]
            # The status is read last but may be newer than the log, so an ending is followed by one more look.
            for _ in range(2):
                touched = self._view.refresh()
                with self.hold_sync():
                    for name in touched:
                        setattr(self, f"_{name}", self._view.section(name))
                if self._header["status"] == before[0]:
                    break
            self._refreshed = time.monotonic()
            is_stale = self._header["status"] in ACTIVE and self._refreshed - self._summarised > _SUMMARY_SECONDS
            if is_stale or before != (self._header["status"], self._header["name"]):
                self._summarised = self._refreshed
                self._update_summary()

    def _on_message(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        folder, error = self._view.folder, None
        try:
            if message["action"] == "stop" and folder.state()["status"] in ACTIVE:
                folder.request_stop()
            elif message["action"] == "resume":
                launch.resume(folder, {})
        except InputError as refusal:
            error = str(refusal)
        self._push()
        self.send({"answered": message["action"], "error": error})


def catch_up(folder: RunFolder) -> None:
    """Bring a run's panels up to date now, so that a notebook saved after a wait holds the final summary."""
    for panel in list(_panels):
        if panel._view.folder == folder and panel.comm is not None:
            panel._push()


def _follow(panel: Panel) -> None:
    with _lock:
        if not any(thread.name == __name__ for thread in threading.enumerate()):
            threading.Thread(target=_watch, name=__name__, daemon=True).start()
        _panels.append(panel)
        # Running a cell again abandons its panel without telling us.
        for old in [other for other in _panels if other._view.folder == panel._view.folder][:-_PANELS_PER_RUN]:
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
