"""The bookkeeping of any training loop: its schedule, which model is best, and how fast it goes."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.training.evaluation import Metrics, merit

WATCHED_ROWS, SAMPLE_LOSS = 32, "train_sample_loss"
"""Where nothing is held out, so many training rows are watched, under this name."""
LATEST = "the latest"
"""In place of a metric, where no held-out rows may choose the checkpoint."""
_WATCHED, _EXPLOSION = ("train_loss", "train_logloss"), 10


def lr_factor(step: int, total: int, warmup: float, schedule: str) -> float:
    """Return the share of the peak learning rate for the step numbered `step` from 0."""
    rising = math.ceil(warmup * total) if warmup < 1 else int(warmup)
    if step < rising:
        return max(step + 1, 1) / rising
    done = min(max(step - rising, 0) / max(total - rising, 1), 1)
    if schedule == "inverse_sqrt":
        return math.sqrt(max(rising, 1) / max(step + 1, 1))
    return {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}[schedule]


def evaluation_interval(
    total_steps: int, steps_per_epoch: int, evaluation_cost: float, longest: int = 1000
) -> Fraction:
    """Return the steps between evaluations: about ten a run, for at most about a seventh of its time, and at epochs'
    ends.

    `evaluation_cost` is the number of training steps that take as long as one evaluation.
    """
    wanted = max(7 * evaluation_cost, min(total_steps / 10, longest), 1)
    if wanted < steps_per_epoch:
        return Fraction(steps_per_epoch, round(steps_per_epoch / wanted))
    return Fraction(
        steps_per_epoch
        * max(math.ceil(total_steps / steps_per_epoch / 30), int(min(wanted, total_steps / 8) / steps_per_epoch))
    )


def logging_interval(total_steps: int) -> int:
    return min(max(total_steps // 200, 1), 50)


class Diverged(InputError):
    def __init__(self, step: int, lr: float, precision: str, good_step: int | None, *, resumable: bool) -> None:
        lower = f"{lr / 10:.2g}"
        if good_step is None:
            advice = (
                f"No good checkpoint had been saved. run.resume(lr={lower}) starts over with a lower learning rate."
            )
        elif resumable:
            advice = (
                f"The checkpoint of step {good_step:,} is kept. run.resume(lr={lower}) goes on from it more gently."
            )
        else:
            advice = f"The model of step {good_step:,} is kept. Start a new run with --lr {lower}."
        overflow = " Some models overflow in fp16, which run.resume(precision='fp32') rules out."
        super().__init__(
            f"The loss or the weights stopped being finite by step {step:,}. {advice} "
            f"Extreme values in the data can also be the cause.{overflow if precision == 'fp16' else ''}"
        )


class LossWatch:
    """Tells when the losses are far above where they began, as they are for a while before they overflow."""

    def __init__(self, first: dict[str, float]) -> None:
        self.first, self._latest = first, dict[str, float]()

    def add(self, metrics: dict[str, float]) -> None:
        losses = {name: value for name, value in metrics.items() if name in _WATCHED}
        self.first, self._latest = losses | self.first, self._latest | losses

    @property
    def exploded(self) -> bool:
        return any(value > _EXPLOSION * (abs(self.first[name]) + 1) for name, value in self._latest.items())


@dataclass
class BestSoFar:
    """The best evaluation so far. It is saved in every checkpoint."""

    step: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    evaluations_since: int = 0

    def consider(self, step: int, metrics: dict[str, float], best_by: str, *, lower: bool = False) -> bool:
        """Record an evaluation, and say whether it is the new best. Loss breaks ties."""
        if (
            self.step is None
            or best_by == LATEST
            or _merit(metrics, best_by, lower) > _merit(self.metrics, best_by, lower)
        ):
            self.step, self.metrics, self.evaluations_since = step, metrics, 0
            return True
        self.evaluations_since += 1
        return False


def _merit(metrics: Metrics, best_by: str, lower: bool) -> tuple[float, float]:
    losses = (merit(name, metrics.get(name)) for name in ("loss", "logloss"))
    return merit(best_by, metrics.get(best_by), lower=lower), max(losses)


class Throughput:
    """Recent speed, and the time left at the pace since the start, evaluations included."""

    def __init__(self, step: int) -> None:
        self._start = (time.monotonic(), step)
        self._recent: deque[tuple[float, int]] = deque([(time.monotonic(), 0)], maxlen=100)

    def add(self, rows: int) -> None:
        self._recent.append((time.monotonic(), self._recent[-1][1] + rows))

    @property
    def rate(self) -> float:
        (then, before), (now, after) = self._recent[0], self._recent[-1]
        return (after - before) / max(now - then, 1e-9)

    def seconds_left(self, step: int, total: int) -> float | None:
        began, first = self._start
        return (time.monotonic() - began) / (step - first) * (total - step) if step > first else None
