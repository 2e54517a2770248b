"""Choose each reply's next token, and keep what was chosen with its probability."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers

Seed = Sequence[int]
Stop = Callable[[list[int]], bool]
"""Whether a reply with these tokens is over, though it has no end token."""


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    end_ids: Sequence[int]
    do_sample: bool = True
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


@dataclass
class Sampled:
    tokens: list[int] = field(default_factory=list)
    """Through the end token, if the reply has one."""
    log_p: list[float] = field(default_factory=list)
    """Of each token at the sampling temperature, before top-k, top-p and min-p."""
    entropy: float = 0.0
    """Summed over the tokens."""
    ended: bool = False
    """False if it was cut off at `max_new_tokens`."""


class Sampler:
    """The replies of one batch. Each draws from its own seed, so that it does not depend on its neighbours."""

    def __init__(
        self, prompts: Sequence[list[int]], sampling: Sampling, seeds: Sequence[Seed] | None, stop: Stop | None = None
    ) -> None:
        """Without `seeds`, all draw from torch's random state as transformers' `generate` does."""
        self.prompts, self.sampling, self._stop = prompts, sampling, stop
        self.replies = [Sampled() for _ in prompts]
        self._draws = [np.random.default_rng(seed) for seed in seeds or ()]
        self._filters = [
            kind(value)
            for kind, value, off in (
                (transformers.TopKLogitsWarper, sampling.top_k, 0),
                (transformers.TopPLogitsWarper, sampling.top_p, 1),
                (transformers.MinPLogitsWarper, sampling.min_p, 0),
            )
            if value != off and sampling.do_sample
        ]

    def is_over(self, row: int) -> bool:
        return self.replies[row].ended or len(self.replies[row].tokens) >= self.sampling.max_new_tokens

    def extend(self, rows: Sequence[int], logits: torch.Tensor) -> torch.Tensor:
        """Add a token to each of these replies that is not over, and return the tokens."""
        scores = self._penalised(rows, logits.float())
        log_p = (scores if self.sampling.temperature == 1 else scores / self.sampling.temperature).log_softmax(-1)
        p = log_p.exp()
        tokens = self._draw(rows, log_p, p) if self.sampling.do_sample else scores.argmax(-1)
        own, entropy = log_p.gather(1, tokens[:, None])[:, 0], -p.mul_(log_p).nansum(-1)
        # One read from the device. float32 holds any token id exactly.
        for row, (token, value, spread) in zip(rows, torch.stack([tokens, own, entropy], 1).tolist(), strict=True):
            if not self.is_over(row):
                reply = self.replies[row]
                reply.tokens.append(int(token))
                reply.log_p.append(value)
                reply.entropy += spread
                reply.ended = token in self.sampling.end_ids or bool(self._stop and self._stop(reply.tokens))
        return tokens

    def _penalised(self, rows: Sequence[int], scores: torch.Tensor) -> torch.Tensor:
        if self.sampling.repetition_penalty == 1:
            return scores
        seen = [self.prompts[row] + self.replies[row].tokens for row in rows]
        width = max(map(len, seen))
        ids = torch.tensor([ids + ids[:1] * (width - len(ids)) for ids in seen], device=scores.device)
        return transformers.RepetitionPenaltyLogitsProcessor(self.sampling.repetition_penalty)(ids, scores)

    def _draw(self, rows: Sequence[int], log_p: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
        for narrow in self._filters:
            log_p = narrow(None, log_p)
        p = log_p.softmax(-1) if self._filters else p
        if not self._draws:
            everyone = p.new_ones(len(self.prompts), p.shape[1])  # `generate` draws for replies that are over too.
            everyone[list(rows)] = p
            return torch.multinomial(everyone, 1)[list(rows), 0]
        # One random number for each row, where `multinomial` draws one for each entry of the vocabulary.
        shares = torch.tensor([[1 - self._draws[row].random()] for row in rows], device=p.device)
        totals = p.cumsum(-1)
        return torch.searchsorted(totals, shares * totals[:, -1:])[:, 0].clamp(max=p.shape[1] - 1)
