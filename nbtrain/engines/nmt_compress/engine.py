import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from nbtrain.core import helper_process
from nbtrain.core.files import read_json
from nbtrain.core.options import declared
from nbtrain.data.columns import Table, quoted
from nbtrain.data.findings import EXAMPLES, Findings, show_kinds
from nbtrain.data.kinds import TEXT
from nbtrain.data.sources import Source
from nbtrain.engines.base import NO_FUNCTIONS, Engine, require_room, with_target
from nbtrain.engines.nmt_compress.data import prepare, unused_of
from nbtrain.engines.nmt_compress.export import NmtExporter
from nbtrain.engines.nmt_compress.options import (
    ENGINE_NAME,
    FROM_SCRATCH,
    METRICS,
    ROW,
    SIZES,
    TABLE,
    NmtOptions,
    Recipe,
    export_format,
    require_fewer_layers,
)
from nbtrain.engines.nmt_compress.readers import read_pairs
from nbtrain.engines.nmt_compress.vectors.readers import read_vectors
from nbtrain.engines.predictor import Predictor
from nbtrain.models.checks import saved_model
from nbtrain.models.folders import read_notes
from nbtrain.training.checkpoints import variant_folder
from nbtrain.training.evaluation import Metrics, choose_metric
from nbtrain.training.stage import Stage

_SPREAD = ["codes:32x16", "codes:64x16", "prune:0.8", "int8", "codes:32x16+prune:0.7+int8"]
_STUDENT = "distill:1+int8"
_SPREAD_FOR_VECTORS = ["codes:32x16", "codes:64x16", "int8"]
_QUICK_BYTES, _QUICK_ROWS = 2 << 20, 2000
_OF_TRANSLATOR = [
    f"nbtrain.engines.nmt_compress.train.{name}"
    for name in ("base:train_base", "variant:make_variant", "compare:compare_variants")
]
_OF_VECTORS = [f"nbtrain.engines.nmt_compress.vectors.stages:{name}" for name in ("base", "variant", "compare")]
_COMPARING = frozenset({"test", "compress", "max_bleu_drop"})


def _variants(stages: list[Path]) -> pd.DataFrame:
    """Return a row for each variant, as measured on its reloaded file. A stopped run has those that it finished."""
    rows = read_json(stages[-1] / TABLE) or [row for stage in stages if (row := read_json(stage / ROW))]
    table = pd.DataFrame(rows, columns=None if rows else ["variant", "bytes"]).set_index("variant").infer_objects()
    table.insert(1, "ratio", table["bytes"].iloc[0] / table["bytes"] if rows else [])
    return table


