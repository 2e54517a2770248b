"""Which rows are trained on and which are evaluated. Every engine's split is made here.

A row's side follows from a hash of its input, so that correcting a label or reordering the data moves no row.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.data.columns import Table, find_column, find_columns, match_column, split_names
from nbtrain.data.copies import Families, connected, copy_numbers, recurring
from nbtrain.data.findings import Findings, count_dropped
from nbtrain.data.times import latest
from nbtrain.data.values import is_blank

DEFAULT_FRACTION = 0.1
DEFAULT_MOST_ROWS = 5000
_FEWEST_RECORDS = 10
"""Fewer than this are whole documents, which must be divided."""
HELD_OUT = "nbtrain_held_out"
"""A column of `run.corrected` that says which rows were evaluated. With it, dropping rows moves no others."""


@dataclass(frozen=True)
class Begun:
    """The split that a stage stored when it began, and keeps when it is resumed."""

    held: pd.Index | None = None
    train_rows: int | None = None
    folds: Mapping[int, pd.Index] = field(default_factory=dict)
    """The rows of each fold that has begun, from 0."""


@dataclass(frozen=True)
class SplitSettings:
    seed: int = 0
    share: float | None = None
    """The share to hold out, which may be 0. By default it is a tenth, up to `most_rows`."""
    most_rows: int = DEFAULT_MOST_ROWS
    group: str | None = None
    split_by: str | None = None
    limit: int | None = None
    folds: int | None = None
    stratify: bool = False
    keep_overlap: bool = False
    begun: Begun = field(default_factory=Begun)
    is_mapped: bool = False
    """Whether rows that share an index were made of one record, by --map."""

    def columns(self, table: Table) -> list[str]:
        """Return the table's columns that --group or --split-by names."""
        if self.group:
            return find_columns(table, self.group.split(","), "--group")
        return [find_column(table, self.split_by, "--split-by")] if self.split_by else []

    def fraction(self, rows: int) -> float:
        return default_fraction(rows, self.most_rows) if self.share is None else self.share


@dataclass(frozen=True)
class Keys:
    """What an engine says of its rows, with a value for each."""

    inputs: Sequence[str]
    """Rows with the same input are copies, whatever its case, width, spacing and punctuation."""
    near: Families | None = None
    """Finds those that are nearly the same, such as texts which differ by a word or so. They are copies too."""
    links: Sequence[Sequence[str]] = ()
    """Rows that share one of these are as good as copies, as two pairs with one translation are."""
    kin: pd.Series | None = None
    """Rows that share this would give each other away, as questions on one context do."""
    classes: np.ndarray | None = None
    are_copies: bool = True
    """False if rows are equal by chance, as those of a few small categories are."""

    @cached_property
    def distinct(self) -> Sequence[str]:
        """Return the inputs, with those that are equal by chance told apart."""
        if self.are_copies:
            return self.inputs
        texts = pd.Series(self.inputs, dtype=object)
        return [f"{text} {number}" for text, number in zip(texts, texts.groupby(texts).cumcount(), strict=True)]


@dataclass
class Split:
    train: pd.DataFrame
    eval: pd.DataFrame
    positions: tuple[np.ndarray, np.ndarray]
    """Where the training and the evaluation rows lie among those that were split. --eval's own rows have no place."""
    folds: np.ndarray | None = None
    """Each training row's fold, under --folds."""
    units: np.ndarray | None = None
    """A number for each row that is evaluated, which copies and the rows of one group share."""

    def of_fold(self, number: int) -> Self:
        assert self.folds is not None
        rows, places, held = self.train, self.positions[0], self.folds == number
        return dataclasses.replace(
            self, train=rows[~held], eval=rows[held], positions=(places[~held], places[held]), units=None
        )


