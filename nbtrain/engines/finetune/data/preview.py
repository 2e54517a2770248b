"""The first records as the model gets them, for `--check` and the Data tab."""

import dataclasses
import heapq
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import counted
from nbtrain.core.text import shortened
from nbtrain.data.corpus import documents
from nbtrain.data.findings import EXAMPLES, Example, Findings
from nbtrain.data.limits import clipped
from nbtrain.data.sources import Source
from nbtrain.data.values import as_texts
from nbtrain.engines.examples import NO_METRIC, decoded, with_target, with_tokenizer
from nbtrain.engines.finetune.data import encoding
from nbtrain.engines.finetune.data.entities import UNTAGGED, as_words
from nbtrain.engines.finetune.data.label_sets import label_matrix, label_sets
from nbtrain.engines.finetune.data.questions import START, answer_tokens, answers_of, encode_windows
from nbtrain.engines.finetune.data.references import encode_targets, references_of, sources_of
from nbtrain.engines.finetune.data.rows import Split
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.engines.finetune.data.targets import numbers_of
from nbtrain.engines.finetune.options import CORPUS_TASKS, FinetuneOptions
from nbtrain.models import revisions
from nbtrain.training.tokens import Tokens

_PLAIN_CHARACTERS = 2000
_LONGEST_ROWS, _LONGEST_CHARACTERS = 16, 1_000_000


def first_rows(options: FinetuneOptions, split: Split | None) -> pd.DataFrame:
    """Of a corpus, enough documents to fill the blocks that are shown."""
    assert options.text
    if split:
        return split.first[[name for name in split.first if name in (*split.spec.text, *split.spec.targets, START)]]
    chunk = next(
        documents(
            options.data, options.text[0], options.read_hints, line_by_line=options.line_by_line, findings=Findings()
        )
    )
    tokens = (EXAMPLES + 1) * (options.block_size or options.max_length or 256)
    chunk = chunk.assign(text=[clipped(text, tokens) for text in chunk["text"]])
    enough = chunk["text"].str.len().cumsum().shift(fill_value=0) < 10 * tokens
    return chunk[:EXAMPLES] if options.line_by_line else chunk[enough]


def examples_of(tokenizer: Any, spec: Spec, rows: pd.DataFrame) -> list[Example]:
    if spec.task in CORPUS_TASKS:
        blocks = encoding.corpus_rows(tokenizer, spec, Tokens.of(encoding.encode_documents(tokenizer, spec, rows)))
        shown = [blocks.row(row).tolist() for row in range(min(len(blocks.lengths), EXAMPLES))]
        unmasked = tokenizer.all_special_ids if spec.task == "mlm" else ()
        return [decoded(tokenizer, ids, [token not in unmasked for token in ids]) for ids in shown]
    if spec.task == "ner":
        begins = encoding.encode_words(tokenizer, spec, rows)["begins_word"]
        return _tagged(spec, rows, [[word for word in row if word >= 0] for row in begins])
    if spec.task == "qa":
        return _first_windows(tokenizer, spec, rows)
    if spec.task == "embed":
        sides = (
            _all_as_read(tokenizer, spec, [[spec.prefix_of(side) + text for text in as_texts(rows[name])]])
            for side, name in enumerate(spec.text)
        )
        return _matched(spec, rows, list(sides))
    if spec.task == "seq2seq":
        ids = encode_targets(tokenizer, spec, _targets(spec, rows))[0]
        targets = [tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in ids]
        return list(map(with_target, _all_as_read(tokenizer, spec, [sources_of(rows, spec)]), targets))
    given = _all_as_read(tokenizer, spec, [as_texts(rows[name]) for name in spec.text])
    return list(map(with_target, given, _targets(spec, rows)))


def _all_as_read(tokenizer: Any, spec: Spec, columns: list[list[str]]) -> list[str]:
    extra = {"return_offsets_mapping": True} if tokenizer.is_fast else {}
    texts, encoded = encoding.tokenize_texts(tokenizer, spec, pd.DataFrame(dict(enumerate(columns))), **extra)
    return [_as_read(tokenizer, encoded, row, [column[row] for column in texts]) for row in range(len(texts[0]))]


def _first_windows(tokenizer: Any, spec: Spec, rows: pd.DataFrame) -> list[Example]:
    """For each question, the first window that holds its answer."""
    examples = []
    for row, (answers, target) in enumerate(zip(answers_of(rows, spec), _targets(spec, rows), strict=True)):
        windows = Tokens.of(encode_windows(tokenizer, spec, rows.iloc[[row]]))
        offsets = [(windows.row(one, "starts"), windows.row(one, "ends")) for one in range(len(windows.lengths))]
        window = next((one for one, places in enumerate(offsets) if answer_tokens(answers, *places)), 0)
        (starts, ends), ids = offsets[window], windows.row(window).tolist()
        inside = np.flatnonzero(starts >= 0)
        context = as_texts(rows[spec.text[1]])[row][starts[inside[0]] : ends[inside[-1]]] if len(inside) else ""
        around = (ids[: inside[0]], ids[inside[-1] + 1 :]) if len(inside) else (ids, [])
        which = f" (window {window + 1} of {len(offsets)})" if len(offsets) > 1 else ""
        examples.append(with_target(f" {context} ".join(map(tokenizer.decode, around)) + which, target))
    return examples


