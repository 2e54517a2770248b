"""What --on adds to the waits, against a real sshd on loopback. It needs root, as the tests of --on do."""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common import DATA, TURNS, main, report, report_text

import nbtrain
from nbtrain.widgets.view_model import RunView

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

MODEL = "google/bert_uncased_L-2_H-128_A-2"
EVENTS = 30


def _launch(model: Path, seed: int, on: str | None) -> tuple[float, float]:
    """Return the seconds from the line to the first point, and the longest that an event took to a view."""
    began = time.time()
    run = nbtrain.finetune(DATA / "finetune/sst2/train.tsv", model=model, seed=seed, epochs=9, fresh=True, on=on)
    view, first, delays = RunView(run._folder), 0.0, dict[float, float]()
    while len(delays) < EVENTS and run.status != "failed":
        if "curves" in view.refresh() and view.curves.latest:
            first = first or time.time() - began
            event = json.loads(run._folder.events.read_bytes().rpartition(b"\n")[0].rpartition(b"\n")[2])
            delays.setdefault(event["time"], time.time() - event["time"])
        time.sleep(0.02)
    run.stop().wait()
    return first, max(delays.values())


def waits() -> None:
    """The first turn sets the machine up and starts both sides' spare processes, and does not count."""
    from huggingface_hub import snapshot_download
    from remote_machine import remote_machine

    model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    threads = {"OMP_NUM_THREADS": os.environ.setdefault("OMP_NUM_THREADS", "1")}
    with tempfile.TemporaryDirectory() as hidden, remote_machine([hidden], threads) as machine:
        os.environ["NBTRAIN_SSH"] = machine.ssh
        turns = [[_launch(model, seed, on) for on in (None, "gpu-box")] for seed in range(TURNS + 1)][1:]
    extra = [there[0] - here[0] for here, there in turns]
    report_text("seconds to the first point of a local run", f"{statistics.median(here[0] for here, _ in turns):.1f}")
    report(f"seconds more with --on ({min(extra):.1f} to {max(extra):.1f})", statistics.median(extra), most=3)
    report("seconds from an event there to the folder here, at worst", max(there[1] for _, there in turns), most=1)


if __name__ == "__main__":
    main(waits)
