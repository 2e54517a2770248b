"""The train stage once the data is read: build the task and the model, fit, and leave the result."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from transformers import set_seed

from nbtrain.core.files import new_folder
from nbtrain.data.findings import Findings
from nbtrain.engines.base import Metrics
from nbtrain.engines.finetune.data.encoding import new_spec, tokenizer_settings
from nbtrain.engines.finetune.data.preview import examples_of, first_rows
from nbtrain.engines.finetune.data.rows import Split, deciding_metric
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.engines.finetune.model.language import Language
from nbtrain.engines.finetune.model.loading import open_task, save_task
from nbtrain.engines.finetune.model.registry import TASKS
from nbtrain.engines.finetune.model.regress import Regress
from nbtrain.engines.finetune.model.task import Task
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.train.examples import corpus_examples, labelled_examples, report_lengths
from nbtrain.engines.finetune.train.objective import FinetuneObjective
from nbtrain.models import loading
from nbtrain.models.tokenizers import length_limit, load_config, load_tokenizer
from nbtrain.training.context import Context
from nbtrain.training.fit import fit
from nbtrain.training.progress import beats_baseline
from nbtrain.training.ranks import join
from nbtrain.training.results import adopt, record_split


def run(options: FinetuneOptions, split: Split | None, context: Context) -> Metrics:
    assert options.model and options.task and options.text
    device = join(context, even_alone=bool(options.deepspeed))
    kind, findings = TASKS[options.task], Findings()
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
    task.label_smoothing = options.label_smoothing or options.setting("label_smoothing_factor", 0.0)

    if isinstance(task, Language):
        task.prompts = options.prompts or ()
        train, held = corpus_examples(task, options, context, findings)
    else:
        assert split
        train, held = (labelled_examples(task, frame, context) for frame in (split.train, split.eval))
        report_lengths(train.tokens, task, options, findings)
        tokenizer.model_max_length = task.spec.max_length  # So that an exported pipeline truncates as we do.
    if options.class_weight:
        task.class_weights = len(train.targets) / (len(task.spec.classes) * np.bincount(train.targets))
    findings.marked = examples_of(tokenizer, task.spec, first_rows(options, split))
    context.report.findings(findings)
    sizes = record_split(context, len(train.tokens.lengths), held.frame)

    context.report.progress("Loading the model")
    set_seed(options.seed)
    trust, use = options.trust_remote_code, loading.Use.training(options, context, device)
    if resumed:
        model = loading.load_model(kind.auto_class, str(resumed), config, trust, use, keep_adapter=True)
    else:
        model = _starting_model(task, config, options, use)
    task.attach(model)
    options = dataclasses.replace(options, best_by=deciding_metric(options, split))
    options = dataclasses.replace(
        options, lr=options.lr or loading.default_lr(config, lora=bool(options.lora), from_scratch=options.from_scratch)
    )
    context.record_choices(
        {
            "lr": options.lr,
            "best_by": options.best_by,
            "block_size" if isinstance(task, Language) else "max_length": task.spec.max_length,
        }
    )

    outcome = fit(FinetuneObjective(task, train, held, options, context), options, context, device)
    if not context.is_main:
        return {}
    adopt(outcome.best, context.folder)
    if isinstance(task, Regress) and not options.lora:
        finished = open_task(str(outcome.best.path / "models" / "model"), "cpu", options.trust_remote_code)
        with new_folder(context.folder / "models" / "model") as folder:
            save_task(finished, folder)
    baseline, verdict = task.verdict(train, held, outcome.metrics, outcome.before)
    context.report.verdict(verdict, good=beats_baseline(outcome.metrics | baseline))
    return outcome.metrics | baseline | sizes | {"best_step": outcome.best.step}


def _starting_model(task: Task, config: Any, options: FinetuneOptions, use: loading.Use) -> Any:
    assert options.model
    if options.from_scratch:
        config.vocab_size = len(task.tokenizer) if options.tokenizer else max(config.vocab_size, len(task.tokenizer))
        model = task.auto_class.from_config(config, dtype="float32", trust_remote_code=options.trust_remote_code)
    else:
        model = loading.load_model(task.auto_class, options.model, config, options.trust_remote_code, use)
        loading.fit_vocabulary(model, task.tokenizer)
    if isinstance(task, Regress):
        if (earlier := Spec.load(Path(options.model))) and earlier.task == "regress" and not options.from_scratch:
            Regress(earlier, task.tokenizer).fold_scale(model)
        task.standardise(model)
    return loading.add_lora(model, options) if options.lora else model
