"""Work out the columns, the task and the model from the data, where the data makes them plain."""

import dataclasses
import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, OtherEngine, listing
from nbtrain.core.files import read_json
from nbtrain.data.features import NO_TAG
from nbtrain.data.labels import Labels
from nbtrain.data.sources import suffix_of
from nbtrain.data.splits import HELD_OUT
from nbtrain.data.tables.columns import (
    column_names,
    find_column,
    find_columns,
    holds_lists,
    holds_prose,
    is_identifier,
    is_named_as_id,
    named_as,
    quoted,
    split_names,
    spread,
)
from nbtrain.data.tables.fields import fields_of
from nbtrain.data.tables.marks import VERDICT, has_verdicts
from nbtrain.data.tables.table import Table
from nbtrain.data.values import as_texts, is_list, is_missing, is_nested, list_separator, parse_list, printed, typed
from nbtrain.engines.finetune.data.entities import as_words, is_tag
from nbtrain.engines.finetune.data.exports import TEXT_NAMES, labels_in
from nbtrain.engines.finetune.data.label_sets import holds_marks, holds_sets
from nbtrain.engines.finetune.data.recognition import recognise, writes_targets
from nbtrain.engines.finetune.options import CORPUS_TASKS, FinetuneOptions

MOST_INTEGER_CLASSES = 20
SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_FEWEST_LABEL_COLUMNS = 3
"""Two columns of 0 and 1 may as well be a label and something else."""
_LABEL_NAMES = ("label", "labels", "target", "class", "y", "category", "sentiment", "score", "rating", "stars")
_CLASS_ID = re.compile(r"(?i)(label|class|category|intent|topic|target|sentiment|emotion|type)[\W_]*(id|idx|index)")
_LABELS = re.compile(r"(?i)label|class|categor|cats|sentiment|annotation|intent|entit")
_METADATA = re.compile(r"(?i)source|url|split|subset|date|timestamp|file(_?name)?|path|licen[cs]e")
_REPLY_NAMES = ("completion", "response", "output", "chosen")
_PROMPTS_AND_REPLIES = [{prompt, reply} for prompt in ("prompt", "instruction") for reply in _REPLY_NAMES[:3]]
_LABELLED_FORMATS = (".arff", ".xml", ".yaml", ".yml", ".vw")
_LINE_LABELS = (r"^([+-]?\d\d?|[A-Z]+:[a-z]+)\s", r"(?:\s([+-]?\d\d?)|[.\s](@[a-z]+))\s*$")
_TAG_NAMES = ("ner_tags", "tags", "ner", "labels", "label")


def infer(options: FinetuneOptions, table: Table) -> tuple[FinetuneOptions, list[str]]:
    """The options with text, label, task and model filled in, and the flags that would have said the same."""
    frame = table.frame
    # A corpus is read as it lies, whatever its format declares.
    roles = table.declared.roles if options.task in (None, table.declared.roles.get("task", options.task)) else {}
    given_text = options.text or ([roles["text"]] if "text" in roles else None)
    text = find_columns(table, given_text, "--text") if given_text else None
    given_label = options.label or (roles.get("label") if options.task not in CORPUS_TASKS else None)
    labels = [find_column(table, name, "--label") for name in split_names(frame, given_label)] if given_label else []
    label = ",".join(labels) or None
    if not label:
        _hand_over_dialogues(table, text, options)
    splitting = {
        name: find_column(table, value, f"--{name.replace('_', '-')}")
        for name in ("group", "split_by", "weight")
        if (value := getattr(options, name))
    }
    task = options.task
    if (
        not task
        and not label
        and (options.block_size or options.line_by_line or options.prompts or options.mlm_probability)
    ):
        task = _corpus_task(options)
    task = task or (roles.get("task") if roles.get("task") == "ner" else None)
    marks = [VERDICT] if has_verdicts(frame) and frame.shape[1] > 2 else []

    aside = [*splitting.values(), *marks, HELD_OUT]

    def unused() -> list[str]:
        return [name for name in frame.columns if name not in (*(text or ()), *labels, label, *aside)]

    if len(labels) > 1:
        if task not in (None, "multilabel"):
            raise InputError(f"--task {task} takes one --label. Several columns of 0 and 1 are --task multilabel.")
        task = "multilabel"
    elif reading := recognise(table, task, text, label, options.model, aside):
        task, text, label = reading
    if task in (None, "ner") and (tags := _tag_column(frame, [label] if label else unused(), sure=task == "ner")):
        task, label = "ner", tags
    text = text or _text_columns(table, [*unused(), *splitting.values()], task)
    if task in (None, "multilabel") and not label and (labels := _mark_columns(frame, unused(), sure=bool(task))):
        task, label = "multilabel", ",".join(labels)
    if task not in CORPUS_TASKS and not label and not (task == "embed" and len(text) > 1):
        label = _label_column(table, unused(), required=task is not None, others=marks)
    if both := next((name for name in text if name in (label, *labels)), None):
        raise InputError(f"{quoted(both)} is both --text and --label. Name two different columns.")
    if not task and not label and len(text) > 1:
        _label_column(table, [], required=True)
    if not task and label and (label in table.declared.classes or _CLASS_ID.fullmatch(label)):
        task = "classify"
    if not task and not label and not options.text and frame.shape[1] == 1:
        _refuse_labelled_lines(table, options)
    task = task or (_task_of_labels(frame[label]) if label else _corpus_task(options))
    if task == "classify" and not options.task and _has_several_labels(frame[text[0]], frame[label]):
        task = "multilabel"
    for name in text:
        as_texts(spread(frame[name]))  # Refuses objects.
    is_fine_grained = task == "classify" and len(text) == 1 and has_many_classes(frame[label])
    model = options.model or _default_model(task, frame[text[0]], is_fine_grained)

    chosen: dict[str, Any] = {"task": task, "text": text, "label": label, "model": model}
    flags = [
        f"--{name} {quoted(*value) if name == 'text' else quoted(value)}"
        for name, value in chosen.items()
        if value and not getattr(options, name) and not (name == "text" and frame.shape[1] == 1)
    ]
    chosen.update(splitting)
    return dataclasses.replace(options, **chosen), flags


