"""What depends on the step's number: the learning rate, and when to evaluate and to log."""

import math
from fractions import Fraction


def lr_factor(step: int, total: int, warmup: float, schedule: str) -> float:
    """The share of the peak learning rate for the step numbered `step` from 0."""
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
    """Steps between evaluations: about ten a run, for at most about a seventh of its time, and at epochs' ends.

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
