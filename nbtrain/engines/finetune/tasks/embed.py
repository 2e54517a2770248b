"""--task embed: vectors that bring matching texts together, from pairs, triplets, scored pairs or labelled texts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.data.columns import Table, match_column
from nbtrain.data.findings import Example, Findings, histogram
from nbtrain.data.labels import Labels
from nbtrain.data.split import Keys
from nbtrain.data.values import as_numbers, as_texts, is_blank
from nbtrain.engines.base import with_target
from nbtrain.engines.finetune.passages import highest
from nbtrain.engines.finetune.tasks import sentence_files
from nbtrain.engines.finetune.tasks.classify import require_single_labels
from nbtrain.engines.finetune.tasks.regress import require_numbers, shown_numbers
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
from nbtrain.engines.finetune.tasks.whole_text import MULTILINGUAL_ENCODER, SENTENCE_ENCODER
from nbtrain.export.usage import Code
from nbtrain.training.evaluation import Measure, Measures, Tally, correlation_of, mean_of

if TYPE_CHECKING:
    from nbtrain.engines.finetune.options import FinetuneOptions

_ONE_CHAIN = 0.9
SCALE = 20.0
"""The factor from a cosine to a logit."""
_CHUNK_CELLS = 1 << 23


def distinct_texts(
    frame: pd.DataFrame, task: Embed, passages: Sequence[str] = ()
) -> tuple[np.ndarray, np.ndarray, list[tuple[str, str]]]:
    """Number the texts. Return each cell's number as rows x columns, each passage's, and the texts after prefixes."""
    numbers: dict[tuple[str, str], int] = {}
    codes = [
        [numbers.setdefault((task.prefix_of(side), text), len(numbers)) for text in as_texts(frame[name])]
        for side, name in enumerate(task.text)
        if name in frame.columns
    ]
    others = [numbers.setdefault((task.prefix_of(1), text), len(numbers)) for text in passages]
    return np.array(codes, dtype=np.int64).T, np.array(others, dtype=np.int64), list(numbers)


@dataclass
class Matches:
    texts: np.ndarray
    others: np.ndarray
    """Passages that no row has."""
    distinct: list[tuple[str, str]]
    """These three are from `distinct_texts`."""
    classes: np.ndarray | None = None
    scores: np.ndarray | None = None
    mined: np.ndarray | None = None
    """Each row's hard negatives."""

    @classmethod
    def of(cls, frame: pd.DataFrame, task: Embed, passages: Sequence[str] = ()) -> Matches:
        texts = distinct_texts(frame, task, passages)
        if task.pairing == "labels":  # Any classes will do, also ones that training never showed.
            return cls(*texts, classes=Labels.of(frame[task.label]).ids(frame[task.label]))
        return cls(*texts, scores=scores_of(frame[task.label]) if task.pairing == "scored" else None)

    @property
    def plain(self) -> list[str]:
        return [text for _, text in self.distinct]

    @property
    def as_read(self) -> list[str]:
        return [prefix + text for prefix, text in self.distinct]

    def relevant(self, queries: np.ndarray) -> np.ndarray:
        """Say, for each of these queries and each text of the corpus, whether a row pairs them."""
        from scipy.sparse import csr_array

        pairs = csr_array((np.ones(len(self.texts)), tuple(self.texts[:, :2].T)), shape=(len(self.distinct),) * 2)
        return np.asarray(pairs[queries][:, self.corpus].toarray() > 0)

    def in_chunks(self) -> list[np.ndarray]:
        """Return the rows in parts whose scores against the whole corpus fit in memory."""
        size = max(_CHUNK_CELLS // len(self.corpus), 1)
        return np.split(np.arange(len(self.texts)), range(size, len(self.texts), size))

    def partners(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Return another row of each labelled row's class, or the row itself if it has the class alone."""
        assert self.classes is not None
        members, firsts, sizes, places = self._by_class
        own = self.classes[rows]
        steps = 1 + random.integers(np.maximum(sizes[own] - 1, 1))
        return np.asarray(members[firsts[own] + (places[rows] + steps) % sizes[own]])

    def are_linked(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Say, for each of some texts and each of some others, whether the data says anywhere that they match."""
        if self._clusters is not None:
            return np.asarray(self._clusters[first][:, None] == self._clusters[second])
        shared = self._links[first] @ self._links[second].T
        return np.asarray(shared.toarray() > 0) | (first[:, None] == second)

    @cached_property
    def corpus(self) -> np.ndarray:
        """Return the texts that are searched."""
        return self.texts[:, 0] if self.classes is not None else np.union1d(self.texts[:, 1:], self.others)

    @cached_property
    def _by_class(self) -> tuple[np.ndarray, ...]:
        assert self.classes is not None
        members, sizes = np.argsort(self.classes, kind="stable"), np.bincount(self.classes)
        firsts = np.cumsum(sizes) - sizes
        return members, firsts, sizes, np.argsort(members) - firsts[self.classes]

    @cached_property
    def _links(self) -> Any:
        """Return a matrix of texts x what ties them together: their classes, or the rows in which they are a pair."""
        from scipy.sparse import csr_array

        rows = np.arange(len(self.texts))
        texts, ties = self.texts[:, :2].T.ravel(), np.tile(rows, 2) if self.classes is None else self.classes
        return csr_array((np.ones(len(texts)), (texts, ties)), shape=(len(self.distinct), ties.max() + 1))

    @cached_property
    def _clusters(self) -> np.ndarray | None:
        """If a matches b and b matches c, a is no negative for c. None where such chains join nearly everything."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import connected_components

        if self.classes is not None:
            return None
        size = len(self.distinct)
        graph = csr_array((np.ones(len(self.texts)), (self.texts[:, 0], self.texts[:, 1])), shape=(size, size))
        clusters = connected_components(graph, directed=False)[1]
        return None if np.bincount(clusters[self.texts[:, 0]]).max() > _ONE_CHAIN * len(self.texts) else clusters


def scores_of(column: pd.Series) -> np.ndarray:
    return as_numbers(
        column,
        "Beside a pair of texts, --task embed takes a number that rises with their likeness, such as 0 and 1",
    )


Likeness = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Gives a score for each of some queries with each text of the corpus. Both are numbers of distinct texts."""


def tally_of(vectors: Any, matches: Matches) -> Tally:
    """`vectors` are of unit length, one for each distinct text, and for scored pairs may be a sparse matrix."""
    texts = matches.texts
    if matches.scores is not None:
        first, second = vectors[texts[:, 0]], vectors[texts[:, 1]]
        products = first * second if isinstance(vectors, np.ndarray) else first.multiply(second)
        similarity = np.asarray(products.sum(axis=1), dtype=float).ravel()
        standard = (matches.scores - matches.scores.min()) / (np.ptp(matches.scores) or 1)
        return {"similarity": similarity, "truth": matches.scores, "loss": (similarity - standard) ** 2}

    def cosines(queries: np.ndarray, corpus: np.ndarray) -> np.ndarray:
        return np.asarray(vectors[queries] @ vectors[corpus].T)

    return search_tally(cosines, matches)


def search_tally(likeness: Likeness, matches: Matches) -> Tally:
    parts = [_search(likeness, matches, rows) for rows in matches.in_chunks()]
    tally = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return tally | ({"share": shares_of(matches.texts[:, 0])} if matches.classes is None else {})


def _search(likeness: Likeness, matches: Matches, rows: np.ndarray) -> Tally:
    from scipy.special import logsumexp

    queries, corpus = matches.texts[rows, 0], matches.corpus
    similarity = likeness(queries, corpus)
    if matches.classes is not None:
        relevant, is_itself = matches.classes[rows, None] == matches.classes, rows[:, None] == np.arange(len(corpus))
    else:
        relevant = matches.relevant(queries)
        is_itself = (queries[:, None] == corpus) & ~relevant
    similarity, relevant = np.where(is_itself, -1e3, similarity), relevant & ~is_itself
    top, wanted, logits = highest(similarity, DEPTH), relevant.sum(axis=1), SCALE * similarity
    scores = ranking_scores(np.take_along_axis(relevant, top, 1), np.arange(top.shape[1]) < wanted[:, None], wanted)
    loss = logsumexp(logits, 1) - logsumexp(np.where(relevant, logits, -1e5), 1)
    nearest = top[:, 0] if matches.classes is not None else corpus[top[:, 0]]
    return scores | {"loss": np.where(wanted > 0, loss, np.nan), "nearest": nearest}


def hard_negatives(likeness: Likeness, matches: Matches, count: int, ceiling: float | None) -> np.ndarray:
    """Return each row's likest passages that no row pairs with its query. Its positive fills any gap.

    Those that reach `ceiling` times the positive's score are passed over, since they often match too.
    """
    corpus, parts = matches.corpus, []
    for rows in matches.in_chunks():
        queries, positives = matches.texts[rows, :2].T
        scores = likeness(queries, corpus)
        is_barred = matches.relevant(queries) | (queries[:, None] == corpus)
        if ceiling:
            of_positive = scores[np.arange(len(rows)), np.searchsorted(corpus, positives)]
            is_barred |= scores > (of_positive - (1 - ceiling) * abs(of_positive))[:, None]
        top = highest(np.where(is_barred, -np.inf, scores), count)
        parts.append(np.where(np.take_along_axis(is_barred, top, 1), positives[:, None], corpus[top]))
    return np.concatenate(parts)


@dataclass(frozen=True, kw_only=True)
class Embed(Search):
    name, head = "embed", "nbtrain.engines.finetune.heads.embed:EmbedHead"
    architecture, model_kind, hub_task = "", "ANY", "feature-extraction"
    metrics = ("ndcg", "mrr", "recall", "accuracy", "loss")
    own_options = (*Search.own_options, "prefix", "passage_prefix", "pooling")
    models, uses_pipeline = (SENTENCE_ENCODER, MULTILINGUAL_ENCODER), False
    splits = False  # A row's negatives are the rest of its batch.
    why_not_smoothed = "--task embed has no classes to smooth."

    prefix: str = ""
    pairing: str | None = None
    """What an embedding model learned from: pairs, triplets, scored or labels."""
    pooling: str | None = None
    passage_prefix: str | None = None
    """What goes before a passage, where `prefix` is for queries alone."""
    prompts: dict[str, str] = field(default_factory=dict)
    """All that the starting model declares, by name, for its export to declare too."""
    normalises: bool = True

    @classmethod
    def of_foreign(cls, name: str, config: Any) -> Self | None:
        if not (declared := sentence_files.read(name)):
            return None
        if declared.unsupported:
            raise InputError(
                f"nbtrain cannot run the {' and the '.join(declared.unsupported)} of {name}, so its vectors would be "
                "wrong. Open it with sentence-transformers."
            )
        return cls(
            text=["text", "positive"],
            pairing="pairs",
            max_length=declared.max_length or 512,
            prefix=declared.query_prompt,
            passage_prefix=declared.passage_prompt,
            pooling=declared.pooling,
            normalises=declared.normalises,
        )

    @property
    def foreign_length(self) -> int:
        return self.max_length

    @classmethod
    def of(cls, options: FinetuneOptions, table: Table) -> Self:
        task = super().of(options, table)
        pairing = _pairing_of(task.text, task.label)
        if task.label and (options.corpus or options.negatives):
            raise InputError(
                f"--{'corpus' if options.corpus else 'negatives'} is for queries with the passages that match them, "
                f"and these rows have {task.label}. Keep the matching rows and drop that column, or use --task rerank."
            )
        return dataclasses.replace(task, prefix=options.prefix or "", pairing=pairing, pooling=options.pooling)

    def prefix_of(self, column: int) -> str:
        """Return a column's prefix. Texts that are compared as equals, as scored pairs are, all count as queries."""
        is_passage = column > 0 and self.pairing not in ("scored", "labels")
        return self.passage_prefix if is_passage and self.passage_prefix is not None else self.prefix

    @property
    def needed_texts(self) -> list[str]:
        return self.text[:2]

    @property
    def searches(self) -> bool:
        return not self.label

    def conformed(self, table: Table) -> Table:
        """Take pairs in place of triplets, and columns of other names."""
        if not self.searches:
            return table
        if not all(match_column(table.frame, name) for name in self.text[:2]):
            if not (sides := sides_of(table)) or sides[1]:
                return table
            table = renamed(table, sides[0][: len(self.text)], self.text)
        if self.text[2:] and not match_column(table.frame, self.text[2]):
            return dataclasses.replace(table, frame=table.frame.assign(**{self.text[2]: None}))
        return table

    def in_rows(self, table: Table) -> Table:
        """A pair with no negative gets its positive in that place, which the loss never counts against it."""
        table = unlisted(table, self.text)
        if not self.text[2:] or not (is_lacking := is_blank(table.frame[self.text[2]])).any():
            return table
        frame, (_, positive, negative) = table.as_written(self.text), self.text
        filled = np.where(is_lacking, frame[positive].astype(object), frame[negative].astype(object))
        table.declared.note(
            f"{table.name}: {negative} is empty in {counted(int(is_lacking.sum()), 'row')}, kept as pairs."
        )
        return dataclasses.replace(table, frame=frame.assign(**{negative: filled}), written={})

    def check_targets(self, frame: pd.DataFrame, source: str) -> None:
        if self.pairing == "scored":
            require_numbers(frame[self.label], source)
        elif self.pairing == "labels":
            require_single_labels(frame[self.label], source)

    def keys(self, frame: pd.DataFrame) -> Keys:
        queries = None if self.label else pd.Series(as_texts(frame[self.text[0]]), name=self.text[0])
        return dataclasses.replace(super().keys(frame), kin=queries)

    def described(self, train: pd.DataFrame, held: pd.DataFrame, options: FinetuneOptions, findings: Findings) -> Self:
        _describe(self, train, held, findings)
        return self

    def fitted_to_model(self, options: FinetuneOptions, limit: int, findings: Findings) -> Self:
        """Also give each side its prefix: as the flags say, or else as the starting model was trained."""
        earlier, declared = self.load(Path(str(options.model))), sentence_files.read(str(options.model))
        if earlier:
            query, passage = earlier.prefix, earlier.prefix_of(1)
        else:
            query, passage = (declared.query_prompt, declared.passage_prompt) if declared else ("", "")
        if options.prefix is not None:
            query = passage = options.prefix
        if options.passage_prefix is not None:
            passage = options.passage_prefix
        task = super().fitted_to_model(options, limit, findings)
        pooling, prompts = (declared.pooling, declared.prompts) if declared else (None, {})
        return dataclasses.replace(
            task, prefix=query, passage_prefix=passage, prompts=prompts, pooling=self.pooling or pooling or "mean"
        )

    def input_columns(self, frame: pd.DataFrame) -> tuple[list[str], list[str]]:
        """Read one text, which has a vector, or two, which also have a similarity."""
        if frame.shape[1] == 1:
            return self.text[:1], self.text[:1]
        is_pair = all(map(str.isdigit, frame.columns)) or match_column(frame, self.text[:2][-1])
        columns = self.text[: 2 if is_pair else 1]
        return columns, self.columns or columns

    def shown_targets(self, rows: pd.DataFrame) -> list[str]:
        return shown_numbers(rows[self.label]) if self.pairing == "scored" else super().shown_targets(rows)

    def examples(self, tokenizer: Any, rows: pd.DataFrame) -> list[Example]:
        sides = ([self.prefix_of(side) + text for text in as_texts(rows[name])] for side, name in enumerate(self.text))
        return self._matched(rows, [self.as_read(tokenizer, [side]) for side in sides])

    def plain_examples(self, rows: pd.DataFrame) -> list[Example]:
        return self._matched(rows, self.plain_texts(rows))

    def _matched(self, rows: pd.DataFrame, sides: list[list[str]]) -> list[Example]:
        if self.label:
            return list(map(with_target, map(" | ".join, zip(*sides, strict=True)), self.shown_targets(rows)))
        return [
            with_target(query, positive) + [(f", and not {text}", False) for text in negative if text != positive]
            for query, positive, *negative in zip(*sides, strict=True)
        ]

    def sequence_of(self, cells: Sequence[Any]) -> str:
        return max(map(str, cells), key=len)

    @property
    def measures(self) -> Measures:
        if self.pairing != "scored":
            return {name: by_query(name) for name in self.metrics}

        def ndcg(tally: Tally) -> float | None:
            """Score all pairs as one ranking, with their scores as gains."""
            gains, discounts = tally["truth"] - tally["truth"].min(), 1 / np.log2(np.arange(len(tally["truth"])) + 2)
            best = np.sort(gains)[::-1] @ discounts
            return float(gains[np.argsort(-tally["similarity"], kind="stable")] @ discounts / best) if best else None

        return {
            "spearman": correlation_of("similarity", "truth", of_ranks=True),
            "pearson": correlation_of("similarity", "truth"),
            "ndcg": Measure(ndcg),
            "loss": mean_of("loss", is_share=False),
        }

    @property
    def headline(self) -> str:
        return next(iter(self.measures))

    def deciding_metrics(self, options: FinetuneOptions, train: pd.DataFrame | None) -> tuple[str, ...]:
        return tuple(self.measures)

    def trial_texts(self, rows: pd.DataFrame) -> list[list[str]]:
        return [as_texts(rows[self.text[0]])]

    def card_answers(self, results: pd.DataFrame) -> list[Any]:
        return list(map(np.asarray, results["prediction"]))

    def blanks(self, export: Path) -> dict[str, Any]:
        pooled = {"cls": ":1", "lasttoken": "-1:"}.get(str(self.pooling), ":")
        return super().blanks(export) | {"POOLED": Code(pooled), "PREFIX": self.prefix, "HAS_PREFIX": bool(self.prefix)}

    @property
    def card_example(self) -> Any:
        return "The soup was hot, and it came quickly."

    def card_notes(self, format: str) -> str:
        notes = "`sentence_transformers.SentenceTransformer(folder)` opens it too." if format == "transformers" else ""
        if self.prefix_of(1) != self.prefix:
            notes += f"\n\nThis code reads queries. A passage gets the prefix `{self.prefix_of(1)!r}` instead."
        return notes


def _pairing_of(text: list[str], label: str | None) -> str:
    forms = {(1, True): "labels", (2, True): "scored", (2, False): "pairs", (3, False): "triplets"}
    if (len(text), bool(label)) not in forms:
        raise InputError(
            "--task embed takes pairs (--text query,positive), triplets (--text query,positive,negative), scored "
            "pairs (--text a,b --label score) or labelled texts (--text text --label class)."
        )
    return forms[len(text), bool(label)]


def _describe(task: Embed, train: pd.DataFrame, held: pd.DataFrame, findings: Findings) -> None:
    matches = Matches.of(train, task)
    if matches.scores is not None:
        if matches.scores.min() == matches.scores.max():
            raise InputError(f"Every training pair has the same {task.label}. If they all match, leave out --label.")
        findings.tables["Targets"] = histogram(matches.scores, "value")
    elif matches.classes is not None:
        sizes = np.bincount(matches.classes)
        if len(sizes) < 2 or sizes.max() < 2:
            raise InputError(f"--task embed needs two or more labels in {task.label}, and texts that share one.")
        if alone := int((sizes == 1).sum()):
            findings.notes.append(
                f"{counted(alone, 'training row')} have a label of their own, and only serve as negatives."
            )
        if len(held) and np.bincount(Matches.of(held, task).classes).max() < 2:  # type: ignore[arg-type]
            raise InputError(
                "No two evaluation rows share a label, so there is nothing to find. Hold out more with --eval."
            )
    elif len(set(matches.texts[:, 1].tolist())) < 2 and task.pairing == "pairs":
        raise InputError(f"Every pair has the same {task.text[1]}, so there are no negatives. Check --text.")
    findings.notes.append(
        {
            "pairs": f"Each {task.text[0]} is drawn to its {task.text[-1]}, and away from others in its batch.",
            "triplets": f"Each {task.text[0]} is drawn away from its {task.text[-1]}, and from others in its batch.",
            "scored": f"Pairs with a higher {task.label} are made more alike than pairs with a lower one.",
            "labels": f"Texts with the same {task.label} are drawn together, and away from the others in their batch.",
        }[str(task.pairing)]
    )
