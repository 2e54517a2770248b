import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.core.options import flag_of
from nbtrain.data.columns import Table, align, match_column, quoted, split_names, unused_fields
from nbtrain.data.findings import Findings, count_rows
from nbtrain.data.kinds import CATEGORY
from nbtrain.data.reader import TableReader
from nbtrain.data.sources import ReadHints, Source, to_source
from nbtrain.data.split import default_fraction
from nbtrain.data.values import is_several, weights_of
from nbtrain.engines.base import Engine, as_rows, names_data, training_stage
from nbtrain.engines.layout_help import OTHERS
from nbtrain.engines.predictor import Predictor
from nbtrain.engines.widedeep.data import profile
from nbtrain.engines.widedeep.data.schema import Schema, Target
from nbtrain.engines.widedeep.data.targets import find_labels, find_targets, is_labelled, metric_names, target_values
from nbtrain.engines.widedeep.export import WideDeepExporter
from nbtrain.engines.widedeep.options import MOST_HELD_OUT, WideDeepOptions
from nbtrain.engines.widedeep.recommend.export import RecommendExporter
from nbtrain.export.exporter import Exporter
from nbtrain.models.checks import saved_model
from nbtrain.models.folders import read_notes
from nbtrain.training.evaluation import choose_metric
from nbtrain.training.options import RunReference
from nbtrain.training.stage import Stage

_QUICK_ROWS = 2000


def _importance(call: Callable[..., Any], data: Any = None, *, live: bool = False) -> pd.DataFrame:
    """Return how much worse the model gets when each slot is shuffled among the evaluation rows, or in `data`."""
    table: pd.DataFrame = call("importance", None if data is None else ENGINE.labelled(data), live=live)
    return table


def _recommend(
    call: Callable[..., Any], users: Any, k: int = 10, *, now: bool = False, live: bool = False
) -> pd.DataFrame:
    """Return the `k` best new items for each user, as rows of `user`, `item`, `rank` and `score`.

    `users` is an id, a list of ids, or a table with the column of users. An unknown user gets what suits a newcomer.
    With `now`, items count as popular as of the end of the log, and not as of each user's last event.
    """
    if isinstance(users, pd.DataFrame | Mapping | Path) or (isinstance(users, str) and names_data(users)):
        users = to_source(as_rows(users))
    else:
        users = list(users) if isinstance(users, Iterable) and not isinstance(users, str | bytes) else [users]
        if any(map(is_several, users)):
            raise InputError("recommend takes an id, a list of ids or a table, and was given a list of lists.")
    table: pd.DataFrame = call("recommend", users, k, now, live=live)
    return table


