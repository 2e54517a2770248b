"""The bookkeeping of any training loop: which model is best, and how fast it goes."""

import math
import re
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, did_you_mean, listing

LOWER_IS_BETTER = {"loss", "logloss", "perplexity", "rmse", "mae", "ece"}
_A_COST = re.compile(r"(?i)(^|[\W_])(loss|errors?|mistakes?|distance|cost|r?mse|mae|mape|wer|cer)($|[\W_])")
_A_GAIN = re.compile(r"(?i)(^|[\W_])(neg|negative|inverse|free|saved|savings?|reduction|score|accuracy)($|[\W_])")
WATCHED_ROWS, SAMPLE_LOSS = 32, "train_sample_loss"
"""Where nothing is held out, so many training rows are watched, under this name."""
LATEST = "the latest"
"""In place of a metric, where no held-out rows may choose the checkpoint."""
_WATCHED, _EXPLOSION = ("train_loss", "train_logloss"), 10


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
class Evaluation:
    metrics: dict[str, float]
    predictions: pd.DataFrame | None = None
    compared: pd.DataFrame | None = None
    """The `truth` and the `prediction` that --metric gets, if not those of `predictions`."""

    def with_rows(self) -> dict[str, Any]:
        """As `run.evaluate` gives it."""
        assert self.predictions is not None
        return self.metrics | {"rows": len(self.predictions)}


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


def is_lower_better(name: str) -> bool:
    """With several labels, a metric's name ends in its label."""
    return name in LOWER_IS_BETTER or name.startswith(("logloss_", "rmse_", "mae_"))


def own_is_lower_better(name: str, given: bool | None) -> bool:
    """For a figure of the user's --metric: as --lower-is-better says, or else as its name does."""
    return bool(_A_COST.search(name) and not _A_GAIN.search(name)) if given is None else given


def _merit(metrics: dict[str, Any], best_by: str, lower: bool = False) -> tuple[float, float]:
    def signed(name: str) -> float:
        value = metrics.get(name)
        if value is None or math.isnan(value):
            return -math.inf
        return float(-value if is_lower_better(name) or (lower and name == best_by) else value)

    return signed(best_by), max(signed("loss"), signed("logloss"))


def beats_baseline(metrics: dict[str, Any]) -> bool:
    """Whether every X is better than its baseline_X or X_before."""
    pairs = [
        (name, metrics[other])
        for name in metrics
        for other in (f"baseline_{name}", f"{name}_before")
        if other in metrics
    ]
    return all(_merit(metrics, name)[0] > _merit({name: rival}, name)[0] for name, rival in pairs)


def choose_metric(given: str | None, available: tuple[str, ...], own: Any = None) -> str:
    """Check --best-by. The first available metric is the default. The names that `own` gives show once it has run."""
    name = (given or available[0]).removeprefix("eval_")
    if name not in available and not own:
        raise InputError(
            f"--best-by {given} is not a metric here.{did_you_mean(name, available)} Choose from {listing(available)}."
        )
    return name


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
