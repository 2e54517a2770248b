"""--task ner: a tag for each word."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data.columns import Table, has_verdicts, match_column, named_as, rejected
from nbtrain.data.copies import text_families
from nbtrain.data.findings import Example, Findings
from nbtrain.data.formats.reading import Declared
from nbtrain.data.kinds import spread
from nbtrain.data.limits import clipped
from nbtrain.data.objects import NO_TAG
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import Keys
from nbtrain.data.values import is_list, is_missing, is_several, parse_list, printed
from nbtrain.engines.base import with_target
from nbtrain.engines.finetune.columns import TEXT_NAMES, Reading, label_candidates, suggested_flags
from nbtrain.engines.finetune.tasks.base import Task, has_head, label_names
from nbtrain.training.evaluation import TOKEN_LOSS, Evaluation, Measure, Measures, ratio_of
from nbtrain.training.tokens import Encoded

if TYPE_CHECKING:
    from nbtrain.engines.finetune.options import FinetuneOptions

OUTSIDE = "O"
UNTAGGED = (NO_TAG, "-100")
TAG = re.compile(r"([BIESLUM])-(.+)")
_NUMPY_INTEGERS = re.compile(r"\[\s*-?\d+(\s+-?\d+)+\s*\]")
WORD = re.compile(r"https?://\S+|[\u2e80-\u9fff]|[@#]?[^\W\u2e80-\u9fff]+(?:[-.][^\W\u2e80-\u9fff]+)*|['’]s\b|\S")
Span = tuple[int, int, str]

_KEYS = (
    ("start", "start_offset", "startOffset", "begin"),
    ("end", "end_offset", "endOffset"),
    ("label", "labels", "type", "tag", "entity", "entity_type"),
)
_TAG_NAMES = ("ner_tags", "tags", "ner", "labels", "label")
_SENTENCE_NAME = re.compile(r"(?i)sent(ence)?[\W_]*(id|idx|index|no|nr|num|number)?")


class Entity(NamedTuple):
    kind: str
    start: int
    end: int
    """The position after its last word."""


def is_tag(text: str) -> bool:
    return text == OUTSIDE or bool(TAG.fullmatch(text))


def as_words(value: Any) -> list[str]:
    """Take the words from a list, a list as a CSV file prints it, or text with spaces between the words."""
    if isinstance(value, str):
        value = value[1:-1] if _NUMPY_INTEGERS.fullmatch(value) else parse_list(value) or value
    return [str(word) for word in value] if is_list(value) or isinstance(value, tuple) else str(value).split()


def split_words(value: Any) -> tuple[str, list[tuple[int, int]]]:
    """Return the text and where its words lie. A list of words stands for those words joined by spaces."""
    if isinstance(value, str) and not parse_list(value):
        return value, [match.span() for match in WORD.finditer(value)]
    spans, start = [], 0
    for word in (words := as_words(value)):
        spans.append((start, start + len(word)))
        start += len(word) + 1
    return " ".join(words), spans


def entities(tags: Sequence[str]) -> list[Entity]:
    """Read BIO, BIOES, BILOU and bare types. As in the CoNLL scorer, a stray I- starts an entity."""
    found: list[Entity] = []
    is_open = False
    for position, tag in enumerate(tags):
        if tag in (OUTSIDE, "0", *UNTAGGED):
            is_open = False
            continue
        prefix, kind = match.groups() if (match := TAG.fullmatch(tag)) else ("I", tag)
        if is_open and prefix not in "BSU" and found[-1].kind == kind:
            found[-1] = found[-1]._replace(end=position + 1)
        else:
            found.append(Entity(kind, position, position + 1))
        is_open = prefix not in "ELSU"
    return found


def entity_counts(truth: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]) -> dict[str, Counter[str]]:
    """Count entities by kind: "true", "predicted", and "right", where the kind and both ends agree."""
    counts: dict[str, Counter[str]] = {"true": Counter(), "predicted": Counter(), "right": Counter()}
    for true_tags, predicted_tags in zip(truth, predicted, strict=True):
        true, guessed = set(entities(true_tags)), set(entities(predicted_tags))
        for name, found in (("true", true), ("predicted", guessed), ("right", true & guessed)):
            counts[name].update(entity.kind for entity in found)
    return counts


def entity_scores(counts: dict[str, Counter[str]], kind: str | None = None) -> dict[str, float]:
    true, predicted, right = (
        counts[name][kind] if kind else counts[name].total() for name in ("true", "predicted", "right")
    )
    return {
        "f1": 2 * right / max(true + predicted, 1),
        "precision": right / max(predicted, 1),
        "recall": right / max(true, 1),
    }


def holds_spans(column: pd.Series) -> bool:
    cells = [items for items in map(_items, spread(column).iloc[:200]) if items != []]
    return bool(cells) and all(items is not None and all(map(_span, items)) for items in cells)


def as_tagged_words(
    texts: pd.Series, spans: pd.Series, source: str, declared: Declared, *, absent_is_empty: bool
) -> tuple[list[Any], list[Any]]:
    """Words are cut as for prediction, and also wherever a span begins or ends."""
    all_words: list[Any] = []
    all_tags: list[Any] = []
    overlapping = 0
    for index, text, cell in zip(texts.index, texts.tolist(), spans.tolist(), strict=True):
        items = _items(cell) or ([] if absent_is_empty or _items(cell) == [] else None)
        if not isinstance(text, str) or items is None:
            all_words.append(text)
            all_tags.append(None)
            continue
        kept: list[Span] = []
        found = [_checked(item, text, f"{source}, row {index}") for item in items]
        for span in sorted(set(found), key=lambda span: (span[0] - span[1], span)):
            kept += [span] if all(span[1] <= other[0] or other[1] <= span[0] for other in kept) else []
        overlapping += len(set(found)) - len(kept)
        for item in items:
            others = item.keys() - {key for keys in _KEYS for key in keys} if isinstance(item, Mapping) else ()
            declared.skipped |= dict.fromkeys(f"{spans.name}.{key}" for key in sorted(others))
        edges = sorted({edge for span in kept for edge in span[:2]})
        places = [
            place
            for start, end in split_words(text)[1]
            for place in pairwise([start, *(edge for edge in edges if start < edge < end), end])
        ]
        tags = [OUTSIDE] * len(places)
        for start, end, kind in kept:
            inside = [number for number, place in enumerate(places) if start <= place[0] < end]
            for number in inside:
                tags[number] = f"{'B' if number == inside[0] else 'I'}-{kind}"
        all_words.append([text[start:end] for start, end in places])
        all_tags.append(tags)
    declared.note(f"{source}: turned the character spans in {spans.name} into a tag for each word.")
    if overlapping:
        declared.note(f"{source}: left out {counted(overlapping, 'span')} that a longer one overlaps.")
    return all_words, all_tags


def _items(cell: Any) -> list[Any] | None:
    cell = cell.get("entities") if isinstance(cell, Mapping) else parse_list(cell) if isinstance(cell, str) else cell
    return list(cell) if is_several(cell) else None


def _span(item: Any) -> Span | None:
    if isinstance(item, Mapping):
        item = [next((item[key] for key in keys if item.get(key) is not None), None) for keys in _KEYS]
    if not is_several(item) or len(item) != 3:
        return None
    start, end, kind = item
    kind = next(iter(kind)) if is_several(kind) and len(kind) == 1 else kind
    is_span = isinstance(start, Integral) and isinstance(end, Integral) and isinstance(kind, str | Integral)
    return (int(start), int(end), str(kind)) if is_span else None


def _checked(item: Any, text: str, place: str) -> Span:
    span, said = _span(item), item.get("text") if isinstance(item, Mapping) else None
    if span and said and text[span[0] : span[1]] != said:  # Tools that run in a browser count an emoji as two.
        units = text.encode("utf-16-le", "surrogatepass")
        start, end = (len(units[: 2 * edge].decode("utf-16-le", "surrogatepass")) for edge in span[:2])
        span = (start, end, span[2]) if text[start:end] == said else span
    if not span or not 0 <= span[0] < span[1] <= len(text):
        raise InputError(
            f"{place}: {item!r} is not a span of its text, which has {counted(len(text), 'character')}. "
            "A span is a start, an end and one label. Mend or remove it."
        )
    if isinstance(said, str) and said.replace("\\n", "\n").strip() != (there := text[span[0] : span[1]]).strip():
        raise InputError(
            f"{place}: a span says {said!r}, and the text has {there!r} from {span[0]} to {span[1]}. "
            "Count offsets in characters, with the end left out."
        )
    return span


@dataclass(frozen=True, kw_only=True)
class Ner(Task):
    name, head = "ner", "nbtrain.engines.finetune.heads.ner:NerHead"
    wanted = (("tokens", "list"), ("tags", "list"))
    architecture, model_kind, hub_task = "ForTokenClassification", "TOKEN_CLASSIFICATION", "token-classification"
    metrics = ("f1", "precision", "recall", "loss")
    models = ("google-bert/bert-base-cased", Task.models[1])
    tokenizer_settings: ClassVar = {"add_prefix_space": True}
    keeps_head = reads_word_lists = True

    @classmethod
    def claims_table(cls, reading: Reading) -> bool:
        tags = _tag_column(reading.frame, reading.labels or reading.free, sure=reading.is_sure)
        return bool(tags) and reading.take(reading.text, tags)

    @classmethod
    def of_foreign(cls, name: str, config: Any) -> Self | None:
        if not has_head(config, cls.architecture):
            return None
        return cls(text=["text"], label="label", classes=label_names(config))

    @classmethod
    def shaped(cls, table: Table, text: list[str] | None, label: str | None) -> Table:
        """Turn character spans, or a row for each word, into sentences with their tags."""
        frame, candidates = table.frame, label_candidates(table, text, label)
        words = match_column(frame, text[0]) if text else None
        if spans := [name for name in candidates if holds_spans(frame[name])]:
            return _from_spans(table, words, spans[0])
        if tags := [name for name in candidates if _holds_single_tags(frame[name])]:
            return _from_word_rows(table, words, tags[-1])
        return table

    def unusable(self, frame: pd.DataFrame, source: str, findings: Findings) -> dict[str, np.ndarray]:
        reasons = super().unusable(frame, source, findings)
        untagged = np.array(
            [is_list(tags) and set(map(str, tags)) <= set(UNTAGGED) for tags in frame[self.label]], bool
        )
        return reasons | {"labelled -1, which marks a row that has no label": untagged} if untagged.any() else reasons

    def check_targets(self, frame: pd.DataFrame, source: str) -> None:
        _check_tags(frame[self.text[0]], frame[self.label], source)

    def keys(self, frame: pd.DataFrame) -> Keys:
        return Keys([self.sequence_of([cell]) for cell in frame[self.text[0]]], near=text_families)

    def described(self, train: pd.DataFrame, held: pd.DataFrame, options: FinetuneOptions, findings: Findings) -> Self:
        return dataclasses.replace(self, classes=_describe_tags(train[self.label], held[self.label], findings))

    def input_table(self, source: Source, hints: ReadHints) -> Table:
        table = super().input_table(source, hints)
        frame = table.frame
        # A list of token lists arrives as a table with a column for each position.
        if source.frame is not None and frame.shape[1] > 1 and all(map(str.isdigit, frame.columns)):
            table.frame = pd.DataFrame({"0": [row.dropna().tolist() for _, row in frame.iterrows()]}, index=frame.index)
        return table

    def examples(self, tokenizer: Any, rows: pd.DataFrame) -> list[Example]:
        begins = self.encode(tokenizer, rows)["begins_word"]
        return self._tagged(rows, [[word for word in row if word >= 0] for row in begins])

    def plain_examples(self, rows: pd.DataFrame) -> list[Example]:
        return self._tagged(rows, [list(range(len(as_words(words))))[:512] for words in rows[self.text[0]]])

    def _tagged(self, rows: pd.DataFrame, seen: list[list[int]]) -> list[Example]:
        """`seen` are the positions of each row's words that reach the model."""
        examples = []
        for words, tags, positions in zip(
            map(as_words, rows[self.text[0]]), map(as_words, rows[self.label]), seen, strict=True
        ):
            given = " ".join(words[position] for position in positions)
            learned = " ".join("_" if tags[position] in UNTAGGED else tags[position] for position in positions)
            examples.append(with_target(given, learned))
        return examples

    def sequence_of(self, cells: Sequence[Any]) -> str:
        return " ".join(as_words(cells[0]))

    def encode(self, tokenizer: Any, frame: pd.DataFrame) -> Encoded:
        """Add `begins_word`, which is the word that each token begins, or -1."""
        if not tokenizer.is_fast:
            raise InputError(
                "--task ner needs a tokenizer that tracks words, and this one does not. Choose another --model."
            )
        rows = [as_words(value) for value in frame[self.text[0]]]
        encoded = tokenizer(
            [[clipped(word, self.max_length) for word in row[: 2 * self.max_length]] for row in rows],
            is_split_into_words=True,
            truncation=True,
            max_length=self.max_length,
            return_attention_mask=False,
        )
        begins = []
        for number in range(len(rows)):
            words = encoded.word_ids(number)
            begins.append(
                [
                    -1 if word is None or word == before else word
                    for before, word in zip([None, *words], words, strict=False)
                ]
            )
        cut = [len(ids) >= self.max_length and max(ids) + 1 < len(row) for ids, row in zip(begins, rows, strict=True)]
        return {**encoded, "begins_word": begins, "cut": np.array(cut, dtype=np.int32)}

    @property
    def encoding_key(self) -> Any:
        return True

    @property
    def measures(self) -> Measures:
        return {
            "f1": Measure(lambda tally: 2 * tally["right"].sum() / max(tally["true"].sum() + tally["found"].sum(), 1)),
            "precision": ratio_of("right", "found"),
            "recall": ratio_of("right", "true"),
            "loss": TOKEN_LOSS,
        }

    def unseen_rows(self, evaluation: Evaluation) -> int:
        assert evaluation.predictions is not None
        kinds = {entity.kind for tag in self.classes for entity in entities([tag])}
        return sum(any(span["label"] not in kinds for span in row) for row in evaluation.predictions["truth"])

    def trial_texts(self, rows: pd.DataFrame) -> list[list[str]]:
        return [[split_words(cell)[0] for cell in rows[self.text[0]]]]

    def card_answers(self, results: pd.DataFrame) -> list[Any]:
        keys = ("text", "label", "start", "end")
        return [[{key: span[key] for key in keys} for span in spans] for spans in results["prediction"]]

    def blanks(self, export: Path) -> dict[str, Any]:
        patterns = {"WORD_PATTERN": WORD.pattern, "TAG_PATTERN": TAG.pattern, "OUTSIDE_TAGS": ("O", "0", *UNTAGGED)}
        return super().blanks(export) | patterns | {"IN_BATCHES": False}


