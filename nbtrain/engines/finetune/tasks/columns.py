"""--features: a class, labels or a number for a text together with the other columns of its row."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from nbtrain.core.text import shortened
from nbtrain.data import snapshots
from nbtrain.data.columns import Table
from nbtrain.data.findings import Example
from nbtrain.data.values import is_missing, printed
from nbtrain.engines.finetune import features
from nbtrain.engines.finetune.tasks.classify import Classify
from nbtrain.engines.finetune.tasks.multilabel import Multilabel
from nbtrain.engines.finetune.tasks.regress import Regress
from nbtrain.engines.finetune.tasks.whole_text import WholeText
from nbtrain.export.exporter import Trial
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Tally, metrics_of
from nbtrain.training.reporter import panel_table
from nbtrain.training.verdict import Baseline, compare

if TYPE_CHECKING:
    from nbtrain.engines.finetune.options import FinetuneOptions

SHUFFLED = "shuffled_"
"""A tally has the answers with each input shuffled under this and the input's place."""
IMPORTANCE = "importance.parquet"
_HEADS = "nbtrain.engines.finetune.heads.columns"


@dataclass(frozen=True, kw_only=True)
class WithColumns(WholeText):
    features: dict[str, list[str]] = field(default_factory=dict)
    """Each column's kind and its spelling."""
    encoding: list[dict[str, Any]] = field(default_factory=list)
    """How they become numbers. It is fitted with the model."""

    @classmethod
    def of(cls, options: FinetuneOptions, table: Table) -> Self:
        return dataclasses.replace(
            super().of(options, table), features=features.kinds_of(table, options.features or ())
        )

    @property
    def inputs(self) -> list[str]:
        return [*self.text, *self.features]

    def check_targets(self, frame: pd.DataFrame, source: str) -> None:
        super().check_targets(frame, source)
        features.values_of(frame, self.features)

    def with_prose(self, frame: pd.DataFrame) -> pd.DataFrame:
        return features.with_prose(self.with_gaps_blank(frame), self.text[0], self.features)

    def examples(self, tokenizer: Any, rows: pd.DataFrame) -> list[Example]:
        return self._with_values(super().examples(tokenizer, self.with_prose(rows)), rows)

    def plain_examples(self, rows: pd.DataFrame) -> list[Example]:
        return self._with_values(super().plain_examples(self.with_prose(rows)), rows)

    def _with_values(self, examples: list[Example], rows: pd.DataFrame) -> list[Example]:
        names = [name for name in self.features if name not in features.prose_among(self.features)]
        lines = _in_words(rows, names)
        return [[(f"[{line}] ", False), *one] if line else one for line, one in zip(lines, examples, strict=True)]

    def shown_inputs(self, rows: pd.DataFrame, size: int) -> list[list[Any]]:
        lines = _in_words(rows, list(self.features))
        return [
            [*cells, shortened(line, size)] for cells, line in zip(super().shown_inputs(rows, size), lines, strict=True)
        ]

    def result_tables(self, tally: Tally, context: Context, units: np.ndarray | None) -> list[dict[str, Any]]:
        table = self.importance(tally, units)
        snapshots.save(table, context.folder / IMPORTANCE)
        title = f"What each column adds to the {self.headline}"
        return [panel_table(title, table.reset_index()), *super().result_tables(tally, context, units)]

    def importance(self, tally: Tally, units: np.ndarray | None) -> pd.DataFrame:
        """Return how much worse the headline is when each column in turn has another row's value."""
        name, measures, rows = self.headline, self.measures, {}
        # Thresholds that were cross-fitted to the true answers would favour those.
        whole = {key: values for key, values in tally.items() if key not in self.tuned_outputs(tally)}
        metrics = metrics_of({name: measures[name]}, whole)
        for place, column in enumerate(self.inputs):
            if (answers := tally.get(f"{SHUFFLED}{place}")) is not None:
                shuffled = Baseline.of(measures, name, whole | {self.answer_array: answers}, "")
                found = compare(shuffled, metrics, measures[name], whole, units)
                rows[column] = [found.gain, found.low, found.high]
        table = pd.DataFrame.from_dict(rows, orient="index", columns=["gain", "low", "high"]).rename_axis("column")
        return table.sort_values("gain", ascending=False, kind="stable")

    def trial(self, rows: pd.DataFrame, most: int | None, longest: int) -> Trial:
        trial = super().trial(rows, most, longest)
        assert trial.labelled is not None
        records = features.as_records(trial.labelled, self.features)

        def as_rows(inputs: list[Any]) -> list[dict[str, Any]]:
            texts = (one if isinstance(one, list) else [one] for one in inputs)
            return [
                dict(zip(self.text, own, strict=True)) | record for own, record in zip(texts, records, strict=False)
            ]

        return Trial(as_rows(trial.inputs), trial.labelled, as_rows(trial.overlong))

    def asked(self, inputs: list[Any]) -> pd.DataFrame:
        return pd.DataFrame(inputs)

    def blanks(self, export: Path) -> dict[str, Any]:
        own = {"TEXT_COLUMNS": self.text, "PROSE_COLUMNS": features.prose_among(self.features)}
        flags = {"GIVES_LOGITS": True, "OF_TEXTS": False, "OF_ROWS": True, "IN_BATCHES": False}
        return super().blanks(export) | own | flags | {"HAS_PROSE": bool(own["PROSE_COLUMNS"])}

    @property
    def card_example(self) -> Any:
        return dict.fromkeys(self.text, "The soup was hot, and it came quickly.") | dict.fromkeys(self.features)

    def card_notes(self, format: str) -> str:
        alone = " Without `columns.safetensors`, as in `pipeline`, the model answers from the text alone."
        return (
            "A row is a dict, with numbers as numbers, times as in `2024-01-31 14:30`, lists as lists, and `None` for "
            f"what is missing.{alone * (format != 'onnx')}"
        )


def _in_words(rows: pd.DataFrame, names: list[str]) -> list[str]:
    cells = (
        [
            f"{name}: {'missing' if gone else text}"
            for text, gone in zip(printed(rows[name]), is_missing(rows[name]), strict=True)
        ]
        for name in names
    )
    return list(map(", ".join, zip(*cells, strict=True))) or [""] * len(rows)


@dataclass(frozen=True, kw_only=True)
class ClassifyColumns(WithColumns, Classify):
    head = f"{_HEADS}:ClassifyWithColumns"


@dataclass(frozen=True, kw_only=True)
class MultilabelColumns(WithColumns, Multilabel):
    head = f"{_HEADS}:MultilabelWithColumns"


@dataclass(frozen=True, kw_only=True)
class RegressColumns(WithColumns, Regress):
    head = f"{_HEADS}:RegressWithColumns"
