"""Fit a schedule to --max-time, so that the learning rate has decayed when the time is up."""

from dataclasses import dataclass

GRACE = 1.05
"""A fitted schedule that runs late may take this much of its budget."""
_EARLY_ESTIMATES, _SETTLING_SHARE = (4, 8, 16, 32), 0.25
_WARMING_UP = 1.5
"""Earlier steps that were this much slower were compiling or capturing, and say nothing of the pace."""
_EVALUATING_SHARE, _MOST_EVALUATIONS = 0.12, 10
_RESERVE = 0.07
"""The share of the budget that is left for the checks at launch and for judging the model."""


@dataclass
class Budget:
    """Steps are timed roughly after a few, and for good after a quarter of the time. Checkpoints hold this."""

    seconds: float
    steps: int = 0
    """The step at which the time is up, or 0 until that is known."""
    evaluations: int = 1
    is_settled: bool = False
    timed_steps: int = 0
    timed_seconds: float = 0.0
    estimated_at: tuple[int, float] = (0, 0.0)
    """The timed steps and their seconds at the last estimate."""
    warm_from: tuple[int, float] = (0, 0.0)

    def add_step(self, step: int, seconds: float, spent: float, evaluation_seconds: float) -> None:
        """Count a step that took these `seconds`. `spent` is all the time so far."""
        if self.is_settled:
            return
        self.timed_steps, self.timed_seconds = self.timed_steps + 1, self.timed_seconds + seconds
        left = self.seconds * (1 - _RESERVE) - spent
        self.is_settled = self.timed_seconds > _SETTLING_SHARE * (left + self.timed_seconds)
        if self.is_settled or self.timed_steps in _EARLY_ESTIMATES:
            pause = 1.2 * evaluation_seconds + 0.5  # An evaluation may be followed by a checkpoint.
            self.evaluations = min(max(int(_EVALUATING_SHARE * left / pause), 1), _MOST_EVALUATIONS)
            has_sped_up = self._pace(self.warm_from) > _WARMING_UP * self._pace(self.estimated_at)
            if has_sped_up and self.timed_steps in _EARLY_ESTIMATES:
                self.warm_from = self.estimated_at
            self.estimated_at = self.timed_steps, self.timed_seconds
            self.steps = step + max(int((left - self.evaluations * pause) / self._pace(self.warm_from)), 0)
        self.is_settled |= 0 < self.steps <= step

    def _pace(self, since: tuple[int, float]) -> float:
        return (self.timed_seconds - since[1]) / (self.timed_steps - since[0])
