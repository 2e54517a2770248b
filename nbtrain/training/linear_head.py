"""Fit a linear layer to fixed features, with as much weight decay as held-out rows call for."""

from collections.abc import Callable
from typing import Any

import torch

Losses = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From the logits of some rows, and the numbers of those rows, to a loss for each."""

_STRENGTHS = (3.0, 1.0, 0.3, 0.1, 0.03)
"""For features of length 1, these span what suits noisy labels and clean ones."""
_FOLDS, _ENOUGH_ROWS, _ITERATIONS = 4, 400, 30


def fit_linear_head(layer: Any, features: torch.Tensor, losses: Losses, scale: float | None = None) -> None:
    """The features are divided by `scale`, which by default gives them a length of 1."""
    centre = features.float().mean(0)
    scale = scale or max(float((features - centre).norm(dim=1).square().mean().sqrt()), 1e-6)
    inputs = torch.nn.functional.pad((features - centre) / scale, (0, 1), value=1.0)
    rows = torch.arange(len(inputs), device=inputs.device)
    start = inputs.new_zeros(layer.out_features, inputs.shape[1])
    held_out = torch.zeros(len(_STRENGTHS))
    for fold in range(1 if len(rows) > _FOLDS * _ENOUGH_ROWS else min(_FOLDS, len(rows))):
        held, learned, weights, path = rows[rows % _FOLDS == fold], rows[rows % _FOLDS != fold], start, []
        for place, strength in enumerate(_STRENGTHS):
            path.append(weights := _fitted(weights, inputs, learned, losses, strength))
            with torch.no_grad():
                held_out[place] += float(losses(inputs[held] @ weights.T, held).sum())
    best = int(held_out.argmin())
    weights = _fitted(path[best], inputs, rows, losses, _STRENGTHS[best])
    with torch.no_grad():
        layer.weight.copy_(weights[:, :-1] / scale)
        layer.bias.copy_(weights[:, -1] - weights[:, :-1] @ centre / scale)


@torch.enable_grad()
def _fitted(start: torch.Tensor, inputs: torch.Tensor, rows: torch.Tensor, losses: Losses, strength: float) -> Any:
    """The last column is the bias, which decays only enough to stay finite for a label that no row has."""
    weights, own = start.clone().requires_grad_(), inputs[rows]
    optimizer = torch.optim.LBFGS([weights], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        decay = strength / 2 * (weights[:, :-1].square().sum() + 0.01 * weights[:, -1].square().sum())
        loss = (losses(own @ weights.T, rows).sum() + decay) / max(len(rows), 1)
        loss.backward()
        return loss

    optimizer.step(objective)
    return weights.detach()
