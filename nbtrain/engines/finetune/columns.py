"""What is known of a table's columns while the task is being worked out, and the names that say what each holds."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data.columns import Table, has_verdicts, is_identifier, match_column, named_as, quoted, with_fields
from nbtrain.data.formats import annotated
from nbtrain.data.kinds import CATEGORY, LIST, TEXT, is_named_as_id, kind_of, spread
from nbtrain.data.values import is_nested, is_several, parse_list, printed

if TYPE_CHECKING:
    from nbtrain.engines.finetune.options import FinetuneOptions

TEXT_NAMES = ("text", "sentence", "review", "content", "comment", "message", "tokens", "words")
QUESTION_NAMES, CONTEXT_NAMES = ("question", "query"), ("context", "passage", "paragraph", "document", "text")
ANSWER_NAMES = ("answers", "answer", "answer_text")
LABEL_NAMES = ("label", "labels", "target", "class", "y", "category", "sentiment", "score", "rating", "stars")
_PASSAGES = re.compile(r"(hard_)?(pos|neg)(itive|ative)?s?(_(ctxs|passages?|contexts?))?")
_NUMBERED_PASSAGE = re.compile(r"(?i)((?:hard_)?(?:pos|neg)(?:itive|ative)?)[ _]?\d+")
CLASS_ID = re.compile(r"(?i)(label|class|category|intent|topic|target|sentiment|emotion|type)[\W_]*(id|idx|index)")


@dataclass
class Reading:
    """Tasks that recognise the table fill in `text` and `labels`."""

    table: Table
    options: FinetuneOptions
    text: list[str] | None
    labels: list[str]
    aside: list[str]
    """The columns that have another use."""
    is_sure: bool = False
    """Whether the task that is asked has been named, and so need not be told from the others."""

    @property
    def frame(self) -> pd.DataFrame:
        return self.table.frame

    @property
    def label(self) -> str | None:
        return ",".join(self.labels) or None

    @property
    def free(self) -> list[str]:
        """Return the columns that have no use yet."""
        return [name for name in self.frame.columns if name not in (*(self.text or ()), *self.labels, *self.aside)]

    @property
    def declares_classes(self) -> bool:
        if self.given_kind:
            return self.given_kind == CATEGORY
        return bool(self.label and (self.label in self.table.declared.classes or CLASS_ID.fullmatch(self.label)))

    @property
    def given_kind(self) -> str | None:
        """Return what --types says that the label is."""
        kind = self.table.declared.kinds.get(self.label or "")
        return kind.name if kind else None

    def take(self, text: list[str] | None, label: str | None) -> bool:
        self.text, self.labels = text, [label] if label else []
        return True


def labels_in(cell: Any) -> list[Any] | None:
    """Return the labels of a list, of a list that a CSV file prints, or of Label Studio's {"choices": [...]}."""
    if isinstance(cell, str) and cell.startswith('{"choices"'):
        with suppress(ValueError):
            cell = json.loads(cell)
    if isinstance(cell, Mapping):
        cell = cell.get("choices")
    elif isinstance(cell, str) and cell.startswith("["):
        cell = parse_list(cell)
    return list(cell) if is_several(cell) and not is_nested(cell) else None


