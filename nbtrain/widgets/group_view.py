"""Several runs as the plain data that a comparison takes: their curves overlaid, and a table of what differs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.widgets.view_model import RunView

if TYPE_CHECKING:  # The server imports this module, and should not pay for pandas until it is asked.
    import pandas as pd

_MOST_CURVES = 20
_DELETED = {"name": "A deleted run", "status": "deleted", "fraction": 0, "cause": ""}


class GroupView:
    def __init__(self, folders: Mapping[str, RunFolder | None]) -> None:
        """By their ids."""
        self._views = {key: RunView(one) if one and one.exists() else None for key, one in folders.items()}
        self._states: object = None

    def refresh(self) -> set[str]:
        touched = {name for view in filter(None, self._views.values()) for name in view.refresh()}
        before, self._states = self._states, [(run["name"], run["status"]) for run in self.header()["runs"]]
        return {"header", "curves"} if "curves" in touched or before != self._states else {"header"}

    def section(self, name: str) -> dict[str, Any]:
        from nbtrain.training.reporter import panel_table, plain

        if name == "header":
            return self.header()
        return {"charts": self.charts(), "tables": [plain(panel_table("Runs", self.table().reset_index()))]}

    def header(self) -> dict[str, Any]:
        headers = {key: view.header() if view else _DELETED for key, view in self._views.items()}
        runs = [{"id": key, **{name: header[name] for name in _DELETED}} for key, header in headers.items()]
        return {"status": "running" if any(run["status"] in ACTIVE for run in runs) else "done", "runs": runs}

    def table(self) -> "pd.DataFrame":
        from nbtrain.kernels_support.store.comparing import comparison_table

        return comparison_table([view.folder for view in self._views.values() if view])

    def charts(self) -> list[dict[str, Any]]:
        """A chart for each stage and metric, with a line for each run, in that run's colour."""
        charts: dict[tuple[str, str], dict[str, Any]] = {}
        for number, view in enumerate(list(self._views.values())[:_MOST_CURVES]):
            for chart in view.curves.charts() if view else ():
                for series in chart["series"]:
                    merged = charts.setdefault(
                        (chart["stage"], series["name"]),
                        {"stage": chart["stage"], "title": series["name"], "series": [], "overlaid": True},
                    )
                    line = {"name": view and view.name, "colour": number, "training": False, "points": series["points"]}
                    merged["series"].append(line)
        return sorted(charts.values(), key=lambda chart: chart["title"] in ("lr", "grad_norm"))