def _tag_column(frame: pd.DataFrame, columns: list[str], *, sure: bool) -> str | None:
    def holds_tags(name: str) -> bool:
        cells = spread(frame[name]).iloc[:50]
        rows = [as_words(value[:2000] if isinstance(value, str) and value[0] != "[" else value) for value in cells]
        return any(len(row) > 1 and is_tag(row[0]) for row in rows) and all(
            is_tag(tag) or tag == NO_TAG for row in rows for tag in row
        )

    by_name = named_as(columns, _TAG_NAMES if sure else _TAG_NAMES[:1])
    if sure and len(columns) == 1:
        return columns[0]
    return next(iter(by_name or [name for name in columns if holds_tags(name)][-1:]), None)


def _check_tags(tokens: pd.Series, tags: pd.Series, source: str) -> None:
    if len(tags) > 20 and all(len(as_words(value)) == 1 for value in spread(tags)):
        raise InputError(
            f"{source} has one word in each row, and a tagger needs whole sentences. Gather them into lists, "
            "as frame.groupby('sentence').agg(list) does."
        )
    for index, row_tokens, row_tags in zip(tokens.index, tokens.tolist(), tags.tolist(), strict=True):
        words, marks = len(as_words(row_tokens)), len(as_words(row_tags))
        if words != marks:
            raise InputError(
                f"{source}, row {index}: {counted(words, 'token')} but {counted(marks, 'tag')}. "
                "Each token needs one tag."
            )


