"""The ranker's step in the training loop: each event against negatives that are drawn from its own candidates."""

import dataclasses
import math
import shutil
from collections.abc import Iterator
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.files import link_file
from nbtrain.engines.widedeep.dense import Dense, tf
from nbtrain.engines.widedeep.exchange import Exchange, pad
from nbtrain.engines.widedeep.options import WideDeepOptions
from nbtrain.engines.widedeep.recommend.candidates import CANDIDATES
from nbtrain.engines.widedeep.recommend.catalogue import Catalogue
from nbtrain.engines.widedeep.recommend.data import Dataset, names_of
from nbtrain.engines.widedeep.recommend.ids import UNKNOWN
from nbtrain.engines.widedeep.recommend.metrics import TOP, is_ahead
from nbtrain.engines.widedeep.recommend.model import QUERIES_AT_ONCE, RETRIEVAL
from nbtrain.engines.widedeep.recommend.network import Pairs, logits_of, prior, ranked, standardised
from nbtrain.engines.widedeep.recommend.notes import Notes
from nbtrain.engines.widedeep.recommend.preparation import Prepared
from nbtrain.engines.widedeep.step import SignLoop
from nbtrain.training.context import Context, Due, EvaluationInterrupted
from nbtrain.training.evaluation import Evaluation
from nbtrain.training.progress import evaluation_interval
from nbtrain.training.reporter import panel_table

_LIST = 32
"""An event's own item, and its negatives."""
_SHOWN_USERS, _SHOWN_ITEMS = 8, 5


class Ranker(Dense):
    epsilon = 1e-5
    """A softmax ignores what shifts a whole list, so some gradients are only rounding. Adam must not enlarge those."""

    def losses(self, logits: Any, labels: Any) -> Any:
        """Return the cross-entropy of a softmax over each list, on the row of the list's true item."""
        return -labels * tf.reshape(tf.nn.log_softmax(tf.reshape(logits, [-1, _LIST])), [-1, 1])


