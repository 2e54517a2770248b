"""Language-model losses that never build the batch x length x vocabulary logits.

The vocabulary layer is applied only where there is a label, a chunk at a time. That happens inside the
layer's own forward call, where DDP and ZeRO-3 expect its weights to be used.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from nbtrain.training.layout import IGNORED
from nbtrain.training.sharding import is_sharded

_CHUNK_LOGITS = 1 << 25
_MEAN_ROWS, _BLOCK_WORDS = 2000, 4096
# A sum over a chunk can pass fp16's largest number, and no loss scale would mend that: it is applied afterwards.
_FP16_HEADROOM = 64


def next_token_labels(ids: torch.Tensor, trained: torch.Tensor) -> torch.Tensor:
    """Align the labels with the positions that predict them. `trained` marks the tokens to be predicted."""
    labels = torch.full_like(ids, IGNORED)
    labels[:, :-1] = ids[:, 1:].masked_fill(~trained[:, 1:].bool(), IGNORED)
    return labels


class Squash(NamedTuple):
    """What a model does to its vocabulary layer's output: Granite scales it, and Gemma 2 caps it with a tanh."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, outputs: torch.Tensor) -> torch.Tensor:
        """Apply it in place."""
        if self.cap:
            return outputs.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return outputs if self.scale == 1 else outputs.mul_(self.scale)

    def slope(self, logits: torch.Tensor) -> torch.Tensor | None:
        """Return the slope of the cap, where it gave these logits."""
        return (logits / self.cap).square_().neg_().add_(1) if self.cap else None


_AS_IT_IS = Squash()


def summed_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    smoothing: float = 0.0,
    squash: Squash = _AS_IT_IS,
) -> torch.Tensor:
    """Return the cross-entropy of a vocabulary layer on rows of hidden states.

    A row whose label is IGNORED counts for nothing.
    """
    return _SummedLoss.apply(hidden, weight, bias, labels, smoothing, squash)