def split_rows(
    table: Table,
    held: pd.DataFrame | None,
    tested: pd.DataFrame | None,
    keys_of: Callable[[pd.DataFrame], Keys],
    settings: SplitSettings,
    findings: Findings,
) -> Split:
    """Split a table's usable rows. `held` are the rows of --eval, if that names data, and `tested` those of --test."""
    is_split_here = held is None and settings.share != 0 and not settings.folds
    places = _limited(table.frame, settings, keeps_marked=is_split_here)
    rows = table.frame.iloc[places]
    keys = keys_of(rows)
    is_held = (
        held_out(Table(table.name, rows), keys, settings, findings) if is_split_here else np.zeros(len(rows), bool)
    )
    # A split by time or by groups can part copies, and so is treated as data from elsewhere is.
    may_recur = held is not None or (is_split_here and (settings.split_by or settings.group))
    held = rows[is_held] if held is None else held
    sides = {"evaluation": held if may_recur else None, "test": tested}
    seen = {
        side: recurring(keys.inputs, keys_of(frame).inputs, near=keys.near)[~is_held] & keys.are_copies
        for side, frame in sides.items()
        if frame is not None
    }
    is_trained = ~is_held
    if seen:
        is_trained[~is_held] = ~overlap_left_out(seen, table.name, settings, findings)
    split = Split(rows[is_trained], held, (places[is_trained], places[is_held]))
    evaluated = Table(table.name, split.train if settings.folds else split.eval)
    if settings.folds:
        split.folds = _fold_numbers(evaluated, keys_of(split.train), settings, findings)
        findings.notes.append(
            f"Each row is evaluated once, by one of {settings.folds} models that did not train on it."
        )
    if len(evaluated.frame):
        split.units = units_of(evaluated.frame, keys_of(evaluated.frame), settings.group)
    findings.train_rows, findings.eval_rows = len(split.train), len(evaluated.frame)
    return split


def held_out(table: Table, keys: Keys, settings: SplitSettings, findings: Findings) -> np.ndarray:
    """Return a mask of the evaluation rows. Both sides get at least one row."""
    rows = table.frame
    if (stored := _mask_of(settings.begun.held, rows.index)) is not None:
        return stored
    if (marked := _as_marked(rows, settings, findings)) is not None:
        return marked
    wanted = held_count(len(rows), settings.fraction(len(rows)))
    if settings.split_by:
        return latest(rows[settings.columns(table)[0]], wanted)
    units = _units(table, keys, settings, findings)
    order = _unit_order(units, keys.distinct, settings.seed)
    if settings.stratify and keys.classes is not None:
        classes = keys.classes[np.unique(units, return_index=True)[1]]
        share = held_count(len(classes), settings.fraction(len(rows)))
        return np.asarray(stratified(classes, share, settings.seed)[units])
    sizes = np.bincount(units)
    is_chosen = _first_units(sizes, order, wanted, may_exceed=False)
    if sizes[is_chosen].sum() != wanted:
        is_chosen = _first_units(sizes, order, wanted)
    if keys.classes is not None and not settings.group:
        _mix_classes(is_chosen, order, units, keys.classes, findings)
    return np.asarray(is_chosen[units])


def overlap_left_out(
    seen: Mapping[str, np.ndarray], name: str, settings: SplitSettings, findings: Findings
) -> np.ndarray:
    """Return a mask of the training rows to leave out. `seen` marks those that the evaluation or the test data has."""
    masks = np.array(list(seen.values()))
    leaves = sides_left_out({side: int(mask.sum()) for side, mask in seen.items()}, masks.shape[1], findings)
    is_left_out = np.asarray(masks[[side in leaves for side in seen]].any(axis=0))
    if is_left_out.all() and is_left_out.any():
        raise InputError(f"Every row of {name} is in the --eval or the --test data too. Give other data to train on.")
    kept = masks.shape[1] - int(is_left_out.sum())
    return is_left_out & leaves_out(leaves, masks.shape[1], kept, name, settings, findings)


