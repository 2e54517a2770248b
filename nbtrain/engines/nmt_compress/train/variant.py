"""A variant's stage: trim, cut the decoder, swap in codes, train while pruning and rounding, and store."""

import dataclasses
import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.errors import InputError
from nbtrain.core.files import digest, new_folder, read_json, write_json
from nbtrain.data import snapshots
from nbtrain.engines.nmt_compress.compress import compact, storage
from nbtrain.engines.nmt_compress.compress.codes import CodedEmbedding, learn_codes, pack_codes, relative_error
from nbtrain.engines.nmt_compress.compress.compact import keep_decoder_layers, keep_rows
from nbtrain.engines.nmt_compress.compress.storage import Tensors, kept_mask, rounded_to_four_bits
from nbtrain.engines.nmt_compress.compress.trimming import trimmed
from nbtrain.engines.nmt_compress.ctranslate2 import Converted, convert
from nbtrain.engines.nmt_compress.data import sides
from nbtrain.engines.nmt_compress.measures import content_of, finish_variant
from nbtrain.engines.nmt_compress.metrics import Scorer
from nbtrain.engines.nmt_compress.options import ENGINE_NAME, SWAPPED, NmtOptions, Recipe
from nbtrain.engines.nmt_compress.train.base import HANDOVER, TRAIN_ROWS, training_rows
from nbtrain.engines.nmt_compress.train.objective import TranslationObjective
from nbtrain.engines.nmt_compress.translator import Translator
from nbtrain.engines.nmt_compress.views import Views, piece_counts
from nbtrain.models.folders import write_notes
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Metrics
from nbtrain.training.fit import fit
from nbtrain.training.ranks import join
from nbtrain.training.results import EVAL_ROWS, PREDICTIONS, adopt, record_split
from nbtrain.training.tokens import Rows, texts_key

_TAUGHT_ROWS = 4096
_BLEU_FOR_A_BEAM = 0.3
_MASK_STEPS, _PRUNING_SHARE = 10, 0.5
_EXACT = "exact/"
_STEPS_OF_PRETRAINED, _CHUNK_ROWS = 2000, 20_000


def taught_pairs(
    base: Path, pairs: pd.DataFrame, most_pieces: int, device: torch.device, context: Context
) -> pd.DataFrame:
    """Return each distinct source with the base's translation.

    Chunks are cached, for other students and for resuming.
    """
    teacher = Translator.load(str(base), device)
    distinct = list(dict.fromkeys(sides(pairs)[0]))
    sources = [text for text, ids in zip(distinct, teacher.encode(distinct), strict=True) if len(ids) <= most_pieces]
    folder = context.cache / "translations" / digest([content_of(base), texts_key([pd.DataFrame({"0": sources})])])
    folder.mkdir(parents=True, exist_ok=True)
    chunks = {
        folder / str(start): sources[start : start + _TAUGHT_ROWS] for start in range(0, len(sources), _TAUGHT_ROWS)
    }
    mine = [path for path in list(chunks)[context.rank :: context.world_size] if not path.exists()]
    translate = _fastest(teacher, device) if mine else teacher.translate
    for done, path in zip(count(len(chunks) - len(mine)), mine):
        context.report.progress(
            "Translating for the student", done=done * _TAUGHT_ROWS, total=len(sources), unit="sentences"
        )
        write_json(path, translate(chunks[path]), indent=None)
    context.ranks.barrier()
    translations = [text for path in chunks for text in read_json(path)]
    return pd.DataFrame(zip(sources, translations, strict=True), columns=pairs.columns[:2])


def _fastest(teacher: Translator, device: torch.device) -> Callable[..., list[str]]:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            convert(teacher, Path(scratch), "float32")
            converted = Converted(Path(scratch), device.type)
        except InputError:
            return teacher.translate
    return converted.translate if converted.device == device.type else teacher.translate


