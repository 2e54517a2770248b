"""Several runs in one panel: their curves overlaid, and a table of what differs."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
import traitlets

from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.training.reporter import panel_table, plain
from nbtrain.widgets.base import bundle
from nbtrain.widgets.following import Following
from nbtrain.widgets.view_model import RunView

_MOST_CURVES = 20


def overlaid(views: Sequence[RunView]) -> list[dict[str, Any]]:
    """A chart for each stage and metric, with a line for each run, in that run's colour."""
    charts: dict[tuple[str, str], dict[str, Any]] = {}
    for number, view in enumerate(views[:_MOST_CURVES]):
        for chart in view.curves.charts():
            for series in chart["series"]:
                merged = charts.setdefault(
                    (chart["stage"], series["name"]),
                    {"stage": chart["stage"], "title": series["name"], "series": [], "overlaid": True},
                )
                merged["series"].append(
                    {"name": view.name, "colour": number, "training": False, "points": series["points"]}
                )
    return sorted(charts.values(), key=lambda chart: chart["title"] in ("lr", "grad_norm"))


class ComparisonPanel(Following):
    _esm = bundle("comparison.js")
    _curves = traitlets.Any().tag(sync=True)

    def __init__(self, folders: Sequence[RunFolder], table: Callable[[], pd.DataFrame]) -> None:
        self._views, self._table, self._states = [RunView(folder) for folder in folders], table, []  # type: ignore[var-annotated]
        super().__init__(folders)

    def __repr__(self) -> str:
        return f"<Panel of {len(self._views)} runs>"

    def _news(self) -> dict[str, Any]:
        touched = {name for view in self._views for name in view.refresh()}
        headers = [view.header() for view in self._views]
        runs = [{key: header[key] for key in ("name", "status", "fraction", "cause")} for header in headers]
        states = [(run["name"], run["status"]) for run in runs]
        status = "running" if any(run["status"] in ACTIVE for run in runs) else "done"
        news: dict[str, Any] = {"header": {"name": str(states), "status": status, "runs": runs}}
        if "curves" in touched or states != self._states:
            self._states, table = states, plain(panel_table("Runs", self._table().reset_index()))
            news["curves"] = {"charts": overlaid(self._views), "tables": [table]}
        return news

    def _summary(self) -> tuple[str, str]:
        table = self._table()
        return table.to_html(), table.to_string()
