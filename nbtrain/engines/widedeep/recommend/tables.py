"""The tables about users and items: which column is the id, what an item is called, and the signs of the rest."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data.columns import Table, match_column, named_as, quoted, without
from nbtrain.data.findings import Findings, count_rows
from nbtrain.data.kinds import is_named_as_id
from nbtrain.data.reader import read_table
from nbtrain.data.sources import Source
from nbtrain.data.values import is_missing, is_several
from nbtrain.engines.widedeep.data.profile import plain_slots
from nbtrain.engines.widedeep.data.schema import Schema, Slot
from nbtrain.engines.widedeep.data.signs import Rows, encode
from nbtrain.engines.widedeep.options import WideDeepOptions
from nbtrain.engines.widedeep.recommend.columns import usual_columns
from nbtrain.engines.widedeep.recommend.ids import UNKNOWN, Ids, ids_in, keys_of

_TITLE_NAMES = ("title", "name", "item_name", "product_name", "movie_title", "book_title", "headline", "description")
_MATCHED_ROWS = 20_000
_MOST_SLOTS_OF_A_COLUMN = 32


@dataclass
class Described:
    """What a table says of each user or item."""

    ids: Ids
    """Those of the events, and then those that only the table has."""
    is_listed: np.ndarray
    slots: list[Slot] = dataclasses.field(default_factory=list)
    frame: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)
    """A row for each id, which is empty where the table has none."""
    title: str | None = None

    def encoded(self, spare_rows: int = 0) -> Rows:
        """Return the signs of each id's row, and of some more rows whose values are all missing."""
        rows = len(self.ids) + spare_rows
        if not self.slots:
            nothing = np.zeros((rows, 0), np.uint16)
            return Rows(nothing, np.zeros(0, np.uint64), nothing)
        return encode(self.frame.reindex(range(rows)), Schema(self.slots, "", [], [], 0, ""))


def read_side(source: Source, options: WideDeepOptions) -> Table:
    """In files without a header, the numbers that --types names are those of DATA's columns."""
    hints = options.read_hints
    types = {name: kind for name, kind in hints.types.items() if not name.isdigit()}
    hints = dataclasses.replace(hints, types=types, described=(), tabular=True)
    return read_table(source, hints)


def describe(
    role: str, table: Table | None, ids: Ids, column: str, options: WideDeepOptions, findings: Findings
) -> Described:
    """Join the table of --users or --items to the `ids` that the events have in `column`."""
    if table is None:
        return Described(ids, np.zeros(len(ids), bool))
    findings.notes += table.notes
    key = _id_column(role, table, ids, column)
    own = ids_in(table, key)
    reasons = {"with no id": is_missing(own), "whose id an earlier row has": keys_of(own).duplicated()}
    kept, dropped = without(table.frame, reasons)
    count_rows(findings, table.name, len(own), dropped)
    all_ids, rows = ids.with_more(own[kept]), table.frame[kept].drop(columns=key)
    numbers = pd.Index(all_ids.find(own[kept]))
    frame = rows.set_axis(numbers)[~numbers.duplicated()].reindex(range(len(all_ids)))
    is_listed = np.isin(np.arange(len(all_ids)), numbers)
    if lacking := int((~is_listed).sum()):
        message = f"{table.name} has no row for {lacking:,} of the {counted(len(ids), role)} that have events."
        (findings.warnings if lacking > len(ids) / 2 else findings.notes).append(message)
    if len(all_ids) > len(ids):
        findings.notes.append(f"{table.name} adds {counted(len(all_ids) - len(ids), role)} without events.")
    title = _title_column(table, list(rows.columns))
    return Described(all_ids, is_listed, _slots(role, table, key, options, findings), frame, title)


def _id_column(role: str, table: Table, ids: Ids, column: str) -> str:
    """Return the column that has the events' ids. Its name speaks first, since small numbers match by chance."""
    names = list(table.frame.columns)
    alike = filter(None, [None if column.isdigit() else match_column(table.frame, column)])
    likely = [*alike, *usual_columns(names, role), *named_as(names, ("id",)), *filter(is_named_as_id, names)]
    plain = [name for name in names if not any(map(is_several, table.frame[name].iloc[:100]))]
    for name in dict.fromkeys(name for name in (*likely, *names) if name in plain):
        own = ids_in(table, name).dropna()
        own = own.iloc[:: len(own) // _MATCHED_ROWS + 1]
        is_key = name in likely or own.astype(str).nunique() > len(own) / 2
        if len(own) and is_key and (ids.find(own) != UNKNOWN).any():
            return name
    raise InputError(
        f"--{role}s {table.name} has no column with the ids in {quoted(column)}, such as {ids.texts([0])[0]!r}. "
        f"Its columns: {listing(names, 20)}. If the ids are its index, use reset_index."
    )


def _title_column(table: Table, names: list[str]) -> str | None:
    worded = [name for name in names if pd.api.types.infer_dtype(table.frame[name]) == "string"]
    varied = [name for name in worded if table.frame[name].nunique() > len(table.frame) / 2]
    return next(iter(named_as(names, _TITLE_NAMES) or table.texts(varied) or varied), None)


def _slots(role: str, table: Table, key: str, options: WideDeepOptions, findings: Findings) -> list[Slot]:
    ignored = [match_column(table.frame, name) for name in options.ignore or ()]
    slots = []
    for name in (name for name in table.frame.columns if name not in (key, *ignored)):
        if not 0 < len(own := plain_slots(table, name)) <= _MOST_SLOTS_OF_A_COLUMN:
            findings.add_unused([f"{name} of {table.name}"])
            continue
        # The name goes into each sign, and so keeps a user's country apart from an item's.
        slots += [dataclasses.replace(slot, name=f"{role}.{slot.name}", column=name) for slot in own]
    return slots
