"""The stages that train: a fold, and the final model with its verdict, tables and suspects."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd
from transformers import set_seed

from nbtrain.core.errors import counted
from nbtrain.core.files import link_file, new_folder, read_json, remove_folder, write_json
from nbtrain.data import snapshots
from nbtrain.data.findings import Findings
from nbtrain.engines.finetune import results
from nbtrain.engines.finetune.data import Prepared, first_look
from nbtrain.engines.finetune.doubts import write_suspects
from nbtrain.engines.finetune.model import head_of, open_head, save_head, starting_model
from nbtrain.engines.finetune.objective import FinetuneObjective
from nbtrain.engines.finetune.options import FinetuneOptions, workloads
from nbtrain.engines.finetune.results import FOLD_RESULT
from nbtrain.engines.finetune.tasks import saved_task
from nbtrain.engines.finetune.tasks.whole_text import WholeText
from nbtrain.models import loading
from nbtrain.models.fitting import fitted
from nbtrain.models.memory import Lengths
from nbtrain.models.tokenizers import length_limit, load_config, load_tokenizer
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics, Tally, choose_metric, metrics_of, own_metrics
from nbtrain.training.fit import fit
from nbtrain.training.loop import Outcome
from nbtrain.training.ranks import join
from nbtrain.training.reporter import panel_table, plain
from nbtrain.training.results import FOLD, PREDICTIONS, TALLY, adopt, load_tally, record_split
from nbtrain.training.stage import judge, resolve, resumed_model
from nbtrain.training.verdict import Baseline

_RECIPE = ("epochs", "max_steps", "max_time", "lr", "batch_size", "grad_accum")


def train(options: FinetuneOptions, split: Prepared | None, context: Context) -> Metrics:
    """Train a fold or the final model. `split` is None for a corpus."""
    if (context.folder / FOLD_RESULT).exists():
        return {}
    assert options.model
    device, findings = join(context, even_alone=bool(options.deepspeed)), Findings()
    is_fold = context.folder.name.startswith(FOLD)
    if split and is_fold:
        split = split.of_fold(int(context.folder.name.removeprefix(FOLD)) - 1)
    is_held, resumed, trust = options.holds_out or is_fold, resumed_model(context), options.trust_remote_code
    config = load_config(str(resumed or options.model), trust)
    tokenizer = load_tokenizer(
        str(resumed or options.tokenizer or options.model), trust, **options.kind.tokenizer_settings
    )
    task, first = first_look(options, split)
    task = (resumed and saved_task(resumed)) or task.fitted_to_model(options, length_limit(config, tokenizer), findings)
    head = head_of(task, tokenizer)
    head.configure(config)
    head.label_smoothing = options.label_smoothing or options.tuning.label_smoothing

    examples, held = head.training_examples(split, is_held, options, context, findings)
    head.take_options(examples, options, context, findings)
    findings.marked = head.task.examples(tokenizer, first)
    context.report.findings(findings)
    evaluated = held.frame if is_held else examples.frame if options.folds else held.frame[:0]
    sizes = record_split(context, len(examples.frame) or len(examples.tokens.lengths), evaluated)
    if task.streams:
        sizes["train_tokens"] = int(examples.tokens.lengths.sum(dtype=np.int64))

    needs = partial(workloads, eval_rows=len(held.tokens.lengths))
    options = fitted(needs, options, Lengths(int(examples.tokens.lengths.max())), context, device)
    context.report.progress("Loading the model")
    set_seed(options.seed)
    use = loading.Use.training(options, context, device)
    if resumed:
        head.attach(loading.load_model(head.auto_class, str(resumed), config, trust, use, keep_adapter=True))
    else:
        head.attach(starting_model(head, examples, config, options, use, context.report))
    metrics = task.deciding_metrics(options, split.train if split else None) or task.metrics
    best_by = choose_metric(options.best_by, metrics, options.metric)
    options = resolve(options, context, best_by=best_by, lr=options.lr or head.default_lr(config, options))
    context.record_choices({head.length_option: task.max_length})

    objective = FinetuneObjective(head, examples, held, options, context, is_held=is_held)
    outcome = fit(objective, options, context, device)
    if not context.is_main:
        return {}
    if is_fold:
        _keep_fold(objective, outcome, options)
        return {}
    adopt(outcome.best, context.folder)
    if head.is_rescaled_when_opened and not options.lora:
        finished = open_head(str(outcome.best.path / "models" / "model"), "cpu", trust)
        with new_folder(context.folder / "models" / "model") as folder:
            save_head(finished, folder)
    return _judged(objective, outcome, split, options) | sizes | {"best_step": outcome.best.step}


def _keep_fold(objective: FinetuneObjective, outcome: Outcome, options: FinetuneOptions) -> None:
    """Keep a fold's predictions and figures. Its model is not needed, and goes."""
    context = objective.context
    for name in (PREDICTIONS, TALLY):
        (context.folder / name).unlink(missing_ok=True)
        link_file(outcome.best.path / name, context.folder / name)
    result = {
        "metrics": outcome.metrics,
        "baseline": {one.name: (one.value, one.words) for one in objective.baselines(outcome.before)},
        "rows": len(objective.held.frame),
        "recipe": {name: getattr(options, name) for name in _RECIPE},
    }
    write_json(context.folder / FOLD_RESULT, plain(result))
    for store in (context.checkpoints, context.snapshots):
        remove_folder(store.folder)


