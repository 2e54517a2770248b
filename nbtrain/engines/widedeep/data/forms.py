"""Which slots a column of each kind gives, and how they take their values from its cells."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data import times
from nbtrain.data.columns import field_values, fields_of
from nbtrain.data.kinds import CATEGORY, LIST, NUMBER, OBJECT, TEXT, TIME, Kind, kind_of, spread
from nbtrain.data.values import as_lists, is_nested, is_several, printed
from nbtrain.engines.widedeep.data.cells import slot_values
from nbtrain.engines.widedeep.data.schema import Slot

_MOST_NUMBERS = 1024
"""Of a vector, or among a libFM file's features. Each is a slot."""
_MOST_FIELDS, _ROWS_OF_A_TITLE = 100, 5


def slots_of(column: pd.Series, kind: Kind, given: str | None) -> list[Slot]:
    """Return a column's slots, whose buckets are still to be found. `given` is the kind that a flag has given it."""
    name, sample = str(column.name), spread(column)
    if kind.name == TIME:
        zone, spelling = _zone(sample), kind.spelling or times.ISO
        parts = [_slot(name, CATEGORY, form, zone, f"{name}.{form}") for form in ("hour", "weekday")]
        return [replace(slot, spelling=spelling) for slot in (_slot(name, NUMBER, "date", zone), *parts)]
    if kind.name == OBJECT:
        paths = [path.removeprefix(f"{name}.") for path in fields_of(sample) if path != name]
        return [_slot(name, _of_field(field_values(column, path)), "field", path, f"{name}.{path}") for path in paths]
    if any(map(is_nested, sample)):
        return []
    if kind.name == LIST or any(map(is_several, sample)):
        if given != CATEGORY and (width := _vector_width(as_lists(sample, kind.spelling), name, given)):
            keys = (f"{place}/{width}{kind.spelling}" for place in range(width))
            return [_slot(name, NUMBER, "vector", key, f"{name}[{place}]") for place, key in enumerate(keys)]
        return [_slot(name, CATEGORY, "list", kind.spelling)]
    if kind.name == TEXT:  # A text that recurs, such as a film's title, is an id as well.
        recurs = column.nunique() <= len(column) / _ROWS_OF_A_TITLE
        return [_slot(name, CATEGORY, "words"), *[_slot(name, CATEGORY, "text", "", f"{name}.whole")] * recurs]
    if column.dtype.kind == "m" and kind.name == NUMBER:
        return [_slot(name, NUMBER, "duration")]
    form = "text" if pd.api.types.infer_dtype(sample) in ("string", "date") else ""
    return [replace(_slot(name, NUMBER if kind.name == NUMBER else CATEGORY, form), spelling=kind.spelling)]


def libfm_slots(column: pd.Series, given: str | None) -> list[Slot]:
    """Return a slot for each index that holds numbers, and for the other indexes one for each field or one in all."""
    name, (numeric, has_others) = str(column.name), _libfm_numbers(column, given)
    numbers = [_slot(name, NUMBER, "libfm value", index, f"{name}[{index}]") for index in numeric]
    if not has_others:
        return numbers
    together = _slot(name, CATEGORY, "libfm")
    ids = [] if given else slot_values(column.to_frame(), [together, *numbers])[name].tolist()
    if len(widths := set(map(len, ids))) == 1 and 1 < (width := widths.pop()) <= _MOST_FIELDS:
        fields = [{feature.partition(":")[0] for feature in own} for own in zip(*ids, strict=True)]
        if sum(map(len, fields)) == len(set().union(*fields)):  # No index stands in two places.
            places = range(1, width + 1)
            return [*(_slot(name, CATEGORY, "libfm field", "", f"{name}.{place}") for place in places), *numbers]
    return [together, *numbers]


def case_matters(values: pd.Index, *, is_named_as_id: bool) -> bool:
    """Say whether these distinct values are ids in which small and capital letters are mixed at random."""
    texts = printed(pd.Series(values[:: len(values) // 2000 + 1]))
    mixed = [
        text for text in texts if re.fullmatch(r"[\w+/=-]+", text) and re.search(r"[a-z].*[A-Z]|[A-Z]{2}.*[a-z]", text)
    ]
    has_digits = sum(any(map(str.isdigit, text)) for text in mixed) > 0.3 * len(mixed)
    is_random = sum(bool(re.search("[A-Z]{2}", text)) for text in mixed) > 0.3 * len(mixed) and len(texts) > 20
    return len(mixed) > 0.2 * len(texts) and (is_named_as_id or has_digits or is_random)


def _slot(column: str, kind: str, form: str, key: str = "", name: str = "") -> Slot:
    return Slot(name or column, kind, True, True, form=form, key=key, column=column if name else "")


def _of_field(values: pd.Series) -> str:
    kind = kind_of(values)
    return NUMBER if kind.name == NUMBER or kind.spelling == times.EPOCH else CATEGORY


def _zone(sample: pd.Series) -> str:
    """Return the zone whose hours are learned, which is the data's own if it has one."""
    if pd.api.types.infer_dtype(sample) != "string":
        return str(getattr(sample.dtype, "tz", None) or "UTC")
    offsets = sample.str.extract(r":\d\d[\d.]* ?([+-]\d\d):?(\d\d)?\s*$").fillna({1: "00"}).drop_duplicates()
    is_one = len(offsets) == 1 and offsets.notna().all(axis=None) and "".join(offsets.iloc[0]) != "+0000"
    return "UTC{}:{}".format(*offsets.iloc[0]) if is_one else "UTC"


def _vector_width(lists: pd.Series, name: str, given: str | None) -> int | None:
    """Lists of one length hold quantities if some have decimals, or if the user says so."""
    if not len(lists) or not all(map(is_several, lists)) or len(widths := set(map(len, lists)) - {0}) != 1:
        return None
    numbers = pd.to_numeric(lists.iloc[:200].explode().dropna(), errors="coerce")
    is_declared = given == NUMBER or name.endswith(":float_seq")
    if numbers.isna().mean() > 0.1 or (not is_declared and (numbers.dropna() % 1 == 0).all()):
        return None
    if (width := widths.pop()) > _MOST_NUMBERS:
        raise InputError(
            f"{name} holds vectors of {width:,} numbers, and up to {_MOST_NUMBERS:,} are read. Reduce or --ignore it."
        )
    return int(width)


def _libfm_numbers(column: pd.Series, given: str | None) -> tuple[list[str], bool]:
    """Return the indexes whose values vary, and whether there are others. Too many are the weights of words or ids."""
    values: defaultdict[str, set[str]] = defaultdict(set)
    rows: Counter[str] = Counter()
    for feature in column.explode().dropna():
        index, _, value = feature.partition(":")
        values[index].add(value)
        rows[index] += 1
    numeric = [index for index in values if len(values[index]) > 2 and rows[index] > len(column) / 20]
    numeric = [] if given == CATEGORY or len(numeric) > _MOST_NUMBERS else numeric
    return sorted(numeric, key=lambda index: (len(index), index)), len(numeric) < len(values)
