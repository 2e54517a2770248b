"""The labelled tasks' data: read, cleaned and split. It runs in the kernel as a check, and in the worker."""

import dataclasses
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data import limits
from nbtrain.data.corpus import corpus_hints
from nbtrain.data.findings import EXAMPLES, Findings, count_rows, warn_of_leak
from nbtrain.data.formats.class_folders import files_of_classes
from nbtrain.data.labels import Labels, label_key
from nbtrain.data.row_weights import weights_of
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.tables import format_of
from nbtrain.data.tables.columns import align_table, match_column, quoted, split_names, spread
from nbtrain.data.tables.fields import unused_fields
from nbtrain.data.tables.marks import VERDICT, has_verdicts, marked_rows, unheeded_marks, without
from nbtrain.data.tables.reader import read_head
from nbtrain.data.tables.table import Table
from nbtrain.data.values import (
    as_texts,
    is_blank,
    is_list,
    is_missing,
    is_nested,
    leaves,
    printed,
    typed,
)
from nbtrain.engines.finetune.data import label_sets, pairs, questions, references, splitting
from nbtrain.engines.finetune.data.entities import UNTAGGED, as_words
from nbtrain.engines.finetune.data.exports import in_shape, labels_in
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.engines.finetune.data.targets import (
    describe_classes,
    describe_numbers,
    describe_tags,
    most_labels,
    numbers_of,
)
from nbtrain.engines.finetune.options import CORPUS_TASKS, METRICS, FinetuneOptions
from nbtrain.training.progress import choose_metric

_DOCUMENT_BYTES = 20_000
_POSITION = "\0position"


@dataclass
class Split:
    spec: Spec
    train: pd.DataFrame
    eval: pd.DataFrame
    first: pd.DataFrame
    """The first usable rows, to show."""
    table: pd.DataFrame
    """All of DATA, unusable rows too."""
    positions: tuple[np.ndarray, np.ndarray]
    """Of the training and the evaluation rows in `table`. Rows from --eval's own data have none."""
    folds: np.ndarray | None = None
    """Each training row's fold, under --folds."""

    def of_fold(self, number: int) -> "Split":
        assert self.folds is not None
        rows, places, held = self.train, self.positions[0], self.folds == number
        return dataclasses.replace(self, train=rows[~held], eval=rows[held], positions=(places[~held], places[held]))


def spec_of(options: FinetuneOptions, table: Table) -> Spec:
    assert options.task and options.text
    columns = [name for name in table.frame.columns if name != splitting.HELD_OUT]
    spec = Spec(options.task, options.text, options.label, columns, prefix=options.prefix or "")
    if spec.task == "embed":
        return dataclasses.replace(spec, pairing=pairs.pairing_of(spec.text, spec.label), pooling=options.pooling)
    if spec.task == "multilabel" and spec.label:
        if len(names := split_names(table.frame, spec.label)) > 1:
            return dataclasses.replace(spec, label_columns=names)
        return label_sets.with_form(spec, table.as_written(names)[spec.label])
    return spec


def read_data(options: FinetuneOptions, *, thorough: bool = True) -> Table:
    """DATA as far as the options say what it is, which may be not at all."""
    named = [*(options.text or ()), *filter(None, [options.label, options.split_column, options.weight])]
    named += options.label.split(",") if options.label and "," in options.label else []
    if options.task in CORPUS_TASKS:
        hints = corpus_hints(options.read_hints, ",".join(options.text or ["text"]))
        return read_head(options.data, hints, known_columns=named)
    if not options.label and (options.block_size or options.line_by_line or options.prompts or options.mlm_probability):
        return read_head(options.data, options.read_hints, known_columns=named)
    hints = _with_folders(options.data, options.read_hints, sure=bool(options.task or options.label))
    table = read_head(options.data, hints, known_columns=named, thorough=thorough)
    table = in_shape(table, options.task, options.text, options.label)
    if options.task == "seq2seq" and options.label:
        return references.with_numbered_targets(table, options.label)
    return table


