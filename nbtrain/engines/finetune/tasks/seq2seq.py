"""--task seq2seq: a text, and the target that a model learns to write from it. Evaluation may have several targets."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, UnknownLayout, listing
from nbtrain.core.files import read_json
from nbtrain.data.columns import Table, column_names, match_column, named_as, quoted
from nbtrain.data.findings import Example, Findings, histogram
from nbtrain.data.limits import clipped
from nbtrain.data.values import as_texts, is_nested, is_several
from nbtrain.engines.base import with_target
from nbtrain.engines.finetune.columns import TEXT_NAMES, Reading, gathered, holds_texts, is_varied, may_be_label
from nbtrain.engines.finetune.tasks.base import KNOWN_HEADS, Task, has_head
from nbtrain.engines.finetune.tasks.multilabel import holds_sets
from nbtrain.training.evaluation import TOKEN_LOSS, Measures, mean_of

if TYPE_CHECKING:
    from nbtrain.engines.finetune.options import FinetuneOptions

_SOURCES = ("source", "source_text", "src", "input", "input_text", "article", "document", "dialogue", *TEXT_NAMES)
_TARGETS = ("summary", "highlights", "target", "target_text", "tgt", "correction", "translation")
_WRITTEN = ("summary", "highlights", "target_text", "correction", "translation")
"""These names say that the column is written text, even where its values repeat."""
_REPLIES = ("output", "output_text", "completion", "response", "answer", "label", "title", "headline", "abstract")
_WRITERS = ("t5", "bart", "pegasus", "marian", "opus-mt", "m2m", "nllb")


@dataclass(frozen=True, kw_only=True)
class Seq2Seq(Task):
    name, head = "seq2seq", "nbtrain.engines.finetune.heads.seq2seq:Seq2SeqHead"
    architecture, model_kind, hub_task = "ForSeq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", None
    wanted = (("source", "text"), ("target", "text"))
    metrics = ("rouge_l", "rouge_1", "rouge_2", "exact_match", "loss")
    own_options = (*Task.own_options, "max_target_length", "num_beams", "prefix")
    models, chinese_model = ("google/flan-t5-small", "google/mt5-small"), None
    formats, packages = ("transformers", "adapter"), ("rouge_score",)
    most_texts, batch_size, uses_pipeline = 100, 8, False
    predicts_tokens = writes = True

    prefix: str = ""
    target_length: int = 128
    num_beams: int | None = None
    """None leaves a model from elsewhere its own way of decoding."""

    @classmethod
    def claims_table(cls, reading: Reading) -> bool:
        table, free, writes = reading.table, reading.free, writes_targets(reading.options.model)
        if not reading.label:
            _ask_about_numbered_targets(table, reading.text, free)
        found = _target_columns(table, reading.text, reading.label, free, sure=reading.is_sure, writes=writes)
        return found is not None and reading.take(*found)

    @classmethod
    def of_foreign(cls, name: str, config: Any) -> Self | None:
        from transformers import AutoModelForSeq2SeqLM

        writes = not has_head(config, *KNOWN_HEADS) and type(config) in AutoModelForSeq2SeqLM._model_mapping
        return cls(text=["text"], label="target") if writes else None

    @classmethod
    def shaped(cls, table: Table, text: list[str] | None, label: str | None) -> Table:
        return _with_numbered_targets(table, label) if label else table

    @classmethod
    def of(cls, options: FinetuneOptions, table: Table) -> Self:
        return dataclasses.replace(super().of(options, table), prefix=options.prefix or "")

    @property
    def text_targets(self) -> list[str]:
        return self.targets

    def described(self, train: pd.DataFrame, held: pd.DataFrame, options: FinetuneOptions, findings: Findings) -> Self:
        references = references_of(train[self.label])
        if len({texts[0] for texts in references}) < 2:
            raise InputError(
                f"Every training row has the same {self.label}, so there is nothing to learn. Check --label."
            )
        if any(len(texts) > 1 for texts in references):
            findings.notes.append(
                f"A list in {self.label} is read as several right targets: "
                "the first is learned, and the closest is scored."
            )
        findings.tables["Targets"] = histogram(np.array([len(texts[0]) for texts in references]), "characters")
        return self

    def fitted_to_model(self, options: FinetuneOptions, limit: int, findings: Findings) -> Self:
        most = min(options.max_target_length or self.target_length, limit - 1)
        task = super().fitted_to_model(options, limit, findings)
        return dataclasses.replace(task, target_length=most, num_beams=options.num_beams or 1)

    def sources(self, frame: pd.DataFrame) -> list[str]:
        """Return the texts that the model reads. Several columns go in one, each after its name."""
        columns = [as_texts(frame[name]) for name in self.text]
        if len(columns) > 1:
            columns = [[f"{name}: {text}" for text in column] for name, column in zip(self.text, columns, strict=True)]
        return [self.prefix + "\n".join(parts) for parts in zip(*columns, strict=True)]

    def encode_targets(self, tokenizer: Any, targets: list[str]) -> tuple[list[list[int]], int]:
        """Return their ids, and how many were cut. Those did not end there, so they get no end mark."""
        most = self.target_length
        texts = [clipped(text, most + 1) for text in targets]
        whole = tokenizer(text_target=texts, return_attention_mask=False, verbose=False)["input_ids"] if texts else []
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        ended = [ids if tokenizer.eos_token_id in ids[-2:] else ids + end for ids in whole]
        return [ids[:most] for ids in ended], sum(len(ids) > most for ids in ended)

    def shown_targets(self, rows: pd.DataFrame) -> list[str]:
        return [texts[0] for texts in references_of(rows[self.label])]

    def examples(self, tokenizer: Any, rows: pd.DataFrame) -> list[Example]:
        ids = self.encode_targets(tokenizer, self.shown_targets(rows))[0]
        targets = [tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in ids]
        return list(map(with_target, self.as_read(tokenizer, [self.sources(rows)]), targets))

    @property
    def measures(self) -> Measures:
        return {name: mean_of(name) for name in self.metrics[:-1]} | {"loss": TOKEN_LOSS}

    def blanks(self, export: Path) -> dict[str, Any]:
        own = {"COLUMNS": self.text, "PREFIX": self.prefix, "HAS_PREFIX": bool(self.prefix)}
        return super().blanks(export) | own


def references_of(column: pd.Series) -> list[list[str]]:
    """Return each row's right targets, of which training learns the first."""
    if column.dtype == object and any(map(is_nested, column)):
        as_texts(column)  # Refuses them.
    return [[str(text) for text in cell] if is_several(cell) else [str(cell)] for cell in column.tolist()]


