"""Measure a variant as it is on disk."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from nbtrain.core.files import digest, read_json, write_json
from nbtrain.engines.nmt_compress.compress import compact
from nbtrain.engines.nmt_compress.compress.storage import weight_bytes
from nbtrain.engines.nmt_compress.data import sides
from nbtrain.engines.nmt_compress.metrics import Scorer
from nbtrain.engines.nmt_compress.options import ROW
from nbtrain.engines.nmt_compress.translator import Translator
from nbtrain.engines.nmt_compress.views import Views
from nbtrain.training.checkpoints import variant_folder
from nbtrain.training.context import Context
from nbtrain.training.results import save_evaluation


def content_of(folder: Path) -> list[str]:
    hashes = []
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashes


def translated(folder: Path, sources: Sequence[str], device: torch.device, context: Context) -> list[str]:
    """Return the translations, which are cached by the files' content so that a new variant costs only its own."""
    cached = context.cache / "translations" / digest([content_of(folder), list(sources)])
    if not cached.exists():
        cached.parent.mkdir(exist_ok=True)
        write_json(cached, Translator.load(str(folder), device).translate(sources), indent=None)
    translations: list[str] = read_json(cached)
    return translations


def finish_variant(
    name: str, held: pd.DataFrame, device: torch.device, context: Context, views_at: int | None = None, **extra: Any
) -> tuple[dict[str, Any], list[str]]:
    """Write the stage's predictions and its row of `run.variants`. Returns that row, and the translations."""
    context.report.progress("Scoring the saved file")
    folder = context.folder / "models" / variant_folder(name)
    sources, references = sides(held)
    translations, scorer = translated(folder, sources, device, context), Scorer(references)
    save_evaluation(scorer.evaluation(held, translations), context.folder)
    translator = Translator.load(str(folder), device)
    if views_at is not None:
        ids = translator.encode(sources), translator.encode(translations, target=True)
        Views(held, context).translations(views_at, translator, *ids, translations)
    tables = tuple(f"{layer}." for layers in compact.vocabulary_tables(translator.model).values() for layer in layers)
    row = {"variant": name, "bytes": weight_bytes(folder), **scorer.scores(translations)}
    row |= {"embedding_bytes": weight_bytes(folder, tables), "num_beams": translator.spec.num_beams, **extra}
    write_json(context.folder / ROW, row)
    return row, translations
