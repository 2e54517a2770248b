"""--task multilabel: several labels a row, as lists, as joined cells such as a|b, or as columns of 0 and 1."""

from __future__ import annotations

import csv
import dataclasses
import re
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data import limits
from nbtrain.data.columns import Table, is_identifier, named_as, quoted, split_names
from nbtrain.data.findings import Findings
from nbtrain.data.kinds import IMAGE, is_named_as_id, kind_of, spread
from nbtrain.data.labels import UNKNOWN, Labels, label_key
from nbtrain.data.values import NO_NUMBER, is_blank, is_nested, list_separator, parse_list, printed
from nbtrain.engines.finetune.columns import LABEL_NAMES, Reading, labels_in
from nbtrain.engines.finetune.tasks.base import has_head, label_names
from nbtrain.engines.finetune.tasks.ner import as_words
from nbtrain.engines.finetune.tasks.whole_text import Labelling, faster_head, macro_f1
from nbtrain.training.evaluation import Evaluation, Measure, Measures, Tally, mean_of, share_of

if TYPE_CHECKING:
    from nbtrain.engines.finetune.options import FinetuneOptions

_YES, _NO = {"1", "true", "yes", "x"}, {"0", "false", "no"}
_SEPARATORS = "|;,#"
_RARER_SEPARATORS = "\n/+ "
_FEWEST_LABEL_COLUMNS = 3
"""Two columns of 0 and 1 may as well be a label and something else."""
_THRESHOLDS = 1 / (1 + np.exp(-np.linspace(-5, 3, 81)))
_SMOOTHING = np.exp(-0.5 * ((np.arange(81)[:, None] - np.arange(81)) / 3) ** 2)
_FEWEST_POSITIVES = 10


