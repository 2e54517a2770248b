"""--task classify: one class for each text or pair of texts."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.core.text import shortened
from nbtrain.data import limits
from nbtrain.data.columns import VERDICT, Table, has_verdicts, quoted
from nbtrain.data.findings import Findings
from nbtrain.data.labels import UNKNOWN, Labels, label_key
from nbtrain.data.split import Keys
from nbtrain.data.values import is_missing, is_nested, leaves, list_separator, printed
from nbtrain.engines.finetune.columns import Reading, labels_in
from nbtrain.engines.finetune.tasks.base import has_head, label_names
from nbtrain.engines.finetune.tasks.calibration import Calibrated, calibration_error
from nbtrain.engines.finetune.tasks.whole_text import (
    MOST_INTEGER_CLASSES,
    PROBABILITY_COLUMNS,
    Labelling,
    WholeText,
    faster_head,
    macro_f1,
)
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Measure, Measures, Tally, accuracy_of
from nbtrain.training.reporter import Reporter, panel_table

if TYPE_CHECKING:
    from nbtrain.engines.finetune.options import FinetuneOptions

RIVALS = 128
"""A confidence is worked out from this many of a row's highest logits."""
_MATRIX_CLASSES, _MAP_CLASSES, _MAP_CELLS = 12, 150, 1500
_UNSEEN = "(not in training)"


