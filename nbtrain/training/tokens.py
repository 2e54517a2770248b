"""Rows of token ids, packed end to end and cached, and the plan of which rows make up each step."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from nbtrain.core.files import digest, locked, new_folder, read_json, write_json

Encoded = Mapping[str, Any]
"""Fields of some rows. A list of lists has a value per token, and an array has one per row."""

_CACHE_FORMAT = 1
# Rows are sorted by length within pools of this many steps: little padding, yet new company every epoch.
_POOL_STEPS = 50
_LIKE_LENGTH = 0.9


class Rows(Protocol):
    lengths: np.ndarray

    def row(self, number: int, field: str = "input_ids") -> np.ndarray: ...


class Tokens:
    def __init__(self, per_token: dict[str, np.ndarray], per_row: dict[str, np.ndarray]) -> None:
        self.per_token, self.per_row = per_token, per_row
        self.lengths = per_row["length"]
        self._starts = np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])

    @classmethod
    def of(cls, encoded: Encoded) -> "Tokens":
        per_row = {name: values for name, values in encoded.items() if isinstance(values, np.ndarray)}
        per_row["length"] = np.array([len(ids) for ids in encoded["input_ids"]], dtype=np.int32)
        lists = {name: values for name, values in encoded.items() if name not in per_row}
        return cls({name: np.fromiter(chain.from_iterable(rows), np.int32) for name, rows in lists.items()}, per_row)

    def row(self, number: int, field: str = "input_ids") -> np.ndarray:
        return self.per_token[field][self._starts[number] : self._starts[number + 1]]


class Subset:
    def __init__(self, rows: Rows, chosen: np.ndarray) -> None:
        self._rows, self._chosen = rows, chosen
        self.lengths = rows.lengths[chosen]

    def row(self, number: int, field: str = "input_ids") -> np.ndarray:
        return self._rows.row(self._chosen[number], field)


class Blocks:
    """The rows joined into one stream and cut into blocks, without copying them."""

    def __init__(self, rows: Rows, size: int, before: list[int], after: list[int]) -> None:
        """`before` and `after` are special tokens around each block, and count towards its size."""
        self._rows, self._before, self._after = rows, np.array(before, np.int32), np.array(after, np.int32)
        self._content = size - len(before) - len(after)
        self._ends = np.cumsum(rows.lengths, dtype=np.int64)
        whole, rest = divmod(int(self._ends[-1]), self._content)
        self.lengths = np.full(whole + (rest > 1), size, dtype=np.int32)
        if rest > 1:
            self.lengths[-1] -= self._content - rest

    def row(self, number: int, field: str = "input_ids") -> np.ndarray:
        start = int(number) * self._content
        end = min(start + self._content, int(self._ends[-1]))
        pieces = [self._before]
        source = int(np.searchsorted(self._ends, start, side="right"))
        while start < end:
            row = self._rows.row(source, field)
            offset = start - (int(self._ends[source]) - len(row))
            pieces.append(row[offset : offset + end - start])
            start, source = start + len(pieces[-1]), source + 1
        return np.concatenate([*pieces, self._after])


def padded(rows: list[Any], fill: int, *, left: bool = False, width: int = 1) -> np.ndarray:
    width = max(max(map(len, rows)), width)
    batch = np.full((len(rows), width), fill, dtype=np.int64)
    for line, row in zip(batch, rows, strict=True):
        start = width - len(row) if left else 0
        line[start : start + len(row)] = row
    return batch


def cached_tokens(cache: Path, key: Any, encode: Callable[[], Iterable[Encoded]]) -> Tokens:
    """Open the cached rows, encoding them a chunk at a time if they are new. Other processes wait and share them."""
    folder = cache / "tokens" / digest([_CACHE_FORMAT, key])
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder.with_suffix(".lock")):
        if not folder.exists():
            with new_folder(folder) as scratch:
                _write(scratch, encode())
    fields = read_json(folder / "fields.json")
    return Tokens(*({name: _mapped(folder / name) for name in fields[kind]} for kind in ("per_token", "per_row")))


def _write(folder: Path, chunks: Iterable[Encoded]) -> None:
    tokens = Tokens.of({"input_ids": []})
    with ExitStack() as stack:
        files: dict[str, Any] = {}
        for tokens in chain([tokens], map(Tokens.of, chunks)):  # noqa: B020 - the last chunk names the fields
            for name, values in (tokens.per_token | tokens.per_row).items():
                if name not in files:
                    files[name] = stack.enter_context((folder / name).open("wb"))
                files[name].write(values.astype(np.int32).tobytes())
    write_json(folder / "fields.json", {"per_token": list(tokens.per_token), "per_row": list(tokens.per_row)})


def _mapped(path: Path) -> np.ndarray:
    # asarray drops the memmap subclass, whose slicing is several times slower.
    return np.asarray(np.memmap(path, np.int32, "r")) if path.stat().st_size else np.zeros(0, np.int32)


def tokenizer_key(tokenizer: Any) -> str:
    if tokenizer.is_fast:
        # The backend remembers the padding and truncation of its last call.
        described = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    else:
        described = {"class": type(tokenizer).__name__, "vocabulary": tokenizer.get_vocab()}
    return digest([described, tokenizer.eos_token_id, tokenizer.truncation_side])


def texts_key(chunks: Iterable[pd.DataFrame]) -> str:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(json.dumps(chunk.to_numpy().tolist(), default=str).encode())
    return hasher.hexdigest()


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    taken: list[list[int]] = field(default_factory=list)
    """This epoch's [step size, steps taken] pairs. There are several only if the size changed on resume."""


