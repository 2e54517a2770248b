"""%widedeep --task recommend: quality on MovieTweetings beside its peers, and speed and memory with a million items."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import psutil
import scipy.linalg
from common import DATA, TURNS, main, report, report_text
from scipy.sparse import csr_matrix
from side_by_side import follow

import nbtrain
from nbtrain.kernels_support.serving.model_client import _processes, end_servers

FOLDER = DATA / "widedeep" / "movietweetings"
Scorer = Callable[[csr_matrix, np.ndarray], np.ndarray]
"""From some users' rows of events and their numbers, to a score for every item."""


def _ratings() -> pd.DataFrame:
    names = ["user", "item", "rating", "time"]
    return pd.read_csv(FOLDER / "ratings.dat", sep="::", engine="python", names=names, dtype={"item": str})


def _ndcg(recommended: pd.DataFrame, events: pd.DataFrame) -> float:
    """Score a table of user, item and rank with none of nbtrain's code. A user without a hit counts as 0."""
    hits = recommended.merge(events, on=["user", "item"])
    gains = (1 / np.log2(hits["rank"] + 1)).groupby(hits["user"]).sum()
    ideal = events.groupby("user").size().map(lambda count: (1 / np.log2(np.arange(min(count, 10)) + 2)).sum())
    return float((gains / ideal).fillna(0).mean())


def _popularity(events: csr_matrix) -> Scorer:
    return lambda rows, users: np.zeros(rows.shape)  # Popularity breaks every peer's ties.


def _ease(events: csr_matrix, penalty: float) -> Scorer:
    """This one has every item and every weight."""
    gram = (events.T @ events).toarray()
    gram[np.diag_indices(len(gram))] += penalty
    inverse = scipy.linalg.inv(gram, overwrite_a=True, check_finite=False, assume_a="pos")
    weights = np.ascontiguousarray(inverse / -np.diag(inverse))
    return lambda rows, users: rows @ weights


def _als(events: csr_matrix, factors: int, regularization: float, alpha: float) -> Scorer:
    from implicit.cpu.als import AlternatingLeastSquares

    model = AlternatingLeastSquares(factors, regularization, alpha, random_state=0)
    model.fit(events, show_progress=False)
    return lambda rows, users: model.user_factors[users] @ model.item_factors.T


def _peer_ndcg(fit: Callable[[csr_matrix], Scorer], train: pd.DataFrame, test: pd.DataFrame) -> float:
    (rows, users), (columns, items) = (pd.factorize(pd.concat([train, test])["user"]), pd.factorize(train["item"]))
    events = csr_matrix((np.ones(len(train), np.float32), (rows[: len(train)], columns)), (len(users), len(items)))
    score, counts, lists = fit(events), np.ravel(events.sum(0)), []
    for asked in np.array_split(np.unique(rows[len(train) :]), 10):
        scores = np.where(events[asked].toarray() > 0, -np.inf, score(events[asked], asked) + 1e-12 * counts)
        best = np.argpartition(-scores, range(10), axis=1)[:, :10].ravel()
        ranks = np.tile(np.arange(1, 11), len(asked))
        lists.append(pd.DataFrame({"user": users[asked.repeat(10)], "item": items[best], "rank": ranks}))
    return _ndcg(pd.concat(lists), test)


def _peers(train: pd.DataFrame, held: pd.Index, test: pd.DataFrame) -> float:
    """Tune each on the events that nbtrain held out, fit it again with them, and return the best test figure."""
    als = itertools.product((4, 16, 64), (1, 10, 100, 300), (1, 3, 10, 30))
    grids: dict[str, list[Any]] = {
        "popularity": [partial(_popularity)],
        "EASE": [partial(_ease, penalty=penalty) for penalty in (100, 300, 1000, 3000)],
        "implicit's ALS": [partial(_als, factors=f, regularization=r, alpha=a) for f, r, a in als],
    }
    figures = []
    for name, grid in grids.items():
        best = max(grid, key=lambda fit: _peer_ndcg(fit, train.drop(held), train.loc[held]))
        figures.append(_peer_ndcg(best, train, test))
        report(", ".join([name, *(f"{key} {value}" for key, value in best.keywords.items())]), figures[-1])
    return max(figures)


