"""Each variant's speed, in PyTorch as it is stored and in CTranslate2 as it would be shipped.

The variants take turns, and each keeps its best round, so that a busy moment hurts none in particular.
"""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from nbtrain.core.errors import InputError
from nbtrain.data.split import sample_positions
from nbtrain.engines.nmt_compress.metrics import Scorer
from nbtrain.engines.nmt_compress.model.ctranslate import Converted, convert
from nbtrain.engines.nmt_compress.model.translator import Translator
from nbtrain.training.context import Context

_ROUNDS, _BATCH = 3, 32
_IN_TORCH, _IN_CTRANSLATE2 = 128, 512


def speeds(
    folders: dict[str, Path], sources: Sequence[str], scorer: Scorer, device: torch.device, context: Context
) -> dict[str, dict[str, float]]:
    """By variant, the columns of `run.variants` that need a runtime."""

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
