"""The train stage once the data is read: build the task and the model, fit, and leave the result."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from transformers import set_seed

from nbtrain.core.files import new_folder
from nbtrain.data.findings import Findings
from nbtrain.data.labels import Labels
from nbtrain.data.row_weights import weights_of
from nbtrain.data.splits import sample_positions
from nbtrain.engines.base import Metrics
from nbtrain.engines.finetune import memory
from nbtrain.engines.finetune.attributes import FOLD
from nbtrain.engines.finetune.data import sentence_files
from nbtrain.engines.finetune.data.encoding import new_spec, tokenizer_settings
from nbtrain.engines.finetune.data.preview import examples_of, first_rows
from nbtrain.engines.finetune.data.rows import Split, deciding_metric
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.engines.finetune.model.embed import Embed
from nbtrain.engines.finetune.model.heads import load_with_head
from nbtrain.engines.finetune.model.language import Language
from nbtrain.engines.finetune.model.loading import open_task, save_task
from nbtrain.engines.finetune.model.registry import TASKS
from nbtrain.engines.finetune.model.regress import Regress
from nbtrain.engines.finetune.model.task import Examples, Task
from nbtrain.engines.finetune.model.whole_text import WholeText
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.train.examples import (
    corpus_examples,
    labelled_examples,
    report_cut_targets,
    report_lengths,
)
from nbtrain.engines.finetune.train.objective import FinetuneObjective
from nbtrain.engines.finetune.train.results import conclude, keep_fold
from nbtrain.models import loading
from nbtrain.models.fitting import fitted
from nbtrain.models.memory import Lengths
from nbtrain.models.tokenizers import length_limit, load_config, load_tokenizer
from nbtrain.training.context import Context
from nbtrain.training.fit import fit
from nbtrain.training.progress import WATCHED_ROWS
from nbtrain.training.ranks import join
from nbtrain.training.results import adopt, record_split


def run(options: FinetuneOptions, split: Split | None, context: Context) -> Metrics:
    assert options.model and options.task and options.text
    device = join(context, even_alone=bool(options.deepspeed))
    kind, findings = TASKS[options.task], Findings()
    is_fold = context.folder.name.startswith(FOLD)
    if split and is_fold:
        split = split.of_fold(int(context.folder.name.removeprefix(FOLD)) - 1)
    is_held = options.holds_out or is_fold
    last = context.checkpoints.last()
    resumed = last and last.path / "models" / "model"
    config = load_config(str(resumed or options.model), options.trust_remote_code)
    tokenizer = load_tokenizer(
        str(resumed or options.tokenizer or options.model),
        options.trust_remote_code,
        **tokenizer_settings(options.task),
    )
    task = kind(
        (resumed and Spec.load(resumed))
        or new_spec(options, split.spec if split else None, length_limit(config, tokenizer), findings),
        tokenizer,
    )
    task.configure(config)
    task.label_smoothing = options.label_smoothing or options.tuning.label_smoothing

    if isinstance(task, Language):
        task.prompts = options.prompts or ()
        train, held = corpus_examples(task, options, context, findings)
    else:
        assert split
        watched = split.eval if is_held else _some_rows(split.train, task.spec, options.seed)
        train, held = (labelled_examples(task, frame, context) for frame in (split.train, watched))
        report_lengths(train.tokens, task, options, findings)
        tokenizer.model_max_length = task.spec.max_length  # So that an exported pipeline truncates as we do.
    _apply_task_options(task, train, options, context, findings)
    findings.marked = examples_of(tokenizer, task.spec, first_rows(options, split))
    context.report.findings(findings)
    evaluated = held.frame if is_held else train.frame if options.folds else held.frame[:0]
    sizes = record_split(context, len(train.frame) or len(train.tokens.lengths), evaluated)
    if isinstance(task, Language):
        sizes["train_tokens"] = int(train.tokens.lengths.sum(dtype=np.int64))

    workloads = partial(memory.workloads, eval_rows=len(held.tokens.lengths))
    options = fitted(workloads, options, Lengths(int(train.tokens.lengths.max())), context, device)
    context.report.progress("Loading the model")
    set_seed(options.seed)
    trust, use = options.trust_remote_code, loading.Use.training(options, context, device)
    if resumed:
        model = loading.load_model(kind.auto_class, str(resumed), config, trust, use, keep_adapter=True)
    else:
        model = _starting_model(task, train, config, options, use, context)
    task.attach(model)
    options = dataclasses.replace(options, best_by=deciding_metric(options, split))
    options = dataclasses.replace(options, lr=options.lr or _default_lr(config, options))
    context.record_choices(
        {
            "lr": options.lr,
            "best_by": options.best_by,
            "block_size" if isinstance(task, Language) else "max_length": task.spec.max_length,
        }
    )

    objective = FinetuneObjective(task, train, held, options, context, is_held=is_held)
    outcome = fit(objective, options, context, device)
    if not context.is_main:
        return {}
    if is_fold:
        keep_fold(objective, outcome, options)
        return {}
    adopt(outcome.best, context.folder)
    if isinstance(task, Regress) and not options.lora:
        finished = open_task(str(outcome.best.path / "models" / "model"), "cpu", options.trust_remote_code)
        with new_folder(context.folder / "models" / "model") as folder:
            save_task(finished, folder)
    return conclude(objective, outcome, split, options) | sizes | {"best_step": outcome.best.step}


def _some_rows(rows: pd.DataFrame, spec: Spec, seed: int) -> pd.DataFrame:
    if spec.pairing == "labels":  # They must have something to find, so they come from the largest classes.
        classes = Labels.of(rows[spec.label]).ids(rows[spec.label])
        return rows.iloc[np.lexsort((classes, -np.bincount(classes)[classes]))[:WATCHED_ROWS]]
    return rows.iloc[sample_positions(len(rows), WATCHED_ROWS, seed)]


def _apply_task_options(
    task: Task, train: Examples, options: FinetuneOptions, context: Context, findings: Findings
) -> None:
    assert options.model
    if options.class_weight:
        counts = np.bincount(train.targets, minlength=len(task.spec.classes))
        task.class_weights = len(train.targets) / (len(counts) * counts.clip(1))
    if isinstance(task, WholeText):
        task.own_loss = options.loss
        train.weights = weights_of(train.frame[options.weight]) if options.weight else None
    if task.spec.task == "seq2seq":
        report_cut_targets(train, task, findings)
    if isinstance(task, Embed):
        # A further pass costs a GPU more than the padding that it saves.
        task.passes = 3 if context.device == "cpu" and context.world_size == 1 else 2
        declared = sentence_files.read(options.model)
        pooling, lost = (declared.pooling, declared.unsupported) if declared else (None, [])
        if task.spec.prefix or task.spec.passage_prefix:
            prompts = dict.fromkeys(repr(task.spec.prefix_of(column)) for column in range(len(task.spec.text)))
            findings.notes.append(f"The texts are read after {' and '.join(prompts)}.")
        task.spec = dataclasses.replace(task.spec, pooling=task.spec.pooling or pooling or "mean")
        context.record_choices({"pooling": task.spec.pooling})
        if lost:
            findings.warnings.append(
                f"The {' and the '.join(lost)} of {options.model} is left out, so its vectors change."
            )


def _default_lr(config: Any, options: FinetuneOptions) -> float:
    lr = loading.default_lr(config, lora=bool(options.lora), from_scratch=options.from_scratch)
    # T5's weights are many times larger than other models', and its docs advise rates to match.
    return min(4 * lr, 2e-3) if options.task == "seq2seq" and "t5" in config.model_type else lr


def _starting_model(
    task: Task, train: Examples, config: Any, options: FinetuneOptions, use: loading.Use, context: Context
) -> Any:
    assert options.model
    if options.from_scratch:
        config.vocab_size = len(task.tokenizer) if options.tokenizer else max(config.vocab_size, len(task.tokenizer))
        model = task.auto_class.from_config(config, dtype="float32", trust_remote_code=options.trust_remote_code)
    else:
        model = load_with_head(task, train, config, options, use, context.report)
        loading.fit_vocabulary(model, task.tokenizer)
    if isinstance(task, Regress):
        if (earlier := Spec.load(Path(options.model))) and earlier.task == "regress" and not options.from_scratch:
            Regress(earlier, task.tokenizer).fold_scale(model)
        task.standardise(model)
    task.start(model, train)
    return loading.add_lora(model, options) if options.lora else model
