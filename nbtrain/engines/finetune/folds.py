"""What is kept of a fold, and how all folds' predictions become the figures of the final model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.files import link_file, read_json, remove_folder, write_json
from nbtrain.data import snapshots
from nbtrain.engines.finetune import results
from nbtrain.engines.finetune.data import Prepared
from nbtrain.engines.finetune.heads.base import Examples, Head
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.results import FOLD_RESULT, UNTUNED
from nbtrain.engines.finetune.tasks.base import Task
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics, Tally, merit, metrics_of, own_metrics
from nbtrain.training.loop import Outcome
from nbtrain.training.reporter import panel_table, plain
from nbtrain.training.results import BEFORE, FOLD, PREDICTIONS, TALLY, load_tally, read_tally, save_tally
from nbtrain.training.verdict import Baseline

_RECIPE = ("epochs", "max_steps", "max_time", "lr", "batch_size", "grad_accum")


def keep_fold(outcome: Outcome, rivals: list[Baseline], rows: int, options: FinetuneOptions, context: Context) -> None:
    """Keep a fold's predictions and figures. Its model is not needed, and goes."""
    for name in (PREDICTIONS, TALLY):
        (context.folder / name).unlink(missing_ok=True)
        link_file(outcome.best.path / name, context.folder / name)
    baselines: dict[str, Baseline] = {}
    for one in rivals:
        name = f"{one.name}_{len(baselines)}" if one.name in baselines else one.name
        baselines[name] = one
        if one.tally:
            save_tally(one.tally, context.folder / f"{name}.npz")
    result = {
        "metrics": outcome.metrics,
        "before": outcome.before,
        "baseline": {name: (one.value, one.words) for name, one in baselines.items()},
        "rows": rows,
        "recipe": {name: getattr(options, name) for name in _RECIPE},
    }
    write_json(context.folder / FOLD_RESULT, plain(result))
    for store in (context.checkpoints, context.snapshots):
        remove_folder(store.folder)


@dataclass
class Folds:
    split: Prepared
    options: FinetuneOptions
    """As the line has them, before any stage has settled more."""
    context: Context

    def tuning_helps(self, task: Task) -> bool:
        """Say whether the folds' models were better after tuning than their fitted heads were before it."""
        if not all((folder / BEFORE).exists() for folder in self._folders):
            return True
        name = self.options.best_by if self.options.best_by in task.measures else task.headline
        merits = []
        for part in ("", BEFORE):
            metrics = metrics_of(task.measures, task.cross_fitted(self._tally(part), self.split.train))
            merits.append([merit(one, metrics.get(one)) for one in (str(name), "loss")])
        return merits[0] >= merits[1]

    def pooled(self, head: Head, train: Examples) -> tuple[Metrics, list[Baseline], Tally]:
        """Score all out-of-fold predictions together, and fit the final model's thresholds or calibration to them."""
        assert self.split.folds is not None
        context, part = self.context, BEFORE if (self.context.folder / UNTUNED).exists() else ""
        tally = self._tally(part)
        untuned, head.task = head.task, head.task.tuned(tally)
        tally = head.task.cross_fitted(tally, self.split.train)
        if head.task is untuned:
            each = [snapshots.load(folder / part / PREDICTIONS) for folder in self._folders]
            predictions = pd.concat(each).iloc[self._order]
        else:
            predictions = head.predictions(train, tally)
        snapshots.save(predictions.assign(fold=self.split.folds + 1), context.folder / PREDICTIONS)

        table = results.folds([*self._folders, context.folder]).astype(float)
        metrics = metrics_of(head.task.measures, tally)
        metrics |= own_metrics(self.options.metric, Evaluation(metrics, predictions))
        metrics |= {f"{name}_std": round(float(table[name].std()), 12) for name in table.drop(columns="rows")}
        context.report.results([panel_table("Folds", table.reset_index())])
        stored = [read_json(folder / FOLD_RESULT) for folder in self._folders]
        if changed := [one for one in _RECIPE if any(_differs(own, one, self.options) for own in stored)]:
            context.report.warning(
                f"The metrics come from folds that trained with another {changed[0]} than the final model. "
                "For ones that fit it, put the new value in the line and run that."
            )
        return metrics, self._baselines(head.task, stored), tally

    def _baselines(self, task: Task, stored: list[Any]) -> list[Baseline]:
        baselines = []
        for name, (_, words) in stored[0]["baseline"].items():
            if not all(name in one["baseline"] for one in stored):
                continue
            paths = [folder / f"{name}.npz" for folder in self._folders]
            if all(path.exists() for path in paths):
                baseline = Baseline.of(task.measures, task.headline, self._joined(list(map(read_tally, paths))), words)
            else:
                values, sizes = zip(
                    *((np.float64(one["baseline"][name][0]), one["rows"]) for one in stored), strict=True
                )
                baseline = Baseline(task.headline, float(np.average(values, weights=sizes)), words)
            baselines.append(replace(baseline, is_untrained=name.endswith("_before")))
        return baselines

    @property
    def _folders(self) -> list[Path]:
        return [self.context.stage_folder(f"{FOLD}{number + 1}") for number in range(self.options.folds or 0)]

    @property
    def _order(self) -> np.ndarray:
        assert self.split.folds is not None
        return np.argsort(np.argsort(self.split.folds, kind="stable"))

    def _tally(self, part: str) -> Tally:
        return self._joined([load_tally(folder / part) for folder in self._folders])

    def _joined(self, tallies: list[Tally]) -> Tally:
        names = [name for name in tallies[0] if all(name in part for part in tallies)]
        return {name: np.concatenate([part[name] for part in tallies])[self._order] for name in names}


def _differs(stored: dict[str, Any], name: str, options: FinetuneOptions) -> bool:
    """A rate that the line leaves open is each stage's to choose."""
    value = getattr(options, name)
    return bool(stored["recipe"][name] != value and not (name == "lr" and value is None))
