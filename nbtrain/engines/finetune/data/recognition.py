"""Tables whose column names and content make plain that they are questions, matching texts, or texts and targets."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.core.files import read_json
from nbtrain.data.tables.columns import (
    column_names,
    holds_lists,
    holds_prose,
    is_identifier,
    is_named_as_id,
    named_as,
    quoted,
    spread,
)
from nbtrain.data.tables.table import Table
from nbtrain.data.values import as_texts, printed
from nbtrain.engines.finetune.data.exports import ANSWER_NAMES, CONTEXT_NAMES, QUESTION_NAMES, TEXT_NAMES
from nbtrain.engines.finetune.data.label_sets import holds_sets
from nbtrain.engines.finetune.data.questions import are_extractive
from nbtrain.engines.finetune.data.references import numbered_targets
from nbtrain.engines.finetune.data.spec import Spec

_ANCHORS = ("anchor", "query", "question")
_POSITIVES = ("positive", "pos", "positives", "positive_passage")
_NEGATIVES = ("negative", "neg", "negatives", "hard_negative", "negative_passage")
_DOCUMENTS = ("passage", "document", "doc")
_RELEVANCE = ("relevance", "relevant", "is_relevant", "is_duplicate")
_GRADES = ("label", "labels", "score", "similarity", "similarity_score", *_RELEVANCE, "quality")
_SOURCES = ("source", "source_text", "src", "input", "input_text", "article", "document", "dialogue", *TEXT_NAMES)
_TARGETS = ("summary", "highlights", "target", "target_text", "tgt", "correction", "translation")
_WRITTEN = ("summary", "highlights", "target_text", "correction", "translation")
"""These names say that the column is written text, even where its values repeat."""
_REPLIES = ("output", "output_text", "completion", "response", "answer", "label", "title", "headline", "abstract")
_WRITERS = ("t5", "bart", "pegasus", "marian", "opus-mt", "m2m", "nllb")


class Reading(NamedTuple):
    task: str
    text: list[str]
    label: str | None


def recognise(
    table: Table, task: str | None, text: list[str] | None, label: str | None, model: str | None, aside: list[str]
) -> Reading | None:
    """The arguments are what was given, and `aside` the columns that have another use. None leaves it to the rest."""
    free = [name for name in table.frame.columns if name not in (*(text or ()), label, *aside)]
    if task in (None, "seq2seq") and not label:
        _ask_about_numbered_targets(table, text, free)
    return (
        (task in (None, "qa") and _questions(table, text, label, sure=task == "qa"))
        or (task == "embed" and _any_pairs(table, text, label, free))
        or (task is None and not label and _named_pairs(table.frame, text, free))
        or (
            task in (None, "seq2seq")
            and _targets(table, text, label, free, sure=bool(task), writes=writes_targets(model))
        )
        or None
    )


def _ask_about_numbered_targets(table: Table, text: list[str] | None, free: list[str]) -> None:
    for stem in (*_TARGETS, "reference"):
        numbered = numbered_targets(table.frame[free], stem)
        if numbered[1:] and all(holds_prose(table.frame[name]) for name in numbered):
            source = text or named_as(free, _SOURCES)[:1] or ["COLUMN"]
            raise InputError(
                f"Are {listing(numbered)} in {table.name} several right targets for each row? If so, add --task "
                f"seq2seq --text {quoted(*source)} --label {stem}. If not, give --label, or --task lm."
            )


def _questions(table: Table, text: list[str] | None, label: str | None, *, sure: bool) -> Reading | None:
    frame = table.frame
    question, context, answer = (
        named_as(list(frame.columns), names)[:1] for names in (QUESTION_NAMES, CONTEXT_NAMES, ANSWER_NAMES)
    )
    columns, answers = text or [*question, *context], label or next(iter(answer), None)
    if len(columns) != 2 or not answers:
        if sure:
            raise InputError(
                f"Which columns of {table.name} are the question, the context and the answer? Say so, as in "
                f"--text question,context --label answer. Its columns: {listing(column_names(table), 20)}."
            )
        return None
    if columns[0] in context or (
        columns[0] not in question and _length(frame[columns[0]]) > _length(frame[columns[1]])
    ):
        columns = columns[::-1]
    is_plain = not sure and [*columns, answers] == [*question, *context, *answer]
    is_qa = sure or (is_plain and are_extractive(frame, Spec("qa", columns, answers)))
    if is_plain and not (is_qa or text or label):
        raise InputError(
            f"Most answers in {table.name} are not pieces of their contexts, as --task qa needs. Make them so, or "
            f"learn to write them with --task seq2seq --text {quoted(*columns)} --label {quoted(answers)}."
        )
    return Reading("qa", columns, answers) if is_qa else None


def _named_pairs(frame: pd.DataFrame, text: list[str] | None, free: list[str]) -> Reading | None:
    columns = text or free
    anchor, positive, negative = (named_as(columns, names)[:1] for names in (_ANCHORS, _POSITIVES, _NEGATIVES))
    if not positive and sum(not is_named_as_id(name) for name in frame.columns) == 2 + len(negative):
        positive = named_as(columns, _DOCUMENTS)[:1]
    found = [*anchor, *positive, *negative]
    are_texts = all(not pd.api.types.is_numeric_dtype(frame[name]) for name in found)
    is_plain = anchor and positive and are_texts and not named_as(free, _GRADES) and len(text or found) == len(found)
    return Reading("embed", found, None) if is_plain else None


def _any_pairs(table: Table, text: list[str] | None, label: str | None, free: list[str]) -> Reading | None:
    frame = table.frame
    if not label and (named := _named_pairs(frame, text, free)):
        return named
    prose = [name for name in free if _is_varied(frame[name], 0.1) or holds_lists(frame[name])]
    # A passage that several questions share repeats, as a class does.
    asked = [*named_as(free, _ANCHORS)[:1], *named_as(free, ("context", "paragraph", *_DOCUMENTS))[:1]]
    prose = asked if len(asked) == 2 and len(prose) < 2 and not label else prose
    found = text or (prose if len(prose) in (2, 3) and not named_as(prose, _GRADES) else None)
    if not found or len(found) == 1:
        return None
    label = label or next(iter(named_as(free, _GRADES) if len(found) == 2 else ()), None)
    grades = [name for name in free if name not in found and _may_be_label(frame[name], numbers=True)]
    if grades and len(found) == 2 and not (label or text):
        raise InputError(
            f"Does {quoted(grades[0])} say how well the texts of {table.name} match? If so, add --label "
            f"{quoted(grades[0])}. If every row is a match, add --text {quoted(*found)}."
        )
    return Reading("embed", found, label)


def _may_be_label(column: pd.Series, *, numbers: bool = False) -> bool:
    """A few values that repeat or, with `numbers`, a measurement."""
    sample = printed(spread(column))
    if is_named_as_id(str(column.name)) or is_identifier(column):
        return False
    is_measured = numbers and pd.api.types.is_numeric_dtype(column)
    return 1 < len(set(sample)) <= (len(sample) if is_measured else min(20, len(sample) // 2))


def _targets(
    table: Table, text: list[str] | None, label: str | None, free: list[str], *, sure: bool, writes: bool
) -> Reading | None:
    frame, names = table.frame, _TARGETS + _REPLIES * (sure or writes)
    prose = [name for name in free if holds_prose(frame[name])]
    target = label or next((name for name in named_as(free, names) if sure or name in prose), None)
    if not target and sure and len(prose) == (1 if text else 2) and (text or named_as(prose, _SOURCES)):
        target = next(name for name in prose if text or name != named_as(prose, _SOURCES)[0])
    # A short summary beside a review and its stars is no target.
    is_labelled = not label and bool(
        named_as(free, ("label", "labels", "score", "rating", "stars", "sentiment"))
        or (not writes and any(_may_be_label(frame[name]) for name in free if name != target))
    )
    share = 0.1 if target and named_as([target], _WRITTEN) else 0.5
    if not sure and (not target or is_labelled or not _is_varied(frame[target], share) or holds_sets(frame[target])):
        return None
    others = [name for name in prose if name != target] or [name for name in free if name != target and sure]
    text = text or (others if len(others) == 1 else named_as(others, _SOURCES)[:1])
    if text and target:
        return Reading("seq2seq", text, target)
    if not sure and not others:
        return None
    first, second, *_ = (*map(quoted, [*text, *others, *filter(None, [target])]), "COLUMN", "COLUMN")
    raise InputError(
        f"Which column of {table.name} is the text, and which its target? Say so, as in --text {first} --label "
        f"{quoted(target) if target else second}. Its columns: {listing(column_names(table), 20)}."
    )


def _is_varied(column: pd.Series, share: float) -> bool:
    """Long class names read as prose too, but they repeat."""
    sample = printed(spread(column))
    return holds_prose(column) and len(set(sample)) > max(share * len(sample), min(20, 0.7 * len(sample)))


def _length(column: pd.Series) -> float:
    return sum(map(len, as_texts(spread(column)))) / max(len(spread(column)), 1)


def writes_targets(model: str | None) -> bool:
    config = read_json(Path(model) / "config.json", {}) if model else {}
    return bool(config.get("is_encoder_decoder") or any(name in Path(model or "").name.lower() for name in _WRITERS))
