"""The panel of what a new model changed. It is plain HTML, so a saved or exported notebook keeps all of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.text import shortened
from nbtrain.training.evaluation import merit, shown
from nbtrain.training.verdict import signed

_SHOWN_SLICES, _SHOWN_ROWS, _SHOWN_COLUMNS = 200, 20, 8
_STYLE = """<style>
.nbt-changes summary, .nbt-changes .nbt-heads {display: grid; gap: 0 1em; padding: 3px 6px;
  grid-template-columns: minmax(7em, 2fr) 4em 8em minmax(13em, 2fr) 4.5em 3.5em 3.5em}
.nbt-changes {overflow-x: auto; font-variant-numeric: tabular-nums}
.nbt-changes summary {cursor: pointer; border-top: 1px solid var(--jp-border-color2, #ddd)}
.nbt-changes summary:hover {background: var(--jp-layout-color2, #eee)}
.nbt-changes summary > :first-child {overflow-wrap: anywhere}
.nbt-changes summary > :first-child::before {content: "▸ "}
.nbt-changes [open] summary > :first-child::before {content: "▾ "}
.nbt-changes .nbt-heads {font-weight: 600}
.nbt-changes .nbt-worse {color: var(--jp-error-color1, #c62828); font-weight: 600}
.nbt-changes .nbt-better {color: var(--jp-success-color1, #2e7d32)}
.nbt-changes table {margin: 0 0 1em 1.5em; table-layout: auto}
.nbt-changes table td, .nbt-changes table th {text-align: left}
</style>"""


def standing_of(row: pd.Series, metric: str) -> str:
    """Say whether a difference is surely for the better or the worse."""
    ends = merit(metric, 1) * np.array([row["low"], row["high"]], dtype=float)
    return "better" if (ends > 0).all() else "worse" if (ends < 0).all() else "unclear"


@dataclass(frozen=True, repr=False)
class DifferencePanel:
    names: tuple[str, str]
    metric: str
    table: pd.DataFrame
    changed: Mapping[Any, pd.DataFrame]
    """The rows that changed in each slice."""

    def __repr__(self) -> str:
        return self.table.to_string()

    def _repr_html_(self) -> str:
        old, new = map(escape, self.names)
        heads = (
            str(self.table.index.name or ""),
            "rows",
            self.metric,
            "difference (95% interval)",
            "",
            "fixed",
            "broken",
        )
        lines = [self._slice(name, row) for name, row in self.table[: _SHOWN_SLICES + 1].iterrows()]
        hidden = len(self.table) - len(lines)
        rest = f"<p>.difference has {hidden:,} more slices.</p>" if hidden else ""
        return (
            f'<div class="nbt-changes tex2jax_ignore mathjax_ignore">{_STYLE}'
            f"<p>From <b>{old}</b> to <b>{new}</b>. Click a line for the rows that changed.</p>"
            f'<div class="nbt-heads">{"".join(f"<span>{escape(head)}</span>" for head in heads)}</div>'
            f"{''.join(lines)}{rest}</div>"
        )

    def _slice(self, name: Any, row: pd.Series) -> str:
        standing, rows = standing_of(row, self.metric), self.changed[name]
        interval = "too few rows" if pd.isna(row["low"]) else f"{signed(row['low'])} to {signed(row['high'])}"
        cells = (
            f"<span>{escape(shortened(str(name)))}</span><span>{int(row['rows']):,}</span>"
            f"<span>{shown(row['old'])} → {shown(row['new'])}</span>"
            f"<span>{signed(row['difference'])} ({interval})</span>"
            f'<span class="nbt-{standing}">{standing}</span>'
            f"<span>{int(row['fixed']):,}</span><span>{int(row['broken']):,}</span>"
        )
        return f"<details><summary>{cells}</summary>{_rows(rows)}</details>"


def _rows(rows: pd.DataFrame) -> str:
    if rows.empty:
        return "<p>No row changed.</p>"
    half = _SHOWN_COLUMNS // 2
    columns = list(dict.fromkeys([*rows.columns[:half], *rows.columns[-half:]]))
    table = rows[columns][:_SHOWN_ROWS].map(
        lambda cell: shortened(shown(cell) if isinstance(cell, float) else str(cell), 200)
    )
    with pd.option_context("display.max_colwidth", None):
        html = table.to_html(border=0)
    return html + (f"<p>.changed has all {len(rows):,}.</p>" if len(rows) > _SHOWN_ROWS else "")
