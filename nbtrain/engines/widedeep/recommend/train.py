"""The train stage of a recommender. TensorFlow is imported only once the candidates have been found."""

import math
import os
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nbtrain.core.files import remove_folder
from nbtrain.engines.widedeep.data.schema import Target
from nbtrain.engines.widedeep.exchange import Exchange, ShardedExchange, join
from nbtrain.engines.widedeep.options import WideDeepOptions
from nbtrain.engines.widedeep.recommend.catalogue import Catalogue, Signs
from nbtrain.engines.widedeep.recommend.data import Dataset
from nbtrain.engines.widedeep.recommend.metrics import MEASURES
from nbtrain.engines.widedeep.recommend.network import slot_count
from nbtrain.engines.widedeep.recommend.notes import Notes
from nbtrain.engines.widedeep.recommend.preparation import Prepared, prepare
from nbtrain.engines.widedeep.recommend.retrieval import EASE, NEIGHBOURS, POPULARITY
from nbtrain.engines.widedeep.table import DEFAULT_LR, SignTable
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Measures, Metrics, metrics_of, shown
from nbtrain.training.reporter import panel_table
from nbtrain.training.results import record_split
from nbtrain.training.stage import Judged, conclude, resolve, resumed_model
from nbtrain.training.verdict import Baseline, Headline

_BATCH, _SEEN_EXAMPLES, _MOST_PASSES = 128, 150_000, 10
_HIDDEN_SIZE = [64, 32]
_EVENTS_OF_A_COMMON_ITEM = 20
_BASELINES = (POPULARITY, EASE, NEIGHBOURS)


def train(options: WideDeepOptions, data: Dataset, context: Context) -> Metrics:
    world, catalogue = join(context), catalogue_of(data)
    record_split(context, int((~data.is_held).sum()), data.truth.frame)
    with context.preparing():
        prepared = prepare(data, catalogue, options.seed, context)
    context.record_choices({"split_by": data.columns.time, "label": data.columns.label})
    options = _with_defaults(options, len(prepared.events), context)
    assert options.embed_size and options.optimizer and options.hidden_size is not None
    notes = Notes(data.columns, prepared.leader, prepared.penalty, prepared.scaling().tolist(), options.embed_size)

    context.report.progress("Building the model")
    from nbtrain.engines.widedeep import dense
    from nbtrain.engines.widedeep.recommend.step import Ranker, RankingLoop

    if world is not None:
        dense.use_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    shape = dense.Shape(
        slot_count(catalogue),
        options.embed_size,
        len(notes.scaling[0]),
        options.arch or "",
        options.hidden_size,
        labels=1,
    )
    table = SignTable(options.embed_size, options.optimizer, options.seed)
    network = Ranker(dense.build(shape, options), [Target("logit", [])], np.zeros(1))
    if (start := resumed_model(context)) and (last := context.checkpoints.last()):
        table.load(start, context.rank, context.world_size)
        network.load(start)
        network.load_optimizer(last.path / "resume")
    exchange = Exchange(table) if world is None else ShardedExchange(table, world)
    outcome = RankingLoop(options, context, data, catalogue, prepared, notes, exchange, network).run()
    if not context.is_main:
        return {}
    _report_methods(prepared, outcome.metrics if outcome.best.step else None, context)
    result = _Result(prepared, bool(outcome.best.step), data.truth.owners)
    metrics = conclude(result, outcome, context, also=MEASURES)
    remove_folder(prepared.folder)
    return metrics | {"eval_users": len(data.truth.asked), "items": len(catalogue.items)}


def catalogue_of(data: Dataset) -> Catalogue:
    user_signs, item_signs = Signs.of(data.users.encoded(spare_rows=1)), Signs.of(data.items.encoded())
    is_common = np.bincount(data.log.items[~data.is_held], minlength=len(data.items.ids)) >= _EVENTS_OF_A_COMMON_ITEM
    return Catalogue(
        data.users.ids, data.items.ids, data.titles(), data.items.is_listed, is_common, user_signs, item_signs
    )


def _with_defaults(options: WideDeepOptions, examples: int, context: Context) -> WideDeepOptions:
    passes, optimizer = min(math.ceil(_SEEN_EXAMPLES / max(examples, 1)), _MOST_PASSES), options.optimizer or "adagrad"
    chosen = {
        "batch_size": options.batch_size or max((_BATCH if examples > 20 * _BATCH else 32) // context.world_size, 1),
        "epochs": options.epochs or (None if options.max_steps else float(passes)),
        "lr": options.lr or 3e-3,
        "optimizer": optimizer,
        "sparse_lr": options.sparse_lr or DEFAULT_LR[optimizer] / 5,  # Over several passes, ids overfit at that rate.
        "embed_size": options.embed_size or 8,
        "hidden_size": _HIDDEN_SIZE if options.hidden_size is None else options.hidden_size,
    }
    # --arch and --tower exclude each other.
    return resolve(options, context, **chosen, arch=None if options.tower else options.arch or "widedeep")


def _report_methods(prepared: Prepared, network: Metrics | None, context: Context) -> None:
    figures = {name: metrics_of(MEASURES, tally) for name, tally in prepared.tallies.items()}
    figures |= {"the network": {name: network[name] for name in MEASURES}} if network else {}
    table = pd.DataFrame(figures).T.sort_values("ndcg", ascending=False).rename_axis("method").reset_index()
    context.report.results([panel_table("Each method at 10, over the whole catalogue", table)])


@dataclass
class _Result(Judged):
    prepared: Prepared
    uses_network: bool
    units: np.ndarray | None = None

    @property
    def measures(self) -> Measures:
        return MEASURES

    def headlines(self, metrics: Metrics) -> list[Headline]:
        return [Headline("ndcg", len(self.prepared.led), "user", called="nDCG@10")]

    def baselines(self, before: Metrics) -> list[Baseline]:
        tallies = self.prepared.tallies
        return [Baseline.of(MEASURES, "ndcg", tallies[name], f"{name} gives") for name in _BASELINES]

    def caveat(self, metrics: Metrics) -> str:
        leader = self.prepared.leader
        if not self.uses_network:
            return f'The network was not clearly better than its best retriever, "{leader}", so that is served alone'
        alone = metrics_of(MEASURES, self.prepared.tallies[leader])["ndcg"]
        return "" if leader in _BASELINES else f'Its best retriever, "{leader}", gives {shown(alone)} alone'
