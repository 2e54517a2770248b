"""The live panel of one run."""

from functools import partial
from typing import Any

import pandas as pd
import traitlets

from nbtrain.kernels_support.execution import launch
from nbtrain.kernels_support.store.catalog import opening_code
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.training import review
from nbtrain.widgets.base import bundle
from nbtrain.widgets.exporting import Export, ExportControl
from nbtrain.widgets.live import LivePanel
from nbtrain.widgets.selecting import select, selected_rows
from nbtrain.widgets.view_model import RunView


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
        """The same as the run's."""
        return selected_rows(self._folder)

    def __repr__(self) -> str:
        return f"<Panel of {self._header['name']}>"

    def _push(self) -> None:
        name = self._header["name"]
        super()._push()
        if name != self._header["name"]:
            self._call = opening_code(self._folder)

    def _act(self, action: str, message: dict[str, Any]) -> None:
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
