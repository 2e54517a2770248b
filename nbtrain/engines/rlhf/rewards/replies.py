"""What a reward is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbtrain.engines.rlhf.data.records import Record


@dataclass
class Replies:
    """An item for each reply in every list."""

    records: Sequence[Record]
    texts: Sequence[str]
    tokens: Sequence[list[int]]
    step: int = 0
    total_steps: int = 0
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """What functions have passed to `log_metric`."""
    extras: dict[str, list[Any]] = field(default_factory=dict)
    """What they have passed to `log_extra`."""


Reward = Callable[[Replies], Sequence[float | None]]
"""None stands for a row that the reward has nothing to say about."""
