"""The PyTorch side of the training loop."""

import dataclasses
import time
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtrain.training.backends import Backend, open_backend
from nbtrain.training.budget import GRACE, Budget
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, forgetting_of
from nbtrain.training.fast_paths.kernels import quicker_inference
from nbtrain.training.fast_paths.selection import FastPaths
from nbtrain.training.loop import Outcome, TrainingLoop
from nbtrain.training.model_setup import ModelSetup
from nbtrain.training.objective import Objective
from nbtrain.training.progress import evaluation_interval, lr_factor
from nbtrain.training.step import Step
from nbtrain.training.tokens import BatchPlan, PlannedStep, Position
from nbtrain.training.torch_options import TorchOptions

# No working model has a weight near this, and one that does overflows in its next step.
_LARGEST_WEIGHT = 1e5
_GENERAL_TEXTS = "general_texts"


def fit(objective: Objective, options: TorchOptions, context: Context, device: torch.device) -> Outcome:
    """The objective's model must hold the weights of `context.checkpoints.last()`, if there is one."""
    for warning in options.ignored_settings():
        context.report.warning(warning)
    with (
        ModelSetup(objective.model, options, context) as setup,
        open_backend(objective, options, context, device) as backend,
        FastPaths(objective, options, context, backend) as fast_paths,
    ):
        outcome = TorchLoop(objective, options, context, setup, backend, fast_paths).run()
    if objective.forgetting:
        objective.forgetting.show(objective.state.get(_GENERAL_TEXTS, []))
    return outcome


