"""Read, clean, split and preview a task's data. This runs in the kernel as a check, and in the worker."""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data.columns import (
    VERDICT,
    Table,
    align_table,
    has_verdicts,
    marked_rows,
    quoted,
    unheeded_marks,
    unused_fields,
    without,
)
from nbtrain.data.corpus import corpus_hints
from nbtrain.data.findings import EXAMPLES, Findings, count_rows
from nbtrain.data.formats.plain_text import files_of_classes
from nbtrain.data.limits import clipped
from nbtrain.data.reader import format_of, is_quick, read_head
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import HELD_OUT, Keys, Split, split_rows
from nbtrain.data.values import as_texts, is_blank, weights_of
from nbtrain.engines.base import NO_FUNCTIONS, with_tokenizer
from nbtrain.engines.finetune.columns import holds_answers, labels_in, unpacked, with_single_labels
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.tasks import TASKS
from nbtrain.engines.finetune.tasks.base import Task
from nbtrain.engines.finetune.tasks.language import Language
from nbtrain.engines.finetune.tasks.ner import Ner
from nbtrain.engines.finetune.tasks.whole_text import WholeText
from nbtrain.models import revisions

_DOCUMENT_BYTES = 20_000
_QUICK_ROWS = 10_000
_POSITION = "\0position"
_LONGEST_ROWS, _LONGEST_CHARACTERS = 16, 1_000_000


@dataclass(kw_only=True)
class Prepared(Split):
    task: Task
    first: pd.DataFrame
    """The first usable rows, to show."""
    table: pd.DataFrame
    """All of DATA, unusable rows too. The split's positions are in this."""
    passages: list[str]
    """What its queries search, if it has any."""


def read_split(options: FinetuneOptions, findings: Findings) -> Prepared | None:
    """Return None for a corpus, which is read only once there is a tokenizer."""
    return None if options.kind.streams else prepare(options, read_data(options), findings)


def read_data(options: FinetuneOptions, *, thorough: bool = True) -> Table:
    """Read DATA as far as the options say what it is, which may be not at all."""
    kind = TASKS.get(str(options.task))
    named = [*(options.text or ()), *(options.features or ()), *filter(None, [options.image])]
    named += [*options.shaping_columns, *filter(None, [options.label, options.weight])]
    named += options.label.split(",") if options.label and "," in options.label else []
    if kind and kind.streams:
        hints = corpus_hints(options.read_hints, ",".join(options.text or ["text"]))
        return read_head(options.data, hints, known_columns=named)
    if options.image:
        table = read_head(options.data, options.read_hints, known_columns=named, thorough=thorough)
        return (kind or Task).shaped(table, [options.image], options.label)
    if Language.is_asked_for(options):
        return read_head(options.data, options.read_hints, known_columns=named)
    hints = _with_folders(options.data, options.read_hints, sure=bool(options.task or options.label))
    table = read_head(options.data, hints, known_columns=named, thorough=thorough)
    table, text, label = unpacked(table, options.text, options.label), options.text, options.label
    if kind:
        return kind.shaped(table, text, label)
    if holds_answers(table.frame) and not (label or has_verdicts(table.frame)):
        return table
    tagged = Ner.shaped(table, text, label)
    return with_single_labels(table, text, label) if tagged is table else tagged


