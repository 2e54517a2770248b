"""From a model's outputs to figures. Every engine's metrics, intervals and --metric are worked out here.

An evaluation is reduced to a tally: a few arrays with a value for each row. A measure turns any tally into a figure,
so the same code scores the evaluation, the resamples behind an interval, and pooled folds.
"""

import math
import numbers
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, did_you_mean, listing
from nbtrain.core.text import figure

Interval = tuple[float, float]

_Z, _RESAMPLES, _FEWEST_RESAMPLES = 1.959964, 400, 100
_RESAMPLED_ROWS = 4_000_000
_BLOCKS, _FEWEST_BLOCKS, _JACKKNIFED_ROWS = 100, 20, 500_000
FEWEST_ROWS = 5
"""Resampling fewer rows says nothing."""
Metrics = dict[str, Any]
Tally = dict[str, np.ndarray]
Measures = Mapping[str, "Measure"]
"""By the metric's name. The first is the headline."""

LOWER_IS_BETTER = {"loss", "logloss", "perplexity", "sft_perplexity", "rmse", "mse", "mae", "mape", "brier", "ece"}

_A_COST = re.compile(r"(?i)(^|[\W_])(loss|errors?|mistakes?|distance|cost|r?mse|mae|mape|wer|cer)($|[\W_])")

_A_GAIN = re.compile(r"(?i)(^|[\W_])(neg|negative|inverse|free|saved|savings?|reduction|score|accuracy)($|[\W_])")
OWN_PREFIX = "own_"
"""Goes before a name that nbtrain uses too."""

_RESERVED = ("epoch", "step", "stage", "time", "lr", "grad_norm", "train_loss", "rows", "train_rows", "eval_rows")


def of_share(share: float, rows: int) -> Interval | None:
    """Return Wilson's interval, which stays wide for few rows and for a share of 0 or 1."""
    if not rows or not 0 <= share <= 1:
        return None
    middle = share + _Z**2 / (2 * rows)
    half = _Z * math.sqrt(share * (1 - share) / rows + _Z**2 / (4 * rows**2))
    return max((middle - half) / (1 + _Z**2 / rows), 0.0), min((middle + half) / (1 + _Z**2 / rows), 1.0)


