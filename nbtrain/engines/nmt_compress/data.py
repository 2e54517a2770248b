"""Clean the pairs and hold some out."""

import math

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.data.columns import Table, marked_rows, unheeded_marks, without
from nbtrain.data.copies import text_families
from nbtrain.data.findings import EXAMPLES, Example, Findings, count_rows
from nbtrain.data.limits import SENTENCE_CHARACTERS
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import Keys, Split, split_rows
from nbtrain.data.values import as_texts, is_blank
from nbtrain.engines.nmt_compress.options import NmtOptions
from nbtrain.engines.nmt_compress.readers import Pairs, read_pairs

_LOOSE_WINDOW, _SHIFT_WINDOWS = 200, (10, 24, 60, 200)
_FALSE_ALARMS = 0.002
"""The chance that lengths which have nothing to do with each other are taken for a shift."""


def look_for_misalignment(frame: pd.DataFrame, name: str, findings: Findings) -> None:
    source, target = (np.log(frame.iloc[:, side].str.len().to_numpy(dtype=float)) for side in (0, 1))
    advice = "Check that they are translations of each other there."
    if shift := _first_shift(source, target):
        start, lag = shift
        findings.warnings.append(
            f"{name}: the two sides' lengths do not go together from about index {frame.index[start]}, and do if the "
            f"target is moved {'up' if lag > 0 else 'down'} by {counted(abs(lag), 'row')}. {advice}"
        )
    elif (window := min(_LOOSE_WINDOW, len(frame))) >= 20:
        starts = _starts(len(frame), window, window)
        fits, spreads = _correlations(source, target, starts, window)
        # A file sorted by length has stretches in which lengths say nothing.
        if len(loose := starts[(fits < 0.2) & (spreads > 0.2)]):
            rows = counted(min(len(loose) * window, len(frame)), "row")
            findings.warnings.append(
                f"{name}: the two sides' lengths do not go together in {rows}, from index {frame.index[loose[0]]}. "
                + advice
            )


