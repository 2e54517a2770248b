"""What an embedding model learns from: pairs, triplets, scored pairs or labelled texts, and which texts match."""

import dataclasses
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.data.findings import Findings
from nbtrain.data.labels import Labels
from nbtrain.data.tables.columns import quoted, spread
from nbtrain.data.tables.table import Table
from nbtrain.data.values import as_numbers, as_texts, is_several, parse_list
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.training.metrics import histogram

_ONE_CHAIN = 0.9


def pairing_of(text: list[str], label: str | None) -> str:
    forms = {(1, True): "labels", (2, True): "scored", (2, False): "pairs", (3, False): "triplets"}
    if (len(text), bool(label)) not in forms:
        raise InputError(
            "--task embed takes pairs (--text query,positive), triplets (--text query,positive,negative), scored "
            "pairs (--text a,b --label score) or labelled texts (--text text --label class)."
        )
    return forms[len(text), bool(label)]


def holds_passages(column: pd.Series) -> bool:
    """Lists of texts, also as a CSV file prints them."""
    sample = spread(column)
    return len(sample) > 0 and all(_passages(cell) is not None for cell in sample)


def _passages(cell: Any) -> list[Any] | None:
    if not isinstance(cell, str):
        return list(cell) if is_several(cell) else None
    found = parse_list(cell)
    return found if all(isinstance(text, str) for text in found or ()) else None


def one_pair_a_row(table: Table, spec: Spec) -> Table:
    """A query with lists of positives or negatives becomes as many rows as the longer list, under the query's index."""
    listed = [name for name in spec.text[1:] if holds_passages(table.frame[name])]
    if not listed:
        return table
    cells = [[[cell] if (found := _passages(cell)) is None else found for cell in table.frame[name]] for name in listed]
    counts = [max(1, *map(len, row)) for row in zip(*cells, strict=True)]
    filled = {
        name: [
            text for texts, count in zip(column, counts, strict=True) for text in islice(cycle(texts or [None]), count)
        ]
        for name, column in zip(listed, cells, strict=True)
    }
    frame = table.as_written(spec.text).iloc[np.repeat(np.arange(len(counts)), counts)].assign(**filled)
    table.declared.note(f"{table.name}: the lists in {quoted(*listed)} make {counted(len(frame), 'row')}.")
    return dataclasses.replace(table, frame=frame, written={})


def scores_of(column: pd.Series) -> np.ndarray:
    return as_numbers(
        column,
        "Beside a pair of texts, --task embed takes a number that rises with their likeness, such as 0 and 1",
    )


def distinct_texts(frame: pd.DataFrame, spec: Spec, *, as_read: bool = False) -> tuple[np.ndarray, list[str]]:
    """Return the number of each cell's text, as rows x columns, and the texts. `as_read` puts their prefixes first."""
    numbers: dict[tuple[str, str], int] = {}
    codes = [
        [numbers.setdefault((spec.prefix_of(side), text), len(numbers)) for text in as_texts(frame[name])]
        for side, name in enumerate(spec.text)
        if name in frame.columns
    ]
    return np.array(codes, dtype=np.int64).T, [prefix + text if as_read else text for prefix, text in numbers]


