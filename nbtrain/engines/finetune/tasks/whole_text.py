"""The tasks that give a whole text a label or a number, and whose doubtful labels can be reviewed."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from nbtrain.data import snapshots
from nbtrain.data.columns import Table
from nbtrain.data.values import is_missing, printed
from nbtrain.engines.finetune import features
from nbtrain.engines.finetune.tasks.base import Task
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Tally
from nbtrain.training.reporter import panel_table

if TYPE_CHECKING:
    from nbtrain.engines.finetune.options import FinetuneOptions

MOST_INTEGER_CLASSES = 20
SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PROBABILITY_COLUMNS = 1000
"""With more classes, a run's stored predictions have no column for each."""
BY_CLASS = "by_class.parquet"
_INPUTS = ("features", "image", "images")
_SECOND = "text_pair"
_SHOWN_CLASSES, SHOWN_BARS = 200, 10


@dataclass(frozen=True, kw_only=True)
class WholeText(Task):
    architecture, model_kind, hub_task = "ForSequenceClassification", "SEQUENCE_CLASSIFICATION", "text-classification"
    own_options: ClassVar[tuple[str, ...]] = (*Task.own_options, "weight", "loss", "head_lr", "rival_model", *_INPUTS)
    most_texts, infers_pairs = 2, True
    review_form: ClassVar[str]
    """How the Review tab edits a label: class, set or number."""
    suspect_above: ClassVar[float]
    answer_array: ClassVar[str] = "predicted"
    """The array of a tally that holds the answers which the headline scores."""

    def input_columns(self, frame: pd.DataFrame) -> tuple[list[str], list[str]]:
        """Anyone else's model may be one of pairs, which nothing in its files says."""
        is_pair = list(frame.columns) == ["0", "1"] or _SECOND in frame
        return ([*self.text, _SECOND],) * 2 if is_pair and not self.columns else super().input_columns(frame)

    def text_columns(self, frame: pd.DataFrame) -> list[str]:
        return [*self.text, _SECOND] if _SECOND in frame and not self.columns else self.text

    def lacks_text(self, are_empty: list[np.ndarray]) -> np.ndarray:
        """A review with no title is still a review."""
        return np.asarray(np.all(are_empty, axis=0))

    def with_gaps_blank(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The missing one of two texts becomes a space, since a tokenizer takes an empty text for no pair at all."""
        names = self.text_columns(frame)
        gaps = {name: is_missing(frame[name]) for name in names if names[1:] and name in frame}
        return frame.assign(
            **{name: frame[name].astype(object).mask(gap, " ") for name, gap in gaps.items() if gap.any()}
        )

    def trial_texts(self, rows: pd.DataFrame) -> list[list[str]]:
        return super().trial_texts(self.with_gaps_blank(rows))

    def shown_inputs(self, rows: pd.DataFrame, size: int) -> list[list[Any]]:
        return super().shown_inputs(self.with_gaps_blank(rows), size)

    def label_groups(self, rows: pd.DataFrame) -> pd.Series:
        """Return a value that rows with like labels share."""
        return pd.Series(list(zip(*(printed(rows[name]) for name in self.targets), strict=True)), dtype=object).map(str)

    def helpful_columns(self, rows: Table, unread: list[str]) -> list[str]:
        return features.could_help(rows, unread, features.commonest(self.label_groups(rows.frame)))

    def identities(self, frame: pd.DataFrame) -> pd.DataFrame | None:
        """Return the rows with what a Review decision knows them by, if that is not their texts."""
        return None

    def doubt_scores(self, doubts: np.ndarray) -> np.ndarray:
        """Return the head's doubts on the scale of `suspect_above`."""
        return doubts

    def is_suspect(self, rows: pd.DataFrame, scores: np.ndarray, instead: np.ndarray) -> np.ndarray:
        """Say which of the rows that score above `suspect_above` are to be offered."""
        return np.ones(len(rows), dtype=bool)

    @abstractmethod
    def suggestions(self, rows: pd.DataFrame, instead: np.ndarray) -> tuple[list[Any], list[Any]]:
        """Return each row's label, and the one that the model suggests."""

    @abstractmethod
    def new_cell(self, label: Any, column: pd.Series, old: Any) -> Any:
        """Return a label from the Review tab in the form of the cell that it replaces."""

    def named(self, label: Any) -> Any:
        """Return a label as the Review tab shows it."""
        return label


@dataclass(frozen=True, kw_only=True)
class Labelling(WholeText):
    """A task that chooses among classes."""

    keeps_head = True

    @abstractmethod
    def class_counts(self, tally: Tally) -> np.ndarray:
        """Count how often each class is rightly predicted, true, and predicted. Unseen labels share a last column."""

    def by_class(self, tally: Tally) -> pd.DataFrame:
        right, true, predicted = self.class_counts(tally)[:, :-1]
        with np.errstate(invalid="ignore"):
            scores = {"precision": right / predicted, "recall": right / true, "f1": 2 * right / (true + predicted)}
        return pd.DataFrame({"rows": true} | scores, index=pd.Index(self.classes, name="label", tupleize_cols=False))

    def result_tables(self, tally: Tally, context: Context, units: np.ndarray | None) -> list[dict[str, Any]]:
        table = self.by_class(tally)
        snapshots.save(table, context.folder / BY_CLASS)
        return [weakest(table)]

    def named(self, label: Any) -> Any:
        if isinstance(label, list):
            return [self.named(one) for one in label]
        return self._names_by_repr.get(repr(label), str(label))

    @cached_property
    def _names_by_repr(self) -> dict[str, str]:
        return {repr(label): name for label, name in zip(self.classes, self.labels.names, strict=True)}

    def class_named(self, name: str) -> Any:
        """Return the class of a name, or the name itself for one that only a run on more rows had."""
        return dict(zip(self.labels.names, self.classes, strict=True)).get(name, name)

    def as_classes(self, written: list[Any]) -> list[Any]:
        ids = self.labels.ids(pd.Series(written, dtype=object))
        return [label if number < 0 else self.classes[number] for label, number in zip(written, ids, strict=True)]


def faster_head(options: FinetuneOptions) -> dict[str, Any]:
    """Return the rate for many labels. At the body's rate, a new layer for those is still learning when a run ends."""
    return {} if options.lr or options.from_scratch else {"head_lr": options.head_lr or 3e-3}


def macro_f1(right: np.ndarray, true: np.ndarray, predicted: np.ndarray) -> float:
    """Average F1 over the classes that occur or are predicted."""
    occurs = true + predicted > 0
    return float(np.mean(2 * right[occurs] / (true + predicted)[occurs])) if occurs.any() else 0.0


def weakest(table: pd.DataFrame) -> dict[str, Any]:
    shown = table.sort_values("f1", kind="stable").head(_SHOWN_CLASSES).reset_index().astype({"label": str})
    if "mistaken_for" in shown:
        shown["mistaken for"] = ["" if pd.isna(label) else str(label) for label in shown.pop("mistaken_for")]
    return panel_table("By class, weakest first", shown)


def likeliest(result: pd.Series, most: int = SHOWN_BARS) -> list[list[Any]]:
    """Return a prediction's highest probabilities, as the playground's bars."""
    ranked = result.filter(regex="^p_").sort_values(ascending=False)
    return [[str(name)[2:], value] for name, value in ranked.iloc[:most].items()]
