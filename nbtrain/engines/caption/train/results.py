"""What the train stage leaves once training has ended."""

from collections import Counter
from dataclasses import dataclass

import pandas as pd

from nbtrain.data import snapshots
from nbtrain.engines.caption.data.prompts import are_short_answers
from nbtrain.engines.caption.data.words import join_words
from nbtrain.engines.caption.evaluation import caption_measures, constant_caption, evaluate_outputs, scorer_of
from nbtrain.engines.caption.model.images import Images
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Measures, Metrics
from nbtrain.training.loop import Outcome
from nbtrain.training.results import PREDICTIONS
from nbtrain.training.stage import Judged, conclude
from nbtrain.training.verdict import Baseline, Headline


@dataclass
class Result(Judged):
    train: pd.DataFrame
    held: pd.DataFrame
    was_trained_before: bool

    @property
    def measures(self) -> Measures:
        return caption_measures(is_asked="prompt" in self.held)

    def headlines(self, metrics: Metrics) -> list[Headline]:
        if "prompt" not in self.held:
            return [Headline("cider", len(self.held), "image", "CIDEr")]
        if are_short_answers(self.train["captions"].explode()):
            return [Headline("exact_match", len(self.held), called="Exact match")]
        return [Headline("cider", len(self.held), called="CIDEr")]

    def baselines(self, before: Metrics) -> list[Baseline]:
        constant = join_words(constant_caption(self.train))
        figures = evaluate_outputs(self.held, scorer_of(self.held), [constant] * len(self.held)).metrics
        simple = [Baseline(name, figures[name], f'always saying "{constant}" gives') for name in self.measures]
        return simple + [Baseline.before(name, before) for name in self.measures if self.was_trained_before]


def finish(
    outcome: Outcome, train: Images, held: Images, context: Context, *, was_trained_before: bool = False
) -> Metrics:
    if not context.is_main:
        return {}
    result = Result(train.captioned, held.captioned, was_trained_before)
    metrics = conclude(result, outcome, context, also=result.measures)
    if warning := collapse_warning(snapshots.load(context.folder / PREDICTIONS)):
        context.report.warning(warning)
    return metrics | {"train_images": train.captioned["image"].nunique()}


def collapse_warning(predictions: pd.DataFrame) -> str | None:
    """Unless the references are as uniform as the captions."""
    (text, count), variety = Counter(predictions["prediction"]).most_common(1)[0], predictions["prediction"].nunique()
    true_variety = len({several[0] for several in predictions["truth"]})
    if len(predictions) < 10 or variety > max(true_variety / 8, 1) or true_variety < 3:
        return None
    return (
        f'The captions have collapsed: {count:,} of {len(predictions):,} images get "{text}". '
        "Train for more --epochs, or check that the captions belong to their images."
    )
