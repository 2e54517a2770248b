"""What the tasks that match queries with passages share: their tables, and the measures of a ranking."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.data.columns import Table, by_role, holds_lists, named_as, quoted
from nbtrain.data.findings import Findings
from nbtrain.data.kinds import is_named_as_id, spread
from nbtrain.data.split import sample_positions
from nbtrain.data.values import as_texts, is_several, parse_list, typed
from nbtrain.engines.finetune.columns import Reading, is_varied, may_be_label
from nbtrain.engines.finetune.passages import corpus_of, read_passages
from nbtrain.engines.finetune.tasks.base import Task
from nbtrain.training.evaluation import Measure, Tally

if TYPE_CHECKING:
    from nbtrain.engines.finetune.options import FinetuneOptions

DEPTH = 10
"""Results that count."""
QUERIES = ("anchor", "query", "question")
_POSITIVES = ("positive", "pos", "positives", "positive_passage", "positive_passages", "positive_ctxs")
_NEGATIVES = (
    *("hard_negative_ctxs", "hard_negatives", "negative", "neg", "negatives", "hard_negative"),
    *("negative_passage", "negative_passages", "negative_ctxs"),
)
_DOCUMENTS = ("passage", "document", "doc")
_RELEVANCE = ("relevance", "relevant", "is_relevant", "is_duplicate")
_GRADES = ("label", "labels", "score", "similarity", "similarity_score", *_RELEVANCE, "quality")
_MOST_OWN_PASSAGES = 20_000
Sides = tuple[list[str], str | None]
"""The columns of text, from the query on, and any column of grades."""


@dataclass(frozen=True, kw_only=True)
class Search(Task):
    wanted = (("query", "text"), ("positive", "text"))
    own_options: ClassVar[tuple[str, ...]] = (*Task.own_options, "corpus", "negatives")
    chinese_model, most_texts = None, 3

    @classmethod
    def claims_table(cls, reading: Reading) -> bool:
        if not reading.label and (named := _named_pairs(reading.frame, reading.text, reading.free)):
            return reading.take(named, None)
        found = _any_pairs(reading.table, reading.text, reading.label, reading.free) if reading.is_sure else None
        return found is not None and reading.take(*found)

    @classmethod
    def needs_label(cls, text: list[str]) -> bool:
        return len(text) == 1

    @property
    def searches(self) -> bool:
        return True

    def passages_in(self, rows: pd.DataFrame) -> list[str]:
        return list(dict.fromkeys(text for name in self.text[1:] for text in as_texts(rows[name])))

    def passages(self, rows: pd.DataFrame, options: FinetuneOptions, findings: Findings) -> list[str]:
        own = self.passages_in(rows)
        if corpus := options.corpus or corpus_of(options.data):
            return read_passages(corpus, options.read_hints, self.text[1], own, findings)
        return [own[place] for place in sample_positions(len(own), _MOST_OWN_PASSAGES, options.seed)]


def sides_of(table: Table) -> Sides | None:
    """Recognise the pairs, triplets or graded pairs of data that has other columns than a model was trained on."""
    columns = list(table.frame.columns)
    if all(map(str.isdigit, columns)) and len(columns) in (2, 3):
        is_graded = len(columns) == 3 and pd.api.types.is_numeric_dtype(typed(table.frame[columns[2]]))
        return (columns[:2], columns[2]) if is_graded else (columns, None)
    named = _named_pairs(table.frame, None, columns)
    return (named, None) if named else _any_pairs(table, None, None, columns)


def renamed(table: Table, old: list[str], new: list[str]) -> Table:
    """Give these columns the names that a model knows them by. Others that had those names give way."""
    names = dict(zip(old, new, strict=False))
    frame = table.as_written(old[:2]).drop(columns=list(set(new) - set(old)), errors="ignore")
    return dataclasses.replace(table, frame=frame.rename(columns=names), written={})


def unlisted(table: Table, text: list[str]) -> Table:
    """Give a query with lists of passages as many rows as its longer list has, all under its index."""
    listed = [name for name in text[1:] if holds_passages(table.frame[name])]
    if not listed:
        return table
    cells = [[[cell] if (found := _passages(cell)) is None else found for cell in table.frame[name]] for name in listed]
    counts = [max(1, *map(len, row)) for row in zip(*cells, strict=True)]
    filled = {
        name: [
            passage
            for passages, count in zip(column, counts, strict=True)
            for passage in islice(cycle(passages or [None]), count)
        ]
        for name, column in zip(listed, cells, strict=True)
    }
    frame = table.as_written(text).iloc[np.repeat(np.arange(len(counts)), counts)].assign(**filled)
    table.declared.note(f"{table.name}: the lists in {quoted(*listed)} make {counted(len(frame), 'row')}.")
    return dataclasses.replace(table, frame=frame, written={})


def ranking_scores(found: np.ndarray, best: np.ndarray, wanted: np.ndarray) -> Tally:
    """Score each query's results. One that has nothing to find gets NaN.

    `found` are the gains of its first results, `best` those of an ideal order, and `wanted` how many passages match.
    """
    discounts, hits = 1 / np.log2(np.arange(found.shape[1]) + 2), found > 0
    scores = {
        "ndcg": found @ discounts / (best @ discounts).clip(1e-12),
        "mrr": hits.any(axis=1) / (hits.argmax(1) + 1),
        "recall": hits.sum(axis=1) / wanted.clip(1),
        "accuracy": hits[:, 0],
    }
    return {name: np.where(wanted > 0, values, np.nan) for name, values in scores.items()}


def shares_of(queries: np.ndarray) -> np.ndarray:
    """Return each row's weight, such that every query counts once however many rows it has."""
    return np.asarray(1 / np.bincount(queries)[queries])


