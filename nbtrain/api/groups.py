"""Several runs at once: comparing them, and sweeping over settings."""

import itertools
import math
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from nbtrain.api import functions, notebook
from nbtrain.api.functions import Controls, all_options
from nbtrain.api.notebook import wait_until_ended
from nbtrain.api.notices import launch_notes
from nbtrain.api.run import Run
from nbtrain.core.errors import (
    InputError,
    OtherEngine,
    RunFailed,
    checking_keywords,
    did_you_mean,
    listing,
    members_checking_keywords,
)
from nbtrain.core.flags import with_config
from nbtrain.core.options import Option, OptionType, convert_given, declared, find_option
from nbtrain.core.text import say
from nbtrain.data.sources import Source
from nbtrain.engines.registry import engine_names, get_engine
from nbtrain.kernels_support.execution.launch import launch
from nbtrain.kernels_support.store.comparison import comparison_table, differing_sets
from nbtrain.kernels_support.store.folder import ACTIVE
from nbtrain.training.evaluation import LOWER_IS_BETTER, is_lower_better, own_is_lower_better

_MOST_RUNS = 200


@members_checking_keywords
class Group:
    def __init__(self, runs: Iterable[Run]) -> None:
        self.runs = list(runs)

    @property
    def table(self) -> pd.DataFrame:
        """Return a row for each run, as things stand: its status, the options that differ, and its final metrics.

        If the runs were scored on different rows, `eval_set` or `test_set` has the same number for those that agree.
        """
        return comparison_table([run._folder for run in self.runs])

    @property
    def best(self) -> Run:
        """Wait for all, and return the finished run with the best value of the metric that chose its checkpoint."""
        results = [
            (run, *found) for run in self.wait().runs if run.status == "done" and (found := run._folder.headline())
        ]
        if not results:
            causes = [cause for run in self.runs if (cause := run._folder.state().get("cause"))]
            raise RunFailed(f"None of these runs finished with a result. {''.join(causes[:1])}".strip())
        if len(names := {name for _, name, _ in results}) > 1:
            raise InputError(f"These runs go by different metrics ({listing(sorted(names))}). Choose from .table.")
        _warn_of_different_rows([run for run, _, _ in results])
        first, name = results[0][0].options, results[0][1]
        is_own = first.get("metric") and name == first.get("best_by")
        is_low = (
            is_lower_better(name) or own_is_lower_better(name, first.get("lower_is_better"))
            if is_own
            else name.rpartition("_")[2] in LOWER_IS_BETTER or is_lower_better(name)
        )
        best = (min if is_low else max)(value for _, _, value in results)
        tied = [run for run, _, value in results if value == best] or [results[0][0]]
        if tied[1:]:
            who = "All" if len(tied) == len(results) else listing(run.name for run in tied)
            say(f"{who} have the same {name}, so this is simply the first. .table has their other figures.")
        return tied[0]

    def wait(self, timeout: float | None = None) -> "Group":
        """Wait until every run has ended. A failed one shows in the table, and raises nothing."""
        deadline = None if timeout is None else time.monotonic() + timeout
        for run in self.runs:
            wait_until_ended(run._folder, deadline and max(deadline - time.monotonic(), 0))
        return self

    def stop(self) -> "Group":
        for status in ACTIVE:  # Those that wait go first, or each would start as the one before it stopped.
            for run in (run for run in self.runs if run.status == status):
                run._folder.request_stop()
        return self.wait()

    def panel(self) -> Any:
        from nbtrain.widgets.panel import ComparisonPanel

        return ComparisonPanel([run._folder for run in self.runs])

    def __repr__(self) -> str:
        counts = pd.Series([run.status if run._folder.exists() else "deleted" for run in self.runs]).value_counts()
        return f"<Group of {len(self.runs)} runs: {', '.join(f'{count} {status}' for status, count in counts.items())}>"


def _warn_of_different_rows(runs: list[Run]) -> None:
    for column, numbers in differing_sets([run._folder for run in runs]).items():
        firsts = [runs[numbers.index(number)].name for number in dict.fromkeys(numbers) if number]
        side, flag = ("evaluation", "--eval") if column == "eval_set" else ("test", "--test")
        say(
            f"Warning: {listing(firsts)} were scored on different {side} rows, so their figures cannot be compared. "
            f"The table's {column} shows which runs agree. Give all the same {flag} data, or use run.evaluate(data)."
        )


@checking_keywords
def compare(*runs: Run | str | os.PathLike[str]) -> Group:
    """Show runs side by side, given by name or as they are. In a notebook, this shows their panel."""
    given: list[Any] = list(runs[0]) if len(runs) == 1 and isinstance(runs[0], list | tuple | pd.Index) else list(runs)
    if not given:
        raise InputError("Name the runs to compare. nbtrain.runs() lists them.")
    group = Group(run if isinstance(run, Run) else functions.open_run(run) for run in given)
    _warn_of_different_rows([run for run in group.runs if run._folder.exists()])
    if notebook.is_present():
        notebook.show(group.panel())
    return group


