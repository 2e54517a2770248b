"""Score captions against an album's references."""

import math
from collections import Counter
from collections.abc import Sequence

import pandas as pd

from nbtrain.data.splits import sample_positions
from nbtrain.engines.caption.scoring import Scorer
from nbtrain.engines.caption.words import join_words, split_words
from nbtrain.engines.progress import Evaluation

_CANDIDATES, _TRIAL_IMAGES = 60, 200


def scorer_of(album: pd.DataFrame) -> Scorer:
    return Scorer([[split_words(text) for text in several] for several in album["captions"]])


def judge(album: pd.DataFrame, scorer: Scorer, captions: Sequence[list[str]]) -> Evaluation:
    texts = [join_words(words) for words in captions]
    columns = {"image": [name if isinstance(name, str) else None for name in album["image"]]}
    columns |= {"image_id": album["image_id"].tolist()} if "image_id" in album else {}
    predictions = pd.DataFrame(columns | {"truth": album["captions"].tolist(), "prediction": texts}, index=album.index)
    metrics = scorer.scores(captions) | {"variety": len(set(texts)) / len(texts)}
    return Evaluation(metrics, predictions.assign(score=scorer.ciders(captions)))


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
