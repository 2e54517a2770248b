"""Several runs as one table."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from nbtrain.kernels_support.store import scored_rows
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.kernels_support.store.relocation import resolved_options


def comparison_table(given: Sequence[RunFolder]) -> pd.DataFrame:
    """A row for each run that still exists: its status, the options that differ, and its final metrics."""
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
        | folder.metrics()
        for place, (folder, own) in enumerate(zip(folders, options, strict=True))
    ]
    return pd.DataFrame(rows, columns=None if rows else ["name"]).set_index("name")


def differing_sets(folders: Sequence[RunFolder]) -> dict[str, list[int | None]]:
    sets = {"eval_set": scored_rows.evaluation_sets(folders), "test_set": scored_rows.test_sets(folders)}
    return {column: numbers for column, numbers in sets.items() if len(set(numbers) - {None}) > 1}


def _given_to_some(folders: Sequence[RunFolder], name: str) -> bool:
    return len({_is_set(folder.record()["options"].get(name)) for folder in folders}) > 1


def _is_set(value: Any) -> bool:
    return value not in (None, "auto")


def _cell(value: Any) -> Any:
    return str(value) if isinstance(value, list | dict) else value
