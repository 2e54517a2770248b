"""Language-model losses that never build the batch x length x vocabulary logits.

The vocabulary layer is applied only where there is a label, a chunk at a time. That happens inside the
layer's own forward call, where DDP and ZeRO-3 expect its weights to be used.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional

from nbtrain.training.layout import IGNORED

_CHUNK_LOGITS = 1 << 25
_MEAN_ROWS = 2000
# A sum over a chunk can pass fp16's largest number, and no loss scale would mend that: it is applied afterwards.
_FP16_HEADROOM = 64


def next_token_labels(ids: torch.Tensor, trained: torch.Tensor) -> torch.Tensor:
    """Labels aligned with the positions that predict them. `trained` marks the tokens to be predicted."""
    labels = torch.full_like(ids, IGNORED)
    labels[:, :-1] = ids[:, 1:].masked_fill(~trained[:, 1:].bool(), IGNORED)
    return labels


def summed_cross_entropy(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, labels: torch.Tensor, smoothing: float = 0.0
) -> torch.Tensor:
    """Of a vocabulary layer on rows of hidden states. A row whose label is IGNORED counts for nothing."""
    return _SummedLoss.apply(hidden, weight, bias, labels, smoothing)


class TokenScorer:
    """Scores labels under one model. The methods take that model or a DDP or DeepSpeed wrapper of it.

    `places` are from `Layout.with_places`. Without them the labels are searched here, which waits for the device.
    """

    def __init__(self, model: Any, probe: dict[str, torch.Tensor] | None = None) -> None:
        self._head = model.get_output_embeddings()
        self.chunked = type(self._head) is torch.nn.Linear and self._head_gives_logits(model, probe)

    def summed_loss(
        self,
        model: Any,
        inputs: dict[str, Any],
        labels: torch.Tensor,
        smoothing: float = 0.0,
        places: torch.Tensor | None = None,
    ) -> torch.Tensor:
        _, chosen = _labelled(labels, places)
        if not self.chunked:
            logits = chosen(model(**inputs).logits).float()
            return functional.cross_entropy(logits, chosen(labels), reduction="sum", label_smoothing=smoothing)
        head = self._head
        with self._head_as(
            lambda hidden: summed_cross_entropy(chosen(hidden), head.weight, head.bias, chosen(labels), smoothing)
        ):
            return model(**inputs).logits

    def log_probabilities(
        self,
        model: Any,
        inputs: dict[str, Any],
        labels: torch.Tensor,
        temperature: float = 1.0,
        places: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Shaped like `labels`, with 0 where there is none: log-probability, entropy, and whether it is the top
        token.
        """
        places, chosen = _labelled(labels, places)
        targets = chosen(labels).clamp(min=0)
        if self.chunked:
            head = self._head
            with self._head_as(
                lambda hidden: _Scores.apply(chosen(hidden), head.weight, head.bias, targets, temperature)
            ):
                scores = model(**inputs).logits
        else:
            scores = _scores(chosen(model(**inputs).logits).float() / temperature, targets)
        scores = scores * (chosen(labels) != IGNORED)[:, None]
        spread = scores.new_zeros(labels.numel(), 3).index_copy(0, places, scores).view(*labels.shape, 3)
        return spread[..., 0], spread[..., 1].detach(), spread[..., 2].detach()

    @contextmanager
    def _head_as(self, forward: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        self._head.forward = forward
        try:
            yield
        finally:
            del self._head.forward

    def _head_gives_logits(self, model: Any, probe: dict[str, torch.Tensor] | None) -> bool:
        """Some models scale or cap the layer's output, or add a bias of their own. They take the plain way."""
        marker = torch.tensor(77.0, device=model.device)
        ids = torch.ones((1, 4), dtype=torch.long, device=model.device)
        try:
            with torch.no_grad(), self._head_as(lambda hidden: marker.clone()):
                logits = model(**(probe or {"input_ids": ids, "attention_mask": ids})).logits
        except (RuntimeError, IndexError, ValueError):
            return False
        return bool(logits.shape == () and logits == marker)


def _labelled(
    labels: torch.Tensor, places: torch.Tensor | None
) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]:
    """Where the labels are, and a function that takes those places."""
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
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> None:
        self.hidden, self.weight = hidden.to(dtype), weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        if dtype != weight.dtype:
            # GPT-2's logits share an offset near -100, where bf16 steps by 0.5. Softmax ignores the offset, so drop it.
            self.weight -= weight[:: len(weight) // _MEAN_ROWS + 1].mean(0).to(dtype)
        self.gradients: list[torch.Tensor | None] = [None, None, None]

    def want_gradients(self, needed: tuple[bool, ...]) -> None:
        parts = (self.hidden, self.weight, self.bias)
        dtype = torch.float32 if self.weight.dtype == torch.float16 else None
        self.gradients = [
            torch.zeros_like(part, dtype=dtype) if need else None for part, need in zip(parts, needed[:3], strict=True)
        ]

    def logits(self, rows: slice) -> torch.Tensor:
        return functional.linear(self.hidden[rows], self.weight, self.bias).float()

    def add_gradients(self, rows: slice, of_logits: torch.Tensor, scales: torch.Tensor) -> None:
        """Each row's scale is applied to the narrow side of the products, which saves a pass over the logits."""
        of_hidden, of_weight, of_bias = self.gradients
        dtype, scales = self.weight.dtype, scales.float()
        with torch.autocast(self.weight.device.type, enabled=False):
            if of_bias is not None:
                of_bias += (scales.T @ of_logits)[0]
            of_logits = of_logits.to(dtype)
            if of_hidden is not None:
                of_hidden[rows] = (of_logits @ self.weight) * scales
            if of_weight is not None and dtype == torch.float16:
                shrunk = (self.hidden[rows] * (scales / _FP16_HEADROOM)).to(dtype)
                of_weight.add_(of_logits.T @ shrunk, alpha=_FP16_HEADROOM)
            elif of_weight is not None:
                of_weight.addmm_(of_logits.T, (self.hidden[rows] * scales).to(dtype))


def _compute_dtype(weight: torch.Tensor) -> torch.dtype:
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype


class _SummedLoss(torch.autograd.Function):
    """The gradient of a sum is known in the forward pass, so the logits are computed once and never kept."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, labels: Any, smoothing: float) -> torch.Tensor:
        layer = _Layer(hidden, weight, bias, _compute_dtype(weight))
        layer.want_gradients(ctx.needs_input_grad)
        total = hidden.new_zeros((), dtype=torch.float32)
        counted, labels = labels != IGNORED, labels.clamp(min=0)
        for rows in _chunks(len(labels), len(weight)):
            log_p = layer.logits(rows).log_softmax(-1)
            own = (torch.arange(len(log_p), device=labels.device), labels[rows])
            smoothed = log_p[own].lerp(log_p.mean(-1), smoothing) if smoothing else log_p[own]
            total -= smoothed.where(counted[rows], 0).sum()
            of_logits = log_p.exp_().sub_(smoothing / len(weight)) if smoothing else log_p.exp_()
            of_logits[own] -= 1 - smoothing
            layer.add_gradients(rows, of_logits, counted[rows, None])
        ctx.gradients = layer.gradients
        return total

    @staticmethod
    def backward(ctx: Any, of_total: torch.Tensor) -> tuple[Any, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if part is None else part.mul_(of_total) for part in gradients), None, None)


class _Scores(torch.autograd.Function):
    """Each token has its own weight in the loss, so the backward pass computes the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, labels: Any, temperature: float) -> torch.Tensor:
        ctx.save_for_backward(hidden, weight, bias, labels)
        ctx.temperature, ctx.dtype = temperature, _compute_dtype(weight)
        layer = _Layer(hidden, weight, bias, ctx.dtype)
        scores = hidden.new_zeros((len(labels), 3), dtype=torch.float32)
        with torch.autocast(weight.device.type, enabled=False):
            for rows in _chunks(len(labels), len(weight)):
                scores[rows] = _scores(layer.logits(rows).div_(temperature), labels[rows])
        return scores

    @staticmethod
    def backward(ctx: Any, of_scores: torch.Tensor) -> tuple[Any, ...]:
        hidden, weight, bias, labels = ctx.saved_tensors
        layer = _Layer(hidden, weight, bias, ctx.dtype)
        layer.want_gradients(ctx.needs_input_grad)
        for rows in _chunks(len(labels), len(weight)):
            of_logits = layer.logits(rows).div_(ctx.temperature).softmax(-1)
            of_logits[torch.arange(len(of_logits), device=labels.device), labels[rows]] -= 1
            layer.add_gradients(rows, of_logits, of_scores[rows, :1] / -ctx.temperature)
        return (*layer.gradients, None, None)
