import dataclasses
from collections.abc import Mapping
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.data.corpus import corpus_hints, documents
from nbtrain.data.findings import Findings
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.tables import read_head
from nbtrain.engines.base import Engine, Predictor, Stage
from nbtrain.engines.finetune.data.inference import infer
from nbtrain.engines.finetune.data.rows import Split, deciding_metric, prepare
from nbtrain.engines.finetune.options import CORPUS_TASKS, FinetuneOptions

_TRAIN = Stage("train", "nbtrain.engines.finetune.stages:train", ignores=frozenset({"test"}), variants=("model",))
_TEST = Stage("test", "nbtrain.engines.finetune.stages:test", parallel=False)


class Finetune(Engine):
    name = extra = "finetune"
    summary = "Fine-tune a Hugging Face model as a classifier, regressor, entity tagger or language model."
    options = FinetuneOptions
    requires = ("torch", "transformers", "accelerate", "peft", "sklearn")

    def check(self, options: FinetuneOptions, *, thorough: bool) -> tuple[FinetuneOptions, Findings]:
        hints = options.read_hints
        if options.task in CORPUS_TASKS:
            hints = corpus_hints(hints, ",".join(options.text or ["text"]))
        named = [*(options.text or ()), *filter(None, [options.label])]
        table = read_head(options.data, hints, known_columns=named)
        if table.frame.empty:
            raise InputError(f"{table.name} has no rows.")
        inferred, choices = infer(options, table)
        head = table.frame[inferred.label] if inferred.task == "classify" and not options.task else None
        if not table.whole and head is not None and (head.dtype.kind == "f" or head.nunique() < 2):
            # The head of a file sorted by its target looks like a class or two.
            table = read_head(options.data, hints, known_columns=named, thorough=True)
            inferred, choices = infer(options, table)
        options = inferred
        findings = Findings(choices)
        split = None
        if options.task in CORPUS_TASKS:
            _check_corpus(options, findings, thorough)
        else:
            table = (
                read_head(options.data, hints, known_columns=named, thorough=True)
                if thorough and not table.whole
                else table
            )
            split = prepare(options, table, findings, thorough=thorough)
        return _with_defaults(options, split), findings

    def stages(self, options: FinetuneOptions) -> list[Stage]:
        return [_TRAIN, _TEST] if options.test else [_TRAIN]

    def predictor(self, model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
        from nbtrain.engines.finetune.predict import FinetunePredictor

        hints = ReadHints.of(settings)
        return FinetunePredictor(model, device, hints, trust_remote_code=settings.get("trust_remote_code", False))


def _check_corpus(options: FinetuneOptions, findings: Findings, thorough: bool) -> None:
    assert options.text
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
