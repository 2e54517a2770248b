"""Which encoded rows are trained on, and which are held out."""

import dataclasses
import re
from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.columns import Table, quoted
from nbtrain.data.findings import Findings
from nbtrain.data.kinds import TIME, bare_name, converted, spread
from nbtrain.data.labels import UNKNOWN
from nbtrain.data.reader import TableReader, with_types
from nbtrain.data.sources import Source
from nbtrain.data.split import (
    default_fraction,
    group_numbers,
    held_count,
    hold_out_unseen,
    leaves_out,
    sides_left_out,
    stratified,
)
from nbtrain.data.times import latest
from nbtrain.data.values import is_absent
from nbtrain.engines.widedeep.data.copies import Chooser, copy_units, find_copies, find_recurring
from nbtrain.engines.widedeep.data.feed import Feed
from nbtrain.engines.widedeep.data.parts import Part
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.data.targets import reader_of
from nbtrain.engines.widedeep.options import MOST_HELD_OUT, WideDeepOptions

_EVENT = "event|click|impression|request|log|order|transaction|purchase|session|view|visit|rating|unix"
_EVENT_TIME = re.compile(
    rf"(({_EVENT})[\W_]?)?(time[\W_]?stamp|date[\W_]?time|time|date|ts|dt|day|hour)|(created|logged|occurred)[\W_]?(at|on)"
)
_MOST_LATEST = 0.4


def labelled(part: Part) -> np.ndarray:
    return np.flatnonzero(part.array("labels") != UNKNOWN)


def split(
    parts: list[Part], held_parts: list[Part] | None, schema: Schema, options: WideDeepOptions
) -> tuple[Feed, Feed]:
    """Each part is sampled and split by itself, so that no array has a place for every row."""
    total = sum(len(labelled(part)) for part in parts)
    share = min((options.limit or total) / max(total, 1), 1)

    def kept(part: Part) -> np.ndarray:
        rows = labelled(part)
        random = np.random.default_rng([options.seed, part.first_row])
        return rows if share == 1 else np.sort(random.choice(rows, round(share * len(rows)), replace=False))

    if held_parts is not None:
        given = Feed(held_parts, labelled)
        given.units = copy_units(given.row_keys()) if given.rows else None
        return Feed(parts, kept), given
    assert not isinstance(options.eval, Source)
    fraction = options.eval or default_fraction(round(total * share), MOST_HELD_OUT)
    if options.shaping_columns:
        values = _split_values(options)
        is_held = hold_out_unseen(len(values), fraction, options.split_settings, values)
        train, held = _feeds(parts, kept, lambda part: is_held[part.first_row + kept(part)], options)
        held.units = group_numbers(values.iloc[held.positions()]) if options.group else copy_units(held.row_keys())
        return train, held

    def drawn(part: Part, by_label: bool) -> np.ndarray:
        if len(labels := part.array("labels")[kept(part)]) < 3:
            return np.zeros(len(labels), dtype=bool)
        return stratified(labels * by_label, held_count(len(labels), fraction), options.seed + part.first_row)

    # Labels have a say only where a side would lack one, so that correcting them moves no row.
    train, held = _feeds(parts, kept, partial(drawn, by_label=False), options)
    by_label = not (train.has_both_labels and held.has_both_labels) and bool(schema.classes)
    if by_label:
        train, held = _feeds(parts, kept, partial(drawn, by_label=True), options)
    if copies := find_copies(parts, kept, lambda part: kept(part)[drawn(part, by_label)], schema, options.seed):
        train, held = _feeds(parts, kept, lambda part: copies.held(part, kept(part)), options)
        held.units = held.row_keys()
    if not _is_as_begun(held, options):
        return _feeds(parts, kept, partial(drawn, by_label=True), options)
    return train, held


def _feeds(parts: list[Part], kept: Chooser, is_held: Chooser, options: WideDeepOptions) -> tuple[Feed, Feed]:
    """`is_held` gives a mask of a part's `kept` rows."""
    train, held = (
        Feed(parts, lambda part: kept(part)[~is_held(part)]),
        Feed(parts, lambda part: kept(part)[is_held(part)]),
    )
    if not held.rows:
        raise InputError(f"{options.data.name} has too few labelled rows to hold any out. Give more, or --eval data.")
    return train, held