@dataclass(frozen=True, kw_only=True)
class Classify(Calibrated, Labelling):
    name, head = "classify", "nbtrain.engines.finetune.heads.whole_text:ClassifyHead"
    metrics = ("accuracy", "f1", "mcc", "loss", "roc_auc", "pr_auc", "ece")
    own_options = (*WholeText.own_options, "stratify", "positive", "class_weight", "teacher", "unlabelled")
    review_form, suspect_above = "class", 0.5
    bounds: ClassVar = [(-5.0, 4.0)]

    positive: int | None = None

    @classmethod
    def suits(cls, reading: Reading) -> bool:
        return bool(reading.label)

    @classmethod
    def recipe(cls, options: FinetuneOptions, table: Table) -> dict[str, Any]:
        if not _has_many_classes(table.frame[options.label]):
            return {}
        return faster_head(options) | ({} if options.epochs or options.max_steps else {"epochs": 4.0})

    @classmethod
    def head_may_mislead(cls, reading: pd.Series) -> bool:
        return reading.dtype.kind == "f" or len(set(printed(reading))) < 2

    @classmethod
    def of_foreign(cls, name: str, config: Any) -> Self | None:
        if not has_head(config, cls.architecture):
            return None
        return cls(text=["text"], label="label", classes=label_names(config))

    @property
    def positive_class(self) -> int | None:
        return self.positive

    def unusable(self, frame: pd.DataFrame, source: str, findings: Findings) -> dict[str, np.ndarray]:
        marked = {mark: self._unlabelled(frame[self.label], mark) for mark in ("-1", "-")}
        reasons = {f"labelled {mark}, which marks a row that has no label": rows for mark, rows in marked.items()}
        return super().unusable(frame, source, findings) | {why: rows for why, rows in reasons.items() if rows.any()}

    def _unlabelled(self, labels: pd.Series, mark: str) -> np.ndarray:
        """Find the hub's -1 for no label, or SNLI's dash. Each is a class as one of two, or on a signed scale."""
        if not any(label_key(value) == mark for value in set(printed(labels))):
            return np.zeros(len(labels), dtype=bool)
        codes, values = pd.factorize(pd.Series(printed(labels)).where(~is_missing(labels)))
        keys = [label_key(value) for value in values]
        if self.classes:
            is_class = mark in map(label_key, self.classes)
        else:
            others = set(keys) - {mark, "0", "1", "+1"}
            is_class = len(set(keys)) < 3 or not others or any(key.startswith(("-", "+")) for key in others)
        return np.array([key == mark and not is_class for key in keys] + [False])[codes]

    def check_targets(self, frame: pd.DataFrame, source: str) -> None:
        require_single_labels(frame[self.label], source)

    def before_split(self, table: Table, rows: pd.DataFrame) -> Self:
        classes = Labels.of(rows[self.label])
        if table.whole and has_verdicts(table.frame, [self.label]) and len(classes) == 1:
            raise InputError(
                f"Every accepted row of {table.name} has the same {self.label}. If the question was whether that label "
                f"fits, add --label {VERDICT} --positive accept."
            )
        if len(classes) > limits.CLASSES:
            raise InputError(
                f"{self.label} has {len(classes):,} different labels, and a classifier takes up to {limits.CLASSES:,}. "
                "Check --label, keep the commonest classes, or use --task regress for numbers."
            )
        return dataclasses.replace(self, classes=classes.values if table.whole else [-1])

    def keys(self, frame: pd.DataFrame) -> Keys:
        return dataclasses.replace(super().keys(frame), classes=Labels.of(frame[self.label]).ids(frame[self.label]))

    def described(self, train: pd.DataFrame, held: pd.DataFrame, options: FinetuneOptions, findings: Findings) -> Self:
        labels, positive = _describe_classes(train[self.label], held[self.label], options, findings)
        inputs = pd.Index(self.inputs_of(train), dtype=object)  # NumPy would pad a list's texts to the longest.
        names = pd.Series(labels.ids(train[self.label]))
        conflicts = train[(names.groupby(inputs).transform("nunique") > 1).to_numpy() & ~inputs.duplicated()]
        if len(conflicts) and self.inputs == self.text:
            example = min(cells[0].strip() for cells in self.shown_inputs(conflicts, 60))
            findings.notes.append(
                f"Training has conflicting labels for {counted(len(conflicts), self.input_name)}, such as {example!r}."
            )
        return dataclasses.replace(self, classes=labels.values, positive=positive)

    def deciding_metrics(self, options: FinetuneOptions, train: pd.DataFrame | None) -> tuple[str, ...] | None:
        if train is None:
            return self.metrics if options.best_by else None
        # Where one class dominates, accuracy is best served by never predicting the others.
        is_skewed = options.class_weight or train[self.label].value_counts(normalize=True).iloc[0] > 0.8
        first = "f1" if is_skewed else "accuracy"
        return first, *(
            name for name in self.metrics if name != first and (len(self.classes) == 2 or "auc" not in name)
        )

    @property
    def measures(self) -> Measures:
        """Return the measures. A row whose label the model never saw counts as wrong, and has no part in the loss."""

        def f1(tally: Tally) -> float:
            return macro_f1(*self.class_counts(tally)[:, slice(None) if self.positive is None else [self.positive]])

        def mcc(tally: Tally) -> float:
            # From the margins alone. scikit-learn builds the confusion matrix, which is gigabytes for many classes.
            right, true, guessed = self.class_counts(tally).astype(float)
            rows = true.sum()
            spread = (rows**2 - true @ true) * (rows**2 - guessed @ guessed)
            return float((right.sum() * rows - true @ guessed) / np.sqrt(spread)) if spread else 0.0

        def loss(tally: Tally) -> float:
            return float(-np.log(tally["of_truth"][tally["truth"] != UNKNOWN].clip(1e-30)).mean())

        def ece(tally: Tally) -> float:
            sure = tally["confidence"] if "confidence" in tally else self.confidence(tally)
            return calibration_error(sure, self.success(tally))

        def ranking(name: str, tally: Tally) -> float | None:
            from sklearn import metrics

            is_positive, scores = tally["truth"] == self.positive, tally["of_positive"]
            if self.positive is None or is_positive.all() or not is_positive.any() or not np.isfinite(scores).all():
                return None
            return float(getattr(metrics, name)(is_positive, scores))

        return {
            "accuracy": accuracy_of("truth", "predicted"),
            "f1": Measure(f1),
            "mcc": Measure(mcc, is_share=False),
            "loss": Measure(loss, is_share=False),
            "roc_auc": Measure(partial(ranking, "roc_auc_score")),
            "pr_auc": Measure(partial(ranking, "average_precision_score")),
            "ece": Measure(ece, is_share=False),
        }

    def confidence(self, tally: Tally) -> np.ndarray:
        if not self.calibration:
            return tally["score"]
        return np.asarray(1 / np.exp(tally["gaps"].astype(float) / self.calibration[0]).sum(axis=1))

    def success(self, tally: Tally) -> np.ndarray:
        return np.asarray(tally["truth"] == tally["predicted"])

    def tuned_outputs(self, tally: Tally) -> Tally:
        return {"confidence": self.confidence(tally)}

    def class_counts(self, tally: Tally) -> np.ndarray:
        size = len(self.classes) + 1
        truth, predicted = tally["truth"] % size, tally["predicted"]
        return np.stack([np.bincount(ids, minlength=size) for ids in (truth[truth == predicted], truth, predicted)])

    def by_class(self, tally: Tally) -> pd.DataFrame:
        table = super().by_class(tally)
        mistakes = _pairs(self, tally).query("truth != predicted").drop_duplicates("truth")
        usual = dict(zip(mistakes["truth"], self.labels.take(mistakes["predicted"].to_numpy()), strict=True))
        return table.assign(mistaken_for=pd.Series([usual.get(row) for row in range(len(table))], dtype=object).array)

    def result_tables(self, tally: Tally, context: Context, units: np.ndarray | None) -> list[dict[str, Any]]:
        coverage, by_class = super().result_tables(tally, context, units)
        return [coverage, confusion(self, tally, context.report), by_class]

    def unseen_rows(self, evaluation: Evaluation) -> int:
        return int((evaluation.tally["truth"] == UNKNOWN).sum())

    def suggestions(self, rows: pd.DataFrame, instead: np.ndarray) -> tuple[list[Any], list[Any]]:
        return self.as_classes(rows[self.label].tolist()), self.labels.take(instead.astype(int))

    def new_cell(self, label: Any, column: pd.Series, old: Any) -> Any:
        return self.class_named(label)

    def card_answers(self, results: pd.DataFrame) -> list[Any]:
        return Labels(results["prediction"].tolist()).names


