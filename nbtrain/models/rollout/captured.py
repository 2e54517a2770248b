"""The decoding step as a CUDA graph. A step is hundreds of kernels that each take longer to launch than to run."""

from collections.abc import Callable
from typing import Any

import torch

from nbtrain.models.rollout.decoding import Decoder
from nbtrain.training.self_check import Mismatch

_TOLERANCE = 0.02


class CapturedDecoder(Decoder):
    """Keeps a graph for each number of rows and of slots, both rounded up to a power of two."""

    def __init__(self, model: Any, rows: int, slots: int, recorder: Any) -> None:
        """`recorder` is as `graphs.CudaRecorder`."""
        super().__init__(model, rows, slots)
        self.graphs: dict[tuple[int, int], Callable[[], None]] = {}
        self.failure: Exception | None = None
        """Why the plain step has taken over, if it has."""
        self._recorder = recorder
        self._tokens = torch.zeros((rows, 1), dtype=torch.long, device=model.device)
        self._slot = torch.zeros(1, dtype=torch.long, device=model.device)
        self._logits = torch.zeros((rows, model.get_output_embeddings().out_features), device=model.device)

    def step(self, tokens: torch.Tensor, slot: int) -> torch.Tensor:
        if self.failure:
            return super().step(tokens, slot)
        self._tokens[: len(tokens), 0] = tokens
        self._slot.fill_(slot)
        shape = self.rounded_step(len(tokens), slot)
        if shape not in self.graphs:
            try:
                self.graphs[shape] = self._capture(*shape)
            except Exception as error:  # Whatever it was, the plain step can still do the work.
                self.failure = error
                self.graphs.clear()
                return super().step(tokens, slot)
        self.graphs[shape]()
        return self._logits[: len(tokens)]

    def _capture(self, rows: int, width: int) -> Callable[[], None]:
        """A step writes the same keys each time that it runs, so it can be tried freely."""
        logits, kind = self._logits[:rows], self._logits.device.type

        def work() -> None:
            # Autocast's cache would hand the graph copies of the weights as they are now.
            with torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False):
                logits.copy_(self.cache.forward(self._tokens[:rows], 0, self._slot, width))

        with self._recorder.warming_up():
            work()
        expected = logits.clone()
        replay: Callable[[], None] = self._recorder.record(work)
        logits.zero_()
        replay()
        if not (logits - expected).norm() <= _TOLERANCE * expected.norm():
            raise Mismatch("its logits differed from the plain step's")
        return replay
