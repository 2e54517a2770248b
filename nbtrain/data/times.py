"""How a column spells its times, what moments they are, and which rows are the latest."""

import re
import warnings
from collections.abc import Iterable

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from nbtrain.core.errors import InputError
from nbtrain.data.values import is_absent, typed

ISO, EPOCH = "ISO8601", "epoch"
"""The spellings that are no format of `strptime`."""
ORDERS = {"dayfirst": "^%[my]", "monthfirst": r"^%d.%m|^%y", "yearfirst": "^%[dm]"}
"""Each with the formats that it rules out."""
SERIAL_DAYS, SERIAL_1970 = (32_874, 51_136), 25_569
"""A spreadsheet counts a date in days. These are 1990, 2040 and 1970."""
FINER_EPOCHS = (1e11, 1e14, 1e17)
"""A count since 1970 above these is of milliseconds, microseconds and nanoseconds."""

_HAS_DATE = (
    r"(?i).*(\d{1,4}[-/.]\d\d?[-/.]\d{2,4}|\d{4}[-/]\d\d?[-/]\d|[a-z]{3}.*\d{4}|\d-[a-z]{3}-\d\d|^\d{8}t\d|\d年\d).*"
)
_SHORT_YEAR = re.compile(r"^(\d\d?([-/.])(?:\d\d?|[A-Za-z]{3})\2)(\d\d)(?!\d)")
_UNKNOWN_TO_PANDAS = (
    *("%d/%b/%Y:%H:%M:%S %z", "%a %b %d %H:%M:%S %z %Y", "%Y-%m-%d %H:%M:%S,%f"),
    *("%Y年%m月%d日", "%Y年%m月%d日 %H:%M", "%Y年%m月%d日 %H:%M:%S"),
)
_OF_DIGITS = {8: ("%Y%m%d", "%y%m%d%H"), 10: ("%Y%m%d%H",), 12: ("%Y%m%d%H%M",), 14: ("%Y%m%d%H%M%S",)}
_YEARS_OF_DIGITS = (1900, 2099)
_EPOCH_SECONDS = (1e8, 4.2e9)
_LONGEST, _TRIED_CELLS = 45, 8


