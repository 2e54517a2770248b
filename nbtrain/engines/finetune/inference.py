"""Work out the columns, the task and the model from the data, where the data makes them plain."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, OtherEngine, UnknownLayout, listing
from nbtrain.core.options import flag_of
from nbtrain.data.columns import (
    VERDICT,
    Table,
    by_role,
    column_names,
    fields_of,
    find_column,
    find_columns,
    has_verdicts,
    holds_lists,
    is_identifier,
    named_as,
    quoted,
    split_names,
)
from nbtrain.data.image_files import image_column
from nbtrain.data.kinds import IMAGE, NUMBER, is_named_as_id, spread
from nbtrain.data.sources import suffix_of
from nbtrain.data.split import HELD_OUT
from nbtrain.data.values import as_texts, is_list, is_nested, parse_list, printed
from nbtrain.engines.finetune.columns import CLASS_ID, LABEL_NAMES, TEXT_NAMES, Reading, is_varied
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.recipe import default_models, image_encoder
from nbtrain.engines.finetune.tasks import OF_PHOTOS, TASKS, kinds_for
from nbtrain.engines.finetune.tasks.base import Task
from nbtrain.engines.finetune.tasks.multilabel import holds_marks, holds_sets
from nbtrain.engines.finetune.tasks.seq2seq import writes_targets

_LABELS = re.compile(r"(?i)label|class|categor|cats|sentiment|annotation|intent|entit")
_METADATA = re.compile(r"(?i)source|url|split|subset|date|timestamp|file(_?name)?|path|licen[cs]e")
_REPLY_NAMES = ("completion", "response", "output", "chosen")
_PROMPTS_AND_REPLIES = [{prompt, reply} for prompt in ("prompt", "instruction") for reply in _REPLY_NAMES[:3]]
_LABELLED_FORMATS = (".arff", ".xml", ".yaml", ".yml", ".vw")
_LINE_LABELS = (r"^([+-]?\d\d?|[A-Z]+:[a-z]+)\s", r"(?:\s([+-]?\d\d?)|[.\s](@[a-z]+))\s*$")


def infer(options: FinetuneOptions, table: Table) -> tuple[FinetuneOptions, list[str]]:
    """Return the options with text, label, task and model filled in, and the flags that would have said the same."""
    searches = (options.corpus or options.negatives) and not options.label
    frame, kind = table.frame, TASKS.get(options.task or ("embed" if searches else ""))
    # A corpus is read as it lies, whatever its format declares.
    roles = table.declared.roles if options.task in (None, table.declared.roles.get("task", options.task)) else {}
    image = _image_column(options, table)
    if image and options.text not in (None, [image]):
        raise InputError("--image takes the place of --text. Keep one.")
    given_text = [image] if image else options.text or ([roles["text"]] if "text" in roles else None)
    text = find_columns(table, given_text, "--text") if given_text else None
    given_label = options.label or (None if kind and kind.streams else roles.get("label"))
    labels = [find_column(table, name, "--label") for name in split_names(frame, given_label)] if given_label else []
    features = list(dict.fromkeys(find_columns(table, options.features, "--features"))) if options.features else []
    if not (labels or image or features):
        _hand_over_dialogues(table, text, options)
    splitting = {
        name: find_column(table, value, flag_of(name))
        for name in ("split_by", "weight")
        if (value := getattr(options, name))
    }
    groups = options.split_settings.columns(table) if options.group else []
    used = [*splitting.values(), *groups]
    marks = [VERDICT] if has_verdicts(frame) and frame.shape[1] > 2 else []
    reading = Reading(table, options, text, labels, [*used, *marks, *features, HELD_OUT])
    kinds = [TASKS[name] for name in kinds_for({"image": image, "features": features})]

    if not kind and (declared := TASKS.get(roles.get("task", ""))) and declared.reads_word_lists:
        kind = declared  # A format of tagged words leaves no doubt.
    if len(labels) > 1 and kind and not kind.takes_several_labels:
        raise InputError(f"--task {kind.name} takes one --label. Several columns of 0 and 1 are --task multilabel.")
    kind = _asked(kind, kinds, reading, lambda one: one.claims_table)
    text = reading.text = reading.text or text_columns(table, [*reading.free, *used], kind)
    kind = _asked(kind, kinds, reading, lambda one: one.claims_labels)
    if image and not reading.labels and not reading.free:
        raise InputError(
            f"{table.name} has images and no labels. Put each class in a folder of its own, or label them with %label."
        )
    if not reading.labels and (not kind or kind.needs_label(text)):
        reading.take(text, _label_column(table, reading.free, required=bool(kind or image or features), others=marks))
    if both := next((name for name in text if name in reading.labels), None):
        raise InputError(f"{quoted(both)} is both --text and --label. Name two different columns.")
    if not kind and not reading.labels and len(text) > 1:
        _label_column(table, [], required=True)
    if not kind and not reading.labels and not options.text and frame.shape[1] == 1:
        _refuse_labelled_lines(table, options)
    if not kind and reading.label and reading.label in frame and not reading.given_kind:
        _ask_about_commas(table, reading.label)
    if both := next((name for name in features if name in (*text, *reading.labels)), None):
        raise InputError(f"{quoted(both)} is the text or the label already. Leave it out of --features.")
    kind = kind or next(one for one in kinds if one.suits(reading))
    for name in () if image else text:
        as_texts(spread(frame[name]))  # Refuses objects.
        if not given_text and table.kind(name).name == IMAGE:
            raise _no_text(table, name)

    if options.model or image:
        models = [options.model or image_encoder(options)]
    else:
        models = default_models(kind, [frame[name] for name in text], kind.default_model(reading), options)
    chosen: dict[str, Any] = {"task": kind.name, **({"image": image} if image else {"text": text})}
    chosen |= {"label": reading.label, "model": models[0]}
    chosen["rival_model"] = options.rival_model or next(iter(models[1:]), None)
    flags = [
        f"{flag_of(name)} {quoted(*value) if name == 'text' else quoted(value)}"
        for name, value in chosen.items()
        if value and not getattr(options, name) and not (name == "text" and frame.shape[1] == 1)
    ]
    chosen.update(splitting, group=",".join(groups) or None, text=text, features=features or None)
    return dataclasses.replace(options, **chosen), flags


def _image_column(options: FinetuneOptions, table: Table) -> str | None:
    """Return the column of images, unless the table is to be read for its text."""
    if options.image:
        return find_column(table, options.image, "--image")
    if options.text or options.features or (options.task and options.task not in OF_PHOTOS):
        return None
    return lone_images(table, [name for name in table.frame.columns if name != options.label])


def lone_images(table: Table, columns: list[str]) -> str | None:
    """Return the column of images among these, if no other holds a text."""
    if not any(table.kind(name).name == IMAGE for name in columns):
        return None
    others = [name for name in columns if table.kind(name).name != IMAGE and not named_as([name], LABEL_NAMES)]
    return (
        None
        if any(is_varied(table, name, 0.5) for name in others) or named_as(others, TEXT_NAMES)
        else image_column(table, None)
    )


def _ask_about_commas(table: Table, label: str) -> None:
    if (found := table.kind(label)).name == NUMBER and found.doubt:
        raise InputError(f"{table.name}: {found.doubt} --task multilabel or --task regress would say the same.")


def _asked(
    kind: type[Task] | None,
    kinds: list[type[Task]],
    reading: Reading,
    question: Callable[[type[Task]], Callable[[Reading], bool]],
) -> type[Task] | None:
    """Ask the task that is known already, or else each in turn, and return the task as far as it is then known."""
    reading.is_sure = kind is not None
    return next((one for one in ([kind] if kind else kinds) if question(one)(reading)), kind)


def _hand_over_dialogues(table: Table, text: list[str] | None, options: FinetuneOptions) -> None:
    def is_dialogue(cell: Any) -> bool:
        cell = parse_list(cell) if isinstance(cell, str) and cell.startswith("[{") else cell
        first = cell[0] if cell is not None and is_list(cell) and len(cell) else None
        return isinstance(first, Mapping) and ({"role", "content"} <= first.keys() or {"from", "value"} <= first.keys())

    replaced = ("task",) if options.task and TASKS[options.task].continues_text else ()
    has_text = bool(named_as(list(table.frame.columns), TEXT_NAMES))
    for name in text or ([] if has_text else table.frame.columns):
        if any(map(is_dialogue, table.frame[name].iloc[:20])):
            raise OtherEngine(f"{table.name} holds conversations", "rlhf", {"stages": "sft"}, replaced)
    names = {name.casefold() for name in table.frame.columns if not is_named_as_id(name)}
    is_plain = not (options.task or text or writes_targets(options.model))
    if is_plain and names - {"system", "input", "history"} in _PROMPTS_AND_REPLIES:
        raise OtherEngine(f"{table.name} holds prompts and replies", "rlhf", {"stages": "sft"})


def _refuse_labelled_lines(table: Table, options: FinetuneOptions) -> None:
    """Refuse text in which labels lie unread, which would otherwise train a language model."""
    advice = "Save it as CSV or JSON Lines with a text and a label, or add --task lm to learn it as running text."
    for path in options.data.paths:
        if (suffix := suffix_of(path)) in _LABELLED_FORMATS:
            raise InputError(f"{path.name} is {suffix[1:].upper()}, whose fields nbtrain does not read. {advice}")
    lines = [line[:200] + line[200:][-200:] for line in printed(spread(table.frame.iloc[:, 0]))]
    for pattern, place in zip(_LINE_LABELS, ("begin", "end"), strict=True):
        found = [match[match.lastindex or 0] for line in lines if (match := re.search(pattern, line))]
        is_counting = sum(a.isdigit() and b == str(int(a) + 1) for a, b in pairwise(found)) > 0.8 * len(found)
        if len(found) > 0.95 * len(lines) and 1 < len(set(found)) < len(lines) / 3 and not is_counting:
            labels = listing(sorted(set(found)))
            raise InputError(f"The lines of {table.name} {place} with what look like labels ({labels}). {advice}")


def _no_text(table: Table, images: str) -> InputError:
    return InputError(
        f"{table.name} has images in {images}, and no text. Images take --task classify, multilabel or "
        "regress, and %caption learns to describe them."
    )


def text_columns(table: Table, columns: list[str], kind: type[Task] | None) -> list[str]:
    frame, reads_lists = table.frame, bool(kind and kind.reads_word_lists)
    if images := [name for name in columns if table.kind(name).name == IMAGE]:
        columns = [name for name in columns if name not in images]
        if (
            not table.texts(columns)
            and not named_as(columns, TEXT_NAMES)
            and not any(holds_lists(frame[name]) for name in columns)
        ):
            raise _no_text(table, images[0])
    if len(columns) == 1 and not pd.api.types.is_numeric_dtype(frame[columns[0]]):
        return columns
    candidates = [name for name in columns if table.texts([name]) or (reads_lists and holds_lists(frame[name]))]
    # Long labels read as prose too, but they repeat.
    varied = [
        name for name in candidates if len(set(printed(spread(frame[name])))) > max(20, len(spread(frame[name])) / 10)
    ]
    candidates = varied if len(candidates) == len(columns) == 2 and len(varied) == 1 and not reads_lists else candidates
    named = named_as(candidates or columns, TEXT_NAMES)
    if len(candidates) == 1 or (len(candidates) == 2 and (not kind or kind.infers_pairs) and not named):
        return by_role(candidates)
    if len(named) == 1:
        return named
    nested = [name for name in column_names(table) if name not in frame.columns]
    example = quoted((candidates or nested or columns or ["COLUMN"])[0])
    raise UnknownLayout(
        f"Which column of {table.name} is the text? Say so, as in --text {example}. Its columns: "
        f"{listing(column_names(table), 20)}."
    )


def _label_column(table: Table, columns: list[str], *, required: bool, others: Sequence[str] = ()) -> str | None:
    """Return None only if no column could be a label, as in a corpus. `others` could be one, but are never taken."""
    frame = table.frame
    named = named_as(columns, LABEL_NAMES) or [name for name in columns if CLASS_ID.fullmatch(name)]
    possible = [name for name in columns if not is_identifier(frame[name]) and len(spread(frame[name]))]
    nested = [name for name in possible if holds_lists(frame[name]) or any(map(is_nested, spread(frame[name])))]
    candidates = [name for name in possible if name not in nested and not is_named_as_id(name)]
    declared = [name for name in columns if name in table.declared.classes]
    if len(named) == 1 or (named and named[0].casefold() in LABEL_NAMES[:3]):
        return named[0]
    sets = [name for name in nested if len(possible) == 1 and holds_sets(frame[name])]
    for found in (declared, candidates, sets):
        if len(found) == 1 and (required or not _METADATA.fullmatch(found[0])):
            return found[0]
    # Objects beside a text are a corpus's metadata, unless they are named as labels are.
    doubtful = [
        name
        for name in possible
        if name not in nested or holds_lists(frame[name]) or _LABELS.search(" ".join(fields_of(frame[name].iloc[:100])))
    ]
    if not doubtful and not others and not required:
        return None
    inner = [field for name in nested for field in fields_of(frame[name].iloc[:100]) if _LABELS.search(field)]
    readings = list(dict.fromkeys([*named, *candidates, *inner] or [*doubtful, *others] or ["COLUMN"]))
    marks = [name for name in candidates if holds_marks(frame[name])]
    several = f" To learn several labels at once, use --label {quoted(*marks)}." if len(marks) > 1 else ""
    replies = " To learn to write its replies, use %rlhf." if named_as(list(frame.columns), _REPLY_NAMES) else ""
    raise (InputError if candidates and not nested else UnknownLayout)(
        f"Which column of {table.name} is the label? Say so, "
        f"as in {' or '.join(f'--label {quoted(name)}' for name in readings[:5])}, "
        f"or train a language model with --task lm.{several}{replies} Its columns: {listing(column_names(table), 20)}."
    )
