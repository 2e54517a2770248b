"""The labelled tasks' data: read, cleaned, split and described. It runs in the kernel as a check, and in the worker."""

import dataclasses
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data.columns import align, holds_lists, quoted, spread
from nbtrain.data.findings import Findings, count_rows, warn_of_leak
from nbtrain.data.labels import UNKNOWN, Labels
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.splits import default_fraction, sample_positions
from nbtrain.data.tables import Table, read_head
from nbtrain.data.values import is_missing, parse_list, typed
from nbtrain.engines.finetune.data.entities import OUTSIDE, as_words, entities
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.engines.finetune.options import METRICS, FinetuneOptions
from nbtrain.training.metrics import histogram
from nbtrain.training.progress import choose_metric


@dataclass
class Split:
    spec: Spec
    train: pd.DataFrame
    eval: pd.DataFrame


def spec_of(options: FinetuneOptions, table: Table) -> Spec:
    assert options.task and options.text
    return Spec(options.task, options.text, options.label, list(table.frame.columns))


def read_labelled(
    source: Source, spec: Spec, hints: ReadHints, findings: Findings, *, thorough: bool = True
) -> pd.DataFrame:
    """The usable rows of data other than the training table."""
    assert spec.label
    table = read_head(source, hints, known_columns=[*spec.text, spec.label], thorough=thorough)
    table.frame = align(table, [*spec.text, spec.label], spec.columns, spec.label, from_file=source.frame is None)
    return usable_rows(table, spec, findings)


def usable_rows(table: Table, spec: Spec, findings: Findings) -> pd.DataFrame:
    assert spec.label
    frame = table.frame
    findings.notes += table.notes
    no_text = np.any([is_missing(frame[name]) for name in spec.text], axis=0)
    no_label = is_missing(typed(frame[spec.label]) if spec.task == "regress" else frame[spec.label]) & ~no_text
    count_rows(
        findings, table.name, len(frame), {"with no text": frame.index[no_text], "with no label": frame.index[no_label]}
    )
    frame = frame[~(no_text | no_label)]
    if frame.empty and table.whole:
        raise InputError(
            f"No row of {table.name} has both a text in {quoted(*spec.text)} and a label in {quoted(spec.label)}."
        )
    if spec.task == "regress":
        _check_numbers(frame[spec.label], table.name)
    elif spec.task == "ner":
        _check_tags(frame[spec.text[0]], frame[spec.label], table.name)
    elif holds_lists(frame[spec.label]) or any(
        isinstance(value, dict | set | list) or (isinstance(value, str) and len(parse_list(value) or ()) > 1)
        for value in spread(frame[spec.label])
    ):
        raise InputError(
            f"{table.name}: {quoted(spec.label)} holds several labels in a row. A classifier takes one. "
            "For a tag on each word, use --task ner."
        )
    return frame


def numbers_of(column: pd.Series) -> np.ndarray:
    return pd.to_numeric(typed(column), errors="coerce").to_numpy(dtype=np.float64, na_value=np.nan)


def _check_numbers(column: pd.Series, source: str) -> None:
    bad = column[~np.isfinite(numbers_of(column))]
    if len(bad):
        raise InputError(
            f"{source}, row {bad.index[0]}, column {column.name}: {bad.iloc[0]!r} is not a finite number "
            f"({counted(len(bad), 'such row')}). Mend or drop it, or use --task classify."
        )


def _check_tags(tokens: pd.Series, tags: pd.Series, source: str) -> None:
    if len(tags) > 20 and all(len(as_words(value)) == 1 for value in spread(tags)):
        raise InputError(
            f"{source} has one word in each row, and a tagger needs whole sentences. Gather them into lists, "
            "as frame.groupby('sentence').agg(list) does."
        )
    for index, row_tokens, row_tags in zip(tokens.index, tokens.tolist(), tags.tolist(), strict=True):
        words, marks = len(as_words(row_tokens)), len(as_words(row_tags))
        if words != marks:
            raise InputError(
                f"{source}, row {index}: {counted(words, 'token')} but {counted(marks, 'tag')}. "
                "Each token needs one tag."
            )


