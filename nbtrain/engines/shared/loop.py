"""Train a Job to its end: log, evaluate, keep the best, checkpoint, stop and resume."""

import dataclasses
import math
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from nbtrain.data import snapshots
from nbtrain.engines.checkpoints import Checkpoint
from nbtrain.engines.context import Context, Due, Stopped
from nbtrain.engines.progress import Diverged, Evaluation, Pace, Standing, evaluation_interval, logging_interval
from nbtrain.engines.results import PREDICTIONS
from nbtrain.engines.shared.arguments import lr_factor, precision_of, training_arguments
from nbtrain.engines.shared.batching import BatchPlan, Position
from nbtrain.engines.shared.job import Job
from nbtrain.engines.shared.options import TrainerOptions
from nbtrain.engines.shared.ranks import EvaluationInterrupted
from nbtrain.engines.shared.trainer import JobTrainer


@dataclasses.dataclass(frozen=True)
class Outcome:
    best: Checkpoint
    metrics: dict[str, Any]
    """Of the best checkpoint."""
    before: dict[str, Any]
    """Of the model before any training."""


def fit(job: Job, options: TrainerOptions, context: Context, device: torch.device) -> Outcome:
    """The job's model must hold the weights of `context.checkpoints.last()`, if there is one."""
    loop = _Loop(job, options, context, device)
    try:
        loop.trainer.train()
    except _Finished:
        pass
    finally:
        unset_hf_deepspeed_config()
    context.has_work_to_save = False
    best = context.checkpoints.best()
    assert best is not None
    return Outcome(best, loop.standing.metrics, loop.before)


class _Finished(Exception):
    """Leaves Trainer's loop, which would otherwise take a step before it looked at a stop flag."""