def writes_targets(model: str | None) -> bool:
    config = read_json(Path(model) / "config.json", {}) if model else {}
    return bool(config.get("is_encoder_decoder") or any(name in Path(model or "").name.lower() for name in _WRITERS))


def _numbered_targets(frame: pd.DataFrame, label: str) -> list[str]:
    """Test sets give their references as summary1, summary2 and so on."""
    numbered = [name for name in frame.columns if re.fullmatch(rf"(?i){re.escape(label)}[\W_]?\d+", name)]
    return [] if match_column(frame, label) else numbered


def _with_numbered_targets(table: Table, label: str) -> Table:
    if not (numbered := _numbered_targets(table.frame, label)):
        return table
    table.declared.note(f"{table.name}: each row is scored against the closest of {', '.join(numbered)}.")
    return gathered(table, numbered, label)


def _ask_about_numbered_targets(table: Table, text: list[str] | None, free: list[str]) -> None:
    for stem in (*_TARGETS, "reference"):
        numbered = _numbered_targets(table.frame[free], stem)
        if numbered[1:] and table.texts(numbered) == numbered:
            source = text or named_as(free, _SOURCES)[:1] or ["COLUMN"]
            raise InputError(
                f"Are {listing(numbered)} in {table.name} several right targets for each row? If so, add --task "
                f"seq2seq --text {quoted(*source)} --label {stem}. If not, give --label, or --task lm."
            )


def _holds_labels(table: Table, name: str) -> bool:
    return holds_sets(table.frame[name]) and table.frame[name].dtype != object


def _target_columns(
    table: Table, text: list[str] | None, label: str | None, free: list[str], *, sure: bool, writes: bool
) -> tuple[list[str], str] | None:
    frame, names = table.frame, _TARGETS + _REPLIES * (sure or writes)
    prose = [name for name in free if holds_texts(table, name)]
    target = label or next((name for name in named_as(free, names) if sure or name in prose), None)
    if not target and sure and len(prose) == (1 if text else 2) and (text or named_as(prose, _SOURCES)):
        target = next(name for name in prose if text or name != named_as(prose, _SOURCES)[0])
    # A short summary beside a review and its stars is no target.
    is_labelled = not label and bool(
        named_as(free, ("label", "labels", "score", "rating", "stars", "sentiment"))
        or (not writes and any(may_be_label(frame[name]) for name in free if name != target))
    )
    share = 0.1 if target and named_as([target], _WRITTEN) else 0.5
    if not sure and (not target or is_labelled or not is_varied(table, target, share) or _holds_labels(table, target)):
        return None
    others = [name for name in prose if name != target] or [name for name in free if name != target and sure]
    text = text or (others if len(others) == 1 else named_as(others, _SOURCES)[:1])
    if text and target:
        return text, target
    if not sure and not others:
        return None
    first, second, *_ = (*map(quoted, [*text, *others, *filter(None, [target])]), "COLUMN", "COLUMN")
    raise UnknownLayout(
        f"Which column of {table.name} is the text, and which its target? Say so, as in --text {first} --label "
        f"{quoted(target) if target else second}. Its columns: {listing(column_names(table), 20)}."
    )
