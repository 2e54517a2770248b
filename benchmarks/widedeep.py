"""%widedeep: quality on public data, speed from files beside Keras and PyTorch, and memory per sign."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from common import DATA, main, report
from side_by_side import report_share_of_peak

import nbtrain
from nbtrain.data.sources import ReadHints, to_source
from nbtrain.engines.context import Context
from nbtrain.engines.widedeep.parts import encode_source
from nbtrain.engines.widedeep.schema import Schema
from nbtrain.kernels_support.event_log import read_events

SETS = DATA / "widedeep"


def adult() -> None:
    given = {"data": SETS / "adult/adult.data", "eval": SETS / "adult/adult.test", "label": 14}
    one = nbtrain.widedeep(**given).metrics
    report("auc", one["auc"], least=0.925)
    report("logistic regression", one["baseline_auc"])
    report(
        "auc on two ranks, less that on one",
        abs(nbtrain.widedeep(**given, procs=2, fresh=True).metrics["auc"] - one["auc"]),
        most=0.003,
    )


def criteo() -> None:
    metrics = nbtrain.widedeep(SETS / "criteo/train_first10k.txt", eval=SETS / "criteo/train_other5k.txt").metrics
    report("auc", metrics["auc"], least=0.735)
    report("logistic regression", metrics["baseline_auc"])


def _write_ids(rows: int, slots: int, ids: int) -> tuple[Path, Path]:
    random, folder = np.random.default_rng(0), Path(os.environ["NBTRAIN_DIR"])
    for name, count in (("train.csv", rows), ("eval.csv", 1000)):
        for start in range(0, count, 100_000):
            frame = pd.DataFrame(random.integers(ids, size=(min(count - start, 100_000), slots))).add_suffix("_id")
            frame["label"] = (frame["0_id"] % 2 == 0) ^ (random.random(len(frame)) < 0.2)
            frame.astype(int).to_csv(folder / name, index=False, mode="a" if start else "w", header=not start)
    return folder / "train.csv", folder / "eval.csv"


def _speed(slots: int, ids: int, batch: int, rows: int, least: float) -> None:
    """Seconds a row for reading plus seconds a row for training. Imports, compiling and evaluation are left out on
    all sides.
    """
    train, held = _write_ids(rows, slots, ids)
    run = nbtrain.widedeep(train, eval=held, batch_size=batch, epochs=1, eval_every=10**9).wait()
    schema = Schema.load(run.path / "stages/train/models/model")
    for name, source in (("warm-up", held), ("timed", train)):
        began = time.perf_counter()
        encode_source(to_source(source), schema, ReadHints(), train.with_name(name), Context(train.with_name("stage")))
    per_row = (time.perf_counter() - began) / rows
    steps = [event for event in read_events(run.path / "events.jsonl") if "train_logloss" in event.get("values", {})]
    per_row += (steps[-1]["time"] - steps[0]["time"]) / ((steps[-1]["step"] - steps[0]["step"]) * batch)
    report("rows per second", 1 / per_row)
    report_share_of_peak(6 * (8 * slots * 512 + 512 * 256 + 256 * 256) / per_row, "fp32")
    for peer, target in (("keras", least), ("torch", 1.2 if slots > 4 else None)):
        command = [sys.executable, Path(__file__).parent / "peers/embeddings.py", peer, train, str(ids), str(batch)]
        theirs = float(subprocess.run(command, check=True, capture_output=True).stdout.split()[-1])
        report(f"{peer}'s", theirs)
        report(f"ratio to {peer}", 1 / per_row / theirs, least=target)


def speed_small() -> None:
    _speed(slots=4, ids=2**16, batch=32, rows=200_000, least=4)


def speed_large() -> None:
    _speed(slots=26, ids=2**18, batch=1024, rows=400_000, least=10)


def memory() -> None:
    """The worker's peak resident memory, less its peak on a run of the same shape with few signs."""
    peaks = []
    for rows, ids in ((200_000, 100), (1_010_000, 2**62)):
        train, held = _write_ids(rows, 20, ids)
        slots = [f"{number}_id" for number in range(20)]
        run = nbtrain.widedeep(
            train, eval=held, categorical=slots, hidden_size=[16], batch_size=1024, epochs=1, eval_every=10**9
        )
        peak = 0
        while run.status == "running":
            for pid in run._folder.state().get("workers", ()):
                try:
                    peak = max(peak, psutil.Process(pid).memory_info().rss)
                except psutil.NoSuchProcess:
                    continue
            time.sleep(0.05)
        peaks.append(peak)
    report("signs", run.metrics["signs"], least=20_000_000)
    report("bytes a sign, at the peak of training and saving", (peaks[1] - peaks[0]) / run.metrics["signs"], most=120)
    report(
        "share unseen in training rows, after loading",
        run.predict(pd.read_csv(train, nrows=1000))["unseen"].mean(),
        most=0,
    )


if __name__ == "__main__":
    main(adult, criteo, speed_small, speed_large, memory)
