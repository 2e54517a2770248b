"""--task rerank: one score for a query read together with a passage, judged by the order that it gives them."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.columns import Table, match_column
from nbtrain.data.findings import Findings
from nbtrain.data.labels import Labels
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import Keys
from nbtrain.data.values import as_numbers, as_texts, is_blank, typed
from nbtrain.engines.finetune import lexical
from nbtrain.engines.finetune.columns import Reading
from nbtrain.engines.finetune.passages import beyond, highest
from nbtrain.engines.finetune.tasks.base import has_head
from nbtrain.engines.finetune.tasks.search import (
    DEPTH,
    Search,
    by_query,
    ranking_scores,
    renamed,
    shares_of,
    sides_of,
    unlisted,
)
from nbtrain.training.evaluation import Measures, Tally

if TYPE_CHECKING:
    from nbtrain.engines.finetune.options import FinetuneOptions

RETRIEVED = 30
"""How many of BM25's results a reranker puts in order, where the rows list no candidates."""
USUAL_NEGATIVES = 4
_GRADE = "relevance"


@dataclass(frozen=True, kw_only=True)
class Rerank(Search):
    """Whatever the data's shape, its rows become a query, a passage and a grade."""

    name, head = "rerank", "nbtrain.engines.finetune.heads.rerank:RerankHead"
    architecture, model_kind, hub_task = "ForSequenceClassification", "SEQUENCE_CLASSIFICATION", "text-classification"
    metrics = ("ndcg", "mrr", "recall", "accuracy", "loss")
    models = ("cross-encoder/ms-marco-MiniLM-L6-v2", "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1")
    why_not_smoothed = "--task rerank has no classes to smooth."

    negative: str | None = None
    """The column of passages that do not match, if it learned from triplets."""
    lowest: float = 0.0
    highest: float = 1.0
    """The grades of a passage that does not match, and of the best that does."""

    @classmethod
    def claims_table(cls, reading: Reading) -> bool:
        return reading.is_sure and super().claims_table(reading)

    @classmethod
    def needs_label(cls, text: list[str]) -> bool:
        return False

    @classmethod
    def of_foreign(cls, name: str, config: Any) -> Self | None:
        is_declared = hasattr(config, "sbert_ce_default_activation_function") or hasattr(
            config, "sentence_transformers"
        )
        is_cross_encoder = is_declared or re.search(r"(?i)cross.?encoder/|rerank[^/]*$", name)
        if not (has_head(config, cls.architecture) and config.num_labels == 1 and is_cross_encoder):
            return None
        return cls(text=["query", "passage"], label="label")

    @classmethod
    def of(cls, options: FinetuneOptions, table: Table) -> Self:
        task = super().of(options, table)
        if len(task.text) not in ((2,) if task.label else (2, 3)):
            raise InputError(
                "--task rerank takes graded pairs (--text query,passage --label grade), matching pairs (--text "
                "query,positive) or triplets (--text query,positive,negative)."
            )
        negative = task.text[2] if task.text[2:] else None
        return dataclasses.replace(task, text=task.text[:2], label=task.label or _GRADE, negative=negative)

    def conformed(self, table: Table) -> Table:
        own = [match_column(table.frame, str(name)) for name in (*self.text, self.label, self.negative)]
        if own[0] and own[1] and (own[2] or own[3] or self.label == _GRADE):
            text, grade = [own[0], own[1], *filter(None, [own[3]])], own[2]
        elif sides := sides_of(table):
            text, grade = sides
        else:
            return table
        if grade:
            return renamed(table, [*text[:2], grade], [*self.text, *self.targets])
        return renamed(self._graded(unlisted(table, text), text), text[:2], self.text)

    def _graded(self, table: Table, text: list[str]) -> Table:
        """Give each positive and each negative a row of its own."""
        frame = table.as_written(text).assign(**{str(self.label): self.highest})
        if text[2:]:
            wrong = frame.assign(**{text[1]: frame[text[2]].array, str(self.label): self.lowest})
            is_given = np.concatenate([np.ones(len(frame), bool), ~is_blank(frame[text[2]])])
            order = np.argsort(np.tile(np.arange(len(frame)), 2)[is_given], kind="stable")
            frame = pd.concat([frame, wrong])[is_given].iloc[order].drop(columns=text[2])
            frame = frame[~frame[text[:2]].astype(str).duplicated().to_numpy()]
        return dataclasses.replace(table, frame=frame, written={})

    def in_rows(self, table: Table) -> Table:
        return self.conformed(table)

    def check_targets(self, frame: pd.DataFrame, source: str) -> None:
        grades_of(frame[self.label])

    def keys(self, frame: pd.DataFrame) -> Keys:
        return dataclasses.replace(super().keys(frame), kin=pd.Series(as_texts(frame[self.text[0]]), name=self.text[0]))

    def described(self, train: pd.DataFrame, held: pd.DataFrame, options: FinetuneOptions, findings: Findings) -> Self:
        grades = grades_of(train[self.label])
        if not grades.any():
            raise InputError(f"Every training row has 0 in {self.label}, so no passage matches. Check --label.")
        lowest = grades.min() if grades.min() < grades.max() else min(grades.min() - 1, 0)
        task = dataclasses.replace(self, lowest=float(lowest), highest=float(grades.max()))
        if task.gains(train).all() and options.negatives == 0:
            raise InputError("Every row is a match, so a reranker needs mined negatives. Leave out --negatives 0.")
        if len(held) and not task.gains(held).any():
            raise InputError("No evaluation query has a passage that matches. Hold out more with --eval.")
        asked = pd.Index(as_texts(train[self.text[0]]), dtype=object)
        queries = pd.Series(task.gains(train) > 0).groupby(asked).any()
        findings.notes.append(f"The training rows have {len(queries):,} different queries.")
        if lacking := int((~queries).sum()):
            findings.notes.append(f"{lacking:,} of them have no match. Such queries are learned from, but not scored.")
        return task

    def gains(self, frame: pd.DataFrame) -> np.ndarray:
        """Return how well each row's passage matches: 0 for not at all, and 1 for the best grade in training."""
        return np.asarray(((grades_of(frame[self.label]) - self.lowest) / (self.highest - self.lowest)).clip(0))

    def input_table(self, source: Source, hints: ReadHints) -> Table:
        table = super().input_table(source, hints)
        if all(match_column(table.frame, name) for name in self.text) or not (sides := sides_of(table)):
            return table
        return renamed(table, sides[0][:2], self.text)

    def shown_targets(self, rows: pd.DataFrame) -> list[str]:
        return [f"{gain:.2g}" for gain in self.gains(rows)]

    @property
    def measures(self) -> Measures:
        return {name: by_query(name) for name in self.metrics}

    @property
    def snippet(self) -> str:
        return "regress"

    @property
    def card_example(self) -> Any:
        return ["How was the soup?", "The soup was hot, and it came quickly."]

    def card_notes(self, format: str) -> str:
        return "`sentence_transformers.CrossEncoder(folder)` opens it too." if format == "transformers" else ""


