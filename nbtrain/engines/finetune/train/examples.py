"""From the options to tokenised training and evaluation examples, through the token cache."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.corpus import documents
from nbtrain.data.findings import Findings
from nbtrain.data.sources import Source
from nbtrain.data.splits import default_fraction, sample_positions
from nbtrain.engines.finetune.model.language import Language
from nbtrain.engines.finetune.model.task import Examples, Task
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.training.context import Context
from nbtrain.training.metrics import histogram
from nbtrain.training.progress import WATCHED_ROWS
from nbtrain.training.tokens import Encoded, Subset, Tokens, cached_tokens, texts_key, tokenizer_key

"""Where nothing is held out, the views follow this many training rows."""
_CHUNK_ROWS = 2000
_DEFAULT_EVAL_TOKENS = 50_000


def labelled_examples(task: Task, frame: pd.DataFrame, context: Context) -> Examples:
    texts, spec = task.texts(frame), task.spec

    def chunks() -> Iterator[pd.DataFrame]:
        return (texts.iloc[start : start + _CHUNK_ROWS] for start in range(0, len(texts), _CHUNK_ROWS))

    def encode() -> Iterator[Encoded]:
        for number, chunk in enumerate(chunks()):
            context.report.progress("Tokenising", done=number * _CHUNK_ROWS, total=len(texts), unit="rows")
            yield task.encode(chunk)

    key = [
        ["windows", spec.stride] if spec.task == "qa" else spec.task == "ner",
        task.spec.max_length,
        tokenizer_key(task.tokenizer),
        texts_key(map(_as_lists, chunks())),
    ]
    return task.examples(frame, cached_tokens(context.cache, key, encode))


def _as_lists(chunk: pd.DataFrame) -> pd.DataFrame:
    """NumPy abbreviates a long array when it prints one, which would hide changes from the key."""
    return chunk.map(lambda value: value.tolist() if isinstance(value, np.ndarray) else value)


def corpus_examples(
    task: Language, options: FinetuneOptions, context: Context, findings: Findings
) -> tuple[Examples, Examples]:
    split_column = options.split_column
    tokens, split_values = _corpus_tokens(task, options.data, options, context, findings, split_column)
    report_lengths(tokens, task, options, findings)
    chosen = sample_positions(len(tokens.lengths), options.limit if options.line_by_line else None, options.seed)
    if not options.holds_out:
        held = None
    elif isinstance(options.eval, Source):
        held = task.corpus_examples(
            _corpus_tokens(task, options.eval, options, context, findings)[0], options.eval.name
        )
    else:
        values = pd.Series(split_values, name=split_column).iloc[chosen] if split_column else None
        total = int(tokens.lengths[chosen].sum(dtype=np.int64))
        trained = min(total, options.limit * task.spec.max_length) if options.limit else total
        fraction = options.eval or min(
            default_fraction(len(chosen)) * trained / max(total, 1), _DEFAULT_EVAL_TOKENS / max(total, 1)
        )
        mask = options.held_out(len(chosen), fraction, values)
        held, chosen = task.corpus_examples(Subset(tokens, chosen[mask]), "The held-out part"), chosen[~mask]
    train = task.corpus_examples(Subset(tokens, chosen), options.data.name)
    held_rows = len(held.tokens.lengths) if held else 0
    if not options.line_by_line:
        blocks = Subset(train.tokens, sample_positions(len(train.tokens.lengths), options.limit, options.seed))
        train = dataclasses.replace(train, tokens=blocks)
        findings.notes.append(
            f"Packed into blocks of {task.spec.max_length:,} tokens: {len(blocks.lengths):,} to train on and "
            f"{held_rows:,} to evaluate. Each block counts as a row."
        )
    watched = Subset(train.tokens, sample_positions(len(train.tokens.lengths), WATCHED_ROWS, options.seed))
    return train, task.with_texts(held or Examples(watched, pd.DataFrame()))


def _corpus_tokens(
    task: Language,
    source: Source,
    options: FinetuneOptions,
    context: Context,
    findings: Findings,
    split_column: str | None = None,
) -> tuple[Tokens, list[Any]]:
    """Reads the text twice: once for the cache key and, only if that is new, once to tokenise it."""

    def read(into: Findings) -> Iterator[pd.DataFrame]:
        return documents(
            source,
            task.spec.text[0],
            options.read_hints,
            line_by_line=options.line_by_line,
            findings=into,
            split_column=split_column,
        )

    split_values: list[Any] = []
    total = 0

    def surveyed() -> Iterator[pd.DataFrame]:
        nonlocal total
        for chunk in read(findings):
            total += len(chunk)
            split_values.extend(chunk.get("split", ()))
            context.report.progress("Reading", done=total, unit="texts")
            yield chunk[["text", "ends"]]

    def encode() -> Iterator[Encoded]:
        done = 0
        for chunk in read(Findings()):
            context.report.progress("Tokenising", done=done, total=total, unit="texts")
            yield task.encode_documents(chunk)
            done += len(chunk)

    key = [
        "corpus",
        options.line_by_line and task.spec.max_length,
        tokenizer_key(task.tokenizer),
        texts_key(surveyed()),
    ]
    if not total:
        raise InputError(f"{source.name} is empty.")
    return cached_tokens(context.cache, key, encode), split_values


def report_cut_targets(train: Examples, task: Task, findings: Findings) -> None:
    share = train.targets.cut / len(train.frame)
    message = f"{share:.1%} of the training targets were truncated to {task.spec.target_length:,} tokens."
    if share > 0.05:
        findings.warnings.append(f"{message} Raise --max-target-length, or the model cannot write them whole.")
    else:
        findings.notes.append(message)


def report_lengths(tokens: Any, task: Task, options: FinetuneOptions, findings: Findings) -> None:
    if "window" in tokens.per_row:
        windows = np.asarray(tokens.per_row["window"])
        findings.notes.append(
            f"{(windows == 1).sum():,} of {(windows == 0).sum():,} training contexts are longer than "
            f"{task.spec.max_length:,} tokens allow, and are read in overlapping windows: {len(windows):,} in all."
        )
    if "cut" in tokens.per_row:
        findings.tables["Lengths"] = histogram(np.asarray(tokens.lengths), "tokens")
        share = float(tokens.per_row["cut"].mean())
        message = f"{share:.1%} of the training texts were truncated to {task.spec.max_length:,} tokens."
        if share > 0.2:
            findings.warnings.append(f"{message} Raise --max-length if the model allows it, or split the texts.")
        else:
            findings.notes.append(message)
    if (unknown := task.tokenizer.unk_token_id) not in (None, task.tokenizer.eos_token_id):
        share = float((tokens.per_token["input_ids"][:1_000_000] == unknown).mean())
        if share > 0.1:
            findings.warnings.append(
                f"{share:.0%} of the tokens are unknown to {options.model}. Choose a --model made for this language."
            )
