"""Use a translator that was exported for CTranslate2."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.data.findings import Findings
from nbtrain.data.parallel import read_sentences
from nbtrain.data.sources import ReadHints, Source
from nbtrain.engines.base import Predictor
from nbtrain.engines.nmt_compress.data import clean_pairs, require_sentences, sides, tidy
from nbtrain.engines.nmt_compress.metrics import Scorer
from nbtrain.engines.nmt_compress.model.ctranslate import Converted
from nbtrain.engines.prompts import Prompt, texts_only

_NAMES = {
    "num_beams": "beam_size",
    "max_new_tokens": "max_decoding_length",
    "min_new_tokens": "min_decoding_length",
    **{name: name for name in ("length_penalty", "repetition_penalty", "no_repeat_ngram_size")},
}
"""transformers' decoding settings, as CTranslate2 calls them."""


class ConvertedPredictor(Predictor):
    def __init__(self, folder: Path, hints: ReadHints) -> None:
        super().__init__()
        self._converted, self._hints = Converted(folder), hints
        self._spec = self._converted.spec

    def predict(self, source: Source, **decoding: Any) -> pd.DataFrame:
        column = read_sentences(source, self._spec.src, self._hints)
        texts, converted = tidy(column), self._converted
        require_sentences(source, column.index, converted.encode(texts), converted.most_pieces)
        return pd.DataFrame({"prediction": self._translate(texts, decoding)}, index=column.index)

    def generate(self, prompts: list[Prompt], **decoding: Any) -> list[list[str]]:
        return [[text] for text in self._translate(texts_only(prompts, "it translates"), decoding)]

    def evaluate(self, source: Source) -> dict[str, Any]:
        sources, references = sides(clean_pairs(source, self._spec.src, self._spec.tgt, self._hints, Findings()).frame)
        scorer = Scorer(references)
        return {**scorer.scores(self._translate(sources, {})), "bleu_signature": scorer.signature, "rows": len(sources)}

    def embed(self, source: Source) -> np.ndarray:
        raise InputError('CTranslate2 gives no vectors. For those, export with format="compact".')

    def export(self, folder: Path) -> None:
        raise InputError("This is an export already. Copy its folder.")

    def native(self) -> Any:
        return self._converted.native

    def playground(self) -> dict[str, Any]:
        return {"mode": "predict", "fields": [self._spec.src]}

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield {"result": {"headline": self._translate(texts[:1], {})[0]}}

    def _translate(self, texts: list[str], decoding: dict[str, Any]) -> list[str]:
        for name in decoding.keys() - _NAMES.keys():
            raise InputError(
                f"CTranslate2 has no setting {name}.{did_you_mean(name, _NAMES)} It has {listing(_NAMES)}."
            )
        given = {_NAMES[name]: value for name, value in decoding.items() if value is not None}
        return self._converted.translate(texts, lambda: self.check_cancelled(), **given)