class PlannedStep(NamedTuple):
    rows: np.ndarray
    position: Position
    """After this step."""
    epochs_done: float


class BatchPlan:
    def __init__(self, lengths: np.ndarray, size: int, seed: int, *, by_tokens: bool = False) -> None:
        """A step holds `size` rows over all ranks or, `by_tokens`, that many tokens with padding."""
        self.lengths, self.size, self.seed, self.by_tokens = lengths, size, seed, by_tokens
        self.steps_per_epoch = len(self._rest_of_epoch(Position())[0]) if by_tokens else math.ceil(len(lengths) / size)

    def steps_left(self, position: Position, epochs: float) -> int:
        in_this_epoch = len(self._rest_of_epoch(position)[0])
        return max(math.ceil(in_this_epoch + (epochs - position.epoch - 1) * self.steps_per_epoch - 1e-6), 0)

    def steps(self, position: Position) -> Iterator[PlannedStep]:
        """Yield steps without end."""
        while True:
            batches, earlier, already = self._rest_of_epoch(position)
            rows_left = sum(map(len, batches))
            for count, rows in enumerate(batches, already + 1):
                rows_left -= len(rows)
                after = Position(position.epoch, [*earlier, [self.size, count]])
                yield PlannedStep(rows, after, position.epoch + 1 - rows_left / len(self.lengths))
            position = Position(position.epoch + 1)

    def _rest_of_epoch(self, position: Position) -> tuple[list[np.ndarray], list[list[int]], int]:
        earlier, already = position.taken, 0
        if earlier and earlier[-1][0] == self.size:
            earlier, already = earlier[:-1], earlier[-1][1]
        rows = np.arange(len(self.lengths))
        for number, (size, count) in enumerate(earlier):
            rows = np.concatenate([rows[:0], *self._deal(rows, size, position.epoch, number)[count:]])
        return self._deal(rows, self.size, position.epoch, len(earlier))[already:], earlier, already

    def _deal(self, rows: np.ndarray, size: int, *salt: int) -> list[np.ndarray]:
        random = np.random.default_rng([self.seed, *salt])
        rows = random.permutation(rows)
        if self.by_tokens:
            batches = [rows[batch] for batch in batches_by_tokens(self.lengths[rows], size)]
        else:
            pools = np.arange(len(rows)) // (size * _POOL_STEPS)
            rows = rows[np.lexsort((self.lengths[rows], pools))]
            batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        return [batches[number] for number in random.permutation(len(batches))]


def batches_by_tokens(
    lengths: np.ndarray, most_tokens: int, most_rows: int | None = None, *, enough_tokens: int | None = None
) -> list[np.ndarray]:
    """Return the rows of like length, longest first, in batches of at most `most_tokens` once padded.

    A batch that has `enough_tokens` takes no row that would be much padded.
    """
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    batches, start = [], 0
    while start < len(order):
        width = max(int(lengths[order[start]]), 1)
        rows = max(1, min(most_tokens // width, most_rows or len(order)))
        if enough_tokens:
            alike = int((lengths[order[start : start + rows]] >= _LIKE_LENGTH * width).sum())
            rows = min(rows, max(alike, enough_tokens // width, 1))
        batches.append(order[start : start + rows])
        start += rows
    return batches
