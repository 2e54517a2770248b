"""What the train stage leaves once training has ended."""

from collections import Counter

import pandas as pd

from nbtrain.core.text import figure
from nbtrain.data import snapshots
from nbtrain.engines.base import Metrics
from nbtrain.engines.caption.data.prompts import are_short_answers
from nbtrain.engines.caption.data.words import join_words
from nbtrain.engines.caption.evaluation import constant_caption, evaluate_outputs, headline_intervals, scorer_of
from nbtrain.engines.caption.model.images import Images
from nbtrain.training import intervals
from nbtrain.training.context import Context
from nbtrain.training.loop import Outcome
from nbtrain.training.results import PREDICTIONS, adopt


def conclude(
    outcome: Outcome, train: Images, held: Images, context: Context, *, was_trained_before: bool = False
) -> Metrics:
    adopt(outcome.best, context.folder)
    predictions = snapshots.load(context.folder / PREDICTIONS)
    metrics = outcome.metrics | headline_intervals(predictions)
    if warning := collapse_warning(predictions):
        context.report.warning(warning)
    constant = join_words(constant_caption(train.captioned))
    baselines = evaluate_outputs(held.captioned, scorer_of(held.captioned), [constant] * len(held.captioned)).metrics
    name, *_ = names = [name for name in ("exact_match", "cider") if name in baselines]
    unit, called = ("row", "Exact match") if name == "exact_match" else ("image", "CIDEr")
    if name == "exact_match" and not are_short_answers(train.captioned["captions"].explode()):
        name, called = "cider", "CIDEr"
    verdict = (
        f'{intervals.stated(metrics, name, len(predictions), unit, called=called)}; always saying "{constant}" gives '
    )
    verdict += figure(baselines[name])
    to_beat = baselines[name]
    if was_trained_before:
        metrics |= {f"{one}_before": outcome.before[one] for one in names}
        verdict, to_beat = (
            f"{verdict}, and the untuned model {figure(outcome.before[name])}",
            max(to_beat, outcome.before[name]),
        )
    context.report.verdict(f"{verdict}.", good=metrics[name] > to_beat)
    sizes = {"train_images": train.captioned["image"].nunique(), "best_step": outcome.best.step}
    return metrics | {f"baseline_{one}": baselines[one] for one in names} | sizes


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
