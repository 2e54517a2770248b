"""Bring what labelling tools export to the two shapes that training takes: a text and a label, or words and tags."""

import dataclasses
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data.formats import label_studio, squad
from nbtrain.data.tables.columns import holds_prose, match_column, named_as, quoted, spread
from nbtrain.data.tables.marks import has_verdicts, rejected
from nbtrain.data.tables.table import Table
from nbtrain.data.values import is_missing, is_nested, is_several, parse_list, printed
from nbtrain.engines.finetune.data.entities import OUTSIDE, is_tag
from nbtrain.engines.finetune.data.spans import as_tagged_words, holds_spans

TEXT_NAMES = ("text", "sentence", "review", "content", "comment", "message", "tokens", "words")
QUESTION_NAMES, CONTEXT_NAMES = ("question", "query"), ("context", "passage", "paragraph", "document", "text")
ANSWER_NAMES = ("answers", "answer", "answer_text")
_SENTENCE_NAME = re.compile(r"(?i)sent(ence)?[\W_]*(id|idx|index|no|nr|num|number)?")


def in_shape(table: Table, task: str | None, text: list[str] | None, label: str | None) -> Table:
    """The arguments are what is known so far. What the export settles goes into the table's declared roles."""
    if label_studio.is_export(table.frame):
        table = _from_label_studio(table, text, label)
    if squad.is_export(table.frame):
        table = dataclasses.replace(table, frame=squad.flattened(table.frame, table.name), written={})
    frame, roles = table.frame, table.declared.roles
    has_answers = all(named_as(list(frame.columns), names) for names in (QUESTION_NAMES, CONTEXT_NAMES, ANSWER_NAMES))
    if task in ("multilabel", "qa", "seq2seq") or (has_answers and not (task or label or has_verdicts(frame))):
        return table
    label = label or roles.get("label")
    if label and not (label := match_column(frame, label)):
        return table
    if not label and has_verdicts(frame) and "accept" in frame.columns:
        label = roles["label"] = "accept"
    words = match_column(frame, text[0]) if text else None
    candidates = [label] if label else [name for name in frame.columns if name != words]
    if task in (None, "ner"):
        if spans := [name for name in candidates if holds_spans(frame[name])]:
            return _from_spans(table, words, spans[0])
        if tags := [name for name in candidates if _holds_single_tags(frame[name])]:
            return _from_word_rows(table, words, tags[-1])
    if task != "ner":
        single = {name: values for name in candidates if (values := _single_labels(frame[name])) is not None}
        if single:
            table = dataclasses.replace(table, frame=frame.assign(**single))
    return table


def labels_in(cell: Any) -> list[Any] | None:
    """The labels of a list, of a list that a CSV file prints, or of Label Studio's {"choices": [...]}."""
    if isinstance(cell, str) and cell.startswith('{"choices"'):
        with suppress(ValueError):
            cell = json.loads(cell)
    if isinstance(cell, Mapping):
        cell = cell.get("choices")
    elif isinstance(cell, str) and cell.startswith("["):
        cell = parse_list(cell)
    return list(cell) if is_several(cell) and not is_nested(cell) else None