def _has_many_classes(labels: pd.Series) -> bool:
    return len(Labels.of(pd.Series(printed(labels[~is_missing(labels)])))) > MOST_INTEGER_CLASSES


def require_single_labels(labels: pd.Series, source: str) -> None:
    for index, cell in (labels if labels.dtype == object else labels.drop_duplicates()).items():
        if (several := labels_in(cell)) is not None and not (isinstance(cell, str) and len(several) < 2):
            raise InputError(
                f"{source}: {quoted(str(labels.name))} holds several labels in a row, as {_most_labels(labels)}. "
                "A classifier takes one. Use --task multilabel or, for a tag on each word, --task ner."
            )
        if is_nested(cell):
            lines = (f"--label {name}" for name in leaves(cell, str(labels.name)))
            raise InputError(
                f"{source}, row {index}: {quoted(str(labels.name))} holds objects. "
                f"Name the field that is the label: {listing(lines)}."
            )


def _most_labels(labels: pd.Series) -> str:
    row = int(np.argmax([len(labels_in(cell) or ()) for cell in labels]))
    return f"{shortened(str(labels.iloc[row]), 60)} in row {labels.index[row]}"


def _joined_labels(labels: pd.Series) -> str | None:
    """Return a sentence on cells such as price#quality, if there are any."""
    texts = list(dict.fromkeys(printed(labels)))
    if pd.api.types.is_numeric_dtype(labels) or not (separator := list_separator(texts)):
        return None
    example = next(text for text in texts if separator in text)
    return f"{quoted(str(labels.name))} holds several labels in a row, as in {example!r}. A classifier takes one."


