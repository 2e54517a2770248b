"""This engine's step in the training loop: pull a batch's signs, run the dense part, push the gradients."""

import math
import time
from abc import abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.engines.widedeep import metrics
from nbtrain.engines.widedeep.data.feed import Batch, Feed
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.dense import Dense
from nbtrain.engines.widedeep.exchange import Exchange, pad, pool, slot_roles, slot_variances, unpool
from nbtrain.engines.widedeep.options import WideDeepOptions
from nbtrain.engines.widedeep.table import distinct
from nbtrain.engines.widedeep.views import SlotMap
from nbtrain.training.context import Context, Due, EvaluationInterrupted
from nbtrain.training.evaluation import Evaluation
from nbtrain.training.loop import TrainingLoop
from nbtrain.training.progress import evaluation_interval
from nbtrain.training.reporter import panel_table, project

_SHUFFLED_SLOTS = 40
_EVAL_BATCH = 2048
_LEAST_OVERLAPPED_SIGNS = 4096
"""With fewer in a batch, handing work to a thread costs more than the work."""


@dataclass
class _Prepared:
    batch: Batch
    signs: np.ndarray
    positions: np.ndarray
    found: np.ndarray | None


class SignLoop(TrainingLoop):
    """A loop that trains a table of signs, of which each rank has a part, and a dense network, which all have."""

    options: WideDeepOptions
    exchange: Exchange
    dense: Dense

    @abstractmethod
    def save_description(self, model: Path) -> None:
        """Write all that a model's folder needs besides its weights. Only the first rank calls this."""

    def save_models(self, folder: Path) -> None:
        model = folder / "models" / "model"
        self.exchange.table.save(model, self.context.rank)
        if self.context.is_main:
            self.dense.save(model)
            self.save_description(model)

    def save_for_resume(self, folder: Path) -> None:
        if self.context.is_main:
            self.dense.save_optimizer(folder)

    def weights_are_finite(self) -> bool:
        return self.dense.is_finite() and self.exchange.table.is_finite()


