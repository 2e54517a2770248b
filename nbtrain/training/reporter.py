"""How a stage tells its story: each method appends one event of a kind that some view can show."""

import io
import math
import secrets
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.events import Event, EventKind, unused_notes
from nbtrain.core.files import write_bytes, write_json
from nbtrain.core.text import shortened
from nbtrain.data.findings import EXAMPLES_TITLE, Findings

_PROGRESS_SECONDS = 0.4
MOST_POINTS = 5000


class Reporter:
    def __init__(self, sink: Callable[[Event], None] | None, stage: str, folder: Path) -> None:
        """Without a sink, as on every rank but the first, nothing is written."""
        self._sink, self._stage, self._folder = sink, stage, folder
        self._last_progress = ("", 0.0)
        self.flaw: str | None = None
        """That of the findings, once they have been reported."""

    def progress(self, phase: str, *, step: int | None = None, force: bool = False, **figures: Any) -> None:
        """Report what is happening now. Figures: done, total, unit, rate, seconds_left, epoch, gpu_bytes."""
        last_phase, last_time = self._last_progress
        if force or phase != last_phase or time.monotonic() - last_time > _PROGRESS_SECONDS:
            self._last_progress = (phase, time.monotonic())
            self._emit(EventKind.PROGRESS, step, phase=phase, **figures)

    def metrics(self, step: int, values: Mapping[str, float], *, best: bool = False) -> None:
        self._emit(EventKind.METRICS, step, values=dict(values), **({"best": True} if best else {}))

    def note(self, text: str, step: int | None = None) -> None:
        self._emit(EventKind.NOTE, step, text=text)

    def warning(self, text: str, step: int | None = None, *, topic: str | None = None) -> None:
        """Report a sentence that says what to do. It replaces an earlier one on the same topic."""
        self._emit(EventKind.WARNING, step, text=text, topic=topic or text)

    @contextmanager
    def view(self, name: str) -> Iterator[None]:
        """Wrap the work for something that is only shown, which must never fail a run."""
        try:
            yield
        except Exception as error:  # Each family of models refuses in its own way.
            traceback.print_exc()
            reason = str(error).strip().partition("\n")[0][:200]
            text = f"The {name} view could not be drawn, and training goes on: {type(error).__name__}: {reason}"
            self.warning(text, topic=f"{name} view")

    def verdict(
        self, text: str, *, good: bool | None, outcome: str | None = None, baselines: Sequence[dict[str, Any]] = ()
    ) -> None:
        """Report the result. `good` colours it, and `outcome` says how it stands against the strongest baseline."""
        self._emit(EventKind.VERDICT, None, text=text, good=good, outcome=outcome, baselines=plain(list(baselines)))

    def findings(self, findings: Findings, *, examples_title: str = EXAMPLES_TITLE) -> None:
        self.flaw = findings.flaw or self.flaw
        if findings.marked:
            self.table(examples_title, pd.DataFrame({"the trained part is marked": pd.Series(findings.marked)}))
        for note in (*findings.notes, *unused_notes(findings.unused)):
            self.note(note)
        for warning in findings.warnings:
            self.warning(warning)
        for title, table in findings.tables.items():
            self.table(title, table, style="plain" if title.startswith(("Rows", "Slots")) else "bars")

    def table(
        self, title: str, frame: pd.DataFrame, *, style: str = "plain", tab: str = "data", step: int | None = None
    ) -> None:
        """Show a table in the place of the earlier one of that title. `style` is as for `panel_table`."""
        self._emit(EventKind.TABLE, step, tab=tab, **panel_table(title, frame, style))

    def results(self, tables: Sequence[Mapping[str, Any]]) -> None:
        """Report tables from `panel_table` about the finished model."""
        for table in tables:
            self._emit(EventKind.TABLE, None, tab="results", **table)

    def samples(self, step: int, tables: Sequence[Mapping[str, Any]], *, by_others: bool = False) -> None:
        """Report tables from `panel_table`, for one position of the step slider.

        `by_others` says that they come from other models than this stage's.
        """
        marks = {"is_yours": False, "kept": None} if by_others else {}
        self._emit(EventKind.SAMPLES, step, file=self.document({"tables": tables, **marks}))

    def attention(self, step: int, examples: Sequence[Mapping[str, Any]]) -> None:
        """Report examples from `attention_example`."""
        self._emit(EventKind.ATTENTION, step, file=self.document({"examples": examples}))

    def embeddings(self, step: int, points: str | None, places: np.ndarray, values: np.ndarray | None = None) -> None:
        """`points` is a document that says what each point is. `places` are their x and y at this step.

        `values` colour them at this step, in place of the document's own.
        """
        scaled = np.round(places / max(float(np.abs(places).max()), 1e-12) * 999).astype(int)
        self._emit(
            EventKind.EMBEDDINGS, step, points=points, file=self.document({"xy": scaled.ravel(), "values": values})
        )

    def document(self, value: Any) -> str | None:
        """Store bulky data beside the log, and return the name by which events refer to it."""
        if (path := self._new_file(".json")) is None:
            return None
        write_json(path, plain(value), durable=False, indent=None)
        return path.name

    def array(self, values: np.ndarray) -> str | None:
        if (path := self._new_file(".npy")) is None:
            return None
        buffer = io.BytesIO()
        np.save(buffer, values, allow_pickle=False)
        write_bytes(path, buffer.getvalue(), durable=False)
        return path.name

    def _new_file(self, suffix: str) -> Path | None:
        if self._sink is None:
            return None
        (self._folder / "views").mkdir(parents=True, exist_ok=True)
        return self._folder / "views" / (secrets.token_hex(6) + suffix)

    def _emit(self, kind: EventKind, step: int | None, **content: Any) -> None:
        if self._sink is not None:
            self._sink(
                plain({"kind": kind, "stage": self._stage, "step": step, "time": round(time.time(), 2), **content})
            )


