"""Sequence-level distillation (arXiv 1606.07947): a student learns the base's own translations."""

import dataclasses
import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path

import pandas as pd
import torch

from nbtrain.core.errors import InputError
from nbtrain.core.files import digest, read_json, write_json
from nbtrain.engines.nmt_compress.data import sides
from nbtrain.engines.nmt_compress.files import ENGINE_NAME
from nbtrain.engines.nmt_compress.measuring import content_of
from nbtrain.engines.nmt_compress.metrics import Scorer
from nbtrain.engines.nmt_compress.model.ctranslate import Converted, convert
from nbtrain.engines.nmt_compress.model.translator import Translator
from nbtrain.models.folders import write_notes
from nbtrain.training.context import Context
from nbtrain.training.tokens import texts_key

_TAUGHT_ROWS = 4096
_BLEU_FOR_A_BEAM = 0.3


def taught_pairs(
    base: Path, pairs: pd.DataFrame, most_pieces: int, device: torch.device, context: Context
) -> pd.DataFrame:
    """Each distinct source with the base's translation. Chunks are cached, for other students and for resuming."""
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
