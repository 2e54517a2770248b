"""What is done once before the network trains: score the retrievers, and find every query's candidates.

A training example is one event, asked about with its user's earlier events alone. Its retrievers are fitted to the
other users, so that its candidates and their scores owe nothing to that event or to the user's later ones.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from nbtrain.core.files import PARTIAL, publish_folder, read_json, remove_folder, write_json
from nbtrain.data.split import sample_positions
from nbtrain.engines.widedeep.recommend.candidates import Candidates, Finder
from nbtrain.engines.widedeep.recommend.catalogue import Catalogue
from nbtrain.engines.widedeep.recommend.data import Dataset
from nbtrain.engines.widedeep.recommend.log import Log
from nbtrain.engines.widedeep.recommend.metrics import MEASURES, TOP, Truth
from nbtrain.engines.widedeep.recommend.model import QUERIES_AT_ONCE, RETRIEVAL, fit_retrievers, save_retrieval
from nbtrain.engines.widedeep.recommend.retrieval import POPULARITY, Retrievers, ease
from nbtrain.engines.widedeep.recommend.sparse import merged, top_of_product
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Tally, metrics_of

_FOLDS = 4
_MOST_EXAMPLES, _EXAMPLES_OF_A_USER, _ENOUGH_EXAMPLES = 120_000, 10, 50_000
_FIRST_PENALTY, _PENALTY_STEP, _MOST_PENALTY_STEPS = 300.0, 3.0, 5
_SCALED_EXAMPLES = 2000


@dataclass
class Prepared:
    folder: Path
    leader: str
    penalty: float
    tallies: dict[str, Tally]
    """Of each retriever alone, on the evaluation events."""
    led: np.ndarray
    """The leader's list for each evaluated user."""
    held: Candidates
    events: np.ndarray
    """The position of each training example in the training log."""
    folds: list[Candidates]
    """The examples' candidates, in the order of `events`. They stay on disk."""

    def examples(self, rows: np.ndarray) -> Candidates:
        sizes = [len(fold.items) for fold in self.folds]
        folds = np.searchsorted(np.cumsum(sizes), rows, "right")
        places = rows - (np.cumsum(sizes) - sizes)[folds]
        items, numbers = (np.empty((len(rows), *one.shape[1:]), one.dtype) for one in vars(self.held).values())
        for number, fold in enumerate(self.folds):
            part = fold.take(places[folds == number])
            items[folds == number], numbers[folds == number] = part.items, part.numbers
        return Candidates(items, numbers)

    def scaling(self) -> np.ndarray:
        """Return the mean and the deviation of each feature. One that never varied stays as it is."""
        sample = (
            self.examples(sample_positions(len(self.events), _SCALED_EXAMPLES, 0)) if len(self.events) else self.held
        )
        numbers = sample.numbers.reshape(-1, sample.numbers.shape[2]).astype(np.float64)
        deviations = numbers.std(0)
        return np.array([numbers.mean(0), np.where(deviations > 1e-3, deviations, 1)], np.float32)


def prepare(data: Dataset, catalogue: Catalogue, seed: int, context: Context) -> Prepared:
    """Do the work unless an earlier start of this stage has. The ranks share the folds among them."""
    folder, scratch = context.folder / "prepared", context.folder / f".prepared{PARTIAL}"
    if not context.ranks.broadcast(folder.exists()):
        if context.is_main:
            remove_folder(scratch)
            scratch.mkdir()
            _score_retrievers(data, catalogue, scratch, context)
        context.ranks.barrier()
        chosen, trained = read_json(scratch / "chosen.json"), data.log.take(~data.is_held)
        for fold in range(context.rank, _FOLDS + 1, context.world_size):
            context.report.progress("Finding candidates", done=fold, total=_FOLDS + 1, unit="parts", force=True)
            if fold < _FOLDS:
                _write_examples(trained, catalogue, fold, seed, scratch, **chosen)
            elif data.is_held.any():
                whole = fit_retrievers(data.log, catalogue, chosen["penalty"])
                save_retrieval(scratch / RETRIEVAL, whole, data.is_held)
        context.ranks.barrier()
        if context.is_main:
            publish_folder(scratch, folder)
        context.ranks.barrier()
    with np.load(folder / "lists.npz") as saved:
        lists = dict(saved)
    chosen = read_json(folder / "chosen.json")
    return Prepared(
        folder,
        **chosen,
        tallies={name: data.truth.tally(items) for name, items in lists.items()},
        led=lists[chosen["leader"]],
        held=_load(folder, "held"),
        events=np.concatenate([np.load(folder / f"{fold}-events.npy") for fold in range(_FOLDS)]),
        folds=[_load(folder, str(fold)) for fold in range(_FOLDS)],
    )


