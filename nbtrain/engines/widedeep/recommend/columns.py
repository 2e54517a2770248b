"""Which columns of a log name the user, the item and the time, and which rows count as events."""

import dataclasses
import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.data.columns import Table, find_column, match_column, quoted
from nbtrain.data.findings import Findings
from nbtrain.data.kinds import NUMBER, TIME, bare_name, converted
from nbtrain.data.labels import label_key
from nbtrain.data.values import as_numbers, is_missing, is_nested, is_several
from nbtrain.engines.widedeep.data.split import time_of_events
from nbtrain.engines.widedeep.data.targets import LABEL_NAMES, RATING_NAME
from nbtrain.engines.widedeep.options import WideDeepOptions

_USUAL_NAMES = {
    "user": ("user|u", "customer|cust|client|member|visitor|viewer|reader|listener|reviewer|account", "session"),
    "item": (
        "item|i",
        "product|movie|film|book|article|song|track|video|game|sku|asin|isbn|stock|business",
        "artist|ad",
    ),
}
"""The earlier ones win. Each may end in id, code or the like."""
_ID_ENDING = "(id|idx|code|key|no|number|name)?"
_YES, _NO = ("1", "true", "yes"), ("0", "-1", "false", "no")


@dataclass(frozen=True)
class Columns:
    user: str
    item: str
    time: str | None
    label: str | None
    positive: list[str]
    """The label's values that make a row an event. With none, every row is one, and the label is its rating."""
    all: list[str]
    """Of the training table, in order, for reading files that have no header."""

    @property
    def used(self) -> list[str]:
        return [name for name in (self.user, self.item, self.time, self.label) if name is not None]

    def is_event(self, frame: pd.DataFrame) -> np.ndarray:
        """Say which rows are events. Other data may leave the label out, and then all are."""
        if not self.positive or self.label not in frame.columns:
            return np.ones(len(frame), bool)
        places, values = pd.factorize(frame[self.label], use_na_sentinel=False)
        positive = _YES if set(self.positive) <= set(_YES) else self.positive
        return np.array([label_key(value) in positive for value in values], bool)[places]


def find_columns(table: Table, options: WideDeepOptions, findings: Findings) -> Columns:
    user, item = (_id_column(table, role, options, findings) for role in ("user", "item"))
    if user == item:
        raise InputError(f"--user and --item are both {quoted(user)}. Name two columns.")
    ignored = [match_column(table.frame, name) for name in options.ignore or ()]
    others = [name for name in table.frame.columns if name not in (user, item, *ignored)]
    time = _time_column(table, others, options, findings)
    columns = Columns(user, item, time, None, [], list(table.frame.columns))
    return _with_label(columns, table, [name for name in others if name != time], options, findings)


def usual_columns(names: list[str], role: str) -> list[str]:
    """Return the columns whose names are the most usual for a user or an item."""
    squeezed = {name: re.sub(r"[\W_]", "", bare_name(name)) for name in names}
    for words in _USUAL_NAMES[role]:
        for ending in ("id", _ID_ENDING):
            if found := [name for name in names if re.fullmatch(f"({words}){ending}", squeezed[name])]:
                return found
    return []


def _id_column(table: Table, role: str, options: WideDeepOptions, findings: Findings) -> str:
    names = list(table.frame.columns)
    if given := getattr(options, role):
        name = find_column(table, given, f"--{role}")
    else:
        # Logs without a header nearly always begin with the user and the item.
        is_headerless = len(names) > 1 and all(name.isdigit() for name in names) and not (options.user or options.item)
        found = [names[list(_USUAL_NAMES).index(role)]] if is_headerless else usual_columns(names, role)
        if len(found) != 1:
            raise InputError(
                f"Which column of {table.name} is the {role}? Say so with --{role}. Its columns: {listing(names, 20)}."
            )
        name = found[0]
        findings.choices.append(f"--{role} {quoted(name)}")
    if any(is_several(cell) or is_nested(cell) for cell in table.frame[name].iloc[:100]):
        raise InputError(
            f"{table.name}: {quoted(name)} holds lists or objects, and --{role} needs one id in each row. "
            "Give each event a row of its own, with DataFrame.explode or --map."
        )
    return name


def _time_column(table: Table, names: list[str], options: WideDeepOptions, findings: Findings) -> str | None:
    if options.split_by is not None:
        return find_column(table, options.split_by, "--split-by") if options.split_by else None
    times = [name for name in names if table.kind(name).name == TIME]
    counters = [name for name in names if bare_name(name) in ("timestamp", "time") and table.kind(name).name == NUMBER]
    found = time_of_events(table, names) or next(iter(counters or times), None)
    findings.choices += [f"--split-by {quoted(found)}"] if found else []
    return found


def seconds_of(table: Table, name: str) -> np.ndarray:
    """Return a column of times, or of any numbers that grow with time, with NaN where there is none."""
    kind, cells = table.kind(name).settled(table.name), table.frame[name]
    if kind.name == TIME and cells.dtype.kind != "M":
        cells = converted(cells, kind) if kind.spelling else pd.to_datetime(cells, utc=True, errors="coerce")
    seconds = as_numbers(cells, "--split-by takes a column of times, or of numbers that grow with time")
    return np.where(np.isfinite(seconds), seconds, np.nan)


def _with_label(
    columns: Columns, table: Table, names: list[str], options: WideDeepOptions, findings: Findings
) -> Columns:
    label = find_column(table, options.label, "--label") if options.label else _usual_label(table, names)
    if label is None:
        if options.positive:
            raise InputError(f"--positive needs --label, to say which column of {table.name} has that value.")
        return columns
    if label not in names:
        raise InputError(f"--label {quoted(label)} has another role already. Name a rating or an outcome.")
    values = _values(table.frame[label])
    if options.positive:
        positive = [label_key(value) for value in options.positive.split(",")]
        if table.whole and (absent := [value for value in positive if value not in values]):
            raise InputError(f"--positive: no row has {absent[0]} in {quoted(label)}. It has {listing(values)}.")
    elif _is_yes_or_no(values):
        positive = [value for value in values if value in _YES] or [_YES[0]]
    elif pd.api.types.is_numeric_dtype(table.frame[label]):
        positive = []
        findings.notes.append(
            f"Every row counts as an event, whatever its {label}, which the network reads as a rating. "
            "--positive would keep only the values that you list."
        )
    else:
        raise InputError(f"Say with --positive which values of {quoted(label)} are events. It has {listing(values)}.")
    findings.choices += [] if options.label else [f"--label {quoted(label)}"]
    return dataclasses.replace(columns, label=label, positive=positive)


def _usual_label(table: Table, names: list[str]) -> str | None:
    """Return a column that says whether the user took the item or, failing that, how they rated it."""
    outcomes = [name for name in names if bare_name(name) in LABEL_NAMES and _is_yes_or_no(_values(table.frame[name]))]
    numeric = [name for name in names if table.frame[name].dtype.kind in "iuf"]
    ratings = [name for name in numeric if RATING_NAME.search(bare_name(name)) or names == [name] == ["2"]]
    return next(iter(outcomes or ratings), None)


def _values(column: pd.Series) -> list[str]:
    return sorted(set(map(label_key, column[~is_missing(column)].astype(str).unique())))


def _is_yes_or_no(values: list[str]) -> bool:
    return 0 < len(values) <= 2 and set(values) <= {*_YES, *_NO}
