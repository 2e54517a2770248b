"""Build, load and save a task's model, starting from the head that it has as far as that fits the new classes."""

from __future__ import annotations

import copy
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtrain.core.errors import listing
from nbtrain.core.helper_process import imported
from nbtrain.data.labels import Labels, label_key
from nbtrain.data.split import sample_positions
from nbtrain.engines.finetune.heads.base import Examples, Head
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.tasks import foreign_task, saved_task
from nbtrain.engines.finetune.tasks.base import Task
from nbtrain.models import loading
from nbtrain.models.saving import save_model
from nbtrain.models.tokenizers import load_config
from nbtrain.training.objective import on_device
from nbtrain.training.reporter import Reporter

_TRIED_ROWS = 24
_TRAINED_HEADS = (
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForImageClassification",
)


def head_of(task: Task, tokenizer: Any) -> Head:
    head: Head = imported(task.head)(task, tokenizer)
    return head


def open_head(name: str, device: Any, trust_remote_code: bool) -> Head:
    """Open a folder or a hub model to predict with. Any adapters are applied."""
    config = load_config(name, trust_remote_code)
    saved = saved_task(Path(name))
    task = saved or foreign_task(name, config)
    tokenizer = task.load_processor(name, trust_remote_code)
    if not saved:
        task = dataclasses.replace(task, max_length=min(task.length_limit(config, tokenizer), task.foreign_length))
    head = head_of(task, tokenizer)
    model = loading.load_model(head.auto_class, name, config, trust_remote_code, loading.Use.predicting(device))
    head.attach(model.eval())
    head.load_weights(Path(name))
    head.opened(model)
    return head


def save_head(head: Head, folder: Path, weights: dict[str, Any] | None = None) -> None:
    save_model(head.model, head.tokenizer, folder, weights)
    head.task.save(folder)
    head.save_weights(folder)
    head.save_extras(folder)


def starting_model(
    head: Head, train: Examples, config: Any, options: FinetuneOptions, use: loading.Use, report: Reporter
) -> Any:
    if options.from_scratch:
        if not options.image:
            config.vocab_size = max(len(head.tokenizer), 0 if options.tokenizer else config.vocab_size)
        model = head.auto_class.from_config(config, dtype="float32", trust_remote_code=options.trust_remote_code)
    else:
        model = _load_with_head(head, train, config, options, use, report)
        if not options.image:
            loading.fit_vocabulary(model, head.tokenizer)
    head.start(model, train, options)
    return loading.add_lora(model, options) if options.lora else model


def _load_with_head(
    head: Head, train: Examples, config: Any, options: FinetuneOptions, use: loading.Use, report: Reporter
) -> Any:
    """Load --model for the task. `config` has the task's classes."""
    name, trust = str(options.model), options.trust_remote_code
    stored = load_config(name, trust)
    kind = next(iter(stored.architectures or [""]))
    earlier = saved_task(Path(name))
    was_labelled = (
        earlier.keeps_head and earlier.architecture == head.task.architecture
        if earlier
        else kind.endswith(head.task.architecture)
    )
    has_own_head = head.task.keeps_head and was_labelled
    # Under ZeRO-3 no rank holds the whole layer.
    may_rebuild = has_own_head and options.zero_stage < 3
    mixing = _mixing(stored.id2label, head.task) if may_rebuild else None
    has_two_classes = may_rebuild and head.task.positive_class is not None and len(stored.id2label) <= 2
    is_guess = has_two_classes and (
        mixing is None or (len(stored.id2label) == 1 and head.task.labels.affirming() is None)
    )
    mixing = torch.eye(2) if is_guess and mixing is None else mixing
    if mixing is None:
        model = loading.load_model(head.auto_class, name, config, trust, use)
        if kind.endswith(_TRAINED_HEADS) and (model.new_modules or not head.task.architecture):
            report.note(f"The head of {name} does not fit this task, so it is replaced.")
        elif has_own_head:
            report.note(f"The head of {name} is kept. Its labels have other names, so its outputs are taken in order.")
        return model
    own = copy.deepcopy(config)
    own.id2label, own.label2id = stored.id2label, stored.label2id
    model = loading.load_model(head.auto_class, name, own, trust, use)
    _rebuild(head, model, mixing)
    if is_guess and _disagrees(head, model, train):
        _rebuild(head, model, torch.eye(2).flip(0))
    new = [label for label, row in zip(head.task.labels.names, mixing, strict=True) if not row.any()]
    report.note(f"The head of {name} is kept{f', with new outputs for {listing(new)}' if new else ''}.")
    return model


def _mixing(labels: dict[int, Any], task: Task) -> torch.Tensor | None:
    """Return a matrix that makes the new outputs of the old ones, or None if they have nothing in common."""
    old, mixing = [labels[number] for number in sorted(labels)], torch.zeros(len(task.classes), len(labels))
    if len(old) == 1 and task.positive_class is not None:  # A reranker's score is the log-odds of the positive class.
        mixing[task.positive_class], mixing[1 - task.positive_class] = 0.5, -0.5
        return mixing
    places = {label_key(label): place for place, label in enumerate(old)}
    for number, name in enumerate(task.labels.names):
        if label_key(name) in places:
            mixing[number, places[label_key(name)]] = 1
    meant = Labels(old).affirming() if len(old) == 2 else None
    if (
        mixing.sum() < 2
        and meant is not None
        and task.positive_class is not None
        and task.labels.affirming() is not None
    ):
        yes = int(task.labels.affirming() or 0)
        return torch.eye(2)[[meant, 1 - meant] if yes == 0 else [1 - meant, meant]]
    return mixing if mixing.any() else None


@torch.no_grad()
def _disagrees(head: Head, model: Any, train: Examples) -> bool:
    """Return whether a head ranks some training rows of its two classes the wrong way round, more often than not."""
    was_training, device = model.training, head.output_layer(model)[1].weight.device
    model.eval()
    margins = []
    for label in range(2):
        rows = np.flatnonzero(train.targets == label)
        rows = rows[sample_positions(len(rows), _TRIED_ROWS, 0)]
        logits = [model(**on_device(head.inputs(train, row), device)).logits[0].float() for row in rows[:, None]]
        margins.append(np.array([float(second - first) for first, second in logits]))
    model.train(was_training)
    return bool(np.sign(margins[1][:, None] - margins[0]).sum() < 0)


@torch.no_grad()
def _rebuild(head: Head, model: Any, mixing: torch.Tensor) -> None:
    name, old = head.output_layer(model)
    new = torch.nn.Linear(old.in_features, len(mixing), bias=old.bias is not None, device=old.weight.device)
    mixing = mixing.to(new.weight)
    new.weight.normal_(std=0.02).masked_fill_(mixing.any(1, keepdim=True), 0).add_(mixing @ old.weight.float())
    if old.bias is not None:
        new.bias.copy_(mixing @ old.bias.float())
    model.set_submodule(name, new.to(old.weight.dtype))
    model.new_modules, model.num_labels = sorted({*model.new_modules, name}), len(mixing)
    model.kept_outputs = mixing.any(1)
    head.configure(model.config)