@dataclass
class Matches:
    texts: np.ndarray
    """From `distinct_texts`."""
    classes: np.ndarray | None = None
    scores: np.ndarray | None = None

    @classmethod
    def of(cls, frame: pd.DataFrame, spec: Spec) -> "Matches":
        texts = distinct_texts(frame, spec)[0]
        if spec.pairing == "labels":  # Any classes will do, also ones that training never showed.
            return cls(texts, classes=Labels.of(frame[spec.label]).ids(frame[spec.label]))
        return cls(texts, scores=scores_of(frame[spec.label]) if spec.pairing == "scored" else None)

    def partners(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """For labelled texts: another row of each row's class, or the row itself if it has the class alone."""
        assert self.classes is not None
        members, firsts, sizes, places = self._by_class
        own = self.classes[rows]
        steps = 1 + random.integers(np.maximum(sizes[own] - 1, 1))
        return np.asarray(members[firsts[own] + (places[rows] + steps) % sizes[own]])

    def are_linked(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """For each of some texts and each of some others: whether the data says anywhere that they match."""
        if self._clusters is not None:
            return np.asarray(self._clusters[first][:, None] == self._clusters[second])
        shared = self._links[first] @ self._links[second].T
        return np.asarray(shared.toarray() > 0) | (first[:, None] == second)

    @cached_property
    def _by_class(self) -> tuple[np.ndarray, ...]:
        assert self.classes is not None
        members, sizes = np.argsort(self.classes, kind="stable"), np.bincount(self.classes)
        firsts = np.cumsum(sizes) - sizes
        return members, firsts, sizes, np.argsort(members) - firsts[self.classes]

    @cached_property
    def _links(self) -> Any:
        """Texts x what ties them together: their classes, or the rows in which they are a pair."""
        from scipy.sparse import csr_array

        rows = np.arange(len(self.texts))
        texts, ties = self.texts[:, :2].T.ravel(), np.tile(rows, 2) if self.classes is None else self.classes
        return csr_array((np.ones(len(texts)), (texts, ties)), shape=(self.texts.max() + 1, ties.max() + 1))

    @cached_property
    def _clusters(self) -> np.ndarray | None:
        """If a matches b and b matches c, a is no negative for c. None where such chains join nearly everything."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import connected_components

        if self.classes is not None:
            return None
        size = self.texts.max() + 1
        graph = csr_array((np.ones(len(self.texts)), (self.texts[:, 0], self.texts[:, 1])), shape=(size, size))
        clusters = connected_components(graph, directed=False)[1]
        return None if np.bincount(clusters[self.texts[:, 0]]).max() > _ONE_CHAIN * len(self.texts) else clusters


def describe(spec: Spec, train: pd.DataFrame, held: pd.DataFrame, findings: Findings) -> Spec:
    matches = Matches.of(train, spec)
    if matches.scores is not None:
        if matches.scores.min() == matches.scores.max():
            raise InputError(f"Every training pair has the same {spec.label}. If they all match, leave out --label.")
        findings.tables["Targets"] = histogram(matches.scores, "value")
    elif matches.classes is not None:
        sizes = np.bincount(matches.classes)
        if len(sizes) < 2 or sizes.max() < 2:
            raise InputError(f"--task embed needs two or more labels in {spec.label}, and texts that share one.")
        if alone := int((sizes == 1).sum()):
            findings.notes.append(
                f"{counted(alone, 'training row')} have a label of their own, and only serve as negatives."
            )
        if len(held) and np.bincount(Matches.of(held, spec).classes).max() < 2:  # type: ignore[arg-type]
            raise InputError(
                "No two evaluation rows share a label, so there is nothing to find. Hold out more with --eval."
            )
    elif len(set(matches.texts[:, 1].tolist())) < 2 and spec.pairing == "pairs":
        raise InputError(f"Every pair has the same {spec.text[1]}, so there are no negatives. Check --text.")
    if further := [name for name in spec.columns if name not in spec.text and re.match(r"(?i)(hard.)?neg", name)]:
        findings.warnings.append(f"{quoted(*further)} is not used. To train on it, gather all negatives in one column.")
    findings.notes.append(
        {
            "pairs": f"Each {spec.text[0]} is drawn to its {spec.text[-1]}, and away from others in its batch.",
            "triplets": f"Each {spec.text[0]} is drawn away from its {spec.text[-1]}, and from others in its batch.",
            "scored": f"Pairs with a higher {spec.label} are made more alike than pairs with a lower one.",
            "labels": f"Texts with the same {spec.label} are drawn together, and away from the others in their batch.",
        }[str(spec.pairing)]
    )
    return spec
