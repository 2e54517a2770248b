"""The plain data of several runs, and the static summary that a saved notebook keeps of one or of several."""

import base64
import io
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

from nbtrain.core.files import digest
from nbtrain.core.text import figure, without_escapes
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.widgets.view_model import RunView

if TYPE_CHECKING:
    import pandas as pd

_MOST_CURVES = 20
PICTURE_WIDTH = 691
"""A live panel knows its picture by this, where nothing else marks it."""
_DELETED = {"name": "A deleted run", "status": "deleted", "fraction": 0, "cause": ""}
_CHARTS, _METRICS, _NAMED_LINES = 3, 14, 8


class GroupView:
    def __init__(self, folders: Mapping[str, RunFolder | None]) -> None:
        """Take the runs by their ids."""
        self._views = {key: RunView(one) if one and one.exists() else None for key, one in folders.items()}
        self._states: object = None
        self._rows: dict[str, dict[Any, Any]] = {}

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
        """A run that is deleted keeps the row that it last had."""
        import pandas as pd

        from nbtrain.kernels_support.store.comparison import comparison_table

        for key, view in self._views.items():
            if key in self._rows and view and not view.folder.exists():
                self._rows[key]["status"] = "deleted"
        present = {key: view.folder for key, view in self._views.items() if view and view.folder.exists()}
        table = comparison_table(list(present.values()))
        for key, row in zip(present, table.reset_index().to_dict("records"), strict=False):
            settings = {name: _setting(row[name]) for name in table.attrs["options"]}
            # With fewer runs, fewer options differ.
            is_fewer = len(present) < len(self._views)
            self._rows[key] = (self._rows.get(key, {}) if is_fewer else {}) | row | settings
        return pd.DataFrame(list(self._rows.values()) or {"name": []}).set_index("name")

    def has_moved(self, folders: Mapping[str, RunFolder | None]) -> bool:
        """Say whether any of its runs now lies in another of these folders."""
        return any(view and folders[key] not in (None, view.folder) for key, view in self._views.items())

    @property
    def is_whole(self) -> bool:
        """Say whether it has seen all its runs."""
        return all(self._views.values())

    def charts(self) -> list[dict[str, Any]]:
        """Return a chart for each stage and metric, with a line for each run, in that run's colour."""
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


def state_of(header: dict[str, Any]) -> str:
    """A summary is out of date once this has changed."""
    return " ".join(f"{digest(run['name'])[:6]}:{run['status']}" for run in header.get("runs", [header]))


@dataclass(frozen=True)
class Summary:
    html: str
    """It has only the tags that survive JupyterLab's sanitised export, which `p`, `th`, `img` and `style` do not."""
    text: str
    picture: str | None = None
    """A PNG in base64. It is an output of its own, since an export shows only one form of each."""


def summarise(view: RunView | GroupView) -> Summary:
    if isinstance(view, GroupView):
        table, charts = view.table(), view.charts()
        charts.sort(key=lambda chart: chart["title"].startswith(("train_", "lr", "grad_norm")))
        cells = table.reset_index().astype(object)
        rows = [[_cell(value) for value in row] for row in cells.where(cells.notna(), "").to_numpy()]
        return Summary(_table(list(cells.columns), rows), table.to_string(), _picture(charts))
    header = view.header()
    status = header["status"]
    if status not in ("done", "deleted") and header["total"]:
        status += f" at {header['done']:,} of {header['total']:,} {header['unit'] or 'steps'}"
    verdicts = (verdict["text"] for verdict in header["verdicts"])
    sentences = list(filter(None, [*verdicts, header["cause"], *header["warnings"], header["machine"]]))
    metrics = view.scores() or header["latest"]
    figures = {name: figure(value) for name, value in list(metrics.items())[:_METRICS] if value is not None}
    html = [f"<div><b>{escape(header['name'])}</b> · %{escape(header['engine'])} · {escape(status)}</div>"]
    html += [f"<div>{escape(sentence)}</div>" for sentence in sentences]
    html += [_table(list(figures), [list(figures.values())])] * bool(figures)
    if status != "deleted":
        html.append(f"<div>For the live panel: <code>%runs show {escape(_as_typed(header['name']))}</code></div>")
    text = [f"{header['name']}: {status}", *sentences, ", ".join(f"{name} {value}" for name, value in figures.items())]
    return Summary("".join(html), without_escapes("\n".join(text).strip()), _picture(view.curves.charts()))


def _cell(value: Any) -> str:
    return value if isinstance(value, str) else figure(value)


def _table(names: list[str], rows: list[list[str]]) -> str:
    lines = [[f"<b>{escape(str(name))}</b>" for name in names], *([escape(text) for text in row] for row in rows)]
    return f"<table>{''.join('<tr><td>' + '</td><td>'.join(line) + '</td></tr>' for line in lines)}</table>"


def _setting(value: Any) -> str:
    """Write an option as it would be typed, and not as a figure is rounded."""
    if isinstance(value, float):
        return "" if math.isnan(value) else re.sub(r"e([+-])0", r"e\1", f"{value:.15g}")
    return "" if value is None else str(value)


def _as_typed(name: str) -> str:
    return name if name.replace("-", "_").isidentifier() else f'"{name}"'


def _picture(charts: list[dict[str, Any]]) -> str | None:
    if not charts:
        return None
    # A bare Figure, because pyplot's state belongs to the user and is not safe from a thread.
    from matplotlib.figure import Figure

    shown = [chart for chart in charts if chart["stage"] == charts[-1]["stage"]][:_CHARTS]
    picture = Figure(figsize=(2.6 * _CHARTS, 1.9), dpi=120, facecolor="white", layout="constrained")
    for place, chart in enumerate(shown, 1):
        axes = picture.add_subplot(1, _CHARTS, place)
        for series in chart["series"]:
            style = (
                {"color": "#9aa5b1", "linewidth": 0.9, "zorder": 1}
                if series["training"]
                else {"color": "#2f7ed8", "marker": "." if len(series["points"]) < 40 else ""}
            )
            if chart.get("overlaid"):
                style |= {"color": f"C{series['colour']}", "label": series["name"].replace("$", r"\$")}
            axes.plot(*zip(*series["points"], strict=True), **style)
        if chart.get("overlaid") and chart is shown[0] and len(chart["series"]) <= _NAMED_LINES:
            axes.legend(fontsize=6, frameon=False)
        axes.set_title(chart["title"], fontsize=9, color="#222", parse_math=False)
        axes.set_xlabel("step", fontsize=7, color="#555")
        axes.set_facecolor("white")
        axes.tick_params(labelsize=7, colors="#555")
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    picture.savefig(buffer, format="png")
    return base64.b64encode(buffer.getvalue()).decode()
