"""Read a log of events and its tables, and hold out each user's latest events. It needs no framework."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted, listing
from nbtrain.data.columns import Table, align_table, match_column, quoted, unused_fields, without
from nbtrain.data.findings import EXAMPLES, Findings, count_dropped, count_rows, histogram, show_kinds
from nbtrain.data.reader import is_quick, read_head, read_table
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import DEFAULT_FRACTION, sample_positions
from nbtrain.data.values import as_numbers, is_missing
from nbtrain.engines.base import require_room, with_target
from nbtrain.engines.widedeep.options import WideDeepOptions
from nbtrain.engines.widedeep.recommend.columns import Columns, find_columns, seconds_of
from nbtrain.engines.widedeep.recommend.ids import UNKNOWN, Ids, ids_in, keys_of
from nbtrain.engines.widedeep.recommend.log import Log
from nbtrain.engines.widedeep.recommend.metrics import MEASURES, Truth
from nbtrain.engines.widedeep.recommend.tables import Described, describe, read_side
from nbtrain.training.evaluation import choose_metric

MOST_EVALUATED_USERS = 10_000
_EXACT_FLOATS = {4: 2**24, 8: 2**53}
"""By a float's bytes, the size up to which it holds every whole number."""
_SHOWN_HISTORY, _MOSTLY = 4, 0.95


@dataclass
class Dataset:
    columns: Columns
    users: Described
    items: Described
    log: Log
    is_held: np.ndarray
    """Which of the log's events are held out. With --eval data, none is."""
    truth: Truth

    def titles(self) -> pd.Series | None:
        return None if self.items.title is None else self.items.frame[self.items.title].astype("str")


def check(options: WideDeepOptions, *, thorough: bool) -> tuple[WideDeepOptions, Findings]:
    """Name the columns, and read everything unless that would keep the user waiting."""
    require_room(options)
    options = dataclasses.replace(options, best_by=choose_metric(options.best_by, tuple(MEASURES), options.metric))
    findings = Findings()
    table = read_head(options.data, options.read_hints, known_columns=options.named_columns, thorough=thorough)
    columns = find_columns(table, options, findings)
    findings.add_unused(unused_fields(table, columns.used))
    sources = [one for one in (options.data, options.users, options.items, options.eval) if isinstance(one, Source)]
    if thorough or all(is_quick(one) and (one.frame is None or len(one.frame) < 500_000) for one in sources):
        data = _dataset(table, columns, options, findings)
        if options.test and (thorough or is_quick(options.test)):
            tested = read_events(options.test, columns, options.read_hints)
            _scored(Truth.of(tested, columns, data.users.ids, data.items.ids), data.log, "--test", findings)
    return dataclasses.replace(options, user=columns.user, item=columns.item), findings


def read(options: WideDeepOptions, findings: Findings) -> Dataset:
    table = read_table(options.data, options.read_hints, known_columns=options.named_columns)
    return _dataset(table, find_columns(table, options, findings), options, findings)


def read_events(source: Source, columns: Columns, hints: ReadHints, findings: Findings | None = None) -> pd.DataFrame:
    """Return the events of other data than the training data, with its columns named as there."""
    table = read_table(source, hints, known_columns=[columns.user, columns.item])
    has_label = columns.label is not None and match_column(table.frame, columns.label) is not None
    wanted = [columns.user, columns.item, *filter(None, [columns.label] * has_label)]
    table = align_table(table, wanted, columns.all, columns.label, from_file=source.frame is None)
    return _events(table, columns, findings or Findings()).frame


def _events(table: Table, columns: Columns, findings: Findings) -> Table:
    """Return the rows that are events, with their users and items as ids."""
    ids = {name: ids_in(table, name) for name in (columns.user, columns.item)}
    for name, cells in ((name, table.frame[name]) for name in ids):
        if cells.dtype.kind == "f" and cells.abs().max() > _EXACT_FLOATS.get(cells.to_numpy().itemsize, np.inf):
            findings.warnings.append(
                f"{table.name}: {name} holds floats that are too large to be exact, so different ids may have become "
                "one. Read that column as text, or give nbtrain the file."
            )
    reasons = {f"with no {name}": is_missing(cells) for name, cells in ids.items()}
    reasons[f"whose {columns.label} is not {listing(columns.positive)}"] = ~columns.is_event(table.frame)
    kept, dropped = without(table.frame, reasons)
    findings.notes += table.notes
    count_rows(findings, table.name, len(kept), dropped)
    if not kept.any():
        why = " or ".join(reason for reason, rows in dropped.items() if len(rows))
        raise InputError(f"{table.name} has no events: it has only rows {why}. Check --user, --item and --label.")
    frame = table.frame.assign(**{name: cells.array for name, cells in ids.items()})[kept]
    return Table(table.name, frame, table.whole, table.declared)


