"""A trained model, as the model server calls it."""

import numbers
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, check_keywords
from nbtrain.core.text import shortened
from nbtrain.data.columns import Table, find_column, find_columns
from nbtrain.data.copies import connected
from nbtrain.data.reader import read_table
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import Keys, units_of
from nbtrain.engines.slices import Scored, slice_table
from nbtrain.training.evaluation import Evaluation, Measures, Metrics, Tally, merit, rows_in

Prompt = str | list[dict[str, Any]]
_FORMS = 'takes a text, a conversation such as [{"role": "user", "content": "Hello"}], or a list of either'
UNSEEN_LABEL_ROWS, ADDED_PASSAGES = "unseen_label_rows", "passages_not_in_corpus"
"""In what `evaluate` returns, if there are any."""


def as_prompts(value: Any, member: str) -> tuple[list[Prompt], bool]:
    """Return the prompts, and whether `value` was a single one and not a list of them."""
    if isinstance(value, str | numbers.Number):
        return [str(value)], isinstance(value, str)
    if isinstance(value, Mapping):
        if "messages" not in value:
            return [_conversation([value], member)], True
        messages = _conversation(list(value["messages"]), member)
        return [[messages[0] | {"tools": value["tools"]}, *messages[1:]] if value.get("tools") else messages], True
    if isinstance(value, pd.DataFrame | bytes) or not hasattr(value, "__iter__"):
        advice = " Give one of its columns, or use predict." if isinstance(value, pd.DataFrame) else ""
        raise InputError(f"{member} {_FORMS}, not a {type(value).__name__}.{advice}")
    items = list(value)
    if any(isinstance(item, Mapping) and "messages" not in item for item in items):
        return [_conversation(items, member)], True
    return [prompt for item in items for prompt in as_prompts(item, member)[0]], False


def texts_only(prompts: list[Prompt], why: str) -> list[str]:
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise InputError(f"This model takes texts and not conversations, since {why}.")
    return list(map(str, prompts))


def _conversation(messages: list[Any], member: str) -> list[dict[str, Any]]:
    for number, message in enumerate(messages, 1):
        keys = set(message) if isinstance(message, Mapping) else set()
        if not keys & {"role", "from"} or not keys & {"content", "value", "text", "parts", "tool_calls"}:
            raise InputError(
                f"{member} {_FORMS}. Message {number} lacks a role or content: {shortened(repr(message), 80)}"
            )
    if not messages:
        raise InputError(f"{member} was given a conversation with no messages.")
    return [dict(message) for message in messages]


def single_or_listed(texts: Sequence[Sequence[str | None]]) -> list[Any]:
    """Return each prompt's text, or its list of texts where several were asked for."""
    return [list(several) if len(several) > 1 else several[0] for several in texts]


class OwnRun(Protocol):
    """What a predictor may ask of the run that trained its model."""

    @property
    def cache(self) -> Path:
        """Return the folder of what its workers computed for later runs."""

    def option(self, name: str) -> Any:
        """Return an option as a worker has it.

        For a function, this runs code from the run's folder, so only `evaluate` asks.
        """

    def model(self, variant: str) -> str | None:
        """Return its folder, once it has been saved."""


