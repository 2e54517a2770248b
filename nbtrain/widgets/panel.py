"""The live panels of one run and of several."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
import traitlets

from nbtrain.core.errors import InputError, RunFailed
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.execution import launch
from nbtrain.kernels_support.store.catalog import opening_code
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.training import review
from nbtrain.widgets.base import LivePanel, bundle
from nbtrain.widgets.selection import select, selected_rows
from nbtrain.widgets.summary import GroupView
from nbtrain.widgets.view_model import RunView, suspects_near

Export = Callable[[str, dict[str, Any], Callable[[str], None]], None]
"""From a folder, the keywords of `export`, and a function that takes what the user is to be told."""
_KEYWORDS = ("variant", "format", "dtype", "quantization")


class ExportControl:
    def __init__(self, folder: RunFolder, export: Export, show: Callable[[dict[str, Any]], None]) -> None:
        record = folder.record()
        self._export, self._show, self._busy = export, show, threading.Lock()
        self._menu = {
            "formats": list(get_engine(record["engine"]).exporter.menu(record["options"]).items()),
            "variants": [name for stage in reversed(record["stages"]) for name in stage["variants"]],
        }
        show(self._menu)

    def start(self, message: Mapping[str, Any]) -> None:
        """Export in a thread, since an export takes a while and the panel must go on answering."""
        if self._busy.acquire(blocking=False):
            self._show(self._menu | {"is_busy": True})
            keywords = {name: message[name] for name in _KEYWORDS if message.get(name)}
            threading.Thread(target=self._work, args=(str(message["path"]), keywords), daemon=True).start()

    def _work(self, path: str, keywords: dict[str, Any]) -> None:
        ending: dict[str, Any] = {"told": []}
        try:
            self._export(path, keywords, ending["told"].append)
        except Exception as error:  # Nobody else would see it.
            ending["error"] = str(error) if isinstance(error, InputError | RunFailed) else repr(error)
        self._busy.release()
        self._show(self._menu | ending)


class Panel(LivePanel):
    _esm = bundle("panel.js")
    _results = traitlets.Any().tag(sync=True)
    _review = traitlets.Any().tag(sync=True)
    _samples = traitlets.Any().tag(sync=True)
    _attention = traitlets.Any().tag(sync=True)
    _embeddings = traitlets.Any().tag(sync=True)
    _data = traitlets.Any().tag(sync=True)
    _logs = traitlets.Any().tag(sync=True)
    _export = traitlets.Any().tag(sync=True)
    _call = traitlets.Unicode().tag(sync=True)

    def __init__(self, folder: RunFolder, export: Export | None = None) -> None:
        self._folder = folder
        super().__init__(RunView(folder), [folder], _call=opening_code(folder))
        self._exporting = export and ExportControl(folder, export, partial(setattr, self, "_export"))

    @property
    def selection(self) -> pd.DataFrame:
        """Return the same rows as the run's `selection`."""
        return selected_rows(self._folder)

    def __repr__(self) -> str:
        return f"<Panel of {self._header['name']}>"

    def _push(self) -> None:
        name = self._header["name"]
        super()._push()
        if name != self._header["name"]:
            self._call = opening_code(self._folder)

    def _act(self, action: str, message: dict[str, Any]) -> Any:
        if action == "suspects":
            return suspects_near(self._folder.path, message["body"])
        if action == "export" and self._exporting:
            self._exporting.start(message)
        elif action == "decide":
            review.decide(self._folder.path, message["body"])
        elif action == "select":
            select(self._folder, message["body"], or_in_memory=True)
        elif action == "resume":
            launch.resume(self._folder, {})
        super()._act(action, message)
        # Some front ends take only what answers them.
        if section := {"decide": "_review", "export status": "_export", "resume": "_header"}.get(action):
            self.send_state(section)
        return None


class ComparisonPanel(LivePanel):
    _esm = bundle("comparison.js")

    def __init__(self, folders: Sequence[RunFolder]) -> None:
        super().__init__(GroupView({folder.id: folder for folder in folders}), folders)

    def __repr__(self) -> str:
        return f"<Panel of {len(self._subject)} runs>"