def _describe_classes(
    train: pd.Series, held: pd.Series, options: FinetuneOptions, findings: Findings
) -> tuple[Labels, int | None]:
    """Return the training labels, and the number of the positive one."""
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
            "Check --label, or use --task regress for numbers and --task seq2seq for texts to write."
        )
    if joined := _joined_labels(train):
        findings.warnings.append(f"{joined} Each combination is learned as a class of its own.")
    if "-1" in labels.names and "0" in labels.names and len(labels) == 3:
        findings.notes.append("-1 is read as a class beside 0 and 1. If it means that a row has no label, drop those.")
    if len(labels) > PROBABILITY_COLUMNS:
        findings.notes.append(
            f"With over {PROBABILITY_COLUMNS:,} classes, run.predictions has no p_ columns. run.predict gives them."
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
    if len(labels) == 2 and len(set(held_ids.tolist())) == 1:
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
    table = table if len(held) else table.drop(columns="eval")
    findings.tables["Labels"] = table if len(table) <= 30 else table.nlargest(30, "train")
    return labels, positive


def confusion(task: Classify, tally: Tally, report: Reporter) -> dict[str, Any]:
    """Return a matrix for a dozen classes, and otherwise a map. Each evaluation row's cell is stored for selections."""
    names = [*task.labels.names, *([_UNSEEN] if (tally["truth"] == UNKNOWN).any() else [])]
    cells = tally["truth"] % len(names) * len(names) + tally["predicted"]
    if len(task.classes) <= _MATRIX_CLASSES:
        counts = np.bincount(cells, minlength=len(names) ** 2).reshape(len(names), -1)
        frame = pd.DataFrame([[name, *row] for name, row in zip(names, counts.tolist(), strict=True)])
        frame.columns = pd.Index(["truth ↓ predicted →", *names])
        return panel_table("Confusion matrix", frame, "matrix", cells=report.array(cells.astype(np.int16)))
    pairs = _pairs(task, tally)
    order = _confused_together(pairs[pairs["truth"] != pairs["predicted"]], len(names))
    places = {number: place for place, number in enumerate(order)}
    pairs = pairs[pairs["truth"].isin(places) & pairs["predicted"].isin(places)].head(_MAP_CELLS)
    frame = pairs.assign(
        truth=pairs["truth"].map(places),
        predicted=pairs["predicted"].map(places),
        cell=pairs["truth"] * len(names) + pairs["predicted"],
    )
    title = "Confusions" if len(order) == len(names) else f"Confusions among {len(order)} of {len(names):,} classes"
    return panel_table(title, frame, "confusion", names=[names[number] for number in order], cells=report.array(cells))


def _pairs(task: Classify, tally: Tally) -> pd.DataFrame:
    """Return the cells that are not empty, fullest first."""
    frame = pd.DataFrame({"truth": tally["truth"] % (len(task.classes) + 1), "predicted": tally["predicted"]})
    return frame.value_counts().rename("rows").reset_index()


def _confused_together(mistakes: pd.DataFrame, classes: int) -> list[int]:
    """Return an order in which classes that are mistaken for each other are neighbours, with the worst groups first."""
    from scipy.cluster.hierarchy import leaves_list, linkage
    from scipy.spatial.distance import squareform

    errors = sum(np.bincount(mistakes[side], mistakes["rows"], classes) for side in ("truth", "predicted"))
    shown = np.argsort(-np.asarray(errors), kind="stable")[:_MAP_CLASSES]
    places = pd.Series(np.arange(len(shown)), shown)
    inside = mistakes[mistakes["truth"].isin(shown) & mistakes["predicted"].isin(shown)]
    counts = np.zeros((len(shown), len(shown)))
    counts[places[inside["truth"]], places[inside["predicted"]]] = inside["rows"]
    order = leaves_list(linkage(squareform(1 / (1 + counts + counts.T), checks=False), "average"))
    is_confused = (counts + counts.T).sum(axis=1)[order] > 0
    return [int(number) for number in shown[np.concatenate([order[is_confused][::-1], order[~is_confused]])]]
