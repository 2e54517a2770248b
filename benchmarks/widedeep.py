"""%widedeep: quality on public data, speed from files beside Keras and PyTorch, and memory per sign."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import DATA, main, report
from side_by_side import Turn, follow, on_defaults_and_tuned, peer_turn, race, report_share_of_peak

import nbtrain
from nbtrain.data.sources import ReadHints, to_source
from nbtrain.engines.widedeep.data.parts import encode_source
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.training.context import Context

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
    for name, count in (("train.csv", rows), ("eval.csv", 5000)):
        for start in range(0, count, 100_000):
            frame = pd.DataFrame(random.integers(ids, size=(min(count - start, 100_000), slots))).add_suffix("_id")
            frame["label"] = (frame["0_id"] % 2 == 0) ^ (random.random(len(frame)) < 0.2)
            frame.astype(int).to_csv(folder / name, index=False, mode="a" if start else "w", header=not start)
    return folder / "train.csv", folder / "eval.csv"


def _speed(slots: int, ids: int, batch: int, rows: int, least: float) -> None:
    """Reading and one epoch. Imports, compiling and evaluation are left out on all sides."""
    train, held = _write_ids(rows, slots, ids)

    def ours(seed: int) -> Turn:
        run = nbtrain.widedeep(train, eval=held, batch_size=batch, epochs=1, eval_every=10**9, seed=seed, fresh=True)
        events, peak = follow(run)
        steps = [event for event in events if "train_logloss" in event.get("values", {})]
        per_step = (steps[-1]["time"] - steps[0]["time"]) / (steps[-1]["step"] - steps[0]["step"])
        return Turn(1 / (_reading_seconds(run, train, held) / rows + per_step / batch), run.metrics["auc"], peak)

    def peer(seed: int, name: str) -> Turn:
        return peer_turn("embeddings.py", seed, name, train, held, ids, batch)

    pytorch = (lambda seed: peer(seed, "torch"), 1.2 if slots > 4 else None)
    rate = race(ours, on_defaults_and_tuned("Keras", peer, least) | {"PyTorch": pytorch}, "AUC")
    report_share_of_peak(rate * 6 * (8 * slots * 512 + 512 * 256 + 256 * 256), "fp32")


def _reading_seconds(run: Any, train: Path, warm_up: Path) -> float:
    schema = Schema.load(run.path / "stages/train/models/model")
    for source in (warm_up, train):
        with tempfile.TemporaryDirectory(dir=train.parent) as scratch:
            began = time.perf_counter()
            encode_source(to_source(source), schema, ReadHints(), Path(scratch, "parts"), Context(Path(scratch)))
            seconds = time.perf_counter() - began
    return seconds


def speed_small() -> None:
    _speed(slots=4, ids=2**16, batch=32, rows=100_000, least=4)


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
        peaks.append(follow(run)[1])
    report("signs", run.metrics["signs"], least=20_000_000)
    report("bytes a sign, at the peak of training and saving", (peaks[1] - peaks[0]) / run.metrics["signs"], most=120)
    report(
        "share unseen in training rows, after loading",
        run.predict(pd.read_csv(train, nrows=1000))["unseen"].mean(),
        most=0,
    )


if __name__ == "__main__":
    main(adult, criteo, speed_small, speed_large, memory)
