"""The plain data of several runs, and the static summary that a saved notebook keeps of one or of several."""

import base64
import io
from collections.abc import Mapping
from html import escape
from typing import TYPE_CHECKING, Any

from nbtrain.core.files import digest
from nbtrain.core.text import figure, without_escapes
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.widgets.view_model import RunView

if TYPE_CHECKING:
    import pandas as pd

_MOST_CURVES = 20
_DELETED = {"name": "A deleted run", "status": "deleted", "fraction": 0, "cause": ""}
_CHARTS, _METRICS, _NAMED_LINES = 3, 14, 8


class GroupView:
    def __init__(self, folders: Mapping[str, RunFolder | None]) -> None:
        """Take the runs by their ids."""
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
        from nbtrain.kernels_support.store.comparison import comparison_table

        return comparison_table([view.folder for view in self._views.values() if view])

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


def summarise(view: RunView | GroupView) -> tuple[str, str]:
    """Return the summary as HTML, and as text."""
    if isinstance(view, GroupView):
        table, charts = view.table(), view.charts()
        charts.sort(key=lambda chart: chart["title"].startswith(("train_", "lr", "grad_norm")))
        return table.to_html() + _image(charts), table.to_string()
    header = view.header()
    status = header["status"]
    if status != "done" and header["total"]:
        status += f" at {header['done']:,} of {header['total']:,} {header['unit'] or 'steps'}"
    sentences = [*(verdict["text"] for verdict in header["verdicts"]), header["cause"], *header["warnings"]]
    sentences.append(header["machine"])
    metrics = (view.folder.metrics() if view.folder.exists() else {}) or header["latest"]
    figures = {name: figure(value) for name, value in list(metrics.items())[:_METRICS] if value is not None}
    html = [f"<p><b>{escape(header['name'])}</b> · %{escape(header['engine'])} · {escape(status)}</p>"]
    html += [f"<p>{escape(sentence)}</p>" for sentence in sentences if sentence]
    if figures:
        names, values = (
            "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)
            for tag, texts in (("th", figures), ("td", figures.values()))
        )
        html.append(f"<table><tr>{names}</tr><tr>{values}</tr></table>")
    html.append(_image(view.curves.charts()))
    html.append(f"<p>For the live panel: <code>%runs show {escape(_as_typed(header['name']))}</code></p>")
    text = [
        f"{header['name']}: {status}",
        *filter(None, sentences),
        ", ".join(f"{name} {value}" for name, value in figures.items()),
    ]
    return "".join(html), without_escapes("\n".join(text).strip())


def _image(charts: list[dict[str, Any]]) -> str:
    if not charts:
        return ""
    width, source = 230 * min(len(charts), _CHARTS), f"data:image/png;base64,{_picture(charts)}"
    return f'<p><img alt="Training curves" width="{width}" src="{source}"></p>'


def _as_typed(name: str) -> str:
    return name if name.replace("-", "_").isidentifier() else f'"{name}"'


def _picture(charts: list[dict[str, Any]]) -> str:
    # A bare Figure, because pyplot's state belongs to the user and is not safe from a thread.
    from matplotlib.figure import Figure

    shown = [chart for chart in charts if chart["stage"] == charts[-1]["stage"]][:_CHARTS]
    picture = Figure(figsize=(2.6 * len(shown), 1.9), dpi=120, facecolor="white", layout="constrained")
    for axes, chart in zip(picture.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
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
