"""One rank's part of the sparse table: an open-addressing index over rows that grow on demand."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from nbtrain.engines.widedeep.data.signs import mix

AHEAD = 16
"""How many rows before its turn each one is asked for."""
SHOW, CLICK, AGE, WEIGHTS = 0, 1, 2, 3
DEFAULT_LR = {"adagrad": 0.05, "adam": 0.002, "ftrl": 0.05}
EPSILON = 1e-8
# Where the accumulators start. A vector's gradient has come through the dense layers, and is much the smaller.
WIDE_START, VECTOR_START = 1.0, 0.01
BETA1, BETA2 = 0.9, 0.999
FTRL_BETA, FTRL_L1, FTRL_L2 = 1.0, 0.1, 1.0
INITIAL_SCALE = 0.01
_EMPTY = -1
_MOST_LOAD, _GROWTH = 0.7, 1.2
_BLOCK_ROWS = 1 << 16
_CACHED_ROWS = 2048
"""So few that they are still in the processor's cache for a second pass."""
_EXPORT = "table.parquet"


@intrinsic
def prefetch(typing_context: Any, array: Any, row: Any) -> Any:
    """Ask the processor for a row.

    This is only a hint, so a row that does not exist does no harm. In Python, each call would count references.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        fields = context.make_array(array)(context, builder, arguments[0])
        stride = builder.extract_value(fields.strides, 0)
        start = builder.mul(arguments[1], stride)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        for_reading, into_every_cache, as_data = map(cgutils.int32_t, (0, 3, 1))
        last_byte = builder.add(start, builder.sub(stride, stride.type(1)))
        for offset in [start, last_byte][: array.ndim]:  # A table's row may lie across two cache lines.
            address = cgutils.pointer_add(builder, fields.data, offset, cgutils.voidptr_t)
            builder.call(function, [address, for_reading, into_every_cache, as_data])
        return context.get_dummy_value()

    return types.void(array, types.intp), generate


def state_size(optimizer: str, width: int, wides: int) -> int:
    return wides + 1 if optimizer == "adagrad" else 2 * width


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def adagrad(table: Any, rows: Any, gradients: Any, lr: float, variances: Any) -> None:
    """Update the rows with one accumulator for each wide weight and one for the whole vector.

    A wide weight also takes the Newton step under its slot's prior, which matters only while it has been seen little.
    """
    width, wides = gradients.shape[1], variances.shape[1]
    for number, index in enumerate(rows):
        prefetch(table, rows[min(number + AHEAD, len(rows) - 1)])
        for at in range(wides):
            table[index, WEIGHTS + width + at] += gradients[number, at] ** 2
            seen, variance = table[index, WEIGHTS + width + at], variances[number, at]
            rate = lr / np.sqrt(WIDE_START + seen) + variance / (1 + variance * seen)
            table[index, WEIGHTS + at] -= rate * gradients[number, at]
        squares = np.float32(0)
        for at in range(wides, width):
            squares += gradients[number, at] ** 2
        table[index, WEIGHTS + width + wides] += squares / (width - wides)
        rate = np.float32(lr / np.sqrt(VECTOR_START + table[index, WEIGHTS + width + wides]))
        for at in range(wides, width):
            table[index, WEIGHTS + at] -= rate * gradients[number, at]


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def adam(table: Any, rows: Any, gradients: Any, lr: float, variances: Any) -> None:
    """Update the rows without bias correction, since rows have no common step count."""
    width = gradients.shape[1]
    for number, index in enumerate(rows):
        prefetch(table, rows[min(number + AHEAD, len(rows) - 1)])
        row = table[index]
        for at in range(width):
            gradient, mean, square = gradients[number, at], WEIGHTS + width + at, WEIGHTS + 2 * width + at
            row[mean] = BETA1 * row[mean] + (1 - BETA1) * gradient
            row[square] = BETA2 * row[square] + (1 - BETA2) * gradient**2
            row[WEIGHTS + at] -= lr * row[mean] / (EPSILON + np.sqrt(row[square]))


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def ftrl(table: Any, rows: Any, gradients: Any, lr: float, variances: Any) -> None:
    """Apply FTRL-proximal, with `lr` as its alpha.

    The vector has no L1 term: at zero it would get no gradient to leave by.
    """
    width = gradients.shape[1]
    for number, index in enumerate(rows):
        prefetch(table, rows[min(number + AHEAD, len(rows) - 1)])
        row = table[index]
        for at in range(width):
            gradient, z, n = gradients[number, at], WEIGHTS + width + at, WEIGHTS + 2 * width + at
            if row[n] == 0 and row[z] == 0:  # The z that gives the weight that the row was born with.
                row[z] = -row[WEIGHTS + at] * (FTRL_BETA / lr + FTRL_L2)
            row[z] += gradient - (np.sqrt(row[n] + gradient**2) - np.sqrt(row[n])) / lr * row[WEIGHTS + at]
            row[n] += gradient**2
            excess = max(abs(row[z]) - (FTRL_L1 if at < variances.shape[1] else 0.0), 0.0)
            row[WEIGHTS + at] = -np.sign(row[z]) * excess / ((FTRL_BETA + np.sqrt(row[n])) / lr + FTRL_L2)


UPDATES = {"adagrad": adagrad, "adam": adam, "ftrl": ftrl}


@njit(cache=True, inline="always")
def _home(index: Any, sign: Any) -> Any:
    # Mixed again, because the signs of one rank share their remainder.
    return np.int64(mix(sign) >> np.uint64(1)) & (len(index) - 1)


@njit(cache=True, inline="always")
def _find(index: Any, keys: Any, sign: Any) -> Any:
    """Return the place in the index that holds the sign, or the empty one where it would go."""
    place = _home(index, sign)
    while index[place] != _EMPTY and keys[index[place]] != sign:
        place = (place + 1) & (len(index) - 1)
    return place


@njit(cache=True, nogil=True)
def _look_up(index: Any, keys: Any, size: int, signs: Any, add: bool) -> Any:
    rows = np.empty(len(signs), np.int64)
    for number, sign in enumerate(signs):
        if number + 2 * AHEAD < len(signs):
            prefetch(index, _home(index, signs[number + 2 * AHEAD]))
            soon = _home(index, signs[number + AHEAD])
            prefetch(keys, index[soon])
            prefetch(keys, index[(soon + 1) & (len(index) - 1)])
        place = _find(index, keys, sign)
        if add and index[place] == _EMPTY:
            index[place], keys[size] = size, sign
            size += 1
        rows[number] = index[place]
    return rows, size


@njit(cache=True, nogil=True)
def _fill_index(index: Any, keys: Any, size: int) -> None:
    for row in range(size):
        prefetch(index, _home(index, keys[min(row + AHEAD, size - 1)]))
        place = _home(index, keys[row])
        while index[place] != _EMPTY:  # The keys differ, so there is no need to compare them.
            place = (place + 1) & (len(index) - 1)
        index[place] = row


@njit(cache=True)
def _initialise(table: Any, keys: Any, first: int, end: int, wides: int, width: int, seed: Any) -> None:
    """A vector depends on its sign and the seed alone, and so not on which rank owns it."""
    salts = np.array([mix(seed + np.uint64(at)) for at in range(width)], np.uint64)
    table[first:end] = 0
    for row in range(first, end):
        for at in range(wides, width):
            uniform = np.int64(mix(keys[row] + salts[at]) >> np.uint64(11)) * 2.0**-53
            table[row, WEIGHTS + at] = (2 * uniform - 1) * INITIAL_SCALE


@njit(cache=True)
def _weights(table: Any, rows: Any, width: int) -> Any:
    weights = np.zeros((len(rows), width), np.float32)
    for number, row in enumerate(rows):
        prefetch(table, rows[min(number + AHEAD, len(rows) - 1)])
        for at in range(width if row != _EMPTY else 0):
            weights[number, at] = table[row, WEIGHTS + at]
    return weights


@njit(cache=True, nogil=True)
def _count(table: Any, rows: Any, counts: Any) -> None:
    for number, row in enumerate(rows):
        table[row, SHOW] += counts[number, 0]
        table[row, CLICK] += counts[number, 1]
        table[row, AGE] = 0


@njit(cache=True)
def _age(table: Any, keys: Any, size: int, decay: float, min_show: float, max_age: float) -> int:
    kept = 0
    for row in range(size):
        if table[row, SHOW] >= min_show and table[row, AGE] < max_age:
            table[kept], keys[kept] = table[row], keys[row]
            table[kept, SHOW] *= decay
            table[kept, CLICK] *= decay
            table[kept, AGE] += 1
            kept += 1
    return kept


@njit(cache=True, nogil=True)
def distinct(signs: Any) -> Any:
    """Return the distinct signs in order of appearance, and each given sign's position among them."""
    index = np.full(1 << int(np.log2(2 * len(signs) + 2) + 1), _EMPTY, np.int32)
    keys = np.empty(len(signs), np.uint64)
    positions, size = _look_up(index, keys, 0, signs, True)
    return keys[:size], positions


