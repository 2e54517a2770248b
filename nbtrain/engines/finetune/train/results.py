"""What a stage leaves once it has trained: metrics with their intervals, a verdict, tables and suspects."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import counted
from nbtrain.core.files import link_file, read_json, remove_folder, write_json
from nbtrain.data import snapshots
from nbtrain.engines.base import Metrics
from nbtrain.engines.finetune import attributes, class_tables, decisions
from nbtrain.engines.finetune.data.rows import Split
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.engines.finetune.model.task import Task
from nbtrain.engines.finetune.options import CORPUS_TASKS, WHOLE_TEXT_TASKS, FinetuneOptions
from nbtrain.engines.finetune.scores import TALLY, Tally, intervals_of, load_tally, metrics_of
from nbtrain.engines.finetune.train.doubts import write_suspects
from nbtrain.engines.finetune.train.objective import FinetuneObjective
from nbtrain.training import intervals
from nbtrain.training.context import Context
from nbtrain.training.loop import Outcome
from nbtrain.training.own_metrics import own_metrics
from nbtrain.training.progress import Evaluation, beats_baseline
from nbtrain.training.reporter import panel_table, plain
from nbtrain.training.results import PREDICTIONS

Baseline = dict[str, tuple[float, str]]
_UNTUNED = dict.fromkeys(("classify", "qa"), " or calibration") | {"multilabel": " or tuned thresholds"}
_RECIPE = ("epochs", "max_steps", "max_time", "lr", "batch_size", "grad_accum")


def keep_fold(objective: FinetuneObjective, outcome: Outcome, options: FinetuneOptions) -> None:
    """Only its predictions are needed, so its model goes."""
    context, held = objective.context, objective.held
    for name in (PREDICTIONS, TALLY):
        (context.folder / name).unlink(missing_ok=True)
        link_file(outcome.best.path / name, context.folder / name)
    result = {
        "metrics": outcome.metrics,
        "baseline": objective.task.baseline(objective.train, held, outcome.before),
        "rows": len(held.frame),
        "recipe": {name: getattr(options, name) for name in _RECIPE},
    }
    write_json(context.folder / attributes.FOLD_RESULT, plain(result))
    for store in (context.checkpoints, context.snapshots):
        remove_folder(store.folder)


def conclude(objective: FinetuneObjective, outcome: Outcome, split: Split | None, options: FinetuneOptions) -> Metrics:
    """For the train stage, whose folder already has the best checkpoint's model and predictions."""
    task, context, model = objective.task, objective.context, objective.context.folder / "models" / "model"
    task.spec = Spec.load(model) or task.spec
    metrics, tally, judged, where = outcome.metrics, load_tally(outcome.best.path), {}, ""
    if options.folds:
        assert split
        metrics, baseline, tally = _pool_folds(objective, split, options)
        task.spec.save(model)
        judged["out of fold"] = split.positions[0], tally
        spread = intervals.shown(metrics.get(f"{task.headline}_std"))
        where = f" out of fold, with a standard deviation of {spread} over {options.folds} folds"
    elif options.holds_out:
        baseline = task.baseline(objective.train, objective.held, outcome.before)
    if split and objective.doubts:
        judged["in training"] = split.positions[0], objective.doubts.tally()
        judged |= {"held out": (split.positions[1], tally)} if tally and len(split.positions[1]) else {}
    if (
        split
        and task.spec.task in WHOLE_TEXT_TASKS
        and (count := write_suspects(task.spec, split, judged, context.folder))
    ):
        context.report.note(f"The labels of {counted(count, 'row')} are in doubt: see the Review tab, or run.suspects.")
    if not options.holds_out and not options.folds:
        text = f"Nothing was held out, so the model has no evaluation{_UNTUNED.get(task.spec.task, '')}."
        context.report.verdict(text + " With --folds it would." * bool(split), good=None)
        return metrics
    rows = len(objective.train.frame if options.folds else objective.held.frame)
    metrics = metrics | {name: value for name, (value, _) in baseline.items()}
    if tally:
        metrics |= intervals_of(task.spec, tally, task.headline, options.best_by)
        with context.report.view("Results"):
            _report_tables(task, tally, context)
    unit = "block" if task.spec.task in CORPUS_TASKS and not task.spec.line_by_line else "row"
    rivals = [f"{words} {intervals.shown(value)}" for value, words in baseline.values()]
    context.report.verdict(
        "; ".join([intervals.stated(metrics, task.headline, rows, unit) + where, *rivals]), good=beats_baseline(metrics)
    )
    return metrics


def _pool_folds(
    objective: FinetuneObjective, split: Split, options: FinetuneOptions
) -> tuple[Metrics, Baseline, Tally]:
    """The final model gets the calibration or the thresholds that suit all out-of-fold predictions."""
    assert options.folds and split.folds is not None
    task, context = objective.task, objective.context
    folders = [context.stage_folder(f"{attributes.FOLD}{number + 1}") for number in range(options.folds)]
    results = [read_json(folder / attributes.FOLD_RESULT) for folder in folders]
    order = np.argsort(np.argsort(split.folds, kind="stable"))
    tallies = [load_tally(folder) or {} for folder in folders]
    tally = {name: np.concatenate([part[name] for part in tallies])[order] for name in tallies[0]}
    untuned, task.spec = task.spec, decisions.tuned(task.spec, tally)
    predictions = (
        _saved_predictions(folders, order) if task.spec is untuned else task.predictions(objective.train, tally)
    )
    snapshots.save(predictions.assign(fold=split.folds + 1), context.folder / PREDICTIONS)

    table, sizes = attributes.folds(folders).astype(float), np.bincount(split.folds)
    each = table.drop(columns="rows")
    metrics = metrics_of(task.spec, tally)
    metrics |= own_metrics(options.metric, Evaluation(metrics, predictions))
    metrics |= {f"{name}_std": float(each[name].std()) for name in each}
    baseline = {
        name: (float(np.average([np.float64(result["baseline"][name][0]) for result in results], weights=sizes)), words)
        for name, (_, words) in results[0]["baseline"].items()
    }
    context.report.results([panel_table("Folds", table.reset_index())])
    if changed := [name for name in _RECIPE if any(one["recipe"][name] != getattr(options, name) for one in results)]:
        context.report.warning(
            f"The metrics come from folds that trained with another {changed[0]} than the final model. "
            "For ones that fit it, put the new value in the line and run that."
        )
    return metrics, baseline, tally


def _saved_predictions(folders: list[Path], order: np.ndarray) -> pd.DataFrame:
    return pd.concat([snapshots.load(folder / PREDICTIONS) for folder in folders]).iloc[order]


def _report_tables(task: Task, tally: Tally, context: Context) -> None:
    spec, tables = task.spec, list[dict[str, Any]]()
    if spec.task in ("classify", "qa"):
        curve = decisions.coverage_curve(*decisions.confidence_and_success(spec, tally))
        tables.append(panel_table("Accuracy against the share answered", curve, "coverage"))
    if spec.task == "classify":
        tables.append(class_tables.confusion(spec, tally, context.report))
    if spec.task in ("classify", "multilabel"):
        table = class_tables.by_class(spec, tally)
        snapshots.save(table, context.folder / attributes.BY_CLASS)
        tables.append(class_tables.weakest(table))
    context.report.results(tables)
