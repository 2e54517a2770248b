"""Rows whose label is in doubt, and what the user has decided about them.

A stage leaves the doubts. Decisions are appended to a file in the run's own folder as they are made, so that they
outlast any later training, and the last one on a row counts.
"""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.files import locked, read_json

QUEUE = "review.json"
"""In a stage's folder: the `form` of a label (class, set or number), the `classes`, and the doubted `rows`."""
DECISIONS = "decisions.jsonl"
ACTIONS = ("keep", "relabel", "drop", "undo")


def read_queue(run: Path) -> dict[str, Any] | None:
    path = next(iter(sorted(run.glob(f"stages/*/{QUEUE}"))), None)
    queue: dict[str, Any] | None = read_json(path) if path else None
    return queue


def read_decisions(run: Path) -> dict[int, dict[str, Any]]:
    """By the row's position in the data."""
    decisions: dict[int, dict[str, Any]] = {}
    for line in (run / DECISIONS).read_bytes().splitlines() if (run / DECISIONS).exists() else ():
        with suppress(ValueError, KeyError, TypeError):  # A power cut can tear the last line.
            made = json.loads(line)
            decisions[made["position"]] = {"action": made["action"], "label": made.get("label")}
    return {position: made for position, made in decisions.items() if made["action"] != "undo"}


def decide(run: Path, decision: Any) -> None:
    """`decision` comes from a browser. A new `label` is the name of a class, a list of them, or a number."""
    queue = read_queue(run)
    if not isinstance(decision, Mapping) or decision.get("action") not in ACTIONS:
        raise InputError(f"A decision is one of {', '.join(ACTIONS)}.")
    position = decision.get("position")
    if not queue or type(position) is not int or position not in [row["position"] for row in queue["rows"]]:
        raise InputError("That row is not among this run's suspects.")
    made = {"position": position, "action": decision["action"]}
    if made["action"] == "relabel":
        made["label"] = _checked(decision.get("label"), queue)
    try:
        with locked(run / ".decisions.lock"), (run / DECISIONS).open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            file.write((b"" if file.read(1) in (b"", b"\n") else b"\n") + json.dumps(made).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(f"The decision was not saved, since {run} cannot be written: {error.strerror}.") from None


def _checked(label: Any, queue: Mapping[str, Any]) -> Any:
    if queue["form"] == "number":
        if type(label) not in (int, float) or not math.isfinite(label):
            raise InputError("The new label must be a number.")
        return label
    names = label if queue["form"] == "set" else [label]
    if not isinstance(names, list) or any(name not in queue["classes"] for name in names):
        raise InputError("The new label must be one of this run's classes.")
    return label
