"""The Review tab's data: the doubted rows near where the user is, with the decisions on them."""

from collections import Counter
from pathlib import Path
from typing import Any

from nbtrain.training.review import DECISIONS, QUEUE, read_decisions, read_queue

_UNDECIDED, _DECIDED = 100, 100


def review_version(run: Path) -> list[tuple[int, int]]:
    """It changes when the section may have."""
    files = (*run.glob(f"stages/*/{QUEUE}"), *run.glob(DECISIONS))
    return [(stat.st_mtime_ns, stat.st_size) for stat in map(Path.stat, files)]


def review_section(run: Path) -> dict[str, Any]:
    if not (queue := read_queue(run)):
        return {"rows": []}
    made = read_decisions(run)
    rows = [row | {"rank": rank, "decision": made.get(row["position"])} for rank, row in enumerate(queue["rows"], 1)]
    near = [row for row in rows if row["decision"]][-_DECIDED:] + [row for row in rows if not row["decision"]][
        :_UNDECIDED
    ]
    counts = Counter(decision["action"] for decision in made.values())
    return queue | {
        "rows": sorted(near, key=lambda row: row["rank"]),
        "decided": {action: counts[action] for action in ("keep", "relabel", "drop")},
    }
