"""What a column holds: categories, numbers, times, lists, text or images. Its values speak first, and then its name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.core.options import Names
from nbtrain.data import times
from nbtrain.data.values import as_lists, as_numbers, is_absent, is_missing, is_several, list_separator, printed, typed

CATEGORY, NUMBER, TIME, LIST, TEXT, IMAGE = KINDS = ("category", "number", "time", "list", "text", "image")
OBJECT = "object"
"""Cells with fields, each of which has a kind of its own."""
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm"}

_MARKS = {"comma": ".,", "point": "."}
_DETAILS = {TIME: tuple(times.ORDERS), NUMBER: tuple(_MARKS)}
_OF_RECBOLE = {"token": CATEGORY, "token_seq": LIST, "float": NUMBER, "float_seq": LIST}
_ROW_ID_NAME = re.compile(r"(?i)(^|[\W_])(id|idx|index|uid|uuid|guid)$|^unnamed: \d+$")
_CODE_WORDS = (
    "user|item|ad|product|customer|movie|shop|store|zip|post|sku|campaign|publisher|brand|app|adgroup|site|channel"
)
_CODE_NAME = re.compile(
    rf"(^| )((({_CODE_WORDS})(id|code)?|code|hash|key|idx|index|[auip]id|no|nr)$|(id|uuid|guid)( |$))"
)
_QUANTITY_NAME = re.compile(
    r"(^| )(price|cost|amount|count|cnt|num|n|total|sum|avg|mean|age|size|length|len|duration|score|rating|year|"
    r"cents|income|salary|revenue|balance|weight|distance|views|clicks|seconds|secs|ms|minutes|hours|days|of)s?( |$)"
)
_TIME_NAME = re.compile(r"(time ?stamp|date|time|epoch)( \w+)?$|(^| )(ts|dt|at|on|day|hour|when|unix)$")
_PLACEHOLDER = re.compile(r"((col|column|field|v|x|unnamed) ?)?\d+")
_IMAGE_NAME = rf"(?i)[^\n]{{1,1000}}({'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})(\?\S*)?"
_IMAGE_STARTS = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*", b"P5\n", b"P6\n")
_SAMPLED_ROWS, _SAMPLED_CHARACTERS, _COUNTED_ROWS = 2000, 20_000, 100_000
_FEWEST_IDS, _FEWEST_NAMED_IDS, _FEWEST_GROUPED = 50, 150, 5


@dataclass(frozen=True)
class Kind:
    name: str
    spelling: str = ""
    """A list's separator, a time's format or a number's decimal mark, where the cells are text that needs one."""
    doubt: str = ""
    """If the values could as well be read in another way, this asks which is meant."""

    def settled(self, source: str) -> "Kind":
        if self.doubt:
            raise InputError(f"{source}: {self.doubt}")
        return self


