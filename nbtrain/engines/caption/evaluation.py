"""Score captions against their images' references."""

import math
from collections import Counter
from collections.abc import Sequence

import pandas as pd

from nbtrain.data.split import sample_positions
from nbtrain.engines.caption.data.words import split_words
from nbtrain.engines.caption.metrics import Scorer
from nbtrain.training.evaluation import Evaluation, Measures, mean_of, share_of

_CANDIDATES, _TRIAL_IMAGES = 60, 200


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
    """Of the training captions with the commonest words, the one that suits other training images best."""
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