def _with_folders(source: Source, hints: ReadHints, *, sure: bool) -> ReadHints:
    """Read short files in a few folders as rows and their classes. Long ones are more likely a corpus."""
    files = files_of_classes(source.paths)
    if not files or hints.sep or source.map:
        return hints
    some = files[:: len(files) // 20 + 1]
    are_texts = sum(format_of(path, hints) == "text" for path in some) > len(some) / 2
    are_rows = (
        len(files) >= 2 * len({path.parent for path in files})
        and np.median([path.stat().st_size for path in some]) < _DOCUMENT_BYTES
    )
    return dataclasses.replace(hints, by_folder=bool(are_texts and (sure or are_rows)))


def read_labelled(
    source: Source, task: Task, hints: ReadHints, findings: Findings, *, thorough: bool = True
) -> pd.DataFrame:
    """Return the usable rows of data other than the training table."""
    wanted = [*task.inputs, *task.targets]
    table = read_head(source, _with_folders(source, hints, sure=True), known_columns=wanted, thorough=thorough)
    if not any(labels_in(name) is not None for name in task.classes):  # A class may itself be named "['a']".
        table = task.shaped(unpacked(table, task.text, task.label), task.text, task.label)
    table = align_table(task.conformed(table), wanted, task.columns, task.label, from_file=source.frame is None)
    return usable_rows(task.in_rows(task.located(table, source, hints)), task, findings)


def usable_rows(table: Table, task: Task, findings: Findings) -> pd.DataFrame:
    frame, used = table.as_written([*task.inputs, *task.text_targets]), [*task.text, *task.targets]
    findings.notes += table.notes
    reasons = marked_rows(frame.assign(**table.written), used) | {
        f"with no {task.input_name}": task.lacks_text([is_blank(frame[name]) for name in task.needed_texts]),
        **task.unusable(frame, table.name, findings),
    }
    kept, dropped = without(frame, reasons)
    count_rows(findings, table.name, len(frame), dropped)
    frame = frame[kept]
    if frame.empty and table.whole:
        why = ", ".join(f"{counted(len(index), 'row')} {reason}" for reason, index in dropped.items() if len(index))
        raise InputError(
            f"No row of {table.name} has both {'an image' if task.input_name == 'image' else 'a text'} in "
            f"{quoted(*task.text)} and a label in {quoted(*used[-1:])}: {why}."
        )
    for name in task.text:
        if frame[name].dtype == object:
            as_texts(frame[name][[not isinstance(cell, bytes) for cell in frame[name]]])  # Refuses objects.
    task.check_targets(frame, table.name)
    return frame


def prepare(options: FinetuneOptions, table: Table, findings: Findings, *, thorough: bool = True) -> Prepared | None:
    """Return None if only the table's head was read, which shows too little to split or count."""
    task = options.kind.of(options, table)
    table = task.in_rows(task.located(table, options.data, options.read_hints))
    numbered = dataclasses.replace(table, frame=table.frame.assign(**{_POSITION: np.arange(len(table.frame))}))
    rows = usable_rows(numbered, task, findings)
    rows, positions = rows.drop(columns=_POSITION), rows[_POSITION].to_numpy()
    further = task.further_columns(table.frame)
    marks = [VERDICT if has_verdicts(table.frame) else None, table.declared.roles.get("sentence"), HELD_OUT]
    used = [*task.inputs, *task.targets, *further, *options.split_settings.columns(table), options.weight, *marks]
    findings.add_unused(unused_fields(table, used))
    if options.weight:
        weights_of(rows[options.weight])
    findings.warnings += unheeded_marks(table.frame, findings.unused)
    if isinstance(task, WholeText):
        unread = [name for name in findings.unused if name in rows]
        if helpful := task.helpful_columns(dataclasses.replace(table, frame=rows, written={}), unread):
            findings.notes.append(
                f"{listing(helpful)} could help. To learn from them, add --features "
                f"{quoted(*options.features or (), *helpful)}, less any that is known only once the label is."
            )
    task, held, tested = task.before_split(table, rows), None, None
    if isinstance(options.eval, Source):
        held = read_labelled(options.eval, task, options.read_hints, findings, thorough=thorough)
    if options.test:
        tested = read_labelled(options.test, task, options.read_hints, Findings(), thorough=thorough)
    if not table.whole:
        return None
    # Near copies among many rows take seconds to find, and the worker does so again.
    is_rough = not thorough and len(rows) > _QUICK_ROWS

    def keys_of(frame: pd.DataFrame) -> Keys:
        return dataclasses.replace(task.keys(frame), near=None) if is_rough else task.keys(frame)

    split = split_rows(Table(table.name, rows), held, tested, keys_of, options.split_settings, findings)
    if options.test and (is_rough or not (thorough or is_quick(options.test))):  # Not all of it was compared.
        findings.overlaps_test = None
    is_read = thorough or is_quick(options.corpus or options.data)
    judged = rows if held is None else pd.concat([rows, held])
    return Prepared(
        split.train,
        split.eval,
        (positions[split.positions[0]], positions[split.positions[1]]),
        split.folds,
        split.units,
        task=task.described(split.train, split.eval, options, findings),
        first=rows[:EXAMPLES][[name for name in rows if name in (*task.inputs, *task.targets, *further)]],
        table=table.as_written([*task.text, *task.text_targets]),
        passages=task.passages(judged, options, findings) if task.searches and is_read else [],
    )


def first_look(options: FinetuneOptions, split: Prepared | None) -> tuple[Task, pd.DataFrame]:
    """Return the task as the data has settled it, and the rows to show."""
    if split:
        return split.task, split.first
    assert issubclass(options.kind, Language)
    task = options.kind.of(options)
    return task, task.first_rows(options)


def pending_examples(options: FinetuneOptions, split: Prepared | None) -> Callable[[], Findings]:
    assert options.model
    task, rows = first_look(options, split)
    if options.image:
        return partial(Findings, marked=task.plain_examples(rows))
    light = dataclasses.replace(
        options,
        data=Source(options.data.name),
        eval=None,
        test=None,
        unlabelled=None,
        corpus=None,
        teacher=None,
        loss=None,
        **NO_FUNCTIONS,
    )
    arguments = (light, task, Source("the first rows", frame=rows), _longest_texts(split) if split else [])
    function = f"{__name__}:load_and_show"
    return partial(with_tokenizer, function, options.tokenizer or options.model, arguments, task.plain_examples(rows))


def load_and_show(options: FinetuneOptions, task: Task, first: Source, longest: list[str]) -> Findings:
    """Tokenise the first rows and the longest. This runs in a helper process."""
    from nbtrain.models.tokenizers import load_config

    assert options.model and first.frame is not None
    revisions.request(options)
    findings, trust = Findings(), options.trust_remote_code
    config = load_config(options.model, trust)
    tokenizer = task.load_processor(options.tokenizer or options.model, trust)
    task = task.fitted_to_model(options, task.length_limit(config, tokenizer), findings)
    findings.marked = task.examples(tokenizer, first.frame)
    counts = (len(tokenizer(clipped(text, task.max_length), verbose=False)["input_ids"]) for text in longest)
    findings.longest = min(max(counts, default=task.max_length), task.max_length), 0
    return findings


def _longest_texts(split: Prepared) -> list[str]:
    """Choose them by their characters, which spares the memory plan from tokenising them all."""
    texts = map(split.task.sequence_of, zip(*(split.train[name] for name in split.task.text), strict=True))
    return [text[:_LONGEST_CHARACTERS] for text in heapq.nlargest(_LONGEST_ROWS, texts, key=len)]