class Types(Names):
    """Kinds by column, as a=time,b=list or as a dict."""

    def convert(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            pairs = [(str(name), str(kind)) for name, kind in value.items()]
        else:  # A column's name may hold commas, and a kind's does not.
            text = ",".join(super().convert(value))
            pairs = re.findall(r"([^=]+)=([^,=]+)(?:,|$)", text)
            if ",".join(map("=".join, pairs)) != text.removesuffix(","):
                raise ValueError(f"takes columns with their kinds, as in when=time,tags=list, and not {text!r}.")
        known = [*KINDS, *(f"{kind}:{detail}" for kind, details in _DETAILS.items() for detail in details)]
        for _, kind in pairs:
            if kind.strip().lower() not in known:
                raise ValueError(f"has no kind {kind}.{did_you_mean(kind, known)} It takes {listing(known, 10)}.")
        return {name.strip(): kind.strip().lower() for name, kind in pairs}

    def takes_variable(self, value: object) -> bool:
        return isinstance(value, Mapping)


def spread(column: pd.Series) -> pd.Series:
    """Return present values from all through the column, since files are often sorted."""
    sample = column.iloc[:: max(1, len(column) // _SAMPLED_ROWS)]
    return sample[~is_missing(sample)]


def bare_name(name: str) -> str:
    """Return a column's name in small letters, without the type that RecBole's headers put after it."""
    stem, _, suffix = name.rpartition(":")
    return (stem if stem and suffix in _OF_RECBOLE else name).strip().casefold()


def is_named_as_id(name: str) -> bool:
    return bool(_ROW_ID_NAME.search(bare_name(name)))


def kind_of(column: pd.Series, given: str | None = None) -> Kind:
    """Infer a column's kind or, where --types has `given` it, how that is spelt."""
    name, sample = str(column.name), spread(column)
    wanted, _, detail = (given or "").partition(":")
    declared = _OF_RECBOLE.get(name.rpartition(":")[2]) if ":" in name else None
    wanted = wanted or (declared if declared in (CATEGORY, LIST) else "")
    if wanted in (CATEGORY, TEXT, IMAGE):
        return Kind(wanted)
    if not len(sample):
        return Kind(wanted or CATEGORY)
    if kind := _of_objects(sample):
        return kind
    if wanted == LIST:
        return Kind(LIST, " " if declared == LIST else _any_separator(printed(sample)))
    counted = column.iloc[:: max(1, len(column) // _COUNTED_ROWS)]
    cells = counted[~is_absent(counted)]
    cells = cells.astype(object).infer_objects() if cells.dtype in (object, "category") else cells
    cells = cells if pd.api.types.is_numeric_dtype(cells) else cells.astype(str).str.strip()
    if not len(cells):
        return Kind(wanted or CATEGORY)
    if wanted != TIME and not pd.api.types.is_numeric_dtype(cells) and (kind := _with_marks(cells, wanted, detail)):
        return kind
    values = typed(cells)
    if not pd.api.types.is_numeric_dtype(values) and values.iloc[:200].str.fullmatch(r"1\d{18}|0|-1").all():
        values = pd.to_numeric(values, errors="coerce").dropna()  # These may be nanoseconds.
    if pd.api.types.is_bool_dtype(values):
        return Kind(wanted or CATEGORY)
    if pd.api.types.is_numeric_dtype(values):
        return _of_numbers(values[np.isfinite(values.astype(float))], name, wanted, is_declared=declared == NUMBER)
    if forms := times.spellings_of(spread(cells.drop_duplicates()), detail):
        return Kind(TIME, forms[0], times.which_first(name, cells.iloc[0]) if forms[1:] else "")
    if wanted == TIME:
        raise InputError(f"--types {name}=time: values such as {cells.iloc[0]!r} are no dates that nbtrain reads.")
    return _of_texts(pd.Series(printed(sample), dtype="str").str[:_SAMPLED_CHARACTERS].str.strip(), wanted)


def converted(column: pd.Series, kind: Kind) -> pd.Series:
    """Return the values that a column of this kind stands for."""
    if kind.name == LIST:
        return as_lists(column.where(~is_missing(column), None), kind.spelling)
    if kind.name == NUMBER:
        numbers = as_numbers(column, "Mend it, or leave it out of --types", kind.spelling)
        return pd.Series(numbers, column.index, name=column.name)
    return times.parsed(column, kind.spelling) if kind.name == TIME and kind.spelling else column


def _of_objects(sample: pd.Series) -> Kind | None:
    """Return the kind of cells that are neither text nor numbers."""
    if sample.dtype.kind == "m":
        return Kind(NUMBER)
    if pd.api.types.infer_dtype(sample) in ("datetime64", "datetime", "date"):
        return Kind(TIME)
    if sample.dtype != object:
        return None
    if sum(map(_is_image, sample.iloc[:10])) > min(len(sample), 10) / 2:
        return Kind(IMAGE)
    if any(isinstance(cell, Mapping) for cell in sample):
        return Kind(OBJECT)
    return Kind(LIST) if any(map(is_several, sample)) else None


def _is_image(cell: Any) -> bool:
    if isinstance(cell, Mapping):
        cell = (cell.get("bytes") or cell.get("path")) if cell.keys() <= {"bytes", "path"} else None
    if isinstance(cell, bytes):
        return cell.startswith(_IMAGE_STARTS) or cell[4:8] == b"ftyp"
    if isinstance(cell, np.ndarray) and cell.ndim > 1:
        return True
    return hasattr(cell, "getpixel") or (not is_several(cell) and bool(re.fullmatch(_IMAGE_NAME, str(cell))))


def _with_marks(texts: pd.Series, wanted: str, detail: str) -> Kind | None:
    """Return the kind of digits with commas or points among them, where the plain reading could be wrong."""
    if detail in _MARKS:
        return Kind(NUMBER, _MARKS[detail])
    if not texts.iloc[:200].str.fullmatch(r"[-+$€£¥\d.,\s']+").all():
        return None
    name, cells = str(texts.name), texts.drop_duplicates().str.replace(r"^[-+]?[$€£¥]?| ?[$€£¥]$", "", regex=True)
    with_commas = cells[cells.str.contains(",", regex=False)]
    if not len(with_commas):
        return _with_points(cells)
    if cells.str.fullmatch(r"0|[1-9]\d{0,2}(,\d{3})*").all():
        if with_commas.str.count(",").max() > 1 and not list_separator(cells, ","):
            return Kind(NUMBER, ".")
        doubt = (
            f"in {name}, {with_commas.iloc[0]!r} could be thousands, a decimal or a list. Add --types "
            f"{name}=number:point, --types {name}=number:comma or --types {name}=list, in that order."
        )
        return Kind(LIST, ",") if with_commas.str.count(",").max() > 1 else Kind(NUMBER, ".", doubt)
    if not wanted and _may_be_pairs_of_ids(cells):
        doubt = (
            f"in {name}, {with_commas.iloc[0]!r} could be a list or a decimal. "
            f"Add --types {name}=list or --types {name}=number."
        )
        return Kind(NUMBER, "", doubt)
    # With its mark known, a later 1,234 or 1.234 is read rightly by itself.
    is_number = pd.api.types.is_numeric_dtype(typed(texts))
    mark = "." if with_commas.str.contains(r",.*\.").any() else ".," if cells.str.contains(r"\.").any() else ","
    return Kind(NUMBER, mark) if is_number else None


def _with_points(cells: pd.Series) -> Kind | None:
    """Whole numbers beside decimals that all have three places are likely to be thousands."""
    points = cells.str.count(r"\.")
    if not cells.str.fullmatch(r"0|[1-9]\d{0,2}(\.\d{3})*").all() or (points > 0).sum() < _FEWEST_GROUPED:
        return None
    doubt = (
        f"in {cells.name}, {cells[points > 0].iloc[0]!r} could be thousands or a decimal. "
        f"Add --types {cells.name}=number:comma or --types {cells.name}=number:point, in that order."
    )
    has_whole = bool(((points == 0) & (cells != "0")).any())
    return Kind(NUMBER, ".,", doubt * int(points.max() == 1)) if has_whole or points.max() > 1 else None


def _may_be_pairs_of_ids(cells: pd.Series) -> bool:
    """Say whether what follows the commas also stands before them or alone, and is never padded or repeated."""
    if not cells.str.fullmatch(r"\d+(,(0|[1-9]\d*))?").all():
        return False
    parts = [cell.split(",") for cell in cells]
    first, later = {cell[0] for cell in parts}, {cell[1] for cell in parts if cell[1:]}
    return len(later) > 1 and len(later & first) >= 0.8 * len(later) and all(cell[:1] != cell[1:] for cell in parts)


def _of_numbers(values: pd.Series, name: str, wanted: str, *, is_declared: bool) -> Kind:
    if not len(values):
        return Kind(NUMBER)
    words = re.sub(r"[\W_]+", " ", re.sub("(?<=[a-z])(?=[A-Z])", " ", name)).casefold().strip()
    words = words.removesuffix(" float") if is_declared else words
    is_nameless, is_whole = bool(_PLACEHOLDER.fullmatch(words)), bool((values % 1 == 0).all())
    is_quantity = bool(_QUANTITY_NAME.search(words.rpartition(" id ")[2]) and not words.endswith(" id"))
    is_code = bool(_CODE_NAME.search(words)) and not (is_quantity and not is_named_as_id(name))
    is_time = _TIME_NAME.search(words) or (is_nameless and _may_be_times(values))
    if wanted == TIME or (is_time and not (is_code or wanted)):
        if forms := times.spellings_of(spread(values)):
            return Kind(TIME, forms[0])
        if wanted == TIME:
            return Kind(TIME, times.EPOCH)
    if wanted == NUMBER or is_declared or not is_whole:
        return Kind(NUMBER)
    is_id = is_code or values.abs().max() > 10**14 or (not is_quantity and _repeat_as_ids(values, is_nameless))
    return Kind(CATEGORY if is_id else NUMBER)


def _may_be_times(values: pd.Series) -> bool:
    """Ids of as many digits would fill their range from end to end, or repeat."""
    years = pd.Series(times.epoch_seconds(values.quantile([0.01, 0.99]))) / 31_557_600 + 1970
    is_dense = values.min() < 1e8 or values.max() - values.min() < 2 * values.nunique()
    is_varied = values.nunique() > len(values) / 10 or values.is_monotonic_increasing
    return bool(years.between(1990, 2040).all() and is_varied and not is_dense)


def _repeat_as_ids(values: pd.Series, is_nameless: bool) -> bool:
    """Say whether whole numbers recur as ids do: how often one does says nothing of its neighbours."""
    counts = values.astype(np.int64).value_counts().sort_index()
    distinct, rows = counts.index.to_numpy(), len(values)
    low, high = int(distinct[0]), int(distinct[-1])
    is_round = (values % 5 == 0).mean() > 0.4  # People round quantities, and many are mostly zero.
    if low < 0 or len(distinct) > 0.9 * rows or is_round or len(distinct) < 10:
        return False
    if low > max(10 * (high - low), 3000):  # They count up from a large number.
        return True
    # The values of a quantity thin out toward its top.
    is_even = 0.25 < (np.median(distinct) - low) / (high - low) < 0.75
    if len(distinct) < (_FEWEST_IDS if is_nameless else _FEWEST_NAMED_IDS) or high <= 100 or not is_even:
        return False
    if high - low > 20 * len(distinct):
        return len(distinct) < rows / 3 and bool(np.median(counts) > 1)
    each = counts.reindex(range(low, high + 1), fill_value=0).to_numpy()
    is_rough = np.median(np.diff(each) ** 2 / (each[1:] + each[:-1]).clip(1)) > 1.2  # Chance alone gives 0.5.
    return bool(is_rough or (is_nameless and low <= max(2, high / 50) and np.median(distinct) > 0.35 * high))


def _of_texts(texts: pd.Series, wanted: str) -> Kind:
    are_numbers = texts.str.fullmatch(r"-?\d+([.,]\d+)?([eE][+-]?\d+)?").all()
    if are_numbers and texts.str.contains("[.eE]").any() and texts.str.contains(",").any():  # Their marks differ.
        return Kind(NUMBER)
    if (separator := _separator(pd.Series(texts.unique(), dtype="str"))) is not None:
        return Kind(LIST, separator)
    # A stray word among decimals is a mistake to point out, and no reason for a category.
    is_mostly_decimal = texts.str.fullmatch(r"-?\d*\.\d+").mean() > 0.5
    if wanted == NUMBER or (is_mostly_decimal and 0.9 < np.isfinite(pd.to_numeric(texts, errors="coerce")).mean() < 1):
        return Kind(NUMBER)
    if texts.str.fullmatch(_IMAGE_NAME).mean() > 0.5:
        return Kind(IMAGE)
    return Kind(TEXT if _is_prose(texts.tolist()) else CATEGORY)


def _is_prose(texts: list[str]) -> bool:
    """Say whether this is varied text of several words, or of several characters in a script that has no spaces."""
    wordy = sum(
        (" " in text and sum(map(str.isalpha, text[:40])) > 3) or (len(text) > 3 and max(text) > "\u2e7f")
        for text in texts
    )
    average_words = sum(text.count(" ") + 1 for text in texts) / len(texts)
    return wordy > 0.5 * len(texts) and (len(set(texts)) > 0.3 * len(texts) or average_words > 4)


def _separator(cells: pd.Series) -> str | None:
    """Return what joins the items of these distinct cells, which is empty for square brackets, or None for no list."""
    if cells.str.fullmatch(r"""(?s)\[(\s*["'{\[].*|[^\[\]]*)\]""").mean() > 0.9:
        return ""
    if not cells.str.contains(r"[|#;^, ]").any():
        return None
    for separator in "|;, ":
        number = r"-?\d+(\.\d+)?([eE][+-]?\d+)?"
        are_numbers = cells.str.fullmatch(rf"{number}({re.escape(separator)} ?{number})*").all()
        is_grouped = cells.str.fullmatch(r"\d{1,3}( \d{3})*").all() and cells.str.count(" ").max() < 3
        if are_numbers and cells.str.contains(separator, regex=False).any() and not is_grouped:
            return separator
    if cells.str.fullmatch(r"\D{0,4}\d{1,3}(,\d{3})*([.,]\d+)?\s?\D{0,5}").all():
        return list_separator(cells, "|#;^")
    for separator in "|;,^# ":
        if _joins_codes(cells, separator):
            return separator
    if cells.str.contains(r"\w[.?!。？！](?:\s|$)|(?:\s[^\s|#;^,]+){5}").mean() > 0.3:  # Sentences have commas too.
        return None
    parts = {part for cell in cells for part in cell.split("|")}
    has_bars = cells.str.contains("|", regex=False).mean() > 0.1 and len(parts) < len(cells)
    return "|" if has_bars else list_separator(cells, "|#;^,")


def _joins_codes(cells: pd.Series, separator: str) -> bool:
    """Say whether the cells are codes of one shape, such as N12 N7 N40, with this between them."""
    is_joined = cells.str.contains(separator, regex=False)
    if is_joined.mean() < 0.1:
        return False
    items = cells.iloc[:200].str.split(separator, regex=False).explode().str.strip()
    items = items[items != ""]
    shapes = items.str.replace(r"[^\W_]+", "a", regex=True)
    are_codes = (items.str.contains(r"\d") & ~items.str.contains(" ")).mean() > 0.9 and shapes.nunique() <= 2
    # A postcode such as LS1 4AP always has two parts, which never change places.
    sizes, places = items.groupby(level=0).size(), items.groupby(level=0).cumcount()
    return bool(are_codes and (sizes.max() > 2 or set(items[places == 0]) & set(items[places > 0])))


def _any_separator(texts: list[str]) -> str:
    if sum(text.lstrip().startswith("[") for text in texts) > len(texts) / 2:
        return ""
    return next((mark for mark in "|;,^#\n/+ " if any(mark in text.strip() for text in texts)), "|")
