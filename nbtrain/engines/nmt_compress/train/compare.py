"""The last stage: every variant side by side, from its file."""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from nbtrain.core.errors import InputError
from nbtrain.core.files import link_folder, read_json, write_json
from nbtrain.core.text import figure
from nbtrain.data import snapshots
from nbtrain.data.findings import Findings
from nbtrain.data.split import sample_positions
from nbtrain.engines.nmt_compress.ctranslate2 import Converted, convert
from nbtrain.engines.nmt_compress.data import clean_pairs, sides
from nbtrain.engines.nmt_compress.measures import translated
from nbtrain.engines.nmt_compress.metrics import MEASURES, Scorer
from nbtrain.engines.nmt_compress.options import METRICS, ROW, SWAPPED, TABLE, NmtOptions
from nbtrain.engines.nmt_compress.translator import Translator
from nbtrain.training.checkpoints import variant_folder
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics, own_metrics, pairs_of
from nbtrain.training.ranks import torch_device
from nbtrain.training.reporter import plain
from nbtrain.training.results import EVAL_ROWS
from nbtrain.training.verdict import Headline, report_test

_ROUNDS, _BATCH = 3, 32
_IN_TORCH, _IN_CTRANSLATE2 = 128, 512
_FASTER = 1.2
"""A smaller gain is within the noise of timing."""


# The variants take turns, and each keeps its best round, so that a busy moment hurts none in particular.
def speeds(
    folders: dict[str, Path], sources: Sequence[str], scorer: Scorer, device: torch.device, context: Context
) -> dict[str, dict[str, float]]:
    """Return, by variant, the columns of `run.variants` that need a runtime."""

    def in_torch(name: str) -> Callable[[list[str]], list[str]]:
        return partial(Translator.load(str(folders[name]), device).translate, most_rows=_BATCH)

    timed = _timed(list(folders), in_torch, sources, _IN_TORCH, context)
    rows = {name: {"sentences_per_second": speed} for name, speed in timed.items()}
    devices: set[str] = set()
    with tempfile.TemporaryDirectory(dir=context.folder) as scratch:

        def in_ctranslate2(name: str) -> Callable[[list[str]], list[str]]:
            converted = Converted(Path(scratch, name), device.type)
            devices.add(converted.device)
            return converted.translate

        try:
            for name, folder in folders.items():
                context.report.progress("Converting to CTranslate2", force=True)
                convert(Translator.load(str(folder)), Path(scratch, name), "int8")
                rows[name]["ctranslate2_bytes"] = Path(scratch, name, "model.bin").stat().st_size
                rows[name]["ctranslate2_bleu"] = scorer.bleu(in_ctranslate2(name)(list(sources)))
            timed = _timed(list(folders), in_ctranslate2, sources, _IN_CTRANSLATE2, context)
        except InputError as error:
            context.report.warning(f"The variants were not timed in CTranslate2. {error}")
            timed = dict.fromkeys(folders, math.nan)
    if devices - {device.type}:
        context.report.note("CTranslate2 cannot use this GPU, so its speeds are the CPU's. run.logs() has the reason.")
    for name, speed in timed.items():
        rows[name] |= {"ctranslate2_sentences_per_second": speed, "speedup": speed / timed["base"]}
    return rows


def _timed(
    names: list[str],
    load: Callable[[str], Callable[[list[str]], list[str]]],
    sources: Sequence[str],
    most: int,
    context: Context,
) -> dict[str, float]:
    best, texts = dict.fromkeys(names, 0.0), [sources[row] for row in sample_positions(len(sources), most, 0)]
    for done in range(_ROUNDS):
        context.report.progress("Timing the variants", done=done, total=_ROUNDS, unit="rounds", force=True)
        for name in names:
            translate = load(name)
            began = time.perf_counter()
            translate(texts)
            best[name] = max(best[name], len(texts) / (time.perf_counter() - began))
    return best


