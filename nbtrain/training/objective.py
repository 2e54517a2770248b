"""What an engine supplies in order to be trained by the shared loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtrain.training.progress import Evaluation

Batch = dict[str, Any]


class Objective(ABC):
    model: Any
    lengths: np.ndarray
    """Of the training rows, so that batches can hold rows of like length."""
    eval_rows: int
    best_by: str
    memory: dict[str, Any]
    """JSON that is saved in checkpoints and restored on resume."""
    batch_tokens: int | None = None
    """Set to size batches by tokens instead of by rows."""
    evaluation_effort: float = 1 / 3
    """The time to evaluate a row, over the time to train on one."""
    passes = 1
    """Optimiser steps on each step's rows."""
    slower: tuple[list[Any], float] = ([], 1.0)
    """Weights that learn at a share of the rate, and that share."""
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Set by the loop: the precision of training, for work outside `summed_loss` that must match it."""

    @abstractmethod
    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        """These training rows as tensors, and their weight: the loss of a step is divided by its total weight."""

    @abstractmethod
    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        """`model` is `self.model` inside any DDP or DeepSpeed wrapper."""

    @abstractmethod
    def evaluate(self, step: int) -> Evaluation:
        """Called on every rank, without gradients and in evaluation mode. It may report views."""

    @abstractmethod
    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        """Write each variant's folder under `models`. `weights` are given where the model holds only shards."""

    def save_for_resume(self, folder: Path) -> None:  # noqa: B027 - optional
        """Write whatever training needs that `save` does not keep. Called on the first rank."""

    def begin_step(self, parts: list[np.ndarray]) -> None:  # noqa: B027 - optional
        """Called before a step's first pass, with the rows of each of this rank's batches."""

    def after_step(self, step: int, total: int) -> None:  # noqa: B027 - optional
        """Called after a step's last pass."""

    def figures(self) -> dict[str, float]:
        """Training figures besides the loss, since they were last asked for. Called on every rank."""
        return {}

    def named(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """An evaluation's metrics as `run.metrics` names them."""
        return metrics


def on_device(batch: Batch, device: torch.device) -> Batch:
    """From pinned memory, a copy to a GPU does not make the host wait."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor).to(
            device, non_blocking=True
        )

    return {name: moved(value) if torch.is_tensor(value) else value for name, value in batch.items()}
