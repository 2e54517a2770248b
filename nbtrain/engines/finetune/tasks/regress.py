"""--task regress: a number for each text or pair of texts."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.data.findings import Findings, histogram
from nbtrain.data.kinds import NUMBER, spread
from nbtrain.data.values import is_blank, is_missing, list_separator, printed, typed
from nbtrain.engines.finetune.columns import Reading
from nbtrain.engines.finetune.tasks.base import has_head
from nbtrain.engines.finetune.tasks.whole_text import MOST_INTEGER_CLASSES, WholeText
from nbtrain.training.evaluation import Measure, Measures, Tally, correlation_of, rmse_of

if TYPE_CHECKING:
    from nbtrain.engines.finetune.options import FinetuneOptions

_DEVIATIONS_PER_MEDIAN = 1.4826


@dataclass(frozen=True, kw_only=True)
class Regress(WholeText):
    name, head = "regress", "nbtrain.engines.finetune.heads.whole_text:RegressHead"
    metrics = ("rmse", "pearson", "spearman", "mae", "loss")
    why_not_smoothed = "a regression has no labels to smooth."
    review_form, suspect_above = "number", 3.0

    target_mean: float = 0.0
    target_spread: float = 1.0
    """A regressor trains on (target - mean) / spread. A finished model has these folded into its last layer."""
    loss_scale: float | None = None
    """The spread that was folded in, so that `loss` means the same afterwards."""

    @classmethod
    def suits(cls, reading: Reading) -> bool:
        if reading.given_kind:
            return reading.given_kind == NUMBER
        return bool(reading.label) and not reading.declares_classes and _are_quantities(reading.frame[reading.label])

    @classmethod
    def of_foreign(cls, name: str, config: Any) -> Self | None:
        gives_a_number = config.num_labels == 1 and config.problem_type != "multi_label_classification"
        return cls(text=["text"], label="label") if has_head(config, cls.architecture) and gives_a_number else None

    def unusable(self, frame: pd.DataFrame, source: str, findings: Findings) -> dict[str, np.ndarray]:
        return {"with no label": is_blank(typed(frame[self.label]))}

    def check_targets(self, frame: pd.DataFrame, source: str) -> None:
        require_numbers(frame[self.label], source)

    def described(self, train: pd.DataFrame, held: pd.DataFrame, options: FinetuneOptions, findings: Findings) -> Self:
        values = numbers_of(train[self.label])
        if values.min() == values.max():
            raise InputError(
                f"Every training row has the value {values[0]:g} in {self.label}, so there is nothing to learn."
            )
        distinct = np.unique(values)
        if distinct[0] == -1 and distinct[1] >= 0 and (marked := int((values == -1).sum())) > 1:
            findings.warnings.append(
                f"{counted(marked, 'row')} have -1 in {self.label}, and no other is negative. "
                "If that marks a row with no label, drop them."
            )
        if len(values) > 3 * len(distinct) and np.array_equal(distinct, np.arange(len(distinct))):
            findings.notes.append(
                f"{self.label} is learned as a quantity. If 0 to {len(distinct) - 1} are classes, add --task classify."
            )
        findings.tables["Targets"] = histogram(values, "value")
        return dataclasses.replace(self, target_mean=float(values.mean()), target_spread=float(values.std()))

    def shown_targets(self, rows: pd.DataFrame) -> list[str]:
        return shown_numbers(rows[self.label])

    @property
    def measures(self) -> Measures:
        def loss(tally: Tally) -> float:
            return float(
                np.mean((tally["predicted"] - tally["truth"]) ** 2) / (self.loss_scale or self.target_spread) ** 2
            )

        return {
            "rmse": rmse_of("truth", "predicted"),
            "pearson": correlation_of("predicted", "truth"),
            "spearman": correlation_of("predicted", "truth", of_ranks=True),
            "mae": Measure(lambda tally: np.mean(abs(tally["predicted"] - tally["truth"])), is_share=False),
            "loss": Measure(loss, is_share=False),
        }

    def label_groups(self, rows: pd.DataFrame) -> pd.Series:
        return (pd.Series(numbers_of(rows[self.label])).rank(pct=True) * 4).round()

    def doubt_scores(self, doubts: np.ndarray) -> np.ndarray:
        """Return the errors in standard deviations, as their median estimates one."""
        return doubts / max(_DEVIATIONS_PER_MEDIAN * float(np.nanmedian(doubts)), 1e-12)

    def suggestions(self, rows: pd.DataFrame, instead: np.ndarray) -> tuple[list[Any], list[Any]]:
        """A suggestion has as many decimals as the labels have."""
        given = numbers_of(rows[self.label])
        decimals = next((places for places in range(10) if np.allclose(given, given.round(places), 1e-9, 0)), 10)
        return given.tolist(), instead.astype(float).round(decimals).tolist()

    def new_cell(self, label: Any, column: pd.Series, old: Any) -> Any:
        return int(label) if pd.api.types.is_integer_dtype(column) and float(label).is_integer() else label


def numbers_of(column: pd.Series) -> np.ndarray:
    return pd.to_numeric(typed(column), errors="coerce").to_numpy(dtype=np.float64, na_value=np.nan)


def shown_numbers(column: pd.Series) -> list[str]:
    return [f"{value:.10g}" for value in numbers_of(column)]


def require_numbers(column: pd.Series, source: str) -> None:
    bad = column[~np.isfinite(numbers_of(column))]
    if len(bad):
        raise InputError(
            f"{source}, row {bad.index[0]}, column {column.name}: {bad.iloc[0]!r} is not a finite number "
            f"({counted(len(bad), 'such row')}). Mend or drop it, or use --task classify."
        )


def _are_quantities(column: pd.Series) -> bool:
    present = column[~is_missing(column)]
    values = typed(present).infer_objects() if column.dtype == object else present
    if not pd.api.types.is_numeric_dtype(values) or pd.api.types.is_bool_dtype(values):
        # A stray word among measurements is a mistake to point out, and no reason for another task.
        texts = pd.Series(printed(spread(column)), dtype="str")
        numeric = texts[texts.str.fullmatch(r"\s*[+-]?\d+([.,]\d+)?\s*")]
        if not 0.8 * len(texts) < len(numeric) < len(texts) or list_separator(texts, ","):
            return False
        if not pd.api.types.is_numeric_dtype(values := typed(numeric)):
            return False
    return bool((values % 1 != 0).any() or values.nunique() > MOST_INTEGER_CLASSES)
