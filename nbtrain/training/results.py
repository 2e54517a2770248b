"""The files that a finished stage leaves for `Run` to read."""

from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.files import link_file, link_folder, write_json
from nbtrain.data import snapshots
from nbtrain.training import intervals
from nbtrain.training.checkpoints import Checkpoint
from nbtrain.training.context import Context
from nbtrain.training.reporter import Reporter

PREDICTIONS = "predictions.parquet"
EVAL_ROWS = "eval_rows.parquet"
SIZES = "sizes.json"
_READING = "reading.json"
"""Beside the sizes, unless the stage read its data as nbtrain 0.1.0 did."""


def began_with_legacy_reading(context: Context) -> bool:
    stages = (path.parent for path in context.folder.parent.glob(f"*/{SIZES}"))
    return any(not (stage / _READING).exists() for stage in stages)


def record_split(context: Context, train_rows: int, held: pd.DataFrame, eval_rows: int | None = None) -> dict[str, int]:
    """Keep the user's own evaluation rows, in the order that views number them. Returns the sizes as metrics."""
    sizes = {"train_rows": train_rows, "eval_rows": eval_rows or len(held)}
    if context.is_main:
        if not began_with_legacy_reading(context):
            write_json(context.folder / _READING, {"version": 2})
        snapshots.save(held, context.folder / EVAL_ROWS)
        write_json(context.folder / SIZES, sizes)
    return sizes


def held_rows(model: Path) -> pd.DataFrame:
    """The evaluation rows of the stage that a model's folder lies in. An export has none."""
    found = [parent / EVAL_ROWS for parent in model.parents[:4] if (parent / EVAL_ROWS).exists()]
    return snapshots.load(found[0]) if found else pd.DataFrame()


def as_tested(metrics: dict[str, Any], headline: str, report: Reporter, unit: str = "row") -> dict[str, Any]:
    """What a predictor's `evaluate` gave for --test, as the stage's metrics. The panel is told the headline."""
    report.verdict(intervals.stated(metrics, headline, metrics["rows"], unit, called=f"Test {headline}"), good=None)
    return {f"test_{name}": value for name, value in metrics.items()}


def adopt(checkpoint: Checkpoint, stage_folder: Path) -> None:
    """Make a checkpoint's models and predictions the stage's result."""
    link_folder(checkpoint.path / "models", stage_folder / "models")
    if (checkpoint.path / PREDICTIONS).exists():
        (stage_folder / PREDICTIONS).unlink(missing_ok=True)
        link_file(checkpoint.path / PREDICTIONS, stage_folder / PREDICTIONS)
