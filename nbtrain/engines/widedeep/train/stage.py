"""The train stage: profile and encode the data, then train. TensorFlow is imported only once the data is known good."""

import dataclasses
import math
import os
from pathlib import Path

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.core.files import remove_folder
from nbtrain.data import snapshots
from nbtrain.data.findings import Findings, count_rows
from nbtrain.data.sources import Source
from nbtrain.engines.base import Metrics
from nbtrain.engines.widedeep import evaluation
from nbtrain.engines.widedeep.data import feed, profile
from nbtrain.engines.widedeep.data.parts import Part, aligned_chunks, encode_source, label_ids
from nbtrain.engines.widedeep.data.preview import examples
from nbtrain.engines.widedeep.data.repeats import look_for_repeats
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.model.exchange import Exchange, ShardedExchange, join
from nbtrain.engines.widedeep.model.optimizers import DEFAULT_LR
from nbtrain.engines.widedeep.model.table import SignTable
from nbtrain.engines.widedeep.options import WideDeepOptions
from nbtrain.engines.widedeep.views import slot_map
from nbtrain.training import intervals
from nbtrain.training.context import Context
from nbtrain.training.results import PREDICTIONS, adopt, record_split

_KEPT_EVAL_ROWS = 200_000


def train(options: WideDeepOptions, context: Context) -> Metrics:
    world = join(context)
    context.report.progress("Reading")
    last = context.checkpoints.last()
    start = last.path / "models" / "model" if last else Path(options.model) if options.model else None
    findings = Findings()
    earlier = Schema.load(start) if start else None
    schema = profile.continued(earlier, options) if earlier else _new_schema(options, findings)
    rows, held = _feeds(options, schema, context, findings)
    findings.marked = examples(schema, options)
    context.report.findings(findings)
    options = _with_defaults(options, schema, rows.rows, context)
    settled = {name: getattr(schema, name) for name in ("label", "embed_size", "optimizer", "arch", "hidden_size")}
    context.record_choices(settled | {"positive": schema.labels.names[1]})

    context.report.progress("Building the model")
    from nbtrain.engines.widedeep.model import dense
    from nbtrain.engines.widedeep.train.step import WideDeepLoop

    if world is not None:
        dense.use_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    table = SignTable(schema.embed_size, schema.optimizer, options.seed)
    negatives, positives = rows.class_counts
    network = dense.Dense(
        dense.build(schema, options), 0.0 if options.class_weight else math.log(positives / negatives)
    )
    if start and earlier:
        table.load(start, context.rank, context.world_size, with_state=earlier.optimizer == schema.optimizer)
        network.load(start)
    if last:
        network.load_optimizer(last.path / "resume")
    exchange = Exchange(table) if world is None else ShardedExchange(table, world)
    loop = WideDeepLoop(options, context, schema, exchange, network, rows, held)
    head = next(aligned_chunks(options.data, schema, options.read_hints, labelled=True))
    loop.map = slot_map(schema, head, label_ids(head, schema, options.data.name), options.show_slot)
    held_source = options.eval if isinstance(options.eval, Source) else options.data
    if held_source.frame is not None:
        loop.index = held_source.frame.index[held.positions()]
    sizes = record_split(
        context, rows.rows, _own_rows(held_source, held.positions(), schema, options, context), eval_rows=held.rows
    )

    outcome = loop.run()
    if not context.is_main:
        return {}
    adopt(outcome.best, context.folder)
    context.report.progress("Fitting the baseline")
    baseline, used = evaluation.logistic_regression(rows, held, options.seed)
    reached, on = outcome.metrics["auc"], f" on {counted(used, 'row')}" if used < rows.rows else ""
    metrics = outcome.metrics | evaluation.auc_interval(schema, snapshots.load(context.folder / PREDICTIONS))
    if reached is not None and math.isfinite(reached):
        context.report.verdict(
            f"{intervals.stated(metrics, 'auc', held.rows)}; logistic regression{on} gives {baseline:.3f}",
            good=reached > baseline - 0.001,
        )
    remove_folder(context.folder / "encoded")
    signs = sum(len(np.load(path, mmap_mode="r")) for path in outcome.best.path.glob("models/model/table/signs-*.npy"))
    return metrics | {"baseline_auc": baseline, "signs": signs} | sizes | {"best_step": outcome.best.step}


def _new_schema(options: WideDeepOptions, findings: Findings) -> Schema:
    assert options.label
    table = profile.sample(options, profile.SAMPLE_ROWS, findings)
    classes = profile.find_classes(table, options.label, options, may_read_on=True)
    assert classes
    findings.notes.append(f"The prediction is the probability that {options.label} is {classes[1]}.")
    schema = profile.build_schema(table, options.label, classes, options, findings)
    look_for_repeats(table, schema, options, findings)
    return schema


def _feeds(
    options: WideDeepOptions, schema: Schema, context: Context, findings: Findings
) -> tuple[feed.Feed, feed.Feed]:
    def encoded(source: Source, name: str) -> list[Part]:
        parts = encode_source(source, schema, options.read_hints, context.folder / "encoded" / name, context)
        missing = np.concatenate([part.first_row + np.flatnonzero(part.array("labels") < 0) for part in parts])
        index = pd.Index(missing) if source.frame is None else source.frame.index[missing]
        count_rows(findings, source.name, sum(part.rows for part in parts), {"with no label": index})
        return parts

    parts = encoded(options.data, "data")
    rows, held = feed.split(parts, encoded(options.eval, "eval") if isinstance(options.eval, Source) else None, options)
    if not rows.class_counts.all() or not held.rows:
        raise InputError(
            "Training needs rows of both labels, and evaluation some labelled rows. Give more data, or raise --limit."
        )
    if not held.class_counts.all():
        findings.warnings.append(
            "The evaluation rows all have one label, so there is no AUC. Hold out more with --eval."
        )
    findings.tables["Labels"] = pd.DataFrame(
        {"label": schema.labels.names, "train": rows.class_counts, "eval": held.class_counts}
    )
    return rows, held


def _with_defaults(options: WideDeepOptions, schema: Schema, rows: int, context: Context) -> WideDeepOptions:
    """Click models overfit from the second pass on, unless the data is so small that one pass is too few steps."""
    whole_batch = 256 if rows < 500_000 else 1024
    chosen = {
        "batch_size": options.batch_size or max(min(whole_batch, rows // 20) // context.world_size, 1),
        "epochs": options.epochs or (None if options.max_steps else float(min(math.ceil(300_000 / rows), 4))),
        "lr": options.lr or 1e-3,
        "sparse_lr": options.sparse_lr or DEFAULT_LR[schema.optimizer],
    }
    context.record_choices(chosen)
    return dataclasses.replace(options, **chosen)  # type: ignore[arg-type]


def _own_rows(
    source: Source, positions: np.ndarray, schema: Schema, options: WideDeepOptions, context: Context
) -> pd.DataFrame:
    """Evaluation rows as the user has them, so that a run stopped before its first evaluation can be scored."""
    positions = positions[:_KEPT_EVAL_ROWS] if context.is_main else positions[:0]
    if source.frame is not None:
        return source.frame.iloc[positions]
    kept, start = [pd.DataFrame()], 0
    for chunk in aligned_chunks(source, schema, options.read_hints, labelled=True) if len(positions) else ():
        kept.append(chunk.iloc[positions[(positions >= start) & (positions < start + len(chunk))] - start])
        start += len(chunk)
        if start > positions[-1]:
            break
    return pd.concat(kept[1:] or kept)
