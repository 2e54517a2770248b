"""Compositional codes as Shu and Nakayama learn them (arXiv 1711.01068), at a higher rate to suit a small table."""

import torch
from torch.nn import functional


def gumbel_table(table: torch.Tensor, count: int, size: int, steps: int = 20_000) -> torch.Tensor:
    """The table as rebuilt from hard codes."""
    scale = table.std()
    rows, total = table / scale, count * size
    encoder = torch.nn.Sequential(
        torch.nn.Linear(rows.shape[1], total // 2),
        torch.nn.Tanh(),
        torch.nn.Linear(total // 2, total),
        torch.nn.Softplus(),
        torch.nn.Unflatten(1, (count, size)),
    )
    books = torch.nn.Parameter(torch.empty(total, rows.shape[1]).uniform_(-0.01, 0.01))
    optimizer = torch.optim.Adam([books, *encoder.parameters()], 1e-3, fused=True)
    for _ in range(steps):
        batch = rows[torch.randint(len(rows), (64,))]
        chosen = functional.gumbel_softmax((encoder(batch) + 1e-8).log())
        optimizer.zero_grad()
        (0.5 * (chosen.flatten(1) @ books - batch).square().sum(1).mean()).backward()
        optimizer.step()
    with torch.no_grad():
        return functional.one_hot(encoder(rows).argmax(2), size).flatten(1).float() @ books * scale
