"""Use a language model that was exported as GGUF."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.corpus import documents
from nbtrain.data.findings import Findings
from nbtrain.data.sources import Source
from nbtrain.data.values import as_texts, is_missing
from nbtrain.engines.finetune.data.encoding import corpus_rows, encode_documents
from nbtrain.engines.finetune.exporter import FinetuneExporter
from nbtrain.engines.gguf_predictor import GgufPredictor
from nbtrain.engines.prompts import Prompt, texts_only
from nbtrain.models.tokenizers import load_tokenizer
from nbtrain.training.tokens import Tokens


class GgufLanguagePredictor(GgufPredictor):
    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        super().__init__(model, settings)
        self._reader = FinetuneExporter(model, settings)

    def reply(self, prompt: Prompt, decoding: Mapping[str, Any]) -> str:
        return self.runtime.reply(texts_only([prompt], "it was trained on plain text")[0], decoding).text

    def predict(self, source: Source, **decoding: Any) -> pd.DataFrame:
        """A row with no text gets no prediction, and keeps its place."""
        results = [pd.DataFrame({"prediction": pd.Series(dtype=object)})]
        for _, chunk in self._reader.chunks(source):
            assert chunk.frame is not None
            column = chunk.frame.iloc[:, 0]
            replies = iter(self.generate(list(as_texts(column[~is_missing(column)])), **decoding))
            found = [None if is_empty else next(replies)[0] for is_empty in is_missing(column)]
            results.append(pd.DataFrame({"prediction": found}, index=column.index))
        return pd.concat(results[1:] or results)

    def evaluate(self, source: Source) -> dict[str, Any]:
        spec, tokenizer = self._reader.spec, load_tokenizer(self._model, False)
        hints, findings = self._reader.hints, Findings()
        if not (
            chunks := list(documents(source, spec.text[0], hints, line_by_line=spec.line_by_line, findings=findings))
        ):
            raise InputError(f"{source.name} is empty.")
        rows = corpus_rows(tokenizer, spec, Tokens.of(encode_documents(tokenizer, spec, pd.concat(chunks))))
        return self._scored([(rows.row(row).tolist(), range(1, size)) for row, size in enumerate(rows.lengths)])


PREDICTOR = GgufLanguagePredictor
