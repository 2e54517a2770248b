"""What a task is before any framework is imported: how it is recognised, read, scored and handed over."""

from __future__ import annotations

import dataclasses
import math
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from nbtrain.core.errors import counted
from nbtrain.core.text import shortened
from nbtrain.data.columns import Table, align_table
from nbtrain.data.copies import copy_numbers, text_families
from nbtrain.data.findings import Example, Findings
from nbtrain.data.kinds import spread
from nbtrain.data.labels import Labels
from nbtrain.data.limits import clipped
from nbtrain.data.reader import read_table
from nbtrain.data.snapshots import from_json, to_json
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import HELD_OUT, Keys
from nbtrain.data.values import as_texts, is_blank, is_missing
from nbtrain.engines.base import with_target
from nbtrain.engines.finetune.columns import Reading, with_single_labels
from nbtrain.engines.predictor import Prompt
from nbtrain.export.exporter import (
    CHECKED_ROWS,
    GENERATED_ROWS,
    Trial,
    sampled,
)
from nbtrain.export.usage import packages_of
from nbtrain.models.folders import format_of, read_notes, write_notes
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Measures, Tally
from nbtrain.training.reporter import MOST_POINTS
from nbtrain.training.tokens import Encoded

if TYPE_CHECKING:
    from nbtrain.engines.finetune.options import FinetuneOptions


