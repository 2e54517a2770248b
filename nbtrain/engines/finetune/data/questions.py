"""Questions whose answers are spans of a context, and the windows in which a model reads them."""

import dataclasses
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data.findings import Findings
from nbtrain.data.tables.columns import match_column
from nbtrain.data.values import as_texts, is_blank, is_several, parse_list
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.training.metrics import histogram
from nbtrain.training.tokens import Encoded

START = "answer_start"
NOT_FOUND = -1


class Answer(NamedTuple):
    text: str
    start: int
    """Its place in the context, or NOT_FOUND."""
    was_moved: bool = False


def answers_of(frame: pd.DataFrame, spec: Spec) -> list[list[Answer]]:
    """Each question's accepted answers, those that its context holds first. None at all says that it has no answer."""
    column, starts = frame[spec.label], match_column(frame, START)
    given = zip(column.index, column.tolist(), frame[starts] if starts else [None] * len(frame), strict=True)
    found = []
    for (index, cell, start), blank, context in zip(
        given, is_blank(column), as_texts(frame[spec.text[1]]), strict=True
    ):
        try:
            listed = [] if blank else _listed(cell, start)
        except (KeyError, ValueError):
            raise InputError(
                f"Row {index}, column {column.name}: an answer is a text, a list of texts, or an object with text and "
                f"{START}, and this is {str(cell)[:80]}."
            ) from None
        answers = [_located(str(text), start, context) for text, start in listed if str(text).strip()]
        found.append(sorted(answers, key=lambda answer: answer.start == NOT_FOUND))
    return found


def _listed(cell: Any, start: Any) -> list[tuple[Any, Any]]:
    if isinstance(cell, str) and cell.startswith(("{", "[")):  # As a CSV file holds it.
        cell = _parsed(cell)
    if isinstance(cell, Mapping):
        cell, start = cell["text"], cell.get(START, cell.get("start"))
    if not is_several(cell):
        return [(int(cell) if isinstance(cell, float) and cell.is_integer() else cell, start)]
    starts = start if is_several(start) and len(start) == len(cell) else [None] * len(cell)
    return [
        answer
        for item, place in zip(cell, starts, strict=True)
        for answer in (_listed(item, place) if isinstance(item, Mapping) else [(item, place)])
    ]


def _parsed(text: str) -> Any:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), Mapping):
            return value
    # datasets writes its answers with NumPy's arrays in them.
    plain = re.sub(r"array\((\[.*?\]),?\s*(?:dtype=\w+)?\)", r"\1", text, flags=re.DOTALL)
    listed = parse_list(plain if plain.startswith("[") else f"[{plain}]")
    # An answer such as [1] is a text.
    return text if listed is None or not all(isinstance(item, str | Mapping) for item in listed) else listed


def _located(text: str, start: Any, context: str) -> Answer:
    wanted = pd.to_numeric(str(start), errors="coerce")
    is_given, trimmed = bool(np.isfinite(wanted) and wanted >= 0), text.strip()
    place = int(wanted) + text.index(trimmed) if is_given else 0
    if is_given and context.startswith(trimmed, place):
        return Answer(trimmed, place)
    word = rf"(?<!\w){re.escape(trimmed)}(?!\w)"
    for pattern in (word, f"(?i){word}", re.escape(trimmed)):
        if places := [match.start() for match in re.finditer(pattern, context)]:
            return Answer(trimmed, min(places, key=lambda found: abs(found - place)), was_moved=is_given)
    return Answer(trimmed, NOT_FOUND)