class _Axes(OptionType):
    metavar, repeats = "NAME=A,B", True

    def convert(self, value: Any) -> dict[str, Any]:
        axes: dict[str, Any] = {}
        for part in value:
            name, equals, values = str(part).partition("=")
            if not isinstance(part, Mapping) and (not equals or name in axes):
                raise ValueError("takes each flag once, with its values, as in --over lr=1e-5,3e-5.")
            axes |= part if isinstance(part, Mapping) else {name.lstrip("-"): values.strip("[]").replace(", ", ",")}
        return axes

    def takes_variable(self, value: object) -> bool:
        return isinstance(value, Mapping)


OVER = Option("over", None, _Axes(), "A flag and the values to try. Repeat it for a grid.", "Run", (), False, False)


def sweepable(engine: str) -> str:
    if engine not in engine_names():
        raise InputError(f"Say what to sweep first: {listing(engine_names())}.{did_you_mean(engine, engine_names())}")
    return engine


def sweep(engine: Any, data: Any = None, *, over: Mapping[str, Iterable[Any]], **options: Any) -> Group:
    """Start a run for each combination of the values in `over`, as in over={"lr": [1e-5, 3e-5]}.

    `engine` is a name such as "finetune", or that function. The runs take turns, with or without a kernel.
    """
    chosen = get_engine(sweepable(str(getattr(engine, "__name__", engine))))
    flags = all_options(chosen)
    shared = convert_given(
        flags, with_config(flags, {"data": data, **options}, over if isinstance(over, Mapping) else ())
    )
    controls = Controls(**{name: shared.pop(name) for name in declared(Controls) if name in shared})
    if controls.check:
        raise InputError(f"--check looks at the data once. Use it with %{chosen.name} itself.")
    # Every setting is checked before any starts.
    settings = [shared | setting for setting in _grid(declared(chosen.options), over, shared)]
    try:
        checked = [functions.checked(chosen, setting, thorough=False) for setting in settings]
    except OtherEngine as other:
        steering = {name: getattr(controls, name) for name in declared(Controls)}
        return sweep(other.engine, over=over, **functions.handed_over(other, shared), **steering)
    chosen.require_packages(checked[0][0])
    runs, known, began, notes = [], 0, time.time(), dict[str, None]()
    for number, (setting, (resolved, findings)) in enumerate(zip(settings, checked, strict=True), 1):
        own_name = controls.name and f"{controls.name}-{number}"
        folder, _ = launch(
            chosen,
            resolved,
            setting,
            findings.choices,
            name=own_name,
            fresh=controls.fresh,
            origin=notebook.origin() | {"sweep": str(began)},
            takes_turns=True,
        )
        runs.append(Run(folder))
        notes |= dict.fromkeys(launch_notes(folder, findings))
        known += folder.record()["created"] < began
    for note in notes:
        say(note)
    if known:
        say(f"{known} of these {len(runs)} runs already existed, and were picked up. --fresh would start over.")
    group = Group(runs)
    if controls.panel and notebook.is_present():
        notebook.show(group.panel())
    return group.wait() if controls.wait else group


def _grid(
    declarations: Mapping[str, Any], over: Mapping[str, Iterable[Any]], shared: Mapping[str, Any]
) -> list[dict[str, Any]]:
    if not isinstance(over, Mapping) or not over:
        raise InputError('Say what to vary, as in --over lr=1e-5,3e-5, or in Python over={"lr": [1e-5, 3e-5]}.')
    axes: dict[str, list[Any]] = {}
    for word, given in over.items():
        option = find_option(declarations, word, as_flag=False)
        if option.name in shared or option.name in axes:
            raise InputError(f"{option.flag} is given twice, once in --over. Keep one.")
        if not option.identifies:
            raise InputError(f"{option.flag} says where a run goes and not what it trains, so it cannot be swept.")
        values = given.split(",") if isinstance(given, str) else list(given) if isinstance(given, Iterable) else [given]
        if not values:
            raise InputError(f"--over {word} has no values.")
        converted = [None if value is None else option.convert(value) for value in values]
        # Two frames have one name, and differ all the same.
        axes[option.name] = [
            value
            for place, value in enumerate(converted)
            if isinstance(value, Source) or value not in converted[:place]
        ]
    if (count := math.prod(map(len, axes.values()))) > _MOST_RUNS:
        raise InputError(f"This grid has {count:,} settings, and a sweep takes up to {_MOST_RUNS}. Vary less at once.")
    combinations = (zip(axes, values, strict=True) for values in itertools.product(*axes.values()))
    return [{name: value for name, value in pairs if value is not None} for pairs in combinations]
