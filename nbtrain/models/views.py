"""Whether a model is quick enough for the views that run it again at every evaluation."""

from typing import Any

from nbtrain.models.frozen import count_weights
from nbtrain.training.reporter import Reporter

# Beyond this a CPU takes seconds for each token, and a few samples would take longer than the training.
_MOST_CPU_WEIGHTS = 2_000_000_000


def affords_views(model: Any, report: Reporter, step: int) -> bool:
    if model.device.type != "cpu" or count_weights(model.parameters()) <= _MOST_CPU_WEIGHTS:
        return True
    if step == 0:
        report.note("Samples and attention are not shown, since a model of this size would take too long on a CPU.")
    return False