def has_many_classes(labels: pd.Series) -> bool:
    return len(Labels.of(pd.Series(printed(labels[~is_missing(labels)])))) > MOST_INTEGER_CLASSES


def _has_several_labels(texts: pd.Series, labels: pd.Series) -> bool:
    """A list that is always as long as its text has a tag for each word."""
    pairs = zip(texts.iloc[:200], labels.iloc[:200], strict=True)
    are_tags = all(len(labels_in(cell) or ()) == len(as_words(words)) for words, cell in pairs)
    return not are_tags and holds_sets(labels)


def _mark_columns(frame: pd.DataFrame, columns: list[str], *, sure: bool) -> list[str]:
    """A column of 0 and 1 for each label, if nothing else could be the label."""
    marks = [name for name in columns if holds_marks(frame[name])]
    rivals = [name for name in columns if name not in marks and not is_identifier(frame[name])]
    if sure:
        return marks if len(marks) > 1 and not named_as(rivals, _LABEL_NAMES) else []
    has_rival = named_as(columns, _LABEL_NAMES) or any(not is_named_as_id(name) for name in rivals)
    return marks if len(marks) >= _FEWEST_LABEL_COLUMNS and not has_rival else []


def _hand_over_dialogues(table: Table, text: list[str] | None, options: FinetuneOptions) -> None:
    def is_dialogue(cell: Any) -> bool:
        cell = parse_list(cell) if isinstance(cell, str) and cell.startswith("[{") else cell
        first = cell[0] if cell is not None and is_list(cell) and len(cell) else None
        return isinstance(first, Mapping) and ({"role", "content"} <= first.keys() or {"from", "value"} <= first.keys())

    has_text = bool(named_as(list(table.frame.columns), TEXT_NAMES))
    for name in text or ([] if has_text else table.frame.columns):
        if any(map(is_dialogue, table.frame[name].iloc[:20])):
            raise OtherEngine(f"{table.name} holds conversations", "rlhf", {"stages": "sft"})
    names = {name.casefold() for name in table.frame.columns if not is_named_as_id(name)}
    is_plain = not (options.task or text or writes_targets(options.model))
    if is_plain and names - {"system", "input", "history"} in _PROMPTS_AND_REPLIES:
        raise OtherEngine(f"{table.name} holds prompts and replies", "rlhf", {"stages": "sft"})


def _refuse_labelled_lines(table: Table, options: FinetuneOptions) -> None:
    """Text in which labels lie unread would otherwise train a language model."""
    advice = "Save it as CSV or JSON Lines with a text and a label, or add --task lm to learn it as running text."
    for path in options.data.paths:
        if (suffix := suffix_of(path)) in _LABELLED_FORMATS:
            raise InputError(f"{path.name} is {suffix[1:].upper()}, whose fields nbtrain does not read. {advice}")
    lines = [line[:200] + line[200:][-200:] for line in printed(spread(table.frame.iloc[:, 0]))]
    for pattern, place in zip(_LINE_LABELS, ("begin", "end"), strict=True):
        found = [match[match.lastindex or 0] for line in lines if (match := re.search(pattern, line))]
        is_counting = sum(a.isdigit() and b == str(int(a) + 1) for a, b in pairwise(found)) > 0.8 * len(found)
        if len(found) > 0.95 * len(lines) and 1 < len(set(found)) < len(lines) / 3 and not is_counting:
            labels = listing(sorted(set(found)))
            raise InputError(f"The lines of {table.name} {place} with what look like labels ({labels}). {advice}")


