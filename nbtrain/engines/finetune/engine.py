import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.data.corpus import documents
from nbtrain.data.findings import Findings
from nbtrain.data.formats.class_folders import files_of_classes
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.values import printed
from nbtrain.engines.base import Engine, Predictor, Stage, require_room
from nbtrain.engines.finetune.data.inference import infer
from nbtrain.engines.finetune.data.preview import pending_examples
from nbtrain.engines.finetune.data.rows import Split, deciding_metric, joined_labels, prepare, read_data
from nbtrain.engines.finetune.options import CORPUS_TASKS, FinetuneOptions
from nbtrain.models.checks import require_head, require_tokenizer

_HEADS = {"lm": "CAUSAL_LM", "mlm": "MASKED_LM", "ner": "TOKEN_CLASSIFICATION"}
_TRAIN = Stage("train", "nbtrain.engines.finetune.stages:train", ignores=frozenset({"test"}), variants=("model",))
_TEST = Stage("test", "nbtrain.engines.finetune.stages:test", parallel=False)


class Finetune(Engine):
    name = extra = "finetune"
    summary = "Fine-tune a Hugging Face model as a classifier, regressor, entity tagger or language model."
    options = FinetuneOptions
    requires = ("torch", "transformers", "accelerate", "peft", "sklearn")

    def check(self, options: FinetuneOptions, *, thorough: bool) -> tuple[FinetuneOptions, Findings]:
        table = read_data(options, thorough=False)
        if table.frame.empty:
            raise InputError(f"{table.name} has no rows.")
        inferred, choices = infer(options, table)
        if inferred.task not in CORPUS_TASKS:
            require_room(options)
        head = table.frame[inferred.label] if inferred.task == "classify" and not options.task else None
        # The head of a file sorted by its target looks like a class or two.
        is_doubtful = head is not None and (head.dtype.kind == "f" or len(set(printed(head))) < 2)
        if not table.whole and inferred.task not in CORPUS_TASKS and (thorough or is_doubtful):
            table = read_data(options)
            inferred, choices = infer(options, table) if is_doubtful else (inferred, choices)
        if head is not None and (joined := joined_labels(table.frame[inferred.label])):
            raise InputError(f"{table.name}: {joined} Keep one in each row. --task classify learns each combination.")
        options, findings, split = inferred, Findings(choices), None
        if options.task in CORPUS_TASKS:
            _check_corpus(options, findings, thorough)
        else:
            split = prepare(options, table, findings, thorough=thorough)
        if thorough:
            findings.pending = pending_examples(options, split)
        return _with_defaults(options, split), findings

    def check_models(self, options: FinetuneOptions, given: Collection[str]) -> None:
        if "model" in given:
            head, trusted = _HEADS.get(str(options.task), "SEQUENCE_CLASSIFICATION"), options.trust_remote_code
            require_head("--model", options.model, head, trusted=trusted, needs_weights=not options.from_scratch)
        if source := next((name for name in ("tokenizer", "model") if name in given), None):
            require_tokenizer(f"--{source}", getattr(options, source))

    def stages(self, options: FinetuneOptions) -> list[Stage]:
        return [_TRAIN, _TEST] if options.test else [_TRAIN]

    def predictor(self, model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
        from nbtrain.engines.finetune.predict import FinetunePredictor

        hints = ReadHints.of(settings)
        return FinetunePredictor(model, device, hints, trust_remote_code=settings.get("trust_remote_code", False))


def _check_corpus(options: FinetuneOptions, findings: Findings, thorough: bool) -> None:
    assert options.text
    if "--task lm" in findings.choices and files_of_classes(options.data.paths):
        findings.warnings.append("The files are read as one corpus. If their folders are classes, add --task classify.")
    for source in (options.data, options.eval, options.test):
        if isinstance(source, Source):
            chunks = documents(
                source, options.text[0], options.read_hints, line_by_line=options.line_by_line, findings=findings
            )
            if next(chunks, None) is None:
                raise InputError(f"{source.name} is empty.")
            for _ in chunks if thorough else ():
                pass


def _with_defaults(options: FinetuneOptions, split: Split | None) -> FinetuneOptions:
    is_settled = split or options.best_by or options.task != "classify"
    return dataclasses.replace(
        options,
        best_by=deciding_metric(options, split) if is_settled else None,
        epochs=options.epochs or (None if options.max_steps else 3.0),
        batch_size=options.batch_size or (8 if options.task in CORPUS_TASKS else 32),
    )


ENGINE = Finetune()
