"""The files that a finished stage leaves for `Run` to read."""

from pathlib import Path

import pandas as pd

from nbtrain.core.files import link_file, link_folder, read_json, write_json
from nbtrain.data import snapshots
from nbtrain.training.checkpoints import Checkpoint
from nbtrain.training.context import Context

PREDICTIONS = "predictions.parquet"
EVAL_ROWS = "eval_rows.parquet"
SIZES = "sizes.json"
READ_DIFFERENTLY = (
    "This run began under an nbtrain that read its data differently, so it goes on with other rows and may have "
    "trained on some that it now evaluates. Run its line with --fresh for a clean result."
)


def record_split(context: Context, train_rows: int, held: pd.DataFrame, eval_rows: int | None = None) -> dict[str, int]:
    """Keep the user's own evaluation rows, in the order that views number them. Returns the sizes as metrics."""
    sizes = {"train_rows": train_rows, "eval_rows": eval_rows or len(held)}
    if context.is_main:
        if context.checkpoints.last() and (context.folder / SIZES).exists():
            before = snapshots.load(context.folder / EVAL_ROWS).index
            if read_json(context.folder / SIZES) != sizes or list(map(str, before)) != list(map(str, held.index)):
                context.report.warning(READ_DIFFERENTLY)
        snapshots.save(held, context.folder / EVAL_ROWS)
        write_json(context.folder / SIZES, sizes)
    return sizes


def adopt(checkpoint: Checkpoint, stage_folder: Path) -> None:
    """Make a checkpoint's models and predictions the stage's result."""
    link_folder(checkpoint.path / "models", stage_folder / "models")
    if (checkpoint.path / PREDICTIONS).exists():
        (stage_folder / PREDICTIONS).unlink(missing_ok=True)
        link_file(checkpoint.path / PREDICTIONS, stage_folder / PREDICTIONS)
