"""The defaults that follow from the data and the device: which model, how long to train, and how to evaluate."""

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Any

import pandas as pd

from nbtrain.data.columns import Table
from nbtrain.data.kinds import spread
from nbtrain.data.split import HELD_OUT
from nbtrain.data.values import printed
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.tasks.base import Task, scripts_of
from nbtrain.engines.finetune.tasks.whole_text import MULTILINGUAL_ENCODER, SENTENCE_ENCODER, WholeText

_WEIGHTS = {"intfloat/e5-base-v2": 85e6, "intfloat/e5-small-v2": 21e6, SENTENCE_ENCODER: 11e6}
"""The English sentence encoders from the strongest down, with their weights outside the embedding."""
_ENCODERS = (*_WEIGHTS, MULTILINGUAL_ENCODER)
IMAGE_ENCODER = "facebook/dinov2-small"
_STUDENT = "google/bert_uncased_L-2_H-128_A-2"
_FLOPS_OF_A_CORE, _FLOPS_OF_A_GPU = 30e9, 10e12
_PASSES = 7
"""Of reading the data once frozen, and twice with gradients, in units of the first."""
_CHARACTERS_IN_A_TOKEN = 4
_FEW_ROWS, _VERY_FEW_ROWS, _FEWEST_FOLDED = 1000, 60, 10
MANY_ROWS, _FROZEN_ROWS = 5000, 10_000


@dataclass(frozen=True)
class Length:
    """Three epochs, or more where those would be too few steps."""

    least_steps: int
    most_epochs: int

    def epochs(self, rows: float, batch_size: int, usual: float) -> float:
        return float(max(usual, min(math.ceil(self.least_steps / math.ceil(rows / batch_size)), self.most_epochs)))


_FROM_A_FITTED_HEAD, _FROM_A_NEW_HEAD = Length(60, 12), Length(200, 30)
_WITHOUT_A_HEAD, _OF_A_STUDENT = Length(60, 10), Length(4000, 50)


def default_models(kind: type[Task], texts: list[pd.Series], usual: str, options: FinetuneOptions) -> list[str]:
    """Return the model for these columns of text, and perhaps a rival. `usual` is the task's own choice."""
    if not issubclass(kind, WholeText) or options.from_scratch:
        return [usual]
    is_english = scripts_of(texts[0])[0] < 0.01
    if options.teacher and is_english:
        return [_STUDENT]
    if len(texts) > 1 or options.lora or options.deepspeed:
        return [usual]
    if not is_english:
        return [usual if options.has_gpu and len(texts[0]) >= MANY_ROWS else MULTILINGUAL_ENCODER]
    flops = _FLOPS_OF_A_GPU if options.has_gpu else _FLOPS_OF_A_CORE * (os.cpu_count() or 1)
    lengths = [min(len(text), 2000) for text in printed(spread(texts[0]))] or [0]
    tokens = min(len(texts[0]), options.limit or math.inf) * (2 + sum(lengths) / len(lengths) / _CHARACTERS_IN_A_TOKEN)
    for name, weights in list(_WEIGHTS.items())[0 if options.has_gpu else 1 : -1]:
        if 2 * weights * tokens * _PASSES / flops < (options.max_time or math.inf):
            return [name, SENTENCE_ENCODER]  # The one is far better at opinions, and the other a little at topics.
    return [SENTENCE_ENCODER]


def image_encoder(options: FinetuneOptions) -> str:
    return "facebook/dinov2-base" if options.has_gpu else IMAGE_ENCODER


def frozen_encoders(texts: pd.Series) -> list[str]:
    """Return the sentence encoders whose vectors, side by side, suit these texts whatever their labels mean."""
    return list(_WEIGHTS)[1:] if scripts_of(texts)[0] < 0.01 else [MULTILINGUAL_ENCODER]


