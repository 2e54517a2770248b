"""What a translator's predictors share, whether torch or CTranslate2 runs the model."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.data.findings import Findings
from nbtrain.data.sources import Source
from nbtrain.data.split import Keys
from nbtrain.engines.nmt_compress.data import clean_pairs, keys_of_pairs, sides, tidy
from nbtrain.engines.nmt_compress.metrics import MEASURES, Scorer
from nbtrain.engines.nmt_compress.readers import read_sentences, sentence_chunks
from nbtrain.engines.predictor import Predictor, Prompt, texts_only
from nbtrain.export.exporter import CHUNK_ROWS
from nbtrain.training.evaluation import Evaluation, Measures


class SentencePredictor(Predictor):
    unit = "pair"
    src: str
    tgt: str

    @abstractmethod
    def translate(self, texts: list[str], decoding: dict[str, Any]) -> list[str]: ...

    @abstractmethod
    def require_short(self, source: Source, index: pd.Index, texts: list[str]) -> None:
        """Refuse a text that is longer than the model takes."""

    def sentences(self, source: Source) -> tuple[list[str], pd.Index]:
        column = read_sentences(source, self.src, self.hints)
        self.require_short(source, column.index, texts := tidy(column))
        return texts, column.index

    def answers(self, source: Source, **decoding: Any) -> pd.DataFrame:
        """Translate with the keywords of transformers' `generate`. An empty sentence gets an empty translation."""
        texts, index = self.sentences(source)
        translations = iter(self.translate(list(filter(None, texts)), decoding))
        return pd.DataFrame({"prediction": [next(translations) if text else "" for text in texts]}, index=index)

    def rows(self, source: Source) -> pd.DataFrame:
        if source.frame is not None:
            return super().rows(source)
        return pd.concat(sentence_chunks(source, self.src, self.hints, CHUNK_ROWS))

    def generate(self, prompts: list[Prompt], **decoding: Any) -> list[list[str]]:
        source = Source("the input", frame=pd.DataFrame({"0": texts_only(prompts, "it translates")}))
        return [[text] for text in self.answers(source, **decoding)["prediction"]]

    @property
    def measures(self) -> Measures:
        return MEASURES

    def evaluation(self, source: Source) -> Evaluation:
        pairs = clean_pairs(source, self.src, self.tgt, self.hints, Findings()).frame
        sources, references = sides(pairs)
        return replace(Scorer(references).evaluation(pairs, self.translate(sources, {})), rows=pairs)

    def keys(self, rows: pd.DataFrame) -> Keys:
        return keys_of_pairs(rows)

    def merits(self, evaluation: Evaluation) -> np.ndarray:
        """Return each sentence's chrF, since BLEU is mostly zero on one sentence."""
        assert evaluation.predictions is not None
        return evaluation.predictions["score"].to_numpy()