def by_query(name: str) -> Measure:
    def mean(tally: Tally) -> float:
        values = tally[name].astype(float)
        shares = np.isfinite(values).astype(float)
        if "share" in tally:
            shares *= tally["share"]
        return float(np.nansum(values * shares) / shares.sum())

    return Measure(mean, is_share=name != "loss")


def holds_passages(column: pd.Series) -> bool:
    """Say whether it holds lists of texts, also as a CSV file prints them."""
    sample = spread(column)
    return len(sample) > 0 and all(_passages(cell) is not None for cell in sample)


def _passages(cell: Any) -> list[Any] | None:
    if not isinstance(cell, str):
        return list(cell) if is_several(cell) else None
    found = parse_list(cell)
    return found if all(isinstance(text, str) for text in found or ()) else None


def _named_pairs(frame: pd.DataFrame, text: list[str] | None, free: list[str]) -> list[str] | None:
    columns = text or free
    anchor, positive, negative = (named_as(columns, names) for names in (QUERIES, _POSITIVES, _NEGATIVES))
    anchor, positive, negative = anchor[:1], positive[:1], [name for name in negative if len(spread(frame[name]))][:1]
    if not positive and sum(not is_named_as_id(name) for name in frame.columns) == 2 + len(negative):
        positive = named_as(columns, _DOCUMENTS)[:1]
    found = [*anchor, *positive, *negative]
    are_texts = all(not pd.api.types.is_numeric_dtype(frame[name]) for name in found)
    is_plain = anchor and positive and are_texts and not named_as(free, _GRADES) and len(text or found) == len(found)
    return found if is_plain else None


def _any_pairs(table: Table, text: list[str] | None, label: str | None, free: list[str]) -> Sides | None:
    frame = table.frame
    prose = [name for name in free if is_varied(table, name, 0.1) or holds_lists(frame[name])]
    # A passage that several questions share repeats, as a class does.
    asked = [*named_as(free, QUERIES)[:1], *named_as(free, ("context", "paragraph", *_DOCUMENTS))[:1]]
    prose = asked if len(asked) == 2 and len(prose) < 2 and not label else prose
    found = text or (by_role(prose) if len(prose) in (2, 3) and not named_as(prose, _GRADES) else None)
    if not found or len(found) == 1:
        return None
    label = label or next(iter(named_as(free, _GRADES) if len(found) == 2 else ()), None)
    grades = [name for name in free if name not in found and may_be_label(frame[name], numbers=True)]
    if grades and len(found) == 2 and not (label or text):
        raise InputError(
            f"Does {quoted(grades[0])} say how well the texts of {table.name} match? If so, add --label "
            f"{quoted(grades[0])}. If every row is a match, add --text {quoted(*found)}."
        )
    return found, label