@dataclass(frozen=True, kw_only=True)
class Multilabel(Labelling):
    name, head = "multilabel", "nbtrain.engines.finetune.heads.whole_text:MultilabelHead"
    metrics = ("f1", "micro_f1", "precision", "recall", "exact_match", "loss")
    review_form, suspect_above, untuned = "set", 0.8, " or tuned thresholds"
    takes_several_labels, answer_array = True, "probabilities"

    label_columns: list[str] = field(default_factory=list)
    """Where each of several labels has a column of its own."""
    separator: str | None = None
    """What joins several labels in a cell."""
    multi_hot: int | None = None
    """The number of labels, where a cell lists a 0 or a 1 for each."""
    thresholds: list[float] = field(default_factory=list)

    @classmethod
    def claims_table(cls, reading: Reading) -> bool:
        return len(reading.labels) > 1

    @classmethod
    def claims_labels(cls, reading: Reading) -> bool:
        if reading.labels:
            return False
        reading.labels = _mark_columns(reading.frame, reading.free, sure=reading.is_sure)
        return bool(reading.labels)

    @classmethod
    def suits(cls, reading: Reading) -> bool:
        assert reading.text
        return bool(reading.label) and _has_several_labels(reading.frame[reading.text[0]], reading.frame[reading.label])

    @classmethod
    def recipe(cls, options: FinetuneOptions, table: Table) -> dict[str, Any]:
        return faster_head(options)

    @classmethod
    def of_foreign(cls, name: str, config: Any) -> Self | None:
        if not has_head(config, cls.architecture) or config.problem_type != "multi_label_classification":
            return None
        return cls(text=["text"], label="label", classes=label_names(config))

    @classmethod
    def shaped(cls, table: Table, text: list[str] | None, label: str | None) -> Table:
        return table

    @classmethod
    def of(cls, options: FinetuneOptions, table: Table) -> Self:
        task, names = super().of(options, table), split_names(table.frame, str(options.label))
        if len(names) > 1:
            return dataclasses.replace(task, label_columns=names)
        return dataclasses.replace(task, **_form_of(table.as_written(names)[task.label]))

    @property
    def targets(self) -> list[str]:
        return self.label_columns or super().targets

    @property
    def text_targets(self) -> list[str]:
        return [] if self.label_columns else self.targets

    def unusable(self, frame: pd.DataFrame, source: str, findings: Findings) -> dict[str, np.ndarray]:
        return {"with no label": _unlabelled(frame, self)}

    def described(self, train: pd.DataFrame, held: pd.DataFrame, options: FinetuneOptions, findings: Findings) -> Self:
        return dataclasses.replace(self, classes=_describe(self, train, held, findings).classes)

    def shown_targets(self, rows: pd.DataFrame) -> list[str]:
        matrix = label_matrix(label_sets(rows, self), self.labels)[0]
        return [", ".join(np.array(self.labels.names)[row]) or "(no label)" for row in matrix]

    def chosen_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(probabilities >= np.array(self.thresholds or 0.5))

    def class_counts(self, tally: Tally) -> np.ndarray:
        truth, predicted = tally["truth"], self._chosen_in(tally)
        counts = np.stack([(truth & predicted).sum(0), truth.sum(0), predicted.sum(0)])
        return np.column_stack([counts, [0, tally["unseen"].sum(), 0]])

    @property
    def measures(self) -> Measures:
        def mean_share(tally: Tally, *, of_predicted: bool) -> float:
            right, true, predicted = self.class_counts(tally)
            shares = right / (predicted if of_predicted else true).clip(1)
            return float(np.mean(shares[true + predicted > 0]))

        def is_exact(tally: Tally) -> np.ndarray:
            same = self._chosen_in(tally) == tally["truth"]
            return np.asarray(same.all(axis=1) & (tally["unseen"] == 0))

        return {
            "f1": Measure(lambda tally: macro_f1(*self.class_counts(tally))),
            "micro_f1": Measure(lambda tally: macro_f1(*self.class_counts(tally).sum(axis=1, keepdims=True))),
            "precision": Measure(partial(mean_share, of_predicted=True)),
            "recall": Measure(partial(mean_share, of_predicted=False)),
            "exact_match": share_of(is_exact),
            "loss": mean_of("loss", is_share=False),
        }

    def tuned(self, tally: Tally) -> Self:
        return dataclasses.replace(self, thresholds=_best_thresholds(tally["probabilities"], tally["truth"]))

    def tuned_outputs(self, tally: Tally) -> Tally:
        return {"chosen": self.chosen_labels(tally["probabilities"])}

    def _chosen_in(self, tally: Tally) -> np.ndarray:
        return tally["chosen"] if "chosen" in tally else self.chosen_labels(tally["probabilities"])

    def is_suspect(self, rows: pd.DataFrame, scores: np.ndarray, instead: np.ndarray) -> np.ndarray:
        """Doubt a label only where the model, at that label's own threshold, says otherwise."""
        odd = instead.astype(int)
        is_given = label_matrix(label_sets(rows, self), self.labels)[0][np.arange(len(rows)), odd]
        thresholds = np.array(self.thresholds)[odd] if self.thresholds else 0.5
        return np.asarray((np.where(is_given, 1 - scores, scores) >= thresholds) != is_given)

    def by_class(self, tally: Tally) -> pd.DataFrame:
        return super().by_class(tally).assign(threshold=self.thresholds or 0.5)

    def unseen_rows(self, evaluation: Evaluation) -> int:
        return int((evaluation.tally["unseen"] > 0).sum())

    def suggestions(self, rows: pd.DataFrame, instead: np.ndarray) -> tuple[list[Any], list[Any]]:
        """Suggest each row's labels with its least likely yes or no turned round."""
        sets = [self.as_classes(labels) for labels in label_sets(rows, self)]
        return sets, [
            [label for label in labels if label != odd] if odd in labels else [*labels, odd]
            for labels, odd in zip(sets, self.labels.take(instead.astype(int)), strict=True)
        ]

    def new_cell(self, label: Any, column: pd.Series, old: Any) -> Any:
        if not self.label_columns:
            return _as_cell(list(map(self.class_named, label)), old, self)
        is_given = column.name in label
        if column.dtype.kind == "b":
            return is_given
        return int(is_given) if column.dtype.kind in "iuf" else str(int(is_given))

    def card_answers(self, results: pd.DataFrame) -> list[Any]:
        return [sorted(Labels(labels).names) for labels in results["prediction"]]

    def blanks(self, export: Path) -> dict[str, Any]:
        thresholds = self.thresholds or [0.5] * len(self.classes)
        return super().blanks(export) | {"LABEL_THRESHOLDS": dict(zip(self.labels.names, thresholds, strict=True))}