class WideDeepLoop(SignLoop):
    def __init__(
        self,
        options: WideDeepOptions,
        context: Context,
        schema: Schema,
        exchange: Exchange,
        dense: Dense,
        train: Feed,
        held: Feed,
    ) -> None:
        assert options.best_by and options.batch_size
        super().__init__(options, context, options.best_by)
        self.schema, self.exchange, self.dense, self.train, self.held = schema, exchange, dense, train, held
        self.index: pd.Index = pd.Index(held.positions())
        self.map: SlotMap | None = None
        self._roles, self._truth = slot_roles(schema), held.labels()
        self._size = options.batch_size * context.world_size
        self._pass, self._done = self.saved.get("position", (0, 0))
        self._map_state = self.saved.get("memory", {})
        self._groups, self._variances = held.groups() if schema.rank_by else None, slot_variances(schema)
        self._means, self._scales = (
            np.array([getattr(one, name) for one in schema.targets]) for name in ("mean", "scale")
        )
        totals = train.totals
        is_balanced = np.array([bool(options.class_weight and target.classes) for target in schema.targets])
        shares = np.where(is_balanced, totals.sums / totals.counts, 0.5)
        self._weights = np.stack([0.5 / (1 - shares), 0.5 / shares]) / totals.mean_weight
        """Of a negative and of a positive, for each label."""
        self._reader, self._upcoming = ThreadPoolExecutor(1), list[Future[_Prepared]]()
        self._sums, self._since = np.zeros(2), time.monotonic()

        self.total, self._unbroken = (
            max(self._length(self._pass, self._done, self.step), self.step),
            self._length(0, 0, 0),
        )
        per_epoch = train.steps(options.seed, 0, 0, train.rows, self._size)
        # Beside its rows, an evaluation pays for slot importance and perhaps a checkpoint.
        cost = (held.rows + min(held.rows, _EVAL_BATCH) * min(len(schema.used), _SHUFFLED_SLOTS)) / 3 / self._size
        self.interval = Fraction(
            options.eval_every or evaluation_interval(self._unbroken, per_epoch, cost / 4, longest=per_epoch)
        )

    def _length(self, epoch: int, done: int, step: int) -> int:
        options, rows = self.options, self.train.rows
        limits = [options.max_steps] if options.max_steps else []
        if options.epochs:
            passes = [
                (number, done if number == epoch else 0, math.ceil(min(options.epochs - number, 1) * rows))
                for number in range(epoch, math.ceil(options.epochs))
            ]
            limits.append(step + sum(self.train.steps(options.seed, *each, self._size) for each in passes))
        return max(min(limits), 1)

    def plan(self) -> Iterator[_Prepared]:
        self._since, options, context = time.monotonic(), self.options, self.context
        first, done = self._pass, self._done
        self._batches = (
            batch
            for epoch in count(first)
            for batch in self.train.shuffled(
                options.seed, epoch, done * (epoch == first), self._size, context.rank, context.world_size
            )
        )
        while True:
            yield self._upcoming.pop().result() if self._upcoming else self._prepare(look_up=False)

    def _prepare(self, *, look_up: bool) -> _Prepared:
        batch = next(self._batches)
        signs, positions = distinct(batch.rows.signs)
        return _Prepared(batch, signs, positions, self.exchange.look_ahead(signs) if look_up else None)

    def train_step(self, rows: _Prepared) -> int:
        self._done += rows.batch.everyone
        ends_pass = self._done == self.train.rows
        self._learn(rows, rows_will_move=ends_pass)
        self.epoch = self._pass + self._done / self.train.rows
        if ends_pass:
            self.exchange.table.age(self.options.show_decay, self.options.min_show, self.options.max_age)
            self._pass, self._done = self._pass + 1, 0
        return rows.batch.everyone

    def _learn(self, prepared: _Prepared, *, rows_will_move: bool) -> None:
        options, batch, size = self.options, prepared.batch, self._size // self.context.world_size
        assert options.lr and options.sparse_lr
        rows, positions, labels = batch.rows, prepared.positions, len(self.schema.targets)
        weights = self.exchange.pull(prepared.signs, add=True, found=prepared.found)[0]
        # The next batch is read and looked up while the dense layers work.
        if len(positions) >= _LEAST_OVERLAPPED_SIGNS:
            self._upcoming.append(self._reader.submit(self._prepare, look_up=not rows_will_move))
        wide, vectors = pool(weights, positions, rows.counts, *self._roles, labels, size)
        truth = np.nan_to_num((batch.labels - self._means) / self._scales).astype(np.float32)
        counted = (
            np.where(truth == 1, self._weights[1], self._weights[0]) * batch.weights[:, None] * ~np.isnan(batch.labels)
        )
        inputs = vectors, pad(rows.numbers, size), wide.sum(1), pad(truth, size), pad(counted.astype(np.float32), size)
        lr = options.lr * min((self.total - self.step) / self._unbroken, 1)
        loss, of_vectors, of_wide = self.dense.step(
            inputs, 1 / self._size, lr, self.exchange.total if self.context.world_size > 1 else None
        )
        clicks = truth[:, 0] * bool(self.schema.classes)
        updates = unpool(
            of_wide, of_vectors, clicks, positions, rows.counts, *self._roles, self._variances, len(prepared.signs)
        )
        wait(self._upcoming)
        self.exchange.push(updates, options.sparse_lr, self._reader if self._upcoming else None)
        self._sums += (loss / labels, len(truth))

    def training_metrics(self, steps: int) -> dict[str, float]:
        loss, rows, signs = self.exchange.total(np.array([*self._sums, len(self.exchange.table)]))
        seconds, self._since, self._sums = time.monotonic() - self._since, time.monotonic(), np.zeros(2)
        name = "train_logloss" if self.schema.is_one_click else "train_loss"
        return {name: loss / rows, "train_signs": int(signs), "train_rows_per_second": round(rows / seconds)}

    def evaluate(self) -> Evaluation:
        context, ranks = self.context, self.context.world_size
        mine, met, sample = [], np.zeros(2), None
        for batch in self.held.in_order(_EVAL_BATCH * ranks, context.rank, ranks):
            if context.tick() & Due.STOP:
                raise EvaluationInterrupted
            signs, positions = distinct(batch.rows.signs)
            weights, known = self.exchange.pull(signs, add=False)
            inputs = (
                *pool(weights, positions, batch.rows.counts, *self._roles, *batch.labels.shape[::-1]),
                batch.rows.numbers,
            )
            mine.append(self._predict(*inputs))
            met += (known[positions].sum(), len(positions))
            sample = sample or (inputs, batch.labels)
        probabilities = np.concatenate(
            [_interleaved(shares) for shares in zip(*context.ranks.gather(mine), strict=True)]
        )
        known_signs, all_signs = self.exchange.total(met)
        result = metrics.evaluate_outputs(self.schema, self._truth, probabilities, self._groups, self.index)
        result.metrics["unseen_share"] = float(1 - known_signs / all_signs)
        self._report_views(probabilities, sample)
        self._since = time.monotonic()
        return result

    def _predict(self, wide: np.ndarray, vectors: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        size = min(_EVAL_BATCH, self.held.rows)
        outputs = self.dense.outputs(pad(vectors, size), pad(numbers, size), pad(wide.sum(1), size))
        return np.asarray(outputs.numpy()[: len(wide)], np.float64)

    def _report_views(self, probabilities: np.ndarray, sample: Any) -> None:
        context, table = self.context, self.exchange.table
        shards = context.ranks.gather({"rank": str(context.rank), "signs": len(table), "MB": round(table.nbytes / 1e6)})
        vectors = self.exchange.pull(self.map.signs, add=False)[0] if self.map else None
        if not context.is_main or not self.step or not np.isfinite(probabilities).all():
            return
        with context.report.view("Samples"):
            ranked = metrics.importance(self.schema, sample[0], sample[1], self._predict, most=_SHUFFLED_SLOTS)
            slots = metrics.importance_table(ranked)
            by_rank = panel_table("Table by rank", pd.DataFrame(shards), "bars")
            context.report.samples(
                self.step, [*metrics.curves(self.schema, self._truth, probabilities), slots, by_rank]
            )
        if not self.map or vectors is None:
            return
        with context.report.view("Embeddings"):
            if self._map_state.get("texts") != self.map.points["texts"][:3]:
                self._map_state = {
                    "texts": self.map.points["texts"][:3],
                    "points": context.report.document(self.map.points),
                }
            places = project(
                vectors[:, table.wides :], self._map_state.get("places") and np.array(self._map_state["places"])
            )
            self._map_state["places"] = places.round(2).tolist()
            context.report.embeddings(self.step, self._map_state["points"], places)

    def save_description(self, model: Path) -> None:
        self.schema.save(model)

    def state(self) -> dict[str, Any]:
        return {"position": [self._pass, self._done], "memory": self._map_state}


def _interleaved(shares: tuple[np.ndarray, ...]) -> np.ndarray:
    whole = np.empty((sum(map(len, shares)), shares[0].shape[1]))
    for rank, share in enumerate(shares):
        whole[rank :: len(shares)] = share
    return whole
