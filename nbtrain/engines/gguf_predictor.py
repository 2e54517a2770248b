"""A GGUF export, answered by llama.cpp or Ollama."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nbtrain.core.errors import InputError
from nbtrain.data.sources import Source
from nbtrain.engines.base import Predictor
from nbtrain.engines.prompts import Prompt
from nbtrain.models.exports.gguf_runtimes import open_runtime


class GgufPredictor(Predictor):
    """Each engine that has the format extends this in its `gguf_predict`, as `PREDICTOR`."""

    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self._model, self._settings = model, settings
        self.runtime = open_runtime(Path(model), settings.get("runtime"))

    def reply(self, prompt: Prompt, decoding: Mapping[str, Any]) -> str:
        raise NotImplementedError

    def generate(self, prompts: list[Prompt], **decoding: Any) -> list[list[str]]:
        replies = []
        for prompt in prompts:
            self.check_cancelled()
            replies.append([self.reply(prompt, decoding)])
        return replies

    def embed(self, source: Source) -> np.ndarray:
        raise InputError('A GGUF export gives no vectors. For those, export with format="transformers".')

    def native(self) -> Any:
        return self.runtime

    def playground(self) -> dict[str, Any]:
        return {"mode": "predict", "fields": ["prompt"], "starter": ""}

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield {"result": {"headline": self.reply(texts[0], {})}}

    def close(self) -> None:
        self.runtime.server.close()

    def _scored(self, rows: Sequence[tuple[Sequence[int], Sequence[int]]]) -> dict[str, float]:
        """`rows` are token ids, each with the positions that count."""
        scores = []
        for ids, positions in rows:
            self.check_cancelled()
            scores += self.runtime.log_probabilities(ids, positions)
        log_p, right = np.mean(scores or [(0.0, False)], axis=0).tolist()
        return {"perplexity": math.exp(min(-log_p, 700)), "accuracy": right, "loss": -log_p, "rows": len(rows)}