class TorchLoop(TrainingLoop):
    options: TorchOptions

    def __init__(
        self,
        objective: Objective,
        options: TorchOptions,
        context: Context,
        setup: ModelSetup,
        backend: Backend,
        fast_paths: FastPaths,
    ) -> None:
        super().__init__(options, context, objective.best_by)
        self.objective, self.backend, self._setup, self._fast_paths = objective, backend, setup, fast_paths
        self.precision = backend.precision
        self.position = Position(**self.saved.get("position", {}))
        objective.state = self.saved.get("memory", {})
        fast_paths.choice = self.saved.get("fast_paths")
        self._step = Step(objective, options, context, setup, backend, fast_paths)

        size = (objective.batch_tokens or options.batch_size or 1) * options.grad_accum * context.world_size
        self._plan = BatchPlan(objective.lengths, size, options.seed, by_tokens=bool(objective.batch_tokens))
        self.starts_fitted = objective.starts_fitted
        self._planned = self._length(self.position, self.step), self._length(Position(), 0)
        self._budget = Budget(options.max_time) if options.max_time else None
        if self._budget and (saved := self.saved.get("budget")) and saved["seconds"] == options.max_time:
            self._budget = Budget(**saved)
        self._set_schedule()

        context.record_choices({"precision": self.precision})
        if self.resumed and self.saved["layout"] == backend.state_layout:
            backend.restore_optimizer(self.resumed.path / "resume")
        elif self.resumed:
            context.report.warning(
                f"The checkpoint was written with {self.saved['layout']}, and this is {backend.state_layout}. "
                "The weights carry over, and the optimiser starts afresh."
            )

    def plan(self) -> Iterator[tuple[PlannedStep, PlannedStep]]:
        """Yield each step with the one after it, whose batch is built early."""
        objective, lengths = self.objective, self.objective.lengths
        first = [step.rows for step in islice(self._plan.steps(Position()), min(self._plan.steps_per_epoch, 100))]
        total = self._unbroken_total
        self._fast_paths.start(self._step.workload(first, total, total / self._plan.steps_per_epoch))
        # Where every step is as heavy as any other, the first is the trial.
        differ = lengths.min() < lengths.max() and not objective.samples_from_model
        if self.options.tries_longest_first and differ and not self.options.deepspeed:
            self.context.report.progress("Trying the longest batch")
            self._step.try_longest(np.argsort(lengths, kind="stable")[-self._plan.size :])
        self._show_progress("Training")
        return pairwise(self._plan.steps(self.position))

    def train_step(self, rows: tuple[PlannedStep, PlannedStep]) -> int:
        (now, self.position, self.epoch), following = rows
        # After a change of batch size, the schedule goes on from the same share of the run.
        scheduled = self._unbroken_total - (self.total - self.step)
        self.backend.scale_lr(lr_factor(scheduled, self._unbroken_total, self.options.warmup, self.options.schedule))
        began = time.monotonic()
        self._step.run(now, self.step)
        self.objective.after_step(self.step + 1, self.total)
        if self.step + 1 < self.total:
            self._step.prefetch(following.rows, self.step + 1)
        if self._budget and not self._budget.is_settled:
            self._time_step(self._budget, began)
        return len(now)

    @property
    def time_limit(self) -> float | None:
        return self.options.max_time and self.options.max_time * GRACE

    def _time_step(self, budget: Budget, began: float) -> None:
        if self.backend.device.type == "cuda":
            torch.cuda.synchronize()
        budget.add_step(self.step + 1, time.monotonic() - began, self.context.seconds, self.evaluation_seconds)
        self._budget = self.context.ranks.gather(budget)[0]
        self._set_schedule()
        if self._budget.is_settled and self.total < self._planned[0]:
            note = (
                f"--max-time allows {self.total:,} of {self._planned[0]:,} steps, and the schedule is fitted to that."
            )
            self.context.report.note(note, self.step)

    def _set_schedule(self) -> None:
        """Set the last step, and the steps between evaluations."""
        (total, unbroken), objective, per_epoch = self._planned, self.objective, self._plan.steps_per_epoch
        cut = max(total - self._budget.steps, 0) if self._budget and self._budget.steps else 0
        self.total, self._unbroken_total = total - cut, max(unbroken - cut, 1)
        cost = objective.evaluation_effort * objective.eval_rows / len(objective.lengths) * per_epoch
        usual = evaluation_interval(self._unbroken_total, per_epoch, cost)
        if cut and self._budget:
            usual = Fraction(self.total, min(self._budget.evaluations, self.total))
        self.interval = Fraction(self.options.eval_every or usual)

    def evaluate(self) -> Evaluation:
        self._step.leave_training_mode()
        with self.backend.current_weights(), torch.no_grad(), quicker_inference():
            evaluation = self.objective.evaluate(self.step)
            if forgetting := self.objective.forgetting:
                evaluation.metrics |= forgetting.evaluate(self.step, self.total * self._plan.size)
            return evaluation

    def evaluate_and_rank(self) -> Evaluation | None:
        best = super().evaluate_and_rank()
        if best and self.objective.forgetting:
            with self.backend.current_weights(), torch.no_grad(), self.context.report.view("Results"):
                self.objective.state[_GENERAL_TEXTS] = self.objective.forgetting.texts()
        return best

    def training_metrics(self, steps: int) -> dict[str, float]:
        loss, norm = self._step.read_sums()
        metrics = {"train_loss": self.context.ranks.total(loss) / steps, **self.objective.metrics()}
        return metrics | {"lr": self.backend.lr} | ({} if norm is None else {"grad_norm": norm})

    def weights_are_finite(self) -> bool:
        ends = [end.float() for weight in self.backend.weights if weight.numel() for end in weight.detach().aminmax()]
        return not ends or bool(torch.stack(ends).abs().max() < _LARGEST_WEIGHT)

    def save_models(self, folder: Path) -> None:
        with self._setup.as_saved(), self.backend.current_weights():
            weights = self.backend.gathered_weights()
            if self.context.is_main:
                self.objective.save(folder / "models", weights)

    def save_for_resume(self, folder: Path) -> None:
        self.backend.save_optimizer(folder)
        if self.context.is_main:
            with self.backend.current_weights():
                self.objective.save_for_resume(folder)

    def state(self) -> dict[str, Any]:
        return {
            "position": dataclasses.asdict(self.position),
            "layout": self.backend.state_layout,
            "memory": self.objective.state,
            "fast_paths": self._fast_paths.choice,
            "budget": self._budget and dataclasses.asdict(self._budget),
        }

    def named(self, metrics: dict[str, Any]) -> dict[str, Any]:
        return self.objective.named(metrics) | forgetting_of(metrics)

    def gpu_bytes(self) -> int | None:
        return int(torch.cuda.memory_reserved()) if self.backend.device.type == "cuda" else None

    def _length(self, position: Position, step: int) -> int:
        if self.objective.is_finished:
            return 0
        limits = [self.options.max_steps] if self.options.max_steps else []
        if self.options.epochs:
            limits.append(step + self._plan.steps_left(position, self.options.epochs))
        return max(min(limits), step, 1)
