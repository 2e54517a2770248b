"""A captured CUDA graph of the forward and backward pass, for each shape of batch.

A small model's step is hundreds of kernels that each take longer to launch than to run, and a graph launches them all
at once. Clipping and the update stay outside it: they are a few fused kernels, and so the rate can change and
micro-batches can add up between replays.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from nbtrain.training.backends import Backend
from nbtrain.training.layout import Batch

Fingerprint = tuple[torch.Tensor, torch.Tensor]

_SAMPLE = 1024
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.1
Pass = Callable[[Batch], torch.Tensor]

MAX_GRAPHS = 96


class Mismatch(Exception):
    """Its message says why a fast path cannot be used."""


def fingerprint(loss: torch.Tensor, gradients: Iterable[torch.Tensor | None]) -> Fingerprint:
    """Return the loss and an even sample of each gradient, since a large model has no room for a copy of them."""
    samples = [part.flatten()[:: part.numel() // _SAMPLE | 1].float() for part in gradients if part is not None]
    return loss.detach().float().clone(), torch.cat(samples)


def require_same(fast: Fingerprint, plain: Fingerprint, *, exact: bool) -> None:
    """`exact` says that both were computed in float32."""
    tolerance = _FLOAT32_TOLERANCE if exact else _HALF_TOLERANCE
    for name, ours, theirs in zip(("loss", "gradients"), fast, plain, strict=True):
        # With fp16, a loss scale that is still too large makes the same entries infinite on both sides.
        ours, theirs = (side.nan_to_num(0, 0, 0).cpu().double() for side in (ours, theirs))
        if ours.shape != theirs.shape or (ours - theirs).norm() > tolerance * theirs.norm():
            raise Mismatch(f"its {name} differed from the plain step's")


class CudaRecorder:
    """All that is particular to CUDA."""

    def __init__(self) -> None:
        # Graphs never run at once, and nothing that one allocates outlives its replay, so they can share memory.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """A wait for the device raises here, where it does no harm. In a capture it could spoil the context."""
        self._stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self._stream):
                yield
        except RuntimeError as error:
            if "synchronizing" in str(error):
                raise Mismatch("the step waits for the device, which a replay cannot") from None
            raise
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.current_stream().wait_stream(self._stream)

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            work()
        return graph.replay

    @contextmanager
    def same_random_state(self) -> Iterator[None]:
        """What follows draws the numbers that were drawn inside."""
        host, device = torch.get_rng_state(), torch.cuda.get_rng_state()
        try:
            yield
            if not torch.equal(host, torch.get_rng_state()):
                raise Mismatch("the model draws random numbers on the host, which a replay would not")
        finally:
            torch.set_rng_state(host)
            torch.cuda.set_rng_state(device)


@dataclass
class _Graph:
    inputs: Batch
    loss: torch.Tensor
    replay: Callable[[], None]

    def __call__(self, batch: Batch) -> torch.Tensor:
        for name, value in batch.items():
            if torch.is_tensor(value):
                self.inputs[name].copy_(value)
        self.replay()
        return self.loss


class CapturedPasses:
    """A shape runs plainly once. The second time it is captured, and its replay is checked against a plain run."""

    def __init__(
        self,
        backend: Backend,
        recorder: Any,
        guard: Callable[[], AbstractContextManager[Any]],
        give_up: Callable[[Exception], None],
    ) -> None:
        """`guard` is entered around each capture."""
        self._backend, self._recorder, self._guard, self._give_up = backend, recorder, guard, give_up
        self._seen: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, _Graph] = {}
        self._failed = False
        backend.keeps_gradients = True

    def run(self, plain: Pass, batch: Batch, *, first: bool) -> torch.Tensor:
        """`first` says that the gradients are still zero, which capturing needs."""
        shape = tuple(
            (name, (value.shape, value.dtype) if torch.is_tensor(value) else value) for name, value in batch.items()
        )
        if graph := self.graphs.get(shape):
            return graph(batch)
        self._seen[shape] += 1
        if self._failed or not first or self._seen[shape] < 2 or len(self.graphs) >= MAX_GRAPHS:
            return plain(batch)
        try:
            with self._guard():
                self.graphs[shape] = self._capture(plain, batch)
        except Exception as error:  # Whatever it was, the plain step can still do the work.
            self._failed = True
            self.graphs.clear()
            self._backend.clear_gradients()
            self._give_up(error)
        # Out here, the error no longer holds the failed pass's tensors.
        return plain(batch) if self._failed else self.graphs[shape](batch)

    def _capture(self, plain: Pass, batch: Batch) -> _Graph:
        recorder, backend = self._recorder, self._backend
        inputs = {name: value.clone() if torch.is_tensor(value) else value for name, value in batch.items()}
        loss = torch.zeros((), device=backend.device)

        def work() -> None:
            loss.copy_(plain(inputs))

        def outcome() -> tuple[torch.Tensor, torch.Tensor]:
            result = fingerprint(loss, [weight.grad for weight in backend.weights])
            backend.clear_gradients()
            return result

        with recorder.same_random_state(), recorder.warming_up():
            work()
        expected = outcome()
        with recorder.same_random_state():
            replay = recorder.record(work)
        backend.clear_gradients()
        with recorder.same_random_state():
            replay()
        require_same(outcome(), expected, exact=backend.precision == "fp32")
        return _Graph(inputs, loss, replay)
