"""The train stage: profile and encode the data, then train. TensorFlow is imported only once the data is known good."""

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.core.files import remove_folder
from nbtrain.data.findings import Findings, count_rows
from nbtrain.data.sources import Source
from nbtrain.engines.widedeep.baselines import simple_models
from nbtrain.engines.widedeep.data import feed, profile
from nbtrain.engines.widedeep.data.feed import with_priors
from nbtrain.engines.widedeep.data.parts import Part, aligned_chunks, encode_source
from nbtrain.engines.widedeep.data.preview import examples, look_for_repeats
from nbtrain.engines.widedeep.data.schema import Schema, Target
from nbtrain.engines.widedeep.data.split import index_of, labelled, split, with_time_split, without_scored
from nbtrain.engines.widedeep.data.targets import find_labels, find_targets, target_values
from nbtrain.engines.widedeep.exchange import Exchange, ShardedExchange, join
from nbtrain.engines.widedeep.metrics import headline_measures
from nbtrain.engines.widedeep.options import WideDeepOptions
from nbtrain.engines.widedeep.table import DEFAULT_LR, SignTable
from nbtrain.engines.widedeep.views import slot_map
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Measures, Metrics, merit
from nbtrain.training.results import record_split
from nbtrain.training.stage import Judged, conclude, resolve, resumed_model
from nbtrain.training.verdict import Baseline, Headline

_KEPT_EVAL_ROWS, _FEWEST_GROUPS = 200_000, 20
_SEEN_ROWS, _MOST_PASSES = 600_000, 10


def train(options: WideDeepOptions, context: Context) -> Metrics:
    world = join(context)
    context.report.progress("Reading")
    last = context.checkpoints.last()
    start = resumed_model(context) or (Path(options.model) if options.model else None)
    findings = Findings()
    earlier = Schema.load(start) if start else None
    if not earlier:
        options, schema = _new_schema(options, findings)
    else:
        if last and "split_by" in earlier.split:  # It may have been chosen when the stage began.
            options = dataclasses.replace(options, split_by=earlier.split["split_by"])
        schema = profile.continued(earlier, options)
    context.record_choices({"split_by": options.split_by})
    rows, held = _feeds(options, schema, context, findings)
    schema = schema if earlier else _with_priors(schema, rows, options)
    findings.marked = examples(schema, options)
    context.report.findings(findings)
    options = _with_defaults(options, schema, rows.rows, context)
    settled = {name: getattr(schema, name) for name in ("embed_size", "optimizer", "arch", "hidden_size")}
    positives = ",".join(target.labels.names[1] for target in schema.targets if target.classes)
    context.record_choices(settled | {"label": ",".join(schema.label_columns), "positive": positives or None})

    context.report.progress("Building the model")
    from nbtrain.engines.widedeep import dense
    from nbtrain.engines.widedeep.step import WideDeepLoop

    if world is not None:
        dense.use_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
    table = SignTable(schema.embed_size, schema.optimizer, options.seed, len(schema.targets))
    network = dense.Dense(
        dense.build(dense.Shape.of(schema), options), schema.targets, _base_logits(schema, rows, options)
    )
    if start and earlier:
        table.load(start, context.rank, context.world_size, with_state=earlier.optimizer == schema.optimizer)
        network.load(start)
    if last:
        network.load_optimizer(last.path / "resume")
    exchange = Exchange(table) if world is None else ShardedExchange(table, world)
    loop = WideDeepLoop(options, context, schema, exchange, network, rows, held)
    head = next(aligned_chunks(options.data, schema, options.read_hints, labelled=True))
    loop.map = slot_map(schema, head, target_values(head, schema, options.data.name)[:, 0], options.show_slot)
    held_source = options.eval if isinstance(options.eval, Source) else options.data
    loop.index = index_of(held_source, held.positions(), options)
    record_split(
        context, rows.rows, _own_rows(held_source, held.positions(), schema, options, context), eval_rows=held.rows
    )

    outcome = loop.run()
    if not context.is_main:
        return {}
    context.report.progress("Fitting the baseline")
    metrics = conclude(_Result(schema, rows, held, options.seed, held.units), outcome, context)
    _warn_of_few_groups(metrics, schema, context)
    remove_folder(context.folder / "encoded")
    signs = sum(len(np.load(path, mmap_mode="r")) for path in outcome.best.path.glob("models/model/table/signs-*.npy"))
    return metrics | {"signs": signs}


@dataclass
class _Result(Judged):
    schema: Schema
    rows: feed.Feed
    held: feed.Feed
    seed: int
    units: np.ndarray | None = None

    @property
    def measures(self) -> Measures:
        return headline_measures(self.schema)

    def headlines(self, metrics: Metrics) -> list[Headline]:
        each = zip(self.measures, self.held.totals.counts, strict=True)
        return [Headline(name, int(count)) for name, count in each if merit(name, metrics.get(name)) > -math.inf]

    def baselines(self, before: Metrics) -> list[Baseline]:
        return simple_models(self.schema, self.rows, self.held, self.seed)


def _warn_of_few_groups(metrics: Metrics, schema: Schema, context: Context) -> None:
    for target in schema.targets:
        if (groups := metrics.get(schema.named("groups", target), _FEWEST_GROUPS)) < _FEWEST_GROUPS:
            context.report.warning(
                f"Only {counted(groups, 'value')} of {schema.rank_by} have evaluation rows that differ in "
                f"{target.label}, so gauc and ndcg say little. Hold out more with --eval, or whole groups with --group."
            )


