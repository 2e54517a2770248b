"""Gradient clipping for one process on a CPU, where passes over the weights can cost as much as the model does."""

import torch
from torch import nn

# In a smaller table, the rows that a step leaves alone cost less than finding the others.
_LEAST_TABLE = 1 << 20


class CpuClipper:
    """Gives the gradients of `clip_grad_norm_`, without clearing, measuring and scaling an embedding's unused rows."""

    def __init__(self, model: nn.Module) -> None:
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._tables = {table: torch.zeros_like(table.weight) for table in _large_untied_tables(model)}
        self._used_rows = {table: torch.zeros(0, dtype=torch.long) for table in self._tables}
        for table in self._tables:
            table.sparse = True

    def close(self) -> None:
        for table in self._tables:
            table.sparse = False

    def clip(self, most: float) -> torch.Tensor:
        """Leaves every gradient dense, and returns their norm before clipping."""
        sparse = {
            table: grad.coalesce()
            for table in self._tables
            if (grad := table.weight.grad) is not None and grad.is_sparse
        }
        parts = [grad for weight in self._weights if (grad := weight.grad) is not None and not grad.is_sparse]
        parts += [grad.values() for grad in sparse.values()]
        # A dot product uses every core, and torch's norm does not.
        norm = torch.tensor([torch.dot(flat := part.reshape(-1), flat) for part in parts]).sum().sqrt()
        if norm > most:
            torch._foreach_mul_(parts, most / (float(norm) + 1e-6))
        for table, grad in sparse.items():
            dense = self._tables[table].index_fill_(0, self._used_rows[table], 0)
            self._used_rows[table] = grad.indices()[0]
            table.weight.grad = dense.index_copy_(0, self._used_rows[table], grad.values())
        return norm


def _large_untied_tables(model: nn.Module) -> list[nn.Embedding]:
    holders = [id(weight) for module in model.modules() for weight in module.parameters(recurse=False)]
    return [
        module
        for module in model.modules()
        if type(module) is nn.Embedding
        and module.weight.requires_grad
        and module.weight.numel() >= _LEAST_TABLE
        and holders.count(id(module.weight)) == 1
        and not module.scale_grad_by_freq
    ]
