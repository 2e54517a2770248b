"""Several runs as one table. Their figures can be compared only if they were measured on the same rows."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.data import snapshots
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder, resolved_options
from nbtrain.training.results import EVAL_ROWS

_Hashes = dict[str | None, np.ndarray]
"""A hash of each cell by column, with the index under None."""


def evaluation_rows(folder: RunFolder) -> Path | None:
    paths = (folder.stage(stage["name"]) / EVAL_ROWS for stage in reversed(folder.record()["stages"]))
    return next((path for path in paths if path.exists()), None)


def evaluation_sets(folders: Sequence[RunFolder]) -> list[int | None]:
    """Give equal numbers to runs that were evaluated on the same rows.

    None for one that has not chosen its rows yet.
    """
    known: list[_Hashes] = []
    numbers: list[int | None] = []
    for folder in folders:
        if (path := evaluation_rows(folder)) is None:
            numbers.append(None)
            continue
        rows = _hashes(path, path.stat().st_mtime_ns)
        if not any(_same(rows, other) for other in known):
            known.append(rows)
        numbers.append(next(number for number, other in enumerate(known, 1) if _same(rows, other)))
    return numbers


def test_sets(folders: Sequence[RunFolder]) -> list[int | None]:
    """Return the same for the rows of --test."""
    keys = [_test_key(folder.record(), folder.metrics()) for folder in folders]
    distinct = [key for place, key in enumerate(keys) if key and key not in keys[:place]]
    return [distinct.index(key) + 1 if key else None for key in keys]


def _test_key(record: dict[str, Any], metrics: dict[str, Any]) -> Any:
    """Test rows that are no input of their own are marked in DATA."""
    inputs = record["inputs"]
    return inputs["test"]["key"] if "test" in inputs else "test_rows" in metrics and inputs["data"]["key"]


@lru_cache(maxsize=256)
def _hashes(path: Path, changed: int) -> _Hashes:
    frame = snapshots.load(path)
    frame = frame.iloc[:: len(frame) // 20_000 + 1]
    columns: dict[str | None, Any] = {None: frame.index, **{str(name): cells for name, cells in frame.items()}}
    return {
        name: pd.util.hash_array(np.array([str(cell) for cell in cells], dtype=object))
        for name, cells in columns.items()
    }


def _same(ours: _Hashes, theirs: _Hashes) -> bool:
    """Say whether the rows are the same, in any order, by the columns that both runs read.

    With fewer than two of those, the index counts too.
    """
    shared: list[str | None] = [name for name in ours if name in theirs and name is not None]
    if len(shared) < 2 and ours.keys() != theirs.keys():
        shared.append(None)
    first, second = (
        np.sort(
            pd.util.hash_pandas_object(
                pd.DataFrame(np.stack([rows[name] for name in shared or [None]], 1)), index=False
            )
        )
        for rows in (ours, theirs)
    )
    return np.array_equal(first, second)


def comparison_table(given: Sequence[RunFolder]) -> pd.DataFrame:
    """Return a row for each run that still exists: its status, the options that differ, and its final metrics."""
    folders = [folder for folder in given if folder.exists()]
    sets, options = differing_sets(folders), list(map(resolved_options, folders))
    # What a run settles for itself differs only from a run that has not started.
    differing = [
        name
        for name in {name: 0 for own in options for name in own}
        if len({repr(own[name]) for own in options if _is_set(own.get(name))}) > 1 or _given_to_some(folders, name)
    ]
    rows = [
        {"name": folder.record()["name"], "status": folder.state()["status"]}
        | {name: _cell(own.get(name)) for name in differing}
        | {column: numbers[place] for column, numbers in sets.items()}
        | (folder.metrics() if folder.state()["status"] in ACTIVE else folder.scores())
        for place, (folder, own) in enumerate(zip(folders, options, strict=True))
    ]
    table = pd.DataFrame(rows, columns=None if rows else ["name"]).set_index("name")
    table.attrs["options"] = differing
    return table


def differing_sets(folders: Sequence[RunFolder]) -> dict[str, list[int | None]]:
    sets = {"eval_set": evaluation_sets(folders), "test_set": test_sets(folders)}
    return {column: numbers for column, numbers in sets.items() if len(set(numbers) - {None}) > 1}


def _given_to_some(folders: Sequence[RunFolder], name: str) -> bool:
    return len({_is_set(folder.record()["options"].get(name)) for folder in folders}) > 1


def _is_set(value: Any) -> bool:
    return value not in (None, "auto")


def _cell(value: Any) -> Any:
    return str(value) if isinstance(value, list | dict) else value
