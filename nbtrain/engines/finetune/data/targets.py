"""What a column of classes, numbers or tags holds: its part of the spec, and what the user should know of it."""

import dataclasses
from collections import Counter

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.core.text import shortened
from nbtrain.data.findings import Findings
from nbtrain.data.labels import UNKNOWN, Labels
from nbtrain.data.tables.columns import quoted
from nbtrain.data.values import (
    list_separator,
    printed,
    typed,
)
from nbtrain.engines.finetune.data.entities import OUTSIDE, UNTAGGED, as_words, entities
from nbtrain.engines.finetune.data.exports import labels_in
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.training.metrics import histogram

PROBABILITY_COLUMNS = 1000
"""With more classes, a run's stored predictions have no column for each."""


def most_labels(labels: pd.Series) -> str:
    row = int(np.argmax([len(labels_in(cell) or ()) for cell in labels]))
    return f"{shortened(str(labels.iloc[row]), 60)} in row {labels.index[row]}"


def joined_labels(labels: pd.Series) -> str | None:
    """A sentence on cells such as price#quality, if there are any."""
    texts = list(dict.fromkeys(printed(labels)))
    if pd.api.types.is_numeric_dtype(labels) or not (separator := list_separator(texts)):
        return None
    example = next(text for text in texts if separator in text)
    return f"{quoted(str(labels.name))} holds several labels in a row, as in {example!r}. A classifier takes one."


def numbers_of(column: pd.Series) -> np.ndarray:
    return pd.to_numeric(typed(column), errors="coerce").to_numpy(dtype=np.float64, na_value=np.nan)


def describe_classes(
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
            "Check --label, or use --task regress for numbers and --task seq2seq for texts to write."
        )
    if joined := joined_labels(train):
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
    findings.tables["Labels"] = table if len(table) <= 30 else table.nlargest(30, "train")
    return dataclasses.replace(spec, classes=labels.values, positive=positive)


def describe_numbers(
    spec: Spec, train: pd.Series, held: pd.Series, options: FinetuneOptions, findings: Findings
) -> Spec:
    values = numbers_of(train)
    if values.min() == values.max():
        raise InputError(
            f"Every training row has the value {values[0]:g} in {train.name}, so there is nothing to learn."
        )
    distinct = np.unique(values)
    if distinct[0] == -1 and distinct[1] >= 0 and (marked := int((values == -1).sum())) > 1:
        findings.warnings.append(
            f"{counted(marked, 'row')} have -1 in {train.name}, and no other is negative. "
            "If that marks a row with no label, drop them."
        )
    if len(values) > 3 * len(distinct) and np.array_equal(distinct, np.arange(len(distinct))):
        findings.notes.append(
            f"{train.name} is learned as a quantity. If 0 to {len(distinct) - 1} are classes, add --task classify."
        )
    findings.tables["Targets"] = histogram(values, "value")
    return dataclasses.replace(spec, target_mean=float(values.mean()), target_spread=float(values.std()))


def describe_tags(spec: Spec, train: pd.Series, held: pd.Series, options: FinetuneOptions, findings: Findings) -> Spec:
    rows = {"train": [as_words(row) for row in train], "eval": [as_words(row) for row in held]}
    kinds = {side: Counter(entity.kind for row in tags for entity in entities(row)) for side, tags in rows.items()}
    if not kinds["train"]:
        raise InputError(f"{train.name} marks no entity: every tag is O. Check --label.")
    tags = Counter(tag for row in rows["train"] for tag in row)
    classes = sorted(tags.keys() - set(UNTAGGED), key=lambda tag: (tag != OUTSIDE, tag[2:], tag))
    if untagged := sum(tags[tag] for tag in UNTAGGED):
        findings.notes.append(f"Nothing is learned from {counted(untagged, 'word')} tagged -1 or -100.")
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
