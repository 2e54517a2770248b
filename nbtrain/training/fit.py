"""Train a Job to its end through Trainer."""

import dataclasses
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from nbtrain.training.arguments import lr_factor, precision_of, training_arguments
from nbtrain.training.batching import BatchPlan, Position
from nbtrain.training.context import Context
from nbtrain.training.loop import Course, Finished, Outcome
from nbtrain.training.objective import Objective
from nbtrain.training.progress import Evaluation, evaluation_interval
from nbtrain.training.torch_options import TorchOptions
from nbtrain.training.trainer import JobTrainer


def fit(job: Objective, options: TorchOptions, context: Context, device: torch.device) -> Outcome:
    """The job's model must hold the weights of `context.checkpoints.last()`, if there is one."""
    course = _TrainerCourse(job, options, context, device)
    try:
        course.trainer.train()
    except Finished:  # An exception, because Trainer would take a step before it looked at a flag.
        trainer = course.trainer
        trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
    finally:
        unset_hf_deepspeed_config()
        if course.trainer.clipper:
            course.trainer.clipper.close()
    return course.outcome()


class _TrainerCourse(Course, TrainerCallback):
    def __init__(self, job: Objective, options: TorchOptions, context: Context, device: torch.device) -> None:
        super().__init__(options, context, job.best_by)
        self.job, self.device = job, device
        self.position = Position(**self.saved.get("position", {}))
        job.memory = self.saved.get("memory", {})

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

    def _length(self, plan: BatchPlan, position: Position, step: int) -> int:
        limits = [self.options.max_steps] if self.options.max_steps else []
        if self.options.epochs:
            limits.append(step + plan.steps_left(position, self.options.epochs))
        return max(min(limits), step, 1)

    def _next_rows(self) -> np.ndarray:
        self.rows, self.position, self.epoch = next(self.upcoming)
        self.lr = self.trainer.lr_scheduler.get_last_lr()[0]
        return self.rows

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.global_step = self.step * self.job.passes
        if self.resumed and self.saved["layout"] == self.trainer.layout:
            self.trainer.restore_optimizer(self.resumed.path / "resume")
        elif self.resumed:
            self.context.report.warning(
                f"The checkpoint was written with {self.saved['layout']}, and this is {self.trainer.layout}. "
                "The weights carry over, and the optimiser starts afresh."
            )
        self.begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % self.job.passes == 0:
            self.job.after_step(self.step + 1, self.total)
            self.end_step(len(self.rows))

    def evaluate(self) -> Evaluation:
        self.trainer.model_wrapped.eval()
        with torch.no_grad():
            return self.job.evaluate(self.step)

    def training_metrics(self, steps: int) -> dict[str, float]:
        loss = sum(self.context.ranks.gather(float(self.trainer.loss_sum))) / steps
        self.trainer.loss_sum.zero_()
        norm = {} if self.trainer.grad_norm is None else {"grad_norm": float(self.trainer.grad_norm)}
        return {"train_loss": loss, **self.job.figures(), "lr": self.lr, **norm}

    def publish(self, values: dict[str, float], *, best: bool = False) -> None:
        super().publish(values, best=best)
        if self.trainer.args.report_to:
            # Trackers file a name under evaluation if it starts with eval_, and otherwise under training.
            prefix = "" if "train_loss" in values else "eval_"
            self.trainer.log({prefix + name.removeprefix("train_"): value for name, value in values.items()})

    def weights_are_finite(self) -> bool:
        trained = (weight for weight in self.job.model.parameters() if weight.requires_grad)
        return all(bool(weight.detach().sum(dtype=torch.float32).isfinite()) for weight in trained)

    def save_models(self, folder: Path) -> None:
        self.trainer.save_models(folder)

    def save_for_resume(self, folder: Path) -> None:
        self.trainer.save_optimizer(folder)
        if self.context.is_main:
            self.job.save_for_resume(folder)

    def state(self) -> dict[str, Any]:
        return {"position": dataclasses.asdict(self.position), "layout": self.trainer.layout, "memory": self.job.memory}

    def named(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return self.job.named(metrics)

    def gpu_bytes(self) -> int | None:
        return int(torch.cuda.memory_reserved()) if self.device.type == "cuda" else None
