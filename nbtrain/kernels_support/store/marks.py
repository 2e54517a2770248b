"""What people said of pairs of replies in a chat. Each mark is on disk at once, and outlasts its run."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbtrain.core.errors import InputError
from nbtrain.core.files import digest, locked, write_bytes
from nbtrain.kernels_support.store import catalog
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.models.chat import alternating
from nbtrain.training.review import KEPT

if TYPE_CHECKING:  # The supervisor imports this module, and should not pay for pandas.
    import pandas as pd

MARKS = "marks.jsonl"
_IS_GOOD = {"first": (True, False), "second": (False, True), "both bad": (False, False), "tie": ()}


def marks_without_run(model: str) -> Path:
    """Return the marks for a chat with an export or a hub model."""
    return catalog.runs_root() / f"marks-{Path(model).name}-{digest(model)[:6]}.jsonl"


def marks_of(folder: RunFolder) -> "Marks":
    """Return the marks of all the runs on this run's data, those that have been deleted included."""
    kept = _kept_files(folder)
    marked = (other for other, _ in catalog.list_runs(folder.path.parent) if (other.path / MARKS).exists())
    siblings = [other for other in marked if set(_kept_files(other)) & set(kept)]
    return Marks(folder.path / MARKS, copies=kept, others=[other.path / MARKS for other in siblings if other != folder])


def keep_marks(folder: RunFolder) -> None:
    """Copy out those of a run's marks that only its own folder has."""
    if own := _lines_of(folder.path / MARKS):
        for path in _kept_files(folder):
            with _changing(path) as lines:
                lines[:] = dict.fromkeys([*lines, *own])


def _kept_files(folder: RunFolder) -> list[Path]:
    """Data gains rows over time, so it is also known by its files, or by its first or its last row."""
    record = folder.record()
    data = record["inputs"].get("data", {})
    ends = _first_and_last_rows(folder.path / data["snapshot"]) if "snapshot" in data else []
    names = filter(None, [data.get("key"), [stamp["relative"] for stamp in data.get("files", ())], *ends])
    return [folder.path.parent / KEPT / f"marks-{digest([record['engine'], name])}.jsonl" for name in names]


@lru_cache(maxsize=256)
def _first_and_last_rows(snapshot: Path) -> list[str]:
    import pyarrow.parquet as pq

    try:
        table = pq.read_table(snapshot, memory_map=True)
    except (OSError, ValueError):
        return []
    table = table.select([name for name in table.column_names if not name.startswith("__index_")])
    return list(dict.fromkeys(str(table.slice(row, 1).to_pylist()) for row in (0, max(len(table) - 1, 0))))


class Marks:
    def __init__(self, path: Path, copies: Sequence[Path] = (), others: Sequence[Path] = ()) -> None:
        """New marks go to `path` and its `copies`. Those in the `others` count too."""
        self.path, self._copies, self._all = path, copies, [*copies, *others, path]

    def add(self, mark: Mapping[str, Any]) -> None:
        """`mark` has an `id`, the `turns` so far, two `replies` and a `verdict`."""
        kept = {name: mark[name] for name in ("id", "turns", "replies", "verdict")} | {"time": round(time.time())}
        with _changing(self.path) as lines:
            lines.append(json.dumps(kept).encode())
        for path in self._copies:
            with suppress(InputError), _changing(path) as lines:  # `keep_marks` tries again before the run can go.
                lines.append(json.dumps(kept).encode())

    def remove(self, mark_id: str) -> None:
        start = json.dumps({"id": mark_id})[:-1].encode()
        for path in self._all:
            if any(line.startswith(start) for line in _lines_of(path)):
                with _changing(path) as lines:
                    lines[:] = [line for line in lines if not line.startswith(start)]

    def __len__(self) -> int:
        return len(self._lines())

    def table(self) -> "pd.DataFrame":
        rows = []
        for line, (path, number) in self._lines().items():
            try:
                mark = json.loads(line)
                turns, (first, second) = mark["turns"], mark["replies"]
                _IS_GOOD[mark["verdict"]]
            except (ValueError, KeyError, TypeError):
                raise InputError(f"Line {number} of {path} is damaged. Mend it or delete it.") from None
            rows.append([alternating(turns) if len(turns) > 1 else turns[0], first, second, mark["verdict"]])
        return _frame(rows, ["prompt", "first", "second", "verdict"])

    def preferences(self) -> "pd.DataFrame":
        rows = [
            [prompt, first, second] if verdict == "first" else [prompt, second, first]
            for prompt, first, second, verdict in self.table().itertuples(index=False)
            if verdict in ("first", "second")
        ]
        return _frame(rows, ["prompt", "chosen", "rejected"])

    def ratings(self) -> "pd.DataFrame":
        rows = [
            [prompt, reply, is_good]
            for prompt, *replies, verdict in self.table().itertuples(index=False)
            for reply, is_good in zip(replies, _IS_GOOD[verdict], strict=False)
        ]
        return _frame(rows, ["prompt", "completion", "label"])

    def _lines(self) -> dict[bytes, tuple[Path, int]]:
        """Yield each mark once, with a place where it stands."""
        return {line: (path, number) for path in self._all for number, line in enumerate(_lines_of(path), 1)}


def _lines_of(path: Path) -> list[bytes]:
    return [line for line in path.read_bytes().splitlines() if line.strip()] if path.exists() else []


@contextmanager
def _changing(path: Path) -> Iterator[list[bytes]]:
    """Two kernels may chat with one run, and a kill must not tear a line."""
    try:
        path.parent.mkdir(exist_ok=True)
        with locked(path.with_name(".marks.lock")):
            yield (lines := _lines_of(path))
            write_bytes(path, b"".join(line + b"\n" for line in lines))
    except OSError as error:
        raise InputError(f"The mark was not saved, since {path} cannot be written: {error.strerror}.") from None


def _frame(rows: list[list[Any]], columns: list[str]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(rows, columns=columns)
