"""The training loop of every engine: take a step, then log, evaluate, checkpoint or stop. It knows no framework."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from nbtrain.core.errors import listing
from nbtrain.core.files import new_folder, remove_folder
from nbtrain.training.checkpoints import Checkpoint
from nbtrain.training.context import Context, Due, EvaluationInterrupted, Stopped
from nbtrain.training.evaluation import OWN_PREFIX, Evaluation, choose_metric, own_is_lower_better, own_metrics, rows_in
from nbtrain.training.options import Options
from nbtrain.training.progress import LATEST, BestSoFar, Diverged, LossWatch, Throughput, logging_interval
from nbtrain.training.results import BEFORE, save_evaluation
from nbtrain.training.trackers import Trackers


@dataclasses.dataclass(frozen=True)
class Outcome:
    best: Checkpoint
    metrics: dict[str, Any]
    """Of the best checkpoint."""
    before: dict[str, Any]
    """Of the model before any training."""
    own: dict[str, Any]
    """Those of `metrics` that --metric gave."""


class TrainingLoop(ABC):
    """A subclass supplies the framework's side: the abstract methods, `total` and `interval`."""

    total: int
    interval: Fraction
    """Steps between evaluations."""
    precision = "fp32"
    starts_fitted = False
    """Whether the model is of use before its first step, and so is kept if no later one is better."""

    def __init__(self, options: Options, context: Context, best_by: str) -> None:
        self.options, self.context, self.best_by = options, context, best_by
        self.resumed = context.checkpoints.last()
        self.saved = self.resumed.state if self.resumed else {}
        self.step = self._logged_step = self.resumed.step if self.resumed else 0
        self.epoch: float = self.saved.get("epoch", 0.0)
        self._best = BestSoFar(**self.saved.get("best", {}))
        self._before: dict[str, Any] = self.saved.get("before", {})
        self._candidates: list[dict[str, Any]] = self.saved.get("candidates", [])
        """The metrics of each evaluation among which the best is chosen."""
        self._own_names: list[str] = self.saved.get("own_names", [])
        self._evaluated_step: int | None = self.saved.get("evaluated_step")
        self.evaluation_seconds: float = self.saved.get("evaluation_seconds", 0.0)
        self._throughput = Throughput(self.step)
        self._losses = LossWatch(self.saved.get("first_losses", {}))
        self._trackers = Trackers(options, context)

    def run(self) -> Outcome:
        """Train to the end. After a stop request, save and raise `Stopped`."""
        untrained = None if self.resumed else self._evaluate_untrained()
        spent = self.saved.get("seconds", self.context.seconds_before_training(self.options.max_time))
        self.context.start_clock(spent, self.time_limit, self.options.checkpoint_every)
        with self._trackers.open():
            if untrained:
                self._trackers.log(0, "eval", self._before)
            if untrained and self.starts_fitted and (self.best_by != LATEST or not self.total):
                self._rank(untrained)
                self._checkpoint(untrained, ending=not self.total)
            # A checkpoint may have been written just before an evaluation, or at the very end.
            if self.total and not (self.resumed and self.after_step(Due.NOTHING)):
                self._train()
        self.context.has_work_to_save = False
        best = self.context.checkpoints.best()
        assert best is not None
        return Outcome(best, self._best.metrics, self._before, self._own(self._best.metrics))

    @property
    def time_limit(self) -> float | None:
        """Return the seconds after which training is cut off."""
        return self.options.max_time

    def _train(self) -> None:
        self._throughput = Throughput(self.step)
        self._show_progress("Training")
        for rows in self.plan():
            self._throughput.add(self.train_step(rows))
            self.step += 1
            self._show_progress("Training")
            if self.step == 1 or self.step % logging_interval(self.total) == 0:
                self._log_training()
            if self.after_step(self.context.tick()):
                break

    def after_step(self, due: Due) -> bool:
        """Evaluate and save as far as that is due. Returns whether training has ended."""
        last = self.step >= self.total or bool(due & Due.OUT_OF_TIME)
        scheduled = self.step // self.interval > (self.step - 1) // self.interval
        best = None
        if (last or scheduled) and self._evaluated_step != self.step:
            try:
                best = self.evaluate_and_rank()
            except EvaluationInterrupted:
                due |= Due.STOP
        patience = self.options.patience
        ending = self._evaluated_step == self.step and (last or 0 < patience <= self._best.evaluations_since)
        unsaved = not self.resumed or self.step > self.resumed.step
        if best or (unsaved and (ending or due & Due.STOP or (due & Due.CHECKPOINT and self._is_sound()))):
            self._checkpoint(best, ending)
        if ending:
            if self.step < self.total:
                reason = (
                    "--max-time was reached" if last else f"{patience} evaluations brought no new best (--patience)"
                )
                self.context.report.note(f"Ended at step {self.step:,} of {self.total:,}: {reason}.", self.step)
            self._show_progress("Finishing")
            return True
        if due & Due.STOP:
            self._show_progress("Stopping")
            raise Stopped
        if due & Due.SNAPSHOT:
            with self.context.snapshot(self.step) as folder:
                self.save_models(folder)
        return False

    def evaluate_and_rank(self) -> Evaluation | None:
        """Evaluate, and return the evaluation if it is the best so far."""
        self._log_training()
        self._show_progress("Evaluating")
        evaluation = self._evaluate_with_own_metrics()
        self._require(
            _losses_are_finite(
                {name: value for name, value in evaluation.metrics.items() if name not in self._own_names}
            )
        )
        is_best = self._rank(evaluation)
        self._publish("eval", evaluation.metrics, best=is_best)
        return evaluation if is_best else None

    def _rank(self, evaluation: Evaluation) -> bool:
        best_by = own if (own := OWN_PREFIX + self.best_by) in self._own_names else self.best_by
        lower = best_by in self._own_names and own_is_lower_better(best_by, self.options.lower_is_better)
        self._evaluated_step = self.step
        if not self.may_be_best(evaluation):
            self._best.evaluations_since += 1
            return False
        if best_by != LATEST:
            self._candidates.append(self.named(evaluation.metrics))
        return self._best.consider(self.step, evaluation.metrics, best_by, lower=lower)

    @abstractmethod
    def plan(self) -> Iterator[Any]:
        """Yield what each step trains on, from where the last checkpoint left off and without end."""

    @abstractmethod
    def train_step(self, rows: Any) -> int:
        """Learn from one item of the plan, and keep `epoch` current. Returns the number of rows over all ranks."""

    @abstractmethod
    def evaluate(self) -> Evaluation:
        """Evaluate the model. Every rank calls this."""

    @abstractmethod
    def training_metrics(self, steps: int) -> dict[str, float]:
        """Return `train_loss` and any others, over the last `steps` steps and all ranks."""

    @abstractmethod
    def weights_are_finite(self) -> bool: ...

    @abstractmethod
    def save_models(self, folder: Path) -> None:
        """Write models/<variant>/ under `folder`. Called on every rank."""

    @abstractmethod
    def save_for_resume(self, folder: Path) -> None: ...

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return the JSON that comes back as `self.saved` on resume."""

    def may_be_best(self, evaluation: Evaluation) -> bool:
        """Say whether this model may replace the best so far, if its figure is better. The first one must."""
        return True

    def named(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Return an evaluation's metrics as `run.metrics` names them."""
        return metrics

    def gpu_bytes(self) -> int | None:
        return None

    def _evaluate_with_own_metrics(self) -> Evaluation:
        evaluation = self.evaluate()
        if not self.options.metric or not _losses_are_finite(evaluation.metrics):
            return evaluation
        # The first rank's count, since a function that asks a model may not give the same twice.
        own = self.context.ranks.gather(own_metrics(self.options.metric, evaluation) if self.context.is_main else {})[0]
        self._own_names = list(dict.fromkeys([*self._own_names, *own]))
        evaluation.metrics = evaluation.metrics | own
        return evaluation

    def _own(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return {name: metrics[name] for name in self._own_names if name in metrics}

    def _evaluate_untrained(self) -> Evaluation:
        self._show_progress("Evaluating")
        before = self.context.prepared
        try:
            with self.context.preparing():
                untrained = self._evaluate_with_own_metrics()
        except EvaluationInterrupted:
            raise Stopped from None
        self.evaluation_seconds = self.context.prepared - before
        self._before = untrained.metrics
        if self.context.is_main and rows_in(untrained.tally):
            with new_folder(self.context.folder / BEFORE) as folder:
                save_evaluation(untrained, folder)
        if self._own_names and self.best_by != LATEST:
            choose_metric(self.best_by, tuple(self._before))
        if renamed := [name for name in self._own_names if name.startswith(OWN_PREFIX)]:
            self.context.report.note(f"nbtrain uses the same name, so your --metric is logged as {listing(renamed)}.")
        self._publish("eval", self._before, best=self.starts_fitted and self.best_by != LATEST)
        return untrained

    def _log_training(self) -> None:
        if self.step > self._logged_step:
            metrics = self.training_metrics(self.step - self._logged_step)
            self._require(_losses_are_finite(metrics))
            self._logged_step = self.step
            had_exploded = self._losses.exploded
            self._losses.add(metrics)
            if self._losses.exploded and not had_exploded:
                self.context.report.warning(
                    "The training loss rose to over ten times its first value, and while it stays there no periodic "
                    "checkpoint is saved. The learning rate may be too high."
                )
            self._publish("train", metrics)

    def _is_sound(self) -> bool:
        """A checkpoint of a run that is blowing up would only replace a better one."""
        self._log_training()
        return not self._losses.exploded

    def _publish(self, split: str, metrics: dict[str, float], *, best: bool = False) -> None:
        self.context.report.metrics(self.step, {"epoch": round(self.epoch, 4), **metrics}, best=best)
        self._trackers.log(self.step, split, metrics, self.epoch)

    def _checkpoint(self, best: Evaluation | None, ending: bool) -> None:
        self._log_training()
        self._require(all(self.context.ranks.gather(self.weights_are_finite())))
        self._show_progress("Saving")
        state = self.state() | {
            # A run that is reopened after its end starts with new patience.
            "best": dataclasses.asdict(self._best) | ({"evaluations_since": 0} if ending else {}),
            "before": self._before,
            "first_losses": self._losses.first,
            "exploded": self._losses.exploded,
            "is_rising": bool(best and self.step) and self.best_by != LATEST,
            "evaluated_step": self._evaluated_step,
            "epoch": self.epoch,
            "seconds": self.context.seconds,
            "evaluation_seconds": self.evaluation_seconds,
            "candidates": self._candidates,
            "own_names": self._own_names,
            "metrics": best and self.named(best.metrics) | self._own(best.metrics),
        }
        with self.context.checkpoint(self.step, self._best.step, state) as folder:
            self.save_models(folder)
            self.save_for_resume(folder / "resume")
            if best and self.context.is_main:
                save_evaluation(best, folder)

    def _require(self, is_finite: bool) -> None:
        if is_finite:
            return
        checkpoints = self.context.checkpoints
        kept = (checkpoints.last(), checkpoints.best())
        good = next((checkpoint for checkpoint in kept if checkpoint and not checkpoint.state.get("exploded")), None)
        self.context.ranks.barrier()
        if not good and self.context.is_main:
            remove_folder(checkpoints.folder)
        good_step = good.step if good else None
        raise Diverged(self.step, self.options.lr or 0, self.precision, good_step, resumable=good is kept[0])

    def _show_progress(self, phase: str) -> None:
        left = self._throughput.seconds_left(self.step, self.total)
        if left is not None and self.options.max_time:
            left = max(min(left, self.options.max_time - self.context.seconds), 0)
        self.context.report.progress(
            phase,
            step=self.step,
            done=self.step,
            total=self.total,
            epoch=round(self.epoch, 3),
            rate=round(self._throughput.rate, 2),
            seconds_left=left and round(left),
            gpu_bytes=self.gpu_bytes(),
        )


def _losses_are_finite(metrics: dict[str, float]) -> bool:
    return all(math.isfinite(value) for name, value in metrics.items() if name.endswith("loss"))