def may_be_label(column: pd.Series, *, numbers: bool = False) -> bool:
    """Say whether a column has a few values that repeat or, with `numbers`, a measurement."""
    sample = printed(spread(column))
    if is_named_as_id(str(column.name)) or is_identifier(column):
        return False
    is_measured = numbers and pd.api.types.is_numeric_dtype(column)
    return 1 < len(set(sample)) <= (len(sample) if is_measured else min(20, len(sample) // 2))


def is_varied(table: Table, name: str, share: float) -> bool:
    """Say whether a column holds prose that seldom repeats, unlike long class names."""
    sample = printed(spread(table.frame[name]))
    return holds_texts(table, name) and len(set(sample)) > max(share * len(sample), min(20, 0.7 * len(sample)))


def holds_texts(table: Table, name: str) -> bool:
    """Say whether a column holds prose, or lists of sentences."""
    column = table.frame[name]
    if table.kind(name).name != LIST or column.dtype != object:
        return table.kind(name).name == TEXT
    items = spread(spread(column).explode())
    is_wordy = len(items) and np.median([str(item).count(" ") for item in items]) > 3
    return bool(is_wordy) and kind_of(items).name == TEXT


def suggested_flags(flag: str, names: Iterable[str]) -> str:
    return listing(f"{flag} {quoted(name)}" for name in (list(names) or ["COLUMN"]))


def unpacked(table: Table, text: list[str] | None, label: str | None) -> Table:
    """Flatten what Label Studio and SQuAD nest. What an export settles goes into the table's declared roles."""
    if annotated.is_label_studio(table.frame):
        table = _from_label_studio(table, text, label)
    if annotated.is_squad(table.frame):
        table = dataclasses.replace(table, frame=annotated.flat_squad(table.frame, table.name), written={})
    return _with_passages_plain(_with_series_gathered(_unwrapped(table, text), text))


def _unwrapped(table: Table, text: list[str] | None) -> Table:
    """Open the objects of a table that has nothing else, so that their fields can be recognised by name."""
    frame = table.frame
    names = [name for name in frame.columns if not is_named_as_id(name)]
    if text or len(names) != 1 or not len(frame) or not isinstance(frame[names[0]].iloc[0], Mapping):
        return table
    fields = [f"{names[0]}.{key}" for key in dict.fromkeys(key for cell in spread(frame[names[0]]) for key in cell)]
    opened = with_fields(frame, fields)
    return dataclasses.replace(table, frame=opened.drop(columns=names)) if opened.shape[1] > frame.shape[1] else table


def _with_series_gathered(table: Table, text: list[str] | None) -> Table:
    """Make one list of negative_1, negative_2 and so on, unless --text names one of them."""
    series: dict[str, list[str]] = {}
    for name in table.frame.columns:
        if numbered := _NUMBERED_PASSAGE.fullmatch(name):
            series.setdefault(numbered[1], []).append(name)
    for stem, names in series.items():
        if stem not in table.frame and not set(names) & set(text or ()) and table.texts(names):
            table = gathered(table, names, stem)
            table.declared.note(f"{table.name}: {stem} is the list of {listing(names)}.")
    return table


def gathered(table: Table, names: list[str], into: str) -> Table:
    """Return the table with a list of the texts in these columns, in their place."""
    rows = zip(*(table.as_written(names)[name] for name in names), strict=True)
    lists = [[text for text in row if isinstance(text, str) and text.strip()] for row in rows]
    frame = table.frame.drop(columns=names).assign(**{into: pd.Series(lists, dtype=object).array})
    written = {name: column for name, column in table.written.items() if name not in names}
    return dataclasses.replace(table, frame=frame, written=written)


def _with_passages_plain(table: Table) -> Table:
    """Read a passage that is an object, as DPR's are, as its title and its text."""

    def plain(cell: Any) -> Any:
        if is_several(cell):
            return list(map(plain, cell))
        is_passage = isinstance(cell, Mapping) and isinstance(cell.get("text"), str)
        return " ".join(filter(None, (cell.get("title"), cell["text"]))) if is_passage else cell

    frame = table.frame
    names = [
        name
        for name in frame.columns
        if _PASSAGES.fullmatch(name.rpartition(".")[2].casefold()) and frame[name].dtype == object
    ]
    cells = {name: pd.Series(list(map(plain, frame[name])), dtype=object).array for name in names}
    return dataclasses.replace(table, frame=frame.assign(**cells)) if cells else table


def holds_answers(frame: pd.DataFrame) -> bool:
    return all(named_as(list(frame.columns), names) for names in (QUESTION_NAMES, CONTEXT_NAMES, ANSWER_NAMES))


def label_candidates(table: Table, text: list[str] | None, label: str | None) -> list[str]:
    """Return the columns that may hold the labels, as far as `text` and `label` are known."""
    frame, roles = table.frame, table.declared.roles
    if label := label or roles.get("label"):
        return list(filter(None, [match_column(frame, label)]))
    if has_verdicts(frame) and "accept" in frame.columns:
        roles["label"] = "accept"
        return ["accept"]
    words = match_column(frame, text[0]) if text else None
    return [name for name in frame.columns if name != words]


def with_single_labels(table: Table, text: list[str] | None, label: str | None) -> Table:
    """Take labels out of the lists that labelling tools put each one in."""
    frame, candidates = table.frame, label_candidates(table, text, label)
    single = {name: values for name in candidates if (values := _single_labels(frame[name])) is not None}
    return dataclasses.replace(table, frame=frame.assign(**single)) if single else table


def _single_labels(column: pd.Series) -> Any:
    """Return the column without the lists around its labels, if it has lists and none holds more than one."""
    if all(labels_in(cell) is None for cell in column.dropna().iloc[:: len(column) // 2000 + 1]):
        return None
    cells = [[cell] if (found := labels_in(cell)) is None else found for cell in column.tolist()]
    if any(len(cell) > 1 for cell in cells) or not any(cells):
        return None
    return pd.Series([cell[0] if cell else None for cell in cells], dtype=object).array


def _from_label_studio(table: Table, text: list[str] | None, label: str | None) -> Table:
    data, labels = annotated.flat_label_studio(table.frame, table.declared)
    if labels.shape[1] == 0:
        raise InputError(f"{table.name} is a Label Studio export with no finished annotation of a text. Export again.")
    if labels.shape[1] == 1:
        labels.columns = pd.Index([label if label in ("annotations", labels.columns[0]) else "label"])
        table.declared.roles["label"] = labels.columns[0]
    elif not label:
        raise InputError(
            f"{table.name} has several annotations. Say which to learn: {suggested_flags('--label', labels.columns)}."
        )
    prose = [name for name in data.columns if name in TEXT_NAMES] or Table("", data).texts(data.columns)
    names = {name: name if name in (text or ()) else f"data.{name}" for name in data.columns}
    if len(prose) == 1 and text in (None, ["data"]):
        names[prose[0]] = table.declared.roles["text"] = text[0] if text else prose[0]
    others = table.frame.drop(columns=["data", "annotations", *names.values(), *labels.columns], errors="ignore")
    frame = pd.concat([data.rename(columns=names), labels, others], axis=1)
    return dataclasses.replace(table, frame=frame, written={})
