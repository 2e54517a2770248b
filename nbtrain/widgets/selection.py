"""The rows that were last selected in any panel of a run. The choice is kept in the run's folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json, write_json
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.widgets.view_model import view_file

if TYPE_CHECKING:
    import pandas as pd

_FILE = "selection.json"
_unwritten: dict[Path, dict[str, Any]] = {}
"""For runs in a read-only folder."""


def select(folder: RunFolder, chosen: Any, *, or_in_memory: bool = False) -> None:
    """`chosen` comes from a browser: a `stage`, with the positions of `rows`, or with a `cell` of the array `cells`."""
    if not isinstance(chosen, dict) or chosen.get("stage") not in [
        stage["name"] for stage in folder.record()["stages"]
    ]:
        raise InputError("A selection names one of the run's stages.")
    numbers = [chosen["cell"]] if "cell" in chosen else chosen.get("rows")
    if not isinstance(numbers, list) or not all(type(number) is int and number >= 0 for number in numbers):
        raise InputError("A selection has a cell, or the positions of rows.")
    if "cell" in chosen:
        view_file(folder, chosen["stage"], str(chosen.get("cells")))
    try:
        write_json(folder.path / _FILE, chosen, durable=False, indent=None)
        _unwritten.pop(folder.path, None)
    except OSError as error:
        if not or_in_memory:
            raise InputError(
                f"The selection was not kept, since {folder.path} cannot be written: {error.strerror}."
            ) from None
        _unwritten[folder.path] = chosen


def selected_rows(folder: RunFolder) -> "pd.DataFrame":
    import numpy as np
    import pandas as pd

    from nbtrain.data import snapshots
    from nbtrain.training.results import EVAL_ROWS

    nothing = {"stage": folder.record()["stages"][0]["name"], "rows": []}
    chosen = _unwritten.get(folder.path) or read_json(folder.path / _FILE, nothing)
    if not (path := folder.stage(chosen["stage"]) / EVAL_ROWS).exists():
        return pd.DataFrame()
    if "cell" not in chosen:
        return snapshots.load(path).iloc[chosen["rows"]]
    return snapshots.load(path)[np.load(view_file(folder, chosen["stage"], chosen["cells"])) == chosen["cell"]]
