"""Passes from which nothing is learned, to compare a fast path's result and its time with the plain step's."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from nbtrain.core.files import digest
from nbtrain.training.backends import Backend
from nbtrain.training.fast_paths import layers
from nbtrain.training.fast_paths.graphs import Fingerprint, Mismatch, Pass, fingerprint
from nbtrain.training.fast_paths.kernels import training_attention
from nbtrain.training.layout import Batch, model_inputs
from nbtrain.training.model_setup import pretrained_parts
from nbtrain.training.objective import Objective, on_device

_LIBRARIES = ("nbtrain", "torch", "transformers")
_CHECKED_ROWS = 3
# A graph is captured the second time that its shape comes up.
_WARMING_ROUNDS, _TIMED_ROUNDS = 2, 3


@dataclass(frozen=True)
class Workload:
    """What a run is about to compute."""

    typical: list[np.ndarray]
    """The rows of a few of its passes, of usual length."""
    passes: int
    epochs: float
    forward_backward: Pass


class Trials:
    def __init__(self, objective: Objective, backend: Backend, workload: Workload) -> None:
        self._objective, self._backend, self._workload = objective, backend, workload
        self.is_tight = bool(backend.options.gradient_checkpointing or backend.options.micro_batch)
        """Whether memory is known to be short."""
        self.device_name: str = backend.context.ranks.gather(self._own_device_name())[0]
        """The first rank's, since all ranks must choose alike."""

    def short_batch(self) -> Batch:
        """Return a few short rows of different lengths."""
        order = np.argsort(self._objective.lengths, kind="stable")
        count = min(_CHECKED_ROWS, self._backend.options.batch_size or _CHECKED_ROWS, len(order))
        chosen = np.linspace(0, min(len(order) // 8 + count, len(order)) - 1, count).astype(int)
        return on_device(self._objective.batch(order[chosen], 0)[0], self._backend.device)

    def result(self, batch: Batch) -> Fingerprint:
        """Return the batch's loss and gradients, without dropout. On a CPU this is in float32, to be strict."""
        objective, backend = self._objective, self._backend
        objective.model.eval()
        with (
            layers.recomputed(objective.model) if self.is_tight else nullcontext(),
            training_attention(right_padded=True),
            torch.autocast("cpu", enabled=False) if backend.device.type == "cpu" else objective.autocast(),
        ):
            loss = objective.summed_loss(objective.model, batch)
            return fingerprint(loss, torch.autograd.grad(loss, backend.weights, allow_unused=True))

    @torch.no_grad()
    def require_rows_apart(self) -> None:
        """Change the first of some packed rows. A convolution or a recurrence would carry that into the next ones."""
        inputs, body = model_inputs(self.short_batch()), pretrained_parts(self._objective.model)[0].base_model
        end, ids = int(inputs["cu_seq_lens_q"][1]), inputs["input_ids"]
        changed = torch.cat([(ids[:, :end] == 0).long(), ids[:, end:]], dim=1)
        with training_attention(right_padded=True), self._objective.autocast():
            one, other = (body(**inputs | {"input_ids": given})[0][:, end:] for given in (ids, changed))
        if not torch.allclose(one, other, rtol=0, atol=1e-6):
            raise Mismatch("one row would reach into the next")

    def seconds(self, run: Callable[[Pass, Batch], object]) -> tuple[float, float]:
        """Return the seconds of a usual pass through `run`, and how many more the first ones took in all."""
        backend, workload = self._backend, self._workload
        scale = {"loss_scale": torch.tensor(1 / len(workload.typical[0]))}
        batches = [on_device(self._objective.batch(rows, 0)[0] | scale, backend.device) for rows in workload.typical]

        def timed(batch: Batch) -> float:
            began = time.perf_counter()
            try:
                run(workload.forward_backward, batch)
            finally:
                backend.clear_gradients()
            torch.get_device_module(backend.device).synchronize()
            return time.perf_counter() - began

        with self._rehearsing(), backend.accelerator.no_sync(backend.model):
            rounds = np.array([[timed(batch) for batch in batches] for _ in range(_WARMING_ROUNDS + _TIMED_ROUNDS)])
        # Other work on the machine can only add time.
        least = rounds[_WARMING_ROUNDS:].min(axis=0)
        return float(least.mean()), max(float((rounds[:_WARMING_ROUNDS] - least).sum()), 0.0)

    @contextmanager
    def _rehearsing(self) -> Iterator[None]:
        """Compute as in training, but keep out of that mode whatever would remember the batch."""
        model = self._backend.model
        model.train()
        model.training = self._objective.model.training = False
        for part in model.modules():
            if isinstance(part, _BatchNorm):
                part.eval()
        try:
            yield
        finally:
            model.eval()

    def _own_device_name(self) -> str:
        device = self._backend.device
        if device.type == "cuda":
            return torch.cuda.get_device_name(device)
        if device.type == "cpu":
            return f"a CPU of {os.cpu_count()} cores with {torch.backends.cpu.get_cpu_capability()}"
        return "a Mac's GPU"

    @cached_property
    def model_name(self) -> str:
        """Describe the model and its batches. Passes of like size share an outcome."""
        model, lengths = self._objective.model, self._objective.lengths
        family = next((part.config.model_type for part in pretrained_parts(model)), type(model).__name__)
        millions = float(f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.2g}")
        rows = max(map(len, self._workload.typical))
        tokens = 2 ** round(math.log2(max(rows * float(lengths.mean()), 1)))
        return f"{family} of {millions:,g}M weights in {self._backend.precision}, about {tokens:,} tokens a pass"

    @cached_property
    def situation(self) -> str:
        """Return a digest of all that an outcome depends on, but for the paths that are in use already."""
        objective = self._objective
        # The output layer's shape follows the data's classes, and hardly changes the time.
        blocks = layers.repeated_layers(objective.model) or [objective.model]
        shapes = [(*one.shape, str(one.dtype), one.requires_grad) for block in blocks for one in block.parameters()]
        libraries = [one.version for name in _LIBRARIES for one in metadata.distributions(name=name)]
        kind = [type(objective).__name__, type(objective.model).__name__, self.is_tight]
        return digest([self.device_name, self.model_name, shapes, kind, libraries])
