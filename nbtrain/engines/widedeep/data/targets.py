"""Which columns are the labels, and their values as numbers."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, UnknownLayout, counted, listing
from nbtrain.data.columns import Table, find_column, quoted, rejected, split_names
from nbtrain.data.findings import Findings
from nbtrain.data.kinds import bare_name
from nbtrain.data.labels import UNKNOWN, Labels, label_key
from nbtrain.data.reader import TableReader
from nbtrain.data.values import as_numbers, is_list, is_missing, is_nested, printed, typed
from nbtrain.engines.widedeep.data.schema import Schema, Target
from nbtrain.engines.widedeep.options import WideDeepOptions

LABEL_NAMES = ("label", "clicked", "click", "is_click", "target", "y", "converted")
_OUTCOME_NAME = re.compile(
    r"(?i)label|target|click|conver|churn|purchas|bought|fraud|outcome|surviv|liked|default$|^class$|income|response$"
)
RATING_NAME = re.compile(r"(?i)^(rating|stars|score|overall|grade)s?$")
_TRAIT_NAME = re.compile(r"(?i)gender|sex|male|married|weekend|holiday|mobile|device|member")
_MOST_CHOICES = 20
_YES_OR_NO = {"0", "1", "+1", "-1", "true", "false", "yes", "no", "y", "n", "t", "f"}


def given_labels(options: WideDeepOptions) -> tuple[str, ...]:
    """Return what --label may mean, before the columns are known."""
    return tuple(dict.fromkeys([options.label, *options.label.split(",")])) if options.label else ()


def reader_of(options: WideDeepOptions) -> TableReader:
    return TableReader(options.data, options.read_hints, given_labels(options))


def find_labels(table: Table, options: WideDeepOptions, findings: Findings) -> list[str]:
    if options.label:
        labels = [find_column(table, name, "--label") for name in split_names(table.frame, options.label)]
        if len(set(labels)) < len(labels):
            raise InputError(f"--label {options.label} names a column twice.")
        return labels
    if "regress" not in (options.task or ()):
        return [_inferred_label(table, findings)]
    if len(named := [name for name in table.frame.columns if bare_name(name) in ("label", "target", "y")]) != 1:
        raise InputError(f"Say which column to predict with --label. The columns: {listing(table.frame.columns, 20)}.")
    return named


def find_targets(
    table: Table, labels: list[str], options: WideDeepOptions, *, may_read_on: bool
) -> list[Target | None]:
    """Return the targets, with None for a label whose head shows only one class, as in a file sorted by it."""
    tasks = options.task or ["classify"]
    tasks = tasks * len(labels) if len(tasks) == 1 else tasks
    if len(tasks) != len(labels):
        raise InputError(
            f"--task has {len(tasks)} tasks for {counted(len(labels), 'label')}. Give one, or one for each."
        )
    binary = [label for label, task in zip(labels, tasks, strict=True) if task == "classify"]
    for name in ("positive", "class_weight") if not binary else ():
        if getattr(options, name):
            raise InputError(f"--{name.replace('_', '-')} is for a label with two values. Leave it out.")
    wanted: list[str | None] = [options.positive]
    wanted = [*options.positive.split(",")] if options.positive and binary[1:] else wanted
    wanted = wanted * len(binary) if len(wanted) == 1 else wanted
    if len(wanted) != len(binary):
        raise InputError(f"--positive has {len(wanted)} values for {listing(binary)}. Give one, or one for each.")
    positives = dict(zip(binary, wanted, strict=True))

    def target(label: str) -> Target | None:
        if label not in positives:
            return _number(table, label)
        return _binary(table, label, labels, positives[label], options, may_read_on)

    return list(map(target, labels))


def _number(table: Table, label: str) -> Target:
    values = _finite(table.frame[label], table.name)
    if np.isnan(values).all():
        raise InputError(f"{table.name}: {quoted(label)} has no values. Check --label.")
    return Target(label, [], float(np.nanmean(values)), float(np.nanstd(values)) or 1.0)


def _finite(column: pd.Series, source: str) -> np.ndarray:
    values = np.array(as_numbers(column, "--task regress needs a number in each row that has a label"), dtype=float)
    if len(bad := column.index[np.isinf(values)]):
        raise InputError(f"{source}, row {bad[0]}: the label {column.name} is infinite. Mend or drop it.")
    return values


def metric_names(targets: list[Target], *, ranks: bool) -> tuple[str, ...]:
    """Return what --best-by may name. The first is its default."""
    names = ["loss"] if targets[1:] else []
    for target in targets:
        own = ["auc", "logloss", "accuracy", *["gauc"] * ranks] if target.classes else ["rmse", "mae", "r2"]
        names += [f"{name}_{target.label}" if targets[1:] else name for name in (*own, *["ndcg"] * ranks)]
    return tuple(names)


def target_values(chunk: pd.DataFrame, schema: Schema, source: str) -> np.ndarray:
    """Return an array of rows x labels: 1 for a positive value and 0 for the other, or the number.

    NaN where there is none.
    """
    is_kept, columns = ~rejected(chunk, [*schema.label_columns, *schema.inputs]), []
    for target in schema.targets:
        column = chunk[target.label]
        column = column if is_kept.all() else column.astype(object).where(is_kept)
        if target.classes:
            ids = _class_ids(column, target, source)
            columns.append(np.where(ids == UNKNOWN, np.nan, ids))
        else:
            columns.append(_finite(column, source))
    return np.stack(columns, axis=1)


def known_classes(column: pd.Series, target: Target) -> np.ndarray:
    """Return the classes as `target_values` would, with UNKNOWN where that would refuse one."""
    return _class_ids(column, target, "") if target.against_rest else target.labels.ids(column.astype(str))


def is_labelled(values: np.ndarray) -> np.ndarray:
    return np.asarray(~np.isnan(values).all(axis=1))


def _class_ids(column: pd.Series, target: Target, source: str) -> np.ndarray:
    """Return 1 for the positive label, 0 for the other, and UNKNOWN for none."""
    codes, values = pd.factorize(column.astype(str).where(~is_missing(column)))
    distinct = pd.Series(values, dtype="str")
    if target.against_rest:
        return np.append(target.labels.ids(distinct) == 1, UNKNOWN).astype(np.int64)[codes]
    if "-1" not in target.labels.names and "0" in target.labels.names:  # The hub's mark for no label.
        distinct = distinct.mask(distinct.map(label_key) == "-1")
    ids = target.labels.ids(distinct)
    if all(isinstance(value, bool | int | float) for value in target.classes):
        distinct = typed(pd.concat([distinct.str.replace("+", ""), pd.Series([str(target.classes[0])], dtype="str")]))[
            :-1
        ]
        ids = target.labels.ids(distinct.astype(object))
    if len(strange := np.flatnonzero((ids == UNKNOWN) & ~is_missing(distinct))):
        row, count = np.flatnonzero(codes == strange[0])[0], int(np.isin(codes, strange).sum())
        raise InputError(
            f"{source}, row {column.index[row]}: "
            f"the label {column.iloc[row]!r} is neither of {listing(target.labels.names)}, which the model knows "
            f"({counted(count, 'such row')} among {len(column):,}). Mend or drop it."
        )
    return np.append(ids, UNKNOWN)[codes]


def _inferred_label(table: Table, findings: Findings) -> str:
    """A column with two values is the label only if its name says so, or nothing else could be meant."""
    frame = table.frame
    if len(named := [name for name in frame.columns if bare_name(name) in LABEL_NAMES]) == 1:
        return named[0]
    values = {name: _label_keys(column) for name, column in frame.items()}
    binary = [name for name in frame.columns if len(values[name]) == 2]
    ratings = [name for name in frame.columns if RATING_NAME.search(bare_name(name)) and len(values[name]) > 2]
    at_an_end = [name for name in binary if name in (frame.columns[0], frame.columns[-1])]
    outcomes = [name for name in binary if _OUTCOME_NAME.search(name)]
    if len(outcomes) == 1:
        return outcomes[0]
    for candidates in (binary, at_an_end):
        if len(candidates) == 1 and not named:
            name = str(candidates[0])
            is_outcome = not ratings and not _TRAIT_NAME.search(name) and values[name] <= _YES_OR_NO
            if is_outcome or (name.isdigit() and name in at_an_end):
                findings.notes.append(f"No column is named as a label, so {name} was taken for its two values.")
                return name
    lines = " or ".join(f"--label {quoted(name)}" for name in (named or outcomes or binary or ["COLUMN"])[:5])
    raise (InputError if named or binary or ratings else UnknownLayout)(
        f"Which column of {table.name} is the label? Say so, as in {lines}. "
        f"{_needs_threshold(ratings[0]) + ' ' if ratings else ''}Its columns: {listing(frame.columns, 20)}."
    )


def _label_keys(column: pd.Series) -> set[str]:
    head = column.dropna().iloc[:2000]
    distinct = list(dict.fromkeys(printed(head[~is_missing(head)])))
    return {label_key(value[:100]) for value in distinct[:20]}


def _needs_threshold(name: str, labels: Sequence[str] = ()) -> str:
    tasks = ",".join("regress" if label == name else "classify" for label in labels or [name])
    return (
        f"{name} has more than two values, so add --task {tasks}, or give it a threshold first, as in "
        f"frame.assign(label=frame[{name!r}] > frame[{name!r}].median()).drop(columns={name!r})."
    )


def _binary(
    table: Table, label: str, among: list[str], wanted: str | None, options: WideDeepOptions, may_read_on: bool
) -> Target | None:
    """Return None if the head shows too few of the label's values, as in a file sorted by them."""

    def columns() -> Iterator[pd.Series]:
        yield table.frame[label]
        if not table.whole and may_read_on:
            yield from (chunk[label] for chunk in reader_of(options).chunks() if label in chunk)

    seen: Counter[object] = Counter()
    for column in columns():
        column = typed(column) if options.data.frame is None else column
        if any(is_list(value) or is_nested(value) for value in column.iloc[:100]):
            raise InputError(
                f"{table.name}: {quoted(label)} holds lists or objects. The label must be one of two values."
            )
        seen.update(column[~is_missing(column)].tolist())
        if {label_key(value) for value in seen} == {"-1", "0", "1"} and (mark := _rare_minus_one(seen)):
            del seen[mark]
        labels = Labels.of(pd.Series([value for value, _ in seen.most_common()], dtype=object))
        keys = set(map(label_key, labels.values))
        has_wanted = wanted is not None and label_key(wanted) in keys
        # Beside a named value such as "buy", a third one may come much later.
        if is_settled := len(labels) > 1 and (wanted is None or keys <= _YES_OR_NO or (has_wanted and len(labels) > 2)):
            break
    if not (is_settled or table.whole or may_read_on):
        return None
    if len(labels) > 2 and wanted is not None:
        number = labels.named_by_flag(wanted)
        return Target(label, [f"not {labels.names[number]}", labels.values[number]], against_rest=True)
    if len(labels) != 2:
        is_choice = 2 < len(labels) <= _MOST_CHOICES
        raise (InputError if len(labels) <= _MOST_CHOICES or pd.api.types.is_numeric_dtype(column) else UnknownLayout)(
            f"{table.name}: the label {quoted(label)} must have two values, "
            f"and has {len(labels):,} ({listing(labels.names)}). Check --label."
            + " To predict one of them against the rest, name it with --positive." * is_choice
            + (
                f" {_needs_threshold(label, among)}"
                if len(labels) > 2 and pd.api.types.is_numeric_dtype(column)
                else ""
            )
        )
    counts = np.bincount(labels.ids(pd.Series(list(seen), dtype=object)), weights=list(seen.values()))
    positive = labels.positive(wanted, counts) or 0
    return Target(label, [labels.values[1 - positive], labels.values[positive]])


def _rare_minus_one(seen: Counter[object]) -> object:
    """Say whether -1 stands beside 0 and 1 in few rows, where it is the hub's mark for no label and not a class."""
    mark = next(value for value in seen if label_key(value) == "-1")
    return mark if seen[mark] < seen.total() / 5 else None