def set_in(cell: Any) -> list[Any] | None:
    """Return a cell's labels, also those of a Python set or a Postgres array, as a CSV file holds them."""
    if cell == "set()" if isinstance(cell, str) else isinstance(cell, set | frozenset):
        return [] if isinstance(cell, str) else sorted(cell, key=str)
    if isinstance(cell, str) and re.fullmatch(r"\{[^{}:\n]*\}", cell):
        inside = cell[1:-1]
        return parse_list(f"[{inside}]") or next(csv.reader([inside], skipinitialspace=True))
    return labels_in(cell)


def holds_sets(column: pd.Series) -> bool:
    """Say whether some row plainly has several labels."""
    if pd.api.types.is_numeric_dtype(column):
        return False
    cells = column if column.dtype == object else column.drop_duplicates()
    return any(len(set_in(cell) or ()) > 1 for cell in cells) or bool(separator_of(column))


def holds_marks(column: pd.Series) -> bool:
    """Say whether it says yes or no, as a label's own column does."""
    keys = {label_key(value) for value in set(printed(spread(column)))}
    return bool(keys) and keys <= _YES | _NO


def separator_of(column: pd.Series, *, sure: bool = False) -> str | None:
    """If it is `sure` that rows have several labels, any usual separator will do."""
    texts = {cell for cell in column.tolist() if isinstance(cell, str) and set_in(cell) is None}
    found = list_separator(texts)
    return found or next((mark for mark in _SEPARATORS[:3] if sure and any(mark in text for text in texts)), None)


def _form_of(column: pd.Series) -> dict[str, Any]:
    """Return how the training data's cells hold their labels."""
    lists = [found for cell in spread(column) if (found := set_in(cell)) is not None]
    # A list of names never repeats one.
    if len({len(found) for found in lists}) == 1 and all(map(_is_multi_hot, lists)) and any(map(_repeats, lists)):
        return {"multi_hot": len(lists[0])}
    texts = {cell for cell in column.tolist() if isinstance(cell, str) and set_in(cell) is None}
    separator = separator_of(column, sure=True) or list_separator(texts, _RARER_SEPARATORS)
    return {"separator": separator}


def _is_multi_hot(values: list[Any]) -> bool:
    return all(label_key(str(value)) in _YES | _NO for value in values)


def _repeats(values: list[Any]) -> bool:
    return len(set(values)) < len(values)


def _unlabelled(frame: pd.DataFrame, task: Multilabel) -> np.ndarray:
    """Return a mask of the rows whose labels are unknown.

    An empty list, or a blank among joined cells, says that none applies.
    """
    if task.label_columns:
        return np.asarray(np.isnan(_marks(frame, task)).any(axis=1))
    column = frame[task.label]
    if all(set_in(cell) is None for cell in spread(column)):
        return np.zeros(len(frame), dtype=bool)
    return is_blank(column) & np.array([set_in(cell) is None for cell in column], dtype=bool)


