"""What every stage that trains does around its engine's own work: read, resolve, load or resume, fit, and judge."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from nbtrain.core.files import read_json
from nbtrain.core.helper_process import imported
from nbtrain.data.findings import Findings
from nbtrain.training import evaluation
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Measures, Metrics, Tally, intervals_of, merit
from nbtrain.training.loop import Outcome
from nbtrain.training.options import Options
from nbtrain.training.reporter import Reporter
from nbtrain.training.results import SIZES, adopt, begun_split, load_tally

AnyOptions = TypeVar("AnyOptions", bound=Options)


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
        reached = evaluation.stated(metrics, name, headline.rows, headline.unit, called=headline.called)
        others = (f"{rival.words} {evaluation.shown(rival.value)}" for rival in rivals)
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


@dataclass(frozen=True)
class Stage:
    name: str
    function: str | Callable[..., Metrics]
    """`f(options, context)`, which returns the stage's metrics. As "module:name" it is imported only when needed."""
    ignores: frozenset[str] = frozenset()
    """Options that cannot change this stage's result."""
    variants: tuple[str, ...] = ()
    """The models that it leaves in models/. The first is its main one."""
    parallel: bool = True
    """False if one process does the work, whatever --procs says."""
    launcher: Literal["plain", "mpi"] = "plain"
    """How several ranks start: as plain processes with torch.distributed's variables, or through mpiexec."""
    answers: bool = True
    """False if its models serve later stages, and are used only when asked for by name."""
    after: tuple[str, ...] | None = None
    """The stages that it builds on, if not simply the one before it."""
    read: Callable[[Any, Findings], Any] | None = None
    """Gives the rows, which the function then gets after the options. The panel shows them before the slow imports."""

    def run(self, options: Options, context: Context) -> Metrics:
        has_checkpoint = context.checkpoints.last() is not None
        options = dataclasses.replace(options, begun=begun_split(context.folder, has_checkpoint=has_checkpoint))
        arguments: list[Any] = [options]
        if self.read:
            context.report.progress("Reading the data")
            findings = Findings()
            arguments.append(self.read(options, findings))
            context.report.findings(findings)
            context.report.progress("Loading the model")
        function = imported(self.function) if isinstance(self.function, str) else self.function
        return function(*arguments, context)


class Judged(ABC):
    """What an engine says of its training, so that the result can be judged."""

    title: str | None = None
    """Tells its verdict from those of a run's other stages."""

    @property
    @abstractmethod
    def measures(self) -> Measures: ...

    @abstractmethod
    def headlines(self, metrics: Metrics) -> list[Headline]: ...

    @abstractmethod
    def baselines(self, before: Metrics) -> list[Baseline]:
        """Return what the headlines are set against. `before` are the metrics of the untrained model."""


def resolve(options: AnyOptions, context: Context, **chosen: Any) -> AnyOptions:
    """Fill in the options that could be settled only with the data or the model at hand, and publish them."""
    context.record_choices(chosen)
    return dataclasses.replace(options, **chosen)


def resumed_model(context: Context, variant: str = "model") -> Path | None:
    """Return the folder of a model in the last checkpoint, if the stage has one."""
    last = context.checkpoints.last()
    return last.path / "models" / variant if last else None


def conclude(judged: Judged, outcome: Outcome, context: Context, *, also: Iterable[str] = ()) -> Metrics:
    """Make the best checkpoint the stage's result, and judge it. Only the first rank calls this."""
    adopt(outcome.best, context.folder)
    metrics = judge(
        judged, outcome.metrics, load_tally(outcome.best.path), judged.baselines(outcome.before), context, also=also
    )
    return metrics | read_json(context.folder / SIZES) | {"best_step": outcome.best.step}


def judge(
    judged: Judged,
    metrics: Metrics,
    tally: Tally,
    baselines: list[Baseline],
    context: Context,
    *,
    also: Iterable[str | None] = (),
    fault: str | None = None,
) -> Metrics:
    """Give the verdict, and return the metrics with the baselines, and intervals for the headlines and `also`."""
    headlines = judged.headlines(metrics)
    names = [*(headline.metric for headline in headlines), *also]
    metrics = metrics | intervals_of(judged.measures, tally, names)
    give_verdict(context.report, metrics, headlines, baselines, title=judged.title, fault=fault or context.report.flaw)
    return metrics | {baseline.name: baseline.value for baseline in baselines}