def _dataset(table: Table, columns: Columns, options: WideDeepOptions, findings: Findings) -> Dataset:
    sides = [read_side(source, options) if source else None for source in (options.users, options.items)]
    _require_named_columns([table, *filter(None, sides)], options)
    own_types = {name: kind for name, kind in options.read_hints.types.items() if match_column(table.frame, name)}
    show_kinds(findings, table, dataclasses.replace(options.read_hints, types=own_types))
    events = _limited(_events(table, columns, findings), columns, options)
    users, items = (
        describe(role, side, Ids.of(events.frame[name]), name, options, findings)
        for role, side, name in zip(("user", "item"), sides, (columns.user, columns.item), strict=True)
    )
    log, rows = _as_log(events, columns, users.ids, items.ids, options, findings)
    if isinstance(options.eval, Source):
        is_held = np.zeros(len(log), bool)
        held = read_events(options.eval, columns, options.read_hints, findings)
        log = dataclasses.replace(log, asks_at_end=_is_later(Table(options.eval.name, held), columns, log))
    else:
        is_held = _latest(log, options, table.name, findings)
        held = events.frame.iloc[np.sort(rows[is_held])]
    trained = log.take(~is_held)
    truth = _scored(Truth.of(held, columns, users.ids, items.ids), trained, "--eval", findings)
    data = Dataset(columns, users, items, log, is_held, truth)
    _summarise(data, trained, findings)
    return data


def _scored(events: Truth, log: Log, flag: str, findings: Findings) -> Truth:
    """Return the events that a model of this log could recommend, and count the others."""
    if not len(kept := events.without_repeats(log)):
        raise InputError(f"Every {flag} event is in the training data too. Give later events, or leave {flag} out.")
    if repeats := len(events) - len(kept):
        findings.notes.append(
            f"{repeats:,} of {counted(len(events), 'event')} of {flag} are not scored, since the user already had "
            "the item, and so is never offered it."
        )
    return kept


def _is_later(events: Table, columns: Columns, log: Log) -> bool:
    """Say whether these events come after the whole log, as next week's do, and not only after their own users'."""
    if columns.time is None or columns.time not in events.frame.columns:
        return False
    try:
        return bool((seconds_of(events, columns.time) >= log.end).mean() > _MOSTLY)
    except InputError:  # Scoring them needs no times.
        return False


def _require_named_columns(tables: list[Table], options: WideDeepOptions) -> None:
    for flag, names in (("--ignore", options.ignore or ()), ("--types", options.read_hints.types)):
        for name in (name for name in names if not any(match_column(table.frame, name) for table in tables)):
            known = listing((column for table in tables for column in table.frame.columns), 20)
            raise InputError(f"{flag} names {name!r}, which no table has. The columns: {known}.")


def _limited(events: Table, columns: Columns, options: WideDeepOptions) -> Table:
    """Keep whole users for --limit, since a sample of rows would leave no histories."""
    if not options.limit or options.limit >= len(events.frame):
        return events
    users = pd.factorize(keys_of(events.frame[columns.user]), sort=True)[0]
    order = np.random.default_rng(options.seed).permutation(users.max() + 1)
    count = int(np.searchsorted(np.cumsum(np.bincount(users)[order]), options.limit)) + 1
    return dataclasses.replace(events, frame=events.frame[np.isin(users, order[:count])])


def _as_log(
    events: Table, columns: Columns, user_ids: Ids, item_ids: Ids, options: WideDeepOptions, findings: Findings
) -> tuple[Log, np.ndarray]:
    """Return the log, and the position of each of its events among the rows."""
    users, items = user_ids.find(events.frame[columns.user]), item_ids.find(events.frame[columns.item])
    times = _times(events, columns, users, items, options, findings)
    rows = np.lexsort((items, times, users))
    # Only the first event of a pair stays, so that a held-out item is never in its user's history.
    rows = rows[~pd.Index(users[rows].astype(np.int64) * len(item_ids) + items[rows]).duplicated()]
    if repeats := len(users) - len(rows):
        count_dropped(findings, events.name, repeats)
        (findings.warnings if repeats > len(users) / 2 else findings.notes).append(
            f"{events.name}: in {repeats:,} of {counted(len(users), 'event')} a user returns to an item. Only the "
            "first time counts, since the model recommends items that are new to the user."
        )
    ratings = np.zeros(len(users), np.float32)
    if columns.label and not columns.positive:
        ratings = _standardised(as_numbers(events.frame[columns.label], "Mend it"))
    log = Log(users.astype(np.int32), items.astype(np.int32), times, ratings, (len(user_ids), len(item_ids)))
    return log.take(rows), rows


def _standardised(values: np.ndarray) -> np.ndarray:
    """Go by rank, since counts of plays and sums of money have long tails."""
    shares = pd.Series(values).rank(pct=True)
    return np.asarray(((shares - shares.mean()) / max(shares.std(), 1e-9)).fillna(0), np.float32)


