"""Decode a batch in our own cache: each prompt is read once, and a reply that is over gives up its row."""

from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
import torch

from nbtrain.models.rollout.cache import UNUSED, Cache
from nbtrain.models.rollout.sampling import Sampler
from nbtrain.training.batching import batches_by_tokens
from nbtrain.training.tokens import padded

_PROMPT_TOKENS_PER_PASS = 2048
_NARROWEST = 64


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def rounded_cache(rows: int, slots: int) -> tuple[int, int]:
    return power_of_two(rows), -(-slots // _NARROWEST) * _NARROWEST


class Decoder:
    def __init__(self, model: Any, rows: int, slots: int) -> None:
        self.cache = Cache(model, rows, slots)

    def decode(self, sampler: Sampler, check_cancelled: Callable[[], None] = lambda: None) -> None:
        """Until every reply is over. Row n of the cache holds reply `live[n]`."""
        with self.cache.in_use():
            live, logits = self._read_prompts(sampler.prompts, sampler.sampling.max_new_tokens)
            for slot in range(max(map(len, sampler.prompts)), self.cache.slots):
                check_cancelled()
                tokens = sampler.extend(live, logits)
                going = [row for row, reply in enumerate(live) if not sampler.is_over(reply)]
                if not going:
                    return
                if len(going) < len(live):
                    order = self._close_gaps(going, slot)
                    live, tokens = [live[row] for row in order], tokens[order]
                logits = self.step(tokens, slot)

    def step(self, tokens: torch.Tensor, slot: int) -> torch.Tensor:
        rows, width = self.rounded_step(len(tokens), slot) if tokens.is_cuda else (len(tokens), slot + 1)
        ids = torch.nn.functional.pad(tokens, (0, rows - len(tokens)))[:, None]
        return self.cache.forward(ids, 0, torch.tensor([slot], device=tokens.device), width)[: len(tokens)]

    def rounded_step(self, rows: int, slot: int) -> tuple[int, int]:
        """Return the rows and slots that a step covers on a GPU, where each new shape costs a plan or a graph."""
        width = max(power_of_two(slot + 1), _NARROWEST)
        return min(power_of_two(rows), self.cache.rows), min(width, self.cache.slots)

    def _read_prompts(self, prompts: Sequence[list[int]], new: int) -> tuple[list[int], torch.Tensor]:
        """The opening that all share takes the first slots, and each prompt's rest ends where the longest does."""
        cache, device = self.cache, self.cache.positions.device
        first_reply = {tuple(prompt): reply for reply, prompt in reversed(list(enumerate(prompts)))}
        distinct = sorted(first_reply, key=len, reverse=True)
        row_of, count, end = {prompt: row for row, prompt in enumerate(distinct)}, len(distinct), len(distinct[0])
        live = [first_reply[prompt] for prompt in distinct]
        live += [reply for reply, prompt in enumerate(prompts) if reply != first_reply[tuple(prompt)]]
        shared = len(commonprefix([prompt[:-1] for prompt in distinct])) if count > 1 else 0  # noqa: RUF071

        positions = np.full((cache.rows, cache.slots), UNUSED)
        positions[:, :shared] = np.arange(shared)
        for row, reply in enumerate(live):
            length = len(prompts[reply])
            positions[row, end - length + shared : end + new] = np.arange(shared, length + new)
        cache.positions.copy_(torch.from_numpy(positions))

        def read(rows: list[Any], first_row: int, until: int) -> torch.Tensor:
            ids = torch.from_numpy(padded(rows, 0, left=True)).to(device)
            return cache.forward(ids, first_row, torch.arange(until - ids.shape[1], until, device=device), until)

        if shared:
            read([distinct[0][:shared]], 0, shared)
            cache.copy_rows([0] * (count - 1), list(range(1, count)), shared)
        passes = batches_by_tokens(np.array([len(prompt) - shared for prompt in distinct]), _PROMPT_TOKENS_PER_PASS)
        logits = torch.cat([read([distinct[row][shared:] for row in rows], int(rows[0]), end) for rows in passes])
        sources = [row_of[tuple(prompts[reply])] for reply in live]
        cache.copy_rows(sources[count:], list(range(count, len(live))), end)
        return live, logits[sources]

    def _close_gaps(self, going: list[int], width: int) -> list[int]:
        """Move the last rows into those that fell free. Returns where each row now in use came from."""
        gaps = sorted(set(range(len(going))) - set(going))
        moved = going[len(going) - len(gaps) :]
        self.cache.copy_rows(moved, gaps, width)
        self.cache.positions[gaps] = self.cache.positions[moved]
        origins = dict(zip(gaps, moved, strict=True))
        return [origins.get(row, row) for row in range(len(going))]
