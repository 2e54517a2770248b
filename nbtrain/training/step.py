"""One training step: micro-batches, backward, clip, update.

Nothing here reads a value back from the device. The host only queues work, and builds the next batch while it runs.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from nbtrain.core.errors import InputError, counted
from nbtrain.training.backends import Backend
from nbtrain.training.context import Context
from nbtrain.training.fast_paths.selection import FastPaths
from nbtrain.training.fast_paths.trials import Workload
from nbtrain.training.layout import Batch
from nbtrain.training.model_setup import ModelSetup
from nbtrain.training.objective import Objective, on_device
from nbtrain.training.ranks import runs_out, seed_step
from nbtrain.training.torch_options import TorchOptions


class MicroBatches:
    def __init__(self, objective: Objective, options: TorchOptions, context: Context) -> None:
        self._objective, self._context, self._asked = objective, context, options.micro_batches
        self._most_tokens = options.micro_batch and options.micro_batch * self._width(np.arange(len(objective.lengths)))
        """In one pass, with padding. A step of short rows is therefore cut less than one of long rows."""

    def shares(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return this rank's rows for each pass. The last ones may be empty."""
        return np.array_split(rows[self._context.rank :: self._context.world_size], self._count(rows))

    def rows_in_a_pass(self, rows: np.ndarray) -> int:
        return math.ceil(self._own(rows) / self._count(rows))

    def halve(self, rows: np.ndarray) -> bool:
        """Make the passes smaller, after a pass over some of these rows did not fit.

        False if it cannot be made smaller.
        """
        if (each := self.rows_in_a_pass(rows)) == 1 or not self._objective.splits:
            return False
        self._most_tokens = math.ceil(each / 2) * self._width(rows)
        return True

    def _count(self, rows: np.ndarray) -> int:
        if not self._most_tokens or not self._objective.splits:
            return self._asked
        return max(self._asked, math.ceil(self._own(rows) / max(self._most_tokens // self._width(rows), 1)))

    def _own(self, rows: np.ndarray) -> int:
        return math.ceil(len(rows) / self._context.world_size)

    def _width(self, rows: np.ndarray) -> int:
        """Replies that are yet to be sampled have no length, so such rows count alike."""
        return 1 if self._objective.samples_from_model else max(int(self._objective.lengths[rows].max()), 1)


@dataclass
class _Prepared:
    batches: list[Batch]
    random_state: torch.Tensor
    """The CPU's, after building them: augmentation draws from the same stream as dropout."""


class Step:
    def __init__(
        self,
        objective: Objective,
        options: TorchOptions,
        context: Context,
        setup: ModelSetup,
        backend: Backend,
        fast_paths: FastPaths,
    ) -> None:
        self.objective, self.context, self.backend, self.fast_paths = objective, context, backend, fast_paths
        self._options, self._setup = options, setup
        self._micro_batches = MicroBatches(objective, options, context)
        self._loss_sum = torch.zeros((), device=backend.device)
        self._grad_norm: torch.Tensor | float | None = None
        self._prefetched: _Prepared | None = None
        self._sampled: int | None = None
        self._in_training_mode = False

    def run(self, rows: np.ndarray, step: int) -> None:
        """`rows` are those of all ranks, and `step` counts from 0."""
        updates = self.objective.updates_per_batch
        for update in range(step * updates, (step + 1) * updates):
            # Other ranks would be waiting inside an exchange of gradients, which cannot be begun again.
            if self.context.world_size > 1 or self._options.deepspeed:
                self._passes(rows, update)
            else:
                while runs_out(partial(self._passes, rows, update)):
                    self._use_less(rows, f"Step {step + 1:,}", step)
            self._grad_norm = self.backend.clip_and_update()

    def workload(self, some_steps: list[np.ndarray], steps: int, epochs: float) -> Workload:
        """Describe a run of this many steps to the fast paths, from the rows of some of them."""
        by_length = sorted(some_steps, key=lambda rows: int(self.objective.lengths[rows].sum()))
        typical = [by_length[len(by_length) * third // 3] for third in (1, 2)]
        passes = steps * len(self._micro_batches.shares(typical[0]))
        rows = [rows[: self._micro_batches.rows_in_a_pass(rows)] for rows in typical]
        return Workload(rows, passes, epochs, self.forward_backward)

    def try_longest(self, rows: np.ndarray) -> None:
        """Try the step that needs most before the first one, in a pass from which nothing is learned."""
        while any(self.context.ranks.gather(runs_out(partial(self._trial, rows)))):
            self._use_less(rows, "A trial of the longest batch", None)
        self.backend.clear_gradients()

    def _trial(self, rows: np.ndarray) -> None:
        shares, backend = self._micro_batches.shares(rows), self.backend
        # In place of the optimiser's moments, and of the gradients that earlier passes leave.
        copies = 2 * (not backend.optimizer.state and self._options.tuning.uses_adamw) + (len(shares) > 1)
        ballast = [torch.empty_like(weight) for weight in backend.weights for _ in range(copies)]
        batch = self.objective.batch(rows[-self._micro_batches.rows_in_a_pass(rows) :], 0)[0]
        self._enter_training_mode()
        with self.fast_paths.kernels(), backend.accelerator.no_sync(backend.model):
            batch = on_device(batch | {"loss_scale": torch.tensor(1.0)}, backend.device)
            self.fast_paths.run(self.forward_backward, batch, first=False)
        del ballast

    def _use_less(self, rows: np.ndarray, what: str, step: int | None) -> None:
        self.backend.clear_gradients()
        if self.fast_paths.drop_graphs():
            remedy = "without CUDA graphs"
        elif self._micro_batches.halve(rows):
            remedy = f"in passes of {counted(self._micro_batches.rows_in_a_pass(rows), 'row')}"
        elif self._setup.start_checkpointing():
            remedy = "with gradient checkpointing"
        else:
            smallest = "one row at a time" if self.objective.splits else "a batch, whose rows must stay together"
            raise InputError(
                f"{what} ran out of memory even with {smallest}. Close other programs and run.resume(), or run the "
                "line with shorter rows, a smaller model, or --lora 16 or --quantize 4bit where it takes them."
            )
        self.context.report.note(
            f"{what} ran out of memory, so it is redone {remedy}, as are later steps like it.", step
        )

    def _passes(self, rows: np.ndarray, update: int) -> None:
        prepared, self._prefetched = self._prefetched or self._prepare(rows, update), None
        self._enter_training_mode()
        seed_step(self.backend.device, self._options.seed, update, self.context.rank)
        torch.set_rng_state(prepared.random_state)
        total = torch.zeros_like(self._loss_sum)
        with self.fast_paths.kernels():
            for number, batch in enumerate(prepared.batches):
                with self.backend.accumulating(last=number == len(prepared.batches) - 1):
                    total += self.fast_paths.run(self.forward_backward, batch, first=number == 0)
        self._loss_sum.add_(total, alpha=1 / self.objective.updates_per_batch)

    def _enter_training_mode(self) -> None:
        if not self._in_training_mode:
            self.backend.model.train()
            self._in_training_mode = True

    def forward_backward(self, batch: Batch) -> torch.Tensor:
        """Add this micro-batch's share to the gradients, and return its share of the step's mean loss."""
        with self.objective.autocast():
            loss = self.objective.summed_loss(self.backend.model, batch).float() * batch["loss_scale"]
        self.backend.backward(loss)
        return loss.detach()

    def prefetch(self, rows: np.ndarray, step: int) -> None:
        """Build a step's batches while the device is still at work on the one before."""
        if not self.objective.samples_from_model:
            self._prefetched = self._prepare(rows, step * self.objective.updates_per_batch)

    def read_sums(self) -> tuple[float, float | None]:
        """Return this rank's losses since the last call, and the latest gradient norm. This waits for the device."""
        loss = float(self._loss_sum)
        self._loss_sum.zero_()
        return loss, None if self._grad_norm is None else float(self._grad_norm)

    def leave_training_mode(self) -> None:
        """Put the model in evaluation mode until the next step."""
        self.backend.model.eval()
        self._in_training_mode = False

    def _prepare(self, rows: np.ndarray, update: int) -> _Prepared:
        """Prepare this rank's micro-batches.

        Their losses are scaled by the weight of the whole step, over all ranks.
        """
        objective, context, device = self.objective, self.context, self.backend.device
        seed_step(
            device if objective.samples_from_model else torch.device("cpu"), self._options.seed, update, context.rank
        )
        shares = self._micro_batches.shares(rows)
        # Ranks must make equally many passes, so an empty batch repeats another and counts for nothing.
        parts = [share if len(share) else shares[0] if len(shares[0]) else rows[:1] for share in shares]
        if objective.samples_from_model and update % objective.updates_per_batch == 0 and self._sampled != update:
            self.leave_training_mode()
            objective.sample(parts[: max(sum(len(share) > 0 for share in shares), 1)])
            self._sampled = update
        batches, weights = zip(*(objective.batch(part, update) for part in parts), strict=True)
        total = context.ranks.total(sum(weight for weight, share in zip(weights, shares, strict=True) if len(share)))
        scales = [torch.tensor(bool(len(share)) / max(total, 1e-9)) for share in shares]
        return _Prepared(
            [on_device(batch | {"loss_scale": scale}, device) for batch, scale in zip(batches, scales, strict=True)],
            torch.get_rng_state(),
        )