def _describe_tags(train: pd.Series, held: pd.Series, findings: Findings) -> list[str]:
    """Return the tags that are learned."""
    rows = {"train": [as_words(row) for row in train], "eval": [as_words(row) for row in held]}
    kinds = {side: Counter(entity.kind for row in tags for entity in entities(row)) for side, tags in rows.items()}
    if not kinds["train"]:
        raise InputError(f"{train.name} marks no entity: every tag is O. Check --label.")
    tags = Counter(tag for row in rows["train"] for tag in row)
    classes = sorted(tags.keys() - set(UNTAGGED), key=lambda tag: (tag != OUTSIDE, tag[2:], tag))
    if untagged := sum(tags[tag] for tag in UNTAGGED):
        findings.notes.append(f"Nothing is learned from {counted(untagged, 'word')} tagged -1 or -100.")
    if all(tag.isdigit() for tag in classes):
        findings.warnings.append(
            "The tags are numbers, so 0 is taken as no entity and every other as a kind. "
            "For true entity scores, map them to names such as B-PER."
        )
    if unseen := kinds["eval"].keys() - kinds["train"].keys():
        findings.warnings.append(
            f"Training never shows the entity kinds {listing(sorted(unseen))}, so they will count as missed."
        )
    findings.tables["Entities"] = pd.DataFrame(
        [{"kind": kind, "train": count, "eval": kinds["eval"][kind]} for kind, count in kinds["train"].most_common(30)]
    )
    return classes