def _base_logits(schema: Schema, rows: feed.Feed, options: WideDeepOptions) -> np.ndarray:
    def logit(target: Target, mean: float) -> float:
        if not target.classes:
            return (mean - target.mean) / target.scale
        return 0.0 if options.class_weight or not 0 < mean < 1 else math.log(mean / (1 - mean))

    return np.array(list(map(logit, schema.targets, rows.totals.weighted_means)))


def _new_schema(options: WideDeepOptions, findings: Findings) -> tuple[WideDeepOptions, Schema]:
    table = profile.sample(options, profile.SAMPLE_ROWS, findings)
    options = with_time_split(options, table, findings)
    found = find_targets(table, find_labels(table, options, findings), options, may_read_on=True)
    targets = [target for target in found if target]
    for target in (target for target in targets if target.classes):
        findings.notes.append(f"The prediction is the probability that {target.label} is {target.classes[1]}.")
    schema = profile.build_schema(table, targets, options, findings)
    look_for_repeats(table, schema, findings)
    return options, schema


def _with_priors(schema: Schema, rows: feed.Feed, options: WideDeepOptions) -> Schema:
    """Fit the priors from training rows alone, so that the evaluation stays honest."""
    if options.sparse_lr or schema.optimizer != "adagrad":
        return schema
    sample = next(rows.shuffled(options.seed, 0, 0, profile.SAMPLE_ROWS))
    return with_priors(schema, sample.rows, sample.labels)


def _feeds(
    options: WideDeepOptions, schema: Schema, context: Context, findings: Findings
) -> tuple[feed.Feed, feed.Feed]:
    def encoded(source: Source, name: str) -> list[Part]:
        read = schema if name == "data" else dataclasses.replace(schema, weight=None)
        parts = encode_source(source, read, options.read_hints, context.folder / "encoded" / name, context)
        missing = np.concatenate([part.first_row + np.flatnonzero(part.array("labels") < 0) for part in parts])
        index = index_of(source, missing, options) if len(missing) else pd.Index([])
        count_rows(findings, source.name, sum(part.rows for part in parts), {"with no label": index})
        return parts

    parts = encoded(options.data, "data")
    held_parts = encoded(options.eval, "eval") if isinstance(options.eval, Source) else None
    rows, held = split(parts, held_parts, schema, options)
    if held.units is not None and not (held_parts or options.shaping_columns):
        findings.notes.append("Rows that repeat stay on one side of the split.")
    scored = {"evaluation": held} if held_parts or options.group else {}
    if options.test:
        scored["test"] = feed.Feed(encoded(options.test, "test"), labelled)
    rows = without_scored(rows, scored, schema, options, findings) if rows.rows else rows
    if not rows.rows or not held.rows:
        raise InputError("Training and evaluation both need labelled rows. Give more data, or raise --limit.")
    if not rows.totals.mean_weight:
        raise InputError(f"Every weight in {schema.weight} is 0, so nothing would be learned. Check --weight.")
    for place, target in enumerate(schema.targets):
        which = target.label if schema.targets[1:] else "label"
        if not rows.totals.counts[place]:
            raise InputError(f"No training row has a value for {target.label}. Check --label.")
        if not target.classes:
            continue
        sides = {name: side.totals for name, side in (("train", rows), ("eval", held))}
        counts = {
            name: np.array([one.counts[place] - one.sums[place], one.sums[place]], int) for name, one in sides.items()
        }
        if not counts["train"].all():
            raise InputError(f"Training needs rows of both values of {target.label}. Give more data, or raise --limit.")
        if not counts["eval"].all():
            findings.warnings.append(
                f"The evaluation rows all have one {which}, so there is no AUC. Hold out more with --eval."
            )
        findings.tables[target.label if schema.targets[1:] else "Labels"] = pd.DataFrame(
            {"label": target.labels.names, **counts}
        )
    return rows, held


def _with_defaults(options: WideDeepOptions, schema: Schema, rows: int, context: Context) -> WideDeepOptions:
    """Large logs overfit from the second pass on. Small ones get passes until the evaluation stops improving."""
    whole_batch = 256 if rows < 500_000 else 1024
    passes = min(math.ceil(_SEEN_ROWS / rows), _MOST_PASSES)
    chosen = {
        "batch_size": options.batch_size or max(min(whole_batch, rows // 20) // context.world_size, 1),
        "epochs": options.epochs or (None if options.max_steps else float(passes)),
        "lr": options.lr or 1e-3,
        "sparse_lr": options.sparse_lr or DEFAULT_LR[schema.optimizer],
    }
    return resolve(options, context, **chosen)


def _own_rows(
    source: Source, positions: np.ndarray, schema: Schema, options: WideDeepOptions, context: Context
) -> pd.DataFrame:
    """Keep the evaluation rows as the user has them, so that a run stopped before any evaluation can be scored."""
    positions = positions[:_KEPT_EVAL_ROWS] if context.is_main else positions[:0]
    if source.frame is not None:
        return source.frame.iloc[positions]
    kept, start = [pd.DataFrame()], 0
    for chunk in (
        aligned_chunks(source, schema, options.read_hints, labelled=True, also=[schema.rank_by])
        if len(positions)
        else ()
    ):
        kept.append(chunk.iloc[positions[(positions >= start) & (positions < start + len(chunk))] - start])
        start += len(chunk)
        if start > positions[-1]:
            break
    return pd.concat(kept[1:] or kept)