class Predictor(ABC):
    """A trained model, as the model server calls it. A generator method streams.

    An engine's `members` may call further methods, which only its own predictors have.
    """

    unit = "row"
    """What its evaluations count."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """`settings` are the run's options as JSON."""
        self.settings, self.hints = settings, ReadHints.of(settings)
        self.check_cancelled: Callable[[], None] = lambda: None
        """Long methods call this between batches. It raises once nobody is waiting for the answer."""
        self.run: OwnRun | None = None
        """Set by the model server. An export has none."""
        self.metric: Callable[..., Any] | None = None
        """A test stage sets its --metric here."""

    @property
    def metric_function(self) -> Callable[..., Any] | None:
        """Return the run's --metric."""
        return self.metric or (self.run.option("metric") if self.run else None)

    @abstractmethod
    def native(self) -> Any:
        """Return the framework's own model."""

    def predict(self, source: Source, /, *arguments: Any, keep: Any = None, **options: Any) -> pd.DataFrame:
        """Return the answers, with the input's columns that `keep` names."""
        check_keywords(self.answers, options, "This model's predict", filled=1 + len(arguments))
        results = self.answers(source, *arguments, **options)
        if keep is None or keep is False:
            return results
        whole = with_kept(results, self.rows(source), keep, source.name)
        whole.attrs = results.attrs
        return whole

    @abstractmethod
    def answers(self, source: Source, /, *arguments: Any, **options: Any) -> pd.DataFrame:
        """Return a row for each input, under the input's index."""

    def rows(self, source: Source) -> pd.DataFrame:
        """Return the input with all its columns, in a row for each answer."""
        return read_table(source, self.hints).frame

    def embed(self, source: Source) -> np.ndarray:
        """Return a vector for each input."""
        raise InputError("This kind of model gives no vectors.")

    @property
    def measures(self) -> Measures:
        return {}

    @property
    def headlines(self) -> list[str]:
        """Return the metrics that get an interval. --test states the first."""
        return list(self.measures)[:1]

    def evaluation(self, data: Any, /) -> Evaluation:
        """Score labelled data, which comes from `Engine.labelled`."""
        raise InputError("This kind of model has no evaluate.")

    def evaluate(self, data: Any, /) -> Metrics:
        evaluation = self.evaluation(data)
        if self.settings.get("group") or evaluation.rows is not None:
            evaluation.units = self._units(evaluation, self.evaluated_rows(data, evaluation))
        return self.summary(evaluation)

    def summary(self, evaluation: Evaluation) -> Metrics:
        return evaluation.summary(self.measures, self.headlines, self.metric_function)

    def evaluate_by(self, data: Any, by: str, /) -> pd.DataFrame:
        """Return the metrics of each value of a column."""
        return self.sliced(self.scored_rows(data, by), by)

    def sliced(self, scored: Scored, by: str) -> pd.DataFrame:
        return slice_table(scored, find_column(Table("The data", scored.rows), by, "by"), self.measures, self.headlines)

    def scored_rows(self, data: Any, by: str | None, /) -> Scored:
        """Return the results row by row. They are to be sliced by the column `by`, if it is given."""
        evaluation, metric = self.evaluation(data), self.headlines[0]
        assert evaluation.predictions is not None
        rows = self.evaluated_rows(data, evaluation)
        given = "prediction" if evaluation.predictions.columns.str.startswith("prediction").any() else "score"
        answers = evaluation.predictions.filter(regex=f"^(truth|{given})")
        units, merits = self._units(evaluation, rows), self.merits(evaluation)
        return Scored(rows, answers, evaluation.tally, units, merits, metric, self.measures[metric].is_share)

    def figures(self, tally: Tally, parts: list[tuple[np.ndarray, np.ndarray | None]], /) -> list[tuple[float, Any]]:
        """Return the headline of some rows, and the same without each of their blocks, for each such part."""
        measure = self.measures[self.headlines[0]]
        with warnings.catch_warnings(action="ignore"):
            return [(measure.of_rows(tally, rows), measure.left_out(tally, rows, blocks)) for rows, blocks in parts]

    def merits(self, evaluation: Evaluation) -> np.ndarray:
        """Return how well the model did on each row. More is better."""
        name, tally = self.headlines[0], evaluation.tally
        measure, sign = self.measures[name], merit(name, 1)
        with warnings.catch_warnings(action="ignore"):
            return np.array([sign * measure.of_rows(tally, np.array([row])) for row in range(rows_in(tally))])

    def evaluated_rows(self, data: Any, evaluation: Evaluation) -> pd.DataFrame:
        """Return the user's row for each of an evaluation's predictions."""
        if evaluation.rows is not None:
            return evaluation.rows
        assert evaluation.predictions is not None
        rows = self.rows(data)
        if rows.index.is_unique:
            return rows.loc[evaluation.predictions.index]
        return rows if rows.index.equals(evaluation.predictions.index) else evaluation.predictions

    def keys(self, rows: pd.DataFrame) -> Keys | None:
        """Say which of some labelled rows are copies."""
        return None

    def _units(self, evaluation: Evaluation, rows: pd.DataFrame) -> np.ndarray:
        units = units_of(rows, self.keys(rows), self.settings.get("group"))
        ties = [one for one in (units, evaluation.units) if one is not None]
        return connected(ties) if ties else np.arange(len(rows))

    def generate(self, prompts: list[Any], **decoding: Any) -> list[list[str]]:
        """Return the texts for each prompt, which is a text or a list of messages."""
        raise InputError("This kind of model has no generate. Use predict.")

    def export(self, folder: Path, /, *arguments: Any, **options: Any) -> list[str] | None:
        """Write the model as its `Exporter` has chosen, and return anything that the user must know of the result."""
        raise InputError("This export cannot be converted. Export its run instead.")

    @abstractmethod
    def playground(self) -> dict[str, Any]:
        """Return the kind of playground and its controls, as JSON."""

    @abstractmethod
    def play(self, texts: list[Any], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield the playground's answer, in parts."""


def with_kept(results: pd.DataFrame, inputs: pd.DataFrame, keep: Any, source: str) -> pd.DataFrame:
    """`keep` is a column, a list of them, or True for all. Both frames have the same rows."""
    if len(inputs) != len(results):
        raise InputError(f"keep needs a table with a row for each answer, and {source} is none. Give a DataFrame.")
    asked = keep.split(",") if isinstance(keep, str) else keep if hasattr(keep, "__iter__") else [keep]
    names = list(inputs.columns) if keep is True else find_columns(Table(source, inputs), list(map(str, asked)), "keep")
    kept = inputs[list(dict.fromkeys(names))].set_axis(kept_names(list(dict.fromkeys(names)), results.columns), axis=1)
    return pd.concat([frame.reset_index(drop=True) for frame in (kept, results)], axis=1).set_axis(results.index)


def kept_names(names: list[str], results: Iterable[str]) -> list[str]:
    """A kept column never takes the place of a result, nor the other way round."""
    taken, chosen = set(results), []
    for name in names:
        while name in taken:
            name = f"input_{name}"
        taken.add(name)
        chosen.append(name)
    return chosen
