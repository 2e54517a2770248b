"""The stages that train, which are the folds and the final model, with their objective, views, verdict and suspects."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import set_seed

from nbtrain.core.errors import counted
from nbtrain.core.files import new_folder
from nbtrain.core.text import shortened
from nbtrain.data import snapshots
from nbtrain.data.findings import Findings
from nbtrain.data.sources import Source
from nbtrain.data.split import sample_positions
from nbtrain.engines.finetune.data import Prepared, first_look
from nbtrain.engines.finetune.doubts import TrainingDoubts, in_whole_data, write_suspects
from nbtrain.engines.finetune.folds import Folds, keep_fold
from nbtrain.engines.finetune.heads.base import Examples, Head
from nbtrain.engines.finetune.heads.whole_text import WholeTextHead
from nbtrain.engines.finetune.model import head_of, open_head, save_head, starting_model
from nbtrain.engines.finetune.options import FinetuneOptions, workloads
from nbtrain.engines.finetune.probe import Probe, starts_from_vectors
from nbtrain.engines.finetune.recipe import MANY_ROWS, student_epochs
from nbtrain.engines.finetune.results import FOLD_RESULT, UNTUNED
from nbtrain.engines.finetune.student import StudentHead, trade_of
from nbtrain.engines.finetune.tasks import saved_task
from nbtrain.engines.finetune.tasks.whole_text import WholeText
from nbtrain.models import loading
from nbtrain.models.attention import affords_views
from nbtrain.models.fitting import fitted
from nbtrain.models.mean_pooling import drop_mean_pooling, fix_mean_pooling, has_mean_pooling
from nbtrain.models.memory import Lengths
from nbtrain.models.tokenizers import load_config
from nbtrain.training import evaluation
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Measures, Metrics, Tally, choose_metric
from nbtrain.training.fit import fit
from nbtrain.training.layout import Batch
from nbtrain.training.loop import Outcome
from nbtrain.training.objective import Objective
from nbtrain.training.progress import LATEST, SAMPLE_LOSS
from nbtrain.training.ranks import join, map_rows
from nbtrain.training.reporter import Reporter, project
from nbtrain.training.results import FOLD, PREDICTIONS, adopt, load_tally, record_split
from nbtrain.training.stage import Judged, judge, resolve, resumed_model, with_untrained_tally
from nbtrain.training.verdict import Baseline, Headline

_FITTED_HEAD_LR, _MOST_MAPPED = 1e-3, 10_000


class FinetuneObjective(Objective, Judged):
    def __init__(
        self, head: Head, train: Examples, held: Examples, options: FinetuneOptions, context: Context, *, is_held: bool
    ) -> None:
        """Unless `is_held`, the `held` rows are a few training rows, which only feed the views."""
        assert options.best_by and options.lr
        self.head, self.train, self.held, self.context, self.seed = head, train, held, context, options.seed
        self.model, self.lengths, self._is_held = head.network, head.lengths(train), is_held
        # A fold's rows must not choose the model that predicts them.
        self.best_by = options.best_by if options.holds_out else LATEST
        self.eval_rows, self._longest = len(held.tokens.lengths), int(self.lengths.max())
        self.evaluation_effort = head.evaluation_effort
        self.fast_paths = frozenset(head.fast_paths)
        if forgetting := head.watch_forgetting(options, context):
            self.forgetting, self._longest = forgetting, max(self._longest, forgetting.longest)
        # The first may read the device, and the others have too many shapes.
        if options.loss or options.replay or not head.task.splits:
            self.fast_paths -= {"graphs"}
        self.splits = head.task.splits
        if options.head_lr:
            self.lr_groups = ((head.fitted_weights(), options.head_lr / options.lr),)
        self.doubts: TrainingDoubts | None = None
        if isinstance(head, WholeTextHead) and not (options.folds or options.teacher):
            self.doubts = TrainingDoubts(len(self.lengths), context)
            head.on_doubt = self.doubts.add
        self._has_own_metric, self._folds = bool(options.metric), options.folds
        if options.folds:
            self.further, self.more_rows = None, "You could label more rows"
        elif not (head.task.streams or options.split_by or isinstance(options.eval, Source)):
            self.more_rows = "--folds 5 would evaluate every row"

    def batch(self, rows: np.ndarray, step: int) -> tuple[Batch, float]:
        return self.head.training_batch(self.train, rows, (self.seed, step + 1), self.layout, self._longest)

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.head.summed_loss(model, batch)

    def metrics(self) -> dict[str, float]:
        if self.doubts:
            self.doubts.collect()
        return {}

    def evaluate(self, step: int) -> Evaluation:
        head, held = self.head, self.held
        outputs = map_rows(head.inference_batches(held), lambda rows: head.infer(held, rows), self.context)
        scored = head.evaluate_outputs(held, outputs, tune=self._is_held)
        if np.isfinite(scored.metrics["loss"]):
            self._show(step, outputs, scored)
        if not self._is_held:
            assert scored.predictions is not None
            return Evaluation({SAMPLE_LOSS: scored.metrics["loss"]}, pd.DataFrame(columns=scored.predictions.columns))
        if self._has_own_metric:
            scored.compared = head.compared(held, partial(map_rows, head.inference_batches(held), context=self.context))
        return scored

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        save_head(self.head, models / "model", weights)

    def save_for_resume(self, folder: Path) -> None:
        if self.doubts:
            self.doubts.save(folder)

    @property
    def measures(self) -> Measures:
        return self.head.task.measures

    def headlines(self, metrics: Metrics) -> list[Headline]:
        task = self.head.task
        if self._is_held:
            return [Headline(task.headline, len(self.held.frame), task.unit)]
        spread = evaluation.shown(metrics.get(f"{task.headline}_std"))
        remark = f" out of fold, with a standard deviation of {spread} over {self._folds} folds"
        return [Headline(task.headline, len(self.train.frame), remark=remark)]

    def baselines(self, before: Metrics) -> list[Baseline]:
        return self.head.baseline(self.train, self.held, before)

    def caveat(self, metrics: Metrics) -> str:
        return self.forgetting.caveat(metrics) if self.forgetting else trade_of(metrics)

    def show_pooled(self, step: int, scored: Evaluation, *, may_run: bool) -> None:
        """Show every row as its fold scored it and, if one rank `may_run` the final model, on its map."""
        head, rows, report = self.head, self.train, self.context.report
        if not head.shows_texts:
            with report.view("Samples"):
                tables = head.sample_tables(rows, scored, report)
                report.samples(
                    step, [one | {"title": f"{one['title']}, out of fold"} for one in tables], by_others=True
                )
        if (
            may_run
            and isinstance(head, WholeTextHead)
            and len(rows.frame) <= _MOST_MAPPED
            and (colours := head.map_colours(rows))
        ):
            with report.view("Embeddings"), torch.no_grad():
                self.model.eval()
                vectors = head.vectors(rows, head.run_alone(rows, head.infer))
                _report_map(head, rows, step, report, self.seed, {}, colours, vectors)

    def _show(self, step: int, outputs: list[Any], scored: Evaluation) -> None:
        head, held, report = self.head, self.held, self.context.report
        if head.shows_texts and not affords_views(self.model, report, step):
            return
        if self._is_held or head.shows_texts:
            with report.view("Samples"):
                report.samples(step, head.sample_tables(held, scored, report))
        with report.view("Attention"):
            if examples := list(filter(None, head.attention(held, outputs))):
                report.attention(step, examples)
        if self._is_held and self.context.is_main and (colours := head.map_colours(held)):
            with report.view("Embeddings"):
                _report_map(head, held, step, report, self.seed, self.state, colours, head.vectors(held, outputs))


def _report_map(
    head: Head,
    held: Examples,
    step: int,
    report: Reporter,
    seed: int,
    state: dict[str, Any],
    colours: dict[str, Any],
    vectors: list[np.ndarray],
) -> None:
    """Show the embedding view. `state` keeps the last places, so that the map moves little between evaluations."""
    rows = sample_positions(len(vectors), head.task.most_shown, seed)
    if "points" not in state:
        shown = held.frame.iloc[rows]
        texts = [shortened(" | ".join(cells), 160) for cells in head.task.shown_inputs(shown, 160)]
        points = {"rows": rows, "texts": texts, "images": head.task.thumbnails(shown, 72)}
        state["points"] = report.document(points | colours | {"values": colours["values"][rows]})
    previous = state.get("places")
    places = project(np.stack([vectors[row] for row in rows]), previous and np.array(previous))
    state["places"] = places.round(2).tolist()
    report.embeddings(step, state["points"], places)


def train(options: FinetuneOptions, split: Prepared | None, context: Context) -> Metrics:
    """Train a fold or the final model. `split` is None for a corpus."""
    if (context.folder / FOLD_RESULT).exists():
        return {}
    device, findings, given = join(context, even_alone=bool(options.deepspeed)), Findings(), options
    is_fold, resumed = context.folder.name.startswith(FOLD), resumed_model(context)
    if options.folds and options.max_time:
        options = replace(options, max_time=options.max_time / (options.folds + 1))
    fold = int(context.folder.name.removeprefix(FOLD)) - 1 if is_fold else None
    probe = None
    if split and not resumed and starts_from_vectors(options):
        is_trained = np.ones(len(split.train), dtype=bool) if fold is None else np.asarray(split.folds != fold)
        probe = Probe(split.task, split.train, is_trained, options, context, device)
        if options.rival_model:
            options = resolve(options, context, model=probe.better_encoder())
    split = split.of_fold(fold) if split and fold is not None else split
    is_held, trust = options.holds_out or is_fold, options.trust_remote_code
    config = load_config(str(resumed or options.model), trust)
    tokenizer = options.kind.load_processor(str(resumed or options.tokenizer or options.model), trust)
    task, first = first_look(options, split)
    task = (resumed and saved_task(resumed)) or task.fitted_to_model(
        options, task.length_limit(config, tokenizer), findings
    )
    head = StudentHead(task, tokenizer) if options.teacher else head_of(task, tokenizer)
    head.configure(config)
    if not isinstance(task, WholeText):
        drop_mean_pooling(config)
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
    starts_fitted = _attach_model(head, examples, config, probe, options, context, device)
    metrics = task.deciding_metrics(options, split.train if split else None) or task.metrics
    best_by, lr = choose_metric(options.best_by, metrics, options.metric), head.default_lr(head.model.config, options)
    options = resolve(options, context, best_by=best_by, lr=options.lr or lr)
    # Such layers read short vectors, and so need large weights.
    if has_mean_pooling(head.model.config) or options.features:
        options = resolve(options, context, head_lr=options.head_lr or _FITTED_HEAD_LR)
    if options.teacher and not (options.epochs or options.max_steps):
        options = resolve(options, context, epochs=student_epochs(len(examples.frame), options))
    if head.length_option:
        context.record_choices({head.length_option: task.max_length})

    objective = FinetuneObjective(head, examples, held, options, context, is_held=is_held)
    folds = Folds(split, given, context) if split and options.folds and not is_fold else None
    objective.starts_fitted = starts_fitted
    objective.is_finished = options.is_frozen or bool(starts_fitted and folds and not folds.tuning_helps(head.task))
    (context.folder / UNTUNED).unlink(missing_ok=True)
    if objective.is_finished:
        (context.folder / UNTUNED).touch()
    outcome = fit(objective, options, context, device)
    if not context.is_main:
        return {}
    if is_fold:
        baselines = with_untrained_tally(objective.baselines(outcome.before), objective.measures, context.folder)
        keep_fold(outcome, baselines, len(held.frame), replace(options, max_time=given.max_time), context)
        return {}
    adopt(outcome.best, context.folder)
    if options.is_frozen:
        context.report.note("The encoder is frozen, and only its output layer is fitted. --epochs 5 would tune all.")
    elif not outcome.best.step:
        context.report.note("Tuning did not help, so the model is the one from before its first step.")
    if head.is_rescaled_when_opened and not options.lora:
        finished = open_head(str(outcome.best.path / "models" / "model"), "cpu", trust)
        with new_folder(context.folder / "models" / "model") as folder:
            save_head(finished, folder)
    return _judged(objective, outcome, split, folds, options) | sizes | {"best_step": outcome.best.step}


def _attach_model(
    head: Head,
    train: Examples,
    config: Any,
    probe: Probe | None,
    options: FinetuneOptions,
    context: Context,
    device: torch.device,
) -> bool:
    """Give the head its model, and say whether that is of use before its first step."""
    context.report.progress("Loading the model")
    set_seed(options.seed)
    use, trust, is_fitted = loading.Use.training(options, context, device), options.trust_remote_code, False
    if resumed := resumed_model(context):
        head.attach(loading.load_model(head.auto_class, str(resumed), config, trust, use, keep_adapter=True))
        head.load_weights(resumed)
    else:
        head.attach(starting_model(head, train, config, options, use, context.report))
        found = probe.fit(head, train, str(options.model)) if probe and isinstance(head, WholeTextHead) else None
        is_plain = not (options.lora or options.from_scratch or options.deepspeed)
        is_fitted = bool(probe) or (is_plain and head.fit_output_layer(train, context))
        head.fit_to_vectors(train, found, options, context)
        is_fitted = is_fitted or (not options.from_scratch and head.is_trained_already(options))
    if has_mean_pooling(head.model.config) and not options.lora:
        fix_mean_pooling(head.model)
        # Few rows would move few words, and set those apart from their unseen neighbours.
        head.model.get_input_embeddings().requires_grad_(len(train.frame) >= MANY_ROWS)
    return is_fitted


def _judged(
    objective: FinetuneObjective,
    outcome: Outcome,
    split: Prepared | None,
    folds: Folds | None,
    options: FinetuneOptions,
) -> Metrics:
    """Judge the final model, which the stage's folder already has, and find the suspects."""
    head, context, model = objective.head, objective.context, objective.context.folder / "models" / "model"
    head.task = saved_task(model) or head.task
    metrics, baselines, tally, doubted = outcome.metrics, list[Baseline](), Tally(), {}
    if folds:
        assert split
        metrics, baselines, tally = folds.pooled(head, objective.train)
        head.task.save(model)
        pooled = Evaluation(metrics, snapshots.load(context.folder / PREDICTIONS), own_tally=tally)
        objective.show_pooled(outcome.best.step, pooled, may_run=not options.deepspeed)
        doubted["out of fold"] = split.positions[0], tally
    elif options.holds_out:
        baselines, tally = objective.baselines(outcome.before), load_tally(outcome.best.path)
        if isinstance(head, StudentHead):
            metrics = metrics | head.against_teacher(objective.held, tally, model, options, context)
    if split and objective.doubts:
        doubted["in training"] = split.positions[0], objective.doubts.tally()
        if tally and len(split.positions[1]):
            doubted["held out"] = split.positions[1], tally
    is_behind = False
    if options.holds_out or options.folds:
        if tally:
            with context.report.view("Results"):
                context.report.results(head.task.result_tables(tally, context, split.units if split else None))
        objective.units = split.units if split else None
        judgement = judge(objective, metrics, tally, baselines, context, also=[options.best_by])
        metrics, is_behind = judgement.metrics, any(one.is_behind for one in judgement.comparisons)
    else:
        text = f"Nothing was held out, so the model has no evaluation{head.task.untuned}."
        more = "With --folds it would" if split else objective.caveat(metrics)
        context.report.verdict(f"{text} {more}." if more else text, good=None)
    if split and isinstance(head.task, WholeText):
        if options.data.part:
            split, doubted = in_whole_data(split, doubted, options)
        if count := write_suspects(head.task, split, doubted, context.folder, is_trusted=not is_behind):
            context.report.note(
                f"The labels of {counted(count, 'row')} are in doubt: see the Review tab, or run.suspects."
            )
        if is_behind:
            context.report.note(
                "No labels are offered for review: a model that is behind its baseline doubts right ones."
            )
    return metrics