def _with_folders(source: Source, hints: ReadHints, *, sure: bool) -> ReadHints:
    """Short files in a few folders are rows and their classes. Long ones are more likely a corpus."""
    files = files_of_classes(source.paths)
    if not files or hints.sep:
        return hints
    some = files[:: len(files) // 20 + 1]
    are_texts = sum(format_of(path, hints) == "text" for path in some) > len(some) / 2
    are_rows = (
        len(files) >= 2 * len({path.parent for path in files})
        and np.median([path.stat().st_size for path in some]) < _DOCUMENT_BYTES
    )
    return dataclasses.replace(hints, by_folder=bool(are_texts and (sure or are_rows)))


def read_labelled(
    source: Source, spec: Spec, hints: ReadHints, findings: Findings, *, thorough: bool = True
) -> pd.DataFrame:
    """The usable rows of data other than the training table."""
    wanted = [*spec.text, *spec.targets]
    table = read_head(source, _with_folders(source, hints, sure=True), known_columns=wanted, thorough=thorough)
    if not any(labels_in(name) is not None for name in spec.classes):  # A class may itself be named "['a']".
        table = in_shape(table, spec.task, spec.text, spec.label)
    if spec.task == "seq2seq" and spec.label:
        table = references.with_numbered_targets(table, spec.label)
    table = align_table(table, wanted, spec.columns, spec.label, from_file=source.frame is None)
    return usable_rows(pairs.one_pair_a_row(table, spec) if spec.task == "embed" else table, spec, findings)


def usable_rows(table: Table, spec: Spec, findings: Findings) -> pd.DataFrame:
    frame, used = _as_written(table, spec), [*spec.text, *spec.targets]
    findings.notes += table.notes
    reasons = marked_rows(frame.assign(**table.written), used) | {
        "with no text": np.any([is_blank(frame[name]) for name in spec.text], axis=0),
        **_without_a_target(frame, spec, table.name, findings),
    }
    kept, dropped = without(frame, reasons)
    count_rows(findings, table.name, len(frame), dropped)
    frame = frame[kept]
    if frame.empty and table.whole:
        why = ", ".join(f"{counted(len(index), 'row')} {reason}" for reason, index in dropped.items() if len(index))
        raise InputError(
            f"No row of {table.name} has both a text in {quoted(*spec.text)} and a label in {quoted(*used[-1:])}: "
            f"{why}."
        )
    for name in spec.text:
        if frame[name].dtype == object:
            as_texts(frame[name])  # Refuses objects.
    if spec.task == "regress" or spec.pairing == "scored":
        _check_numbers(frame[spec.label], table.name)
    elif spec.task == "ner":
        _check_tags(frame[spec.text[0]], frame[spec.label], table.name)
    elif spec.task == "classify" or spec.pairing == "labels":
        _check_single(frame[spec.label], table.name)
    return frame


def _as_written(table: Table, spec: Spec) -> pd.DataFrame:
    """An answer such as 1,200 and the labels 4,27 are no numbers."""
    are_texts = spec.task in ("multilabel", "qa", "seq2seq") and not spec.label_columns
    return table.as_written([*spec.text, *(spec.targets if are_texts else ())])


def _without_a_target(frame: pd.DataFrame, spec: Spec, source: str, findings: Findings) -> dict[str, np.ndarray]:
    if spec.task == "qa":
        return questions.unusable(frame, spec, source, findings)
    if spec.task == "multilabel":
        return {"with no label": label_sets.unlabelled(frame, spec)}
    if not spec.label:
        return {}
    labels = frame[spec.label]
    reasons = {"with no label": is_blank(typed(labels) if spec.task == "regress" else labels)}
    for mark in ("-1", "-"):
        if (rows := _unlabelled(labels, spec, mark)).any():
            reasons[f"labelled {mark}, which marks a row that has no label"] = rows
    return reasons


def _unlabelled(labels: pd.Series, spec: Spec, mark: str) -> np.ndarray:
    """The hub writes -1 for no label, and SNLI a dash. Each is a class as one of two labels, or on a signed scale."""
    if spec.task == "ner" and mark == "-1":
        return np.array([is_list(tags) and {str(tag) for tag in tags} <= set(UNTAGGED) for tags in labels], bool)
    if spec.task != "classify" or not any(label_key(value) == mark for value in set(printed(labels))):
        return np.zeros(len(labels), dtype=bool)
    codes, values = pd.factorize(pd.Series(printed(labels)).where(~is_missing(labels)))
    keys = [label_key(value) for value in values]
    if spec.classes:
        is_class = mark in map(label_key, spec.classes)
    else:
        others = set(keys) - {mark, "0", "1", "+1"}
        is_class = len(set(keys)) < 3 or not others or any(key.startswith(("-", "+")) for key in others)
    return np.array([key == mark and not is_class for key in keys] + [False])[codes]


def _check_single(labels: pd.Series, source: str) -> None:
    for index, cell in (labels if labels.dtype == object else labels.drop_duplicates()).items():
        if (several := labels_in(cell)) is not None and not (isinstance(cell, str) and len(several) < 2):
            raise InputError(
                f"{source}: {quoted(str(labels.name))} holds several labels in a row, as {most_labels(labels)}. "
                "A classifier takes one. Use --task multilabel or, for a tag on each word, --task ner."
            )
        if is_nested(cell):
            lines = (f"--label {name}" for name in leaves(cell, str(labels.name)))
            raise InputError(
                f"{source}, row {index}: {quoted(str(labels.name))} holds objects. "
                f"Name the field that is the label: {listing(lines)}."
            )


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
    table = pairs.one_pair_a_row(table, spec) if spec.task == "embed" else table
    numbered = dataclasses.replace(table, frame=table.frame.assign(**{_POSITION: np.arange(len(table.frame))}))
    rows = usable_rows(numbered, spec, findings)
    rows, positions = rows.drop(columns=_POSITION), rows[_POSITION].to_numpy()
    marks = [VERDICT if has_verdicts(table.frame) else None, table.declared.roles.get("sentence")]
    marks += [
        options.weight,
        splitting.HELD_OUT,
        match_column(table.frame, questions.START) if spec.task == "qa" else None,
    ]
    findings.add_unused(unused_fields(table, [*spec.text, *spec.targets, options.split_column, *marks]))
    if options.weight:
        weights_of(rows[options.weight])
    findings.warnings += unheeded_marks(table.frame, findings.unused)
    is_judged = table.whole and spec.task == "classify" and has_verdicts(table.frame, [spec.label])
    if is_judged and len(Labels.of(rows[spec.label])) == 1:
        raise InputError(
            f"Every accepted row of {table.name} has the same {spec.label}. If the question was whether that label "
            f"fits, add --label {VERDICT} --positive accept."
        )
    first, held = rows[:EXAMPLES], None
    if spec.task == "classify":
        classes = Labels.of(rows[spec.label])
        if len(classes) > limits.CLASSES:
            raise InputError(
                f"{spec.label} has {len(classes):,} different labels, and a classifier takes up to {limits.CLASSES:,}. "
                "Check --label, keep the commonest classes, or use --task regress for numbers."
            )
        spec = dataclasses.replace(spec, classes=classes.values if table.whole else [-1])
    if isinstance(options.eval, Source):
        held = read_labelled(options.eval, spec, options.read_hints, findings, thorough=thorough)
    if options.test and not thorough:
        read_labelled(options.test, spec, options.read_hints, Findings(), thorough=False)
    if not table.whole:
        return None
    chosen = splitting.limited(rows, options)
    rows, positions = rows.iloc[chosen], positions[chosen]
    folds = splitting.fold_numbers(rows, spec, options, findings) if options.folds else None
    mask = np.zeros(len(rows), dtype=bool)
    if held is None:
        mask = splitting.held_out(rows, spec, options, findings) if options.holds_out else mask
        rows, held = rows[~mask], rows[mask]
    findings.train_rows, findings.eval_rows = len(rows), len(rows if options.folds else held)
    if options.folds:
        findings.notes.append(f"Each row is evaluated once, by one of {options.folds} models that did not train on it.")
    if module := {"multilabel": label_sets, "qa": questions, "seq2seq": references, "embed": pairs}.get(spec.task):
        spec = module.describe(spec, rows, held, findings)
    else:
        describe = {"classify": describe_classes, "regress": describe_numbers, "ner": describe_tags}[spec.task]
        spec = describe(spec, rows[spec.label], held[spec.label], options, findings)
    if thorough:
        _look_for_repeats(spec, rows, held, options, findings)
    return Split(spec, rows, held, first, _as_written(table, spec), (positions[~mask], positions[mask]), folds)


def _look_for_repeats(
    spec: Spec, train: pd.DataFrame, held: pd.DataFrame, options: FinetuneOptions, findings: Findings
) -> None:
    def texts(frame: pd.DataFrame) -> list[tuple[str, ...]]:
        return list(zip(*([str(value).strip() for value in frame[name].tolist()] for name in spec.text), strict=True))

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
    if options.task == "embed" and options.text and pairs.pairing_of(options.text, options.label) == "scored":
        metrics = ("spearman", "pearson", "ndcg", "loss")
    if split and options.task == "classify":
        share = split.train[split.spec.label].value_counts(normalize=True).iloc[0]
        # Where one class dominates, accuracy is best served by never predicting the others.
        first = "f1" if options.class_weight or share > 0.8 else "accuracy"
        metrics = (
            first,
            *(name for name in metrics if name != first and (len(split.spec.classes) == 2 or "auc" not in name)),
        )
    return choose_metric(options.best_by, metrics, options.metric)
