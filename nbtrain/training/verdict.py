"""Whether a model is better than simple methods on the same rows, and the sentences that say so."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nbtrain.training.evaluation import (
    Measure,
    Measures,
    Metrics,
    Tally,
    blocks_of,
    merit,
    metrics_of,
    paired_margin,
    rows_in,
    shown,
    stated,
)
from nbtrain.training.reporter import Reporter

Standing = Literal["worse", "unclear", "better"]
_STANDINGS: tuple[Standing, ...] = ("worse", "unclear", "better")
_GOOD = {"worse": False, "unclear": None, "better": True}
_CLAIMS = {"worse": "It is worse than", "unclear": "These rows cannot tell it from", "better": "It is better than"}


@dataclass(frozen=True)
class Baseline:
    """The figure that something simpler gets on the evaluation rows."""

    metric: str
    value: float
    words: str
    """What leads up to the figure, such as "always guessing the mean gives"."""
    is_untrained: bool = False
    margin: float = 0.0
    """How much better the model must be."""
    key: str | None = None
    """Its name among the run's metrics, if not the usual one."""
    tally: Tally | None = None
    """Its own answers on the same rows, by which it is compared with the model row by row."""

    @classmethod
    def before(cls, metric: str, untrained: Metrics) -> "Baseline":
        """Return the baseline of the model as it was before training."""
        return cls(metric, untrained[metric], "before training it was", is_untrained=True)

    @classmethod
    def of(cls, measures: Measures, metric: str, tally: Tally, words: str) -> "Baseline":
        return cls(metric, metrics_of({metric: measures[metric]}, tally).get(metric, math.nan), words, tally=tally)

    @property
    def method(self) -> str:
        return "the untrained model" if self.is_untrained else self.words.removesuffix(" gives")

    @property
    def name(self) -> str:
        return self.key or (f"{self.metric}_before" if self.is_untrained else f"baseline_{self.metric}")


@dataclass(frozen=True)
class Headline:
    """A metric that a verdict states."""

    metric: str
    rows: int
    unit: str = "row"
    called: str | None = None
    remark: str = ""
    """What follows the figure and its interval."""


@dataclass(frozen=True)
class Comparison:
    """A model's gain over the strongest baseline. More is better, whichever way the metric runs."""

    baseline: Baseline
    gain: float
    low: float = -math.inf
    high: float = math.inf

    @property
    def standing(self) -> Standing:
        return "better" if self.low > self.baseline.margin else "worse" if self.high < 0 else "unclear"

    @property
    def is_behind(self) -> bool:
        """Say whether the model trails by over a standard error, which is short of being surely worse."""
        return self.gain + (self.high - self.gain) / 2 < 0

    @property
    def sentence(self) -> str:
        claim = f"{_CLAIMS[self.standing]} {self.baseline.method}"
        if not math.isfinite(self.high - self.low):
            return claim
        return f"{claim} (a gain of {signed(self.gain)}, from {signed(self.low)} to {signed(self.high)})"


def signed(value: float) -> str:
    return ("-" if value < 0 else "") + shown(abs(value))


def strongest(baselines: Sequence[Baseline]) -> Baseline:
    return max(baselines, key=lambda one: merit(one.metric, one.value))


def compare(
    baseline: Baseline, metrics: Metrics, measure: Measure | None, tally: Tally, units: np.ndarray | None
) -> Comparison:
    """Compare row by row. A baseline that has only a figure is set against the model's own interval."""
    name, theirs = baseline.metric, baseline.tally
    bar = merit(name, baseline.value)
    if not math.isfinite(gain := merit(name, metrics.get(name)) - bar):
        return Comparison(baseline, math.nan)
    if measure and theirs and rows_in(theirs) == rows_in(tally):
        rows = np.arange(rows_in(tally))
        blocks = blocks_of(rows if units is None else units)
        ours, others = (measure.left_out(side, rows, blocks) for side in (tally, theirs))
        margin = paired_margin(ours, others, len(rows), is_share=measure.is_share)
        if margin is None:
            return Comparison(baseline, gain)
        most = 1.0 if measure.is_share else math.inf
        return Comparison(baseline, gain, max(gain - margin, -most), min(gain + margin, most))
    if f"{name}_low" not in metrics:
        return Comparison(baseline, gain)
    low, high = sorted(merit(name, metrics[name + end]) - bar for end in ("_low", "_high"))
    return Comparison(baseline, gain, low, high)


def overall(comparisons: Sequence[Comparison]) -> Standing | None:
    """Return the weakest standing, since a model of several labels must earn its place on each."""
    return min((one.standing for one in comparisons), key=_STANDINGS.index, default=None)


def give_verdict(
    report: Reporter,
    metrics: Metrics,
    headlines: Sequence[Headline],
    baselines: Sequence[Baseline] = (),
    comparisons: Sequence[Comparison] = (),
    *,
    groups: int = 0,
    title: str | None = None,
    fault: str | None = None,
    advice: str = "",
    caveat: str = "",
) -> None:
    """State each headline beside its baselines. With a `fault`, no figure makes the result a good one."""
    sentences = []
    for headline in headlines:
        name = headline.metric
        reached = stated(metrics, name, headline.rows, headline.unit, called=headline.called, groups=groups)
        others = (f"{rival.words} {shown(rival.value)}" for rival in baselines if rival.metric == name)
        sentences.append("; ".join([reached + headline.remark, *others]))
        sentences += [one.sentence for one in comparisons if one.baseline.metric == name and not fault]
    sentences += filter(None, [(fault or advice).removesuffix("."), caveat])
    if not sentences:
        return
    outcome = overall(comparisons)
    if fault and outcome != "worse":
        outcome = "unclear"
    text = ". ".join(sentences).removesuffix(".") + "." * bool(outcome)
    report.verdict(
        f"{title}: {text}" if title else text,
        good=False if fault else _GOOD[outcome or "unclear"],
        outcome=outcome,
        baselines=[{"method": one.method, "metric": one.metric, "value": one.value} for one in baselines],
    )


def report_test(report: Reporter, metrics: Metrics, headlines: Sequence[Headline]) -> Metrics:
    """State the figures of --test, and return them under the names that a run's metrics give them."""
    give_verdict(report, metrics, [replace(one, called=f"Test {one.called or one.metric}") for one in headlines])
    return {f"test_{name}": value for name, value in metrics.items()}
