"""The kinds of event that engines report and views show. Each event is one JSON object."""

from enum import StrEnum
from typing import Any

from nbtrain.core.errors import listing

Event = dict[str, Any]
UNUSED, UNUSED_FILE = "Nothing reads", "unused.json"


class EventKind(StrEnum):
    PROGRESS = "progress"
    METRICS = "metrics"
    SAMPLES = "samples"
    ATTENTION = "attention"
    EMBEDDINGS = "embeddings"
    TABLE = "table"
    NOTE = "note"
    WARNING = "warning"
    VERDICT = "verdict"
    REWIND = "rewind"
    """A stage went back to `step`. Readers drop what it had reported after that step."""


def unused_notes(fields: list[str]) -> list[str]:
    return (
        [f"{UNUSED} {'this field' if len(fields) == 1 else 'these fields'}: {listing(fields, 30)}."] if fields else []
    )
