"""The attention and embedding views of each evaluation."""

from typing import Any

import numpy as np

from nbtrain.core.text import shortened
from nbtrain.data.splits import sample_positions
from nbtrain.engines.finetune.model.task import Examples, Task
from nbtrain.models.attention import most_tokens, self_attention
from nbtrain.training.projection import MOST_POINTS, project
from nbtrain.training.reporter import Reporter

_ATTENTION_EXAMPLES, _ATTENTION_TOKENS = 2, 24


def report_attention(task: Task, held: Examples, step: int, report: Reporter) -> None:
    """The same rows each time: those that come nearest to filling the view."""
    most, tokens = most_tokens(task.model.config, _ATTENTION_TOKENS), held.tokens
    rows = np.argsort(np.abs(tokens.lengths - (most - 4)), kind="stable")[:_ATTENTION_EXAMPLES]
    examples = [
        self_attention(
            task.model, task.tokenizer, {name: tokens.row(row, name)[:most].tolist() for name in held.fields}
        )
        for row in rows
    ]
    if shown := [example for example in examples if example]:
        report.attention(step, shown)


def report_map(
    task: Task,
    held: Examples,
    step: int,
    report: Reporter,
    seed: int,
    state: dict[str, Any],
    colours: dict[str, Any],
    outputs: list[Any],
) -> None:
    """`state` keeps the points and their last places, so that the map moves little between evaluations."""
    rows = sample_positions(len(outputs), MOST_POINTS, seed)
    if "points" not in state:
        texts = held.frame[task.spec.text].iloc[rows].to_numpy().tolist()
        points = {"rows": rows, "texts": [shortened(" | ".join(map(str, row)), 160) for row in texts]}
        state["points"] = report.document(points | colours | {"values": colours["values"][rows]})
    previous = state.get("places")
    places = project(np.stack([outputs[row][1] for row in rows]), previous and np.array(previous))
    state["places"] = places.round(2).tolist()
    report.embeddings(step, state["points"], places)