class SignTable:
    def __init__(self, embed_size: int, optimizer: str, seed: int = 0, wides: int = 1) -> None:
        """A sign has `wides` wide weights: one for each label."""
        self.width, self.wides, self.optimizer, self._seed = wides + embed_size, wides, optimizer, np.uint64(seed)
        self._size = 0
        self._keys = np.zeros(0, np.uint64)
        self._rows = np.zeros((0, WEIGHTS + self.width + state_size(optimizer, self.width, wides)), np.float32)
        self._reindex(0)

    def __len__(self) -> int:
        return self._size

    @property
    def nbytes(self) -> int:
        return int(self._keys.nbytes + self._rows.nbytes + self._index.nbytes)

    def find(self, signs: np.ndarray, *, add: bool) -> np.ndarray:
        """Return each sign's row, or -1. Rows stay where they are until the next `age`."""
        if add:
            self.reserve(len(signs))
        rows, size = _look_up(self._index, self._keys, self._size, signs, add)
        if size > self._size:
            _initialise(self._rows, self._keys, self._size, size, self.wides, self.width, self._seed)
        self._size = size
        return np.asarray(rows)

    def weights(self, rows: np.ndarray) -> np.ndarray:
        """Return the wide weight and the vector of each row. Zeros for -1, which is what a new row all but has."""
        return np.asarray(_weights(self._rows, rows, self.width))

    def counts(self, rows: np.ndarray) -> np.ndarray:
        """Return the shows and the clicks."""
        return self._rows[rows, :AGE]

    def push(self, rows: np.ndarray, updates: np.ndarray, lr: float) -> None:
        """`updates` are as `unpool` gives them."""
        variances = np.zeros((len(rows), self.wides), np.float32)
        if updates.shape[1] > self.width + 2:
            variances = updates[:, self.width + 2 :] / updates[:, self.width, None]
        for start in range(0, len(rows), _CACHED_ROWS):
            block = slice(start, start + _CACHED_ROWS)
            UPDATES[self.optimizer](self._rows, rows[block], updates[block, : self.width], lr, variances[block])
            _count(self._rows, rows[block], updates[block, self.width :])

    def age(self, decay: float, min_show: float, max_age: int | None) -> int:
        """End a pass over the data: evict the rare and the stale, and decay the rest. Returns how many went."""
        before = self._size
        self._size = _age(self._rows, self._keys, before, decay, min_show, float(max_age or np.inf))
        if self._size < before:
            self._reindex(self._size)
        return before - self._size

    def is_finite(self) -> bool:
        return all(np.isfinite(rows).all() for _, rows in self._blocks())

    def save(self, folder: Path, rank: int) -> None:
        (folder / "table").mkdir(parents=True, exist_ok=True)
        np.save(folder / "table" / f"signs-{rank}.npy", self._keys[: self._size])
        np.save(folder / "table" / f"rows-{rank}.npy", self._rows[: self._size])

    def contents(self) -> tuple[np.ndarray, np.ndarray]:
        """Return every sign, and its weights."""
        return self._keys[: self._size], self._rows[: self._size, WEIGHTS : WEIGHTS + self.width]

    def export(self, folder: Path) -> None:
        def arrow(keys: np.ndarray, rows: np.ndarray) -> Any:
            wide, vectors = (
                pa.FixedSizeListArray.from_arrays(rows[:, WEIGHTS + start : WEIGHTS + end].ravel(), end - start)
                for start, end in ((0, self.wides), (self.wides, self.width))
            )
            return pa.table(
                {
                    "sign": keys,
                    "wide": wide if self.wides > 1 else wide.flatten(),
                    "vector": vectors,
                    "show": rows[:, SHOW],
                    "click": rows[:, CLICK],
                }
            )

        with pq.ParquetWriter(folder / _EXPORT, arrow(self._keys[:0], self._rows[:0]).schema) as file:
            for keys, rows in self._blocks():
                file.write_table(arrow(keys, rows))

    def load(self, folder: Path, rank: int = 0, world_size: int = 1, *, with_state: bool = True) -> None:
        """Take this rank's signs from a model saved by any number of ranks, or from an export."""
        kept = slice(None) if with_state else slice(WEIGHTS + self.width)
        for keys, rows in _stored_blocks(folder):
            mine = keys % np.uint64(world_size) == rank
            places, known = self.find(keys[mine], add=True), rows[mine][:, kept][:, : self._rows.shape[1]]
            self._rows[places, : known.shape[1]] = known

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, self._size, _BLOCK_ROWS):
            block = slice(start, min(start + _BLOCK_ROWS, self._size))
            yield self._keys[block], self._rows[block]

    def reserve(self, more: int) -> None:
        """Make room for that many new signs."""
        rows = self._size + more
        if rows > len(self._keys):
            # In place: realloc remaps a large block, so the table is never held twice.
            capacity = int(rows * _GROWTH)
            self._keys.resize(capacity, refcheck=False)
            self._rows.resize((capacity, self._rows.shape[1]), refcheck=False)
        if rows > _MOST_LOAD * len(self._index):
            self._reindex(rows)

    def _reindex(self, rows: int) -> None:
        self._index = np.zeros(0, np.int32)  # Frees the old one first.
        self._index = np.full(1 << int(rows / _MOST_LOAD + 8).bit_length(), _EMPTY, np.int32)
        _fill_index(self._index, self._keys, self._size)


def _stored_blocks(folder: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if (folder / _EXPORT).exists():
        for batch in pq.ParquetFile(folder / _EXPORT).iter_batches(_BLOCK_ROWS):
            vectors = batch["vector"].flatten().to_numpy().reshape(len(batch), -1)
            wide = batch["wide"]
            if pa.types.is_fixed_size_list(wide.type):
                wide = wide.flatten().to_numpy().reshape(len(batch), -1)
            columns = [batch["show"], batch["click"], np.ones(len(batch)), wide]
            yield batch["sign"].to_numpy(), np.column_stack([*map(np.asarray, columns), vectors]).astype(np.float32)
    for path in sorted(folder.glob("table/signs-*.npy")):
        for start in range(0, len(np.load(path, mmap_mode="r")), _BLOCK_ROWS):
            # Mapped anew for each block, so that pages already read do not count as this process's memory.
            keys, rows = (
                np.load(file, mmap_mode="r") for file in (path, path.with_name(path.name.replace("signs", "rows")))
            )
            yield np.array(keys[start : start + _BLOCK_ROWS]), np.array(rows[start : start + _BLOCK_ROWS])
