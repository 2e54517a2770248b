"""Find the rows whose label is probably wrong.

A held-out row is judged by the finished model. A training row is judged by how much the model disagreed with it, on
average, each time that it came up. That costs nothing, and it still shows after the model has learned the row by heart
(Pleiss et al. 2020, "area under the margin").
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.files import write_json
from nbtrain.data import snapshots
from nbtrain.data.columns import is_in_part
from nbtrain.data.split import HELD_OUT
from nbtrain.engines.finetune.data import Prepared, read_data
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.results import POSITION, SUSPECTS
from nbtrain.engines.finetune.tasks.whole_text import WholeText
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Tally
from nbtrain.training.reporter import plain
from nbtrain.training.review import IDENTITIES, QUEUE, REVIEWED_ROWS

_FILE = "doubts.npy"
_QUEUED_CHARACTERS, _QUEUED_SIDE = 1500, 192
Judgements = dict[str, tuple[np.ndarray, Tally]]
"""Positions in DATA with their doubts, by what judged them."""


class TrainingDoubts:
    """For each training row: its summed doubt, how often it came up, and what the model last put instead."""

    def __init__(self, rows: int, context: Context) -> None:
        last, self._ranks = context.checkpoints.last(), context.ranks
        is_saved = last and (last.path / "resume" / _FILE).exists()
        self._totals = np.load(last.path / "resume" / _FILE) if last and is_saved else np.zeros((3, rows))
        self._recent: torch.Tensor | None = None

    def add(self, rows: torch.Tensor, doubt: torch.Tensor, instead: torch.Tensor) -> None:
        """Add a batch's doubts on the device, so that a step never waits."""
        if self._recent is None:
            self._recent = doubt.new_zeros(self._totals.shape)
        self._recent[:2].index_add_(1, rows, torch.stack([doubt, torch.ones_like(doubt)]))
        self._recent[2].index_copy_(0, rows, instead.float())

    def collect(self) -> None:
        """Every rank calls this whenever metrics are logged, which is also before each checkpoint."""
        if self._recent is None:
            return
        rows = self._recent[1].nonzero()[:, 0]
        for seen, values in self._ranks.gather((rows.cpu().numpy(), self._recent[:, rows].cpu().numpy())):
            self._totals[:2, seen] += values[:2]
            self._totals[2, seen] = values[2]
        self._recent.zero_()

    def save(self, folder: Path) -> None:
        np.save(folder / _FILE, self._totals)

    def tally(self) -> Tally:
        """Return each row's mean doubt, which is NaN for a row that never came up."""
        total, count, instead = self._totals
        return {"doubt": total / np.where(count, count, np.nan), "instead": instead}


def write_suspects(task: WholeText, split: Prepared, judged: Judgements, folder: Path, *, is_trusted: bool) -> int:
    """Write the suspects and return their number. A model that is not trusted has none."""
    parts, nothing = [], np.zeros(0, dtype=int)
    for name, (positions, tally) in (judged or {"": (nothing, {"doubt": nothing, "instead": nothing})}).items():
        score = task.doubt_scores(tally["doubt"])
        parts.append(pd.DataFrame({POSITION: positions, "score": score, "instead": tally["instead"], "judged": name}))
    found = pd.concat(parts).query(f"score > {task.suspect_above}").sort_values("score", ascending=False)
    rows = split.table.iloc[found[POSITION].to_numpy()]
    is_offered = task.is_suspect(rows, found["score"].to_numpy(), found["instead"].to_numpy()) & is_trusted
    found, rows = found[is_offered], rows[is_offered]
    truth, suggested = task.suggestions(rows, found["instead"].to_numpy())
    columns: dict[str, Any] = {name: rows[name].array for name in task.inputs}
    columns |= {"truth": pd.Series(truth).to_numpy(), "prediction": pd.Series(suggested).to_numpy()}
    columns |= {name: found[name].to_numpy() for name in ("score", "judged", POSITION)}
    suspects = pd.DataFrame(columns, index=rows.index)
    snapshots.save(suspects, folder / SUSPECTS)
    snapshots.save(_with_split(split), folder / REVIEWED_ROWS)
    if (identities := task.identities(split.table[[*task.text, *task.targets]])) is not None:
        snapshots.save(identities, folder / IDENTITIES)
    write_json(folder / QUEUE, plain(_queue(task, suspects, rows[: task.most_shown])), indent=None)
    return len(suspects)


def in_whole_data(split: Prepared, judged: Judgements, options: FinetuneOptions) -> tuple[Prepared, Judgements]:
    """Place the rows of a marked part among all of DATA, so that `run.corrected` loses none of the others."""
    assert options.data.part
    table, task = read_data(replace(options, data=options.data.part.whole)), split.task
    table = task.located(table, options.data, options.read_hints)
    places = np.flatnonzero(is_in_part(table.frame, options.data.part))
    whole = replace(split, table=table.as_written(task.text), positions=(places[split.positions[0]], places[:0]))
    return whole, {name: (places[positions], tally) for name, (positions, tally) in judged.items()}


def _with_split(split: Prepared) -> pd.DataFrame:
    trained, held = split.positions
    if not len(held):
        return split.table
    marks = pd.array([None] * len(split.table), dtype="boolean")
    marks[trained], marks[held] = False, True
    return split.table.assign(**{HELD_OUT: marks if marks.isna().any() else marks.to_numpy(bool)})


def _queue(task: WholeText, suspects: pd.DataFrame, rows: pd.DataFrame) -> dict[str, Any]:
    texts, images = task.shown_inputs(rows, _QUEUED_CHARACTERS), task.thumbnails(rows, _QUEUED_SIDE)
    judged = suspects[[POSITION, "truth", "prediction", "score"]][: len(rows)].to_dict("records")
    queued = [
        {
            "position": row[POSITION],
            "row": str(index),
            "texts": own,
            "image": image or None,
            "label": task.named(row["truth"]),
            "suggestion": task.named(row["prediction"]),
            "score": row["score"],
        }
        for index, own, image, row in zip(rows.index, texts, images or [""] * len(rows), judged, strict=True)
    ]
    return {"form": task.review_form, "classes": task.labels.names, "total": len(suspects), "rows": queued}
