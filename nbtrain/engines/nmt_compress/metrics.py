"""BLEU and chrF through sacreBLEU."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from sacrebleu.metrics import BLEU, CHRF

from nbtrain.data.languages import has_no_spaces, is_chinese
from nbtrain.training.evaluation import Evaluation, Measure, Measures, Tally


class Scorer:
    def __init__(self, references: Sequence[str]) -> None:
        self.references = list(references)
        self.tokenize = "zh" if is_chinese(references) else "char" if has_no_spaces(references) else "13a"
        self._bleu = BLEU(tokenize=self.tokenize, force=True, references=[self.references])
        self._chrf = CHRF(references=[self.references])

    @property
    def signature(self) -> str:
        return str(self._bleu.get_signature())

    def bleu(self, translations: Sequence[str]) -> float:
        return float(self._bleu.corpus_score(translations, None).score)

    def scores(self, translations: Sequence[str]) -> dict[str, float]:
        return {"bleu": self.bleu(translations), "chrf": float(self._chrf.corpus_score(translations, None).score)}

    def sentence_scores(self, translations: Sequence[str]) -> list[float]:
        """Return each sentence's chrF, since BLEU is mostly zero on one sentence."""
        pairs = zip(translations, self.references, strict=True)
        return [float(self._chrf.sentence_score(ours, [theirs]).score) for ours, theirs in pairs]

    def tally(self, translations: Sequence[str]) -> Tally:
        """Return each sentence's matching and total n-grams, its length, and its reference's."""
        alone = BLEU(tokenize=self.tokenize, effective_order=True)
        scored = [
            alone.sentence_score(ours, [theirs]) for ours, theirs in zip(translations, self.references, strict=True)
        ]
        return {"counts": np.array([[*score.counts, *score.totals, score.sys_len, score.ref_len] for score in scored])}

    def evaluation(self, pairs: pd.DataFrame, translations: Sequence[str]) -> Evaluation:
        columns = {"source": pairs.iloc[:, 0].to_numpy(), "truth": self.references, "prediction": translations}
        predictions = pd.DataFrame(columns | {"score": self.sentence_scores(translations)}, index=pairs.index)
        metrics = self.scores(translations) | {"bleu_signature": self.signature}
        return Evaluation(metrics, predictions, own_tally=self.tally(translations))


def _bleu(tally: Tally) -> float:
    sums = tally["counts"].sum(0).tolist()
    return float(BLEU.compute_bleu(sums[:4], sums[4:8], sums[8], sums[9], smooth_method="exp").score)


MEASURES: Measures = {"bleu": Measure(_bleu, is_share=False)}
