"""Values to 64-bit signs. `saved_model/graph.py` is the same hash in TensorFlow, and exports depend on it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit

from nbtrain.core.errors import InputError
from nbtrain.data.values import as_numbers, is_several
from nbtrain.engines.widedeep.data.cells import as_text, folded, slot_values
from nbtrain.engines.widedeep.data.schema import Schema, Slot

FNV_BASIS, FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_MOST_LIST_VALUES = 65_535
# pandas reads these as booleans and as missing, and a file must give the signs that its DataFrame gives.
SPELLINGS = [
    (pa.array(spellings, pa.large_string()), meaning)
    for spellings, meaning in (
        (["True", "TRUE"], "true"),
        (["False", "FALSE"], "false"),
        (["NA", "N/A", "NaN", "nan", "null", "NULL", "None"], ""),
    )
]
FOLDED_SPELLINGS = [(pc.unique(pc.utf8_lower(SPELLINGS[-1][0])), "")]
_INITIALS, _FOLDED_INITIALS = (np.isin(np.arange(256), list(letters)) for letters in (b"TFNn", b"n"))


@dataclass
class Rows:
    counts: np.ndarray
    """Rows x slots: how many signs each cell has. At least one, since "missing" is a value too."""
    signs: np.ndarray
    """Every cell's signs, row by row and slot by slot."""
    numbers: np.ndarray