def _single_labels(column: pd.Series) -> Any:
    """The column without the lists around its labels, if it has lists and none holds more than one."""
    if all(labels_in(cell) is None for cell in column.dropna().iloc[:: len(column) // 2000 + 1]):
        return None
    cells = [[cell] if (found := labels_in(cell)) is None else found for cell in column.tolist()]
    if any(len(cell) > 1 for cell in cells) or not any(cells):
        return None
    return pd.Series([cell[0] if cell else None for cell in cells], dtype=object).array


def _from_label_studio(table: Table, text: list[str] | None, label: str | None) -> Table:
    data, labels = label_studio.flattened(table.frame, table.declared)
    if labels.shape[1] == 0:
        raise InputError(f"{table.name} is a Label Studio export with no finished annotation of a text. Export again.")
    if labels.shape[1] == 1:
        labels.columns = pd.Index([label if label in ("annotations", labels.columns[0]) else "label"])
        table.declared.roles["label"] = labels.columns[0]
    elif not label:
        raise InputError(
            f"{table.name} has several annotations. Say which to learn: {_lines('--label', labels.columns)}."
        )
    prose = [name for name in data.columns if name in TEXT_NAMES] or [
        name for name in data.columns if holds_prose(data[name])
    ]
    names = {name: name if name in (text or ()) else f"data.{name}" for name in data.columns}
    if len(prose) == 1 and text in (None, ["data"]):
        names[prose[0]] = table.declared.roles["text"] = text[0] if text else prose[0]
    others = table.frame.drop(columns=["data", "annotations", *names.values(), *labels.columns], errors="ignore")
    frame = pd.concat([data.rename(columns=names), labels, others], axis=1)
    return dataclasses.replace(table, frame=frame, written={})


def _from_spans(table: Table, text: str | None, label: str) -> Table:
    frame = table.frame
    prose = [name for name in frame.columns if name != label and holds_prose(frame[name])]
    named = match_column(frame, table.declared.roles.get("text", "text"))
    if not (text := text or named or (prose[0] if len(prose) == 1 else None)):
        raise InputError(
            f"Which column of {table.name} do the spans in {label} mark? Say so: {_lines('--text', prose)}."
        )
    words, tags = as_tagged_words(
        table.as_written([text])[text],
        frame[label].where(~rejected(frame), None),
        table.name,
        table.declared,
        absent_is_empty=has_verdicts(frame),
    )
    table.declared.roles |= {"task": "ner", "text": text, "label": label}
    shaped = frame.assign(**{text: pd.Series(words, dtype=object).array, label: pd.Series(tags, dtype=object).array})
    return dataclasses.replace(table, frame=shaped, written={})


def _holds_single_tags(column: pd.Series) -> bool:
    values = spread(column).tolist()
    are_tags = all(isinstance(value, str) and " " not in value and is_tag(value) for value in values)
    return are_tags and OUTSIDE in values and any(value.startswith(("B-", "I-")) for value in values)


def _from_word_rows(table: Table, text: str | None, label: str) -> Table:
    frame = table.frame
    sentence = next((name for name in frame.columns if name != text and _SENTENCE_NAME.fullmatch(name)), None)
    others = [name for name in frame.columns if name not in (label, sentence)]
    named = [name for name in others if name.casefold() in ("word", "token", *TEXT_NAMES)]
    text = text or next(iter(named or (others if len(others) == 1 else ())), None)
    if text and sum(" " in word.strip() for word in printed(spread(frame[text]))) > len(spread(frame[text])) / 2:
        return table
    if not sentence or not text:
        raise InputError(
            f"{table.name} has one word in each row, and a tagger needs whole sentences. Add a sentence_id column and "
            "name the words with --text, or gather them into lists, as frame.groupby('sentence').agg(list) does. "
            "--task classify would learn single words."
        )
    # Some tables name a sentence only beside its first word.
    names = frame[sentence].where(~is_missing(frame[sentence])).ffill().astype(str).to_numpy()
    starts = [0, *(row for row in range(1, len(names)) if names[row] != names[row - 1])]
    rows = table.as_written([text])
    if len(untagged := frame.index[is_missing(frame[label]) & ~is_missing(rows[text])]):
        raise InputError(f"{table.name}, row {untagged[0]}: the word has no tag in {label}. Give it one, such as O.")
    present = ~is_missing(rows[text])
    gathered = {
        name: [
            cells[start:end][present[start:end]].tolist()
            for start, end in zip(starts, [*starts[1:], None], strict=True)
        ]
        for name in (text, label)
        for cells in [rows[name].to_numpy(dtype=object)]
    }
    table.declared.roles |= {"task": "ner", "text": text, "label": label, "sentence": sentence}
    table.declared.note(f"{table.name}: gathered the words into {len(starts):,} sentences by {sentence}.")
    shaped = frame.iloc[starts].assign(
        **{name: pd.Series(cells, dtype=object).array for name, cells in gathered.items()}
    )
    return dataclasses.replace(table, frame=shaped, written={})


def _lines(flag: str, names: Any) -> str:
    return listing(f"{flag} {quoted(name)}" for name in (list(names) or ["COLUMN"]))