class TokenScorer:
    """Scores labels under one model. The methods take that model or a DDP or DeepSpeed wrapper of it.

    `places` are from `Layout.with_places`. Without them the labels are searched here, which waits for the device.
    """

    def __init__(self, model: Any, probe: dict[str, torch.Tensor] | None = None) -> None:
        self._model, self._probe, self._head = model, probe, model.get_output_embeddings()
        if not any(map(is_sharded, model.parameters())):  # A sharded model runs only once DeepSpeed has wrapped it.
            self._squash = self._find_squash()

    @cached_property
    def _squash(self) -> Squash | None:
        with torch.random.fork_rng([self._model.device] if self._model.device.type == "cuda" else []):
            return self._find_squash()

    @property
    def chunked(self) -> bool:
        return self._squash is not None

    def summed_loss(
        self,
        model: Any,
        inputs: dict[str, Any],
        labels: torch.Tensor,
        smoothing: float = 0.0,
        places: torch.Tensor | None = None,
    ) -> torch.Tensor:
        _, chosen = _labelled(labels, places)
        if (squash := self._squash) is None:
            logits = chosen(model(**inputs).logits).float()
            return functional.cross_entropy(logits, chosen(labels), reduction="sum", label_smoothing=smoothing)
        head = self._head
        return self._from_hidden_states(
            model,
            inputs,
            lambda hidden: summed_cross_entropy(
                chosen(hidden), head.weight, head.bias, chosen(labels), smoothing, squash
            ),
        )

    def log_probabilities(
        self,
        model: Any,
        inputs: dict[str, Any],
        labels: torch.Tensor,
        temperature: float = 1.0,
        places: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the log-probability, the entropy and whether it is the top token, shaped like `labels` and 0 where
        there is none.
        """
        places, chosen = _labelled(labels, places)
        targets = chosen(labels).clamp(min=0)
        if (squash := self._squash) is not None:
            head = self._head
            scores = self._from_hidden_states(
                model,
                inputs,
                lambda hidden: _Scores.apply(chosen(hidden), head.weight, head.bias, targets, temperature, squash),
            )
        else:
            scores = _scores(chosen(model(**inputs).logits).float() / temperature, targets)
        scores = scores * (chosen(labels) != IGNORED)[:, None]
        spread = scores.new_zeros(labels.numel(), 3).index_copy(0, places, scores).view(*labels.shape, 3)
        return spread[..., 0], spread[..., 1].detach(), spread[..., 2].detach()

    def _from_hidden_states(
        self, model: Any, inputs: dict[str, Any], compute: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """The result also passes through the model as its logits, for DDP to trace, but may be squashed there."""
        results = []

        def in_place_of_logits(hidden: torch.Tensor) -> torch.Tensor:
            results.append(compute(hidden))
            return results[0]

        with self._head_as(in_place_of_logits):
            logits = model(**inputs).logits
        return logits if self._squash == _AS_IT_IS else results[0] + 0 * logits

    @contextmanager
    def _head_as(self, forward: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        self._head.forward = forward
        try:
            yield
        finally:
            del self._head.forward

    def _find_squash(self) -> Squash | None:
        """Find it from what the model makes of some outputs of its vocabulary layer.

        None if it does anything else to them, such as adding a bias of its own, or if that layer is more than a matrix.
        """
        model, weight = self._model, getattr(self._head, "weight", None)
        if not isinstance(self._head, torch.nn.Linear) or weight is None or not weight.is_floating_point():
            return None
        given = torch.tensor([2.0**-20, 2.0**20, -77.0, -5.0, 0.0, 1.0, 30.0], device=model.device)
        ids = torch.ones((1, 4), dtype=torch.long, device=model.device)
        try:
            with torch.no_grad(), self._head_as(lambda hidden: given.clone()):
                logits = model(**(self._probe or {"input_ids": ids, "attention_mask": ids})).logits.float()
        except (RuntimeError, IndexError, ValueError):
            return None
        if logits.shape != given.shape:
            return None
        near_zero, far_out = (logits[:2] / given[:2]).tolist()
        squash = Squash(near_zero, float(logits[1]) if far_out < near_zero / 2 else None)
        return squash if torch.allclose(squash(given), logits, rtol=1e-4, atol=1e-6) else None


def _labelled(
    labels: torch.Tensor, places: torch.Tensor | None
) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]:
    """Return where the labels are, and a function that takes those places."""
    found = (labels != IGNORED).flatten().nonzero()[:, 0] if places is None else places
    return found, lambda values: values.flatten(0, 1).index_select(0, found)


def _scores(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    log_p = logits.log_softmax(-1)
    own = log_p.gather(1, labels[:, None])[:, 0]
    with torch.no_grad():
        entropy = -log_p.exp().mul_(log_p).sum(-1)
        is_top = (own >= log_p.amax(-1)).float()
    return torch.stack([own, entropy, is_top], dim=1)


def _chunks(rows: int, vocabulary: int) -> Iterator[slice]:
    size = max(_CHUNK_LOGITS // vocabulary, 16)
    return (slice(start, start + size) for start in range(0, rows, size))


class _Layer:
    """The vocabulary layer in the dtype that autocast asks for, and the sums of its gradients."""

    def __init__(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype, squash: Squash
    ) -> None:
        # A frozen layer in 16 bits is widened a block at a time, since all of it may take gigabytes.
        self._in_blocks = weight.dtype != dtype and weight.dtype.itemsize == 2 and not weight.requires_grad
        self.hidden, self.weight, self.squash = (
            hidden.to(dtype),
            weight if self._in_blocks else weight.to(dtype),
            squash,
        )
        self.bias = None if bias is None else bias.to(dtype)
        if dtype.itemsize < weight.dtype.itemsize and not squash.cap:
            # GPT-2's logits share an offset near -100, where bf16 steps by 0.5. Softmax ignores the offset, so drop it.
            self.weight -= weight[:: len(weight) // _MEAN_ROWS + 1].mean(0).to(dtype)
        self.gradients: list[torch.Tensor | None] = [None, None, None]

    def want_gradients(self, needed: tuple[bool, ...]) -> None:
        parts = (self.hidden, self.weight, self.bias)
        dtype = torch.float32 if self.hidden.dtype == torch.float16 else None
        self.gradients = [
            torch.zeros_like(part, dtype=dtype) if need else None for part, need in zip(parts, needed[:3], strict=True)
        ]

    def logits(self, rows: slice) -> torch.Tensor:
        hidden = self.hidden[rows]
        if not self._in_blocks:
            return self.squash(functional.linear(hidden, self.weight, self.bias).float())
        logits = hidden.new_empty((len(hidden), len(self.weight)), dtype=torch.float32)
        for block, words in zip(self.weight.split(_BLOCK_WORDS), logits.split(_BLOCK_WORDS, 1), strict=True):
            words.copy_(functional.linear(hidden, block.to(hidden.dtype)))
        return self.squash(logits if self.bias is None else logits.add_(self.bias))

    def _times_weight(self, of_logits: torch.Tensor) -> torch.Tensor:
        if not self._in_blocks:
            return of_logits @ self.weight
        blocks = zip(self.weight.split(_BLOCK_WORDS), of_logits.split(_BLOCK_WORDS, 1), strict=True)
        return sum((words @ block.to(words.dtype)).float() for block, words in blocks)

    def add_gradients(
        self, rows: slice, of_logits: torch.Tensor, slope: torch.Tensor | None, scales: torch.Tensor
    ) -> None:
        """Each row's scale is applied to the narrow side of the products, which saves a pass over the logits."""
        of_hidden, of_weight, of_bias = self.gradients
        dtype, scales = self.hidden.dtype, scales.float() * self.squash.scale
        of_logits = of_logits if slope is None else of_logits.mul_(slope)
        with torch.autocast(self.weight.device.type, enabled=False):
            if of_bias is not None:
                of_bias += (scales.T @ of_logits)[0]
            of_logits = of_logits.to(dtype)
            if of_hidden is not None:
                of_hidden[rows] = self._times_weight(of_logits) * scales
            if of_weight is not None and dtype == torch.float16:
                shrunk = (self.hidden[rows] * (scales / _FP16_HEADROOM)).to(dtype)
                of_weight.add_(of_logits.T @ shrunk, alpha=_FP16_HEADROOM)
            elif of_weight is not None:
                of_weight.addmm_(of_logits.T, (self.hidden[rows] * scales).to(dtype))


def _compute_dtype(hidden: torch.Tensor) -> torch.dtype:
    kind = hidden.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype


class _SummedLoss(torch.autograd.Function):
    """The gradient of a sum is known in the forward pass, so the logits are computed once and never kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, labels: Any, smoothing: float, squash: Squash) -> Any:
        layer = _Layer(hidden, weight, bias, _compute_dtype(hidden), squash)
        layer.want_gradients(ctx.needs_input_grad)
        total = hidden.new_zeros((), dtype=torch.float32)
        counted, labels = labels != IGNORED, labels.clamp(min=0)
        for rows in _chunks(len(labels), len(weight)):
            log_p = layer.logits(rows)
            slope, log_p = squash.slope(log_p), log_p.log_softmax(-1)
            own = (torch.arange(len(log_p), device=labels.device), labels[rows])
            smoothed = log_p[own].lerp(log_p.mean(-1), smoothing) if smoothing else log_p[own]
            total -= smoothed.where(counted[rows], 0).sum()
            of_logits = log_p.exp_().sub_(smoothing / len(weight)) if smoothing else log_p.exp_()
            of_logits[own] -= 1 - smoothing
            layer.add_gradients(rows, of_logits, slope, counted[rows, None])
        ctx.gradients = layer.gradients
        return total

    @staticmethod
    def backward(ctx: Any, of_total: torch.Tensor) -> tuple[Any, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if part is None else part.mul_(of_total) for part in gradients), None, None, None)


class _Scores(torch.autograd.Function):
    """Each token has its own weight in the loss, so the backward pass needs the logits again. It keeps one chunk's."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, labels: Any, temperature: float, squash: Squash) -> Any:
        ctx.save_for_backward(hidden, weight, bias, labels)
        ctx.temperature, ctx.dtype, ctx.squash = temperature, _compute_dtype(hidden), squash
        layer = _Layer(hidden, weight, bias, ctx.dtype, squash)
        scores = hidden.new_zeros((len(labels), 3), dtype=torch.float32)
        with torch.autocast(weight.device.type, enabled=False):
            for rows in _chunks(len(labels), len(weight)):
                logits = layer.logits(rows)
                scores[rows] = _scores(logits if temperature == 1 else logits / temperature, labels[rows])
                ctx.kept = {rows.start: logits}
        return scores

    @staticmethod
    def backward(ctx: Any, of_scores: torch.Tensor) -> tuple[Any, ...]:
        hidden, weight, bias, labels = ctx.saved_tensors
        layer = _Layer(hidden, weight, bias, ctx.dtype, ctx.squash)
        layer.want_gradients(ctx.needs_input_grad)
        for rows in reversed(list(_chunks(len(labels), len(weight)))):
            of_logits = ctx.kept.pop(rows.start) if rows.start in ctx.kept else layer.logits(rows)
            slope, of_logits = ctx.squash.slope(of_logits), of_logits.div_(ctx.temperature).softmax(-1)
            of_logits[torch.arange(len(of_logits), device=labels.device), labels[rows]] -= 1
            layer.add_gradients(rows, of_logits, slope, of_scores[rows, :1] / -ctx.temperature)
        return (*layer.gradients, None, None, None)
