"""The predictors of a causal language model, whichever engine trained it: in torch, or in a GGUF runtime.

This imports no framework, since a GGUF export needs none.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.sources import Source
from nbtrain.engines.predictor import Predictor, Prompt, single_or_listed
from nbtrain.export.formats.gguf_runtimes import open_runtime
from nbtrain.models.chat import alternating
from nbtrain.training.evaluation import TOKEN_MEASURES, Evaluation, Measures

if TYPE_CHECKING:
    from nbtrain.models.generation import Generator


class WritingPredictor(Predictor):
    @abstractmethod
    def prompts(self, source: Source) -> tuple[pd.Index, list[Prompt | None]]:
        """Return the rows' index, and each one's prompt if it has any."""

    def answers(self, source: Source, **decoding: Any) -> pd.DataFrame:
        """Continue each row. One with no prompt gets no prediction, and keeps its place."""
        index, prompts = self.prompts(source)
        written = iter(self.generate([prompt for prompt in prompts if prompt is not None], **decoding))
        texts = single_or_listed([[None] if prompt is None else next(written) for prompt in prompts])
        return pd.DataFrame({"prediction": pd.Series(texts, index=index, dtype=None if texts else object)})


class LanguageModelPredictor(WritingPredictor):
    generator: "Generator"
    is_chat: bool

    @abstractmethod
    def prompt_ids(self, prompt: Prompt, decoding: Mapping[str, Any]) -> list[int]: ...

    def tidied(self, reply: str) -> str:
        """Return a reply as it is given back."""
        return reply

    def generate(self, prompts: list[Prompt], **decoding: Any) -> list[list[str]]:
        written = self.generator.continuations([self.prompt_ids(prompt, decoding) for prompt in prompts], decoding)
        return [list(map(self.tidied, texts)) for texts in written]

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Stream the tokens. In a chat, `texts` are the turns so far, and the finished replies come last."""
        if self.is_chat:
            ids = self.prompt_ids(alternating(texts), decoding)
            yield from self.generator.stream_replies(ids, decoding, lambda reply: self.tidied(reply).strip())
        else:
            yield from self.generator.stream(self.prompt_ids(texts[0], decoding), decoding)


class GgufPredictor(WritingPredictor):
    """A language model that llama.cpp or Ollama runs."""

    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self.runtime = open_runtime(Path(model), settings.get("runtime"))

    @abstractmethod
    def reply(self, prompt: Prompt, decoding: Mapping[str, Any]) -> str: ...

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

    @property
    def measures(self) -> Measures:
        return TOKEN_MEASURES

    def scored(self, rows: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Evaluation:
        """Evaluate rows of token ids, each with the positions that count."""
        sums = []
        for ids, positions in rows:
            self.check_cancelled()
            scores = np.reshape(self.runtime.log_probabilities(ids, positions), (-1, 2))
            sums.append((-scores[:, 0].sum(), scores[:, 1].sum(), len(scores)))
        return Evaluation.of(self.measures, pd.DataFrame(sums, columns=["loss", "right", "tokens"]))
