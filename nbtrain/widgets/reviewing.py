"""The Review tab's data: the doubted rows near where the user is, with the decisions on them."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.training.review import QUEUE, decision_files, read_decisions, read_queue

_UNDECIDED, _DECIDED = 100, 100


def review_version(run: Path) -> list[tuple[int, int]]:
    """Return a value that changes with the suspects and with any decision."""
    stamps = []
    for path in (*run.glob(f"stages/*/{QUEUE}"), *decision_files(run)):
        with suppress(FileNotFoundError):  # Another run may just have been deleted.
            stamps.append((path.stat().st_mtime_ns, path.stat().st_size))
    return stamps


def review_section(run: Path) -> dict[str, Any]:
    if not (queue := read_queue(run)):
        return {"rows": []}
    made = read_decisions(run)
    rows = [row | {"rank": rank, "decision": made.get(row["position"])} for rank, row in enumerate(queue["rows"], 1)]
    near = [row for row in rows if row["decision"]][-_DECIDED:] + [row for row in rows if not row["decision"]][
        :_UNDECIDED
    ]
    counts = Counter(row["decision"]["action"] for row in rows if row["decision"])
    return queue | {
        "rows": sorted(near, key=lambda row: row["rank"]),
        "decided": {action: counts[action] for action in ("keep", "relabel", "drop")},
    }