def spellings_of(cells: pd.Series, order: str = "") -> list[str]:
    """Return the spellings that read nine in ten of these present cells, and differ in what they make of them.

    `order` is one of ORDERS, if that is known.
    """
    if pd.api.types.is_numeric_dtype(cells):
        return _of_numbers(cells)
    texts = cells.astype(str).str.strip()
    if texts.str.len().median() > _LONGEST or texts.iloc[:200].str.fullmatch(_HAS_DATE).mean() < 0.9:
        return []
    if texts.str.match(r"\d{4}").mean() > 0.9 and parsed(texts, ISO).notna().mean() > 0.9:
        return [ISO]
    readings = {form: parsed(texts, form) for form in _guesses(texts.iloc[:: len(texts) // _TRIED_CELLS + 1], order)}
    most = max((reading.notna().mean() for reading in readings.values()), default=0)
    forms = [form for form, reading in readings.items() if reading.notna().mean() == most > 0.9]
    # Nearly any short date would parse with its year first, but few are then nearer together.
    spans = {form: readings[form].max() - readings[form].min() for form in forms}
    forms = [form for form in forms if not form.startswith("%y") or spans[form] == min(spans.values())]
    return [form for form in forms if form == forms[0] or not readings[form].equals(readings[forms[0]])]


def _of_numbers(numbers: pd.Series) -> list[str]:
    """Numbers spell a date digit by digit, as 20240131 does, or count from 1970."""
    if pd.api.types.is_bool_dtype(numbers) or not len(numbers := numbers[numbers > 0]):
        return []
    for form in _OF_DIGITS.get(len(str(int(numbers.iloc[0]))), ()) if (numbers % 1 == 0).all() else ():
        if parsed(numbers, form).dt.year.between(*_YEARS_OF_DIGITS).all():
            return [form]
    return [EPOCH] if pd.Series(epoch_seconds(numbers)).between(*_EPOCH_SECONDS).mean() > 0.99 else []


def epoch_seconds(cells: pd.Series) -> np.ndarray:
    """Return counts since 1970 in seconds. Logs write 0 or -1 where they have no time."""
    counts = pd.to_numeric(cells.astype(object), errors="coerce").to_numpy(float, na_value=np.nan)
    is_serial = (counts > SERIAL_DAYS[0]) & (counts < SERIAL_DAYS[1])
    counts = np.where(is_serial, np.round((counts - SERIAL_1970) * 86400), counts)
    return np.where(np.isin(counts, (0, -1)), np.nan, counts / 1000.0 ** np.searchsorted(FINER_EPOCHS, counts))


def _guesses(texts: Iterable[str], order: str) -> list[str]:
    forms: set[str] = set(_UNKNOWN_TO_PANDAS)
    for text in texts:
        whole = _SHORT_YEAR.sub(r"\g<1>20\3", text)
        # pandas names a half of the day only where the hour is written as it would be on a clock of 24.
        whole = re.sub(r"(?i)\d\d?((:\d\d){1,2} ?)[ap]m", r"01\1AM", whole)
        with warnings.catch_warnings(action="ignore"):
            found = filter(None, (guess_datetime_format(whole, dayfirst=first) for first in (False, True)))
            forms |= {form.replace("%Y", "%y") if _SHORT_YEAR.match(text) else form for form in found}
    forms |= {re.sub(r"^%d([-/])%m\1%y", r"%y\1%m\1%d", form) for form in forms}
    # Nobody writes the month first with dots, or the day between the year and the month.
    unwanted = r"^%m\.|^%Y.?%d" + (f"|{ORDERS[order]}" if order in ORDERS else "")
    return sorted(form for form in forms if not re.search(unwanted, form))


def parsed(cells: pd.Series, spelling: str) -> pd.Series:
    """Return the cells as times, with NaT for those that are not spelt so."""
    if spelling == EPOCH:
        return pd.to_datetime(
            pd.Series(epoch_seconds(cells), cells.index, name=cells.name), unit="s", utc=True, errors="coerce"
        )
    texts = cells.astype(str).str.strip().str.replace(r"^(\d+)\.0$", r"\1", regex=True)
    return pd.to_datetime(texts, format=spelling, utc=True, errors="coerce")


def has_zone(cells: pd.Series) -> np.ndarray:
    """Say which of these times end in their offset from UTC."""
    return cells.astype(str).str.contains(r"(?i):\d\d[\d.]* ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)\s*$").to_numpy(bool)


def which_first(name: str, example: str) -> str:
    return (
        f"{name} has dates such as {example!r}, which could have the day or the month first, or the year. "
        f"Add --types {name}=time:dayfirst, or time:monthfirst or time:yearfirst."
    )


def latest(times: pd.Series, wanted: int) -> np.ndarray:
    """Return a mask of the latest rows. Equal times stay together, so training sees nothing as late as those."""
    moments = _ranks(times)
    cut = np.sort(moments)[-wanted]
    held = moments >= cut if cut > moments.min() else moments > cut
    if not held.any():
        raise InputError(f"--split-by {times.name} has one value, so no rows are later. Choose another column.")
    return held


def _ranks(column: pd.Series) -> np.ndarray:
    """Rank the times from 1. A row that has none gets 0, and so is trained on."""
    ranks, is_known = np.zeros(len(column)), ~is_absent(column)
    times = typed(column[is_known])
    if pd.api.types.is_numeric_dtype(times):
        readings = [times]
    elif pd.api.types.infer_dtype(times) != "string":
        readings = [pd.to_datetime(times, utc=True, errors="coerce")]
    else:
        forms = spellings_of(times.drop_duplicates())
        readings = [parsed(times, form) for form in forms] or [parsed(times, ISO), pd.to_numeric(times, "coerce")]
        readings = readings if forms else [min(readings, key=lambda reading: reading.isna().sum())]
    if len(bad := times[readings[0].isna().to_numpy()]):
        raise InputError(
            f"--split-by {times.name}: row {bad.index[0]} has {bad.iloc[0]!r}, which is not a time in the form of the "
            'other rows. Mend or drop that row, or add --split-by "" for a random split.'
        )
    first, *others = (reading.rank(method="dense").to_numpy() for reading in readings)
    if not all(np.array_equal(first, other) for other in others):
        raise InputError(f"--split-by {which_first(str(times.name), times.iloc[0])}")
    ranks[is_known] = first
    return ranks