def _first_shift(source: np.ndarray, target: np.ndarray) -> tuple[int, int] | None:
    """Return where a stretch fits the targets a row or two away clearly better than its own, and how far away."""
    found = []
    for lag in (1, -1, 2, -2):
        ours = np.arange(max(-lag, 0), len(source) - max(lag, 0))
        for window in {min(size, len(ours)) for size in _SHIFT_WINDOWS} if len(ours) >= 6 else ():
            starts = _starts(len(ours), window, window // 2)
            own, _ = _correlations(source[ours], target[ours], starts, window)
            moved, _ = _correlations(source[ours], target[ours + lag], starts, window)
            # Fisher's test, allowing for the number of stretches. Short ones are tried only in small files.
            least = math.tanh(math.sqrt(2 * math.log(4 * len(starts) / _FALSE_ALARMS) / (window - 3)))
            if window > _SHIFT_WINDOWS[0] or len(source) < _LOOSE_WINDOW:
                found += [(int(ours[start]), lag) for start in starts[(moved > least) & (own < moved - 0.3)][:1]]
    return min(found, key=lambda shift: (abs(shift[1]), shift[0]), default=None)


def _starts(rows: int, window: int, step: int) -> np.ndarray:
    return np.unique([*range(0, rows - window + 1, step), rows - window])


def _correlations(
    first: np.ndarray, second: np.ndarray, starts: np.ndarray, window: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the correlation in each stretch, with the first side's standard deviation there.

    NaN where a side does not vary.
    """

    def means(values: np.ndarray) -> np.ndarray:
        sums = np.concatenate([[0], np.cumsum(values)])
        return np.asarray(sums[starts + window] - sums[starts]) / window

    spreads = [np.sqrt((means(side**2) - means(side) ** 2).clip(0)) for side in (first, second)]
    scale = np.where(np.minimum(*spreads) > 0.01, spreads[0] * spreads[1], np.nan)
    return (means(first * second) - means(first) * means(second)) / scale, spreads[0]


def tidy(column: pd.Series) -> list[str]:
    """Any run of white space becomes one space, and a missing value becomes empty."""
    return [
        "" if gone else " ".join(text.split()) for text, gone in zip(as_texts(column), is_blank(column), strict=True)
    ]


def sides(frame: pd.DataFrame) -> tuple[list[str], list[str]]:
    return frame.iloc[:, 0].tolist(), frame.iloc[:, 1].tolist()


def clean_pairs(source: Source, src: str | None, tgt: str | None, hints: ReadHints, findings: Findings) -> Pairs:
    pairs = read_pairs(source, src, tgt, hints)
    names = [pairs.src, pairs.tgt]
    overlong = np.any(
        [[isinstance(cell, str) and len(cell) > SENTENCE_CHARACTERS for cell in pairs.frame[name]] for name in names],
        axis=0,
    )
    frame = pairs.frame.assign(**{name: tidy(pairs.frame[name].mask(overlong)) for name in names})
    reasons = marked_rows(pairs.frame, names) | {
        f"with a side of over {SENTENCE_CHARACTERS:,} characters": overlong,
        "with an empty side": ((frame[pairs.src] == "") | (frame[pairs.tgt] == "")).to_numpy(),
    }
    kept, dropped = without(frame, reasons)
    findings.notes += pairs.notes
    count_rows(findings, source.name, len(frame), dropped)
    if not kept.any():
        raise InputError(f"{source.name} has no pair with text on both sides. Check --src and --tgt.")
    pairs.frame = frame[kept]
    return pairs


def unused_of(pairs: Pairs, options: NmtOptions) -> list[str]:
    return [name for name in pairs.unused if name.casefold() not in map(str.casefold, options.shaping_columns)]


def examples(pairs: pd.DataFrame, options: NmtOptions) -> list[Example]:
    """Nothing is truncated: a pair that is too long is left out whole, and each word is at least a piece."""
    src, tgt = pairs.columns[:2]
    return [
        [(f"{src}: {options.prefix or ''}{source} → {tgt}: ", False), (target, True)]
        for source, target in zip(*sides(pairs[:100]), strict=True)
        if max(source.count(" "), target.count(" ")) < options.max_length
    ][:EXAMPLES]


def prepare(options: NmtOptions, findings: Findings) -> Split:
    """Split the pairs. In both frames, the first column is the source and the second the target."""

    def read(source: Source) -> pd.DataFrame:
        return clean_pairs(source, options.src, options.tgt, options.read_hints, findings).frame

    pairs = clean_pairs(options.data, options.src, options.tgt, options.read_hints, findings)
    findings.add_unused(unused_of(pairs, options))
    findings.warnings += unheeded_marks(pairs.frame, findings.unused)
    findings.marked = examples(pairs.frame, options)
    look_for_misalignment(pairs.frame, options.data.name, findings)
    held = read(options.eval) if isinstance(options.eval, Source) else None
    tested = read(options.test) if options.test else None
    split = split_rows(
        Table(options.data.name, pairs.frame), held, tested, keys_of_pairs, options.split_settings, findings
    )
    _look_for_repeats(split.train, options.data.name, findings)
    return split


def keys_of_pairs(pairs: pd.DataFrame) -> Keys:
    sources, targets = sides(pairs)
    return Keys(sources, near=text_families, links=[targets])


def _look_for_repeats(frame: pd.DataFrame, name: str, findings: Findings) -> None:
    distinct = frame.iloc[:, :2].drop_duplicates().iloc[:, 0]
    if len(several := distinct[distinct.duplicated()].unique()):
        findings.notes.append(
            f"{name} has differing translations of {counted(len(several), 'sentence')}, such as {several[0][:60]!r}."
        )
    if (copied := int((frame.iloc[:, 0] == frame.iloc[:, 1]).sum())) > len(frame) / 5:
        findings.warnings.append(
            f"{name}: {counted(copied, 'pair')} are the same on both sides. Check --src and --tgt."
        )


def require_sentences(source: Source, index: pd.Index, rows: list[list[int]], most: int) -> None:
    for label, ids in zip(index, rows, strict=True):
        if len(ids) > most:
            raise InputError(
                f"{source.name}, row {label}: {len(ids):,} pieces, and the model takes {most}. Split it into sentences."
            )
