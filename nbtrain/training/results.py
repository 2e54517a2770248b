"""The files that a finished stage leaves for `Run` to read."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core import migrate
from nbtrain.core.errors import InputError
from nbtrain.core.files import link_file, link_folder, read_json, write_json
from nbtrain.data import snapshots
from nbtrain.data.split import Begun
from nbtrain.training.checkpoints import Checkpoint
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Tally, columns_of

PREDICTIONS = "predictions.parquet"
EVAL_ROWS = "eval_rows.parquet"
TALLY = "tally.npz"
SIZES = "sizes.json"
BEFORE = "before"
"""The folder of the evaluation at step 0."""
FOLD = "fold-"
"""A fold's stage is named so, with its number from 1."""
_COMPARED_ROWS = 200


class OtherRows(InputError):
    """A stage's data has not changed, but is no longer read as the rows that its checkpoint was trained on."""


def record_split(
    context: Context, train_rows: int, held: pd.DataFrame, eval_rows: int | None = None, *, from_data: bool = True
) -> dict[str, int]:
    """Keep the user's own evaluation rows, in the order that views number them, and return the sizes as metrics.

    Rows that come `from_data` are read anew on resuming, and must be those that the stage began with.
    """
    sizes = {"train_rows": train_rows, "eval_rows": eval_rows or len(held)}
    if context.is_main:
        if from_data and context.checkpoints.last() and not _is_as_recorded(context.folder, sizes, held):
            raise OtherRows("This version of nbtrain reads the data as other rows than the run began with.")
        snapshots.save(held, context.folder / EVAL_ROWS)
        write_json(context.folder / SIZES, sizes)
    return sizes


def _is_as_recorded(stage: Path, sizes: dict[str, int], held: pd.DataFrame) -> bool:
    if (recorded := read_json(stage / SIZES)) != sizes:
        return recorded is None
    before = snapshots.load(stage / EVAL_ROWS)
    now = snapshots.load(io.BytesIO(snapshots.to_bytes(held)))  # Storing changes some types.
    columns = before.columns.intersection(now.columns)
    old_cells, new_cells = (rows[columns][:_COMPARED_ROWS].map(_portable).to_numpy().tolist() for rows in (before, now))
    return list(before.index) == list(now.index) and old_cells == new_cells


def _portable(cell: object) -> str:
    """An image's path changes when its project is moved."""
    text = str(cell)
    return text.rpartition("/")[2] if text.startswith("/") else text


def held_rows(model: Path) -> pd.DataFrame:
    """Return the evaluation rows of the stage that a model's folder lies in. An export has none."""
    return stage_table(model, EVAL_ROWS)


def stage_table(model: Path, name: str) -> pd.DataFrame:
    found = [parent / name for parent in model.parents[:4] if (parent / name).exists()]
    return snapshots.load(found[0]) if found else pd.DataFrame()


def adopt(checkpoint: Checkpoint, stage_folder: Path) -> None:
    """Make a checkpoint's models and predictions the stage's result."""
    link_folder(checkpoint.path / "models", stage_folder / "models")
    if (checkpoint.path / PREDICTIONS).exists():
        (stage_folder / PREDICTIONS).unlink(missing_ok=True)
        link_file(checkpoint.path / PREDICTIONS, stage_folder / PREDICTIONS)


def begun_split(stage: Path, *, has_checkpoint: bool) -> Begun:
    """Return what a stage, and the folds beside it, stored of their split."""
    folds = {
        int(path.parent.name.removeprefix(FOLD)) - 1: snapshots.load(path).index
        for path in stage.parent.glob(f"{FOLD}*/{EVAL_ROWS}")
    }
    if not has_checkpoint or not (sizes := read_json(stage / SIZES)):
        return Begun(folds=folds)
    return Begun(snapshots.load(stage / EVAL_ROWS).index, sizes["train_rows"], folds)


def save_evaluation(evaluation: Evaluation, folder: Path) -> None:
    if evaluation.predictions is not None:
        snapshots.save(evaluation.predictions, folder / PREDICTIONS)
    if evaluation.own_tally:
        save_tally(evaluation.own_tally, folder / TALLY)


def save_tally(tally: Tally, path: Path) -> None:
    """Save a tally without its texts, which the predictions hold."""
    numbers: dict[str, Any] = {name: row for name, row in tally.items() if row.dtype != object}
    np.savez(path, **numbers)


def read_tally(path: Path) -> Tally:
    with np.load(path) as saved:
        return dict(saved)


def load_tally(folder: Path) -> Tally:
    """Return the tally of the evaluation that was saved in this folder."""
    if (folder / TALLY).exists():
        return read_tally(folder / TALLY)
    return migrate.tally(columns_of(snapshots.load(folder / PREDICTIONS)), folder)
