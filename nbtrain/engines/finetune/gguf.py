"""Use a language model that was exported as GGUF."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.data.sources import Source
from nbtrain.engines.finetune.tasks.language import CausalLanguage
from nbtrain.engines.language_model import GgufPredictor
from nbtrain.engines.predictor import Prompt, texts_only
from nbtrain.models.tokenizers import load_tokenizer
from nbtrain.training.evaluation import Evaluation


class GgufLanguagePredictor(GgufPredictor):
    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        super().__init__(model, settings)
        task = CausalLanguage.load(Path(model))
        assert task
        self._model, self._task = model, task

    def reply(self, prompt: Prompt, decoding: Mapping[str, Any]) -> str:
        return self.runtime.reply(texts_only([prompt], "it was trained on plain text")[0], decoding).text

    def prompts(self, source: Source) -> tuple[pd.Index, list[Prompt | None]]:
        return self._task.read_prompts(source, self.hints)

    def evaluation(self, source: Source) -> Evaluation:
        rows = self._task.rows_of(load_tokenizer(self._model, False), self._task.read_whole(source, self.hints))
        return self.scored([(rows.row(row).tolist(), range(1, size)) for row, size in enumerate(rows.lengths)])
