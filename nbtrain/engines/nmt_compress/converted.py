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
from nbtrain.engines.nmt_compress.data import clean_pairs, sides, tidy
from nbtrain.engines.nmt_compress.files import ENGINE_NAME
from nbtrain.engines.nmt_compress.metrics import Scorer
from nbtrain.engines.nmt_compress.model.translator import Spec
from nbtrain.engines.prompts import Prompt, texts_only
from nbtrain.models.notes import read_notes
from nbtrain.models.tokenizers import load_tokenizer

_NAMES = {
    "num_beams": "beam_size",
    "max_new_tokens": "max_decoding_length",
    "min_new_tokens": "min_decoding_length",
    **{name: name for name in ("length_penalty", "repetition_penalty", "no_repeat_ngram_size")},
}
"""transformers' decoding settings, as CTranslate2 calls them."""
_BATCH_ROWS = 64


class ConvertedPredictor(Predictor):
    def __init__(self, folder: Path, hints: ReadHints) -> None:
        super().__init__()
        try:
            import ctranslate2
        except ImportError:
            raise InputError(f"{folder} needs CTranslate2. Run: pip install ctranslate2") from None
        notes, self._hints = read_notes(folder, ENGINE_NAME), hints
        self._tokenizer = load_tokenizer(str(folder / "tokenizer"), False)
        self._spec = Spec(**notes or {"src": "source", "tgt": "target"})
        self._lacks_prefix = not notes and "T5" in type(self._tokenizer).__name__
        self._translator = ctranslate2.Translator(str(folder))

    def predict(self, source: Source, **decoding: Any) -> pd.DataFrame:
        column = read_sentences(source, self._spec.src, self._hints)
        return pd.DataFrame({"prediction": self._translate(tidy(column), decoding)}, index=column.index)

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
        return self._translator

    def playground(self) -> dict[str, Any]:
        return {"mode": "predict", "fields": [self._spec.src], "starter": self._spec.example}

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield {"result": {"headline": self._translate(texts[:1], {})[0]}}

    def _translate(self, texts: list[str], decoding: dict[str, Any]) -> list[str]:
        if self._lacks_prefix:
            raise InputError("This export does not say what its T5 model is to be told. Export it again.")
        for name in decoding.keys() - _NAMES.keys():
            raise InputError(
                f"CTranslate2 has no setting {name}.{did_you_mean(name, _NAMES)} It has {listing(_NAMES)}."
            )
        given = {_NAMES[name]: value for name, value in decoding.items() if value is not None}
        tokenizer, translations = self._tokenizer, []
        for start in range(0, len(texts), _BATCH_ROWS):
            self.check_cancelled()
            batch = texts[start : start + _BATCH_ROWS]
            rows = tokenizer([self._spec.prefix + text for text in batch], split_special_tokens=True)["input_ids"]
            longest = int(self._spec.stretch * max(map(len, rows))) + 10
            settings = {"beam_size": self._spec.num_beams, "max_decoding_length": longest, "max_input_length": 0}
            try:
                results = self._translator.translate_batch(
                    list(map(tokenizer.convert_ids_to_tokens, rows)), **settings | given
                )
            except (ValueError, TypeError, RuntimeError) as error:
                raise InputError(f"CTranslate2 could not translate this: {str(error).splitlines()[0]}") from None
            for text, result in zip(batch, results, strict=True):
                ids = tokenizer.convert_tokens_to_ids(result.hypotheses[0]) if text else []
                decoded = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
                translations.append(" ".join(decoded.split()))
        return translations
