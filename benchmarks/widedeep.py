"""%widedeep: quality on public data, speed from files beside Keras and PyTorch, and memory per sign."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import DATA, TURNS, main, report, report_ratio, report_text
from side_by_side import Turn, follow, on_defaults_and_tuned, peer_turn, race, report_share_of_peak

import nbtrain
from nbtrain.data.sources import ReadHints, to_source
from nbtrain.engines.widedeep.data.parts import encode_source
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.training.context import Context

SETS = DATA / "widedeep"


def _beside_peers(train: pd.DataFrame, test: pd.DataFrame, numbers: list[str], batch: int = 128) -> None:
    """Every side stops early on training rows that it holds out. The last column is the label, as 0 and 1."""
    import lightgbm
    from sklearn.metrics import roc_auc_score
    from sklearn.model_selection import train_test_split

    label, folder = train.columns[-1], Path(os.environ["NBTRAIN_DIR"])
    metrics = nbtrain.widedeep(train, test=test, label=label).metrics

    both = pd.concat([train, test], ignore_index=True)
    for name in both.columns[:-1].drop(numbers):
        both[name] = pd.Categorical(both[name]).set_categories(train[name].dropna().unique())
    fitted, held = train_test_split(both[: len(train)], test_size=0.1, random_state=0)
    trees = lightgbm.LGBMClassifier(n_estimators=1000, verbose=-1).fit(
        fitted.drop(columns=label),
        fitted[label],
        eval_X=held.drop(columns=label),
        eval_y=held[label],
        callbacks=[lightgbm.early_stopping(20, verbose=False)],
    )
    chances = trees.predict_proba(both[len(train) :].drop(columns=label))[:, 1]
    peers = {"LightGBM": float(roc_auc_score(test[label], chances))}

    # The embedding peers get ids, with 0 for what training has not seen, and numbers in 32 quantiles.
    for name in numbers:
        edges = np.unique(train[name].quantile(np.linspace(0, 1, 33)))
        both[name] = pd.Categorical(np.where(both[name].isna(), -1, np.searchsorted(edges, both[name])))
    ids = both.drop(columns=label).apply(lambda column: column.cat.codes.astype(int) + 1).assign(label=both[label])
    files = folder / ".ids-train.csv", folder / ".ids-test.csv"
    for path, part in zip(files, (ids[: len(train)], ids[len(train) :]), strict=True):
        part.to_csv(path, index=False)
    for name, peer in (("Keras", "tuned"), ("PyTorch", "torch")):
        peers[name] = peer_turn("embeddings.py", 0, "quality", peer, *files, ids.max().max() + 1, batch).quality
    report_text("test AUC of the peers", ", ".join(f"{name} {auc:.4f}" for name, auc in peers.items()))
    report_text(
        "test AUC", f"{metrics['test_auc']:.4f} ({metrics['test_auc_low']:.3f} to {metrics['test_auc_high']:.3f})"
    )
    report("points above the best peer", 100 * (metrics["test_auc"] - max(peers.values())), least=0)


def _adult(name: str) -> pd.DataFrame:
    frame = pd.read_csv(SETS / "adult" / name, header=None, skipinitialspace=True, comment="|").add_prefix("c")
    return frame.assign(c14=frame["c14"].str.startswith(">").astype(int))


def adult() -> None:
    _beside_peers(_adult("adult.data"), _adult("adult.test"), ["c0", "c2", "c4", "c10", "c11", "c12"])


def criteo() -> None:
    numbers, categories = [f"I{n}" for n in range(13)], [f"C{n}" for n in range(26)]
    train, test = (
        pd.read_csv(SETS / "criteo" / name, sep="\t", names=["click", *numbers, *categories])[
            [*numbers, *categories, "click"]
        ]
        for name in ("train_first10k.txt", "train_other5k.txt")
    )
    _beside_peers(train, test, numbers)


def avazu() -> None:
    """The log's last 2,000 rows are the test."""
    frame = pd.read_csv(SETS / "avazu/train.csv").drop(columns="id")
    frame["click"] = frame.pop("click")
    _beside_peers(frame[:-2000], frame[-2000:], [])


def ids_small() -> None:
    _beside_peers(*map(pd.read_csv, _write_ids(100_000, 4, 2**16)), [], batch=256)


def ids_large() -> None:
    _beside_peers(*map(pd.read_csv, _write_ids(400_000, 26, 2**18)), [], batch=1024)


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
        per_row = _reading_seconds(run, train, held) / rows + _step_seconds(events) / batch
        return Turn(1 / per_row, run.metrics["auc"], peak)

    def peer(seed: int, name: str) -> Turn:
        return peer_turn("embeddings.py", seed, "speed", name, train, held, ids, batch)

    pytorch = (lambda seed: peer(seed, "torch"), 1.5 if slots > 4 else None)
    rate = race(ours, on_defaults_and_tuned("Keras", peer, least) | {"PyTorch": pytorch}, "AUC")
    report_share_of_peak(rate * 6 * (8 * slots * 256 + 256 * 128), "fp32")


def _step_seconds(events: list[dict[str, Any]]) -> float:
    steps = [event for event in events if "train_logloss" in event.get("values", {})]
    return float((steps[-1]["time"] - steps[0]["time"]) / (steps[-1]["step"] - steps[0]["step"]))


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


def ranks() -> None:
    """Rows a second in the steps of `speed_large`, with a core for each rank, and with one rank that has both."""
    train, held = _write_ids(400_000, 26, 2**18)
    cores, given = sorted(os.sched_getaffinity(0)), {"batch_size": 1024, "epochs": 1, "eval_every": 10**9}
    os.environ["NBTRAIN_SPARE_SECONDS"] = "0"  # A spare would keep the cores that it started with.
    rates: dict[tuple[int, int], list[float]] = {(1, 1): [], (1, 2): [], (2, 2): []}
    for procs, count in list(rates) * TURNS:
        os.sched_setaffinity(0, cores[:count])
        events, _ = follow(nbtrain.widedeep(train, eval=held, procs=procs, fresh=True, **given))
        rates[procs, count].append(procs * 1024 / _step_seconds(events))
    os.sched_setaffinity(0, cores)
    report_ratio("two ranks over one on one core", rates[2, 2], rates[1, 1], least=1.6)
    report_ratio("two ranks over one on two cores", rates[2, 2], rates[1, 2])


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
    main(adult, criteo, avazu, ids_small, ids_large, speed_small, speed_large, ranks, memory)
