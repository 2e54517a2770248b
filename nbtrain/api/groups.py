"""Several runs at once: comparing them, and sweeping over settings."""

import itertools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.api import functions, notebook
from nbtrain.api.difference import Difference, difference_of
from nbtrain.api.functions import Controls, all_options
from nbtrain.api.model import SavedModel
from nbtrain.api.notebook import wait_until_ended
from nbtrain.api.notices import launch_notes, share_trained_on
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
from nbtrain.kernels_support.execution.remote import departure
from nbtrain.kernels_support.store.comparison import (
    comparison_table,
    differing_sets,
    evaluation_rows,
    evaluation_sets,
    test_sets,
)
from nbtrain.kernels_support.store.folder import ACTIVE, resolved_options
from nbtrain.kernels_support.store.stored_options import restore
from nbtrain.training.evaluation import LOWER_IS_BETTER, is_lower_better, merit, own_is_lower_better
from nbtrain.training.options import RUN_PREFIX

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
        """Wait for all, and return the finished run with the best value of the metric that chose its checkpoint.

        Runs that share only their --test rows go by the figure on those.
        """
        results = [
            (run, *found) for run in self.wait().runs if run.status == "done" and (found := run._folder.headline())
        ]
        if not results:
            causes = [cause for run in self.runs if (cause := run._folder.state().get("cause"))]
            raise RunFailed(f"None of these runs finished with a result. {''.join(causes[:1])}".strip())
        if len(names := {name for _, name, _ in results}) > 1:
            raise InputError(f"These runs go by different metrics ({listing(sorted(names))}). Choose from .table.")
        if unfinished := [f"{run.name} ({run.status})" for run in self.runs if run.status != "done"]:
            say(f"Only finished runs count, which leaves out {listing(unfinished)}.")
        runs, name = [run for run, _, _ in results], results[0][1]
        _warn_of_different_rows(runs)
        sign = -1 if _is_low(name, runs[0].options) else 1
        values = [value for _, _, value in results]
        if _share_only_test(runs) and all(f"test_{name}" in run.metrics for run in runs):
            name = f"test_{name}"
            values = [run.metrics[name] for run in runs]
        ranked = sorted(zip(runs, values, strict=True), key=lambda pair: -merit("", sign * pair[1]))
        _tell_of_close_runs(ranked, name)
        return ranked[0][0]

    @property
    def difference(self) -> pd.DataFrame:
        """Return the second of two runs' figure less the first's, on the rows that both were scored on."""
        return self._difference.difference

    @property
    def changed(self) -> pd.DataFrame:
        """Return those of these rows that the second run has fixed or broken."""
        return self._difference.changed

    @cached_property
    def _difference(self) -> Difference:
        return _between(self.runs, None, None)

    def wait(self, timeout: float | None = None) -> "Group":
        """Wait until every run has ended. A failed one shows in the table, and raises nothing."""
        deadline = None if timeout is None else time.monotonic() + timeout
        for run in self.runs:
            try:
                wait_until_ended(run._folder, deadline and max(deadline - time.monotonic(), 0))
            except InputError:
                if run._folder.exists():  # One that has been deleted meanwhile has ended too.
                    raise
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
        counts = pd.Series([run.status for run in self.runs]).value_counts()
        return f"<Group of {len(self.runs)} runs: {', '.join(f'{count} {status}' for status, count in counts.items())}>"


def _is_low(name: str, options: Mapping[str, Any]) -> bool:
    if options.get("metric") and name == options.get("best_by"):
        return is_lower_better(name) or own_is_lower_better(name, options.get("lower_is_better"))
    return name.rpartition("_")[2] in LOWER_IS_BETTER or is_lower_better(name)


def _tell_of_close_runs(ranked: list[tuple[Run, float]], name: str) -> None:
    def margin(run: Run) -> float:
        metrics = run.metrics
        return float(metrics.get(f"{name}_high", 0) - metrics.get(f"{name}_low", 0)) / 2

    (best, value), others = ranked[0], ranked[1:]
    if tied := [run.name for run, other in others if other == value]:
        who = "All" if len(tied) == len(others) else listing([best.name, *tied])
        say(f"{who} have the same {name}, so this is simply the first. .table has their other figures.")
    elif close := [run.name for run, other in others if abs(value - other) < math.hypot(margin(best), margin(run))]:
        say(
            f"The lead of {best.name} over {listing(close)} is within noise, by the intervals of their {name}. "
            f"nbtrain.compare({close[0]!r}, {best.name!r}).difference pairs their rows, which tells more."
        )