class WideDeep(Engine):
    name = extra = "widedeep"
    summary = "Train a wide & deep model of clicks, other yes-or-no outcomes or numbers, or to recommend items."
    options = WideDeepOptions
    exporter = WideDeepExporter
    training = training_stage("nbtrain.engines.widedeep.train:train", launcher="mpi")
    requires = ("tensorflow", "keras", "numba", "sklearn")
    members: ClassVar[Mapping[str, Callable[..., Any]]] = {"importance": _importance, "recommend": _recommend}

    def check(self, options: WideDeepOptions, *, thorough: bool) -> tuple[WideDeepOptions, Findings]:
        if options.recommends:
            from nbtrain.engines.widedeep.recommend.data import check

            return check(options, thorough=thorough)
        findings = Findings()
        table = profile.sample(options, profile.SAMPLE_ROWS if thorough else _QUICK_ROWS, findings)
        if options.model:  # The earlier model's slots and label hold, and it may still be training.
            earlier = Schema.load(Path(folder)) if (folder := saved_model(options.model)) else None
            if folder and _is_only_served(Path(folder)):
                raise InputError(f"--model {folder} is a SavedModel alone. To train on, export without format.")
            if isinstance(options.model, RunReference):
                options = _split_as(options.model.options, options, table, findings)
            elif earlier:
                options = _split_as(earlier.split, options, table, findings)
            if earlier:
                schema = profile.continued(earlier, options)
                options = _with_best_by(options, schema.targets)
                _check_columns(options.data, schema, options.read_hints)
                findings.add_unused(
                    unused_fields(
                        table,
                        [
                            *schema.inputs,
                            *schema.label_columns,
                            *options.shaping_columns,
                            *profile.row_columns(table, options),
                        ],
                    )
                )
                if thorough:
                    _show(schema, options, findings)
            elif isinstance(options.model, RunReference):  # The same as it will be once that model is saved.
                options = dataclasses.replace(options, best_by=options.best_by or _usual_metric(options.model.options))
            return options, findings
        labels = find_labels(table, options, findings)
        findings.choices += [] if options.label else [f"--label {quoted(labels[0])}"]
        found = find_targets(table, labels, options, may_read_on=thorough)
        targets = [target or Target(label, [0, 1]) for label, target in zip(labels, found, strict=True)]
        positives = [target.labels.names[1] for target in targets if target.classes]
        is_sure = all(found) and (table.whole or {name.lower() for name in positives} <= {"1", "true"})
        if positives and is_sure and not options.positive:
            findings.choices.append(f"--positive {quoted(*positives)}")
        if table.whole or thorough:  # Otherwise the worker decides, since it takes all of a column.
            from nbtrain.engines.widedeep.data.split import with_time_split

            options = with_time_split(options, table, findings)
        # A few rows cannot show that a column is a row id, so a quick look drops none.
        strict = options if table.whole or thorough else _lenient(options, table, labels)
        schema, options = (
            profile.build_schema(table, targets, strict, findings, is_final=table.whole or thorough),
            _with_best_by(options, targets),
        )
        if schema.weight:
            weights_of(table.frame[schema.weight].dropna(), is_whole=table.whole)
        for source in (options.eval, options.test):
            if isinstance(source, Source) and (table.whole or thorough):
                _check_columns(source, schema, options.read_hints)
        if thorough:
            from nbtrain.engines.widedeep.data.preview import count_recurring, look_for_repeats

            look_for_repeats(table, schema, findings)
            _count(schema, options, findings)
            findings.train_rows = (findings.train_rows or 0) - count_recurring(table, schema, options, findings)
            _show(schema, options, findings)
        return dataclasses.replace(options, label=",".join(labels)), findings

    def stages(self, options: WideDeepOptions) -> list[Stage]:
        if not options.recommends:
            return super().stages(options)
        from nbtrain.engines.widedeep.recommend.data import read

        training = training_stage("nbtrain.engines.widedeep.recommend.train:train", launcher="mpi", read=read)
        return [training, *self.test_stages(options)]

    def wanted(self, options: WideDeepOptions) -> dict[str, str]:
        return {"user": CATEGORY, "item": CATEGORY, OTHERS: ""} if options.recommends else super().wanted(options)

    def exporter_of(self, model: str, settings: Mapping[str, Any]) -> Exporter:
        return (RecommendExporter if _is_recommender(model) else WideDeepExporter)(model, settings)

    def packages(self, options: Any) -> dict[str, str]:
        return super().packages(options) | ({"mpi4py": self.extra} if getattr(options, "procs", 1) > 1 else {})

    def predictor(self, model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
        if _is_recommender(model):
            from nbtrain.engines.widedeep.recommend.predict import RecommendPredictor

            return RecommendPredictor(Path(model), settings)
        from nbtrain.engines.widedeep.predict import SavedModelPredictor, WideDeepPredictor

        kind = SavedModelPredictor if "runtime" in settings or _is_only_served(Path(model)) else WideDeepPredictor
        return kind(Path(model), settings)

    def inputs(self, value: Any) -> Any:
        return super().inputs(as_rows(value))


def _with_best_by(options: WideDeepOptions, targets: list[Target]) -> WideDeepOptions:
    names = metric_names(targets, ranks=bool(options.rank_by))
    return dataclasses.replace(options, best_by=choose_metric(options.best_by, names, options.metric))


def _usual_metric(earlier: Mapping[str, Any]) -> str:
    return "loss" if "," in (earlier.get("label") or "") else "rmse" if earlier.get("task") == ["regress"] else "auc"


def _split_as(
    earlier: Mapping[str, Any], options: WideDeepOptions, table: Table, findings: Findings
) -> WideDeepOptions:
    """A random split of data that was split by time would flatter the scores. An empty --split-by asks for one."""
    name = next((name for name in ("split_by", "group") if earlier.get(name)), None)
    if not name or options.split_by is not None or options.group is not None or isinstance(options.eval, Source):
        return options
    flags = f"{flag_of(name)} {quoted(earlier[name])}"
    if not all(match_column(table.frame, column) for column in split_names(table.frame, earlier[name])):
        findings.warnings.append(f"--model was split with {flags}, which this data lacks, so it is split at random.")
        return options
    findings.choices.append(flags)
    return dataclasses.replace(options, **{name: earlier[name]})


def _is_recommender(model: str) -> bool:
    return "recommender" in (read_notes(Path(model), "widedeep") or {})


def _is_only_served(folder: Path) -> bool:
    return (folder / "saved_model.pb").exists() and not (folder / "dense").exists()


def _lenient(options: WideDeepOptions, table: Table, labels: list[str]) -> WideDeepOptions:
    others = [name for name in table.frame.columns if name not in (*labels, profile.row_columns(table, options)[0])]
    return options if options.wide is not None else dataclasses.replace(options, wide=others)


def _check_columns(source: Source, schema: Schema, hints: ReadHints) -> None:
    reader = TableReader(source, hints, tuple(schema.label_columns))
    if (head := next(reader.chunks(100), None)) is not None and not reader.is_sparse:
        wanted = dict.fromkeys([*schema.inputs, *schema.label_columns, *filter(None, [schema.rank_by])])
        align(Table(source.name, head), list(wanted), schema.columns, schema.label, from_file=True)


def _show(schema: Schema, options: WideDeepOptions, findings: Findings) -> None:
    from nbtrain.engines.widedeep.data.preview import examples

    findings.marked = examples(schema, options)


def _count(schema: Schema, options: WideDeepOptions, findings: Findings) -> None:
    from nbtrain.engines.widedeep.data.parts import aligned_chunks

    def rows(source: Source) -> int:
        read, unlabelled = 0, []
        for chunk in aligned_chunks(source, schema, options.read_hints, labelled=True):
            read += len(chunk)
            unlabelled += chunk.index[~is_labelled(target_values(chunk, schema, source.name))].tolist()
        count_rows(findings, source.name, read, {"with no label": pd.Index(unlabelled)})
        return read - len(unlabelled)

    total = min(rows(options.data), options.limit or 2**63)
    if isinstance(options.eval, Source):
        findings.train_rows, findings.eval_rows = total, rows(options.eval)
    else:
        held = round(total * (options.eval or default_fraction(total, MOST_HELD_OUT)))
        findings.train_rows, findings.eval_rows = total - held, held


ENGINE = WideDeep()
