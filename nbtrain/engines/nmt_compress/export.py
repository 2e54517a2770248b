"""How a translator or a matrix of vectors is handed over: its formats, its check, and the code that uses it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.core.options import Choice
from nbtrain.data.findings import Findings
from nbtrain.data.sources import Source
from nbtrain.engines.nmt_compress.data import clean_pairs, sides
from nbtrain.engines.nmt_compress.options import FORMATS, VECTOR_FORMATS, export_format
from nbtrain.engines.nmt_compress.readers import sentence_chunks
from nbtrain.export.exporter import CHECKED_ROWS, CHUNK_ROWS, Call, Chunk, Exporter, Menu, Trial, as_source, sampled
from nbtrain.export.formats.pretrained import DTYPES, dtype_name
from nbtrain.export.usage import Usage, code_of, loading_blanks, packages_of, through_nbtrain

_QUANTIZATIONS = ("int8", "float32", "float16", "bfloat16", "int16", "int8_float32", "int8_float16", "int8_bfloat16")
_SENTENCES, _SENTENCE = 16, "The dog sees the cat."
_SNIPPETS = "nbtrain.engines.nmt_compress.snippets"


class NmtExporter(Exporter):
    @property
    def _is_matrix(self) -> bool:
        return "words" in self.notes or export_format(Path(self.model)) == "vectors"

    @staticmethod
    def menu(options: Mapping[str, Any]) -> Menu:
        vectors: Menu = {format: {} for format in ("compact", *VECTOR_FORMATS)}
        models: Menu = {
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


def usage_of(export: Path, format: str, notes: Mapping[str, Any]) -> Usage:
    """Return the code that uses an export. `notes` are the model's own."""
    if format in VECTOR_FORMATS:
        code = code_of(f"{_SNIPPETS}.matrix", IS_NPY=format == "npy", HAS_HEADER=format == "word2vec")
        return Usage("NumPy", ("numpy",), code, 0)
    if format == "compact":
        return through_nbtrain("king", None) if "words" in notes else through_nbtrain(_SENTENCE, "translation")
    blanks = {
        "HAS_PREFIX": bool(notes["prefix"]),
        "PREFIX": notes["prefix"],
        "BEAMS": notes["num_beams"],
        "STRETCH": notes["stretch"],
        "WRITES_MARK": bool(notes.get("writes_mark")),
    }
    if format == "transformers":
        code = code_of(
            f"{_SNIPPETS}.marian", **blanks, **loading_blanks(export, format, "AutoModelForSeq2SeqLM", False)
        )
        return Usage("transformers", (*packages_of(format), "sentencepiece"), code, _SENTENCE, "translation")
    files = {path.name for path in (export / "tokenizer").iterdir()}
    is_m2m = "sentencepiece.bpe.model" in files and "tokenizer.json" not in files
    has_pieces = is_m2m or "source.spm" in files
    marks = {"SOURCE_MARK": notes.get("src_mark"), "TARGET_MARK": notes.get("tgt_mark")}
    code = code_of(f"{_SNIPPETS}.converted", HAS_PIECES=has_pieces, SHARES_PIECES=is_m2m, **marks, **blanks)
    packages = ("ctranslate2", "sentencepiece" if has_pieces else "tokenizers")
    return Usage("CTranslate2", packages, code, _SENTENCE, "translation", tags=["ctranslate2"])