def _matched(spec: Spec, rows: pd.DataFrame, sides: list[list[str]]) -> list[Example]:
    if spec.label:
        return list(map(with_target, map(" | ".join, zip(*sides, strict=True)), _targets(spec, rows)))
    return [
        with_target(query, positive) + [(f", and not {text}", False) for text in negative]
        for query, positive, *negative in zip(*sides, strict=True)
    ]


def pending_examples(options: FinetuneOptions, split: Split | None) -> Any:
    assert options.model
    rows, spec = first_rows(options, split), split.spec if split else None
    if spec is None:
        plain = [[(shortened(text, _PLAIN_CHARACTERS), True)] for text in rows["text"][:EXAMPLES]]
    elif spec.task == "ner":
        plain = _tagged(spec, rows, [list(range(len(as_words(words))))[:512] for words in rows[spec.text[0]]])
    elif spec.task == "embed":
        sides = [[shortened(text, _PLAIN_CHARACTERS) for text in as_texts(rows[name])] for name in spec.text]
        plain = _matched(spec, rows, sides)
    else:
        texts = zip(*(as_texts(rows[name]) for name in spec.text), strict=True)
        given = [" | ".join(shortened(text, _PLAIN_CHARACTERS) for text in row) for row in texts]
        plain = list(map(with_target, given, _targets(spec, rows)))
    light = dataclasses.replace(options, data=Source(options.data.name), eval=None, test=None, loss=None, **NO_METRIC)
    arguments = (light, spec, Source("the first rows", frame=rows), _longest_texts(split) if split else [])
    return partial(with_tokenizer, f"{__name__}:load_and_show", options.tokenizer or options.model, arguments, plain)


def load_and_show(options: FinetuneOptions, spec: Spec | None, first: Source, longest: list[str]) -> Findings:
    from nbtrain.models.tokenizers import length_limit, load_config, load_tokenizer

    assert options.model and options.task and first.frame is not None
    revisions.request(options)
    findings, trust = Findings(), options.trust_remote_code
    config = load_config(options.model, trust)
    tokenizer = load_tokenizer(options.tokenizer or options.model, trust, **encoding.tokenizer_settings(options.task))
    spec = encoding.new_spec(options, spec, length_limit(config, tokenizer), findings)
    findings.marked = examples_of(tokenizer, spec, first.frame)
    counts = (len(tokenizer(clipped(text, spec.max_length), verbose=False)["input_ids"]) for text in longest)
    findings.longest = min(max(counts, default=spec.max_length), spec.max_length), 0
    return findings


def _longest_texts(split: Split) -> list[str]:
    """By their characters, which spares the memory plan from tokenising them all."""
    words = (lambda cell: " ".join(as_words(cell))) if split.spec.task == "ner" else str
    rows = zip(*(map(words, split.train[name]) for name in split.spec.text), strict=True)
    texts = (max(row, key=len) if split.spec.task == "embed" else " ".join(row) for row in rows)
    return [text[:_LONGEST_CHARACTERS] for text in heapq.nlargest(_LONGEST_ROWS, texts, key=len)]


def _as_read(tokenizer: Any, encoded: Any, row: int, texts: list[str]) -> str:
    """The characters that the tokens cover, since decoding would space out punctuation."""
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


def _targets(spec: Spec, rows: pd.DataFrame) -> list[str]:
    if spec.task == "multilabel":
        matrix = label_matrix(label_sets(rows, spec), spec.labels)[0]
        return [", ".join(np.array(spec.labels.names)[row]) or "(no label)" for row in matrix]
    if spec.task == "qa":
        return [answers[0].text if answers else "(no answer)" for answers in answers_of(rows, spec)]
    column = rows[spec.label]
    if spec.task == "seq2seq":
        return [texts[0] for texts in references_of(column)]
    if spec.task == "regress" or spec.pairing == "scored":
        return [f"{value:.10g}" for value in numbers_of(column)]
    return [
        spec.labels.names[number] if number >= 0 else str(cell)
        for number, cell in zip(spec.labels.ids(column), column, strict=True)
    ]


def _tagged(spec: Spec, rows: pd.DataFrame, seen: list[list[int]]) -> list[Example]:
    """`seen` are the positions of each row's words that reach the model."""
    examples = []
    for words, tags, positions in zip(
        map(as_words, rows[spec.text[0]]), map(as_words, rows[spec.label]), seen, strict=True
    ):
        given = " ".join(words[position] for position in positions)
        learned = " ".join("_" if tags[position] in UNTAGGED else tags[position] for position in positions)
        examples.append(with_target(given, learned))
    return examples
