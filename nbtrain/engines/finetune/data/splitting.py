"""Which rows are held out. A classifier's split follows from the texts, so that correcting a label moves no row."""

import hashlib
from collections import Counter

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.data.findings import Findings
from nbtrain.data.labels import Labels
from nbtrain.data.sources import Source
from nbtrain.data.splits import HELD_OUT, default_fraction, group_numbers, held_count, hold_out, sample_positions
from nbtrain.data.values import as_texts
from nbtrain.engines.finetune.data.spec import Spec
from nbtrain.engines.finetune.options import FinetuneOptions

_FEWEST_GROUPS = 10


def limited(rows: pd.DataFrame, options: FinetuneOptions) -> np.ndarray:
    """Return the positions that --limit leaves. Marked evaluation rows all stay, and marked training rows come next."""
    if HELD_OUT not in rows.columns or not options.limit or not options.holds_out or isinstance(options.eval, Source):
        return sample_positions(len(rows), options.limit, options.seed)
    held, known = _marks(rows)
    chosen, room = [np.flatnonzero(held)], max(options.limit - held.sum(), options.limit // 2)
    for group in (np.flatnonzero(known & ~held), np.flatnonzero(~known)):
        chosen.append(group[sample_positions(len(group), room, options.seed)])
        room -= len(chosen[-1])
    return np.sort(np.concatenate(chosen))


def held_out(rows: pd.DataFrame, spec: Spec, options: FinetuneOptions, findings: Findings) -> np.ndarray:
    """A mask of the evaluation rows."""
    fraction = options.eval if isinstance(options.eval, float) else default_fraction(len(rows))
    if (marked := _as_marked(rows, fraction, options, findings)) is not None:
        return marked
    if options.split_column:
        return options.held_out(len(rows), fraction, rows[options.split_column])
    if (groups := _natural_groups(rows, spec, findings)) is not None:
        return hold_out(len(rows), fraction, options.seed, groups=groups)
    classes = Labels.of(rows[spec.label]).ids(rows[spec.label]) if spec.task == "classify" else None
    if options.stratify or spec.task in ("regress", "ner"):
        return hold_out(len(rows), fraction, options.seed, strata=classes)
    order = _text_order(rows, spec, options.seed)
    held = np.zeros(len(rows), dtype=bool)
    held[order[: held_count(len(rows), fraction)]] = True
    return held if classes is None else _with_two_classes(held, order, classes, findings)


def fold_numbers(rows: pd.DataFrame, spec: Spec, options: FinetuneOptions, findings: Findings) -> np.ndarray:
    """Each row's fold, from 0."""
    assert options.folds
    groups = rows[options.group] if options.group else _natural_groups(rows, spec, findings)
    order = _text_order(rows, spec, options.seed)
    if options.stratify and groups is None:
        order = order[np.argsort(spec.labels.ids(rows[spec.label])[order], kind="stable")]
    units = np.arange(len(rows)) if groups is None else group_numbers(groups)
    sizes = np.bincount(units)
    if len(sizes) < options.folds:
        what = counted(len(sizes), "row" if groups is None else "group")
        raise InputError(f"--folds {options.folds} needs at least that many, and there are {what}. Lower it.")
    folds, filled = np.empty(len(sizes), dtype=int), np.zeros(options.folds, dtype=int)
    if groups is None:
        folds[order] = np.arange(len(rows)) % options.folds
        return folds
    shuffled = pd.unique(units[order])
    for unit in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        folds[unit] = filled.argmin()
        filled[folds[unit]] += sizes[unit]
    return folds[units]


def _text_order(rows: pd.DataFrame, spec: Spec, seed: int) -> np.ndarray:
    """The rows shuffled by a hash of their texts, which no other row's presence or place changes."""
    seen, keys = Counter[str](), []
    for texts in zip(*(as_texts(rows[name]) for name in spec.text), strict=True):
        seen[text := "\0".join(texts)] += 1
        keys.append(hashlib.blake2b(f"{seed} {seen[text]} {text}".encode(errors="replace"), digest_size=8).digest())
    return np.argsort(np.frombuffer(b"".join(keys), ">u8"), kind="stable")


def _with_two_classes(held: np.ndarray, order: np.ndarray, classes: np.ndarray, findings: Findings) -> np.ndarray:
    """A side with a single class is of no use, so there, and only there, the labels have a say."""
    for side, name in ((False, "training"), (True, "evaluation")):
        inside, outside = order[held[order] == side], order[held[order] != side]
        # Training must keep a row of the class that it gives up.
        spare = np.bincount(classes[outside], minlength=classes.max() + 1) > side
        others = outside[(classes[outside] != classes[inside[0]]) & spare[classes[outside]]]
        if len(inside) > 1 and len(set(classes[inside].tolist())) == 1 and len(others):
            held[[inside[-1], others[0]]] = not side, side
            findings.notes.append(f"The {name} rows would all have had one label, so one was swapped for another.")
    return held


def _natural_groups(rows: pd.DataFrame, spec: Spec, findings: Findings) -> pd.Series | None:
    """Questions on one context, and pairs with one query, would give each other away."""
    if spec.task != "qa" and spec.pairing not in ("pairs", "triplets"):
        return None
    column = rows[spec.text[1 if spec.task == "qa" else 0]]
    groups = pd.Series(as_texts(column), name=column.name)
    if not _FEWEST_GROUPS <= groups.nunique() < len(groups):
        return None
    findings.notes.append(f"Rows with the same {column.name} stay on one side of the split.")
    return groups


def _as_marked(rows: pd.DataFrame, fraction: float, options: FinetuneOptions, findings: Findings) -> np.ndarray | None:
    if HELD_OUT not in rows.columns:
        return None
    held, known = _marks(rows)
    share = held.sum() / max(known.sum(), 1)
    if not 0 < held.sum() < len(rows) or (options.eval and abs(share - fraction) > fraction / 4 + 2 / len(rows)):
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
