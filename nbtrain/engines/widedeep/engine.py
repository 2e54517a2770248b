import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.core.options import flag_of
from nbtrain.data.findings import Findings, count_rows
from nbtrain.data.labels import Labels
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.splits import default_fraction
from nbtrain.data.tables import Table, TableReader
from nbtrain.data.tables.columns import align, match_column, quoted
from nbtrain.data.tables.fields import unused_fields
from nbtrain.engines.base import Engine, Predictor, Stage
from nbtrain.engines.widedeep.data import profile
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.options import METRICS, MOST_HELD_OUT, WideDeepOptions
from nbtrain.models.checks import saved_model
from nbtrain.training.options import RunReference
from nbtrain.training.progress import choose_metric

_QUICK_ROWS = 2000
_TRAIN = Stage("train", "nbtrain.engines.widedeep.train.stage:train", frozenset({"test"}), ("model",), launcher="mpi")
_TEST = Stage("test", "nbtrain.engines.widedeep.predict:test", parallel=False)


class WideDeep(Engine):
    name = extra = "widedeep"
    summary = "Train a wide & deep model of clicks, or of any yes-or-no outcome, on ids without limit."
    options = WideDeepOptions
    requires = ("tensorflow", "keras", "numba", "sklearn")

    def check(self, options: WideDeepOptions, *, thorough: bool) -> tuple[WideDeepOptions, Findings]:
        findings = Findings()
        options = dataclasses.replace(options, best_by=choose_metric(options.best_by, METRICS, options.metric))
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
                _check_columns(options.data, schema, options.read_hints)
                findings.add_unused(unused_fields(table, [*schema.inputs, schema.label, options.split_column]))
                if thorough:
                    _show(schema, options, findings)
            return options, findings
        label = profile.find_label(table, options, findings)
        findings.choices += [] if options.label else [f"--label {quoted(label)}"]
        classes = profile.find_classes(table, label, options, may_read_on=thorough)
        if classes and not options.positive and (table.whole or Labels(classes).names[1].lower() in ("1", "true")):
            findings.choices.append(f"--positive {quoted(Labels(classes).names[1])}")
        # A few rows cannot show that a column is a row id, so a quick look drops none.
        schema = profile.build_schema(
            table,
            label,
            classes or [0, 1],
            options if table.whole or thorough else _lenient(options, table, label),
            findings,
        )
        for source in (options.eval, options.test):
            if isinstance(source, Source) and (table.whole or thorough):
                _check_columns(source, schema, options.read_hints)
        if thorough:
            from nbtrain.engines.widedeep.data.repeats import (
                look_for_repeats,  # It brings Numba, which is slow to import.
            )

            look_for_repeats(table, schema, options, findings)
            _count(schema, options, findings)
            _show(schema, options, findings)
        return dataclasses.replace(options, label=label), findings

    def stages(self, options: WideDeepOptions) -> list[Stage]:
        return [_TRAIN, _TEST] if options.test else [_TRAIN]

    def packages(self, options: Any) -> dict[str, str]:
        return super().packages(options) | ({"mpi4py": self.extra} if getattr(options, "procs", 1) > 1 else {})

    def predictor(self, model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
        from nbtrain.engines.widedeep.predict import WideDeepPredictor
        from nbtrain.engines.widedeep.saved_model_predict import SavedModelPredictor

        kind = SavedModelPredictor if "runtime" in settings or _is_only_served(Path(model)) else WideDeepPredictor
        return kind(Path(model), ReadHints.of(settings))

    def inputs(self, value: Any) -> Any:
        is_one_row = isinstance(value, Mapping) and not all(isinstance(item, list) for item in value.values())
        return super().inputs([value] if is_one_row else value)


def _split_as(
    earlier: Mapping[str, Any], options: WideDeepOptions, table: Table, findings: Findings
) -> WideDeepOptions:
    """A random split of data that was split by time would flatter the scores. An empty --split-by asks for one."""
    name = next((name for name in ("split_by", "group") if earlier.get(name)), None)
    if not name or options.split_by is not None or options.group is not None or isinstance(options.eval, Source):
        return options
    flags = f"{flag_of(name)} {quoted(earlier[name])}"
    if not match_column(table.frame, earlier[name]):
        findings.warnings.append(f"--model was split with {flags}, which this data lacks, so it is split at random.")
        return options
    findings.choices.append(flags)
    return dataclasses.replace(options, **{name: earlier[name]})


def _is_only_served(folder: Path) -> bool:
    return (folder / "saved_model.pb").exists() and not (folder / "dense").exists()


def _lenient(options: WideDeepOptions, table: Table, label: str) -> WideDeepOptions:
    others = [name for name in table.frame.columns if name != label]
    return options if options.wide is not None else dataclasses.replace(options, wide=others)


def _check_columns(source: Source, schema: Schema, hints: ReadHints) -> None:
    reader = TableReader(source, hints, (schema.label,))
    if (head := next(reader.chunks(100), None)) is not None and not reader.is_sparse:
        align(Table(source.name, head), [*schema.inputs, schema.label], schema.columns, schema.label, from_file=True)


def _show(schema: Schema, options: WideDeepOptions, findings: Findings) -> None:
    from nbtrain.engines.widedeep.data.preview import examples

    findings.marked = examples(schema, options)


def _count(schema: Schema, options: WideDeepOptions, findings: Findings) -> None:
    from nbtrain.engines.widedeep.data.parts import aligned_chunks, label_ids

    def rows(source: Source) -> int:
        read, unlabelled = 0, []
        for chunk in aligned_chunks(source, schema, options.read_hints, labelled=True):
            read += len(chunk)
            unlabelled += chunk.index[label_ids(chunk, schema, source.name) < 0].tolist()
        count_rows(findings, source.name, read, {"with no label": pd.Index(unlabelled)})
        return read - len(unlabelled)

    total = min(rows(options.data), options.limit or 2**63)
    if isinstance(options.eval, Source):
        findings.train_rows, findings.eval_rows = total, rows(options.eval)
    else:
        held = round(total * (options.eval or default_fraction(total, MOST_HELD_OUT)))
        findings.train_rows, findings.eval_rows = total - held, held


ENGINE = WideDeep()