def bootstrap(metric: Callable[[np.ndarray], float | None], rows: int, *, is_share: bool = False) -> Interval | None:
    """`metric` scores the rows at the given positions. If it `is_share`, it lies between 0 and 1."""
    value = metric(np.arange(rows)) if rows else None
    if value is None or not math.isfinite(value):
        return None
    if is_share and (rows < FEWEST_ROWS or value in (0, 1)):  # Every resample of all-right rows is all right.
        return of_share(value, rows)
    if rows < FEWEST_ROWS:
        return None
    random, count = np.random.default_rng(0), min(max(_RESAMPLED_ROWS // rows, _FEWEST_RESAMPLES), _RESAMPLES)
    with warnings.catch_warnings(action="ignore"):
        values = np.array([metric(random.integers(rows, size=rows)) for _ in range(count)], dtype=float)
        low, high = np.nanpercentile(values, [2.5, 97.5])
    return (min(float(low), value), max(float(high), value)) if np.isfinite([low, high]).all() else None


def blocks_of(units: np.ndarray) -> np.ndarray | None:
    """Deal whole units into blocks, and return each row's block. None where there are too few for an interval."""
    numbers = pd.factorize(units)[0]
    if len(units) < FEWEST_ROWS or not numbers.any():
        return None
    count = min(numbers.max() + 1, _BLOCKS, max(_JACKKNIFED_ROWS // len(units), _FEWEST_BLOCKS))
    return np.asarray(np.random.default_rng(0).permutation(numbers.max() + 1)[numbers] % count)


def margin_of(left_out: np.ndarray) -> float | None:
    """Return half the width of a 95% interval, given a figure without each block in turn.

    With Student's t, this jackknife stays honest for as few as ten groups, where resampling them does not.
    """
    from scipy.stats import t

    if len(left_out) < 2 or not np.isfinite(left_out).all():
        return None
    return float(t.ppf(0.975, len(left_out) - 1) * math.sqrt((len(left_out) - 1) * left_out.var()))


def paired_margin(ours: np.ndarray, theirs: np.ndarray, rows: int, *, is_share: bool) -> float | None:
    """Return the margin of a difference. That two models agree on a few rows does not show that they do on all."""
    margin = margin_of(ours - theirs)
    return max(margin, _Z**2 / (rows + _Z**2)) if margin is not None and is_share else margin


def of_auc(positive: np.ndarray, scores: np.ndarray) -> Interval | None:
    """Return the interval from DeLong's variance, on the logit scale.

    Resampling millions of clicks would take minutes.
    """
    sides = scores[positive], scores[~positive]
    if not (fewest := min(map(len, sides))):
        return None
    # For each row, the share of the other side that lies below it.
    below = [
        (np.searchsorted(other, own, "left") + np.searchsorted(other, own, "right")) / 2 / len(other)
        for own, other in zip(sides, map(np.sort, sides[::-1]), strict=True)
    ]
    auc = float(below[0].mean())
    if fewest < FEWEST_ROWS or not (variance := sum(float(shares.var(ddof=1)) / len(shares) for shares in below)):
        return of_share(auc, fewest)
    middle, half = math.log(auc / (1 - auc)), _Z * math.sqrt(variance) / (auc * (1 - auc))
    return 1 / (1 + math.exp(half - middle)), 1 / (1 + math.exp(-half - middle))


def stated(
    metrics: Mapping[str, Any], name: str, rows: int, unit: str = "row", *, called: str | None = None, groups: int = 0
) -> str:
    """Return a figure in words, such as "accuracy 0.925 (95% interval 0.915 to 0.934, on 3,080 rows)"."""
    value, low, high = (metrics.get(name + end) for end in ("", "_low", "_high"))
    on = f"on {counted(rows, unit)}"
    if 0 < groups <= rows / 2:
        on += f" in {counted(groups, 'group')}"
    support = f"{on}, too few for an interval" if low is None else f"95% interval {shown(low)} to {shown(high)}, {on}"
    return f"{called or name} {shown(value)} ({support})"


def shown(value: Any) -> str:
    return "nan" if value is None else f"{value:.3f}" if 0.01 <= abs(value) <= 1 or not value else figure(value)


@dataclass(frozen=True)
class Measure:
    value: Callable[[Tally], float | None]
    """This gives None where the rows have no such figure."""
    is_share: bool = True
    """Whether it lies between 0 and 1."""
    formula: Callable[[Tally], Interval | None] | None = None
    """Its interval, where that needs no resampling."""

    def of_rows(self, tally: Tally, rows: np.ndarray) -> float:
        value = self.value(_Rows(tally, rows))
        return math.nan if value is None else value

    def left_out(self, tally: Tally, rows: np.ndarray, blocks: np.ndarray | None) -> np.ndarray:
        """Return the figure of these rows without each of their blocks in turn."""
        with warnings.catch_warnings(action="ignore"):
            each = () if blocks is None else range(blocks.max() + 1)
            return np.array([self.of_rows(tally, rows[blocks != block]) for block in each], dtype=float)

    def interval(self, tally: Tally, units: np.ndarray | None = None) -> Interval | None:
        """Return the 95% interval. Rows that share a number in `units` are not independent, which can only widen it."""
        of_rows = partial(self.of_rows, tally)
        rows = self.formula(tally) if self.formula else bootstrap(of_rows, rows_in(tally), is_share=self.is_share)
        if rows is None or units is None or len(np.unique(units)) == len(units) or len(units) < FEWEST_ROWS:
            return rows
        if (margin := margin_of(self.left_out(tally, np.arange(len(units)), blocks_of(units)))) is None:
            return None
        value = of_rows(np.arange(len(units)))
        low, high = min(rows[0], value - margin), max(rows[1], value + margin)
        return (max(low, 0.0), min(high, 1.0)) if self.is_share else (low, high)


class _Rows(dict[str, np.ndarray]):
    """Some rows of a tally. Only the arrays that a metric reads are copied."""

    def __init__(self, tally: Tally, rows: np.ndarray) -> None:
        self._tally, self._rows = tally, rows

    def __contains__(self, name: object) -> bool:
        return name in self._tally

    def __missing__(self, name: str) -> np.ndarray:
        self[name] = self._tally[name][self._rows]
        return self[name]


@dataclass
class Evaluation:
    metrics: Metrics
    predictions: pd.DataFrame | None = None
    compared: pd.DataFrame | None = None
    """The `truth` and the `prediction` that --metric gets, if not those of `predictions`."""
    own_tally: Tally | None = None
    """What the measures read, if not the columns of `predictions`."""
    rows: pd.DataFrame | None = None
    """The user's own rows with all their columns, one for each prediction, where a predictor has them at hand."""
    units: np.ndarray | None = None
    """A number for each row, which copies and the rows of one group share."""

    @classmethod
    def of(cls, measures: Measures, predictions: pd.DataFrame, tally: Tally | None = None) -> "Evaluation":
        return cls(metrics_of(measures, tally or columns_of(predictions)), predictions, own_tally=tally)

    @property
    def tally(self) -> Tally:
        return self.own_tally or ({} if self.predictions is None else columns_of(self.predictions))

    def summary(self, measures: Measures, headlines: Iterable[str], metric: Callable[..., Any] | None) -> Metrics:
        """Return what `run.evaluate` gives: the metrics, the rows, the figures of --metric and the intervals."""
        assert self.predictions is not None
        counts = {"rows": len(self.predictions)}
        return (
            self.metrics
            | counts
            | own_metrics(metric, self)
            | intervals_of(measures, self.tally, headlines, self.units)
        )


def columns_of(predictions: pd.DataFrame) -> Tally:
    return {str(name): column.to_numpy() for name, column in predictions.items()}


def rows_in(tally: Tally) -> int:
    return len(next(iter(tally.values()), ()))


def metrics_of(measures: Measures, tally: Tally) -> Metrics:
    with warnings.catch_warnings(action="ignore"):
        values = {name: measure.value(tally) for name, measure in measures.items()}
    return {name: float(value) for name, value in values.items() if value is not None}


def intervals_of(
    measures: Measures, tally: Tally, names: Iterable[str | None], units: np.ndarray | None = None
) -> Metrics:
    """Return NAME_low and NAME_high for those of the names that are measures."""
    found: Metrics = {}
    for name in dict.fromkeys(names) if tally else ():
        if name and name in measures and (interval := measures[name].interval(tally, units)):
            found[f"{name}_low"], found[f"{name}_high"] = interval
    return found


def mean_of(column: str, *, is_share: bool = True) -> Measure:
    return Measure(lambda tally: float(np.nanmean(tally[column])), is_share)


def ratio_of(above: str, below: str, *, is_share: bool = True) -> Measure:
    return Measure(lambda tally: float(tally[above].sum() / max(tally[below].sum(), 1)), is_share)


def share_of(is_right: Callable[[Tally], np.ndarray]) -> Measure:
    """Return the measure of how many rows are right, with Wilson's interval."""

    def interval(tally: Tally) -> Interval | None:
        right = is_right(tally)
        return of_share(float(right.mean()), len(right))

    return Measure(lambda tally: float(is_right(tally).mean()), formula=interval)


def accuracy_of(truth: str = "truth", prediction: str = "prediction") -> Measure:
    return share_of(lambda tally: tally[truth] == tally[prediction])


def rmse_of(truth: str = "truth", prediction: str = "prediction") -> Measure:
    def rmse(tally: Tally) -> float:
        # A row with no label does not count, but one with no prediction must not be passed over.
        errors = (tally[prediction] - tally[truth])[pd.notna(tally[truth])]
        return float(np.sqrt(np.mean(errors**2)))

    return Measure(rmse, is_share=False)


def correlation_of(first: str, second: str, *, of_ranks: bool = False) -> Measure:
    def correlation(tally: Tally) -> float:
        sides = [pd.Series(tally[name]).rank() if of_ranks else tally[name] for name in (first, second)]
        return float(np.corrcoef(sides[0], sides[1])[0, 1])

    return Measure(correlation, is_share=False)


def auc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return how often a positive row scores above a negative one, or NaN where that cannot be told."""
    from sklearn.metrics import roc_auc_score

    if is_positive.all() or not is_positive.any() or not np.isfinite(scores).all():
        return math.nan
    return float(roc_auc_score(is_positive, scores))


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # A float holds no more.


def is_lower_better(name: str) -> bool:
    """Say so of a metric, whose name may end in a label."""
    return name in LOWER_IS_BETTER or name.startswith(("loss_", "logloss_", "rmse_", "mae_"))


def own_is_lower_better(name: str, given: bool | None) -> bool:
    """Say so of a figure of the user's --metric, as --lower-is-better says, or else as its name does."""
    return bool(_A_COST.search(name) and not _A_GAIN.search(name)) if given is None else given


def merit(name: str, value: float | None, *, lower: bool = False) -> float:
    """Return a figure with the sign that makes more better. A missing one is worst."""
    if value is None or math.isnan(value):
        return -math.inf
    return float(-value if lower or is_lower_better(name) else value)


def choose_metric(given: str | None, available: tuple[str, ...], own: Any = None) -> str:
    """Check --best-by. The first available metric is the default. The names that `own` gives show once it has run."""
    name = (given or available[0]).removeprefix("eval_")
    if name not in available and not own:
        raise InputError(
            f"--best-by {given} is not a metric here.{did_you_mean(name, available)} Choose from {listing(available)}."
        )
    return name


def own_metrics(function: Callable[..., Any] | None, evaluation: Evaluation) -> dict[str, float]:
    """Return the figures of the user's --metric f(truth, prediction), if there is one and it has rows to score."""
    frame = evaluation.predictions if evaluation.compared is None else evaluation.compared
    if function is None or frame is None or frame.empty:
        return {}
    name = _function_name(function)
    # Numbered from 0, so that they work as lists, as arrays and as Series.
    truth, prediction = (frame[column].reset_index(drop=True).copy() for column in ("truth", "prediction"))
    try:
        result = function(truth, prediction)
    except Exception as error:  # The user's code may raise anything.
        raise InputError(
            f"--metric {name} raised {type(error).__name__}: {error}\nIt gets two Series of {len(frame):,} rows. The "
            f"first truth is {str(truth[0])[:200]!r}, and its prediction {str(prediction[0])[:200]!r}."
        ) from error
    values = {str(key): value for key, value in result.items()} if isinstance(result, Mapping) else {name: result}
    return {
        OWN_PREFIX * (key in evaluation.metrics or key in _RESERVED) + key: _as_number(value, name)
        for key, value in values.items()
    }


def _function_name(function: Any) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    return "metric" if name == "<lambda>" else str(name)


def pairs_of(truth: Any, prediction: Any) -> pd.DataFrame:
    """Return a frame for `Evaluation.compared`."""
    return pd.DataFrame({"truth": list(truth), "prediction": list(prediction)})


def _as_number(value: Any, name: str) -> float:
    if value is None:
        return math.nan
    if isinstance(value, numbers.Real | np.bool_) or getattr(value, "shape", None) == ():
        return float(value)
    raise InputError(
        f"--metric {name} must return one number for all rows, or a dict of numbers, and it gave a "
        f"{type(value).__name__}. If that has a value for each row, return their mean."
    )


TOKEN_LOSS = ratio_of("loss", "tokens", is_share=False)
TOKEN_MEASURES: Measures = {
    "perplexity": Measure(lambda tally: perplexity(TOKEN_LOSS.value(tally) or 0.0), is_share=False),
    "accuracy": ratio_of("right", "tokens"),
    "loss": TOKEN_LOSS,
}
"""For a language model's tally, which has each row's summed `loss`, its `tokens`, and how many it got `right`."""


FORGETTING = "forgetting"


def forgetting_of(metrics: Metrics) -> Metrics:
    return {FORGETTING: metrics[FORGETTING]} if FORGETTING in metrics else {}


def luck_of(name: str, metrics: Metrics, candidates: Sequence[Metrics]) -> float:
    """Return how much a figure may owe to being the best of several evaluations on the same rows.

    That is its lead over the mean of those which its interval takes in. While they only rose, luck chose nothing.
    """
    value, figures = merit(name, metrics.get(name)), [merit(name, one.get(name)) for one in candidates]
    if value not in figures or f"{name}_low" not in metrics:
        return 0.0
    worst = min(merit(name, metrics[name + end]) for end in ("_low", "_high"))
    risen = next((place for place in range(1, len(figures)) if figures[place] < figures[place - 1]), len(figures))
    rivals = [figure for figure in figures[risen - 1 :] if figure >= worst]
    return max(value - float(np.mean(rivals)), 0.0) if rivals else 0.0
