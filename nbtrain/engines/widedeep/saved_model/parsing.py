"""Read cells of text inside a graph, by the rules of `data/cells.py`. A cell that cannot be read fails its request."""

import math
import re
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from nbtrain.data.times import EPOCH, FINER_EPOCHS, SERIAL_1970, SERIAL_DAYS
from nbtrain.data.values import NO_NUMBER, with_mark
from nbtrain.engines.widedeep.data.cells import (
    FOLDED,
    LONGEST_TEXT,
    WEEKDAYS,
    WORD_BREAKS,
    coarse_feature,
)

_SPACE = r"[\s\p{Z}\x0b\x1c-\x1f\x{85}]"
_NUMBER = r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf(?:inity)?)"
_ITEM_END = "\x1f"
_ITEM = r"""[,\s]*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^,\s]+))[,\s]*"""
_DATE = (
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[t ](\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))?)? ?(?:(z|utc)|([+-])(\d\d):?(\d\d)?)?"
)
_DURATION = r"(?:(-?\d+) days?,? ?\+?)?(?:(\d+):(\d\d):(\d\d(?:\.\d+)?))?"
_HALF_OCTAVES = 400
_DIRECTIVES = {"Y": r"\d{4}", "f": r"\d+", "p": "[ap]m", "z": r"z|[+-]\d\d:?\d\d", **dict.fromkeys("aAbBZ", "[a-z]+")}
"""What each of `strptime`'s codes matches. Any other is a number of one or two digits."""
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


def trimmed(texts: Any) -> Any:
    return tf.strings.regex_replace(texts, f"^{_SPACE}+|{_SPACE}+$", "")


def is_among(texts: Any, words: Any) -> Any:
    return tf.reduce_any(tf.equal(texts[..., None], tf.constant(list(words))), -1)


def folded(texts: Any) -> Any:
    texts = tf.strings.lower(texts, "utf-8")
    for letter, replacement in FOLDED:
        texts = tf.strings.regex_replace(texts, letter, replacement)
    return texts


def words(cells: Any) -> Any:
    texts = folded(tf.strings.substr(cells, 0, LONGEST_TEXT, "UTF8_CHAR"))
    for pattern, replacement in WORD_BREAKS:
        texts = tf.strings.regex_replace(texts, pattern, replacement)
    return tf.strings.split(texts, " ")


def with_point(cells: Any, mark: str) -> Any:
    """Return numbers that all have the training data's decimal mark as plain ones."""
    (number, padding), texts = with_mark(mark[-1]), trimmed(cells)
    fit = tf.reduce_all(tf.strings.regex_full_match(texts, number) | is_among(tf.strings.lower(texts), NO_NUMBER))
    is_meant = tf.reduce_any(tf.strings.regex_full_match(texts, ".*,.*" if mark == "," else ".*"))
    return tf.where(
        fit & is_meant, tf.strings.regex_replace(tf.strings.regex_replace(texts, padding, ""), ",", "."), cells
    )


def numbers(cells: Any, columns: Any) -> Any:
    """`cells` has a row for each of the `columns`, which are names for messages. NaN where there is no number."""
    texts = tf.strings.lower(trimmed(cells), "utf-8")
    texts = tf.where(is_among(texts, NO_NUMBER), "nan", texts)
    is_plain = tf.strings.regex_full_match(texts, f"nan|{_NUMBER}")
    has_comma = tf.reduce_any(tf.strings.regex_full_match(texts, ".*,.*"))
    texts = tf.cond(tf.reduce_all(is_plain) & ~has_comma, lambda: texts, lambda: _without_grouping(texts))
    is_number = tf.strings.regex_full_match(texts, f"nan|{_NUMBER}")
    with _requiring(is_number, cells, columns, "is not a number. Write it as 1234.5, or leave it empty."):
        return tf.strings.to_number(tf.where(is_number, texts, "nan"), tf.float64)


