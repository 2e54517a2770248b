"""Chat with an actor that was exported as GGUF."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.sources import Source
from nbtrain.engines.language_model import GgufPredictor
from nbtrain.engines.predictor import Prompt, texts_only
from nbtrain.engines.rlhf.data.dialogue import Dialogue
from nbtrain.engines.rlhf.data.records import as_prompt
from nbtrain.engines.rlhf.data.splits import prompts_in, read_rows
from nbtrain.engines.rlhf.stages import SFT
from nbtrain.models.tokenizers import load_tokenizer
from nbtrain.training.evaluation import TOKEN_MEASURES, Evaluation, Measures


class GgufActorPredictor(GgufPredictor):
    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        super().__init__(model, settings)
        self._dialogue = Dialogue.saved_with(load_tokenizer(model, False), model)

    def reply(self, prompt: Prompt, decoding: Mapping[str, Any]) -> str:
        dialogue = self._dialogue
        if dialogue.plain:
            return self.runtime.reply(texts_only([prompt], "it was trained on plain prompts")[0], decoding).text
        if not (turns := as_prompt(prompt, dialogue.markers)):
            raise InputError("A prompt is empty. Give the model something to answer.")
        return dialogue.cut(self.runtime.reply(turns, decoding, dialogue.stop_text).text)

    def prompts(self, source: Source) -> tuple[pd.Index, list[Prompt | None]]:
        return prompts_in(source, self.settings, self._dialogue)

    @property
    def measures(self) -> Measures:
        return {name: TOKEN_MEASURES[name] for name in SFT.metrics}

    def evaluation(self, source: Source) -> Evaluation:
        records = SFT.usable(list(filter(None, read_rows(source, self.settings, self._dialogue.markers)[1])))
        if not records:
            raise InputError("An actor is evaluated by the perplexity of replies, and this data has none.")
        most = self.runtime.context - 1
        encoded = self._dialogue.encode([(record.prompt, record.reply or "") for record in records])
        rows = [row.fitted(most * 3 // 4, most) for row in encoded]
        return self.scored([(row.ids, [at for at in range(1, len(row.ids)) if row.trained[at]]) for row in rows])
