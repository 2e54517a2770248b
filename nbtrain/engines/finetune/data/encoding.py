"""Rows and documents as token ids. It needs a tokenizer and no torch, so `--check` shows what training gets."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.findings import Findings
from nbtrain.data.formats.plain_text import passages_of
from nbtrain.data.limits import clipped
from nbtrain.data.values import as_texts
from nbtrain.engines.finetune.data import sentence_files
from nbtrain.engines.finetune.data.entities import as_words
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.training.tokens import Blocks, Encoded, Rows

_USUAL_LENGTHS = {"qa": 384}
_LONGEST_CALL = 1_000_000
"""A longer document is tokenised in passages of about this many characters."""


def tokenizer_settings(task: str) -> dict[str, Any]:
    return {"add_prefix_space": True} if task == "ner" else {}


def new_spec(options: FinetuneOptions, spec: Spec | None, limit: int, findings: Findings) -> Spec:
    """`spec` is what labelled data has settled, and `limit` the most tokens that the model takes."""
    assert options.task and options.text
    asked = options.block_size or options.max_length
    if asked and asked > limit:
        findings.warnings.append(
            f"{options.model} takes at most {limit:,} tokens, so that is used instead of {asked:,}."
        )
    if spec:
        spec = dataclasses.replace(spec, max_length=min(asked or _USUAL_LENGTHS.get(spec.task, 512), limit))
        if spec.task == "embed":
            return sentence_files.with_prompts(spec, str(options.model), options.prefix, options.passage_prefix)
        if spec.task == "seq2seq":
            most = min(options.max_target_length or spec.target_length, limit - 1)
            return dataclasses.replace(spec, target_length=most, num_beams=options.num_beams or 1)
        return spec if options.stride is None else dataclasses.replace(spec, stride=options.stride)
    return Spec(
        options.task,
        options.text,
        max_length=min(asked or 256, limit),
        line_by_line=options.line_by_line,
        mlm_probability=options.mlm_probability or 0.15,
    )


def tokenize_texts(tokenizer: Any, spec: Spec, frame: pd.DataFrame, **settings: Any) -> tuple[list[list[str]], Any]:
    """The texts of the frame's one or two columns, as far as they could matter, and the tokenizer's output."""
    keep_end = tokenizer.truncation_side == "left"
    texts = [
        [clipped(text, spec.max_length, keep_end=keep_end) for text in as_texts(column)] for _, column in frame.items()
    ]
    return texts, tokenizer(
        *texts, truncation=True, max_length=spec.max_length, return_attention_mask=False, **settings
    )


def encode_texts(tokenizer: Any, spec: Spec, frame: pd.DataFrame) -> Encoded:
    texts, encoded = tokenize_texts(tokenizer, spec, frame)
    cut = np.zeros(len(frame), dtype=np.int32)
    if full := [row for row, ids in enumerate(encoded["input_ids"]) if len(ids) >= spec.max_length]:
        whole = tokenizer(*([column[row] for row in full] for column in texts), verbose=False)["input_ids"]
        cut[full] = [len(ids) > spec.max_length for ids in whole]
    return dict(encoded) | {"cut": cut}


def encode_words(tokenizer: Any, spec: Spec, frame: pd.DataFrame) -> Encoded:
    """`begins_word` is the word that each token begins, or -1."""
    if not tokenizer.is_fast:
        raise InputError(
            "--task ner needs a tokenizer that tracks words, and this one does not. Choose another --model."
        )
    rows = [as_words(value) for value in frame[spec.text[0]]]
    encoded = tokenizer(
        [[clipped(word, spec.max_length) for word in row[: 2 * spec.max_length]] for row in rows],
        is_split_into_words=True,
        truncation=True,
        max_length=spec.max_length,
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
    cut = [len(ids) >= spec.max_length and max(ids) + 1 < len(row) for ids, row in zip(begins, rows, strict=True)]
    return {**encoded, "begins_word": begins, "cut": np.array(cut, dtype=np.int32)}


def encode_documents(tokenizer: Any, spec: Spec, chunk: pd.DataFrame) -> Encoded:
    def tokenize(texts: list[str]) -> list[list[int]]:
        return list(tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"])

    texts = [clipped(text, spec.max_length) if spec.line_by_line else text for text in chunk["text"].tolist()]
    rows = tokenize([text if len(text) <= 2 * _LONGEST_CALL else "" for text in texts])
    for ids, text in zip(rows, texts, strict=True):
        for passage in passages_of(text, _LONGEST_CALL // 4) if len(text) > 2 * _LONGEST_CALL else ():
            ids += tokenize([passage])[0]
    end = next(([token] for token in (tokenizer.eos_token_id, tokenizer.sep_token_id) if token is not None), [])
    if not spec.line_by_line:
        return {"input_ids": [ids + end if ends else ids for ids, ends in zip(rows, chunk["ends"], strict=True)]}
    before, after = _wrapping(tokenizer)
    # A line that was cut did not end there, so it gets no end-of-text token.
    rows, room = [before + ids + ([] if after else end) for ids in rows], spec.max_length - len(after)
    return {
        "input_ids": [ids[:room] + after for ids in rows],
        "cut": np.array([len(ids) > room for ids in rows], np.int32),
    }


def corpus_rows(tokenizer: Any, spec: Spec, documents: Rows) -> Rows:
    return documents if spec.line_by_line else Blocks(documents, spec.max_length, *_wrapping(tokenizer))


def _wrapping(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    plain = [position for position, special in enumerate(encoded["special_tokens_mask"]) if not special]
    return encoded["input_ids"][: plain[0]], encoded["input_ids"][plain[-1] + 1 :]