def _without_grouping(texts: Any) -> Any:
    """As in a file, 1,234 is read only if another value of its column shows which the decimal mark is."""
    texts = tf.strings.regex_replace(texts, r"^([+-]?)[$€£¥]?(.*?) ?[$€£¥]?$", r"\1\2")
    texts = tf.strings.regex_replace(texts, r"(\d)[ \x{a0}\x{202f}'](\d\d\d)", r"\1\2")
    texts = tf.strings.regex_replace(texts, r"(\d)[ \x{a0}\x{202f}'](\d\d\d)", r"\1\2")
    result = texts
    for group, mark in ((",", r"\."), (r"\.", ",")):
        fits = tf.strings.regex_full_match(texts, rf"nan|[+-]?(?:[1-9]\d{{0,2}}(?:{group}\d{{3}})+|\d+)(?:{mark}\d+)?")
        settles = tf.strings.regex_full_match(
            texts, rf".*{mark}(?:\d{{1,2}}|\d{{4,}})|.*{group}\d{{3}}{mark}.*|[+-]?(?:0|\d{{4,}}){mark}\d+"
        )
        applies = tf.reduce_all(fits, -1, keepdims=True) & tf.reduce_any(settles, -1, keepdims=True)
        plain = tf.strings.regex_replace(tf.strings.regex_replace(texts, group, ""), mark, ".")
        result = tf.where(applies, plain, result)
    return result


def lists(cells: Any, separator: str, column: str) -> Any:
    """Return a ragged row of items for each cell.

    Text in square brackets is a list, and so is text with the separator.
    """
    texts = trimmed(cells)
    is_bracketed = tf.strings.regex_full_match(texts, r"(?s)\[.*\]")
    inside = trimmed(tf.strings.regex_replace(texts, r"(?s)^\[(.*)\]$", r"\1"))
    is_quoted = is_bracketed & tf.strings.regex_full_match(inside, r"""(?s).*["'].*""")
    quoted = tf.strings.regex_replace(inside, _ITEM, rf"\1\2\3{_ITEM_END}")
    quoted = tf.strings.regex_replace(quoted, f"{_ITEM_END}$", "")
    has_commas = tf.strings.regex_full_match(inside, r"(?s).*,.*")
    bare = tf.where(has_commas, _cut(inside, ","), _cut(inside, " "))
    joined = tf.where(is_quoted, _unescaped(quoted), tf.where(is_bracketed, bare, _cut(texts, separator)))
    has_codes = is_quoted & tf.strings.regex_full_match(inside, r"""(?s)(?:[^\\]|\\.)*\\[^"'\\/nt].*""")
    with _requiring(~has_codes, cells, column, "has an escape code. Write the character itself."):
        return tf.strings.split(tf.identity(joined), _ITEM_END)


def _cut(texts: Any, separator: str) -> Any:
    pattern = f"{_SPACE}+" if separator == " " else rf"\Q{separator}\E"
    return tf.strings.regex_replace(texts, pattern, _ITEM_END) if separator else texts


def _unescaped(texts: Any) -> Any:
    for code, character in ((r"\\\\", "\x1e"), (r"\\n", "\n"), (r"\\t", "\t"), (r"\\(.)", r"\1"), ("\x1e", r"\\")):
        texts = tf.strings.regex_replace(texts, code, character)
    return texts


def vectors(cells: Any, size: int, separator: str, column: str) -> Any:
    """Return a row for each position."""
    items = lists(cells, separator, column)
    is_empty = tf.strings.regex_full_match(trimmed(cells), r"(\[\s*\])?")
    with _requiring(is_empty | (items.row_lengths() == size), cells, column, f"is not a list of {size} numbers."):
        return numbers(tf.transpose(items.to_tensor("", shape=[None, size])), [column] * size)


def libfm(cells: Any, numeric: list[str], column: str) -> tuple[Any, Any]:
    """Return a row of values for each `numeric` index, and each cell's other features as ids."""
    items = lists(cells, " ", column)
    features, rows, count = trimmed(items.values), items.value_rowids(), tf.size(cells, tf.int64)
    indexes = tf.strings.regex_replace(features, "(?s):.*", "")
    written = tf.strings.regex_replace(features, "^[^:]*:?", "")
    values = numbers(tf.where(written == "", "1", written)[None], [column])[0]
    matches = tf.equal(indexes[:, None], tf.constant(numeric, tf.string))
    table = tf.math.unsorted_segment_sum(tf.where(matches, values[:, None], tf.zeros([], tf.float64)), rows, count)

    steps = range(-_HALF_OCTAVES, _HALF_OCTAVES + 1)
    endings = [coarse_feature(f":{sign * 1.001 * 2 ** (step / 2)}") for sign in (1, -1) for step in steps]
    step = tf.clip_by_value(tf.round(2 * tf.math.log(tf.abs(values)) / math.log(2)), -_HALF_OCTAVES, _HALF_OCTAVES)
    place = tf.cast(step, tf.int32) + _HALF_OCTAVES + tf.cast(values < 0, tf.int32) * len(steps)
    ids = tf.where(values == 1, indexes, indexes + tf.gather(endings, place))
    is_kept = ~tf.reduce_any(matches, 1) & (values != 0) & (features != "")
    others = tf.RaggedTensor.from_value_rowids(ids[is_kept], rows[is_kept], count, validate=False)
    # A cell with nothing left has the one value "missing".
    return tf.transpose(table), tf.strings.split(tf.strings.reduce_join(others, 1, separator=_ITEM_END), _ITEM_END)