def prepare(options: FinetuneOptions, table: Table, findings: Findings, *, thorough: bool = True) -> Split | None:
    """None if only the table's head was read, which shows too little to split or count."""
    spec = spec_of(options, table)
    assert spec.label
    rows = usable_rows(table, spec, findings)
    held = None
    if isinstance(options.eval, Source):
        held = read_labelled(options.eval, spec, options.read_hints, findings, thorough=thorough)
    if options.test and not thorough:
        read_labelled(options.test, spec, options.read_hints, Findings(), thorough=False)
    if not table.whole:
        return None
    rows = rows.iloc[sample_positions(len(rows), options.limit, options.seed)]
    if held is None:
        mask = options.held_out(
            len(rows),
            options.eval if isinstance(options.eval, float) else default_fraction(len(rows)),
            rows[options.split_column] if options.split_column else None,
            strata=Labels.of(rows[spec.label]).ids(rows[spec.label]) if spec.task == "classify" else None,
        )
        rows, held = rows[~mask], rows[mask]
    findings.train_rows, findings.eval_rows = len(rows), len(held)
    describe = {"classify": _describe_classes, "regress": _describe_numbers, "ner": _describe_tags}[spec.task]
    spec = describe(spec, rows[spec.label], held[spec.label], options, findings)
    if thorough:
        _look_for_repeats(spec, rows, held, options, findings)
    return Split(spec, rows, held)


def _describe_classes(
    spec: Spec, train: pd.Series, held: pd.Series, options: FinetuneOptions, findings: Findings
) -> Spec:
    labels = Labels.of(train)
    if len(labels) < 2:
        raise InputError(
            f"Every training row has the label {labels.values[0]!r} in {train.name}. A classifier needs two or more."
        )
    train_ids, held_ids = labels.ids(train), labels.ids(held)
    counts = np.bincount(train_ids, minlength=len(labels))
    if len(train) > 50 and len(labels) > 0.5 * len(train):
        raise InputError(
            f"{train.name} has {len(labels):,} different labels in {len(train):,} rows, too many to classify. "
            "Check --label, or use --task regress for numbers."
        )
    if merged := Labels.of(pd.concat([train, train, held]).astype(object)).merged:
        findings.notes.append(f"Merged labels that differ only in case, spaces or a final dot: {listing(merged)}.")
    if (unseen := held[held_ids == UNKNOWN]).size:
        advice = f"the training labels are {listing(labels.names)}"
        if len(unseen) == len(held):
            raise InputError(
                f"No evaluation label occurs in training: they are {listing(unseen.unique())}, and {advice}. "
                "Use one coding for both."
            )
        findings.warnings.append(
            f"{counted(len(unseen), 'evaluation row')} will count as wrong, because training never shows their labels "
            f"({listing(unseen.unique())}). Add training rows for them, or drop them."
        )
    if lonely := [name for name, count in zip(labels.names, counts, strict=True) if count == 1]:
        findings.warnings.append(
            f"Only one training row has the label {listing(lonely)}. If that is a typo, mend it; if not, add rows."
        )
    if counts.max() > 10 * counts[counts > 1].min(initial=counts.max()) and not options.class_weight:
        findings.warnings.append(
            "One class is over ten times as common as another. If the rare ones matter, add --class-weight balanced."
        )
    if len(labels) > 20 and all(isinstance(value, int | float) for value in labels.values):
        findings.warnings.append(
            f"The labels are {len(labels):,} different numbers. If they are quantities, add --task regress."
        )
    if len(labels) == 2 and len(set(held_ids.tolist())) < 2:
        findings.warnings.append(
            "The evaluation rows all have one label, so their scores say little. Hold out more with --eval."
        )
    positive = labels.positive(options.positive, counts)
    if positive is not None and options.positive is None:
        findings.choices.append(f"--positive {quoted(labels.names[positive])}")
    table = pd.DataFrame(
        {
            "label": labels.names,
            "train": counts,
            "eval": np.bincount(held_ids[held_ids != UNKNOWN], minlength=len(labels)),
        }
    )
    findings.tables["Labels"] = table if len(table) <= 30 else table.nlargest(30, "train")
    return dataclasses.replace(spec, classes=labels.values, positive=positive)


