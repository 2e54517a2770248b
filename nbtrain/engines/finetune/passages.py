"""The passages that queries search: reading a corpus, and keeping it with a run."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data import snapshots
from nbtrain.data.columns import Table, match_column, named_as
from nbtrain.data.copies import recurring
from nbtrain.data.encodings import open_text
from nbtrain.data.findings import Findings
from nbtrain.data.formats.beir import passage_of
from nbtrain.data.reader import read_table
from nbtrain.data.sources import ReadHints, Source, is_beir, suffix_of
from nbtrain.data.values import as_texts, is_missing
from nbtrain.training.results import stage_table

_FILE = "passages.parquet"
_NAMES = ("text", "passage", "document", "doc", "contents", "content", "body", "abstract", "context", "positive")


def corpus_of(source: Source) -> Source | None:
    """Return the corpus that comes with some labelled data."""
    return source.corpus or (source if is_beir(source.paths) else None)


def without_corpus(source: Source) -> Source:
    """Return labelled data whose queries search its own passages alone, which a corpus with no name says."""
    return replace(source, corpus=Source(""))


def read_passages(corpus: Source, hints: ReadHints, column: str, judged: list[str], findings: Findings) -> list[str]:
    """Read a corpus. `judged` are the passages in the labelled rows' `column`, which it should hold too."""
    # A passage that has a title in one place and none in the other would be its own strongest negative.
    readings = [list(dict.fromkeys(filter(str.strip, texts))) for texts in _readings(corpus, hints, column)]
    lacking, passages = min(
        ((int((~recurring(judged, texts)).sum()), texts) for texts in readings), key=lambda reading: reading[0]
    )
    if not passages:
        raise InputError(f"There is no text in {corpus.name}, which is the corpus.")
    findings.notes.append(f"Queries search the {counted(len(passages), 'passage')} of {corpus.name}.")
    if lacking:
        (findings.warnings if lacking > len(judged) / 2 else findings.notes).append(
            f"{lacking:,} of the {len(judged):,} passages in the labelled rows are not in {corpus.name}, and are "
            "searched beside it. If it has them in another wording, finding that one counts as a mistake."
        )
    return passages


def _readings(corpus: Source, hints: ReadHints, column: str) -> list[list[str]]:
    """Return its passages with their titles, if they have any, and then without."""
    if len(corpus.paths) > 1 and all(suffix_of(path) in (".txt", ".md") for path in corpus.paths):
        return [[_whole_text(path, hints) for path in corpus.paths]]
    corpus = Source(corpus.name, corpus.paths[:1]) if is_beir(corpus.paths) else corpus
    table = read_table(corpus, ReadHints(encoding=hints.encoding), known_columns=(column, *_NAMES))
    name, title = _text_column(table, column), match_column(table.frame, "title")
    frame = table.as_written(table.frame.columns)
    texts, titles = (
        as_texts(frame[one].astype(object).mask(is_missing(frame[one]), "")) for one in (name, title or name)
    )
    titled = [passage_of({"title": first, "text": text}) for first, text in zip(titles, texts, strict=True)]
    return [texts] if title in (None, name) else [titled, texts]


def _text_column(table: Table, column: str) -> str:
    columns = list(table.frame.columns)
    prose = [name for name in table.texts(columns) if name.casefold() != "title"]
    found = named_as(columns, (column.casefold(), *_NAMES))[:1] if not column.isdigit() else []
    if len(found := found or prose or columns) != 1:
        raise InputError(
            f"Which column of the corpus {table.name} holds the passages? Name it text. It has {listing(columns)}."
        )
    return found[0]


def _whole_text(path: Path, hints: ReadHints) -> str:
    with open_text(path, hints.encoding, newline=None) as file:
        return str(file.read()).strip()


def beyond(judged: list[str], passages: list[str]) -> list[str]:
    """Return the passages that are no copy of a judged one."""
    return [text for text, is_copy in zip(passages, recurring(passages, judged), strict=True) if not is_copy]


def highest(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the places of each row's highest scores, in order."""
    top = np.argpartition(-scores, min(count, scores.shape[1]) - 1, axis=1)[:, :count]
    return np.take_along_axis(top, np.argsort(-np.take_along_axis(scores, top, 1), axis=1, kind="stable"), 1)


def store_passages(passages: list[str], stage: Path) -> None:
    snapshots.save(pd.DataFrame({"text": passages}), stage / _FILE)


def stored_passages(model: Path) -> list[str]:
    """Return what the queries of a model's run searched. An export has none."""
    return list(stage_table(model, _FILE).get("text", ()))