_PLAIN_CHARACTERS, _MOST_OVERLONG_WORDS = 2000, 2100
KNOWN_HEADS = (
    *("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"),
    *("ForMaskedLM", "ForCausalLM", "LMHeadModel"),
)
_CROSS_FITS = 5


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """The class says what a task is. An instance is what a saved model needs to read inputs and name its outputs."""

    name: ClassVar[str]
    head: ClassVar[str]
    """Its torch side, as "module:Class"."""
    architecture: ClassVar[str]
    """How transformers' classes for it end, such as "ForMaskedLM"."""
    model_kind: ClassVar[str]
    """As `require_head` takes it."""
    hub_task: ClassVar[str | None]
    metrics: ClassVar[tuple[str, ...]]
    """What --best-by may name, the default first."""
    wanted: ClassVar[tuple[tuple[str, str], ...]] = (("text", "text"), ("label", "category"))
    """The fields that it reads without being told, each with its kind."""
    own_options: ClassVar[tuple[str, ...]] = ("label", "folds")
    """Those that it takes of the options which only some tasks take."""
    models: ClassVar[tuple[str, str]] = (
        "distilbert/distilbert-base-uncased",
        "google-bert/bert-base-multilingual-cased",
    )
    """The default for English, and that for other languages."""
    chinese_model: ClassVar[str | None] = "google-bert/bert-base-chinese"
    formats: ClassVar[tuple[str, ...]] = ("transformers", "adapter", "onnx")
    packages: ClassVar[tuple[str, ...]] = ()
    """The modules that it needs besides those of every task."""
    tokenizer_settings: ClassVar[Mapping[str, Any]] = {}
    most_texts: ClassVar[int] = 1
    batch_size: ClassVar[int] = 32
    usual_length: ClassVar[int] = 512
    why_not_smoothed: ClassVar[str | None] = None
    streams: ClassVar[bool] = False
    """Whether its data is a corpus that stays on disk, and not a table of rows."""
    continues_text: ClassVar[bool] = False
    predicts_tokens: ClassVar[bool] = False
    writes: ClassVar[bool] = False
    """Whether it answers with texts that it generates."""
    splits: ClassVar[bool] = True
    """Whether a row's loss is the same in any batch."""
    keeps_head: ClassVar[bool] = False
    """Whether it can start from the outputs that a model has for the same labels."""
    reads_word_lists: ClassVar[bool] = False
    infers_pairs: ClassVar[bool] = False
    """Whether two columns of prose are taken as a pair without being named."""
    takes_several_labels: ClassVar[bool] = False
    untuned: ClassVar[str] = ""
    """What it lacks where no rows are held out, for a message."""
    uses_pipeline: ClassVar[bool] = True
    """Whether transformers 5 has a pipeline that does it."""
    input_name: ClassVar[str] = "text"
    most_shown: ClassVar[int] = MOST_POINTS
    """Rows in the map, and in Review."""

    text: list[str]
    label: str | None = None
    columns: list[str] = field(default_factory=list)
    """Of the training table, in order, for reading files that have no header."""
    classes: list[Any] = field(default_factory=list)
    max_length: int = 512

    # Recognising it. Tasks are asked in the order of TASKS, and the first that says yes is taken.

    @classmethod
    def claims_table(cls, reading: Reading) -> bool:
        """Say whether the table is plainly of this task, and if so fill in its columns."""
        return False

    @classmethod
    def claims_labels(cls, reading: Reading) -> bool:
        """Say whether the labels are plainly of this task, once the text is known, and if so fill them in."""
        return False

    @classmethod
    def suits(cls, reading: Reading) -> bool:
        """Say whether this is the task, once the text and any label are known."""
        return False

    @classmethod
    def needs_label(cls, text: list[str]) -> bool:
        return True

    @classmethod
    def default_model(cls, reading: Reading) -> str:
        assert reading.text
        foreign, chinese = scripts_of(reading.frame[reading.text[0]])
        if foreign < 0.01:
            return cls.models[0]
        return cls.chinese_model if cls.chinese_model and chinese > 0.9 * foreign else cls.models[1]

    @classmethod
    def recipe(cls, options: FinetuneOptions, table: Table) -> dict[str, Any]:
        """Return the defaults that follow from the labels. They are stored with the run."""
        return {}

    @classmethod
    def head_may_mislead(cls, labels: Any) -> bool:
        """Say whether a file's first labels may suggest this task only because the file is sorted by them."""
        return False

    @classmethod
    def of_foreign(cls, name: str, config: Any) -> Self | None:
        """Return the task of a model that nbtrain did not train, if it is this one."""
        return None

    # Reading its data.

    @classmethod
    def shaped(cls, table: Table, text: list[str] | None, label: str | None) -> Table:
        """Bring a table to the shape that this task trains on. `text` and `label` are what is known so far."""
        return with_single_labels(table, text, label)

    @classmethod
    def of(cls, options: FinetuneOptions, table: Table) -> Self:
        assert options.text
        columns = [name for name in table.frame.columns if name != HELD_OUT]
        return cls(text=options.text, label=options.label, columns=columns)

    @property
    def inputs(self) -> list[str]:
        """Return all the columns that the model reads."""
        return self.text

    @property
    def targets(self) -> list[str]:
        """Return the columns that hold what is learned."""
        return [self.label] if self.label else []

    @property
    def text_targets(self) -> list[str]:
        """Return the targets that are read as they were written, since an answer such as 1,200 is no number."""
        return []

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.classes)

    @property
    def foreign_length(self) -> int:
        """Return the most tokens to read with a model that nbtrain did not train."""
        return 1024

    @property
    def positive_class(self) -> int | None:
        return None

    @property
    def needed_texts(self) -> list[str]:
        """Return the columns of text without which a row is of no use."""
        return self.text

    def lacks_text(self, are_empty: list[np.ndarray]) -> np.ndarray:
        """Say which rows are of no use, given which are empty in each needed text."""
        return np.asarray(np.any(are_empty, axis=0))

    @property
    def searches(self) -> bool:
        """Say whether its queries are scored by what they find among passages."""
        return False

    def passages(self, rows: pd.DataFrame, options: FinetuneOptions, findings: Findings) -> list[str]:
        """Return what its queries search: the corpus, or else the passages of all these rows."""
        return []

    def conformed(self, table: Table) -> Table:
        """Bring labelled data of another shape to the columns that it was trained on, as far as that is plain."""
        return table

    def located(self, table: Table, source: Source, hints: ReadHints) -> Table:
        """Find any files that the table's cells name."""
        return table

    def in_rows(self, table: Table) -> Table:
        """Return the table with one example in each row."""
        return table

    def further_columns(self, frame: pd.DataFrame) -> list[str]:
        """Return the columns that it reads besides the texts and the targets."""
        return []

    def unusable(self, frame: pd.DataFrame, source: str, findings: Findings) -> dict[str, np.ndarray]:
        """Return masks of the rows that have no target, by the reason."""
        return {"with no label": is_blank(frame[self.label])} if self.label else {}

    def check_targets(self, frame: pd.DataFrame, source: str) -> None:  # noqa: B027 - optional
        """Refuse targets that are not of this task's kind."""

    def before_split(self, table: Table, rows: pd.DataFrame) -> Self:
        """Return the task as far as all of DATA's usable rows settle it."""
        return self

    def keys(self, frame: pd.DataFrame) -> Keys:
        """Say which rows are copies, and which belong together."""
        return Keys(self.inputs_of(frame), near=None if self.text[1:] else text_families)

    def inputs_of(self, frame: pd.DataFrame) -> list[str]:
        return ["\0".join(texts) for texts in zip(*(as_texts(frame[name]) for name in self.text), strict=True)]

    def described(self, train: pd.DataFrame, held: pd.DataFrame, options: FinetuneOptions, findings: Findings) -> Self:
        """Return the task as the training rows settle it, and note what the user should know of them."""
        return self

    @classmethod
    def load_processor(cls, name: str, trust_remote_code: bool) -> Any:
        """Return what turns its inputs into a model's, which for text is the tokenizer."""
        from nbtrain.models.tokenizers import load_tokenizer

        return load_tokenizer(name, trust_remote_code, **cls.tokenizer_settings)

    def length_limit(self, config: Any, processor: Any) -> int:
        from nbtrain.models.tokenizers import length_limit

        return length_limit(config, processor)

    def fitted_to_model(self, options: FinetuneOptions, limit: int, findings: Findings) -> Self:
        """Settle its lengths. `limit` is the most tokens that the model takes."""
        asked = options.block_size or options.max_length
        if asked and asked > limit:
            findings.warnings.append(
                f"{options.model} takes at most {limit:,} tokens, so that is used instead of {asked:,}."
            )
        return dataclasses.replace(self, max_length=min(asked or self.usual_length, limit))

    def read_inputs(self, source: Source, hints: ReadHints) -> tuple[pd.DataFrame, list[str]]:
        """Return what `predict` was given as a table, and the columns of it that the model reads."""
        table = self.input_table(source, hints)
        if not len(table.frame):
            return table.frame.reindex(columns=table.frame.columns.union(self.inputs)), self.inputs
        columns, known = self.input_columns(table.frame)
        table = align_table(table, columns, known, self.label, from_file=source.frame is None)
        return self.located(table, source, hints).as_written(columns), columns

    def read_prompts(self, source: Source, hints: ReadHints) -> tuple[pd.Index, list[Prompt | None]]:
        """Return the input's index, and the first text of each row that has one."""
        frame, columns = self.read_inputs(source, hints)
        column = frame[columns[0]]
        texts = iter(as_texts(column[~is_missing(column)]))
        return frame.index, [None if is_empty else next(texts) for is_empty in is_missing(column)]

    def reading_hints(self, hints: ReadHints) -> ReadHints:
        return hints

    def input_table(self, source: Source, hints: ReadHints) -> Table:
        return read_table(source, self.reading_hints(hints), known_columns=self.inputs)

    def input_columns(self, frame: pd.DataFrame) -> tuple[list[str], list[str]]:
        """Return the columns to read of an input, and those that one without a header is taken to have."""
        return self.inputs, self.columns or self.inputs

    # Showing it.

    def shown_targets(self, rows: pd.DataFrame) -> list[str]:
        column = rows[self.label]
        pairs = zip(self.labels.ids(column), column, strict=True)
        return [self.labels.names[number] if number >= 0 else str(cell) for number, cell in pairs]

    def examples(self, tokenizer: Any, rows: pd.DataFrame) -> list[Example]:
        """Return the rows as the model gets them."""
        given = self.as_read(tokenizer, [as_texts(rows[name]) for name in self.text])
        return list(map(with_target, given, self.shown_targets(rows)))

    def plain_examples(self, rows: pd.DataFrame) -> list[Example]:
        """Return the rows as far as they can be shown without a tokenizer."""
        given = map(" | ".join, zip(*self.plain_texts(rows), strict=True))
        return list(map(with_target, given, self.shown_targets(rows)))

    def plain_texts(self, rows: pd.DataFrame) -> list[list[str]]:
        return [[shortened(text, _PLAIN_CHARACTERS) for text in as_texts(rows[name])] for name in self.text]

    def shown_inputs(self, rows: pd.DataFrame, size: int) -> list[list[Any]]:
        """Return each row's inputs as texts of up to `size` characters."""
        texts = zip(*(as_texts(rows[name]) for name in self.text), strict=True)
        return [[shortened(text, size) for text in row] for row in texts]

    def thumbnails(self, rows: pd.DataFrame, side: int) -> list[str] | None:
        """Return each row's image as a data URI, if it reads images."""
        return None

    def as_read(self, tokenizer: Any, columns: list[list[str]]) -> list[str]:
        """Return each row's texts as far as their tokens cover them."""
        extra = {"return_offsets_mapping": True} if tokenizer.is_fast else {}
        texts, encoded = self.tokenized(tokenizer, pd.DataFrame(dict(enumerate(columns))), **extra)
        return [_as_read(tokenizer, encoded, row, [column[row] for column in texts]) for row in range(len(texts[0]))]

    def sequence_of(self, cells: Sequence[Any]) -> str:
        """Return the longest text that the model reads at once of a row with these cells."""
        return " ".join(map(str, cells))

    # Its tokens.

    def tokenized(self, tokenizer: Any, frame: pd.DataFrame, **settings: Any) -> tuple[list[list[str]], Any]:
        """Return the frame's texts, as far as they could matter, and the tokenizer's output."""
        keep_end = tokenizer.truncation_side == "left"
        texts = [
            [clipped(text, self.max_length, keep_end=keep_end) for text in as_texts(column)]
            for _, column in frame.items()
        ]
        return texts, tokenizer(
            *texts, truncation=True, max_length=self.max_length, return_attention_mask=False, **settings
        )

    def encode(self, tokenizer: Any, frame: pd.DataFrame) -> Encoded:
        texts, encoded = self.tokenized(tokenizer, frame)
        cut = np.zeros(len(frame), dtype=np.int32)
        if full := [row for row, ids in enumerate(encoded["input_ids"]) if len(ids) >= self.max_length]:
            whole = tokenizer(*([column[row] for row in full] for column in texts), verbose=False)["input_ids"]
            cut[full] = [len(ids) > self.max_length for ids in whole]
        return dict(encoded) | {"cut": cut}

    @property
    def encoding_key(self) -> Any:
        """Return what sets its cached tokens apart from another task's of the same texts."""
        return False

    # Scoring it.

    @property
    @abstractmethod
    def measures(self) -> Measures: ...

    @property
    def headline(self) -> str:
        """Return the metric that is set beside a baseline."""
        return self.metrics[0]

    @property
    def unit(self) -> str:
        return "row"

    def deciding_metrics(self, options: FinetuneOptions, train: pd.DataFrame | None) -> tuple[str, ...] | None:
        """Return what --best-by may name, the default first, or None if that depends on rows which are not read yet."""
        return self.metrics

    def tuned(self, tally: Tally) -> Self:
        """Return the task with what is fitted to held-out rows, such as a calibration or thresholds."""
        return self

    def tuned_outputs(self, tally: Tally) -> Tally:
        """Return the arrays that depend on what `tuned` fits. The measures read these where a tally has them."""
        return {}

    def cross_fitted(self, tally: Tally, rows: pd.DataFrame) -> Tally:
        """Add each row's tuned outputs as the other rows would tune them, so that no figure flatters its own fit."""
        if not (outputs := self.tuned_outputs(tally)):
            return tally
        folds = copy_numbers(self.keys(rows).inputs) % _CROSS_FITS
        outputs = {name: values.copy() for name, values in outputs.items()}
        for fold in np.unique(folds) if folds.any() else ():
            own, others = (
                {name: values[side] for name, values in tally.items()} for side in (folds == fold, folds != fold)
            )
            for name, values in self.tuned(others).tuned_outputs(own).items():
                outputs[name][folds == fold] = values
        return tally | outputs

    def result_tables(self, tally: Tally, context: Context, units: np.ndarray | None) -> list[dict[str, Any]]:
        """Return the tables about the finished model, and store any that a run offers."""
        return []

    def unseen_rows(self, evaluation: Evaluation) -> int:
        """Count the rows whose labels training never showed."""
        return 0

    # Handing it over.

    def trial(self, rows: pd.DataFrame, most: int | None, longest: int) -> Trial:
        """Return what a run and its export are both asked. `longest` is the most tokens that the model takes."""
        rows = rows[~np.any([is_missing(rows[name]) for name in self.text], axis=0)]
        rows = sampled(rows, most or (GENERATED_ROWS if self.writes else CHECKED_ROWS))
        cells = list(map(list, zip(*self.trial_texts(rows), strict=True)))
        words = min(max(self.max_length, longest), max(self.max_length, _MOST_OVERLONG_WORDS)) + 20
        longer = [[*row[:-1], _lengthened(row[-1], words)] for row in cells[:1]]
        inputs, overlong = ([row if len(row) > 1 else row[0] for row in part] for part in (cells, longer))
        return Trial(inputs, rows, overlong)

    def trial_texts(self, rows: pd.DataFrame) -> list[list[str]]:
        return [as_texts(rows[name]) for name in self.text]

    def asked(self, inputs: list[Any]) -> pd.DataFrame:
        """Return a trial's inputs as the rows that `predict` takes."""
        rows = [row if isinstance(row, list) else [row] for row in inputs]
        return pd.DataFrame(rows, columns=self.text[: len(rows[0])], dtype=object)

    def card_answers(self, results: pd.DataFrame) -> list[Any]:
        """Return predictions in the form that the card's code gives them."""
        return results["prediction"].tolist()

    @property
    def snippet(self) -> str:
        """Return the name of the file with its card's code."""
        return self.name

    def blanks(self, export: Path) -> dict[str, Any]:
        """Return what its snippet needs to know of it."""
        reads = {"GIVES_LOGITS": format_of(export) == "onnx", "OF_TEXTS": True, "OF_ROWS": False, "OF_PHOTOS": False}
        sizes = {"MAX_LENGTH": self.max_length, "TAKES_PAIRS": len(self.text) > 1}
        return reads | sizes | {"LABEL_NAMES": self.labels.names}

    def card_packages(self, format: str) -> tuple[str, ...]:
        return ("onnxruntime", "tokenizers") if format == "onnx" else packages_of(format)

    @property
    def card_example(self) -> Any:
        text = "The soup was hot, and it came quickly."
        return [text, *["It was good."] * (len(self.text) - 1)] if self.text[1:] else text

    def card_notes(self, format: str) -> str:
        return ""

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Return the task of the model in this folder, if it is of this class."""
        notes = read_notes(folder, "finetune")
        if not notes or notes["task"] != cls.name:
            return None
        own = {item.name: notes[item.name] for item in dataclasses.fields(cls) if item.name in notes}
        return cls(**own | {"classes": from_json(notes["classes"])})

    def save(self, folder: Path) -> None:
        fields = {item.name: getattr(self, item.name) for item in dataclasses.fields(self)}
        write_notes(folder, "finetune", {"task": self.name} | fields | {"classes": to_json(self.classes)})


def has_head(config: Any, *endings: str) -> bool:
    return any(architecture.endswith(endings) for architecture in config.architectures or ())


def label_names(config: Any) -> list[Any]:
    return [config.id2label[number] for number in range(config.num_labels)]


def scripts_of(texts: pd.Series) -> tuple[float, float]:
    """Return the shares of the letters that are not ASCII, and that are Chinese."""
    letters = [
        character
        for text in as_texts(spread(texts).iloc[:300])
        for character in unicodedata.normalize("NFC", text[:200])
        if character.isalpha()
    ]
    foreign = sum(not character.isascii() for character in letters) / max(len(letters), 1)
    chinese = sum("\u4e00" <= character <= "\u9fff" for character in letters) / max(len(letters), 1)
    return foreign, chinese


def _lengthened(text: str, words: int) -> str:
    return " ".join([text] * math.ceil(words / max(len(text.split()), len(text) // 8, 1)))


def _as_read(tokenizer: Any, encoded: Any, row: int, texts: list[str]) -> str:
    """Return the characters that the tokens cover, since decoding would space out punctuation."""
    ids = encoded["input_ids"][row]
    if not tokenizer.is_fast:
        return str(tokenizer.decode(ids))
    pieces = []
    for column, run in groupby(range(len(ids)), key=encoded.sequence_ids(row).__getitem__):
        places = list(run)
        if column is None:
            pieces += tokenizer.convert_ids_to_tokens([ids[place] for place in places])
        else:
            offsets = encoded["offset_mapping"][row]
            pieces.append(texts[column][offsets[places[0]][0] : offsets[places[-1]][1]])
    unknown = ids.count(tokenizer.unk_token_id) if tokenizer.unk_token_id != tokenizer.eos_token_id else 0
    return " ".join(pieces) + (f" ({counted(unknown, 'unknown token')})" if unknown else "")