def panel_table(title: str, frame: pd.DataFrame, style: str = "plain", **extra: Any) -> dict[str, Any]:
    """Return a table as views take it.

    Styles: plain, bars (counts drawn as bars), matrix (a heat map), lines (curves), gallery (a card for each row, whose
    first cell is {"image": data URI}), tradeoff (name, bytes, score, low, high, speed), confusion (two places in
    `names`, a count and a cell) and coverage (threshold, share answered, accuracy, rows).

    A cell may be a list of [text, marked] pieces, which is shown as one text with parts highlighted.
    """
    rows = [
        [shortened(cell, 600) if isinstance(cell, str) else cell for cell in row]
        for row in frame.astype(object).to_numpy().tolist()
    ]
    return {"title": title, "style": style, "columns": [str(name) for name in frame.columns], "rows": rows, **extra}


def plain(value: Any) -> Any:
    """Return the value as strict JSON: no NumPy types, and null for what is not finite."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, str | int) else str(value)


def with_row_names(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a frame with its index as a first column of text, so that it is not formatted as a figure."""
    named = frame.reset_index(drop=True)
    named.insert(0, "row", [str(name) for name in frame.index], allow_duplicates=True)
    return named


def project(vectors: np.ndarray, previous: np.ndarray | None = None) -> np.ndarray:
    """Return the two principal components at unit spread, turned or mirrored to lie closest to `previous`."""
    centred = np.nan_to_num(vectors.astype(np.float64))
    centred -= centred.mean(axis=0)
    _, axes = np.linalg.eigh(centred.T @ centred)
    places = np.zeros((len(centred), 2))
    places[:, : min(2, len(axes))] = centred @ axes[:, :-3:-1]
    places /= max(float(np.sqrt((places**2).mean())), 1e-12)
    if previous is not None and previous.shape == places.shape:
        left, _, right = np.linalg.svd(places.T @ previous)
        places = places @ left @ right
    return places
