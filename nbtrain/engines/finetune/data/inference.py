"""Work out the columns, the task and the model from the data, where the data makes them plain."""

import dataclasses
import unicodedata
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.core.files import read_json
from nbtrain.data.columns import find_column, find_columns, holds_lists, holds_prose, is_identifier, quoted, spread
from nbtrain.data.tables import Table
from nbtrain.data.values import as_texts, typed
from nbtrain.engines.finetune.data.entities import as_words, is_tag
from nbtrain.engines.finetune.options import CORPUS_TASKS, FinetuneOptions

MOST_INTEGER_CLASSES = 20
_LABEL_NAMES = ("label", "labels", "target", "class", "y", "category", "sentiment", "score", "rating", "stars")
_TEXT_NAMES = ("text", "sentence", "review", "content", "comment", "message", "tokens", "words")
_TAG_NAMES = ("ner_tags", "tags", "ner", "labels", "label")


def infer(options: FinetuneOptions, table: Table) -> tuple[FinetuneOptions, list[str]]:
    """The options with text, label, task and model filled in, and the flags that would have said the same."""
    frame = table.frame
    text = find_columns(table, options.text, "--text") if options.text else None
    label = options.label and find_column(table, options.label, "--label")
    splitting = {
        name: find_column(table, value, f"--{name.replace('_', '-')}")
        for name in ("group", "split_by")
        if (value := getattr(options, name))
    }
    task = options.task
    if (
        not task
        and not label
        and (options.block_size or options.line_by_line or options.prompts or options.mlm_probability)
    ):
        task = _corpus_task(options)

    def unused() -> list[str]:
        return [name for name in frame.columns if name not in (*(text or ()), label, *splitting.values())]

    if task in (None, "ner") and (tags := _tag_column(frame, [label] if label else unused(), sure=task == "ner")):
        task, label = "ner", tags
    text = text or _text_columns(table, [*unused(), *splitting.values()], task)
    if task not in CORPUS_TASKS and not label:
        label = _label_column(table, unused(), required=task is not None)
    if label in text:
        raise InputError(f"{quoted(label or '')} is both --text and --label. Name two different columns.")
    if not task and not label and len(text) > 1:
        _label_column(table, [], required=True)
    task = task or (_task_of_labels(frame[label]) if label else _corpus_task(options))
    model = options.model or _default_model(task, frame[text[0]])

    chosen: dict[str, Any] = {"task": task, "text": text, "label": label, "model": model}
    flags = [
        f"--{name} {quoted(*value) if name == 'text' else quoted(value)}"
        for name, value in chosen.items()
        if value and not getattr(options, name) and not (name == "text" and frame.shape[1] == 1)
    ]
    chosen.update(splitting)
    return dataclasses.replace(options, **chosen), flags


def _named(columns: list[str], names: tuple[str, ...]) -> list[str]:
    return sorted(
        (column for column in columns if column.casefold() in names), key=lambda column: names.index(column.casefold())
    )


def _tag_column(frame: pd.DataFrame, columns: list[str], *, sure: bool) -> str | None:
    def holds_tags(name: str) -> bool:
        rows = [as_words(value) for value in spread(frame[name]).iloc[:50]]
        return any(len(row) > 1 for row in rows) and all(is_tag(tag) for row in rows for tag in row)

    by_name = _named(columns, _TAG_NAMES if sure else _TAG_NAMES[:1])
    if sure and len(columns) == 1:
        return columns[0]
    return next(iter(by_name or [name for name in columns if holds_tags(name)][-1:]), None)


def _text_columns(table: Table, columns: list[str], task: str | None) -> list[str]:
    frame = table.frame
    if len(columns) == 1 and not pd.api.types.is_numeric_dtype(frame[columns[0]]):
        return columns
    candidates = [name for name in columns if holds_prose(frame[name]) or (task == "ner" and holds_lists(frame[name]))]
    # Long labels read as prose too, but they repeat.
    varied = [
        name for name in candidates if len(set(as_texts(spread(frame[name])))) > max(20, len(spread(frame[name])) / 10)
    ]
    candidates = varied if len(candidates) == len(columns) == 2 and len(varied) == 1 and task != "ner" else candidates
    named = _named(candidates or columns, _TEXT_NAMES)
    if len(candidates) == 1 or (len(candidates) == 2 and task in (None, "classify", "regress") and not named):
        return candidates
    if len(named) == 1:
        return named
    example = quoted((candidates or columns or ["COLUMN"])[0])
    raise InputError(
        f"Which column of {table.name} is the text? Say so, as in --text {example}. Its columns: "
        f"{listing(frame.columns, 20)}."
    )


def _label_column(table: Table, columns: list[str], *, required: bool) -> str | None:
    frame = table.frame
    named = _named(columns, _LABEL_NAMES)
    candidates = [name for name in columns if not is_identifier(frame[name]) and not holds_lists(frame[name])]
    if len(named) == 1 or (named and named[0].casefold() in _LABEL_NAMES[:3]):
        return named[0]
    if len(candidates) == 1:
        return candidates[0]
    if not candidates and not required:
        return None
    raise InputError(
        f"Which column of {table.name} is the label? Say so, "
        f"as in --label {quoted((named or candidates or ['COLUMN'])[0])}, "
        f"or train a language model with --task lm. Its columns: {listing(frame.columns, 20)}."
    )


def _task_of_labels(column: pd.Series) -> str:
    values = typed(column).dropna().infer_objects() if column.dtype == object else column.dropna()
    if not pd.api.types.is_numeric_dtype(values) or pd.api.types.is_bool_dtype(values):
        texts = pd.Series(as_texts(spread(column)))
        # A stray word among measurements is a mistake to point out, and no reason for a thousand classes.
        numbers = pd.to_numeric(texts[texts.str.contains(".", regex=False)], errors="coerce").dropna()
        return "regress" if len(numbers) > 0.8 * len(texts) and numbers.nunique() > MOST_INTEGER_CLASSES else "classify"
    return "classify" if (values % 1 == 0).all() and values.nunique() <= MOST_INTEGER_CLASSES else "regress"


def _corpus_task(options: FinetuneOptions) -> str:
    model = options.model or ""
    family = read_json(Path(model) / "config.json", {}).get("model_type", Path(model).name) if model else ""
    return "mlm" if options.mlm_probability or "bert" in family.lower() else "lm"


def _default_model(task: str, texts: pd.Series) -> str:
    letters = [
        character
        for text in as_texts(spread(texts).iloc[:300])
        for character in unicodedata.normalize("NFC", text[:200])
        if character.isalpha()
    ]
    foreign = sum(not character.isascii() for character in letters) / max(len(letters), 1)
    chinese = sum("\u4e00" <= character <= "\u9fff" for character in letters) / max(len(letters), 1)
    if task == "lm":
        return "distilbert/distilgpt2" if foreign < 0.01 else "Qwen/Qwen2.5-0.5B"
    if foreign >= 0.01:
        return (
            "google-bert/bert-base-chinese" if chinese > 0.9 * foreign else "google-bert/bert-base-multilingual-cased"
        )
    return "google-bert/bert-base-cased" if task == "ner" else "distilbert/distilbert-base-uncased"
