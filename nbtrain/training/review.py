"""Rows whose label is in doubt, and what the user has decided about them.

A stage leaves the doubts. A decision belongs to its row, which is known by its texts and its label, and so holds in
every run beside this one that has the row. It is appended to a file in the run's folder, with which it travels, and to
one that outlasts all the runs. The last decision on a row counts.
"""

import json
import math
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nbtrain.core import migrate
from nbtrain.core.errors import InputError
from nbtrain.core.files import digest, locked, read_json

if TYPE_CHECKING:
    import pandas as pd

QUEUE = "review.json"
"""In a stage's folder: the `form` of a label (class, set or number), the `classes`, and the doubted `rows`."""
REVIEWED_ROWS = "rows.parquet"
"""Beside it: all of DATA."""
IDENTITIES = "identities.parquet"
"""Beside it too, where rows are known by something else than their texts, as images are by their content."""
DECISIONS = "decisions.jsonl"
KEPT = "your_labels"
"""The folder beside the runs that holds the decisions and chat marks of all of them."""
ACTIONS = ("keep", "relabel", "drop", "undo")


class RowKey(NamedTuple):
    content: str
    copy: int
    copies: int
    """Equal rows are told apart by their order. Once one of them is gone, the others' numbers mean nothing."""


def read_queue(run: Path) -> dict[str, Any] | None:
    path = _queue_path(run)
    queue: dict[str, Any] | None = read_json(path) if path else None
    return queue


def decision_files(run: Path) -> list[Path]:
    return sorted(run.parent.glob(f"*/{DECISIONS}"))


def read_decisions(run: Path) -> dict[int, dict[str, Any]]:
    """Return the decisions that hold for this run's data, by the row's position there."""
    if not (latest := {tuple(decision["row"][:2]): decision for decision in decisions_in(run.parent)}):
        return {}
    return {
        position: {"action": decision["action"], "label": decision.get("label")}
        for position, key in enumerate(_row_keys(run))
        if (decision := latest.get(key[:2])) and decision["action"] != "undo" and key.copies >= decision["row"][2]
    }


def decisions_in(root: Path) -> list[dict[str, Any]]:
    """Return every decision in a folder of runs, the earliest first."""
    made = (decision for path in sorted(root.glob(f"*/{DECISIONS}")) for decision in _read(path))
    return sorted(made, key=lambda one: one["time"])


def keep_label(root: Path, decision: dict[str, Any]) -> None:
    """Store a decision that belongs to no run."""
    _append(root / KEPT, [decision])


def decide(run: Path, decision: Any) -> None:
    """`decision` comes from a browser. A new `label` is the name of a class, a list of them, or a number."""
    queue = read_queue(run)
    if not isinstance(decision, Mapping) or decision.get("action") not in ACTIONS:
        raise InputError(f"A decision is one of {', '.join(ACTIONS)}.")
    position = decision.get("position")
    if not queue or type(position) is not int or position not in [row["position"] for row in queue["rows"]]:
        raise InputError("That row is not among this run's suspects.")
    made = {"position": position, "action": decision["action"], "row": _row_keys(run)[position], "time": time.time()}
    if made["action"] == "relabel":
        made["label"] = _checked(decision.get("label"), queue)
    _append(run, [made])
    with suppress(InputError):  # `keep_decisions` tries again before the run's own file can go.
        _append(run.parent / KEPT, [made])


def keep_decisions(run: Path) -> None:
    """Copy out those of a run's decisions that only its own folder has."""
    known = list(_read(run.parent / KEPT / DECISIONS))
    seen = {(tuple(decision["row"]), decision["time"]) for decision in known}
    if new := [one for one in _read(run / DECISIONS) if (tuple(one["row"]), one["time"]) not in seen]:
        _append(run.parent / KEPT, new)


def _read(path: Path) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(path.read_bytes().splitlines() if path.is_file() else ()):
        with suppress(ValueError, LookupError, TypeError, OSError):  # A power cut can tear the last line.
            made = migrate.decision(json.loads(line), number, path.parent, _row_keys)
            if made["action"] in ACTIONS:
                yield made | {"row": RowKey(*made["row"]), "time": float(made["time"])}


def _append(folder: Path, decisions: list[dict[str, Any]]) -> None:
    lines = b"".join(json.dumps(decision).encode() + b"\n" for decision in decisions)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder / ".decisions.lock"), (folder / DECISIONS).open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            file.write((b"" if file.read(1) in (b"", b"\n") else b"\n") + lines)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(f"The decision was not saved, since {folder} cannot be written: {error.strerror}.") from None


def _queue_path(run: Path) -> Path | None:
    return next(iter(sorted(run.glob(f"stages/*/{QUEUE}"))), None)


def _row_keys(run: Path) -> list[RowKey]:
    queue = _queue_path(run)
    return _keys_in(queue.parent, queue.stat().st_mtime_ns) if queue else []


@lru_cache(maxsize=8)
def _keys_in(stage: Path, version: int) -> list[RowKey]:
    # The Jupyter server imports this module, and needs pandas only once somebody reviews.
    from nbtrain.data import snapshots

    frame = snapshots.load(stage / (IDENTITIES if (stage / IDENTITIES).exists() else REVIEWED_ROWS))
    notes = read_json(stage / "models" / "model" / "nbtrain.json")
    return row_keys(frame, notes["text"], notes.get("label_columns") or [notes["label"]])


def row_keys(frame: "pd.DataFrame", text: list[str], targets: list[str]) -> list[RowKey]:
    from nbtrain.data.labels import label_key
    from nbtrain.data.values import as_texts, is_list

    texts = [[cell.strip() for cell in as_texts(frame[name])] for name in text]
    labels = [
        [sorted(map(label_key, cell)) if is_list(cell) else label_key(cell) for cell in frame[name].tolist()]
        for name in targets
    ]
    contents = [digest([targets, row]) for row in zip(*texts, *labels, strict=True)]
    copies, seen, keys = Counter(contents), Counter[str](), []
    for content in contents:
        seen[content] += 1
        keys.append(RowKey(content, seen[content], copies[content]))
    return keys


def _checked(label: Any, queue: Mapping[str, Any]) -> Any:
    if queue["form"] == "number":
        if type(label) not in (int, float) or not math.isfinite(label):
            raise InputError("The new label must be a number.")
        return label
    names = label if queue["form"] == "set" else [label]
    if not isinstance(names, list) or any(name not in queue["classes"] for name in names):
        raise InputError("The new label must be one of this run's classes.")
    return label