def label_sets(frame: pd.DataFrame, task: Multilabel) -> list[list[Any]]:
    """Return each row's labels, as they were written."""
    if task.label_columns:
        return [[task.label_columns[place] for place in np.flatnonzero(row == 1)] for row in _marks(frame, task)]
    column = frame[task.label]
    sets: list[list[Any]] = []
    # Other data may join its labels in another way than the training data did.
    has_own = any(mark in name for name in map(str, task.classes) for mark in _SEPARATORS)
    separator = task.separator if has_own or not task.classes else separator_of(column, sure=True) or task.separator
    for index, cell, blank in zip(column.index, column.tolist(), is_blank(column), strict=True):
        several = set_in(cell)
        if several and task.multi_hot and _is_multi_hot(several) and len(several) > 1:
            if len(several) != task.multi_hot:
                raise InputError(
                    f"Row {index}, column {column.name} has {len(several)} values, and there are {task.multi_hot} "
                    "labels. Give a 0 or a 1 for each."
                )
            sets.append([place for place, value in enumerate(several) if label_key(str(value)) in _YES])
        elif several is not None:
            sets.append([label for label in several if label is not None and str(label).strip()])
        elif is_nested(cell):
            raise InputError(f"Row {index}, column {column.name} holds objects. Name the field that lists the labels.")
        elif isinstance(cell, str):
            sets.append([part.strip() for part in (cell.split(separator) if separator else [cell]) if part.strip()])
        else:
            sets.append([] if blank else [cell])
    return sets