def _judged(
    objective: FinetuneObjective, outcome: Outcome, split: Prepared | None, options: FinetuneOptions
) -> Metrics:
    """Judge the final model, which the stage's folder already has, and find the suspects."""
    head, context, model = objective.head, objective.context, objective.context.folder / "models" / "model"
    head.task = saved_task(model) or head.task
    metrics, baselines, tally, doubted = outcome.metrics, list[Baseline](), Tally(), {}
    if options.folds:
        assert split
        metrics, baselines, tally = _pool_folds(objective, split, options)
        head.task.save(model)
        doubted["out of fold"] = split.positions[0], tally
    elif options.holds_out:
        baselines, tally = objective.baselines(outcome.before), load_tally(outcome.best.path)
    if split and objective.doubts:
        doubted["in training"] = split.positions[0], objective.doubts.tally()
        if tally and len(split.positions[1]):
            doubted["held out"] = split.positions[1], tally
    if (
        split
        and isinstance(head.task, WholeText)
        and (count := write_suspects(head.task, split, doubted, context.folder))
    ):
        context.report.note(f"The labels of {counted(count, 'row')} are in doubt: see the Review tab, or run.suspects.")
    if not options.holds_out and not options.folds:
        text = f"Nothing was held out, so the model has no evaluation{head.task.untuned}."
        context.report.verdict(f"{text} With --folds it would." if split else text, good=None)
        return metrics
    if tally:
        with context.report.view("Results"):
            context.report.results(head.task.result_tables(tally, context))
    return judge(objective, metrics, tally, baselines, context, also=[options.best_by])


def _pool_folds(
    objective: FinetuneObjective, split: Prepared, options: FinetuneOptions
) -> tuple[Metrics, list[Baseline], Tally]:
    """Score all out-of-fold predictions together, and give the final model the calibration or thresholds that suit them."""
    assert options.folds and split.folds is not None
    head, context = objective.head, objective.context
    folders = [context.stage_folder(f"{FOLD}{number + 1}") for number in range(options.folds)]
    stored = [read_json(folder / FOLD_RESULT) for folder in folders]
    order = np.argsort(np.argsort(split.folds, kind="stable"))
    tallies = list(map(load_tally, folders))
    tally = {name: np.concatenate([part[name] for part in tallies])[order] for name in tallies[0]}
    untuned, head.task = head.task, head.task.tuned(tally)
    if head.task is untuned:
        predictions = pd.concat([snapshots.load(folder / PREDICTIONS) for folder in folders]).iloc[order]
    else:
        predictions = head.predictions(objective.train, tally)
    snapshots.save(predictions.assign(fold=split.folds + 1), context.folder / PREDICTIONS)

    table, sizes = results.folds(folders).astype(float), np.bincount(split.folds)
    metrics = metrics_of(head.task.measures, tally)
    metrics |= own_metrics(options.metric, Evaluation(metrics, predictions))
    metrics |= {f"{name}_std": float(table[name].std()) for name in table.drop(columns="rows")}
    baselines = []
    for name, (_, words) in stored[0]["baseline"].items():
        mean = np.average([np.float64(one["baseline"][name][0]) for one in stored], weights=sizes)
        baselines.append(Baseline(head.task.headline, float(mean), words, is_untrained=name.endswith("_before")))
    context.report.results([panel_table("Folds", table.reset_index())])
    if changed := [name for name in _RECIPE if any(one["recipe"][name] != getattr(options, name) for one in stored)]:
        context.report.warning(
            f"The metrics come from folds that trained with another {changed[0]} than the final model. "
            "For ones that fit it, put the new value in the line and run that."
        )
    return metrics, baselines, tally
