"""Open a model folder or a hub model as a ready task, and save one."""

import dataclasses
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.engines.finetune.data import sentence_files
from nbtrain.engines.finetune.data.encoding import tokenizer_settings
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.engines.finetune.model.registry import TASKS
from nbtrain.engines.finetune.model.regress import Regress
from nbtrain.engines.finetune.model.task import Task
from nbtrain.models.loading import Use, load_model
from nbtrain.models.saving import save_model
from nbtrain.models.tokenizers import length_limit, load_config, load_tokenizer

_TASK_OF_HEAD = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "ner",
    "ForQuestionAnswering": "qa",
    "ForMaskedLM": "mlm",
    "ForCausalLM": "lm",
    "LMHeadModel": "lm",
}


def open_task(name: str, device: Any, trust_remote_code: bool) -> Task:
    """Any adapters are applied, and a regressor speaks the user's units."""
    config = load_config(name, trust_remote_code)
    saved = Spec.load(Path(name))
    spec = saved or _spec_of_foreign(name, config)
    kind = TASKS[spec.task]
    tokenizer = load_tokenizer(name, trust_remote_code, **tokenizer_settings(spec.task))
    most = min(length_limit(config, tokenizer), spec.max_length if spec.task in ("qa", "embed") else 1024)
    task = kind(saved or dataclasses.replace(spec, max_length=most), tokenizer)
    model = load_model(kind.auto_class, name, config, trust_remote_code, Use.predicting(device))
    if isinstance(task, Regress):
        task.fold_scale(model)
    task.attach(model.eval())
    return task


def save_task(task: Task, folder: Path, weights: dict[str, Any] | None = None) -> None:
    save_model(task.model, task.tokenizer, folder, weights)
    task.spec.save(folder)
    task.save_extras(folder)


def _spec_of_foreign(name: str, config: Any) -> Spec:
    from transformers import AutoModelForMaskedLM, AutoModelForSeq2SeqLM

    if declared := sentence_files.read(name):
        return _spec_of_sentence_model(name, declared)
    heads = [
        task
        for architecture in config.architectures or []
        for head, task in _TASK_OF_HEAD.items()
        if architecture.endswith(head)
    ]
    if not heads and type(config) in AutoModelForSeq2SeqLM._model_mapping:
        return Spec("seq2seq", ["text"], "target")
    if not heads and type(config) not in AutoModelForMaskedLM._model_mapping:
        raise InputError(f"{name} has no head for any of %finetune's tasks, so there is nothing to try it on.")
    task = heads[0] if heads else "mlm"
    if task == "qa":
        return Spec("qa", ["question", "context"], "answers", max_length=384)
    if task == "classify" and config.problem_type == "multi_label_classification":
        task = "multilabel"
    if task == "classify" and config.num_labels == 1:
        return Spec("regress", ["text"], "label")
    classes = [config.id2label[number] for number in range(config.num_labels)] if task not in ("lm", "mlm") else []
    return Spec(task, ["text"], "label", classes=classes)


def _spec_of_sentence_model(name: str, declared: sentence_files.SentenceModel) -> Spec:
    if declared.unsupported:
        raise InputError(
            f"nbtrain cannot run the {' and the '.join(declared.unsupported)} of {name}, so its vectors would be "
            "wrong. Open it with sentence-transformers."
        )
    return Spec(
        "embed",
        ["text"],
        max_length=declared.max_length or 512,
        prefix=declared.query_prompt,
        passage_prefix=declared.passage_prompt,
        pooling=declared.pooling,
        normalises=declared.normalises,
    )
