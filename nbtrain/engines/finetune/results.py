"""What a finished run can say of its labels and its folds. Each function reads the stages' folders."""

from pathlib import Path

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.core.files import read_json
from nbtrain.data import snapshots
from nbtrain.engines.finetune.tasks import TASKS, saved_task
from nbtrain.engines.finetune.tasks.columns import IMPORTANCE, WithColumns
from nbtrain.engines.finetune.tasks.whole_text import BY_CLASS, Labelling, WholeText
from nbtrain.training.results import FOLD
from nbtrain.training.review import REVIEWED_ROWS, read_decisions

FOLD_RESULT = "fold.json"
UNTUNED = "untuned"
"""The last stage has this file if the folds showed that its fitted head is better left as it is."""
SUSPECTS = "suspects.parquet"
POSITION = "nbtrain_position"


def suspects(stages: list[Path]) -> pd.DataFrame:
    """Return the rows of DATA whose label is probably wrong, likeliest first, with any decision of yours."""
    frame = _saved(stages, SUSPECTS, "suspects", WholeText)
    made = read_decisions(stages[0].parents[1])
    decisions = [made[position]["action"] if position in made else None for position in frame.pop(POSITION)]
    return frame.assign(decision=pd.Series(decisions, dtype=object).array)


def corrected(stages: list[Path]) -> pd.DataFrame:
    """Return DATA with the decisions of the Review tab applied, to train on again."""
    frame = _saved(stages, REVIEWED_ROWS, "corrected", WholeText)
    task, made = saved_task(_train(stages) / "models" / "model"), read_decisions(stages[0].parents[1])
    assert isinstance(task, WholeText)
    changed = {position: one["label"] for position, one in made.items() if one["action"] == "relabel"}
    for name in task.targets if changed else []:
        cells = frame[name].astype(object).to_numpy(copy=True)
        for position, label in changed.items():
            cells[position] = task.new_cell(label, frame[name], cells[position])
        frame[name] = pd.Series(cells, dtype=object).infer_objects().array
    dropped = [position for position, one in made.items() if one["action"] == "drop"]
    return frame[~np.isin(np.arange(len(frame)), dropped)]


def by_class(stages: list[Path]) -> pd.DataFrame:
    """Return precision, recall and F1 for each label, on the evaluation rows."""
    return _saved(stages, BY_CLASS, "by_class", Labelling)


def importance(stages: list[Path]) -> pd.DataFrame:
    """Return what each column adds to the headline metric, with its 95% interval."""
    task = saved_task(_train(stages) / "models" / "model")
    if task and not isinstance(task, WithColumns):
        raise InputError("run.importance is for a run with --features.")
    return _saved(stages, IMPORTANCE, "importance", WithColumns)


def folds(stages: list[Path]) -> pd.DataFrame:
    """Return the metrics of each fold that has finished."""
    if not (own := [stage for stage in stages if stage.name.startswith(FOLD)]):
        raise InputError("This run has no folds. Add --folds 5 to its line.")
    results = {number: read_json(stage / FOLD_RESULT) for number, stage in enumerate(own, 1)}
    side = "before" if (_train(stages) / UNTUNED).exists() else "metrics"
    rows = {number: result[side] | {"rows": result["rows"]} for number, result in results.items() if result}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("fold")


def _train(stages: list[Path]) -> Path:
    return next(stage for stage in stages if stage.name == "train")


def _saved(stages: list[Path], file: str, name: str, kind: type) -> pd.DataFrame:
    # A run that is training on has its earlier suspects, which no longer describe its model.
    is_current = (_train(stages) / "done.json").exists() or file == REVIEWED_ROWS
    if (path := _train(stages) / file).exists() and is_current:
        return snapshots.load(path)
    if not is_current or not (task := saved_task(_train(stages) / "models" / "model")):
        raise InputError(f"run.{name} is made when training ends. Let the run finish with run.resume().")
    if not isinstance(task, kind):
        tasks = sorted(name for name, one in TASKS.items() if issubclass(one, kind))
        raise InputError(f"run.{name} is for --task {listing(tasks)}, and this run's is {task.name}.")
    raise InputError(
        f"This run has no {name}, since it held no rows out or did not store them. Run its line with "
        "--fresh, and with --folds in place of any --eval 0."
    )
