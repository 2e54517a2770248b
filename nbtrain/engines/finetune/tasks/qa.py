"""--task qa: questions whose answers are spans of a context, which a model reads in windows."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data.columns import Table, column_names, match_column, named_as, quoted
from nbtrain.data.findings import Example, Findings, histogram
from nbtrain.data.formats import annotated
from nbtrain.data.kinds import spread
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import Keys
from nbtrain.data.values import as_texts, is_blank, is_several, parse_list
from nbtrain.engines.base import with_target
from nbtrain.engines.finetune.columns import ANSWER_NAMES, CONTEXT_NAMES, QUESTION_NAMES, Reading
from nbtrain.engines.finetune.tasks.base import Task, has_head
from nbtrain.engines.finetune.tasks.calibration import Calibrated
from nbtrain.training.evaluation import Measure, Measures, Tally, mean_of, ratio_of
from nbtrain.training.tokens import Encoded, Tokens

if TYPE_CHECKING:
    from nbtrain.engines.finetune.options import FinetuneOptions

START = "answer_start"
NOT_FOUND = -1


@dataclass(frozen=True, kw_only=True)
class Questions(Calibrated):
    wanted = (("question", "text"), ("context", "text"), ("answer", "category"))
    name, head = "qa", "nbtrain.engines.finetune.heads.qa:QuestionsHead"
    architecture, model_kind, hub_task = "ForQuestionAnswering", "QUESTION_ANSWERING", "question-answering"
    metrics = ("f1", "exact_match", "loss")
    own_options = (*Task.own_options, "stride")
    models = ("distilbert/distilbert-base-cased-distilled-squad", Task.models[1])
    most_texts, batch_size, usual_length, uses_pipeline = 2, 16, 384, False
    why_not_smoothed = "--task qa has no classes to smooth."
    bounds: ClassVar = [(-2.0, 4.0), (-10.0, 10.0)]

    stride: int = 128
    longest_answer: int = 30
    may_abstain: bool = False

    @classmethod
    def claims_table(cls, reading: Reading) -> bool:
        found = _question_columns(reading.table, reading.text, reading.label, sure=reading.is_sure)
        return found is not None and reading.take(*found)

    @classmethod
    def of_foreign(cls, name: str, config: Any) -> Self | None:
        if not has_head(config, cls.architecture):
            return None
        return cls(text=["question", "context"], label="answers", max_length=cls.usual_length)

    @property
    def foreign_length(self) -> int:
        return self.max_length

    @classmethod
    def shaped(cls, table: Table, text: list[str] | None, label: str | None) -> Table:
        return table

    @property
    def text_targets(self) -> list[str]:
        return self.targets

    def further_columns(self, frame: pd.DataFrame) -> list[str]:
        return list(filter(None, [match_column(frame, START)]))

    def keys(self, frame: pd.DataFrame) -> Keys:
        return dataclasses.replace(super().keys(frame), kin=pd.Series(as_texts(frame[self.text[1]]), name=self.text[1]))

    def fitted_to_model(self, options: FinetuneOptions, limit: int, findings: Findings) -> Self:
        task = super().fitted_to_model(options, limit, findings)
        return task if options.stride is None else dataclasses.replace(task, stride=options.stride)

    def input_table(self, source: Source, hints: ReadHints) -> Table:
        table = super().input_table(source, hints)
        if annotated.is_squad(table.frame):
            table.frame = annotated.flat_squad(table.frame, table.name)
        return table

    def unusable(self, frame: pd.DataFrame, source: str, findings: Findings) -> dict[str, np.ndarray]:
        first = [answers[0] if answers else None for answers in answers_of(frame, self)]
        lost = np.array([bool(answer and answer.start == NOT_FOUND) for answer in first], dtype=bool)
        if lost.sum() > len(frame) / 2:
            raise InputError(
                f"Most answers in {source} are not spans of their {self.text[1]}, such as that of row "
                f"{frame.index[lost][0]}. To learn to write answers, use --task seq2seq."
            )
        if len(moved := frame.index[[bool(answer and answer.was_moved) for answer in first]]):
            findings.notes.append(
                f"{source}: {START} is off in {counted(len(moved), 'row')} (index {listing(moved)}), "
                "so the nearest place with the answer's text is used."
            )
        return {f"whose answer is not in its {self.text[1]}": lost}

    def described(self, train: pd.DataFrame, held: pd.DataFrame, options: FinetuneOptions, findings: Findings) -> Self:
        answers = answers_of(train, self)
        if not any(answers):
            raise InputError(f"No training question has an answer in {self.label}. Check --label.")
        if none := sum(not found for found in answers):
            findings.notes.append(
                f"{counted(none, 'training question')} have no answer, so the model learns to give none."
            )
        elif not all(answers_of(held, self)):
            findings.warnings.append(
                "Some evaluation questions have no answer, and training shows none like them. Add some."
            )
        findings.tables["Answers"] = histogram(
            np.array([len(found[0].text) for found in answers if found]), "characters"
        )
        return dataclasses.replace(self, may_abstain=bool(none))

    def encode(self, tokenizer: Any, frame: pd.DataFrame) -> Encoded:
        """Return a row for each window.

        `window` counts them within a question, and `starts` and `ends` are each token's characters in the context,
        or -1.
        """
        if not tokenizer.is_fast:
            raise InputError(
                "--task qa needs a tokenizer that tracks offsets, and this one does not. Choose another --model."
            )
        questions, contexts = ([text.rstrip() for text in as_texts(frame[name])] for name in self.text)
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
            fields = {name: np.array(whole[name][row]) for name in names} | {
                "starts": offsets[:, 0],
                "ends": offsets[:, 1],
            }
            special, context = np.flatnonzero(sides == -1), np.flatnonzero(sides == 1)
            question = np.flatnonzero(sides == 0)[: max((self.max_length - len(special)) // 2, 0)]
            room = max(self.max_length - len(special) - len(question), 1)
            overlap = min(self.stride, 3 * room // 4)
            for number, start in enumerate(range(0, max(len(context) - overlap, 1), room - overlap)):
                kept = np.sort(np.concatenate([special, question, context[start : start + room]]))
                for name, values in fields.items():
                    encoded[name].append(values[kept].tolist())
                numbers.append(number)
        return encoded | {"window": np.array(numbers, dtype=np.int32)}

    @property
    def encoding_key(self) -> Any:
        return ["windows", self.stride]

    def shown_targets(self, rows: pd.DataFrame) -> list[str]:
        return [answers[0].text if answers else "(no answer)" for answers in answers_of(rows, self)]

    def examples(self, tokenizer: Any, rows: pd.DataFrame) -> list[Example]:
        """Show for each question the first window that holds its answer."""
        examples = []
        for row, (answers, target) in enumerate(zip(answers_of(rows, self), self.shown_targets(rows), strict=True)):
            windows = Tokens.of(self.encode(tokenizer, rows.iloc[[row]]))
            offsets = [(windows.row(one, "starts"), windows.row(one, "ends")) for one in range(len(windows.lengths))]
            window = next((one for one, places in enumerate(offsets) if answer_tokens(answers, *places)), 0)
            (starts, ends), ids = offsets[window], windows.row(window).tolist()
            inside = np.flatnonzero(starts >= 0)
            context = as_texts(rows[self.text[1]])[row][starts[inside[0]] : ends[inside[-1]]] if len(inside) else ""
            around = (ids[: inside[0]], ids[inside[-1] + 1 :]) if len(inside) else (ids, [])
            which = f" (window {window + 1} of {len(offsets)})" if len(offsets) > 1 else ""
            examples.append(with_target(f" {context} ".join(map(tokenizer.decode, around)) + which, target))
        return examples

    @property
    def measures(self) -> Measures:
        def f1_where(answerable: bool, tally: Tally) -> float | None:
            rows = tally["answerable"] == answerable
            return float(tally["f1"][rows].mean()) if 0 < rows.sum() < len(rows) else None

        return {
            "f1": mean_of("f1"),
            "exact_match": mean_of("exact_match"),
            "has_answer_f1": Measure(partial(f1_where, True)),
            "no_answer_accuracy": Measure(partial(f1_where, False)),
            "loss": ratio_of("loss", "windows", is_share=False),
        }

    def confidence(self, tally: Tally) -> np.ndarray:
        """Return the best span's probability after Platt's scaling."""
        temperature, shift = self.calibration or (1.0, 0.0)
        score = tally["score"].clip(1e-9, 1 - 1e-9)
        return np.asarray(1 / (1 + np.exp(-np.log(score / (1 - score)) / temperature - shift)))

    def success(self, tally: Tally) -> np.ndarray:
        return tally["exact_match"] > 0

    def blanks(self, export: Path) -> dict[str, Any]:
        own = {"STRIDE": self.stride, "LONGEST_ANSWER": self.longest_answer, "MAY_ABSTAIN": self.may_abstain}
        return super().blanks(export) | own | {"IN_BATCHES": False}

    @property
    def card_example(self) -> Any:
        return ["Where did the ferry go?", "The ferry left on Monday and went to the island."]


class Answer(NamedTuple):
    text: str
    start: int
    """Its place in the context, or NOT_FOUND."""
    was_moved: bool = False


def answers_of(frame: pd.DataFrame, task: Questions) -> list[list[Answer]]:
    """Return each question's accepted answers, those that its context holds first.

    None at all says that it has no answer.
    """
    column, starts = frame[task.label], match_column(frame, START)
    given = zip(column.index, column.tolist(), frame[starts] if starts else [None] * len(frame), strict=True)
    found = []
    for (index, cell, start), blank, context in zip(
        given, is_blank(column), as_texts(frame[task.text[1]]), strict=True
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


def are_extractive(frame: pd.DataFrame, task: Questions) -> bool:
    """Say whether most answers stand in their contexts. Yes and no may do so by chance, and are classes."""
    try:
        first = [answers[0] for answers in answers_of(frame.iloc[:: len(frame) // 300 + 1], task) if answers]
    except InputError:
        return False
    are_classes = {answer.text.casefold() for answer in first} <= {"yes", "no", "maybe", "true", "false", "0", "1"}
    return not are_classes and sum(answer.start != NOT_FOUND for answer in first) > 0.6 * len(first)


def answer_tokens(answers: list[Answer], starts: np.ndarray, ends: np.ndarray) -> tuple[int, int] | None:
    """Return the first and the last token of the first answer, if this window holds all of it."""
    inside = np.flatnonzero(starts >= 0)
    if not answers or not len(inside):
        return None
    begin, end = answers[0].start, answers[0].start + len(answers[0].text)
    covering = inside[(ends[inside] > begin) & (starts[inside] < end)]
    is_whole = starts[inside[0]] <= begin and end <= ends[inside[-1]]
    return (int(covering[0]), int(covering[-1])) if is_whole and len(covering) else None


def _question_columns(
    table: Table, text: list[str] | None, label: str | None, *, sure: bool
) -> tuple[list[str], str] | None:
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
    is_qa = sure or (is_plain and are_extractive(frame, Questions(text=columns, label=answers)))
    if is_plain and not (is_qa or text or label):
        raise InputError(
            f"Most answers in {table.name} are not pieces of their contexts, as --task qa needs. Make them so, or "
            f"learn to write them with --task seq2seq --text {quoted(*columns)} --label {quoted(answers)}."
        )
    return (columns, answers) if is_qa else None


def _length(column: pd.Series) -> float:
    return sum(map(len, as_texts(spread(column)))) / max(len(spread(column)), 1)