def grades_of(column: pd.Series) -> np.ndarray:
    """Return numbers as they are, and two words such as yes and no as 1 and 0."""
    if not pd.api.types.is_numeric_dtype(typed(column)):
        labels = Labels.of(column)
        if len(labels) == 2 and (yes := labels.affirming()) is not None:
            return np.asarray(labels.ids(column) == yes, dtype=float)
    return as_numbers(
        column, "--task rerank takes a number that rises with how well a passage matches, such as 0 and 1"
    )


@dataclass
class Candidates:
    """The pairs that are scored for some rows. The rows' own pairs come first, and then those that BM25 found."""

    queries: np.ndarray
    """Each pair's query, as a number."""
    pairs: pd.DataFrame
    gains: np.ndarray
    is_ranked: np.ndarray
    """False for a row's pair that repeats another, or that BM25 did not find where it chooses the candidates."""
    rows: int

    @classmethod
    def of(cls, frame: pd.DataFrame, task: Rerank) -> Candidates:
        pairs = pd.DataFrame({name: as_texts(frame[name]) for name in task.text}, dtype=object)
        queries = pd.factorize(pairs[task.text[0]])[0]
        return cls(queries, pairs, task.gains(frame), ~pairs.duplicated().to_numpy(), len(frame))

    def with_retrieved(self, passages: list[str], depth: int) -> Candidates:
        """Return them with each query's first results as the only ones that are ranked."""
        found = self._found(passages, np.full(self.queries.max() + 1, depth), skips_judged=False)
        own = pd.MultiIndex.from_frame(self.pairs)
        is_found, new = own.isin(pd.MultiIndex.from_frame(found)), found[~pd.MultiIndex.from_frame(found).isin(own)]
        return dataclasses.replace(self, is_ranked=self.is_ranked & is_found)._with(new)

    def with_negatives(self, passages: list[str], each: int) -> Candidates:
        """Add, for each match, that many of the first results which no row judges."""
        counts = each * np.bincount(self.queries, (self.gains > 0) & self.is_ranked).astype(int)
        return self._with(self._found(passages, counts, skips_judged=True))

    def _found(self, passages: list[str], counts: np.ndarray, *, skips_judged: bool) -> pd.DataFrame:
        """Return each query's first results, under its number."""
        asked, judged = (self.pairs[name].unique().tolist() for name in self.pairs)
        corpus = np.array(sorted([*judged, *beyond(judged, passages)]), dtype=object)  # So that ties favour no match.
        search = lexical.bm25([*asked, *corpus], len(asked) + np.arange(len(corpus)))
        places, rows, numbers = np.searchsorted(corpus, self.pairs.iloc[:, 1].to_numpy()), [], []
        for number, own in enumerate(self._by_query()):
            barred = places[own] if skips_judged else places[:0]
            top = highest(search(np.array([number]), corpus), counts[number] + len(barred) + 1)[0]
            top = top[~np.isin(top, barred)][: counts[number]]
            rows += [(asked[number], text) for text in corpus[top]]
            numbers += [number] * len(top)
        return pd.DataFrame(rows, pd.Index(numbers, dtype=int), self.pairs.columns, dtype=object)

    def _with(self, new: pd.DataFrame) -> Candidates:
        return Candidates(
            np.concatenate([self.queries, new.index]),
            pd.concat([self.pairs, new], ignore_index=True),
            np.pad(self.gains, (0, len(new))),
            np.pad(self.is_ranked, (0, len(new)), constant_values=True),
            self.rows,
        )

    def bm25_scores(self, passages: list[str]) -> np.ndarray:
        """Return each pair's score, with words weighed by how rare they are among all the passages."""
        asked, judged = (self.pairs[name].unique().tolist() for name in self.pairs)
        corpus = [*judged, *beyond(judged, passages)]
        search = lexical.bm25([*asked, *corpus], len(asked) + np.arange(len(corpus)))
        places, scores = pd.factorize(self.pairs.iloc[:, 1])[0], np.zeros(len(self.pairs))
        for number, own in enumerate(self._by_query()):
            scores[own] = search(np.array([number]), places)[0, places[own]]
        return scores

    def tally(self, scores: np.ndarray) -> Tally:
        """Give each row the figures of its query, and its own score and rank."""
        groups = self._by_query()
        found, best, wanted = np.zeros((len(groups), DEPTH)), np.zeros((len(groups), DEPTH)), np.zeros(len(groups))
        ranks, first = np.full(len(scores), np.nan), np.zeros(len(groups), dtype=int)
        # Files often list the match first, so their order must not break ties.
        luck = pd.util.hash_array(self.pairs.iloc[:, 1].to_numpy())
        is_judged = ~self.pairs.duplicated().to_numpy()
        for number, own in enumerate(groups):
            ranked, gains = own[self.is_ranked[own]], np.sort(self.gains[own[is_judged[own]]])[::-1]
            order = ranked[np.lexsort((luck[ranked], -scores[ranked]))]
            found[number, : len(order[:DEPTH])], best[number, : len(gains[:DEPTH])] = (
                self.gains[order[:DEPTH]],
                gains[:DEPTH],
            )
            ranks[order], first[number], wanted[number] = np.arange(len(order)) + 1, order[0], (gains > 0).sum()
        losses = np.logaddexp(0, scores) - scores * self.gains.clip(0, 1)
        figures = ranking_scores(found, best, wanted) | {"first": first}
        figures["loss"] = np.bincount(self.queries, losses) / np.bincount(self.queries)
        queries, rows = self.queries[: self.rows], slice(self.rows)
        own_figures = {"share": shares_of(queries), "score": scores[rows], "rank": ranks[rows]}
        return {name: values[queries] for name, values in figures.items()} | own_figures

    def _by_query(self) -> list[np.ndarray]:
        return np.split(np.argsort(self.queries, kind="stable"), np.cumsum(np.bincount(self.queries))[:-1])
