"""Fit a schedule to --max-time, so that the learning rate has decayed when the time is up."""

from dataclasses import dataclass

GRACE = 1.05
"""A fitted schedule that runs late may take this much of its budget."""
_FIRST_STEPS, _SETTLING_SHARE = 4, 0.25
_EVALUATING_SHARE, _MOST_EVALUATIONS = 0.12, 10
_RESERVE = 0.07
"""The share of the budget that is left for the checks at launch and for judging the model."""


@dataclass
class Budget:
    """Steps are timed twice: roughly after a few, and for good after a quarter of the time. Checkpoints hold this."""

    seconds: float
    steps: int = 0
    """The step at which the time is up, or 0 until that is known."""
    evaluations: int = 1
    is_settled: bool = False
    timed_steps: int = 0
    timed_seconds: float = 0.0

    def add_step(self, step: int, seconds: float, spent: float, evaluation_seconds: float) -> None:
        """Count a step that took these `seconds`. `spent` is all the time so far."""
        if self.is_settled:
            return
        self.timed_steps, self.timed_seconds = self.timed_steps + 1, self.timed_seconds + seconds
        left = self.seconds * (1 - _RESERVE) - spent
        self.is_settled = self.timed_seconds > _SETTLING_SHARE * (left + self.timed_seconds)
        if self.is_settled or self.timed_steps == _FIRST_STEPS:
            pause = 1.2 * evaluation_seconds + 0.5  # An evaluation may be followed by a checkpoint.
            self.evaluations = min(max(int(_EVALUATING_SHARE * left / pause), 1), _MOST_EVALUATIONS)
            pace = self.timed_seconds / self.timed_steps
            self.steps = step + max(int((left - self.evaluations * pause) / pace), 0)
        self.is_settled |= 0 < self.steps <= step