def _report_seeds(name: str, figures: list[float], peer: float, least: float | None = None) -> None:
    report_text(f"{name}, by seed", ", ".join(f"{figure:.4f}" for figure in figures))
    report("its mean over the best peer", statistics.mean(figures) / peer, least=least)


def movietweetings() -> None:
    """The test events are the latest tenth of each user's, and at least one. No run or peer gets them."""
    events = _ratings().sort_values(["user", "time"])
    sizes, later = events.groupby("user")["item"].transform("size"), events.groupby("user").cumcount(ascending=False)
    is_test = (sizes > 1) & (later < (sizes / 10).round().clip(lower=1))
    train, test = events[~is_test], events[is_test]
    report_text("test events", f"{len(test):,}, of {test['user'].nunique():,} users")
    runs = [nbtrain.widedeep(train, items=FOLDER / "movies.dat", seed=seed).wait() for seed in range(TURNS)]
    bare = nbtrain.widedeep(train.drop(columns="rating"), task="recommend").wait()
    peer = _peers(train, bare.predictions.index, test)
    for name, each in (("nbtrain with ratings and the table of films", runs), ("nbtrain on bare events", [bare])):
        _report_seeds(name, [_ndcg(run.recommend(test["user"]), test) for run in each], peer, least=1.05)


def later_weeks() -> None:
    """The test events are the last tenth of the whole log, so no method has seen anything of their time."""
    events = _ratings()
    is_test = events["time"] > events["time"].quantile(0.9)
    train, test = events[~is_test], events[is_test]
    run = nbtrain.widedeep(train, items=FOLDER / "movies.dat")
    peer = _peers(train, run.predictions.index, test)
    for name, now in (("nbtrain", False), ("nbtrain with now=True", True)):
        _report_seeds(name, [_ndcg(run.recommend(test["user"], now=now), test)], peer)


def _generated(items: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return four events for each item, and the table of items. Each user mostly keeps to two shelves of 100."""
    random, shelves, events = np.random.default_rng(0), items // 100, 4 * items
    users = random.integers(items // 5, size=events)
    shelf = random.integers(shelves, size=(items // 5, 2))[users, random.integers(2, size=events)]
    shelf = np.where(random.random(events) < 0.2, random.integers(shelves, size=events), shelf)
    chosen = 100 * shelf + (100 * random.random(events) ** 2).astype(int)
    log = pd.DataFrame({"user_id": users, "item_id": chosen, "timestamp": 1_700_000_000 + np.arange(events)})
    return log, pd.DataFrame({"item_id": np.arange(items), "shelf_id": np.arange(items) // 100})


def million_items() -> None:
    """The time is that of `run.recommend` as a notebook calls it, through the model server."""
    peaks, servers = [], []
    for items in (250_000, 1_000_000):
        log, table = _generated(items)
        began, run = time.monotonic(), nbtrain.widedeep(log, items=table)
        peaks.append(follow(run)[1] / 1e6)
        metrics, minutes, waits = run.metrics, (time.monotonic() - began) / 60, []
        for user in log["user_id"][:201]:
            asked = time.perf_counter()
            assert len(run.recommend(user)) == 10
            waits.append(1000 * (time.perf_counter() - asked))
        (server,) = (process for host, process in _processes.items() if host.startswith(str(run.path)))
        servers.append(psutil.Process(server.child.pid).memory_info().rss / 1e6)
        end_servers()
    report("items", metrics["items"], least=1_000_000)
    report("minutes to train", minutes)
    report_text("nDCG@10, and the best baseline's", f"{metrics['ndcg']:.4f}, {metrics['baseline_ndcg']:.4f}")
    report("the step that is served, where 0 would be no network", metrics["best_step"], least=1)
    report("seconds for the first call, which loads the model", waits[0] / 1000)
    report("ms for a user's ten, median of 200", statistics.median(waits[1:]), most=50)
    report("ms for a user's ten, 99th percentile", float(np.percentile(waits[1:], 99)), most=50)
    for name, sizes in (("at the peak of training", peaks), ("of the model server", servers)):
        report_text(f"MB {name}, with 0.25 and 1 million items", ", ".join(f"{size:,.0f}" for size in sizes))
        report("its growth with four times the items", sizes[1] / sizes[0], most=4)


if __name__ == "__main__":
    main(movietweetings, later_weeks, million_items)