def _score_retrievers(data: Dataset, catalogue: Catalogue, folder: Path, context: Context) -> None:
    trained, truth = data.log.take(~data.is_held), data.truth
    context.report.progress("Tuning EASE")
    penalty, weights = _tuned_ease(trained, catalogue, truth)
    context.report.progress("Scoring the retrievers")
    retrievers, queries = Retrievers.fit(trained, catalogue, weights), trained.after_all(truth.asked)
    lists: dict[str, Any] = {
        name: retrievers.top(queries, name, TOP) for name in (*retrievers.products(queries), POPULARITY)
    }
    leader = max(lists, key=lambda name: _ndcg(truth, lists[name]))
    finder = Finder(retrievers, leader)
    _save([finder.find(trained.after_all(users)) for users in _in_parts(truth.asked)], folder, "held")
    np.savez(folder / "lists.npz", **lists)
    write_json(folder / "chosen.json", {"leader": leader, "penalty": penalty / len(trained)})
    if not data.is_held.any():
        save_retrieval(folder / RETRIEVAL, retrievers, data.is_held)


def _ndcg(truth: Truth, recommended: np.ndarray) -> float:
    return float(metrics_of(MEASURES, truth.tally(recommended))["ndcg"])


def _tuned_ease(log: Log, catalogue: Catalogue, truth: Truth) -> tuple[float, csr_matrix]:
    """Raise the penalty while that helps, or else lower it."""
    had, popular = log.after_all(truth.asked).history.matrix(), Retrievers(log, catalogue, {}).popular

    def tried(penalty: float) -> tuple[float, float, csr_matrix]:
        weights = ease(log, penalty)
        return _ndcg(truth, merged(top_of_product(had, weights, had, TOP)[0], had, popular, TOP)), penalty, weights

    best = tried(_FIRST_PENALTY)
    for factor in (_PENALTY_STEP, 1 / _PENALTY_STEP):
        for _ in range(_MOST_PENALTY_STEPS):
            if (other := tried(best[1] * factor))[0] <= best[0]:
                break
            best = other
        if best[1] != _FIRST_PENALTY:
            break
    return best[1:]


def example_events(log: Log, fold: int, seed: int) -> tuple[np.ndarray, Log]:
    """Return the positions of a fold's examples, and the log of the other users."""
    folds = np.random.default_rng(seed).permutation(log.shape[0])[log.users] % _FOLDS
    # The latest events are the most like those that will be asked about. A log of few users gives more of each.
    depth = max(_EXAMPLES_OF_A_USER, _ENOUGH_EXAMPLES // int((log.sizes > 0).sum()))
    events = np.flatnonzero((folds == fold) & (log.later < depth))
    return events[sample_positions(len(events), _MOST_EXAMPLES // _FOLDS, seed)], log.take(folds != fold)


def _write_examples(
    log: Log, catalogue: Catalogue, fold: int, seed: int, folder: Path, *, leader: str, penalty: float
) -> None:
    """Keep only the examples whose item is among their candidates, since ranking cannot help the others."""
    events, others = example_events(log, fold, seed)
    kept, parts = [events[:0]], [_load(folder, "held").take(slice(0))]
    if len(events) and len(others):
        finder = Finder(fit_retrievers(others, catalogue, penalty), leader)
        for some in _in_parts(events):
            found = finder.find(log.before(some))
            is_found = (found.items == log.items[some, None]).any(1)
            kept.append(some[is_found])
            parts.append(found.take(is_found))
    np.save(folder / f"{fold}-events.npy", np.concatenate(kept))
    _save(parts, folder, str(fold))


def _in_parts(values: np.ndarray) -> Iterator[np.ndarray]:
    return (values[start : start + QUERIES_AT_ONCE] for start in range(0, len(values), QUERIES_AT_ONCE))


def _save(parts: list[Candidates], folder: Path, name: str) -> None:
    np.save(folder / f"{name}-items.npy", np.concatenate([part.items for part in parts]))
    np.save(folder / f"{name}-numbers.npy", np.concatenate([part.numbers for part in parts]))


def _load(folder: Path, name: str) -> Candidates:
    return Candidates(*(np.load(folder / f"{name}-{part}.npy", mmap_mode="r") for part in ("items", "numbers")))
