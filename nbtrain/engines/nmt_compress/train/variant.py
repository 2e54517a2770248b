"""A variant's stage: trim, cut the decoder, swap in codes, train while pruning and rounding, and store."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.errors import InputError
from nbtrain.core.files import new_folder, read_json
from nbtrain.data import snapshots
from nbtrain.engines.nmt_compress.data import sides
from nbtrain.engines.nmt_compress.files import SWAPPED
from nbtrain.engines.nmt_compress.measuring import finish_variant
from nbtrain.engines.nmt_compress.model import compact, storage
from nbtrain.engines.nmt_compress.model.codes import learn_codes, pack_codes, relative_error
from nbtrain.engines.nmt_compress.model.shrinking import keep_decoder_layers, keep_rows
from nbtrain.engines.nmt_compress.model.translator import Translator
from nbtrain.engines.nmt_compress.model.trimming import trimmed
from nbtrain.engines.nmt_compress.options import NmtOptions
from nbtrain.engines.nmt_compress.recipes import Recipe
from nbtrain.engines.nmt_compress.train.base import HANDOVER, TRAIN_ROWS, training_rows
from nbtrain.engines.nmt_compress.train.distilling import choose_beams, taught_pairs
from nbtrain.engines.nmt_compress.train.recovery import RecoveryObjective, sparsity_of
from nbtrain.engines.nmt_compress.views import Views, piece_counts
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Metrics
from nbtrain.training.fit import fit
from nbtrain.training.ranks import join
from nbtrain.training.results import EVAL_ROWS, PREDICTIONS, adopt, record_split
from nbtrain.training.tokens import Rows

_STEPS_OF_PRETRAINED, _CHUNK_ROWS = 2000, 20_000


def make_variant(options: NmtOptions, context: Context) -> Metrics:
    context.report.progress("Loading the model")
    device, recipe, base = join(context), Recipe.parse(context.folder.name), context.stage_folder("base")
    handover, held = read_json(base / HANDOVER), snapshots.load(base / EVAL_ROWS)
    translator = Translator.load(str(base / "models" / "base"), device, _dropout(base / "models" / "base", recipe))
    translator.spec = dataclasses.replace(translator.spec, recipe=recipe.name)
    pairs = taught = snapshots.load(base / TRAIN_ROWS)
    if recipe.distill:
        taught = taught_pairs(
            base / "models" / "base", pairs, min(options.max_length, translator.most_pieces), device, context
        )
        keep_decoder_layers(translator.model, recipe.distill)
    if recipe.trim:
        _trim(translator, [pairs, taught][: 1 + bool(recipe.distill)], context)
    try:
        train = training_rows(translator, taught, options, context)
    except InputError:
        if not recipe.distill:
            raise
        raise InputError(
            f"Each of the base's translations runs past {options.max_length} pieces, so a student can learn nothing "
            "from them. Train the base for longer, or lower --lr."
        ) from None
    record_split(context, len(train[0].lengths), held, from_data=False)
    original = compact.input_table(translator.model).weight.detach().clone()
    if recipe.codes:
        _swap_in_codes(translator, recipe.codes, train, options.seed, context)

    options = _recovery_options(options, recipe, handover)
    result, step = context.folder / "models" / context.folder.name, 0
    if context.is_main and not context.checkpoints.last():
        with new_folder(context.folder / SWAPPED if options.max_steps else result) as folder:
            translator.save(folder, compact.compress(translator.model, recipe))
    if options.max_steps:
        objective = RecoveryObjective(recipe, original, translator, train, held, options, context)
        if last := context.checkpoints.last():
            objective.restore(last.path / "resume")
        best = fit(objective, options, context, device).best
        step = best.step
        if context.is_main:
            adopt(best, context.folder)
    if not context.is_main:
        return {}

    if recipe.distill:
        context.report.progress("Choosing the number of beams")
        choose_beams(result, held, options.num_beams, device)
    saved, views = Translator.load(str(result)), Views(held, context)
    with torch.no_grad():
        error = relative_error(original.cpu(), compact.input_table(saved.model).weight)
    extra = {"sparsity": sparsity_of(saved) if recipe.prune else 0.0, "reconstruction_error": error}
    _, translations = finish_variant(recipe.name, held, device, context, None, **extra)
    with context.report.view("Samples"):
        views.changes(step, recipe.name, snapshots.load(base / PREDICTIONS)["prediction"].tolist(), translations)
    if recipe.codes:
        with context.report.view("Embeddings"):
            views.vocabulary(step, saved, train, None if recipe.distill else handover["places"])
    return {}


def _dropout(base: Path, recipe: Recipe) -> float | None:
    """A student has fewer weights and plainer targets to overfit, and the base's dropout would hold it back."""
    if not recipe.distill:
        return None
    config = read_json(base / "config.json")
    return float(config.get("dropout", config.get("dropout_rate", 0.0))) * min(1 - recipe.prune, 0.5)


