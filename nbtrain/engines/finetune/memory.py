"""What %finetune holds in memory."""

from nbtrain.engines.finetune.options import CORPUS_TASKS, FinetuneOptions
from nbtrain.models.memory import Lengths, Workload
from nbtrain.models.sizes import sizes_of


def longest_allowed(options: FinetuneOptions) -> Lengths:
    return Lengths(options.block_size or options.max_length or (256 if options.task in CORPUS_TASKS else 512))


def workloads(options: FinetuneOptions, lengths: Lengths, eval_rows: int | None = None) -> list[Workload]:
    if (model := sizes_of("--model", options.model)) is None:
        return []
    if options.from_scratch:
        model = model.in_float32()
    predicts_tokens = options.task in (*CORPUS_TASKS, "seq2seq")
    work = Workload(
        (model if predicts_tokens else model.without_vocabulary_layer(),),
        rows=options.batch_size or 1,
        length=lengths.longest,
        # An embedding model reads a text with its match, and both with all the others of the batch.
        tokens=lengths.longest * (2 if options.task == "embed" else 1),
        splits=options.task != "embed",
        predicts_tokens=predicts_tokens,
        sampled=3 if options.task in ("lm", "seq2seq") else 0,
        eval_rows=eval_rows,
    )
    return [work]