def sides_left_out(seen: Mapping[str, int], rows: int, findings: Findings) -> list[str]:
    """Return the sides whose rows can be left out of training. `seen` counts how many of its `rows` each has."""
    if "test" in seen:
        findings.overlaps_test = findings.overlaps_test or 0 < seen["test"] < rows
    for side in (side for side, count in seen.items() if count == rows > 0):  # That would leave nothing.
        flag = "--test" if side == "test" else "--eval"
        findings.warnings.append(f"Every training row is in the {side} data too. Give {flag} other data.")
        if side != "test":
            findings.flaw = "All the training rows were evaluated too, so this says nothing of new rows."
    return [side for side, count in seen.items() if 0 < count < rows]


def leaves_out(sides: list[str], rows: int, kept: int, name: str, settings: SplitSettings, findings: Findings) -> bool:
    """Say whether to train on only the `kept` of the `rows`, since the others are in these sides. The user is told."""
    if kept == rows:
        return False
    seen, data = counted(rows - kept, "row"), f"the {' or '.join(sides)} data"
    if settings.keep_overlap or settings.begun.train_rows == rows:
        findings.warnings.append(f"{name}: {seen} are trained on and also in {data}, which flatters the scores.")
        return False
    count_dropped(findings, name, rows - kept)
    message = f"{name}: left {seen} out of training, since {data} has them too."
    (findings.warnings if kept < 0.8 * rows else findings.notes).append(message)
    return True


def default_fraction(rows: int, most_rows: int = DEFAULT_MOST_ROWS) -> float:
    """Return a tenth, or less where that would be more rows than a steady estimate needs."""
    return min(DEFAULT_FRACTION, most_rows / max(rows, 1))


def sample_positions(rows: int, limit: int | None, seed: int) -> np.ndarray:
    if limit is None or limit >= rows:
        return np.arange(rows)
    return np.sort(np.random.default_rng(seed).choice(rows, limit, replace=False))


def held_count(rows: int, fraction: float) -> int:
    if rows < 2:
        raise InputError("One row is too few to split. Give more data, or separate evaluation data with --eval.")
    return min(max(round(rows * fraction), 1), rows - 1)


def hold_out_unseen(
    rows: int, fraction: float, settings: SplitSettings, values: pd.DataFrame | None = None
) -> np.ndarray:
    """Return a mask for data that is too large to hold. `values` are the columns of --group or --split-by."""
    wanted = held_count(rows, fraction)
    if values is None:
        return stratified(np.zeros(rows, dtype=int), wanted, settings.seed)
    if settings.split_by:
        return latest(values.iloc[:, 0], wanted)
    units = group_numbers(values)
    _require_groups(units, settings)
    order = np.random.default_rng(settings.seed).permutation(units.max() + 1)
    return np.asarray(_first_units(np.bincount(units), order, wanted)[units])


def stratified(strata: np.ndarray, wanted: int, seed: int) -> np.ndarray:
    """Return a mask to which each class gives its share, while it keeps a row for training."""
    _, classes, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    order = np.random.default_rng(seed).permutation(len(strata))
    rank = np.empty(len(strata))
    rank[order] = pd.Series(classes[order]).groupby(classes[order]).cumcount().to_numpy()
    priority = np.where(rank == sizes[classes] - 1, np.inf, (rank + 0.5) / sizes[classes])
    priority[(rank == 0) & (sizes[classes] > 1)] -= 1  # Even a rare class is evaluated.
    chosen = order[np.argsort(priority[order], kind="stable")[:wanted]]
    held = np.zeros(len(strata), dtype=bool)
    held[chosen[np.isfinite(priority[chosen])]] = True
    if not held.any():
        raise InputError("Every label occurs only once, so there is nothing to learn or hold out. Check --label.")
    return held


