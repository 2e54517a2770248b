"""What a PyTorch engine supplies in order to be trained: batches, a summed loss and an evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from nbtrain.training.evaluation import Evaluation, Metrics
from nbtrain.training.layout import AS_THEY_COME, Batch


class Watch(Protocol):
    """Follows what a model loses of what it knew, as `engines.forgetting` does."""

    def evaluate(self, step: int, planned_rows: int) -> Metrics: ...

    def texts(self) -> list[str]: ...

    def show(self, texts: list[str]) -> None: ...

    def caveat(self, metrics: Metrics) -> str: ...


class Objective(ABC):
    model: Any
    lengths: np.ndarray
    """Of the training rows, so that batches can hold rows of like length."""
    eval_rows: int
    best_by: str
    state: dict[str, Any]
    """JSON that is saved in checkpoints and restored on resume."""
    batch_tokens: int | None = None
    """Set to size batches by tokens instead of by rows."""
    evaluation_effort: float = 1 / 3
    """The time to evaluate a row, over the time to train on one."""
    updates_per_batch = 1
    """Optimiser steps on each step's rows."""
    lr_groups: tuple[tuple[list[Any], float], ...] = ()
    """Weights that learn at a share of the rate, each list with its share."""
    samples_from_model = False
    """Whether batches come from `sample`. They then cannot be built early, and may be padded on the left."""
    splits = True
    """Whether a row's loss is the same in any company, so that a batch which does not fit may be cut in pieces."""
    starts_fitted = False
    """Whether the model is of use before its first step, and so is kept if no later one is better."""
    is_finished = False
    """Whether such a model is known to be the best, and takes no step."""
    forgetting: Watch | None = None
    """Set for a language model that starts from trained weights."""
    fast_paths: frozenset[str] = frozenset()
    """Those of `torch_options.FAST_PATHS` that suit this objective. See `fast_paths.py` for what each asks of it."""

    # These two are set by the loop.
    layout = AS_THEY_COME
    """How `batch` should arrange its tokens."""
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    """The precision of training, for work outside `summed_loss` that must match it."""

    @abstractmethod
    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        """Return these training rows as tensors, and their weight: the loss of a step is divided by its total weight.

        Whatever needs a count or a search belongs here, on the host, and not in `summed_loss`.
        """

    @abstractmethod
    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        """`model` is `self.model` inside any DDP or DeepSpeed wrapper. This must not change `batch`."""

    @abstractmethod
    def evaluate(self, step: int) -> Evaluation:
        """Evaluate the model. Every rank calls this, without gradients and in evaluation mode. It may report views."""

    @abstractmethod
    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        """Write each variant's folder under `models`. `weights` are given where the model holds only shards."""

    def save_for_resume(self, folder: Path) -> None:  # noqa: B027 - optional
        """Write whatever training needs that `save` does not keep. Called on the first rank."""

    def sample(self, parts: list[np.ndarray]) -> None:  # noqa: B027 - optional
        """Sample for the rows of each of this rank's batches, in evaluation mode and before a step's first update."""

    def after_step(self, step: int, total: int) -> None:  # noqa: B027 - optional
        """Do what follows a step's last update."""

    def metrics(self) -> dict[str, float]:
        """Return the training metrics besides the loss, since they were last asked for. Called on every rank."""
        return {}

    def named(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Return an evaluation's metrics as `run.metrics` names them."""
        return metrics


def on_device(batch: Batch, device: torch.device) -> Batch:
    """From pinned memory, a copy to a GPU does not make the host wait.

    Only CUDA keeps the source alive until such a copy is done. On MPS it could be freed first.
    """

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        is_upload = device.type == "cuda" and tensor.is_cpu
        return tensor.pin_memory().to(device, non_blocking=True) if is_upload else tensor.to(device)

    return {name: moved(value) if torch.is_tensor(value) else value for name, value in batch.items()}