def _times(
    events: Table, columns: Columns, users: np.ndarray, items: np.ndarray, options: WideDeepOptions, findings: Findings
) -> np.ndarray:
    """Return numbers that put the events in order, and say what was assumed for want of times."""
    reason = f"{events.name} has no time column"
    if columns.time:
        seconds = seconds_of(events, columns.time)
        if (is_undated := np.isnan(seconds)).any() and not is_undated.all():
            findings.notes.append(
                f"{counted(int(is_undated.sum()), 'event')} with no readable {columns.time} count as the earliest."
            )
            seconds = np.where(is_undated, np.nanmin(seconds) - 1, seconds)
        if (pd.Series(seconds).groupby(users).nunique() > 1).any():
            return seconds
        reason = f"No user of {events.name} has events at two times in {quoted(columns.time)}"
    if options.split_by == "" or _is_sorted_by_item(events.frame[columns.item], users, items):
        why = '--split-by is ""' if options.split_by == "" else f"{reason}, and its rows are in the order of the items"
        findings.notes.append(f"{why}, so random events of each user are held out. That is easier than later ones.")
        return np.random.default_rng(options.seed).permutation(len(users)).astype(float)
    findings.notes.append(f"{reason}, so later rows are taken as later events. --split-by names a time column.")
    return np.arange(len(users), dtype=float)


def _is_sorted_by_item(own: pd.Series, users: np.ndarray, items: np.ndarray) -> bool:
    """Say whether the rows are in the order of their items, which says nothing of time."""
    order = np.argsort(users, kind="stable")
    if not (is_same_user := np.diff(users[order]) == 0).any():
        return False
    by_value = own.to_numpy(float) if pd.api.types.is_numeric_dtype(own) else items
    rising = [(np.diff(values[order])[is_same_user] >= 0).mean() for values in (by_value, pd.factorize(items)[0])]
    return bool(max(rising) > _MOSTLY)


def _latest(log: Log, options: WideDeepOptions, name: str, findings: Findings) -> np.ndarray:
    """Return a mask of each user's latest events. Those of one moment stay together, and the earliest are kept."""
    assert not isinstance(options.eval, Source)
    users = np.flatnonzero(log.sizes > 1)
    wanted = np.clip(np.round(log.sizes[users] * (options.eval or DEFAULT_FRACTION)), 1, log.sizes[users] - 1)
    cuts = log.first_of_tie[log.starts[users + 1] - wanted.astype(int)]
    # Where the cut falls within a user's first moment, it moves on to the second.
    second_moments = np.searchsorted(log.first_of_tie, log.starts[users], "right")
    cuts = np.maximum(cuts, second_moments)
    has_later = cuts < log.starts[users + 1]
    if not has_later.any():
        raise InputError(
            f"No user of {name} has two items at different times, so there is nothing to hold out or to learn from. "
            "Check --user and --item."
        )
    if single := int((log.sizes > 0).sum() - has_later.sum()):
        findings.notes.append(
            f"{counted(single, 'user')} with events at only one moment are trained on, and not scored."
        )
    chosen = np.flatnonzero(has_later)
    chosen = chosen[sample_positions(len(chosen), None if options.eval else MOST_EVALUATED_USERS, options.seed)]
    first_held = np.full(log.shape[0], len(log))
    first_held[users[chosen]] = cuts[chosen]
    findings.notes.append(
        f"The latest events of {counted(len(chosen), 'user')} are held out. Once they are scored, the model learns "
        "them too, so that it does not recommend what a user has just had."
    )
    return np.asarray(np.arange(len(log)) >= first_held[log.users])


def _summarise(data: Dataset, trained: Log, findings: Findings) -> None:
    findings.train_rows, findings.eval_rows = len(trained), len(data.truth)
    is_seen = np.bincount(trained.items, minlength=trained.shape[1]) > 0
    if new := int(((data.truth.items == UNKNOWN) | ~is_seen[data.truth.items]).sum()):
        (findings.warnings if new > len(data.truth) / 2 else findings.notes).append(
            f"{new:,} of {counted(len(data.truth), 'evaluation event')} are of items that have no event in training. "
            "They count as misses" + ("." if not data.items.slots else ", unless the table of items leads to them.")
        )
    findings.tables["Events for each user"] = histogram(data.log.sizes[data.log.sizes > 0], "events", "users")
    if slots := [*data.users.slots, *data.items.slots]:
        kinds = ["text" if slot.form == "words" else "list" if slot.form == "list" else slot.kind for slot in slots]
        findings.tables["Slots"] = pd.DataFrame({"slot": [slot.name for slot in slots], "kind": kinds})
    titles, findings.marked = data.titles(), []
    for user in np.flatnonzero(trained.sizes > 1)[:EXAMPLES]:
        items = trained.items[trained.starts[user] : trained.starts[user + 1]][-_SHOWN_HISTORY:]
        *earlier, last = names_of(items, data.items.ids, titles)
        findings.marked.append(with_target(f"{data.users.ids.texts([user])[0]}: {'; '.join(earlier)}", last))


def names_of(items: np.ndarray, ids: Ids, titles: pd.Series | None) -> list[str]:
    """Return each item's title, or else its id."""
    own = [None] * len(items) if titles is None else titles.iloc[items].tolist()
    return [
        title if isinstance(title, str) and title else text for title, text in zip(own, ids.texts(items), strict=True)
    ]
