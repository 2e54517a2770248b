"""BLEU and chrF through sacreBLEU."""

from collections.abc import Sequence

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from nbtrain.data.languages import has_no_spaces, is_chinese

_RESAMPLES = 1000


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
        """chrF, since BLEU is mostly zero on one sentence."""
        pairs = zip(translations, self.references, strict=True)
        return [float(self._chrf.sentence_score(ours, [theirs]).score) for ours, theirs in pairs]

    def interval(self, translations: Sequence[str]) -> tuple[float, float]:
        """BLEU's 95% interval over resampled sentences. Every variant gets the same resamples."""
        alone = BLEU(tokenize=self.tokenize, effective_order=True)
        scored = [
            alone.sentence_score(ours, [theirs]) for ours, theirs in zip(translations, self.references, strict=True)
        ]
        counts = np.array([[*score.counts, *score.totals, score.sys_len, score.ref_len] for score in scored])
        random = np.random.default_rng(0)
        sums = (counts[random.integers(len(counts), size=len(counts))].sum(0).tolist() for _ in range(_RESAMPLES))
        scores = [BLEU.compute_bleu(row[:4], row[4:8], row[8], row[9], smooth_method="exp").score for row in sums]
        low, high = np.percentile(scores, [2.5, 97.5])
        return float(low), float(high)
