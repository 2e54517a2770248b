"""AdamW for a large embedding that touches only the rows which a step uses.

AdamW moves every row at every step, by its fading momentum and by weight decay. On a CPU that can cost as much as the
rest of the model. But while a row gets no gradient, its moments only shrink by known factors, so all those moves add up
to one that a few numbers a row describe. A row makes it just before it is next read. Unlike "lazy" Adam, this gives
AdamW's own weights: exactly but for rounding, except in entries whose gradient is about as small as epsilon.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw

# In a smaller table, the rows that a step leaves alone cost less than finding the others.
MIN_TABLE = 1 << 20
_NOTHING_OWED = (1.0, 1.0, 1.0, 0.0, 0.0)
_FADED = 1e-18  # Smaller factors would be denormal numbers, which are slow.


def large_untied_table(model: nn.Module) -> nn.Embedding | None:
    table: Any = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else None
    if type(table) is not nn.Embedding or not table.weight.requires_grad or table.weight.numel() < MIN_TABLE:
        return None
    holders = sum(weight is table.weight for _, weight in model.named_parameters(remove_duplicate=False))
    return table if holders == 1 and not (table.scale_grad_by_freq or table.max_norm) else None


class UsedRows:
    def __init__(self, table: nn.Embedding, optimizer: Any, saved: dict[str, torch.Tensor] | None = None) -> None:
        """The table stays in the optimiser, which passes over it since it finds no gradient there."""
        self.table, self.weight = table, table.weight
        self._group = next(group for group in optimizer.param_groups if any(p is self.weight for p in group["params"]))
        self._state = optimizer.state[self.weight]
        if not self._state:
            self._state["step"] = torch.zeros(())
            self._state |= {name: torch.zeros_like(self.weight) for name in ("exp_avg", "exp_avg_sq")}
        self._nothing_owed = torch.tensor(_NOTHING_OWED)[:, None]
        self._owed = self._nothing_owed.repeat(1, len(self.weight))
        """For each row: its decay, the fading of its two moments, and its drift if epsilon is nothing or everything."""
        if saved:
            for name, tensor in self.snapshot().items():
                tensor.copy_(saved[name])
        self._gradient: torch.Tensor | None = None
        self._reading_all = False
        self._hook = table.register_forward_pre_hook(self._before_lookup)
        table.sparse = True

    def close(self) -> None:
        self._catch_up(torch.arange(len(self.weight)))
        self._hook.remove()
        self.table.sparse = False

    def take_gradient(self) -> torch.Tensor:
        """Return the used rows' gradients, which may be clipped in place before `update`."""
        gradient, self.weight.grad = self.weight.grad, None
        if gradient is None:
            gradient = torch.zeros_like(self.weight)
        if not gradient.is_sparse:  # The model read the weight directly, or not at all. Every row is then updated.
            self._catch_up(torch.arange(len(self.weight)))
        self._gradient = gradient.coalesce() if gradient.is_sparse else _with_every_row(gradient)
        return self._gradient.values()

    @torch.no_grad()
    def update(self) -> None:
        assert self._gradient is not None
        rows, group = self._gradient.indices()[0], self._group
        (beta1, beta2), lr = group["betas"], group["lr"]
        weight, first, second = used = self._take(rows)  # Looking them up brought them up to date.
        adamw(
            [weight], [self._gradient.values()], [first], [second], [], [self._state["step"]],
            fused=True, amsgrad=False, maximize=False,
            beta1=beta1, beta2=beta2, lr=lr, weight_decay=group["weight_decay"], eps=group["eps"],
        )  # fmt: skip
        step, kept = float(self._state["step"]), 1 - lr * group["weight_decay"]
        self._owed.mul_(torch.tensor([kept, beta1, beta2, kept, kept])[:, None])[1:3].clamp_(min=_FADED)
        _, first_fade, second_fade, drift, drift_by_epsilon = self._owed
        rate = lr / (1 - beta1**step)
        drift.addcmul_(first_fade, second_fade.rsqrt(), value=rate * (1 - beta2**step) ** 0.5)
        drift_by_epsilon.add_(first_fade, alpha=rate)
        self._store(rows, used)
        self._gradient = None

    @contextmanager
    def all_current(self) -> Iterator[None]:
        """Show the weights and moments of plain AdamW. Nothing is kept, so looking does not change a run's rounding."""
        if self._reading_all:
            yield
            return
        behind = self._tensors()
        self.weight.data, self._state["exp_avg"], self._state["exp_avg_sq"] = self._caught_up(
            self._tensors(), self._owed
        )
        self._reading_all = True
        try:
            yield
        finally:
            self.weight.data, self._state["exp_avg"], self._state["exp_avg_sq"] = behind
            self._reading_all = False

    def snapshot(self) -> dict[str, torch.Tensor]:
        """Return what a resumed run needs in order to round as an unbroken one does."""
        return dict(zip(("weight", "exp_avg", "exp_avg_sq", "owed"), (*self._tensors(), self._owed), strict=True))

    def _before_lookup(self, table: nn.Embedding, arguments: tuple[torch.Tensor, ...]) -> None:
        if not self._reading_all:
            self._catch_up(arguments[0].unique().long())

    def _catch_up(self, rows: torch.Tensor) -> None:
        self._store(rows, self._caught_up(self._take(rows), self._owed.index_select(1, rows)))

    def _tensors(self) -> tuple[torch.Tensor, ...]:
        return self.weight.data, self._state["exp_avg"], self._state["exp_avg_sq"]

    def _take(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.index_select(0, rows) for tensor in self._tensors())

    def _caught_up(self, values: tuple[torch.Tensor, ...], owed: torch.Tensor) -> tuple[torch.Tensor, ...]:
        weight, first, second = values
        decay, first_fade, second_fade, drift, drift_by_epsilon = owed[:, :, None]
        # For one step this is Adam's m / (sqrt(v) + eps), and for many it is their sum.
        below = torch.addcmul(self._group["eps"] * drift + 1e-37, second.sqrt(), drift_by_epsilon)
        moved = (weight * decay).addcdiv_(first * (drift * drift_by_epsilon), below, value=-1)
        return moved, first * first_fade, second * second_fade

    def _store(self, rows: torch.Tensor, values: tuple[torch.Tensor, ...]) -> None:
        for tensor, value in zip(self._tensors(), values, strict=True):
            tensor.index_copy_(0, rows, value)
        self._owed.index_copy_(1, rows, self._nothing_owed.expand(-1, len(rows)))


def _with_every_row(gradient: torch.Tensor) -> torch.Tensor:
    rows = torch.arange(len(gradient))[None]
    return torch.sparse_coo_tensor(rows, gradient, gradient.shape, check_invariants=False, is_coalesced=True)
