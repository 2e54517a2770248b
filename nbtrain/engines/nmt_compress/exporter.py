"""How a translator or a matrix of vectors is handed over: its formats, its check, and the code that uses it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.core.option_types import Choice
from nbtrain.data.findings import Findings
from nbtrain.data.parallel import sentence_chunks
from nbtrain.data.sources import Source
from nbtrain.engines.exporter import CHECKED_ROWS, CHUNK_ROWS, Call, Chunk, Exporter, Trial, as_source, sampled
from nbtrain.engines.nmt_compress.data import clean_pairs, sides
from nbtrain.engines.nmt_compress.files import ENGINE_NAME, FORMATS, VECTOR_FORMATS, export_format
from nbtrain.engines.nmt_compress.usage import usage_of
from nbtrain.models.exports.choices import DTYPES, dtype_name
from nbtrain.models.exports.snippets import Usage

_QUANTIZATIONS = ("int8", "float32", "float16", "bfloat16", "int16", "int8_float32", "int8_float16", "int8_bfloat16")
_SENTENCES = 16


class NmtExporter(Exporter):
    engine = ENGINE_NAME

    @property
    def _is_matrix(self) -> bool:
        return "words" in self.notes or export_format(Path(self.model)) == "vectors"

    @staticmethod
    def menu(options: Mapping[str, Any]) -> dict[str, Mapping[str, tuple[str, ...]]]:
        vectors: dict[str, Mapping[str, tuple[str, ...]]] = {format: {} for format in ("compact", *VECTOR_FORMATS)}
        models: dict[str, Mapping[str, tuple[str, ...]]] = {
            "transformers": {"dtype": DTYPES},
            "ctranslate2": {"dtype": (), "quantization": _QUANTIZATIONS[:4]},
        }
        return vectors if options.get("embeddings") else models | vectors

    def choose(self, format: str | None = None, dtype: Any = None, quantization: str | None = None) -> dict[str, Any]:
        if export_format(Path(self.model)) == "ctranslate2":
            raise InputError("A CTranslate2 export cannot be converted. Export the run, or its compact export.")
        usual = "transformers" if not self._is_matrix and self.notes.get("recipe", "base") == "base" else "compact"
        known = ("compact", *VECTOR_FORMATS) if self._is_matrix else FORMATS
        choice = {"format": _checked("format", format or usual, known)}
        if choice["format"] == "transformers":
            choice["dtype"] = _checked("dtype", dtype_name(dtype) or DTYPES[0], DTYPES)
        elif choice["format"] == "ctranslate2":
            choice["quantization"] = _checked(
                "quantization", quantization or dtype_name(dtype) or "int8", _QUANTIZATIONS
            )
        elif dtype:
            raise InputError(f"The format {choice['format']} has no dtype. Leave it out.")
        return choice

    def read(self, source: Source) -> pd.DataFrame:
        return clean_pairs(source, self.notes["src"], self.notes["tgt"], self.hints, Findings()).frame

    def trial(self, rows: pd.DataFrame, most: int | None, format: str) -> Trial:
        if self._is_matrix or format in VECTOR_FORMATS:
            return Trial(list(range(most or CHECKED_ROWS)), None)
        if rows.empty:
            return Trial([], None)
        rows = sampled(rows, most or _SENTENCES)
        return Trial(list(sides(rows)[0]), rows)

    def ask(self, call: Call, inputs: list[Any], decoding: Mapping[str, Any], format: str) -> list[Any]:
        if self._is_matrix or format in VECTOR_FORMATS:
            return list(call("vectors_at", inputs))
        return list(call("predict", as_source(pd.DataFrame({"0": inputs})))["prediction"])

    def usage(self, export: Path, format: str) -> Usage:
        return usage_of(export, format, self.notes)

    def chunks(self, source: Source) -> Iterator[Chunk]:
        for chunk in sentence_chunks(source, self.notes.get("src", "word"), self.hints, CHUNK_ROWS):
            yield chunk, Source(source.name, frame=chunk)


def _checked(keyword: str, value: Any, known: tuple[str, ...]) -> str:
    try:
        return Choice(*known).convert(value)
    except ValueError as error:
        raise InputError(f"{keyword} {error}") from None


EXPORTER = NmtExporter
