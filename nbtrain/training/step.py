"""One training step: micro-batches, backward, clip, update.

Nothing here reads a value back from the device. The host only queues work, and builds the next batch while it runs.
"""

from dataclasses import dataclass

import numpy as np
import torch

from nbtrain.training.backends import Backend
from nbtrain.training.context import Context
from nbtrain.training.fast_paths import FastPaths
from nbtrain.training.layout import Batch
from nbtrain.training.objective import Objective, on_device
from nbtrain.training.ranks import seed_step
from nbtrain.training.torch_options import TorchOptions


@dataclass
class _Prepared:
    batches: list[Batch]
    random_state: torch.Tensor
    """The CPU's, after building them: augmentation draws from the same stream as dropout."""


class Step:
    def __init__(
        self, objective: Objective, options: TorchOptions, context: Context, backend: Backend, fast_paths: FastPaths
    ) -> None:
        self.objective, self.context, self.backend, self.fast_paths = objective, context, backend, fast_paths
        self._seed, self._micro_batches = options.seed, options.micro_batches
        self._loss_sum = torch.zeros((), device=backend.device)
        self._grad_norm: torch.Tensor | float | None = None
        self._prefetched: _Prepared | None = None
        self._in_training_mode = False

    def run(self, rows: np.ndarray, step: int) -> None:
        """`rows` are those of all ranks, and `step` counts from 0."""
        updates = self.objective.updates_per_batch
        for update in range(step * updates, (step + 1) * updates):
            prepared, self._prefetched = self._prefetched or self._prepare(rows, update), None
            if not self._in_training_mode:
                self.backend.model.train()
                self._in_training_mode = True
            seed_step(self.backend.device, self._seed, update, self.context.rank)
            torch.set_rng_state(prepared.random_state)
            with self.fast_paths.kernels():
                for number, batch in enumerate(prepared.batches):
                    with self.backend.accumulating(last=number == len(prepared.batches) - 1):
                        loss = self.fast_paths.run(self.forward_backward, batch, first=number == 0)
                    self._loss_sum.add_(loss, alpha=1 / updates)
            self._grad_norm = self.backend.clip_and_update()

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
        """This rank's losses since the last call, and the latest gradient norm. This waits for the device."""
        loss = float(self._loss_sum)
        self._loss_sum.zero_()
        return loss, None if self._grad_norm is None else float(self._grad_norm)

    def leave_training_mode(self) -> None:
        """Until the next step."""
        self.backend.model.eval()
        self._in_training_mode = False

    def _prepare(self, rows: np.ndarray, update: int) -> _Prepared:
        """This rank's micro-batches. Their losses are scaled by the weight of the whole step, over all ranks."""
        objective, context, device = self.objective, self.context, self.backend.device
        seed_step(device if objective.samples_from_model else torch.device("cpu"), self._seed, update, context.rank)
        shares = np.array_split(rows[context.rank :: context.world_size], self._micro_batches)
        # Ranks must make equally many passes, so an empty batch repeats another and counts for nothing.
        parts = [share if len(share) else shares[0] if len(shares[0]) else rows[:1] for share in shares]
        if objective.samples_from_model and update % objective.updates_per_batch == 0:
            self.leave_training_mode()
            objective.sample(parts[: max(sum(len(share) > 0 for share in shares), 1)])
        batches, weights = zip(*(objective.batch(part, update) for part in parts), strict=True)
        total = context.ranks.total(sum(weight for weight, share in zip(weights, shares, strict=True) if len(share)))
        scales = [torch.tensor(bool(len(share)) / max(total, 1e-9)) for share in shares]
        return _Prepared(
            [on_device(batch | {"loss_scale": scale}, device) for batch, scale in zip(batches, scales, strict=True)],
            torch.get_rng_state(),
        )
