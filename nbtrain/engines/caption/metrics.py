"""Score captions against their references, by BLEU, ROUGE-L and CIDEr-D as COCO's evaluation defines them."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from nbtrain.data.split import sample_positions
from nbtrain.engines.caption.words import split_words
from nbtrain.training.evaluation import Evaluation, Measures, mean_of, share_of

Words = Sequence[str]
_Grams = list[Counter[tuple[str, ...]]]
_ORDERS, _LENGTH_SPREAD, _BETA = 4, 6.0, 1.2
_CANDIDATES, _TRIAL_IMAGES = 60, 200


def _grams(words: Words) -> _Grams:
    return [Counter(zip(*(words[start:] for start in range(order)), strict=False)) for order in range(1, _ORDERS + 1)]


class Scorer:
    def __init__(self, references: Sequence[Sequence[Words]]) -> None:
        """CIDEr weighs an n-gram by how few of these images have it, so its scale depends on the set."""
        self.references = references
        self._grams = [[_grams(words) for words in several] for several in references]
        self._images_with = Counter(
            gram for several in self._grams for gram in {gram for grams in several for order in grams for gram in order}
        )
        self._weighted = [[self._weigh(grams) for grams in several] for several in self._grams]

    def scores(self, captions: Sequence[Words]) -> dict[str, float]:
        rouge = [_rouge_l(words, several) for words, several in zip(captions, self.references, strict=True)]
        return {
            "cider": float(np.mean(self.ciders(captions))),
            **self._bleu(captions),
            "rouge_l": float(np.mean(rouge)),
        }

    def ciders(self, captions: Sequence[Words]) -> list[float]:
        scores = []
        for words, several, weighted in zip(captions, self.references, self._weighted, strict=True):
            ours, total = self._weigh(_grams(words)), 0.0
            for reference, theirs in zip(several, weighted, strict=True):
                gap = max(len(words) - 1, 0) - max(len(reference) - 1, 0)
                for (first, first_norm), (second, second_norm) in zip(ours, theirs, strict=True):
                    shared = sum(min(first[gram], second[gram]) * second[gram] for gram in first.keys() & second.keys())
                    total += shared and shared / (first_norm * second_norm) * math.exp(
                        -(gap**2) / (2 * _LENGTH_SPREAD**2)
                    )
            scores.append(10 * total / (_ORDERS * len(several)))
        return scores

    def _weigh(self, grams: _Grams) -> list[tuple[dict[tuple[str, ...], float], float]]:
        images = len(self.references)
        weights = [
            {gram: count * math.log(images / max(self._images_with[gram], 1)) for gram, count in order.items()}
            for order in grams
        ]
        return [(order, math.hypot(*order.values())) for order in weights]

    def _bleu(self, captions: Sequence[Words]) -> dict[str, float]:
        right, guessed, reference_length = np.zeros(_ORDERS), np.zeros(_ORDERS), 0
        for words, several, their_grams in zip(captions, self.references, self._grams, strict=True):
            reference_length += min((abs(len(other) - len(words)), len(other)) for other in several)[1]
            for order, grams in enumerate(_grams(words)):
                guessed[order] += grams.total()
                right[order] += sum(
                    min(count, max(theirs[order][gram] for theirs in their_grams)) for gram, count in grams.items()
                )
        brevity = math.exp(min(1 - reference_length / max(guessed[0], 1), 0))
        products = np.cumprod(right / np.maximum(guessed, 1))
        return {f"bleu{order}": brevity * float(product) ** (1 / order) for order, product in enumerate(products, 1)}


def _rouge_l(words: Words, references: Sequence[Words]) -> float:
    common = [_longest_common(words, reference) for reference in references]
    if not max(common):
        return 0.0
    precision = max(common) / len(words)
    recall = max(length / len(reference) for length, reference in zip(common, references, strict=True))
    return (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision)


def _longest_common(first: Words, second: Words) -> int:
    row = [0] * (len(second) + 1)
    for word in first:
        above, row = row, [0]
        for place, other in enumerate(second):
            row.append(above[place] + 1 if word == other else max(above[place + 1], row[-1]))
    return row[-1]


def scorer_of(captioned: pd.DataFrame) -> Scorer:
    return Scorer([[split_words(text) for text in several] for several in captioned["captions"]])


def evaluate_outputs(captioned: pd.DataFrame, scorer: Scorer, texts: Sequence[str]) -> Evaluation:
    """Captions are compared in lower case and without punctuation."""
    captions = [split_words(text) for text in texts]
    columns = {"image": [name if isinstance(name, str) else None for name in captioned["image"]]}
    columns |= {"image_id": captioned["image_id"].tolist()} if "image_id" in captioned else {}
    columns |= {"prompt": captioned["prompt"].tolist()} if "prompt" in captioned else {}
    predictions = pd.DataFrame(
        columns | {"truth": captioned["captions"].tolist(), "prediction": list(texts)}, index=captioned.index
    )
    metrics = scorer.scores(captions) | {"variety": len(set(texts)) / len(texts)}
    if "prompt" in captioned:
        predictions["correct"] = [words in several for words, several in zip(captions, scorer.references, strict=True)]
        metrics["exact_match"] = float(predictions["correct"].mean())
    return Evaluation(metrics, predictions.assign(score=scorer.ciders(captions)))


def caption_measures(*, is_asked: bool) -> Measures:
    """Return the measures of the predictions. Where each image has a prompt, a caption may also be exactly right."""
    exact = {"exact_match": share_of(lambda tally: tally["correct"])} if is_asked else {}
    return {"cider": mean_of("score", is_share=False), **exact}


def constant_caption(train: pd.DataFrame) -> list[str]:
    """Return, of the training captions with the commonest words, the one that suits other training images best."""
    captions = sorted(
        {
            tuple(split_words(text))
            for several in train["captions"].iloc[sample_positions(len(train), 5000, 0)]
            for text in several
        }
    )
    counts = Counter(word for words in captions for word in set(words))
    captions.sort(key=lambda words: -sum(math.log(counts[word]) for word in set(words)) / (len(words) + 3))
    scorer = scorer_of(train.iloc[sample_positions(len(train), _TRIAL_IMAGES, 1)])
    return list(max(captions[:_CANDIDATES], key=lambda words: sum(scorer.ciders([words] * len(scorer.references)))))
