"""The embedding view of each evaluation."""

from typing import Any

import numpy as np

from nbtrain.core.text import shortened
from nbtrain.data.splits import sample_positions
from nbtrain.engines.finetune.model.task import Examples, Task
from nbtrain.training.projection import MOST_POINTS, project
from nbtrain.training.reporter import Reporter


def report_map(
    task: Task,
    held: Examples,
    step: int,
    report: Reporter,
    seed: int,
    state: dict[str, Any],
    colours: dict[str, Any],
    vectors: list[np.ndarray],
) -> None:
    """`state` keeps the points and their last places, so that the map moves little between evaluations."""
    rows = sample_positions(len(vectors), MOST_POINTS, seed)
    if "points" not in state:
        texts = held.frame[task.spec.text].iloc[rows].to_numpy().tolist()
        points = {"rows": rows, "texts": [shortened(" | ".join(map(str, row)), 160) for row in texts]}
        state["points"] = report.document(points | colours | {"values": colours["values"][rows]})
    previous = state.get("places")
    places = project(np.stack([vectors[row] for row in rows]), previous and np.array(previous))
    state["places"] = places.round(2).tolist()
    report.embeddings(step, state["points"], places)