class _Loop(TrainerCallback):
    def __init__(self, job: Job, options: TrainerOptions, context: Context, device: torch.device) -> None:
        self.job, self.options, self.context, self.device = job, options, context, device
        self.resumed = context.checkpoints.last()
        saved = self.resumed.state if self.resumed else {}
        self.step = self.resumed.step if self.resumed else 0
        self.position = Position(**saved.get("position", {}))
        self.standing = Standing(**saved.get("standing", {}))
        self.before: dict[str, Any] = saved.get("before", {})
        self.evaluated_step: int | None = saved.get("evaluated_step")
        self.logged_step, self.epoch, self.lr = self.step, saved.get("epoch", 0.0), 0.0
        job.memory = saved.get("memory", {})

        size = (job.batch_tokens or options.batch_size or 1) * options.grad_accum * context.world_size
        plan = BatchPlan(job.lengths, size, options.seed, by_tokens=bool(job.batch_tokens))
        self.total, unbroken_total = self._length(plan, self.position, self.step), self._length(plan, Position(), 0)
        self.upcoming = plan.steps(self.position)
        cost = job.evaluation_effort * job.eval_rows / len(job.lengths) * plan.steps_per_epoch
        self.interval = Fraction(options.eval_every or evaluation_interval(unbroken_total, plan.steps_per_epoch, cost))
        # After a change of batch size, the schedule goes on from the same share of the run.
        offset = unbroken_total - (self.total - self.step)
        precision = precision_of(options, device, job.model)
        context.record_choices({"precision": precision})
        if precision != "fp32":
            job.autocast = partial(
                torch.autocast, device.type, torch.bfloat16 if precision == "bf16" else torch.float16
            )
        self.trainer = JobTrainer(
            job,
            context,
            training_arguments(options, device, precision, context, self.total * job.passes),
            self._next_rows,
            lambda taken: lr_factor(taken // job.passes + offset, unbroken_total, options.warmup, options.schedule),
        )
        self.trainer.add_callback(self)
        self.pace = Pace(self.step)

    def _length(self, plan: BatchPlan, position: Position, step: int) -> int:
        by_epochs = self.options.epochs and step + plan.steps_left(position, self.options.epochs)
        return max(min(limit for limit in (by_epochs, self.options.max_steps) if limit is not None), step, 1)  # type: ignore[return-value]

    def _next_rows(self) -> np.ndarray:
        self.rows, self.position, self.epoch = next(self.upcoming)
        self.lr = self.trainer.lr_scheduler.get_last_lr()[0]
        return self.rows

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.global_step = self.step * self.job.passes
        saved = self.resumed.state if self.resumed else {}
        if self.resumed and saved["layout"] == self.trainer.layout:
            self.trainer.restore_optimizer(self.resumed.path / "resume")
        elif self.resumed:
            self.context.report.warning(
                f"The checkpoint was written with {saved['layout']}, and this is {self.trainer.layout}. "
                "The weights carry over, and the optimiser starts afresh."
            )
        if not self.resumed:
            try:
                self.before = self._evaluate().metrics
            except EvaluationInterrupted:
                raise Stopped from None
            self.context.report.metrics(0, {"epoch": 0.0, **self.before})
        self.context.start_clock(saved.get("seconds", 0.0), self.options.max_time, self.options.checkpoint_every)
        if self.resumed:
            self._attend(Due.NOTHING)
        self.pace = Pace(self.step)
        self._show_progress("Training")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self.job.passes:
            return
        self.step = state.global_step // self.job.passes
        self.job.after_step(self.step, self.total)
        self.pace.add(len(self.rows))
        self._show_progress("Training")
        if self.step == 1 or self.step % logging_interval(self.total) == 0:
            self._log_loss()
        self._attend(self.context.tick())

    def _attend(self, due: Due) -> None:
        """Do what is due between two steps."""
        last = self.step >= self.total or bool(due & Due.OUT_OF_TIME)
        scheduled = self.step // self.interval > (self.step - 1) // self.interval
        best = None
        if (last or scheduled) and self.evaluated_step != self.step:
            try:
                best = self._compete()
            except EvaluationInterrupted:
                due |= Due.STOP
        out_of_patience = (
            self.evaluated_step == self.step and 0 < self.options.patience <= self.standing.evaluations_since
        )
        ending = self.evaluated_step == self.step and (last or out_of_patience)
        unsaved = not self.resumed or self.step > self.resumed.step
        if best or (unsaved and (ending or due & (Due.STOP | Due.CHECKPOINT))):
            self._checkpoint(best)
        if ending:
            if self.step < self.total:
                reason = (
                    "--max-time was reached"
                    if last
                    else f"{self.options.patience} evaluations brought no new best (--patience)"
                )
                self.context.report.note(f"Ended at step {self.step:,} of {self.total:,}: {reason}.", self.step)
            self._show_progress("Finishing")
            raise _Finished
        if due & Due.STOP:
            raise Stopped
        if due & Due.SNAPSHOT:
            with self.context.snapshot(self.step) as folder:
                self.trainer.save_models(folder)

    def _compete(self) -> Evaluation | None:
        """Evaluate, and return the evaluation if it is the best so far."""
        self._log_loss()
        evaluation = self._evaluate()
        if not math.isfinite(evaluation.metrics.get("loss", 0)):
            raise Diverged(self.step, self.trainer.args.learning_rate)
        is_best = self.standing.consider(self.step, evaluation.metrics, self.job.best_by)
        self._publish(evaluation.metrics, best=is_best)
        self.evaluated_step = self.step
        return evaluation if is_best else None

    def _evaluate(self) -> Evaluation:
        self._show_progress("Evaluating")
        self.trainer.model_wrapped.eval()
        with torch.no_grad():
            return self.job.evaluate(self.step)

    def _log_loss(self) -> None:
        if self.step == self.logged_step:
            return
        loss = sum(self.context.ranks.gather(float(self.trainer.loss_sum))) / (self.step - self.logged_step)
        if not math.isfinite(loss):
            raise Diverged(self.step, self.trainer.args.learning_rate)
        self.trainer.loss_sum.zero_()
        self.logged_step = self.step
        norm = {} if self.trainer.grad_norm is None else {"grad_norm": float(self.trainer.grad_norm)}
        self._publish({"train_loss": loss, **self.job.figures(), "lr": self.lr, **norm})

    def _publish(self, values: dict[str, float], *, best: bool = False) -> None:
        self.context.report.metrics(self.step, {"epoch": round(self.epoch, 4), **values}, best=best)
        if self.trainer.args.report_to:
            self.trainer.log(dict(values))

    def _checkpoint(self, best: Evaluation | None) -> None:
        self._log_loss()
        if not all(
            bool(weight.detach().sum().isfinite()) for weight in self.job.model.parameters() if weight.requires_grad
        ):
            raise Diverged(self.step, self.trainer.args.learning_rate)
        self._show_progress("Saving")
        state = {
            "position": dataclasses.asdict(self.position),
            "standing": dataclasses.asdict(self.standing),
            "before": self.before,
            "evaluated_step": self.evaluated_step,
            "epoch": self.epoch,
            "seconds": self.context.seconds,
            "layout": self.trainer.layout,
            "memory": self.job.memory,
            "metrics": best and self.job.named(best.metrics),
        }
        with self.context.checkpoint(self.step, self.standing.step, state) as folder:
            self.trainer.save_models(folder)
            self.trainer.save_optimizer(folder / "resume")
            if best and best.predictions is not None and self.context.is_main:
                snapshots.save(best.predictions, folder / PREDICTIONS)

    def _show_progress(self, phase: str) -> None:
        left = self.pace.seconds_left(self.step, self.total)
        if left is not None and self.options.max_time:
            left = max(min(left, self.options.max_time - self.context.seconds), 0)
        self.context.report.progress(
            phase,
            step=self.step,
            done=self.step,
            total=self.total,
            epoch=round(self.epoch, 3),
            rate=round(self.pace.rate, 2),
            seconds_left=left and round(left),
            gpu_bytes=torch.cuda.memory_reserved() if self.device.type == "cuda" else None,
        )
