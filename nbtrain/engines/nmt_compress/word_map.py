"""A map of word vectors, in which each word knows its neighbours and the words that share its codes."""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from nbtrain.training.projection import project
from nbtrain.training.reporter import Reporter

MOST_WORDS, _RELATED = 1000, 5


def neighbours(queries: torch.Tensor, table: torch.Tensor, own_rows: torch.Tensor, count: int) -> torch.Tensor:
    """By cosine, leaving out each query's own row."""
    lengths, found = table.norm(dim=1).clamp(min=1e-12), []
    for part, own in zip(queries.split(256), own_rows.split(256), strict=True):
        likeness = (part @ table.T / lengths).scatter_(1, own[:, None], -torch.inf)
        found.append(likeness.topk(min(count, len(table) - 1)).indices)
    return torch.cat(found)


def report_word_map(
    report: Reporter,
    step: int,
    words: list[str],
    vectors: torch.Tensor,
    codes: torch.Tensor | None,
    previous: Any,
    colours: dict[str, Any],
) -> Any:
    related = {"Neighbours": neighbours(vectors, vectors, torch.arange(len(words)), _RELATED).tolist()}
    if codes is not None:
        shared = sum((column[:, None] == column).short() for column in codes.T)
        most = torch.as_tensor(shared).fill_diagonal_(-1).topk(min(_RELATED, len(words) - 1)).indices
        related["Share most codes"] = most.tolist()
    places = project(functional.normalize(vectors).numpy(), previous and np.array(previous))
    report.embeddings(step, report.document({"texts": words, "related": related, **colours}), places)
    return places.round(2).tolist()