def _share_only_test(runs: list[Run]) -> bool:
    folders = [run._folder for run in runs]
    return set(test_sets(folders)) == {1} and "eval_set" in differing_sets(folders)


def _warn_of_different_rows(runs: list[Run]) -> None:
    if _share_only_test(runs):
        say("These runs held out different rows and have the same --test rows, so go by their test_ figures.")
        return
    for column, numbers in differing_sets([run._folder for run in runs]).items():
        firsts = [runs[numbers.index(number)].name for number in dict.fromkeys(numbers) if number]
        side, flag = ("evaluation", "--eval") if column == "eval_set" else ("test", "--test")
        say(
            f"Warning: {listing(firsts)} were scored on different {side} rows, so their figures cannot be compared. "
            f"The table's {column} shows which runs agree. Give all the same {flag} data, or use compare with data=."
        )


@checking_keywords
def compare(*runs: Any, data: Any = None, by: str | None = None) -> Any:
    """Show runs side by side, given by name or as they are. In a notebook, this shows their panel.

    With labelled `data` or a column to slice it `by`, an old and a new model are compared row by row, and the result is
    their `Difference`. Either may then be an export.
    """
    given: list[Any] = list(runs[0]) if len(runs) == 1 and isinstance(runs[0], list | tuple | pd.Index) else list(runs)
    if not given:
        raise InputError("Name the runs to compare. nbtrain.runs() lists them.")
    result: Group | Difference
    if data is not None or by is not None:
        result = _between(list(map(_opened, given)), data, by)
    else:
        result = Group(run for run in map(_opened, given) if isinstance(run, Run))
        if len(result.runs) < len(given):
            raise InputError("An export holds no evaluation rows. Give compare labelled data, as data=.")
        _warn_of_different_rows([run for run in result.runs if run._folder.exists()])
    if notebook.is_present():
        notebook.show(result.panel())
    return result


def _opened(given: Any) -> Run | SavedModel:
    if isinstance(given, Run | SavedModel):
        return given
    is_export = Path(given).is_dir() and not Path(given, "run.json").exists()
    return functions.open_model(given) if is_export else functions.open_run(str(given).removeprefix(RUN_PREFIX))


def _between(models: Sequence[Run | SavedModel], data: Any, by: str | None) -> Difference:
    if len(models) != 2:
        raise InputError(f"Rows are compared between two models, the old and then the new, and this has {len(models)}.")
    old, new = models
    names = [model.name if isinstance(model, Run) else model._name for model in models]
    for run in (model for model in models if isinstance(model, Run) and data is not None):
        if share := share_trained_on(run.wait()._folder, data):
            say(f"Warning: {run.name} trained on about {share:.0%} of these rows, which flatters it.")
    rows = _shared_rows(models) if data is None else data
    return difference_of((old, new), (names[0], names[1]), rows, by, is_raw=data is not None)


def _shared_rows(models: Sequence[Run | SavedModel]) -> Any:
    """Return rows that neither run trained on: their test data, or else their evaluation rows."""
    folders = [model.wait()._folder for model in models if isinstance(model, Run)]
    if test_sets(folders) == [1, 1]:
        say("These are compared on their test rows.")
        return restore(models[1]._engine, folders[1], with_functions=False).test
    has_folds = any(resolved_options(folder).get("folds") for folder in folders)  # Its model trained on every row.
    if evaluation_sets(folders) == [1, 1] and not has_folds and (path := evaluation_rows(folders[1])):
        say("These are compared on their evaluation rows, which also chose their checkpoints and any thresholds.")
        return models[1]._engine.held_data(path.parent)
    raise InputError(
        "These models share no held-out rows. Give compare labelled data that neither trained on, as data=."
    )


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
    departure.forget_machines()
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
    runs, known, began, notes = [], 0, time.time(), dict[str, None]()
    for number, (setting, (resolved, findings)) in enumerate(zip(settings, checked, strict=True), 1):
        own_name = controls.name and f"{controls.name}-{number}"
        folder, _ = launch(
            chosen,
            resolved,
            setting,
            findings,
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