@njit(cache=True, inline="always")
def mix(value: Any) -> Any:
    """Mix the bits with SplitMix64's finaliser."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@njit(cache=True, nogil=True)
def _hash_texts(prefix: Any, offsets: Any, data: Any) -> Any:
    start = FNV_BASIS
    for byte in prefix:
        start = (start ^ np.uint64(byte)) * FNV_PRIME
    signs = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(signs)):
        first, end = offsets[row], _without_zero_decimals(data, offsets[row], offsets[row + 1])
        state = start
        for position in range(first, end):
            state = (state ^ np.uint64(data[position])) * FNV_PRIME
        signs[row] = mix(state)
    return signs


@njit(cache=True, inline="always")
def _without_zero_decimals(data: Any, first: int, end: int) -> int:
    """Return where "-7.00" ends once it is "-7". Any other text keeps its end."""
    dot = end - 1
    while dot > first and data[dot] == 48:
        dot -= 1
    if dot == end - 1 or dot <= first or data[dot] != 46:
        return end
    digits = first + 1 if data[first] == 45 else first
    for position in range(digits, dot):
        if not 48 <= data[position] <= 57:
            return end
    return dot if dot > digits else end


@njit(cache=True, nogil=True)
def _are_plain(offsets: Any, data: Any, initials: Any) -> bool:
    """Say whether every text has visible ASCII at both ends, and none starts as one of the spellings does."""
    for row in range(len(offsets) - 1):
        if offsets[row] < offsets[row + 1]:
            first, last = data[offsets[row]], data[offsets[row + 1] - 1]
            if initials[first] or not (32 < first < 127 and 32 < last < 127):
                return False
    return True


def hash_texts(slot: str, texts: Any, *, folds_case: bool = False) -> np.ndarray:
    array = texts.cast(pa.large_string())
    array = folded(array) if folds_case and not pa.types.is_integer(texts.type) else array
    offsets, data = _buffers(array)
    if array.null_count or not _are_plain(offsets, data, _FOLDED_INITIALS if folds_case else _INITIALS):
        offsets, data = _buffers(_tidied(array, FOLDED_SPELLINGS if folds_case else SPELLINGS))
    return _hash_texts(np.frombuffer(slot.encode() + b"\0", np.uint8), offsets, data)


def _tidied(texts: Any, meanings: list[tuple[Any, str]]) -> Any:
    array = pc.utf8_trim_whitespace(pc.fill_null(texts, ""))
    is_usual = not pc.any(pc.is_in(array, pa.concat_arrays([spellings for spellings, _ in meanings]))).as_py()
    for spellings, meaning in [] if is_usual else meanings:
        if pc.any(found := pc.is_in(array, spellings)).as_py():
            array = pc.if_else(found, pa.scalar(meaning, pa.large_string()), array)
    return array


def _buffers(texts: Any) -> tuple[np.ndarray, np.ndarray]:
    array = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    _, offsets, data = array.buffers()
    offsets = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    return offsets, np.frombuffer(data or b"", np.uint8)


def as_arrow_texts(column: pd.Series) -> Any:
    if pd.api.types.is_integer_dtype(column) or (
        column.dtype != "category" and pd.api.types.infer_dtype(column) == "string"
    ):
        return pa.array(column, from_pandas=True)
    return pa.array([as_text(value) for value in column.tolist()], pa.large_string())


@lru_cache(1)
def _one_each(rows: int) -> np.ndarray:
    return np.ones(rows, np.int64)


def _category(slot: Slot, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    if column.dtype != object or not any(is_several(value) for value in column):
        return _one_each(len(column)), hash_texts(slot.name, as_arrow_texts(column), folds_case=slot.folds_case)
    cells = [(list(value) or [None]) if is_several(value) else [value] for value in column]
    texts = pa.array([as_text(value) for cell in cells for value in cell], pa.large_string())
    return np.array([len(cell) for cell in cells]), hash_texts(slot.name, texts, folds_case=slot.folds_case)


def bucket_signs(slot: Slot) -> np.ndarray:
    """Return the signs of buckets 0, 1 and so on, and last of a missing number."""
    return hash_texts(slot.name, pa.array([*map(str, range(len(slot.edges) + 1)), ""]))


@njit(cache=True)
def _cross(counts: Any, signs: Any, other_counts: Any, other_signs: Any) -> Any:
    crossed = np.empty((counts * other_counts).sum(), np.uint64)
    mine = theirs = filled = 0
    for row in range(len(counts)):
        for sign in signs[mine : mine + counts[row]]:
            for other in other_signs[theirs : theirs + other_counts[row]]:
                crossed[filled] = mix(sign * FNV_PRIME + other)
                filled += 1
        mine, theirs = mine + counts[row], theirs + other_counts[row]
    return crossed


@njit(cache=True)
def _place(signs: Any, starts: Any, counts: Any, target: Any) -> None:
    taken = 0
    for row in range(len(starts)):
        for offset in range(counts[row]):
            target[starts[row] + offset] = signs[taken]
            taken += 1


def encode(frame: pd.DataFrame, schema: Schema) -> Rows:
    cells: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    numbers, columns = [], slot_values(frame, schema.slots)
    for slot in schema.slots:
        if slot.kind == "category":
            cells[slot.name] = _category(slot, columns[slot.name])
        elif slot.kind == "number":
            values = as_numbers(columns[slot.name], f"Mend it, or train with --categorical {slot.source}")
            buckets = np.where(np.isnan(values), -1, np.searchsorted(slot.edges, values, side="right"))
            cells[slot.name] = _one_each(len(frame)), bucket_signs(slot)[buckets]
            if slot.deep:
                numbers.append(np.where(np.isnan(values), 0, np.interp(values, slot.edges, slot.ranks)))
        else:
            counts, signs = cells[slot.parts[0]]
            for other_counts, other_signs in (cells[name] for name in slot.parts[1:]):
                counts, signs = counts * other_counts, _cross(counts, signs, other_counts, other_signs)
            cells[slot.name] = counts, signs
        if len(frame) and cells[slot.name][0].max() > _MOST_LIST_VALUES:
            raise InputError(
                f"Row {frame.index[int(cells[slot.name][0].argmax())]} has over {_MOST_LIST_VALUES:,} values in "
                f"{slot.name}. Shorten the list."
            )
    used = [cells[slot.name] for slot in schema.used]
    dense = np.array(numbers, np.float32).reshape(len(numbers), len(frame)).T.copy()
    if all(len(signs) == len(frame) for _, signs in used):  # No lists, as is usual.
        flat = np.array([signs for _, signs in used]).T.ravel()
        return Rows(np.ones((len(frame), len(used)), np.uint16), flat, dense)
    all_counts = np.stack([counts for counts, _ in used], axis=1)
    starts = (np.cumsum(all_counts) - all_counts.ravel()).reshape(all_counts.shape)
    flat = np.empty(all_counts.sum(), np.uint64)
    for number, (counts, signs) in enumerate(used):
        _place(signs, starts[:, number], counts, flat)
    return Rows(all_counts.astype(np.uint16), flat, dense)


@njit(cache=True, nogil=True)
def take_signs(signs: Any, starts: Any, rows: Any) -> Any:
    """Return the signs of these rows. `starts` has where each row's begin, and then their end."""
    taken = np.empty((starts[rows + 1] - starts[rows]).sum(), np.uint64)
    filled = 0
    for row in rows:
        for position in range(starts[row], starts[row + 1]):
            taken[filled] = signs[position]
            filled += 1
    return taken
