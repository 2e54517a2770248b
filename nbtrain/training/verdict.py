"""Set a model's figure beside simple methods, and say whether it beats them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nbtrain.training import intervals
from nbtrain.training.evaluation import Metrics, merit
from nbtrain.training.reporter import Reporter


@dataclass(frozen=True)
class Baseline:
    """The figure that something simpler gets on the evaluation rows."""

    metric: str
    value: float
    words: str
    """What leads up to the figure, such as "always guessing the mean gives"."""
    is_untrained: bool = False
    margin: float = 0.0
    """How much better the model must be. Below 0, it may be that much worse."""
    key: str | None = None
    """Its name among the run's metrics, if not the usual one."""

    @classmethod
    def before(cls, metric: str, untrained: Metrics) -> "Baseline":
        """Return the baseline of the model as it was before training."""
        return cls(metric, untrained[metric], "before training it was", is_untrained=True)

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


def give_verdict(
    report: Reporter,
    metrics: Metrics,
    headlines: Sequence[Headline],
    baselines: Sequence[Baseline] = (),
    *,
    title: str | None = None,
    fault: str | None = None,
) -> None:
    """State each headline beside its baselines. A `fault` makes the result a bad one, whatever the figures say."""
    sentences, wins = [], []
    for headline in headlines:
        name = headline.metric
        rivals = [baseline for baseline in baselines if baseline.metric == name]
        reached = intervals.stated(metrics, name, headline.rows, headline.unit, called=headline.called)
        others = (f"{rival.words} {intervals.shown(rival.value)}" for rival in rivals)
        sentences.append("; ".join([reached + headline.remark, *others]))
        wins += [merit(name, metrics.get(name)) > merit(name, rival.value) + rival.margin for rival in rivals]
    if fault:
        sentences.append(fault)
        wins.append(False)
    if sentences:
        text = ". ".join(sentences)
        report.verdict(f"{title}: {text}" if title else text, good=all(wins) if wins else None)


def report_test(report: Reporter, metrics: Metrics, headlines: Sequence[Headline]) -> Metrics:
    """State the figures of --test, and return them under the names that a run's metrics give them."""
    give_verdict(report, metrics, [replace(one, called=f"Test {one.called or one.metric}") for one in headlines])
    return {f"test_{name}": value for name, value in metrics.items()}
