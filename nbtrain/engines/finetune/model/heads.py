"""Start from the head that a model already has, as far as it fits the new classes."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtrain.core.errors import listing
from nbtrain.data.labels import Labels, label_key
from nbtrain.data.splits import sample_positions
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.engines.finetune.model.task import Examples, Task
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.models import loading
from nbtrain.models.tokenizers import load_config
from nbtrain.training.objective import on_device
from nbtrain.training.reporter import Reporter

_CLASSIFIERS = dict.fromkeys(("classify", "multilabel"), "ForSequenceClassification") | {
    "ner": "ForTokenClassification"
}
_TRIED_ROWS = 24
_TRAINED_HEADS = (*_CLASSIFIERS.values(), "ForQuestionAnswering")


def load_with_head(
    task: Task, train: Examples, config: Any, options: FinetuneOptions, use: loading.Use, report: Reporter
) -> Any:
    """Load --model for the task. `config` has the task's classes."""
    name, trust = str(options.model), options.trust_remote_code
    stored = load_config(name, trust)
    kind = next(iter(stored.architectures or [""]))
    earlier = Spec.load(Path(name))
    head = _CLASSIFIERS.get(earlier.task, "") if earlier else kind
    has_own_head = task.spec.task in _CLASSIFIERS and head.endswith(_CLASSIFIERS[task.spec.task])
    # Under ZeRO-3 no rank holds the whole layer.
    may_rebuild = has_own_head and options.zero_stage < 3
    mixing = _mixing(stored.id2label, task.spec) if may_rebuild else None
    has_two_classes = may_rebuild and task.spec.positive is not None and len(stored.id2label) <= 2
    is_guess = has_two_classes and (
        mixing is None or (len(stored.id2label) == 1 and task.spec.labels.affirming() is None)
    )
    mixing = torch.eye(2) if is_guess and mixing is None else mixing
    if mixing is None:
        model = loading.load_model(task.auto_class, name, config, trust, use)
        if kind.endswith(_TRAINED_HEADS) and (model.new_modules or task.spec.task == "embed"):
            report.note(f"The head of {name} does not fit this task, so it is replaced.")
        elif has_own_head:
            report.note(f"The head of {name} is kept. Its labels have other names, so its outputs are taken in order.")
        return model
    own = copy.deepcopy(config)
    own.id2label, own.label2id = stored.id2label, stored.label2id
    model = loading.load_model(task.auto_class, name, own, trust, use)
    _rebuild(task, model, mixing)
    if is_guess and _disagrees(task, model, train):
        _rebuild(task, model, torch.eye(2).flip(0))
    new = [label for label, row in zip(task.spec.labels.names, mixing, strict=True) if not row.any()]
    report.note(f"The head of {name} is kept{f', with new outputs for {listing(new)}' if new else ''}.")
    return model


def _mixing(labels: dict[int, Any], spec: Spec) -> torch.Tensor | None:
    """Return a matrix that makes the new outputs of the old ones, or None if they have nothing in common."""
    old, mixing = [labels[number] for number in sorted(labels)], torch.zeros(len(spec.classes), len(labels))
    if len(old) == 1 and spec.positive is not None:  # A reranker's score is the log-odds of the positive class.
        mixing[spec.positive], mixing[1 - spec.positive] = 0.5, -0.5
        return mixing
    places = {label_key(label): place for place, label in enumerate(old)}
    for number, name in enumerate(spec.labels.names):
        if label_key(name) in places:
            mixing[number, places[label_key(name)]] = 1
    meant = Labels(old).affirming() if len(old) == 2 else None
    if mixing.sum() < 2 and meant is not None and spec.positive is not None and spec.labels.affirming() is not None:
        yes = int(spec.labels.affirming() or 0)
        return torch.eye(2)[[meant, 1 - meant] if yes == 0 else [1 - meant, meant]]
    return mixing if mixing.any() else None


@torch.no_grad()
def _disagrees(task: Task, model: Any, train: Examples) -> bool:
    """Return whether a head ranks some training rows of its two classes the wrong way round, more often than not."""
    was_training, device = model.training, task.output_layer(model)[1].weight.device
    model.eval()
    margins = []
    for label in range(2):
        rows = np.flatnonzero(train.targets == label)
        rows = rows[sample_positions(len(rows), _TRIED_ROWS, 0)]
        logits = [model(**on_device(task.inputs(train, row), device)).logits[0].float() for row in rows[:, None]]
        margins.append(np.array([float(second - first) for first, second in logits]))
    model.train(was_training)
    return bool(np.sign(margins[1][:, None] - margins[0]).sum() < 0)


@torch.no_grad()
def _rebuild(task: Task, model: Any, mixing: torch.Tensor) -> None:
    name, old = task.output_layer(model)
    new = torch.nn.Linear(old.in_features, len(mixing), bias=old.bias is not None, device=old.weight.device)
    mixing = mixing.to(new.weight)
    new.weight.normal_(std=0.02).masked_fill_(mixing.any(1, keepdim=True), 0).add_(mixing @ old.weight.float())
    if old.bias is not None:
        new.bias.copy_(mixing @ old.bias.float())
    model.set_submodule(name, new.to(old.weight.dtype))
    model.new_modules, model.num_labels = sorted({*model.new_modules, name}), len(mixing)
    model.kept_outputs = mixing.any(1)
    task.configure(model.config)