def choose_beams(student: Path, held: pd.DataFrame, most: int, device: torch.device) -> None:
    """A student has learned what a beam search finds, so it often needs fewer beams. Its folder gets that number."""
    translator, (sources, references) = Translator.load(str(student), device), sides(held)
    scorer = Scorer(references)
    scores = {
        beams: scorer.bleu(translator.translate(sources, num_beams=beams)) for beams in sorted({1, min(2, most), most})
    }
    beams = next(beams for beams, score in scores.items() if score >= scores[most] - _BLEU_FOR_A_BEAM)
    write_notes(student, ENGINE_NAME, dataclasses.asdict(dataclasses.replace(translator.spec, num_beams=beams)))
    write_json(student / "generation_config.json", read_json(student / "generation_config.json") | {"num_beams": beams})


class RecoveryObjective(TranslationObjective):
    """Every evaluation is of the variant as it would be stored, at its final sparsity, so any may be the best.

    Under int4 the model trains with rounded weights, and each update is added to exact ones beside them. That is the
    straight-through estimator.
    """

    shows_map = False

    def __init__(self, recipe: Recipe, original_table: torch.Tensor, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._recipe, self._original_table = recipe, original_table
        self._pruned = compact.prunable(self.trained.model) if recipe.prune else {}
        self._masks: Tensors = {}
        self._rounded = compact.matrices(self.trained.model) if recipe.int4 else {}
        self._exact = {name: weight.detach().clone() for name, weight in self._rounded.items()}
        self._round()
        if recipe.distill and recipe.codes:
            # A word sums one vector from each book, so at the full rate a student's long training would scramble it.
            books = [part.books for part in self.trained.model.modules() if isinstance(part, CodedEmbedding)]
            self.lr_groups = ((books, recipe.codes[0] ** -0.5),)

    @torch.no_grad()
    def _round(self) -> None:
        self._before_update = {name: rounded_to_four_bits(exact) for name, exact in self._exact.items()}
        for name, weight in self._rounded.items():
            weight.copy_(self._before_update[name])

    def _stored(self) -> Tensors:
        return compact.compress(self.trained.model, self._recipe, self._exact)

    def derive(self, step: int) -> None:
        compact.restore(self.evaluated.model, self._stored(), self._recipe)

    @torch.no_grad()
    def after_step(self, step: int, total: int) -> None:
        """Sparsity rises on the cubic schedule through the first half, and the second half mends the damage."""
        for name, weight in self._rounded.items():
            self._exact[name] += weight - self._before_update[name]
        pruned = {name: self._exact.get(name, weight) for name, weight in self._pruned.items()}
        end = max(int(_PRUNING_SHARE * total), 1)
        if not self._masks or step == end or (step < end and step % _MASK_STEPS == 0):
            sparsity = self._recipe.prune * (1 - (1 - min(step / end, 1)) ** 3)
            self._masks = {name: kept_mask(weight, sparsity) for name, weight in pruned.items()}
        for name, weight in pruned.items():
            weight.mul_(self._masks[name].to(weight.device))
        self._round()

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        values = {"sparsity": sparsity_of(self.trained)} if self._recipe.prune else {}
        if self._recipe.codes:
            table = compact.input_table(self.trained.model).weight
            values["reconstruction_error"] = relative_error(self._original_table.to(table.device), table)
        return values

    def save(self, models: Path, weights: dict[str, Any] | None) -> None:
        self.trained.save(models / self.context.folder.name, self._stored())

    def resume_state(self) -> Tensors:
        return super().resume_state() | {_EXACT + name: exact.cpu() for name, exact in self._exact.items()}

    def restore(self, folder: Path) -> Tensors:
        saved = super().restore(folder)
        self._exact = {name: saved[_EXACT + name].to(exact.device) for name, exact in self._exact.items()}
        self._round()
        self._masks = {name: self._exact.get(name, weight) != 0 for name, weight in self._pruned.items()}
        return saved


def sparsity_of(translator: Translator) -> float:
    matrices = compact.prunable(translator.model).values()
    return 1 - sum(int(weight.count_nonzero()) for weight in matrices) / sum(weight.numel() for weight in matrices)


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
    """Trim the vocabulary to the training pairs alone, so that the evaluation shows what new text loses."""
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
