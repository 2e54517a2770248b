"""Use a translator that was exported for CTranslate2."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.data.sources import Source
from nbtrain.engines.nmt_compress.data import require_sentences
from nbtrain.engines.nmt_compress.model.ctranslate import Converted
from nbtrain.engines.nmt_compress.sentences import SentencePredictor

_NAMES = {
    "num_beams": "beam_size",
    "max_new_tokens": "max_decoding_length",
    "min_new_tokens": "min_decoding_length",
    **{name: name for name in ("length_penalty", "repetition_penalty", "no_repeat_ngram_size")},
}
"""transformers' decoding settings, as CTranslate2 calls them."""


class ConvertedPredictor(SentencePredictor):
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._converted = Converted(folder)
        self.src, self.tgt = self._converted.spec.src, self._converted.spec.tgt

    def require_short(self, source: Source, index: pd.Index, texts: list[str]) -> None:
        require_sentences(source, index, self._converted.encode(texts), self._converted.most_pieces)

    def embed(self, source: Source) -> np.ndarray:
        raise InputError('CTranslate2 gives no vectors. For those, export with format="compact".')

    def export(self, folder: Path) -> None:
        raise InputError("This is an export already. Copy its folder.")

    def native(self) -> Any:
        return self._converted.native

    def playground(self) -> dict[str, Any]:
        return {"mode": "predict", "fields": [self.src]}

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield {"result": {"headline": self.translate(texts[:1], {})[0]}}

    def translate(self, texts: list[str], decoding: dict[str, Any]) -> list[str]:
        for name in decoding.keys() - _NAMES.keys():
            raise InputError(
                f"CTranslate2 has no setting {name}.{did_you_mean(name, _NAMES)} It has {listing(_NAMES)}."
            )
        given = {_NAMES[name]: value for name, value in decoding.items() if value is not None}
        return self._converted.translate(texts, lambda: self.check_cancelled(), **given)
