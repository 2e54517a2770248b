"""What every stage that trains does around its engine's own work: read, resolve, load or resume, fit, and judge."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from nbtrain.core.files import read_json
from nbtrain.core.helper_process import imported
from nbtrain.data.findings import Findings
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Measures, Metrics, Tally, intervals_of, is_lower_better, luck_of, rows_in
from nbtrain.training.loop import Outcome
from nbtrain.training.options import Options
from nbtrain.training.results import BEFORE, PREDICTIONS, SIZES, adopt, begun_split, load_tally
from nbtrain.training.verdict import Baseline, Comparison, Headline, Standing, compare, give_verdict, overall, strongest

AnyOptions = TypeVar("AnyOptions", bound=Options)
_UNCHANGED = "Tuning did not help, so this is the model that you started with"
_FEW_ROWS = 500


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
    units: np.ndarray | None = None
    """A number for each evaluated row, which copies and the rows of one group share."""
    further: str | None = "max_steps={}"
    """The keyword of `resume` that trains it on to some step, if that would change its figure."""
    more_rows = "--eval can hold out more rows"
    """How it could be evaluated on more."""

    @property
    @abstractmethod
    def measures(self) -> Measures: ...

    @abstractmethod
    def headlines(self, metrics: Metrics) -> list[Headline]: ...

    @abstractmethod
    def baselines(self, before: Metrics) -> list[Baseline]:
        """Return what the headlines are set against. `before` are the metrics of the untrained model."""

    def caveat(self, metrics: Metrics) -> str:
        """Say what else the user must know of the model, however good its figure is."""
        return ""


@dataclass(frozen=True)
class Judgement:
    metrics: Metrics
    """With the intervals and the baselines' figures."""
    comparisons: list[Comparison]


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
    ).metrics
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
) -> Judgement:
    """Give the verdict. The headlines get intervals, and so do the metrics in `also`."""
    headlines, measures = judged.headlines(metrics), judged.measures
    units = judged.units if judged.units is not None and len(judged.units) == rows_in(tally) else None
    metrics = metrics | intervals_of(measures, tally, [*(headline.metric for headline in headlines), *also], units)
    baselines = with_untrained_tally(baselines, measures, context.folder)
    comparisons, last = [], context.checkpoints.last()
    is_unchanged = False
    for name in (headline.metric for headline in headlines):
        luck = luck_of(name, metrics, last.state.get("candidates", []) if last else [])
        if rivals := [baseline for baseline in baselines if baseline.metric == name]:
            comparison = compare(strongest(rivals), metrics, measures.get(name), tally, units)
            is_unchanged = comparison.baseline.is_untrained and bool(last and last.best_step == 0)
            comparison = replace(comparison, low=comparison.low - luck)
            comparisons.append(Comparison(comparison.baseline, 0.0) if is_unchanged else comparison)
        if luck and is_lower_better(name):
            metrics[f"{name}_high"] += luck
        elif luck:
            metrics[f"{name}_low"] = max(metrics[f"{name}_low"] - luck, 0 if measures[name].is_share else -math.inf)
    give_verdict(
        context.report,
        metrics,
        headlines,
        baselines,
        comparisons,
        groups=0 if units is None else len(np.unique(units)),
        title=judged.title,
        fault=fault or context.report.flaw,
        advice=_UNCHANGED if is_unchanged else _advice(judged, overall(comparisons), rows_in(tally), context),
        caveat=judged.caveat(metrics),
    )
    names = dict.fromkeys(baseline.name for baseline in baselines)
    figures = {name: strongest([one for one in baselines if one.name == name]).value for name in names}
    return Judgement(metrics | figures, comparisons)


def _advice(judged: Judged, standing: Standing | None, rows: int, context: Context) -> str:
    """Say what to do about a model that is not shown to be better."""
    if standing not in ("unclear", "worse"):
        return ""
    sentences, best, last = [], context.checkpoints.best(), context.checkpoints.last()
    if judged.further and best and last and best.step == last.step and best.state.get("is_rising"):
        sentences.append(f"It was still improving, so try run.resume({judged.further.format(3 * best.step)}).")
    if standing == "unclear" and rows < _FEW_ROWS:
        sentences.append(f"{judged.more_rows}, which may settle it.")
    return " ".join(sentences)


def with_untrained_tally(baselines: list[Baseline], measures: Measures, stage: Path) -> list[Baseline]:
    """Give the untrained model the tally that the loop saved at step 0, if its figure came from that."""

    def completed(baseline: Baseline) -> Baseline:
        if (
            baseline.tally
            or not baseline.is_untrained
            or baseline.metric not in measures
            or not (stage / BEFORE / PREDICTIONS).exists()
        ):
            return baseline
        saved = Baseline.of(measures, baseline.metric, load_tally(stage / BEFORE), baseline.words)
        return (
            replace(baseline, tally=saved.tally)
            if math.isclose(saved.value, baseline.value, rel_tol=1e-4)
            else baseline
        )

    return list(map(completed, baselines))