def _limited(rows: pd.DataFrame, settings: SplitSettings, *, keeps_marked: bool) -> np.ndarray:
    """Return the positions that --limit leaves. Marked evaluation rows all stay, and marked training rows come next."""
    if HELD_OUT not in rows.columns or not settings.limit or not keeps_marked:
        return sample_positions(len(rows), settings.limit, settings.seed)
    held, known = _marks(rows)
    chosen, room = [np.flatnonzero(held)], max(settings.limit - held.sum(), settings.limit // 2)
    for group in (np.flatnonzero(known & ~held), np.flatnonzero(~known)):
        chosen.append(group[sample_positions(len(group), room, settings.seed)])
        room -= len(chosen[-1])
    return np.sort(np.concatenate(chosen))


def _mask_of(stored: pd.Index | None, index: pd.Index) -> np.ndarray | None:
    """Return where stored rows lie, unless their index no longer tells them from the others."""
    if stored is None:
        return None
    mask = index.isin(stored)
    return mask if 0 < mask.sum() == len(stored) < len(index) else None


def _units(table: Table, keys: Keys, settings: SplitSettings, findings: Findings) -> np.ndarray:
    """Number the sets of rows that must stay on one side."""
    ties = _ties(table, keys, settings)
    if settings.group:
        _require_groups(ties[-1], settings)
    elif keys.kin is not None and 1 < keys.kin.nunique() < len(keys.kin):
        findings.notes.append(f"Rows with the same {keys.kin.name} stay on one side of the split.")
    units = connected(ties)
    if settings.group and not units.any():  # A few common inputs may join all groups, which the user asked to part.
        return ties[-1]
    if not units.any():
        findings.warnings.append(f"The rows of {table.name} are all copies of each other. Check its columns.")
        findings.flaw = "The evaluation rows are copies of the training rows, so this says nothing of new rows."
        return np.arange(len(units))
    return units


def _ties(table: Table, keys: Keys, settings: SplitSettings) -> list[np.ndarray]:
    """Number the rows in each of the ways that they can belong together. Groups come last."""
    ties = [copy_numbers(keys.distinct, near=keys.near), *map(copy_numbers, keys.links)]
    if keys.kin is not None and keys.kin.nunique() > 1:
        ties.append(copy_numbers(keys.kin.tolist()))
    if settings.is_mapped and _FEWEST_RECORDS <= table.frame.index.nunique() < len(table.frame):
        ties.append(pd.factorize(table.frame.index)[0])
    if settings.group:
        ties.append(group_numbers(table.frame[settings.columns(table)]))
    return ties


def _require_groups(units: np.ndarray, settings: SplitSettings) -> None:
    if not units.any():
        problem = "joins all rows through shared values" if "," in str(settings.group) else "has one value"
        raise InputError(f"--group {settings.group} {problem}, so no group can be held out. Choose another column.")


def group_numbers(columns: pd.DataFrame) -> np.ndarray:
    """Number the groups from 0. Rows that share any column's value are one, and a missing value joins nothing."""
    ties = []
    for _, values in columns.items():
        codes = pd.factorize(values.astype(str).where(~is_blank(values)))[0]
        loners = codes < 0
        codes[loners] = codes.max() + 1 + np.arange(loners.sum())
        ties.append(codes)
    return connected(ties) if ties[1:] else ties[0]


def _unit_order(units: np.ndarray, inputs: Sequence[str], seed: int) -> np.ndarray:
    """Shuffle the units by a hash of an input of each, which no other unit's presence or place changes."""
    first: dict[int, str] = {}
    for unit, text in zip(units.tolist(), inputs, strict=True):
        first[unit] = min(text, first.get(unit, text))
    texts = (f"{seed} 1 {first[unit]}".encode(errors="replace") for unit in range(len(first)))
    hashes = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
    return np.argsort(np.frombuffer(hashes, ">u8"), kind="stable")


def _first_units(sizes: np.ndarray, order: np.ndarray, wanted: int, *, may_exceed: bool = True) -> np.ndarray:
    """Take each unit in turn if it brings the count of rows nearer to the wanted one. One is always left."""
    is_chosen, total, count = np.zeros(len(sizes), dtype=bool), 0, 0
    for unit in order:
        if total >= wanted or count == len(sizes) - 1:
            break
        excess = total + sizes[unit] - wanted
        if excess <= 0 or (may_exceed and excess < wanted - total):
            is_chosen[unit], total, count = True, total + sizes[unit], count + 1
    if not count:
        is_chosen[sizes.argmin()] = True
    return is_chosen


def _mix_classes(
    is_chosen: np.ndarray, order: np.ndarray, units: np.ndarray, of_rows: np.ndarray, findings: Findings
) -> None:
    """Swap two units if a side has a single class. Only here do the labels have a say."""
    classes = of_rows[np.unique(units, return_index=True)[1]]
    for side, name in ((False, "training"), (True, "evaluation")):
        inside, outside = order[is_chosen[order] == side], order[is_chosen[order] != side]
        labels = of_rows[is_chosen[units] == side]
        # Training must keep a unit of the class that it gives up.
        is_spare = np.bincount(classes[outside], minlength=of_rows.max() + 1) > side
        others = outside[(classes[outside] != labels[0]) & is_spare[classes[outside]]]
        if len(labels) > 1 and (labels == labels[0]).all() and len(others):
            is_chosen[others[0]] = side
            is_chosen[inside[-1]] = side if len(inside) == 1 else not side
            findings.notes.append(f"The {name} rows would all have had one label, so one was swapped for another.")


def _fold_numbers(table: Table, keys: Keys, settings: SplitSettings, findings: Findings) -> np.ndarray:
    """Return each row's fold, from 0. Folds that have begun keep their rows."""
    assert settings.folds
    units = _units(table, keys, settings, findings)
    sizes, order = np.bincount(units), _unit_order(units, keys.distinct, settings.seed)
    if len(sizes) < settings.folds:
        what = counted(len(sizes), "row" if len(sizes) == len(units) else "group")
        raise InputError(f"--folds {settings.folds} needs at least that many, and there are {what}. Lower it.")
    if settings.stratify and keys.classes is not None:
        classes = keys.classes[np.unique(units, return_index=True)[1]]
        order = order[np.argsort(classes[order], kind="stable")]
    folds, filled = np.full(len(units), -1), np.zeros(settings.folds)
    for number, stored in settings.begun.folds.items():
        if (mask := _mask_of(stored, table.frame.index)) is not None:
            folds[mask], filled[number] = number, np.inf
    sizes = np.bincount(units[folds < 0], minlength=len(sizes))
    of_units = np.empty(len(sizes), dtype=int)
    for unit in order[np.argsort(-sizes[order], kind="stable")]:
        of_units[unit] = filled.argmin()
        filled[of_units[unit]] += sizes[unit]
    return np.where(folds < 0, of_units[units], folds)


def _as_marked(rows: pd.DataFrame, settings: SplitSettings, findings: Findings) -> np.ndarray | None:
    if HELD_OUT not in rows.columns:
        return None
    held, known = _marks(rows)
    fraction = settings.fraction(len(rows))
    share = held.sum() / max(known.sum(), 1)
    if not 0 < held.sum() < len(rows) or (settings.share and abs(share - fraction) > fraction / 4 + 2 / len(rows)):
        findings.warnings.append(f"{HELD_OUT} marks {share:.0%} of the rows, which does not fit. They are split anew.")
        return None
    added = f" Rows with no mark ({(~known).sum():,}) are trained on." if not known.all() else ""
    findings.notes.append(f"The evaluation rows are those that {HELD_OUT} marks. Drop it for a new split.{added}")
    return held


def _marks(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows are marked as held out, and which have any mark."""
    marks = rows[HELD_OUT].astype(str).str.casefold()
    held = marks.isin(("true", "1", "1.0")).to_numpy()
    return held, held | marks.isin(("false", "0", "0.0")).to_numpy()


def units_of(frame: pd.DataFrame, keys: Keys | None, group: str | None) -> np.ndarray | None:
    """Number the rows that are not independent of each other. The frame need not have the columns of `group`."""
    named = split_names(frame, group) if group else []
    columns = list(filter(None, (match_column(frame, name) for name in named)))
    ties = _ties(Table("", frame), keys, SplitSettings()) if keys else []
    ties += [group_numbers(frame[columns])] if columns else []
    if not ties or not len(frame):
        return None
    return units if (units := connected(ties)).any() else ties[-1]
