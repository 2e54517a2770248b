"""What a launch or an evaluation tells the user about how the data was read."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.core.events import UNUSED_FILE, unused_notes
from nbtrain.core.files import write_json
from nbtrain.core.text import say
from nbtrain.data import snapshots
from nbtrain.data.encodings import ENCODING_ADVICE
from nbtrain.data.findings import Findings
from nbtrain.data.mapping import with_map
from nbtrain.data.reader import read_head
from nbtrain.data.sources import ReadHints, to_source
from nbtrain.data.split import HELD_OUT
from nbtrain.engines.predictor import ADDED_PASSAGES, UNSEEN_LABEL_ROWS
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.store.comparison import evaluation_rows
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.kernels_support.store.stored_options import StoredMap, restore, restore_option

_REPEATED_SHARE = 0.05
_SPLITTING = ("seed", "eval", "limit", "group", "split_by", "label", "stratify", "folds")
_READINGS = ("--task", "--text", "--label", "--positive", "--stages", "--src", "--tgt", "--split-column")


def launch_notes(folder: RunFolder, findings: Findings) -> list[str]:
    """The unused fields are also left for the Data tab, since a worker may get only the used ones."""
    if findings.unused:
        with suppress(OSError):
            write_json(folder.path / UNUSED_FILE, findings.unused, durable=False)
    guesses = [note for note in dict.fromkeys(findings.notes) if note.endswith(ENCODING_ADVICE)]
    record, notes = folder.record(), [*guesses, *unused_notes(findings.unused)]
    notes += _rows_seen_before(folder)
    then, now = (
        [flag for flag in flags if flag.startswith(_READINGS)] for flags in (record["choices"], findings.choices)
    )
    if then and set(then) != set(now) and (set(then) - set(now) or "--split-column" in " ".join(now)):
        notes.append(
            f"{record['name']} read this data as {' '.join(then)}, and a new run would read it as {' '.join(now)}. "
            "--fresh starts that one."
        )
    return notes


def _rows_seen_before(folder: RunFolder) -> list[str]:
    """A run that goes on from another, on another split of the same rows, is evaluated on that one's training rows."""
    ours = folder.record()
    path = ours["inputs"].get("model", {}).get("run")
    if not path or "eval" in ours["inputs"] or not (earlier := RunFolder(Path(path))).exists():
        return []
    theirs = earlier.record()
    if ours["inputs"]["data"]["key"] == theirs["inputs"]["data"]["key"]:
        if all(ours["options"].get(name) == theirs["options"].get(name) for name in _SPLITTING):
            return []
    elif not _repeats_rows(folder, earlier):
        return []
    return [
        f"{theirs['name']} trained on another split of {ours['options']['data']}, so it may have seen this run's "
        "evaluation rows, and the scores may be too good. Give --eval data that neither run trains on."
    ]


def _repeats_rows(folder: RunFolder, earlier: RunFolder) -> bool:
    """Return whether a run's data has rows of an earlier run's, without marks that keep their split."""
    try:
        ours, theirs = (
            read_head(restore_option(one, "data"), ReadHints.of(one.record()["options"]), thorough=False).frame
            for one in (folder, earlier)
        )
    except (InputError, OSError):  # It is no table, or is gone.
        stamps = [one.record()["inputs"]["data"].get("files", ()) for one in (folder, earlier)]
        return bool(set.intersection(*({stamp["path"] for stamp in files} for files in stamps)))
    texts = folder.record()["options"].get("text")
    shared = [
        name for name in ours.columns if name in theirs.columns and (not isinstance(texts, list) or name in texts)
    ]
    if not shared or HELD_OUT in ours.columns:
        return False
    new, old = (pd.util.hash_pandas_object(frame[shared].map(str), index=False) for frame in (ours, theirs))
    return bool(new.isin(old).mean() > _REPEATED_SHARE)


def share_trained_on(folder: RunFolder, data: Any) -> float:
    """Return the share of some labelled rows that a run trained on, unless chance explains it."""
    options = folder.record()["options"]
    try:
        asked = with_map(to_source(data), StoredMap(folder.path), []) if options.get("map") else to_source(data)
        sources = [restore(get_engine(folder.record()["engine"]), folder, with_functions=False).data, asked]
        trained, given = (read_head(source, ReadHints.of(options)).frame for source in sources)
    except (InputError, OSError):  # It is no table, or is gone.
        return 0.0
    if (held := evaluation_rows(folder)) and not options.get("folds") and "eval" not in folder.record()["inputs"]:
        trained = trained[~trained.index.isin(snapshots.load(held).index)]
    if not (shared := list(given.columns.intersection(trained.columns))):
        return 0.0
    new, old = (pd.util.hash_pandas_object(frame[shared].map(str), index=False) for frame in (given, trained))
    by_chance = old.duplicated().mean()
    return share if (share := float(new.isin(old).mean())) > 2 * by_chance + _REPEATED_SHARE else 0.0


def with_caveats_told(metrics: dict[str, Any]) -> dict[str, Any]:
    if unseen := metrics.get(UNSEEN_LABEL_ROWS):
        say(f"The model never saw the labels of {counted(unseen, 'row')} of {metrics['rows']:,}, which count as wrong.")
    if added := metrics.get(ADDED_PASSAGES):
        say(
            f"Warning: the corpus lacks {counted(added, 'passage')} of these rows, which were searched beside it. "
            "If it has them in another wording, finding that one counted as a mistake."
        )
    return metrics
