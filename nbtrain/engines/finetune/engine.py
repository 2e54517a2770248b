import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from nbtrain.core.errors import InputError
from nbtrain.data.corpus import documents
from nbtrain.data.findings import Findings
from nbtrain.data.formats.class_folders import files_of_classes
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.tables.table import Table
from nbtrain.data.values import printed
from nbtrain.engines.base import Engine, Predictor, Stage, require_room
from nbtrain.engines.finetune import attributes, memory
from nbtrain.engines.finetune.data.inference import SENTENCE_ENCODER, has_many_classes, infer
from nbtrain.engines.finetune.data.preview import pending_examples
from nbtrain.engines.finetune.data.rows import Split, deciding_metric, prepare, read_data
from nbtrain.engines.finetune.options import CORPUS_TASKS, FinetuneOptions
from nbtrain.models.checks import require_head, require_tokenizer
from nbtrain.models.memory import Lengths, Workload

_HEADS = {
    "lm": "CAUSAL_LM",
    "mlm": "MASKED_LM",
    "ner": "TOKEN_CLASSIFICATION",
    "qa": "QUESTION_ANSWERING",
    "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM",
    "embed": "ANY",
}
_BATCH_SIZES = {"lm": 8, "mlm": 8, "seq2seq": 8, "qa": 16}
_TRAIN = Stage("train", "nbtrain.engines.finetune.stages:train", ignores=frozenset({"test"}), variants=("model",))
_TEST = Stage("test", "nbtrain.engines.finetune.stages:test", parallel=False)


class Finetune(Engine):
    name = extra = "finetune"
    summary = "Fine-tune a Hugging Face model to classify, score, tag, answer, summarise, embed or continue text."
    options = FinetuneOptions
    requires = ("torch", "transformers", "accelerate", "peft", "sklearn")
    attributes: ClassVar = {
        "suspects": attributes.suspects,
        "corrected": attributes.corrected,
        "by_class": attributes.by_class,
        "folds": attributes.folds,
    }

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
        options, findings, split = _with_recipe(inferred, table), Findings(choices), None
        if options.eval == 0 and not options.folds and (options.metric or options.best_by):
            findings.warnings.append(
                "--eval 0 holds nothing out, so --best-by has no effect, and --metric scores only --test and evaluate."
            )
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

    def longest_allowed(self, options: FinetuneOptions) -> Lengths:
        return memory.longest_allowed(options)

    def workloads(self, options: FinetuneOptions, lengths: Lengths) -> list[Workload]:
        return memory.workloads(options, lengths)

    def stages(self, options: FinetuneOptions) -> list[Stage]:
        folds = [
            dataclasses.replace(_TRAIN, name=f"{attributes.FOLD}{number + 1}", variants=())
            for number in range(options.folds or 0)
        ]
        return [*folds, _TRAIN, *([_TEST] if options.test else [])]

    def packages(self, options: FinetuneOptions | None) -> dict[str, str]:
        return super().packages(options) | (
            {"rouge_score": self.extra} if options and options.task == "seq2seq" else {}
        )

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


def _with_recipe(options: FinetuneOptions, table: Table) -> FinetuneOptions:
    """Settle the defaults that follow from the labels. They are stored with the run."""
    chosen: dict[str, Any] = {}
    is_fine_grained = options.task == "classify" and has_many_classes(table.frame[options.label])
    # At the body's rate, a new layer for many labels is still learning when the run ends.
    if (is_fine_grained or options.task == "multilabel") and not options.lr and not options.from_scratch:
        chosen["head_lr"] = options.head_lr or 3e-3
        if options.model == SENTENCE_ENCODER and not options.lora:
            chosen["lr"] = 2e-4
    if is_fine_grained and not options.epochs and not options.max_steps:
        chosen["epochs"] = 4.0
    return dataclasses.replace(options, **chosen)


def _with_defaults(options: FinetuneOptions, split: Split | None) -> FinetuneOptions:
    is_settled = split or options.best_by or options.task != "classify"
    return dataclasses.replace(
        options,
        best_by=deciding_metric(options, split) if is_settled else None,
        epochs=options.epochs or (None if options.max_steps else 3.0),
        batch_size=options.batch_size or _BATCH_SIZES.get(str(options.task), 32),
    )


ENGINE = Finetune()