def _describe_numbers(
    spec: Spec, train: pd.Series, held: pd.Series, options: FinetuneOptions, findings: Findings
) -> Spec:
    values = numbers_of(train)
    if values.min() == values.max():
        raise InputError(
            f"Every training row has the value {values[0]:g} in {train.name}, so there is nothing to learn."
        )
    findings.tables["Targets"] = histogram(values, "value")
    return dataclasses.replace(spec, target_mean=float(values.mean()), target_spread=float(values.std()))


def _describe_tags(spec: Spec, train: pd.Series, held: pd.Series, options: FinetuneOptions, findings: Findings) -> Spec:
    rows = {"train": [as_words(row) for row in train], "eval": [as_words(row) for row in held]}
    kinds = {side: Counter(entity.kind for row in tags for entity in entities(row)) for side, tags in rows.items()}
    if not kinds["train"]:
        raise InputError(f"{train.name} marks no entity: every tag is O. Check --label.")
    classes = sorted({tag for row in rows["train"] for tag in row}, key=lambda tag: (tag != OUTSIDE, tag[2:], tag))
    if all(tag.isdigit() for tag in classes):
        findings.warnings.append(
            "The tags are numbers, so 0 is taken as no entity and every other as a kind. "
            "For true entity scores, map them to names such as B-PER."
        )
    if unseen := kinds["eval"].keys() - kinds["train"].keys():
        findings.warnings.append(
            f"Training never shows the entity kinds {listing(sorted(unseen))}, so they will count as missed."
        )
    findings.tables["Entities"] = pd.DataFrame(
        [{"kind": kind, "train": count, "eval": kinds["eval"][kind]} for kind, count in kinds["train"].most_common(30)]
    )
    return dataclasses.replace(spec, classes=classes)


def _look_for_repeats(
    spec: Spec, train: pd.DataFrame, held: pd.DataFrame, options: FinetuneOptions, findings: Findings
) -> None:
    def texts(frame: pd.DataFrame) -> list[tuple[str, ...]]:
        return list(zip(*([str(value).strip() for value in frame[name].tolist()] for name in spec.text), strict=True))

    assert spec.label
    seen = texts(train)
    known = set(seen)
    repeats = held.index[[text in known for text in texts(held)]]
    if isinstance(options.eval, Source):
        warn_of_leak(findings, repeats, len(held))
    else:
        warn_of_leak(
            findings, repeats, len(held), advice=f"Add --group {quoted(spec.text[0])} to keep repeats together."
        )
    if spec.task == "classify":
        labelled = Counter(text for text, _ in set(zip(seen, spec.labels.ids(train[spec.label]).tolist(), strict=True)))
        if conflicts := [text[0][:60] for text, count in labelled.items() if count > 1]:
            findings.notes.append(
                f"Training has conflicting labels for {counted(len(conflicts), 'text')}, such as {min(conflicts)!r}."
            )


def deciding_metric(options: FinetuneOptions, split: Split | None) -> str:
    assert options.task
    metrics = METRICS[options.task]
    if split and options.task == "classify":
        share = split.train[split.spec.label].value_counts(normalize=True).iloc[0]
        # Where one class dominates, accuracy is best served by never predicting the others.
        first = "f1" if options.class_weight or share > 0.8 else "accuracy"
        metrics = (
            first,
            *(name for name in metrics if name != first and (len(split.spec.classes) == 2 or "auc" not in name)),
        )
    return choose_metric(options.best_by, metrics)