def are_extractive(frame: pd.DataFrame, spec: Spec) -> bool:
    """Whether most answers stand in their contexts. Yes and no may do so by chance, and are classes."""
    try:
        first = [answers[0] for answers in answers_of(frame.iloc[:: len(frame) // 300 + 1], spec) if answers]
    except InputError:
        return False
    are_classes = {answer.text.casefold() for answer in first} <= {"yes", "no", "maybe", "true", "false", "0", "1"}
    return not are_classes and sum(answer.start != NOT_FOUND for answer in first) > 0.6 * len(first)


def unusable(frame: pd.DataFrame, spec: Spec, source: str, findings: Findings) -> dict[str, np.ndarray]:
    first = [answers[0] if answers else None for answers in answers_of(frame, spec)]
    lost = np.array([bool(answer and answer.start == NOT_FOUND) for answer in first], dtype=bool)
    if lost.sum() > len(frame) / 2:
        raise InputError(
            f"Most answers in {source} are not spans of their {spec.text[1]}, such as that of row "
            f"{frame.index[lost][0]}. To learn to write answers, use --task seq2seq."
        )
    if len(moved := frame.index[[bool(answer and answer.was_moved) for answer in first]]):
        findings.notes.append(
            f"{source}: {START} is off in {counted(len(moved), 'row')} (index {listing(moved)}), so the nearest place "
            "with the answer's text is used."
        )
    return {f"whose answer is not in its {spec.text[1]}": lost}


def describe(spec: Spec, train: pd.DataFrame, held: pd.DataFrame, findings: Findings) -> Spec:
    answers = answers_of(train, spec)
    if not any(answers):
        raise InputError(f"No training question has an answer in {spec.label}. Check --label.")
    if none := sum(not found for found in answers):
        findings.notes.append(f"{counted(none, 'training question')} have no answer, so the model learns to give none.")
    elif not all(answers_of(held, spec)):
        findings.warnings.append(
            "Some evaluation questions have no answer, and training shows none like them. Add some."
        )
    findings.tables["Answers"] = histogram(np.array([len(found[0].text) for found in answers if found]), "characters")
    return dataclasses.replace(spec, may_abstain=bool(none))


def encode_windows(tokenizer: Any, spec: Spec, frame: pd.DataFrame) -> Encoded:
    """A row for each window. `window` counts them within a question, and `starts` and `ends` are each token's
    characters in the context, or -1.
    """
    if not tokenizer.is_fast:
        raise InputError(
            "--task qa needs a tokenizer that tracks offsets, and this one does not. Choose another --model."
        )
    questions, contexts = ([text.rstrip() for text in as_texts(frame[name])] for name in spec.text)
    whole = tokenizer(
        [text.lstrip() for text in questions],
        contexts,
        return_offsets_mapping=True,
        return_attention_mask=False,
        verbose=False,
    )
    names = [name for name in whole if name != "offset_mapping"]
    encoded: dict[str, Any] = {name: [] for name in (*names, "starts", "ends")}
    numbers: list[int] = []
    for row in range(len(frame)):
        sides = np.array([-1 if side is None else side for side in whole.sequence_ids(row)])
        offsets = np.where(sides[:, None] == 1, np.array(whole["offset_mapping"][row]), -1)
        fields = {name: np.array(whole[name][row]) for name in names} | {"starts": offsets[:, 0], "ends": offsets[:, 1]}
        special, context = np.flatnonzero(sides == -1), np.flatnonzero(sides == 1)
        question = np.flatnonzero(sides == 0)[: max((spec.max_length - len(special)) // 2, 0)]
        room = max(spec.max_length - len(special) - len(question), 1)
        overlap = min(spec.stride, 3 * room // 4)
        for number, start in enumerate(range(0, max(len(context) - overlap, 1), room - overlap)):
            kept = np.sort(np.concatenate([special, question, context[start : start + room]]))
            for name, values in fields.items():
                encoded[name].append(values[kept].tolist())
            numbers.append(number)
    return encoded | {"window": np.array(numbers, dtype=np.int32)}


def answer_tokens(answers: list[Answer], starts: np.ndarray, ends: np.ndarray) -> tuple[int, int] | None:
    """The first and the last token of the first answer, if this window holds all of it."""
    inside = np.flatnonzero(starts >= 0)
    if not answers or not len(inside):
        return None
    begin, end = answers[0].start, answers[0].start + len(answers[0].text)
    covering = inside[(ends[inside] > begin) & (starts[inside] < end)]
    is_whole = starts[inside[0]] <= begin and end <= ends[inside[-1]]
    return (int(covering[0]), int(covering[-1])) if is_whole and len(covering) else None