def _from_spans(table: Table, text: str | None, label: str) -> Table:
    frame = table.frame
    prose = table.texts(name for name in frame.columns if name != label)
    named = match_column(frame, table.declared.roles.get("text", "text"))
    if not (text := text or named or (prose[0] if len(prose) == 1 else None)):
        raise InputError(
            f"Which column of {table.name} do the spans in {label} mark? Say so: {suggested_flags('--text', prose)}."
        )
    words, tags = as_tagged_words(
        table.as_written([text])[text],
        frame[label].where(~rejected(frame), None),
        table.name,
        table.declared,
        absent_is_empty=has_verdicts(frame),
    )
    table.declared.roles |= {"task": Ner.name, "text": text, "label": label}
    shaped = frame.assign(**{text: pd.Series(words, dtype=object).array, label: pd.Series(tags, dtype=object).array})
    return dataclasses.replace(table, frame=shaped, written={})


def _holds_single_tags(column: pd.Series) -> bool:
    values = spread(column).tolist()
    are_tags = all(isinstance(value, str) and " " not in value and is_tag(value) for value in values)
    return are_tags and OUTSIDE in values and any(value.startswith(("B-", "I-")) for value in values)


def _from_word_rows(table: Table, text: str | None, label: str) -> Table:
    frame = table.frame
    sentence = next((name for name in frame.columns if name != text and _SENTENCE_NAME.fullmatch(name)), None)
    others = [name for name in frame.columns if name not in (label, sentence)]
    named = [name for name in others if name.casefold() in ("word", "token", *TEXT_NAMES)]
    text = text or next(iter(named or (others if len(others) == 1 else ())), None)
    if text and sum(" " in word.strip() for word in printed(spread(frame[text]))) > len(spread(frame[text])) / 2:
        return table
    if not sentence or not text:
        raise InputError(
            f"{table.name} has one word in each row, and a tagger needs whole sentences. Add a sentence_id column and "
            "name the words with --text, or gather them into lists, as frame.groupby('sentence').agg(list) does. "
            "--task classify would learn single words."
        )
    # Some tables name a sentence only beside its first word.
    names = frame[sentence].where(~is_missing(frame[sentence])).ffill().astype(str).to_numpy()
    starts = [0, *(row for row in range(1, len(names)) if names[row] != names[row - 1])]
    rows = table.as_written([text])
    if len(untagged := frame.index[is_missing(frame[label]) & ~is_missing(rows[text])]):
        raise InputError(f"{table.name}, row {untagged[0]}: the word has no tag in {label}. Give it one, such as O.")
    present = ~is_missing(rows[text])
    gathered = {
        name: [
            cells[start:end][present[start:end]].tolist()
            for start, end in zip(starts, [*starts[1:], None], strict=True)
        ]
        for name in (text, label)
        for cells in [rows[name].to_numpy(dtype=object)]
    }
    table.declared.roles |= {"task": Ner.name, "text": text, "label": label, "sentence": sentence}
    table.declared.note(f"{table.name}: gathered the words into {len(starts):,} sentences by {sentence}.")
    shaped = frame.iloc[starts].assign(
        **{name: pd.Series(cells, dtype=object).array for name, cells in gathered.items()}
    )
    return dataclasses.replace(table, frame=shaped, written={})
