"""A text and the target that a model learns to write from it. Evaluation may have several right targets."""

import dataclasses
import re
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.findings import Findings
from nbtrain.data.limits import clipped
from nbtrain.data.tables.columns import match_column
from nbtrain.data.tables.table import Table
from nbtrain.data.values import as_texts, is_nested, is_several
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.training.metrics import histogram


def numbered_targets(frame: pd.DataFrame, label: str) -> list[str]:
    """Test sets give their references as summary1, summary2 and so on."""
    numbered = [name for name in frame.columns if re.fullmatch(rf"(?i){re.escape(label)}[\W_]?\d+", name)]
    return [] if match_column(frame, label) else numbered


def with_numbered_targets(table: Table, label: str) -> Table:
    if not (numbered := numbered_targets(table.frame, label)):
        return table
    rows = zip(*(table.as_written(numbered)[name] for name in numbered), strict=True)
    lists = [[text for text in row if isinstance(text, str) and text.strip()] for row in rows]
    table.declared.note(f"{table.name}: each row is scored against the closest of {', '.join(numbered)}.")
    frame = table.frame.drop(columns=numbered).assign(**{label: pd.Series(lists, dtype=object).array})
    return dataclasses.replace(table, frame=frame)


def references_of(column: pd.Series) -> list[list[str]]:
    """Training learns each row's first."""
    if any(is_nested(cell) for cell in column) if column.dtype == object else False:
        as_texts(column)  # Refuses them.
    return [[str(text) for text in cell] if is_several(cell) else [str(cell)] for cell in column.tolist()]


def sources_of(frame: pd.DataFrame, spec: Spec) -> list[str]:
    """Several columns go in one text, each after its name."""
    columns = [as_texts(frame[name]) for name in spec.text]
    if len(columns) > 1:
        columns = [[f"{name}: {text}" for text in column] for name, column in zip(spec.text, columns, strict=True)]
    return [spec.prefix + "\n".join(parts) for parts in zip(*columns, strict=True)]


def encode_targets(tokenizer: Any, spec: Spec, targets: list[str]) -> tuple[list[list[int]], int]:
    """Their ids, and how many were cut. One that was cut did not end there, so it gets no end mark."""
    most = spec.target_length
    texts = [clipped(text, most + 1) for text in targets]
    whole = tokenizer(text_target=texts, return_attention_mask=False, verbose=False)["input_ids"] if texts else []
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    ended = [ids if tokenizer.eos_token_id in ids[-2:] else ids + end for ids in whole]
    return [ids[:most] for ids in ended], sum(len(ids) > most for ids in ended)


def describe(spec: Spec, train: pd.DataFrame, held: pd.DataFrame, findings: Findings) -> Spec:
    references = references_of(train[spec.label])
    if len({texts[0] for texts in references}) < 2:
        raise InputError(f"Every training row has the same {spec.label}, so there is nothing to learn. Check --label.")
    if any(len(texts) > 1 for texts in references):
        findings.notes.append(
            f"A list in {spec.label} is read as several right targets: the first is learned, and the closest is scored."
        )
    findings.tables["Targets"] = histogram(np.array([len(texts[0]) for texts in references]), "characters")
    return spec
