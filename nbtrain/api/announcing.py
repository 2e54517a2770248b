"""What a launch or an evaluation tells the user about how the data was read."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from nbtrain.core.errors import counted
from nbtrain.core.files import write_json
from nbtrain.core.text import say
from nbtrain.data.encodings import ENCODING_ADVICE
from nbtrain.data.findings import Findings
from nbtrain.data.unused import UNUSED_FILE, unused_notes
from nbtrain.engines.base import UNSEEN_LABEL_ROWS
from nbtrain.kernels_support.store.folder import RunFolder

_SPLITTING = ("seed", "eval", "limit", "group", "split_by", "label", "stratify", "folds")
_READINGS = ("--task", "--text", "--label", "--stages", "--src", "--tgt")


def launch_notes(folder: RunFolder, findings: Findings) -> list[str]:
    """The unused fields are also left for the Data tab, since a worker may get only the used ones."""
    if findings.unused:
        with suppress(OSError):
            write_json(folder.path / UNUSED_FILE, findings.unused, durable=False)
    guesses = [note for note in dict.fromkeys(findings.notes) if note.endswith(ENCODING_ADVICE)]
    record, notes = folder.record(), [*guesses, *unused_notes(findings.unused)]
    notes += _rows_seen_before(record)
    then, now = (
        [flag for flag in flags if flag.startswith(_READINGS)] for flags in (record["choices"], findings.choices)
    )
    if set(then) - set(now):
        notes.append(
            f"{record['name']} read this data as {' '.join(then)}, and a new run would read it as {' '.join(now)}. "
            "--fresh starts that one."
        )
    return notes


def _rows_seen_before(record: dict[str, Any]) -> list[str]:
    """A run that goes on from another, on another split of the same data, is evaluated on that one's training rows."""
    path = record["inputs"].get("model", {}).get("run")
    if not path or "eval" in record["inputs"] or not (earlier := RunFolder(Path(path))).exists():
        return []
    ours, theirs = record, earlier.record()
    is_equal = ours["inputs"]["data"]["key"] == theirs["inputs"]["data"]["key"]
    is_same_split = is_equal and all(ours["options"].get(name) == theirs["options"].get(name) for name in _SPLITTING)
    if is_same_split or not (is_equal or ours["options"]["data"] == theirs["options"]["data"]):
        return []
    return [
        f"{theirs['name']} trained on another split of {ours['options']['data']}, so it may have seen this run's "
        "evaluation rows, and the scores may be too good. Give --eval data that neither run trains on."
    ]


def with_unseen_labels_told(metrics: dict[str, Any]) -> dict[str, Any]:
    if unseen := metrics.get(UNSEEN_LABEL_ROWS):
        say(f"The model never saw the labels of {counted(unseen, 'row')} of {metrics['rows']:,}, which count as wrong.")
    return metrics