def label_matrix(sets: list[list[Any]], labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """Return which labels each row has, and how many more it has that are not among `labels`."""
    rows = np.repeat(np.arange(len(sets)), [len(found) for found in sets])
    ids = labels.ids(pd.Series(list(chain.from_iterable(sets)), dtype=object))
    matrix = np.zeros((len(sets), len(labels)), dtype=bool)
    matrix[rows[ids != UNKNOWN], ids[ids != UNKNOWN]] = True
    return matrix, np.bincount(rows[ids == UNKNOWN], minlength=len(sets))


def _as_cell(labels: list[Any], like: Any, task: Multilabel) -> Any:
    """Write these labels in the form of the cell that they replace."""
    labels = [int(place in labels) for place in range(task.multi_hot)] if task.multi_hot else labels
    if set_in(like) is not None or not (task.separator or len(labels) == 1):
        return str(labels) if isinstance(like, str) else labels
    return (task.separator or "").join(map(str, labels))


def _describe(task: Multilabel, train: pd.DataFrame, held: pd.DataFrame, findings: Findings) -> Multilabel:
    sets = label_sets(train, task)
    flat = list(chain.from_iterable(sets))
    name = quoted(*task.label_columns or [str(task.label)])
    if not flat:
        raise InputError(f"No training row has any label in {name}. Check --label.")
    if all(isinstance(label, str) and re.fullmatch(r"0|[1-9]\d{0,8}", label) for label in flat):
        flat = list(map(int, flat))
    given: list[Any] = task.label_columns or list(range(task.multi_hot or 0))
    labels = Labels(given) if given else Labels.of(pd.Series(flat, dtype=object))
    if len(labels) > limits.CLASSES or len(labels) > max(len(flat) / 2, 50):
        raise InputError(
            f"{name} has {len(labels):,} different labels in {len(train):,} rows, too many. Check --label."
        )
    task = dataclasses.replace(task, classes=labels.values)
    (matrix, _), (held_matrix, unseen) = label_matrix(sets, labels), label_matrix(label_sets(held, task), labels)
    if unseen.any() and not held_matrix.any():
        raise InputError(f"No evaluation label occurs in training, which has {listing(labels.names)}. Use one coding.")
    if unseen.any():
        findings.warnings.append(
            f"{counted(int((unseen > 0).sum()), 'evaluation row')} have labels that training never shows, which will "
            "count as missed. Add training rows for them, or drop them."
        )
    if labels.merged:
        findings.notes.append(
            f"Merged labels that differ only in case, spaces or a final dot: {listing(labels.merged)}."
        )
    per_row, counts = matrix.sum(axis=1), matrix.sum(axis=0)
    if task.multi_hot:
        findings.notes.append(f"Each list has a 0 or a 1 for each label, which are named 0 to {task.multi_hot - 1}.")
    if task.separator:
        findings.notes.append(f"Labels are split at {task.separator!r}.")
    findings.notes.append(f"A row has {per_row.mean():.2f} labels on average, and up to {per_row.max()}.")
    if none := int((per_row == 0).sum()):
        findings.notes.append(
            f"{counted(none, 'training row')} have no label, which is learned too. Drop any that are unfinished."
        )
    if (per_row == 1).all():
        findings.warnings.append(
            "Every row has exactly one label. If a text has a row for each of its labels, gather them first, as "
            "frame.groupby(text)[label].agg(list) does. Otherwise --task classify suits better."
        )
    if unknown := [name for name in labels.names if name.casefold() in NO_NUMBER and name.casefold() != "none"]:
        findings.warnings.append(
            f"{listing(unknown)} is learned as a label. If it means that none applies, leave those cells blank."
        )
    if rare := [name for name, count in zip(labels.names, counts, strict=True) if count < 2]:
        findings.warnings.append(f"At most one training row has the label {listing(rare)}. Mend a typo, or add rows.")
    table = pd.DataFrame({"label": labels.names, "train": counts, "eval": held_matrix.sum(axis=0)})
    table = table if len(held_matrix) else table.drop(columns="eval")
    findings.tables["Labels"] = table if len(table) <= 30 else table.nlargest(30, "train")
    return task


def _marks(frame: pd.DataFrame, task: Multilabel) -> np.ndarray:
    """Return each cell as 1, 0 or NaN. In a sheet with ticks and no zeros, a blank is a no."""
    marks = np.full((len(frame), len(task.label_columns)), np.nan)
    blanks = np.zeros(marks.shape, dtype=bool)
    for place, name in enumerate(task.label_columns):
        codes, values = pd.factorize(pd.Series(printed(frame[name])))
        keys = np.array([label_key(value) for value in values], dtype=object)[codes]
        blanks[:, place] = is_blank(frame[name])
        marks[np.isin(keys, list(_YES)), place], marks[np.isin(keys, list(_NO)), place] = 1, 0
        if len(bad := frame[name][np.isnan(marks[:, place]) & ~blanks[:, place] & (keys != "-1")]):
            raise InputError(
                f"Row {bad.index[0]}, column {name}: {bad.iloc[0]} is neither 0 nor 1. Mend it, or leave the column "
                "out of --label. If the columns hold the labels' names, join them into one column of lists."
            )
    return marks if (marks == 0).any() else np.where(blanks, 0, marks)


def _has_several_labels(texts: pd.Series, labels: pd.Series) -> bool:
    """A list that is always as long as its text has a tag for each word."""
    pairs = zip(texts.iloc[:200], labels.iloc[:200], strict=True)
    are_tags = kind_of(texts).name != IMAGE and all(
        len(set_in(cell) or ()) == len(as_words(words)) for words, cell in pairs
    )
    return not are_tags and holds_sets(labels)


def _mark_columns(frame: pd.DataFrame, columns: list[str], *, sure: bool) -> list[str]:
    """Return a column of 0 and 1 for each label, if nothing else could be the label."""
    marks = [name for name in columns if holds_marks(frame[name])]
    rivals = [name for name in columns if name not in marks and not is_identifier(frame[name])]
    if sure:
        return marks if len(marks) > 1 and not named_as(rivals, LABEL_NAMES) else []
    has_rival = named_as(columns, LABEL_NAMES) or any(not is_named_as_id(name) for name in rivals)
    return marks if len(marks) >= _FEWEST_LABEL_COLUMNS and not has_rival else []


def _best_thresholds(probabilities: np.ndarray, truth: np.ndarray) -> list[float]:
    """Find the peak of each label's F1, smoothed against single rows. Rare labels share the best overall one."""
    f1 = np.array(
        [
            2 * (chosen & truth).sum(0) / (chosen.sum(0) + truth.sum(0)).clip(1)
            for chosen in (probabilities >= threshold for threshold in _THRESHOLDS)
        ]
    )
    # Among equals, the one nearest to a half.
    smooth = (f1 + _SMOOTHING @ f1 / _SMOOTHING.sum(1, keepdims=True) * 3) - 1e-4 * abs(_THRESHOLDS - 0.5)[:, None]
    best = np.where(truth.sum(0) < _FEWEST_POSITIVES, smooth.mean(axis=1).argmax(), smooth.argmax(axis=0))
    return [round(float(threshold), 4) for threshold in _THRESHOLDS[best]]