def _trim(translator: Translator, frames: list[pd.DataFrame], context: Context) -> None:
    """To the training pairs alone, so that the evaluation shows what new text loses."""
    context.report.progress("Trimming the vocabulary")
    used: set[int] = set()
    for part in (frame[start : start + _CHUNK_ROWS] for frame in frames for start in range(0, len(frame), _CHUNK_ROWS)):
        sources, targets = sides(part)
        used.update(*translator.encode(sources), *translator.encode(targets, target=True))
    rows = compact.input_table(translator.model).num_embeddings
    translator.tokenizer, kept = trimmed(translator.tokenizer, used, rows)
    keep_rows(translator.model, kept)
    context.report.note(f"trim keeps {len(kept):,} of {rows:,} pieces.")


def _swap_in_codes(
    translator: Translator, shape: tuple[int, int], train: tuple[Rows, Rows], seed: int, context: Context
) -> None:
    """They go through a folder, so that every rank and every resumption has the same ones."""
    folder, tables = context.folder / "codes", compact.vocabulary_tables(translator.model)
    if context.is_main and not folder.exists():
        with new_folder(folder) as scratch:
            weights = {name: translator.model.get_submodule(name).weight for name in tables}
            _learn(scratch, weights, shape, train, seed, context)
    context.ranks.barrier()
    stored, device = storage.read(folder)[0], translator.model.device
    compact.install_codes(
        translator.model, {name: (stored[f"{name}.packed"], stored[f"{name}.books"]) for name in tables}
    )
    translator.model.to(device)


def _learn(
    folder: Path, tables: storage.Tensors, shape: tuple[int, int], train: tuple[Rows, Rows], seed: int, context: Context
) -> None:
    def on_round(done: int, total: int, error: float) -> None:
        context.report.progress("Learning the codes", done=done, total=total, unit="rounds")

    stored: storage.Tensors = {}
    for name, table in tables.items():
        # Common pieces are kept closer, but not so much that rare ones are lost.
        counts = sum(piece_counts(side, len(table)) for side in train)
        weights = torch.from_numpy(np.sqrt(counts + 1.0)).to(table)
        coded = learn_codes(table.detach(), shape, seed, weights, on_round)
        stored |= {f"{name}.packed": pack_codes(coded.codes, shape[1]), f"{name}.books": coded.books.cpu().contiguous()}
    storage.write(folder, stored, {})


def _recovery_options(options: NmtOptions, recipe: Recipe, base: dict[str, Any]) -> NmtOptions:
    share = 1.0 if recipe.distill else 0.3 if recipe.prune else 0.1
    is_long = bool(recipe.distill or recipe.prune)
    steps = options.recovery_steps
    if steps is None:
        steps = max(round(share * (base["steps"] or options.max_steps or _STEPS_OF_PRETRAINED)), 1)
    return dataclasses.replace(
        options,
        max_steps=steps if recipe.recovers else 0,
        epochs=None,
        max_time=None,  # Recovery is sized by the steps that the base took, and pruning must finish its schedule.
        patience=0,
        eval_every=options.eval_every or max(-(-steps // (4 if is_long else 2)), 1),
        lr=options.recovery_lr or base["lr"] * (0.6 if is_long else 0.3) * (0.2 if options.lora else 1),
        batch_tokens=options.batch_tokens or base["batch_tokens"] or 2048,
        warmup=0.05,
        schedule="linear",
    )