class NmtCompress(Engine):
    name, extra = ENGINE_NAME, "nmt"
    summary = "Train or load a translator, make it smaller and faster, and see what that costs in BLEU."
    options = NmtOptions
    exporter = NmtExporter
    requires = ("torch", "transformers", "accelerate", "sentencepiece", "sacrebleu")
    attributes: ClassVar[Mapping[str, Callable[[list[Path]], Any]]] = {"variants": _variants}

    def check(self, options: NmtOptions, *, thorough: bool) -> tuple[NmtOptions, Findings]:
        findings = Findings()
        if options.compress is None:
            spread = _SPREAD if options.model else [*_SPREAD, _STUDENT]  # Another's model may have one decoder layer.
            options = dataclasses.replace(options, compress=_SPREAD_FOR_VECTORS if options.embeddings else spread)
        if options.embeddings:
            vectors = read_vectors(options.embeddings.paths[0], options.encoding, None if thorough else _QUICK_ROWS)
            findings.notes.append(f"Read {len(vectors.words):,} vectors of {vectors.matrix.shape[1]} numbers.")
            findings.marked = [
                with_target(word, np.array2string(vector, threshold=8, precision=4))
                for word, vector in zip(vectors.words[:EXAMPLES], vectors.matrix, strict=False)
            ]
            return options, findings
        require_room(options)
        if not options.model:
            require_fewer_layers(
                options, SIZES[options.size].layers if options.size else max(size.layers for size in SIZES.values())
            )
        heads = [options.data, *(source for source in (options.eval, options.test) if hasattr(source, "paths"))]
        for source in heads:
            pairs = read_pairs(source, options.src, options.tgt, options.read_hints, _QUICK_ROWS)  # type: ignore[arg-type]
            inferred = {side: getattr(pairs, side) for side in ("src", "tgt") if not getattr(options, side)}
            findings.choices += [f"--{side} {quoted(name)}" for side, name in inferred.items()]
            options = dataclasses.replace(options, **inferred)
            findings.add_unused(unused_of(pairs, options) if source is options.data else ())
            if source is options.data:
                show_kinds(findings, pairs.table or Table(source.name, pairs.frame), options.read_hints)
        if thorough or options.data.size <= _QUICK_BYTES:
            prepare(options, findings)
        elif options.data.size <= 50 * _QUICK_BYTES:
            read_pairs(options.data, options.src, options.tgt, options.read_hints)
        return dataclasses.replace(options, best_by=choose_metric(options.best_by, METRICS, options.metric)), findings

    def wanted(self, options: NmtOptions) -> dict[str, str]:
        return {options.src or "source": TEXT, options.tgt or "target": TEXT}

    def check_models(self, options: NmtOptions, given: Collection[str]) -> None:
        if model := saved_model(options.model):
            light = dataclasses.replace(
                options, model=model, data=Source(options.data.name), eval=None, test=None, **NO_FUNCTIONS
            )
            helper_process.call("nbtrain.engines.nmt_compress.model:try_pretrained", light)

    def settled_by_model(self, options: Mapping[str, Any]) -> tuple[str, ...]:
        return ("revision", *FROM_SCRATCH)

    def stages(self, options: NmtOptions) -> list[Stage]:
        recovering = {name for name in declared(NmtOptions) if name.startswith("recovery")}
        trains = not options.embeddings
        base, variant, compare = _OF_TRANSLATOR if trains else _OF_VECTORS
        read = prepare if trains else None
        stages = [Stage("base", base, _COMPARING | recovering, ("base",), parallel=trains, read=read)]
        for name in options.compress or ():
            recipe = Recipe.parse(name)
            recovers = trains and recipe.recovers
            ignores = _COMPARING if recovers else _COMPARING | recovering
            stages.append(
                Stage(
                    variant_folder(name),
                    variant,
                    ignores,
                    (name,),
                    parallel=recovers,
                    answers=False,
                    after=("base",),
                )
            )
        every = tuple(stage.name for stage in stages)
        chosen = ("smallest",) if trains else ()
        return [
            *stages,
            Stage("compare", compare, variants=chosen, parallel=False, answers=False, after=every),
        ]

    def model_metrics(self, stage: Path, metrics: Metrics, run_metrics: Metrics) -> Metrics:
        """A run's metrics are the base's, so a variant's come from its row."""
        if stage.name == "compare":
            stage, metrics = stage.with_name(variant_folder(str(run_metrics["smallest"]))), {}
        own, table = read_json(stage / ROW), read_json(stage.with_name("compare") / TABLE, [])
        compared: Metrics = next((row for row in table if row["variant"] == own["variant"]), {})
        side = "test_" if "test_bleu" in run_metrics else ""
        return (
            {name: own.get(name) for name in (("bleu", "chrf") if "bleu" in own else ("reconstruction_error",))}
            | {side + name: compared[name] for name in ("bleu", "bleu_low", "bleu_high", "chrf") if name in compared}
            | metrics
        )

    def predictor(self, model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
        if export_format(Path(model)) == "ctranslate2":
            from nbtrain.engines.nmt_compress.ctranslate2 import ConvertedPredictor

            return ConvertedPredictor(Path(model), settings)
        if export_format(Path(model)) == "vectors" or "words" in (read_notes(Path(model), self.name) or {}):
            from nbtrain.engines.nmt_compress.vectors.predict import VectorPredictor

            return VectorPredictor(Path(model), settings)
        from nbtrain.engines.nmt_compress.predict import TranslationPredictor

        return TranslationPredictor(model, device, settings)

    def labelled(self, value: Any) -> Any:
        return declared(NmtOptions)["test"].convert(value)


ENGINE = NmtCompress()