def with_recipe(options: FinetuneOptions, table: Table, *, is_default_model: bool) -> FinetuneOptions:
    """Fill in the length, the batch, the rates and the folds, as far as the line leaves them open."""
    kind = options.kind
    is_encoder = issubclass(kind, WholeText) and options.model in _ENCODERS and len(options.text or ()) == 1
    is_encoder = is_encoder and _fits_its_head(options)
    chosen = kind.recipe(options, table)
    is_encoder = is_encoder or bool(options.image and _fits_its_head(options))
    if is_encoder:
        chosen.pop("head_lr", None)  # That is for a head which starts at random.
    if options.teacher:
        chosen["lr"] = options.lr or (1e-3 if options.model == _STUDENT else None)
    if options.epochs or options.max_steps:
        return dataclasses.replace(options, **chosen)
    rows, has_head = _rows(options, table), kind.keeps_head or issubclass(kind, WholeText)
    if options.image and not (options.has_gpu or options.max_time or options.lr) and _fits_its_head(options):
        # Tuning would take a CPU hours, and folds cost a frozen encoder nothing.
        folds = _folds(options, rows) if _FEWEST_FOLDED <= rows <= _FROZEN_ROWS and _may_fold(options, table) else {}
        return dataclasses.replace(options, **folds)
    if options.teacher:  # The worker settles its length, once it has counted the unlabelled rows.
        return dataclasses.replace(options, lr=chosen["lr"], head_lr=chosen.get("head_lr", options.head_lr))
    batch_size = options.batch_size or (min(kind.batch_size, 16) if has_head and rows < MANY_ROWS else kind.batch_size)
    is_fitted = is_encoder or kind.reads_word_lists
    length = _FROM_A_FITTED_HEAD if is_fitted else _FROM_A_NEW_HEAD if has_head else _WITHOUT_A_HEAD
    step_rows = batch_size * options.grad_accum * options.procs
    epochs = length.epochs(rows, step_rows, chosen.get("epochs", 3.0))
    chosen |= {"batch_size": batch_size, "epochs": epochs}
    if (
        has_head
        and (is_default_model or is_encoder)
        and _FEWEST_FOLDED <= rows <= _FEW_ROWS
        and _may_fold(options, table)
    ):
        chosen |= _folds(options, rows)
        chosen["eval_every"] = options.eval_every or math.ceil(epochs * math.ceil(rows / step_rows))
    return dataclasses.replace(options, **chosen)


def _folds(options: FinetuneOptions, rows: float) -> dict[str, Any]:
    is_stratified = "stratify" in options.kind.own_options and not options.group
    return {"folds": 5 if rows <= _VERY_FEW_ROWS else 3, "stratify": is_stratified}


def _fits_its_head(options: FinetuneOptions) -> bool:
    return not (options.lora or options.deepspeed or options.from_scratch or options.teacher)


def student_epochs(rows: int, options: FinetuneOptions) -> float:
    return _OF_A_STUDENT.epochs(rows, options.batch_size or 1, 3.0)


def _rows(options: FinetuneOptions, table: Table) -> float:
    """Return about how many rows, or blocks of a corpus, there are to train on."""
    rows: float = len(table.frame) if table.whole else 1e9
    if options.kind.streams and table.whole and not options.line_by_line:
        characters = sum(map(len, printed(table.frame[(options.text or [""])[0]])))
        rows = characters / _CHARACTERS_IN_A_TOKEN / (options.block_size or options.kind.usual_length)
    elif table.whole and options.label in table.frame and not options.kind.reads_word_lists:
        rows = table.frame[options.label].notna().sum() if "stratify" in options.kind.own_options else rows
    return max(min(rows, options.limit or rows), 1)


def _may_fold(options: FinetuneOptions, table: Table) -> bool:
    """A flag that names held-out rows, or that chooses a checkpoint by them, asks for a plain split."""
    asks_for_split = options.eval is not None or options.split_by or options.best_by or options.max_time
    return not (asks_for_split or options.folds or HELD_OUT in table.frame)