def _tag_column(frame: pd.DataFrame, columns: list[str], *, sure: bool) -> str | None:
    def holds_tags(name: str) -> bool:
        cells = spread(frame[name]).iloc[:50]
        rows = [as_words(value[:2000] if isinstance(value, str) and value[0] != "[" else value) for value in cells]
        return any(len(row) > 1 and is_tag(row[0]) for row in rows) and all(
            is_tag(tag) or tag == NO_TAG for row in rows for tag in row
        )

    by_name = named_as(columns, _TAG_NAMES if sure else _TAG_NAMES[:1])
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
        name for name in candidates if len(set(printed(spread(frame[name])))) > max(20, len(spread(frame[name])) / 10)
    ]
    candidates = varied if len(candidates) == len(columns) == 2 and len(varied) == 1 and task != "ner" else candidates
    named = named_as(candidates or columns, TEXT_NAMES)
    if len(candidates) == 1 or (
        len(candidates) == 2 and task in (None, "classify", "regress", "multilabel") and not named
    ):
        return candidates
    if len(named) == 1:
        return named
    nested = [name for name in column_names(table) if name not in frame.columns]
    example = quoted((candidates or nested or columns or ["COLUMN"])[0])
    raise InputError(
        f"Which column of {table.name} is the text? Say so, as in --text {example}. Its columns: "
        f"{listing(column_names(table), 20)}."
    )


def _label_column(table: Table, columns: list[str], *, required: bool, others: Sequence[str] = ()) -> str | None:
    """None only if no column could be a label, so that the text is a corpus. `others` could be, but are never taken."""
    frame = table.frame
    named = named_as(columns, _LABEL_NAMES) or [name for name in columns if _CLASS_ID.fullmatch(name)]
    possible = [name for name in columns if not is_identifier(frame[name]) and len(spread(frame[name]))]
    nested = [name for name in possible if holds_lists(frame[name]) or any(map(is_nested, spread(frame[name])))]
    candidates = [name for name in possible if name not in nested and not is_named_as_id(name)]
    declared = [name for name in columns if name in table.declared.classes]
    if len(named) == 1 or (named and named[0].casefold() in _LABEL_NAMES[:3]):
        return named[0]
    sets = [name for name in nested if len(possible) == 1 and holds_sets(frame[name])]
    for found in (declared, candidates, sets):
        if len(found) == 1 and (required or not _METADATA.fullmatch(found[0])):
            return found[0]
    # Objects beside a text are a corpus's metadata, unless they are named as labels are.
    doubtful = [
        name
        for name in possible
        if name not in nested or holds_lists(frame[name]) or _LABELS.search(" ".join(fields_of(frame[name].iloc[:100])))
    ]
    if not doubtful and not others and not required:
        return None
    inner = [field for name in nested for field in fields_of(frame[name].iloc[:100]) if _LABELS.search(field)]
    readings = list(dict.fromkeys([*named, *candidates, *inner] or [*doubtful, *others] or ["COLUMN"]))
    marks = [name for name in candidates if holds_marks(frame[name])]
    several = f" To learn several labels at once, use --label {quoted(*marks)}." if len(marks) > 1 else ""
    replies = " To learn to write its replies, use %rlhf." if named_as(list(frame.columns), _REPLY_NAMES) else ""
    raise InputError(
        f"Which column of {table.name} is the label? Say so, "
        f"as in {' or '.join(f'--label {quoted(name)}' for name in readings[:5])}, "
        f"or train a language model with --task lm.{several}{replies} Its columns: {listing(column_names(table), 20)}."
    )


def _task_of_labels(column: pd.Series) -> str:
    present = column[~is_missing(column)]
    values = typed(present).infer_objects() if column.dtype == object else present
    if not pd.api.types.is_numeric_dtype(values) or pd.api.types.is_bool_dtype(values):
        # A stray word among measurements is a mistake to point out, and no reason for another task.
        texts = pd.Series(printed(spread(column)), dtype="str")
        numeric = texts[texts.str.fullmatch(r"\s*[+-]?\d+([.,]\d+)?\s*")]
        if not 0.8 * len(texts) < len(numeric) < len(texts) or list_separator(texts, ","):
            return "classify"
        if not pd.api.types.is_numeric_dtype(values := typed(numeric)):
            return "classify"
    return "classify" if (values % 1 == 0).all() and values.nunique() <= MOST_INTEGER_CLASSES else "regress"


def _corpus_task(options: FinetuneOptions) -> str:
    model = options.model or ""
    family = read_json(Path(model) / "config.json", {}).get("model_type", Path(model).name) if model else ""
    return "mlm" if options.mlm_probability or "bert" in family.lower() else "lm"


def _default_model(task: str, texts: pd.Series, is_fine_grained: bool) -> str:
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
    if task == "seq2seq":
        return "google/flan-t5-small" if foreign < 0.01 else "google/mt5-small"
    if task == "embed":
        return SENTENCE_ENCODER if foreign < 0.01 else "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    if foreign >= 0.01:
        return (
            "google-bert/bert-base-chinese" if chinese > 0.9 * foreign else "google-bert/bert-base-multilingual-cased"
        )
    if task == "qa":
        return "distilbert/distilbert-base-cased-distilled-squad"
    if is_fine_grained:  # Many classes mean few rows for each, and a sentence encoder already tells them apart.
        return SENTENCE_ENCODER
    return "google-bert/bert-base-cased" if task == "ner" else "distilbert/distilbert-base-uncased"
