"""The stages of --embeddings, which compresses a matrix with no model around it."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.files import new_folder, read_json, write_json
from nbtrain.core.text import figure
from nbtrain.data.split import sample_positions
from nbtrain.engines.nmt_compress.compress.codes import learn_codes, relative_error
from nbtrain.engines.nmt_compress.compress.storage import weight_bytes
from nbtrain.engines.nmt_compress.options import ROW, TABLE, NmtOptions, Recipe
from nbtrain.engines.nmt_compress.vectors.predict import VectorPredictor, save_vectors
from nbtrain.engines.nmt_compress.vectors.readers import read_vectors
from nbtrain.engines.nmt_compress.views import MOST_WORDS, neighbours, report_word_map
from nbtrain.training.checkpoints import variant_folder
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Metrics
from nbtrain.training.ranks import torch_device

_PLACES = "places.json"
_QUERIES, _NEIGHBOURS = 500, 10


def base(options: NmtOptions, context: Context) -> Metrics:
    context.report.progress("Reading the vectors")
    vectors = read_vectors(options.data.paths[0], options.encoding)
    with new_folder(context.folder / "models" / "base") as folder:
        save_vectors(folder, vectors.words, torch.from_numpy(vectors.matrix), Recipe())
    write_json(context.folder / _PLACES, _finish("base", 0, context, None))
    return {"words": len(vectors.words), "width": vectors.matrix.shape[1]}


def variant(options: NmtOptions, context: Context) -> Metrics:
    recipe, base_stage = Recipe.parse(context.folder.name), context.stage_folder("base")
    original, rounds = VectorPredictor(base_stage / "models" / "base", {}), [0]

    def on_round(done: int, total: int, error: float) -> None:
        rounds.append(done)
        context.report.progress("Learning the codes", done=done, total=total, unit="rounds")
        context.report.metrics(done, {"reconstruction_error": error})

    table = original.table.to(torch_device(context.device))
    content = learn_codes(table, recipe.codes, options.seed, on_round=on_round) if recipe.codes else table
    with new_folder(context.folder / "models" / context.folder.name) as folder:
        save_vectors(folder, original.words, content, recipe)
    _finish(recipe.name, rounds[-1], context, read_json(base_stage / _PLACES))
    return {}


def _finish(name: str, step: int, context: Context, previous: Any) -> Any:
    """Measure the saved file against the base, and draw its first words, which such files have commonest first."""
    context.report.progress("Measuring the saved file")
    folder = context.folder / "models" / variant_folder(name)
    saved, original = (
        VectorPredictor(folder, {}),
        VectorPredictor(context.stage_folder("base") / "models" / "base", {}).table,
    )
    rows = torch.from_numpy(sample_positions(len(original), _QUERIES, 0))
    before, after = (neighbours(table[rows], table, rows, _NEIGHBOURS) for table in (original, saved.table))
    row = {
        "variant": name,
        "bytes": weight_bytes(folder),
        "reconstruction_error": relative_error(original, saved.table),
        "mean_distance": float((original - saved.table).norm(dim=1).mean()),
        "neighbours_kept": float((before[:, :, None] == after[:, None]).any(2).float().mean()),
    }
    write_json(context.folder / ROW, row)
    words = saved.words[:MOST_WORDS]
    codes = saved.coded.codes[:MOST_WORDS] if saved.coded else None
    colours = {"values": np.arange(len(words)), "meaning": "row"}
    return report_word_map(context.report, step, words, saved.table[:MOST_WORDS], codes, previous, colours)


def compare(options: NmtOptions, context: Context) -> Metrics:
    rows = [read_json(context.stage_folder(variant_folder(name)) / ROW) for name in ("base", *(options.compress or ()))]
    write_json(context.folder / TABLE, rows)
    table, least = pd.DataFrame(rows), min(rows, key=lambda row: row["bytes"])
    context.report.table("Variants", table, tab="metrics")
    chart = table[["variant", "bytes", "neighbours_kept"]]
    context.report.table(
        f"Bytes against the share of {_NEIGHBOURS} nearest neighbours kept", chart, style="tradeoff", tab="metrics"
    )
    context.report.verdict(
        f"{least['variant']} is {rows[0]['bytes'] / least['bytes']:.1f}× smaller than float32, and keeps "
        f"{figure(least['neighbours_kept'])} of each word's {_NEIGHBOURS} nearest neighbours.",
        good=least is not rows[0],
    )
    return {}
