"""The base stage: the uncompressed translator."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import set_seed

from nbtrain.core.errors import InputError, counted
from nbtrain.core.files import new_folder, write_json
from nbtrain.data import snapshots
from nbtrain.data.findings import histogram
from nbtrain.data.split import Split
from nbtrain.engines.nmt_compress import model
from nbtrain.engines.nmt_compress.data import sides
from nbtrain.engines.nmt_compress.measures import finish_variant
from nbtrain.engines.nmt_compress.metrics import MEASURES, Scorer
from nbtrain.engines.nmt_compress.options import METRICS, SIZES, NmtOptions
from nbtrain.engines.nmt_compress.train.objective import AdapterObjective, BaseObjective
from nbtrain.engines.nmt_compress.translator import Translator
from nbtrain.engines.nmt_compress.views import Views
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Measures, Metrics, own_metrics
from nbtrain.training.fit import fit
from nbtrain.training.ranks import join
from nbtrain.training.results import PREDICTIONS, adopt, load_tally, record_split
from nbtrain.training.stage import Judged, judge, resolve
from nbtrain.training.tokens import Rows, Subset, cached_tokens, texts_key, tokenizer_key
from nbtrain.training.verdict import Baseline, Headline

TRAIN_ROWS, HANDOVER = "train_rows.parquet", "handover.json"
"""What the base stage leaves for the variants."""

_CHUNK_ROWS = 20_000
_USUAL_STEPS, _MOST_EPOCHS = 6000, 40


def training_rows(
    translator: Translator, train: pd.DataFrame, options: NmtOptions, context: Context
) -> tuple[Rows, Rows]:
    """Return the sources and targets as ids, without the pairs that are too long."""

    def encode(side: int) -> Iterator[dict[str, Any]]:
        for start in range(0, len(train), _CHUNK_ROWS):
            context.report.progress(
                "Splitting into pieces", done=side * len(train) + start, total=2 * len(train), unit="sentences"
            )
            texts = train.iloc[start : start + _CHUNK_ROWS, side].tolist()
            yield {"input_ids": translator.encode(texts, target=side == 1)}

    key = [tokenizer_key(translator.tokenizer), translator.spec.prefix, texts_key([train.iloc[:, :2]])]
    key += filter(None, [translator.spec.src_mark, translator.spec.tgt_mark])
    sources, targets = (cached_tokens(context.cache, [key, side], lambda side=side: encode(side)) for side in (0, 1))  # type: ignore[misc]
    longest = np.maximum(sources.lengths, targets.lengths)
    kept = np.flatnonzero(longest <= min(options.max_length, translator.most_pieces))
    if not len(kept):
        raise InputError(
            f"Every pair has over {options.max_length} pieces on a side. Split the texts into sentences, "
            f"or give --max-length {min(int(np.median(longest)) * 2, 512)}."
        )
    return Subset(sources, kept), Subset(targets, kept)


def train_base(options: NmtOptions, split: Split, context: Context) -> Metrics:
    device = join(context)
    if not options.model:
        options = dataclasses.replace(options, size=options.size or model.default_size(len(split.train), device))
    translator = _starting_point(options, split, context)
    translator.model.to(device)
    train = training_rows(translator, split.train, options, context)
    stretch = max(2.0, 1.5 * float(train[1].lengths.sum() / train[0].lengths.sum()))
    translator.spec = dataclasses.replace(translator.spec, num_beams=options.num_beams, stretch=stretch)
    _describe(translator, train, len(split.train), options, context)
    sizes = record_split(context, len(train[0].lengths), split.eval)

    trains = options.trains_base
    options = _with_defaults(options, train, device, context)
    step, places = 0, None
    if trains:
        objective = (AdapterObjective if options.lora else BaseObjective)(
            translator, train, split.eval, options, context
        )
        if last := context.checkpoints.last():
            objective.restore(last.path / "resume")
        best = fit(objective, options, context, device).best
        step, places = getattr(context.checkpoints.last(), "step", 0), objective.state.get("places")
    if not context.is_main:
        return {}
    if options.lora:  # Whole, as the variants and their sizes need it.
        with new_folder(context.folder / "models" / "base") as folder:
            Translator.load(str(best.path / "models" / "base")).save(folder)
    elif trains:
        adopt(best, context.folder)
    else:
        with new_folder(context.folder / "models" / "base") as folder:
            translator.save(folder)
        places = Views(split.eval, context).vocabulary(0, translator, train, None)

    snapshots.save(split.train.iloc[:, :2], context.folder / TRAIN_ROWS)
    handover = {"steps": 0 if options.model else step, "lr": options.lr, "batch_tokens": options.batch_tokens}
    write_json(context.folder / HANDOVER, handover | {"places": places}, indent=None)
    row, _ = finish_variant("base", split.eval, device, context, None if trains else 0)
    sources, references = sides(split.eval)
    scorer, predictions = Scorer(references), snapshots.load(context.folder / PREDICTIONS)
    values = {"bleu": row["bleu"], "chrf": row["chrf"], "bleu_signature": scorer.signature}
    values |= own_metrics(options.metric, Evaluation(dict.fromkeys(METRICS, 0.0), predictions))
    before, fault = Metrics(), None
    if options.model and trains:
        context.report.progress("Scoring the model before training")
        untuned = model.pretrained_translator(options)
        untuned = Translator(untuned.model.to(device), untuned.tokenizer, translator.spec)
        translations = untuned.translate(sources)
        before = {"bleu": scorer.bleu(translations), "tally": scorer.tally(translations)}
    # One fluent sentence for every source can score well above copying.
    if (different := predictions["prediction"].nunique()) * 5 <= len(set(references)):
        fault = (
            f"It writes only {counted(different, 'different translation')}, so it does not read its source yet. "
            "Train for longer, or lower --lr."
        )
    result = _Result(sources, scorer, split.units)
    values = judge(result, values, load_tally(context.folder), result.baselines(before), context, fault=fault).metrics
    return values | sizes | ({"loss": best.state["metrics"]["loss"], "best_step": best.step} if trains else {})


@dataclass
class _Result(Judged):
    sources: list[str]
    scorer: Scorer
    units: np.ndarray | None = None

    @property
    def measures(self) -> Measures:
        return MEASURES

    def headlines(self, metrics: Metrics) -> list[Headline]:
        return [Headline("bleu", len(self.sources), "evaluation pair", "BLEU")]

    def baselines(self, before: Metrics) -> list[Baseline]:
        copying = Baseline.of(MEASURES, "bleu", self.scorer.tally(self.sources), "copying the source gives")
        untrained = [dataclasses.replace(Baseline.before("bleu", before), tally=before["tally"])] if before else []
        return [dataclasses.replace(copying, margin=1.0), *untrained]


def _starting_point(options: NmtOptions, split: Split, context: Context) -> Translator:
    """A new model goes through a folder, so that every rank and every resumption has the same pieces."""
    if options.model:
        return model.pretrained_translator(options)
    folder = context.folder / "start"
    if context.is_main and not folder.exists():  # On any other rank, save_pretrained writes nothing.
        context.report.progress("Learning the vocabulary")
        set_seed(options.seed)
        with new_folder(folder) as scratch:
            model.new_translator(split.train, options).save(scratch)
    context.ranks.barrier()
    return Translator.load(str(folder))


def _with_defaults(options: NmtOptions, train: tuple[Rows, Rows], device: torch.device, context: Context) -> NmtOptions:
    lengths = np.maximum(train[0].lengths, train[1].lengths)
    tokens = int(lengths.sum())
    # A small corpus needs small batches, to get enough steps from its epochs.
    batch_tokens = options.batch_tokens or min(max(tokens // 50, 256), 2048 if device.type == "cpu" else 4096)
    per_step = (options.batch_size * lengths.mean() if options.batch_size else batch_tokens) * options.grad_accum
    epochs = min(max(round(_USUAL_STEPS * per_step / tokens), 10), _MOST_EPOCHS)
    # A short run at the full rate ends up ignoring its source.
    seen = per_step * options.max_steps if options.max_steps else tokens * (options.epochs or epochs)
    if options.size:
        lr = float(f"{SIZES[options.size].lr * min(seen / 1e7, 1) ** (1 / 3):.2g}")
    else:
        lr = 1e-3 if options.lora else 2e-4
    chosen = {
        "batch_tokens": None if options.batch_size else batch_tokens,
        "epochs": options.epochs or (None if options.max_steps else epochs),
        "lr": options.lr or lr,
        "size": options.size,
    }
    return resolve(options, context, **chosen)


def _describe(
    translator: Translator, train: tuple[Rows, Rows], pairs: int, options: NmtOptions, context: Context
) -> None:
    report, weights = context.report, sum(weight.numel() for weight in translator.model.parameters())
    context.record_choices({"vocab_size": len(translator.tokenizer), "prefix": translator.spec.prefix or None})
    if translator.spec.tgt_mark:
        report.note(f"The model is told to translate {translator.spec.src_mark} into {translator.spec.tgt_mark}.")
    report.note(f"The model has {weights:,} weights and {len(translator.tokenizer):,} pieces.")
    if lost := pairs - len(train[0].lengths):
        text = (
            f"Left out {counted(lost, 'training pair')} with over {options.max_length} pieces on a side. "
            f"--max-length {min(2 * options.max_length, 512)} would keep more."
        )
        report.warning(text) if lost > pairs / 20 else report.note(text)
    for name, side in zip((translator.spec.src, translator.spec.tgt), train, strict=True):
        report.table(f"Lengths in {name}", histogram(side.lengths, "pieces", "sentences"), style="bars")
