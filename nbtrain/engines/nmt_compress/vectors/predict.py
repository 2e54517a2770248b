"""A matrix of word vectors in the compact format: save it, load it and look words up."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.errors import InputError
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.values import as_texts
from nbtrain.engines.nmt_compress.compress import storage
from nbtrain.engines.nmt_compress.compress.codes import Coded, CodedEmbedding, pack_codes, unpack_codes
from nbtrain.engines.nmt_compress.options import ENGINE_NAME, Recipe
from nbtrain.engines.nmt_compress.readers import read_sentences
from nbtrain.engines.nmt_compress.vectors.readers import Vectors, read_vectors, write_rows
from nbtrain.engines.nmt_compress.views import neighbours
from nbtrain.engines.predictor import Predictor
from nbtrain.models.folders import copy_model, read_notes, write_notes


def write_vectors(folder: Path, format: str, vectors: Vectors, coded: Coded | None) -> None:
    """Vector k of codebook m is row m * K + k of the codebook file."""
    folder.mkdir(parents=True, exist_ok=True)
    tables: dict[str, tuple[list[str], np.ndarray]] = {"embeddings": (vectors.words, vectors.matrix)}
    if coded:
        count, size, _ = coded.books.shape
        labels = [f"{book}_{code}" for book in range(count) for code in range(size)]
        tables |= {
            "codes": (vectors.words, coded.codes.numpy()),
            "codebook": (labels, coded.books.flatten(0, 1).numpy()),
        }
    for name, (labels, rows) in tables.items():
        if format == "npy":
            np.save(folder / f"{name}.npy", rows)
        else:
            write_rows(folder / f"{name}.txt", labels, rows, rows.shape if format == "word2vec" else ())
    if format == "npy":
        (folder / "words.txt").write_text("".join(f"{word}\n" for word in vectors.words), encoding="utf-8")


def read_exported(folder: Path) -> Vectors:
    if (folder / "embeddings.txt").exists():
        return read_vectors(folder / "embeddings.txt", "utf-8")
    words = (folder / "words.txt").read_bytes().decode().split("\n")[:-1]
    return Vectors(words, read_vectors(folder / "embeddings.npy", None).matrix)


def save_vectors(folder: Path, words: list[str], content: torch.Tensor | Coded, recipe: Recipe) -> None:
    floats = content.books if isinstance(content, Coded) else content
    stored = storage.pack("vectors", floats, sparsity=recipe.prune, int8=recipe.int8)
    if isinstance(content, Coded):
        stored["packed"] = pack_codes(content.codes, floats.shape[1])
    storage.write(folder, stored, {})
    write_notes(folder, ENGINE_NAME, {"recipe": recipe.name, "shape": list(floats.shape), "words": words})


class VectorPredictor(Predictor):
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._folder, self._packed, self.coded = folder, None, None
        if notes := read_notes(folder, ENGINE_NAME):
            stored = storage.read(folder)[0]
            floats = storage.unpack("vectors", stored, torch.Size(notes["shape"]))
            self._packed, self.words = stored.get("packed"), notes["words"]
            self.coded = None if self._packed is None else Coded(unpack_codes(self._packed, *floats.shape[:2]), floats)
        else:
            exported = read_exported(folder)
            self.words, floats = exported.words, torch.from_numpy(exported.matrix)
        self.table = self.coded.table() if self.coded else floats
        self._rows = {word: row for row, word in reversed(list(enumerate(self.words)))}

    def embed(self, source: Source) -> np.ndarray:
        """Return each word's vector, or NaN for a word that the matrix lacks."""
        rows = self._find(source).to_numpy()
        return np.where(rows[:, None] < 0, np.float32("nan"), self.table.numpy()[rows])

    def answers(self, source: Source, count: int = 10) -> pd.DataFrame:
        """Return each word's nearest neighbours, or None for a word that the matrix lacks."""
        found = self._find(source)
        rows = torch.tensor(found.clip(lower=0).to_numpy())
        nearest = neighbours(self.table[rows], self.table, rows, count).tolist()
        lists = [
            None if row < 0 else [self.words[other] for other in near] for row, near in zip(found, nearest, strict=True)
        ]
        return pd.DataFrame({"prediction": pd.Series(lists, index=found.index, dtype=object)})

    def evaluation(self, source: Source) -> Any:
        raise InputError("A matrix of word vectors has no evaluation rows. run.variants has its figures.")

    def export(self, folder: Path, format: str = "compact") -> None:
        if format == "compact":
            copy_model(self._folder, folder)
        else:
            write_vectors(folder, format, Vectors(self.words, self.table.numpy()), self.coded)

    def vectors_at(self, rows: list[int]) -> np.ndarray:
        """Return some rows' vectors, for checking an export. Rows beyond the last wrap around."""
        return np.asarray(self.table.numpy()[np.mod(rows, len(self.table))])

    def native(self) -> Any:
        if self.coded and self._packed is not None:
            return CodedEmbedding(self._packed, self.coded.books, None)
        return torch.nn.Embedding.from_pretrained(self.table)

    def playground(self) -> dict[str, Any]:
        return {"mode": "predict", "fields": ["a word"], "starter": self.words[min(100, len(self.words) - 1)]}

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        [nearest] = self.predict(Source("the word", frame=pd.DataFrame({"0": [texts[0].strip()]})))["prediction"]
        yield {"result": {"headline": ", ".join(nearest) if nearest else "The matrix lacks this word."}}

    def _find(self, source: Source) -> pd.Series:
        column = read_sentences(source, "word", ReadHints())
        return pd.Series([self._rows.get(word, -1) for word in as_texts(column)], index=column.index, dtype=int)