class RankingLoop(SignLoop):
    starts_fitted = True
    """At step 0 the leading retriever answers alone, so a network that ranks no better is never served."""

    def __init__(
        self,
        options: WideDeepOptions,
        context: Context,
        data: Dataset,
        catalogue: Catalogue,
        prepared: Prepared,
        notes: Notes,
        exchange: Exchange,
        dense: Ranker,
    ) -> None:
        assert options.best_by and options.batch_size
        super().__init__(options, context, options.best_by)
        self.data, self.catalogue, self.prepared, self.notes = data, catalogue, prepared, notes
        self.exchange, self.dense = exchange, dense
        self._log, self._scaling = data.log.take(~data.is_held), np.array(notes.scaling, np.float32)
        self._size, self._examples = options.batch_size * context.world_size, len(prepared.events)
        self._seen: int = self.saved.get("seen", 0)
        """The examples so far, over all passes."""
        self._sums = np.zeros(2)
        self.total, self._unbroken = max(self._length(self._seen, self.step), self.step), self._length(0, 0)
        per_epoch, cost = max(math.ceil(self._examples / self._size), 1), len(data.truth.asked) / self._size
        self.interval = Fraction(options.eval_every or evaluation_interval(self._unbroken, per_epoch, cost / 4))

    def _length(self, seen: int, step: int) -> int:
        options = self.options
        limits = [options.max_steps] if options.max_steps else []
        if options.epochs:
            limits.append(step + math.ceil((options.epochs * self._examples - seen) / self._size))
        return min(limits) if self._examples else 0

    def plan(self) -> Iterator[np.ndarray]:
        """Yield each step's examples for all ranks. A batch runs on into the next pass, so that all are full."""
        first, done = divmod(self._seen, self._examples)
        waiting = np.zeros(0, int)
        for epoch in count(first):
            order = np.random.default_rng([self.options.seed, epoch]).permutation(self._examples)
            waiting = np.concatenate([waiting, order[done if epoch == first else 0 :]])
            while len(waiting) >= self._size:
                yield waiting[: self._size]
                waiting = waiting[self._size :]

    def train_step(self, rows: np.ndarray) -> int:
        options, context = self.options, self.context
        assert options.lr and options.sparse_lr
        mine = slice(context.rank, None, context.world_size)
        events, found = self.prepared.events[rows[mine]], self.prepared.examples(rows[mine])
        # All ranks draw for the whole batch, so that the negatives do not depend on how many there are.
        draws = np.random.default_rng([options.seed, self._seen, 1]).random((len(rows), CANDIDATES))[mine]
        is_true = found.items == self._log.items[events, None]
        # The true item comes first, then random others, and empty places only if those run out.
        chosen = np.argsort(draws - is_true + (found.items == UNKNOWN), axis=1)[:, :_LIST]
        listed = np.arange(len(chosen))[:, None], chosen

        pairs = Pairs(self.catalogue, self._log.before(events), found.items[listed])
        vectors, wide = pairs.pooled(self.exchange.pull(pairs.signs, add=True)[0])
        wide += prior(found.items)[listed].reshape(-1, 1)
        labels = is_true[listed].reshape(-1, 1).astype(np.float32)
        inputs = vectors, standardised(found.numbers[listed], self._scaling), wide, labels, labels
        lr = options.lr * min((self.total - self.step) / self._unbroken, 1)
        total = self.exchange.total if context.world_size > 1 else None
        loss, of_vectors, of_wide = self.dense.step(inputs, 1 / self._size, lr, total)
        self.exchange.push(pairs.updates(of_vectors, of_wide), options.sparse_lr)
        self._sums += (loss, len(events))
        self._seen += len(rows)
        self.epoch = self._seen / self._examples
        return len(rows)

    def training_metrics(self, steps: int) -> dict[str, float]:
        (loss, examples), self._sums = self.exchange.total(self._sums), np.zeros(2)
        return {"train_loss": loss / examples}

    def evaluate(self) -> Evaluation:
        recommended = self._ranked_by_network() if self.step else self.prepared.led
        if self.context.is_main:
            with self.context.report.view("Samples"):
                self.context.report.samples(self.step, [self._samples(recommended)])
        return self.data.truth.evaluation(recommended, self.catalogue.items)

    def may_be_best(self, evaluation: Evaluation) -> bool:
        """A network that leads only by chance could give users less than the retriever does."""
        return not self.step or is_ahead(evaluation.tally, self.prepared.tallies[self.prepared.leader])

    def _ranked_by_network(self) -> np.ndarray:
        context, users = self.context, self.data.truth.asked
        recommended, mine = np.zeros((len(users), TOP), np.int32), []
        for start in range(0, len(users), QUERIES_AT_ONCE * context.world_size):
            if context.tick() & Due.STOP:
                raise EvaluationInterrupted
            # Every rank must pull, so one that has no users left repeats the last.
            first = min(start + QUERIES_AT_ONCE * context.rank, len(users) - 1)
            rows = slice(first, first + QUERIES_AT_ONCE)
            found = self.prepared.held.take(rows)
            pairs = Pairs(self.catalogue, self._log.after_all(users[rows]), found.items)
            weights = self.exchange.pull(pairs.signs, add=False)[0]
            logits = logits_of(pairs, weights, found, self._scaling, self._outputs)
            mine.append((rows, ranked(found.items, logits)[0][:, :TOP]))
        for rows, items in (part for parts in context.ranks.gather(mine) for part in parts):
            recommended[rows] = items
        return recommended

    def _outputs(self, *inputs: np.ndarray) -> np.ndarray:
        size = min(QUERIES_AT_ONCE, len(self.data.truth.asked)) * CANDIDATES
        return np.asarray(self.dense.outputs(*(pad(one, size) for one in inputs)).numpy()[: len(inputs[0])])

    def _samples(self, recommended: np.ndarray) -> dict[str, Any]:
        truth, rows = self.data.truth, []

        def named(items: np.ndarray) -> list[str]:
            return names_of(items[items != UNKNOWN], self.catalogue.items, self.catalogue.titles)

        for owner in np.unique(np.linspace(0, len(truth.asked) - 1, _SHOWN_USERS).astype(int)):
            had, wanted = self._log.after_all(truth.asked[[owner]]).history.items, truth.items[truth.owners == owner]
            offered = recommended[owner][recommended[owner] != UNKNOWN]
            pieces = [
                [[name, item in wanted], ["; ", False]] for name, item in zip(named(offered), offered, strict=True)
            ]
            rows.append(
                {
                    "had last": "; ".join(named(had[::-1][:_SHOWN_ITEMS])),
                    "went on to": "; ".join(named(wanted[:_SHOWN_ITEMS])),
                    "recommended": [piece for both in pieces for piece in both][:-1],
                }
            )
        return panel_table("Some users, with the hits marked", pd.DataFrame(rows))

    def save_description(self, model: Path) -> None:
        shutil.copytree(self.prepared.folder / RETRIEVAL, model / RETRIEVAL, copy_function=link_file)
        dataclasses.replace(self.notes, uses_network=self.step > 0).save(model)

    def state(self) -> dict[str, Any]:
        return {"seen": self._seen}
