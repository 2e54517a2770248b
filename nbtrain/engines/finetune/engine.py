import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar

from nbtrain.core.errors import InputError
from nbtrain.core.options import declared
from nbtrain.data.columns import Table
from nbtrain.data.findings import Findings, show_kinds
from nbtrain.data.image_files import given_images, holds_images, portable
from nbtrain.data.reader import is_quick
from nbtrain.data.sources import Source
from nbtrain.engines.base import Engine, as_rows, require_room, training_stage
from nbtrain.engines.finetune import results
from nbtrain.engines.finetune.data import pending_examples, prepare, read_data, read_split
from nbtrain.engines.finetune.export import FinetuneExporter
from nbtrain.engines.finetune.inference import infer
from nbtrain.engines.finetune.options import FinetuneOptions, resolve_defaults, workloads
from nbtrain.engines.finetune.photo_data import are_quick_to_read, photo_files, with_photos_found
from nbtrain.engines.finetune.recipe import with_recipe
from nbtrain.engines.finetune.tasks.base import Task
from nbtrain.engines.finetune.tasks.language import Language
from nbtrain.engines.predictor import Predictor
from nbtrain.models.checks import require_head, require_tokenizer
from nbtrain.models.folders import format_of
from nbtrain.models.memory import Lengths, Workload
from nbtrain.training.results import FOLD
from nbtrain.training.stage import Stage

_TRIED_PHOTOS = 20


class Finetune(Engine):
    name = extra = "finetune"
    summary = "Fine-tune a Hugging Face model to classify, score, tag, answer, summarise, embed or continue text."
    options = FinetuneOptions
    exporter = FinetuneExporter
    training = training_stage("nbtrain.engines.finetune.train:train", read=read_split)
    requires = ("torch", "transformers", "accelerate", "peft", "sklearn")
    attributes: ClassVar = {
        "suspects": results.suspects,
        "corrected": results.corrected,
        "by_class": results.by_class,
        "folds": results.folds,
        "importance": results.importance,
    }

    def check(self, options: FinetuneOptions, *, thorough: bool) -> tuple[FinetuneOptions, Findings]:
        table = read_data(options, thorough=False)
        if table.frame.empty:
            raise InputError(f"{table.name} has no rows.")
        inferred, choices = infer(options, table)
        if not inferred.kind.streams:
            require_room(options)
            is_doubtful = not options.task and inferred.kind.head_may_mislead(table.frame.get(inferred.label))
            if not table.whole and (thorough or is_doubtful):
                table = read_data(options)
                inferred, choices = infer(options, table) if is_doubtful else (inferred, choices)
        given, findings = options, Findings(choices)
        show_kinds(findings, table, options.read_hints)
        if inferred.image:
            inferred = with_photos_found(inferred)
            table = read_data(inferred)
        options = with_recipe(
            inferred, inferred.kind.of(inferred, table).in_rows(table), is_default_model=not given.model
        )
        if options.image and not (thorough or are_quick_to_read(options)):
            table = dataclasses.replace(table, frame=table.frame[:_TRIED_PHOTOS], whole=False)
        if options.folds and not given.folds:
            options = _folded_if_possible(options, given, table, findings)
        if options.eval == 0 and not options.folds and (options.metric or options.best_by):
            findings.warnings.append(
                "--eval 0 holds nothing out, so --best-by has no effect, and --metric scores only --test and evaluate."
            )
        task, split = options.kind.of(options, table), None
        if isinstance(task, Language):
            task.check_corpus(options, findings, thorough)
        else:
            split = prepare(options, table, findings, thorough=thorough)
        if options.unlabelled and is_quick(options.unlabelled):
            task.read_inputs(options.unlabelled, options.read_hints)
        if thorough:
            findings.pending = pending_examples(options, split)
        metrics = split.task.deciding_metrics(options, split.train) if split else task.deciding_metrics(options, None)
        return resolve_defaults(options, metrics), findings

    def wanted(self, options: FinetuneOptions) -> dict[str, str]:
        return dict((options.kind if options.task else Task).wanted)

    def inputs(self, value: Any) -> Source:
        if (images := given_images(value)) is not None:
            return Source("the input", frame=portable(images, Path.cwd()))
        return _with_images_portable(super().inputs(Path(value) if holds_images(value) else as_rows(value)))

    def labelled(self, value: Any) -> Source:
        return _with_images_portable(super().labelled(value))

    def linked_files(self, options: FinetuneOptions) -> dict[str, dict[str, int]]:
        return photo_files(options)

    def with_corpus(self, labelled: Source, corpus: Any) -> Source:
        return dataclasses.replace(labelled, corpus=declared(FinetuneOptions)["corpus"].convert(corpus))

    def check_models(self, options: FinetuneOptions, given: Collection[str]) -> None:
        if "model" in given:
            head, trusted = options.kind.model_kind, options.trust_remote_code
            require_head("--model", options.model, head, trusted=trusted, needs_weights=not options.from_scratch)
        if not options.image and (source := next((name for name in ("tokenizer", "model") if name in given), None)):
            require_tokenizer(f"--{source}", getattr(options, source))

    def longest_allowed(self, options: FinetuneOptions) -> Lengths | None:
        if options.image:
            return None
        return Lengths(options.block_size or options.max_length or (256 if options.kind.streams else 512))

    def workloads(self, options: FinetuneOptions, lengths: Lengths) -> list[Workload]:
        return workloads(options, lengths)

    def stages(self, options: FinetuneOptions) -> list[Stage]:
        numbers = range(1, (options.folds or 0) + 1)
        folds = [dataclasses.replace(self.training, name=f"{FOLD}{number}", variants=()) for number in numbers]
        return [*folds, *super().stages(options)]

    def packages(self, options: FinetuneOptions | None) -> dict[str, str]:
        own = dict.fromkeys(options.kind.packages if options else (), self.extra)
        return super().packages(options) | own | ({"torchvision": "photos"} if options and options.image else {})

    def predictor(self, model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
        if format_of(Path(model)) == "gguf":
            from nbtrain.engines.finetune.gguf import GgufLanguagePredictor

            return GgufLanguagePredictor(model, settings)
        from nbtrain.engines.finetune.predict import open_predictor

        return open_predictor(model, device, settings)


def _with_images_portable(source: Source) -> Source:
    if source.frame is None:
        return source
    return dataclasses.replace(source, frame=portable(source.frame, Path.cwd(), is_sure=False))


def _folded_if_possible(
    options: FinetuneOptions, given: FinetuneOptions, table: Table, findings: Findings
) -> FinetuneOptions:
    """There may be fewer groups than folds. Any other mistake is met again in the plain split."""
    try:
        prepare(options, table, Findings(), thorough=False)
    except InputError:
        return dataclasses.replace(options, folds=None, stratify=given.stratify, eval_every=given.eval_every)
    findings.choices.append(f"--folds {options.folds}")
    return options


ENGINE = Finetune()
