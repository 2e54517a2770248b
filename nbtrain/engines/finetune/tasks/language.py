"""--task lm and mlm: language models, whose rows are the blocks of a corpus, or its lines."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json
from nbtrain.core.text import shortened
from nbtrain.data.columns import Table
from nbtrain.data.corpus import corpus_hints, documents
from nbtrain.data.findings import EXAMPLES, Example, Findings
from nbtrain.data.formats.plain_text import files_of_classes, passages_of
from nbtrain.data.limits import clipped
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import SplitSettings
from nbtrain.data.values import as_texts, is_missing
from nbtrain.engines.base import decoded
from nbtrain.engines.finetune.columns import Reading
from nbtrain.engines.finetune.tasks.base import KNOWN_HEADS, Task, has_head
from nbtrain.export.exporter import (
    GENERATED_ROWS,
    GREEDY,
    Trial,
    sampled,
)
from nbtrain.export.usage import generation_defaults
from nbtrain.training.evaluation import TOKEN_MEASURES, Measures
from nbtrain.training.tokens import Blocks, Encoded, Rows, Tokens

if TYPE_CHECKING:
    from nbtrain.engines.finetune.options import FinetuneOptions

_LONGEST_CALL = 1_000_000
"""A longer document is tokenised in passages of about this many characters."""
_PLAIN_CHARACTERS, _PROMPT_CHARACTERS, _SCORED_CHARACTERS = 2000, 40, 160


@dataclass(frozen=True, kw_only=True)
class Language(Task):
    wanted = (("text", "text"),)
    metrics = ("perplexity", "accuracy", "loss")
    own_options: ClassVar[tuple[str, ...]] = ("block_size", "line_by_line", "prompts")
    batch_size, usual_length = 8, 256
    streams = predicts_tokens = True

    line_by_line: bool = False

    @staticmethod
    def is_asked_for(options: FinetuneOptions) -> bool:
        """Say whether the flags leave no doubt that the data is a corpus."""
        return not options.label and any(getattr(options, name) for name in MaskedLanguage.own_options)

    @classmethod
    def claims_table(cls, reading: Reading) -> bool:
        return cls.is_asked_for(reading.options) and cls.suits(reading)

    @classmethod
    def needs_label(cls, text: list[str]) -> bool:
        return False

    @classmethod
    def of(cls, options: FinetuneOptions, table: Table | None = None) -> Self:
        assert options.text
        return cls(text=options.text, line_by_line=options.line_by_line)

    def documents(
        self, source: Source, hints: ReadHints, findings: Findings, split: SplitSettings | None = None
    ) -> Iterator[pd.DataFrame]:
        return documents(source, self.text[0], hints, line_by_line=self.line_by_line, findings=findings, split=split)

    def read_whole(self, source: Source, hints: ReadHints) -> pd.DataFrame:
        if not (chunks := list(self.documents(source, hints, Findings()))):
            raise InputError(f"{source.name} is empty.")
        return pd.concat(chunks)

    def check_corpus(self, options: FinetuneOptions, findings: Findings, thorough: bool) -> None:
        if self.continues_text and f"--task {self.name}" in findings.choices and files_of_classes(options.data.paths):
            findings.warnings.append(
                "The files are read as one corpus. If their folders are classes, add --task classify."
            )
        for source in (options.data, options.eval, options.test):
            if isinstance(source, Source):
                chunks = self.documents(source, options.read_hints, findings)
                if next(chunks, None) is None:
                    raise InputError(f"{source.name} is empty.")
                if thorough:
                    deque(chunks, maxlen=0)

    def first_rows(self, options: FinetuneOptions) -> pd.DataFrame:
        """Return enough documents to fill the blocks that are shown."""
        chunk = next(self.documents(options.data, options.read_hints, Findings()))
        tokens = (EXAMPLES + 1) * (options.block_size or options.max_length or self.usual_length)
        chunk = chunk.assign(text=[clipped(text, tokens) for text in chunk["text"]])
        enough = chunk["text"].str.len().cumsum().shift(fill_value=0) < 10 * tokens
        return chunk[:EXAMPLES] if self.line_by_line else chunk[enough]

    def reading_hints(self, hints: ReadHints) -> ReadHints:
        return corpus_hints(hints, self.text[0])

    def encode_documents(self, tokenizer: Any, chunk: pd.DataFrame) -> Encoded:
        def tokenize(texts: list[str]) -> list[list[int]]:
            return list(
                tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
            )

        texts = [clipped(text, self.max_length) if self.line_by_line else text for text in chunk["text"].tolist()]
        rows = tokenize([text if len(text) <= 2 * _LONGEST_CALL else "" for text in texts])
        for ids, text in zip(rows, texts, strict=True):
            for passage in passages_of(text, _LONGEST_CALL // 4) if len(text) > 2 * _LONGEST_CALL else ():
                ids += tokenize([passage])[0]
        end = next(([token] for token in (tokenizer.eos_token_id, tokenizer.sep_token_id) if token is not None), [])
        if not self.line_by_line:
            return {"input_ids": [ids + end if ends else ids for ids, ends in zip(rows, chunk["ends"], strict=True)]}
        before, after = _wrapping(tokenizer)
        # A line that was cut did not end there, so it gets no end-of-text token.
        rows, room = [before + ids + ([] if after else end) for ids in rows], self.max_length - len(after)
        return {
            "input_ids": [ids[:room] + after for ids in rows],
            "cut": np.array([len(ids) > room for ids in rows], np.int32),
        }

    def corpus_rows(self, tokenizer: Any, documents: Rows) -> Rows:
        return documents if self.line_by_line else Blocks(documents, self.max_length, *_wrapping(tokenizer))

    def rows_of(self, tokenizer: Any, chunk: pd.DataFrame) -> Rows:
        return self.corpus_rows(tokenizer, Tokens.of(self.encode_documents(tokenizer, chunk)))

    def untrained_tokens(self, tokenizer: Any) -> Collection[int]:
        return ()

    def examples(self, tokenizer: Any, rows: pd.DataFrame) -> list[Example]:
        blocks, untrained = self.rows_of(tokenizer, rows), self.untrained_tokens(tokenizer)
        shown = [blocks.row(row).tolist() for row in range(min(len(blocks.lengths), EXAMPLES))]
        return [decoded(tokenizer, ids, [token not in untrained for token in ids]) for ids in shown]

    def plain_examples(self, rows: pd.DataFrame) -> list[Example]:
        return [[(shortened(text, _PLAIN_CHARACTERS), True)] for text in rows["text"][:EXAMPLES]]

    @property
    def measures(self) -> Measures:
        return TOKEN_MEASURES

    @property
    def unit(self) -> str:
        return "row" if self.line_by_line else "block"

    def trial(self, rows: pd.DataFrame, most: int | None, longest: int) -> Trial:
        """Ask for the starts of the evaluation blocks, which are enough, and quick in any runtime."""
        name = self.text[0]
        column = rows[name if name in rows else "text"]
        chosen = sampled(column[~is_missing(column)].to_frame(), most or GENERATED_ROWS).iloc[:, 0]
        texts = [text.strip() for text in as_texts(chosen)]
        prompts = [_start_of(text, min(_PROMPT_CHARACTERS, self.max_length)) for text in texts]
        return Trial(prompts, pd.DataFrame({name: [_start_of(text, _SCORED_CHARACTERS) for text in texts]}))


@dataclass(frozen=True, kw_only=True)
class CausalLanguage(Language):
    name, head = "lm", "nbtrain.engines.finetune.heads.language:CausalHead"
    architecture, model_kind, hub_task = "ForCausalLM", "CAUSAL_LM", "text-generation"
    models, chinese_model = ("distilbert/distilgpt2", "Qwen/Qwen2.5-0.5B"), None
    formats = ("transformers", "adapter", "gguf")
    own_options = (*Language.own_options, "replay")
    continues_text = writes = True

    @classmethod
    def suits(cls, reading: Reading) -> bool:
        return not reading.label

    @classmethod
    def of_foreign(cls, name: str, config: Any) -> Self | None:
        return cls(text=["text"], label="label") if has_head(config, cls.architecture, "LMHeadModel") else None

    def trial(self, rows: pd.DataFrame, most: int | None, longest: int) -> Trial:
        return dataclasses.replace(super().trial(rows, most, longest), decoding=GREEDY)

    def blanks(self, export: Path) -> dict[str, Any]:
        return {"GIVES_LOGITS": False, "USUAL_SETTINGS": generation_defaults(export)}

    @property
    def card_example(self) -> Any:
        return "Once upon a time"


@dataclass(frozen=True, kw_only=True)
class MaskedLanguage(Language):
    name, head = "mlm", "nbtrain.engines.finetune.heads.language:MaskedHead"
    architecture, model_kind, hub_task = "ForMaskedLM", "MASKED_LM", "fill-mask"
    own_options = (*Language.own_options, "mlm_probability")
    formats = ("transformers", "adapter")

    mlm_probability: float = 0.15

    @classmethod
    def suits(cls, reading: Reading) -> bool:
        model = reading.options.model or ""
        family = read_json(Path(model) / "config.json", {}).get("model_type", Path(model).name) if model else ""
        return not reading.label and bool(reading.options.mlm_probability or "bert" in family.lower())

    @classmethod
    def of_foreign(cls, name: str, config: Any) -> Self | None:
        """Take any encoder without a head too, since that was pretrained so."""
        from transformers import AutoModelForMaskedLM

        is_bare = not has_head(config, *KNOWN_HEADS) and not getattr(config, "is_encoder_decoder", False)
        fills = has_head(config, cls.architecture) or (is_bare and type(config) in AutoModelForMaskedLM._model_mapping)
        return cls(text=["text"], label="label") if fills else None

    @classmethod
    def of(cls, options: FinetuneOptions, table: Table | None = None) -> Self:
        task = super().of(options, table)
        return dataclasses.replace(task, mlm_probability=options.mlm_probability or task.mlm_probability)

    def untrained_tokens(self, tokenizer: Any) -> Collection[int]:
        return set(tokenizer.all_special_ids)

    def trial(self, rows: pd.DataFrame, most: int | None, longest: int) -> Trial:
        trial = super().trial(rows, most, longest)
        return dataclasses.replace(trial, inputs=[f"{prompt} [MASK]" for prompt in trial.inputs])

    def card_answers(self, results: pd.DataFrame) -> list[Any]:
        return [fills[0][0]["token"] for fills in results["fills"]]

    @property
    def card_example(self) -> Any:
        return "The weather today is [MASK]."


def _wrapping(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the special tokens that the tokenizer puts before and after a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    plain = [position for position, special in enumerate(encoded["special_tokens_mask"]) if not special]
    return encoded["input_ids"][: plain[0]], encoded["input_ids"][plain[-1] + 1 :]


def _start_of(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most].rpartition(" ")[0].strip() or text[:most]