def compare_variants(options: NmtOptions, context: Context) -> Metrics:
    context.report.progress("Comparing the variants")
    device, names = torch_device(context.device), ["base", *(options.compress or ())]
    stages = {name: context.stage_folder(variant_folder(name)) for name in names}
    folders = {name: stage / "models" / stage.name for name, stage in stages.items()}
    if options.test:
        pairs = clean_pairs(options.test, options.src, options.tgt, options.read_hints, Findings()).frame
    else:
        pairs = snapshots.load(stages["base"] / EVAL_ROWS)
    sources, references = sides(pairs)
    scorer, rows, users = Scorer(references), {}, {}
    timed = speeds(folders, sources, scorer, device, context)
    for done, name in enumerate(names):
        context.report.progress("Scoring the variants", done=done, total=len(names), unit="variants", force=True)
        own, translations = read_json(stages[name] / ROW), translated(folders[name], sources, device, context)
        own = {"num_beams": options.num_beams} | own
        row = {
            "variant": name,
            "bytes": own["bytes"],
            **scorer.scores(translations),
            **timed[name],
        }
        # Every variant gets the same resamples. Too few pairs have none.
        row["bleu_low"], row["bleu_high"] = MEASURES["bleu"].interval(scorer.tally(translations)) or (row["bleu"],) * 2
        if name == "base" and not options.test:  # Its own interval also allows for having chosen the checkpoint.
            judged = read_json(stages[name] / "done.json", {}).get("metrics", {})
            row |= {end: judged[end] for end in ("bleu_low", "bleu_high") if end in judged}
        users[name] = own_metrics(
            options.metric, Evaluation(dict.fromkeys(METRICS, 0.0), pairs_of(references, translations))
        )
        row |= users[name]
        swapped = stages[name] / SWAPPED
        row["bleu_before_recovery"] = (
            scorer.bleu(translated(swapped, sources, device, context)) if swapped.exists() else row["bleu"]
        )
        rows[name] = row | {"eval_bleu": own["bleu"]} | {key: value for key, value in own.items() if key not in row}

    good_enough = [
        name for name in names if rows[name]["eval_bleu"] >= rows["base"]["eval_bleu"] - options.max_bleu_drop
    ]
    smallest = min(good_enough, key=lambda name: rows[name]["bytes"])
    link_folder(folders[smallest], context.folder / "models" / "smallest")
    write_json(context.folder / TABLE, plain(list(rows.values())))
    if options.test:
        report_test(context.report, rows["base"], [Headline("bleu", len(sources), "pair", "BLEU")])
    if len(names) > 1:
        _report(rows, good_enough, smallest, options, context)
    reported = ("bleu", "chrf", "bleu_low", "bleu_high", *users["base"])
    tested = {f"test_{name}": rows["base"][name] for name in reported} | {"test_rows": len(sources)}
    return {
        "smallest": smallest,
        "smallest_bytes": rows[smallest]["bytes"],
        "smallest_bleu": rows[smallest]["eval_bleu"],
    } | (tested if options.test else {})


def _report(
    rows: dict[str, dict[str, Any]], good_enough: list[str], smallest: str, options: NmtOptions, context: Context
) -> None:
    report, base, side = context.report, rows["base"], "test" if options.test else "evaluation"
    table = pd.DataFrame(rows.values())
    speed = "ctranslate2_sentences_per_second"
    chart = table[["variant", "bytes", "bleu", "bleu_low", "bleu_high", speed]]
    chart = chart.rename(columns={"bleu": "BLEU", speed: "sentences a second in CTranslate2"})
    report.table(f"Size and speed against {side} BLEU, with 95% intervals", chart, style="tradeoff", tab="metrics")
    shown = {
        "variant": table["variant"],
        "bytes": table["bytes"],
        "smaller by": [f"{base['bytes'] / size:.1f}×" for size in table["bytes"]],
        "BLEU": table["bleu"],
        "before recovery": table["bleu_before_recovery"],
        "chrF": table["chrf"],
        "beams": table["num_beams"],
        "sentences/s in CTranslate2": table[speed].round(),
        "faster by": [f"{gain:.1f}×" if gain > 0 else "" for gain in table["speedup"]],
    }
    report.table(f"Variants, on the {side} pairs", pd.DataFrame(shown), tab="metrics")
    drop = f"{options.max_bleu_drop:g} BLEU of the base"
    if smallest == "base":
        text = f"No smaller variant stays within {drop}. Try milder ones, or more --recovery-steps."
    else:
        chosen = rows[smallest]
        text = (
            f"The smallest within {drop} is {smallest}: {base['bytes'] / chosen['bytes']:.1f}× smaller, "
            f"with {side} BLEU {figure(chosen['bleu'])} against {figure(base['bleu'])}."
        )
    fastest = max(good_enough, key=lambda name: rows[name]["speedup"])
    if rows[fastest]["speedup"] > _FASTER:
        text += f" The fastest is {fastest}: {rows[fastest]['speedup']:.1f}× the base's speed, both in CTranslate2."
    elif not any("distill" in name for name in rows):
        text += ' None is faster. For speed, add distill:1 to --compress, and export with format="ctranslate2".'
    report.verdict(text, good=smallest != "base")