def _is_as_begun(held: Feed, options: WideDeepOptions) -> bool:
    """Say whether a stage that has begun did so with these evaluation rows, as far as it stored them."""
    if (stored := options.begun.held) is None:
        return True
    return list(index_of(options.data, held.positions()[: len(stored)], options)) == list(stored)


def index_of(source: Source, positions: np.ndarray, options: WideDeepOptions) -> pd.Index:
    """Return the user's own index of the rows at these positions."""
    if source.frame is not None:
        return source.frame.index[positions]
    if not (source.part or source.map):
        return pd.Index(positions)
    chunks = TableReader(source, options.read_hints).chunks()
    return pd.Index(np.concatenate([chunk.index for chunk in chunks])[positions])


def without_scored(
    train: Feed, scored: Mapping[str, Feed], schema: Schema, options: WideDeepOptions, findings: Findings
) -> Feed:
    """Leave out the training rows that have copies in the evaluation or the test data."""
    found = {
        side: find_recurring(train.parts, train.rows_of, rows.row_keys(), schema)
        for side, rows in scored.items()
        if rows.rows
    }
    sides = sides_left_out({side: count for side, (_, count) in found.items()}, train.rows, findings)
    if not sides:
        return train

    def unseen(part: Part) -> np.ndarray:
        rows = train.rows_of(part)
        return rows[~np.any([found[side][0].held(part, rows) for side in sides], axis=0)]

    apart = Feed(train.parts, unseen)
    is_left = leaves_out(sides, train.rows, apart.rows, options.data.name, options.split_settings, findings)
    return apart if is_left else train


def with_time_split(options: WideDeepOptions, head: Table, findings: Findings) -> WideDeepOptions:
    """Hold out a log's latest rows, since the model will be asked about later ones."""
    if options.split_by is not None or options.group is not None or isinstance(options.eval, Source):
        return options
    named = [
        *(options.label or "").split(","),
        *(options.ignore or ()),
        *(options.categorical or ()),
        *(options.numeric or ()),
    ]
    names = [name for name in head.frame.columns if name not in named]
    if not (column := time_of_events(head, names)):
        for name in (name for name in names if bare_name(name) == "timestamp" and head.kind(name).name != TIME):
            findings.warnings.append(
                f"{name} is in no spelling of times that nbtrain reads, so the split is random. --map can rewrite it."
            )
        return options
    by_time = dataclasses.replace(options, split_by=column)
    times = _split_values(by_time)[column]
    wanted = held_count(len(times), options.eval or default_fraction(len(times), MOST_HELD_OUT))
    if times.astype(str).nunique() < 2 or latest(times, wanted).mean() > _MOST_LATEST:  # Its times are too coarse.
        return options
    findings.choices.append(f"--split-by {quoted(column)}")
    findings.notes.append(f'The latest rows by {column} are held out. --split-by "" holds out random ones.')
    return by_time


def time_of_events(table: Table, names: list[str]) -> str | None:
    """Return the column that says when each row happened. A date of birth is no such time."""

    def is_in_order(name: str) -> bool:
        kind, cells = table.kind(name), spread(table.frame[name])
        moments = converted(cells, kind)
        return bool(moments.is_monotonic_increasing or moments.is_monotonic_decreasing)

    filled = [name for name in names if table.kind(name).name == TIME and is_absent(table.frame[name]).mean() < 0.5]
    named = [name for name in filled if _EVENT_TIME.fullmatch(bare_name(name))]
    others = [name for name in filled if len(filled) == 1 and (name.isdigit() or is_in_order(name))]
    return next(iter(named or others), None)


def _split_values(options: WideDeepOptions) -> pd.DataFrame:
    """Groups and times need the whole of their columns, and those alone."""
    columns = options.split_settings.columns
    values = pd.concat(chunk[columns(Table(options.data.name, chunk))] for chunk in reader_of(options).chunks())
    return with_types(Table(options.data.name, values), options.read_hints).frame if options.split_by else values
