"""Episodes as a tree of tokens, so that what they share is computed once.

A system prompt, a prompt with several replies, and replies that begin alike each appear once in a row. The mask lets a
token see only its ancestors, so the scores and gradients are those of the episodes apart.
"""

from bisect import bisect_left
from collections.abc import Sequence
from os.path import commonprefix

import numpy as np
import torch

from nbtrain.training.layout import AS_THEY_COME, IGNORED, Batch

# Attention's share of the work grows with a row's length, so rows are only as long as sharing needs.
_USUAL_ROW = 1024


def lay_out(prompts: Sequence[list[int]], replies: Sequence[list[int]], pad: int, longest_row: int = 0) -> Batch:
    """`longest_row` is from `longest_joined`. With 0, each episode has a plain row of its own.

    `actions` has the flat position that predicts each token of each reply, and `mask` marks the real ones.
    """
    paths = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
    rows = _rows(paths, longest_row)
    shape = len(rows), max(sum(len(paths[episode]) - 1 - shared for episode, shared in row) for row in rows)
    ids, labels, positions = np.full(shape, pad), np.full(shape, IGNORED), np.zeros(shape, np.int64)
    real, last_descendant = np.zeros(shape, np.int64), np.tile(np.arange(shape[1]), (len(rows), 1))
    actions = np.zeros((len(paths), max(map(len, replies))), np.int64)
    for number, row in enumerate(rows):
        places, used = np.zeros(0, np.int64), 0
        for episode, shared in row:
            path, first = paths[episode], len(prompts[episode]) - 1
            new = np.arange(used, used := used + len(path) - 1 - shared)
            places = np.concatenate([places[:shared], new])
            ids[number, new], positions[number, new] = path[shared:-1], np.arange(shared, len(places))
            real[number, new], last_descendant[number, places] = 1, places[-1]
            labels[number, places[first:]] = replies[episode]
            actions[episode, : len(replies[episode])] = number * shape[1] + places[first:]
    batch = {"input_ids": ids, "attention_mask": real, "labels": labels, "actions": actions}
    batch["mask"] = (np.arange(actions.shape[1]) < np.array([[len(reply)] for reply in replies])).astype(np.float32)
    if len(rows) < len(paths):
        sees = np.tril(np.arange(shape[1])[:, None] <= last_descendant[:, None, None, :])
        batch |= {"attention_mask": sees, "position_ids": positions}
    return AS_THEY_COME.with_places({name: torch.from_numpy(values) for name, values in batch.items()})


def at_actions(values: torch.Tensor, batch: Batch) -> torch.Tensor:
    """From a value at each position to episodes x reply tokens, with 0 after a reply's end."""
    return values.flatten().index_select(0, batch["actions"].flatten()).view_as(batch["mask"]) * batch["mask"]


def _rows(paths: list[list[int]], longest_row: int) -> list[list[tuple[int, int]]]:
    """Each row's episodes, each with the number of positions that it shares with the one before it."""
    longest = max(map(len, paths)) - 1
    if longest > longest_row:
        return [[(episode, 0)] for episode in range(len(paths))]
    order = sorted(range(len(paths)), key=paths.__getitem__)
    # A position has one label, so the last token that two paths have in common appears in both branches.
    common = [len(commonprefix([paths[one], paths[other]])) for one, other in zip(order, order[1:], strict=False)]  # noqa: RUF071, RUF007
    shared = [0, *(max(count - 1, 0) for count in common)]

    def filled(width: int) -> list[list[tuple[int, int]]]:
        rows: list[list[tuple[int, int]]] = []
        used = width + 1
        for episode, count in zip(order, shared, strict=True):
            used += len(paths[episode]) - 1 - count
            if used > width:
                rows.append([])
                used, count = len(paths[episode]) - 1, 0
            rows[-1].append((episode, count))
        return rows

    # As few rows as fit, and then the narrowest that are no more, which evens them out.
    widths = range(longest, min(longest_row, max(_USUAL_ROW, 2 * longest)) + 1)
    fewest = len(filled(widths[-1]))
    return filled(widths[bisect_left(widths, True, key=lambda width: len(filled(width)) <= fewest)])