def fields(ids: Any, count: int, cells: Any, column: str) -> list[Any]:
    """Return the ids at each position of the libFM lines."""
    is_whole = (ids.row_lengths() == count) | (tf.strings.reduce_join(ids, 1) == "")
    with _requiring(is_whole, cells, column, f"has not one id for each of {count} fields."):
        return list(tf.unstack(tf.identity(ids.to_tensor("", shape=[None, count])), count, 1))


def hours_and_weekdays(seconds: Any, zone: str) -> dict[str, Any]:
    """Return both as text, which is empty where there is no time."""
    starts, offsets = _offsets(zone)
    is_known = tf.math.is_finite(seconds)
    known = tf.where(is_known, seconds, tf.zeros_like(seconds))
    changes = starts - tf.maximum(offsets[:-1], offsets[1:])
    local = tf.cast(tf.floor(known + tf.gather(offsets, tf.searchsorted(changes, known, side="right"))), tf.int64)
    parts = {"hour": tf.strings.as_string(local // 3600 % 24), "weekday": tf.gather(WEEKDAYS, (local // 86400 + 3) % 7)}
    return {name: tf.where(is_known, texts, "") for name, texts in parts.items()}


def _as_iso(texts: Any, spelling: str) -> Any:
    """Rewrite the times that have this format of `strptime`'s. The texts are in small letters."""

    def pattern(kept: str) -> str:
        pieces = re.findall("%.|.", spelling)
        codes = {f"%{code}": f"(?:{matched})" for code, matched in _DIRECTIVES.items()} | {" ": " +"}
        parts = (codes.get(one, r"\d\d?" if one[1:] else rf"\Q{one.lower()}\E") for one in pieces)
        return "".join(f"({part})" if one == f"%{kept}" else part for one, part in zip(pieces, parts, strict=True))

    matches = tf.strings.regex_full_match(texts, pattern(""))

    def part(codes: str) -> Any:
        code = next((code for code in codes if f"%{code}" in spelling), None)
        return _groups(texts, matches, pattern(code), 1)[0] if code else tf.fill(tf.shape(texts), "")

    year, month, hour = _number(part("Yy")), _number(part("m")), _number(part("HI"))
    if "%y" in spelling:
        year += tf.cast(tf.where(year < 69, 2000, 1900), tf.float64)
    if "%m" not in spelling:
        is_month = tf.strings.substr(part("bB"), 0, 3)[:, None] == tf.constant(_MONTHS)
        month = tf.reduce_sum(tf.cast(is_month, tf.float64) * np.arange(1.0, 13), 1)
    if "%I" in spelling:
        hour = hour % 12 + 12 * tf.cast(part("p") == "pm", tf.float64)
    numbers = (year, month, _number(part("d")), hour, _number(part("M")), _number(part("S")))
    year, month, day, hour, minute, second = (
        tf.strings.as_string(tf.cast(one, tf.int64), width=2, fill="0") for one in numbers
    )
    iso = year + "-" + month + "-" + day + " " + hour + ":" + minute + ":" + second + "." + part("f") + "0" + part("z")
    return tf.where(matches, iso, texts)


def moments(cells: Any, zone: str, column: str, spelling: str = "") -> Any:
    """Return seconds since 1970, from a number or a date, ISO or so spelt. A time with no zone is in `zone`."""
    texts = tf.strings.lower(trimmed(cells))
    texts = _as_iso(texts, spelling) if "%" in spelling else texts
    is_date = tf.strings.regex_full_match(texts, _DATE) & ~is_among(texts, NO_NUMBER)
    parts = _groups(texts, is_date, _DATE, 9)
    year, month, day, hour, minute, second = (_number(part) for part in parts[:6])
    days = _days(year, month, day)
    is_real = (month >= 1) & (month <= 12) & (day >= 1) & (days < _days(year, month + 1, 1.0))
    is_real &= (hour < 24) & (minute < 60) & (second < 60)
    local = days * 86400 + hour * 3600 + minute * 60 + second
    minutes = _number(tf.strings.regex_replace(texts, r"^.*:.*[+-]\d\d:?(\d\d)$|^.*$", r"\1"))
    given = (_number(parts[8]) * 3600 + minutes * 60) * tf.cast(tf.where(parts[7] == "-", -1, 1), tf.float64)
    starts, offsets = _offsets(zone)
    usual = tf.gather(offsets, tf.searchsorted(starts, local, side="right"))
    seconds = local - tf.where((parts[6] == "") & (parts[7] == ""), usual, given)
    is_other = is_among(texts, NO_NUMBER) | tf.strings.regex_full_match(
        texts, r"-?\d{9,}(\.\d*)?|-?\d+\.\d+|0|-1|\d{5}"
    )
    with _requiring((is_date & is_real) | is_other, cells, column, "is no date. Write it as 2024-01-31 18:30:00."):
        counted = numbers(tf.where(is_date, "", texts)[None], [column])[0]
    if spelling == EPOCH:
        is_serial = (counted > SERIAL_DAYS[0]) & (counted < SERIAL_DAYS[1])
        counted = tf.where(is_serial, tf.round((counted - SERIAL_1970) * 86400), counted)
        finer = tf.reduce_sum(tf.cast(counted[:, None] > np.array(FINER_EPOCHS), tf.float64), 1)
        counted = tf.where((counted == 0) | (counted == -1), np.float64("nan"), counted / 1000.0**finer)
    return tf.where(is_date, seconds, counted)


def durations(cells: Any, column: str) -> Any:
    """Return seconds, from a number or from text such as 1 days 02:00:00."""
    texts = tf.strings.lower(trimmed(cells))
    is_span = tf.strings.regex_full_match(texts, _DURATION) & (texts != "")
    days, hours, minutes, seconds = (_number(part) for part in _groups(texts, is_span, _DURATION, 4))
    plain = numbers(tf.where(is_span, "", texts)[None], [column])[0]
    return tf.where(is_span, days * 86400 + hours * 3600 + minutes * 60 + seconds, plain)


def is_date(cells: Any) -> Any:
    return tf.strings.regex_full_match(tf.strings.lower(trimmed(cells)), _DATE)


def _groups(texts: Any, matches: Any, pattern: str, count: int) -> list[Any]:
    usable = tf.where(matches, texts, "")
    return [tf.strings.regex_replace(usable, f"^{pattern}$", f"\\{number}") for number in range(1, count + 1)]


def _number(texts: Any) -> Any:
    return tf.strings.to_number(tf.where(texts == "", "0", texts), tf.float64)


def _days(year: Any, month: Any, day: Any) -> Any:
    """Count the days since 1970. Counting from March puts the leap day at a year's end."""
    year, month = year + tf.floor((month - 3) / 12), (month - 3) % 12
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719469


def _offsets(zone: str) -> tuple[Any, Any]:
    """Return the local times at which the zone's offset from UTC changes until 2100, and the offsets around them."""

    def offsets_at(times: pd.DatetimeIndex) -> np.ndarray:
        utc = times.tz_localize(zone, np.ones(len(times), bool), "shift_forward").tz_convert(None)
        return np.asarray((times - utc).total_seconds())

    days = pd.date_range("1970", "2100", freq="D")
    daily = offsets_at(days)
    starts, offsets = [-math.inf], [daily[0], daily[0]]
    for day in np.flatnonzero(np.diff(daily)).tolist():
        times = pd.date_range(days[day], days[day + 1], freq="15min")
        starts.append(times[int(np.argmax(offsets_at(times) == daily[day + 1]))].timestamp())
        offsets.append(daily[day + 1])
    return tf.constant(starts, tf.float64), tf.constant(offsets, tf.float64)


def _requiring(is_good: Any, cells: Any, columns: Any, problem: str) -> Any:
    """Return a context whose operations run only if all the cells are good."""
    names = tf.broadcast_to(columns if isinstance(columns, str) else tf.constant(columns)[:, None], tf.shape(cells))
    first = tf.where(~is_good)[:1]
    rows = tf.strings.as_string(first[:, -1])
    message = "Row " + rows + ", column " + tf.gather_nd(names, first) + ": " + tf.gather_nd(cells, first)
    return tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(is_good), [message + " " + problem])])
