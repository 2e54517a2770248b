"""The kinds of event that engines report and views show. Each event is one JSON object."""

from enum import StrEnum
from typing import Any

Event = dict[str, Any]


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
