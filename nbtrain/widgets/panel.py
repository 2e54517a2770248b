"""The live panel of one run."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import traitlets

from nbtrain.core.errors import InputError
from nbtrain.data import snapshots
from nbtrain.kernels_support.execution import launch
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.training import review
from nbtrain.training.results import EVAL_ROWS
from nbtrain.widgets.base import bundle
from nbtrain.widgets.exporting import Export, ExportControl
from nbtrain.widgets.following import Following, lock
from nbtrain.widgets.summary import summarise
from nbtrain.widgets.view_model import RunView


class Panel(Following):
    _esm = bundle("panel.js")
    _curves = traitlets.Any().tag(sync=True)
    _results = traitlets.Any().tag(sync=True)
    _review = traitlets.Any().tag(sync=True)
    _samples = traitlets.Any().tag(sync=True)
    _attention = traitlets.Any().tag(sync=True)
    _embeddings = traitlets.Any().tag(sync=True)
    _data = traitlets.Any().tag(sync=True)
    _logs = traitlets.Any().tag(sync=True)
    _selected = traitlets.Any().tag(sync=True)
    _export = traitlets.Any().tag(sync=True)

    def __init__(self, folder: RunFolder, export: Export | None = None) -> None:
        self._view = RunView(folder)
        super().__init__([folder])
        self._exporting = export and ExportControl(folder, export, partial(setattr, self, "_export"))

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
        with lock:
            return summarise(self._view)

    def _news(self) -> dict[str, Any]:
        return {name: self._view.section(name) for name in self._view.refresh()}

    def _on_message(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        if message["action"] == "export" and self._exporting:
            self._exporting.start(message)
        elif message["action"] == "export status":
            self.send_state("_export")
        elif message["action"] == "decide":
            self._decide(message["decision"], message["request"])
            return
        super()._on_message(_, message, buffers)

    def _decide(self, decision: Any, request: Any) -> None:
        error = None
        try:
            review.decide(self._view.folder.path, decision)
        except InputError as refusal:
            error = str(refusal)
        self._push()
        self.send_state("_review")  # Some front ends take only what answers them.
        self.send({"answered": "decide", "request": request, "error": error})

    def _act(self, action: str) -> str | None:
        folder = self._view.folder
        try:
            if action == "stop" and folder.state()["status"] in ACTIVE:
                folder.request_stop()
            elif action == "resume":
                launch.resume(folder, {})
        except InputError as refusal:
            return str(refusal)
        return None
