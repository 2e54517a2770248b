"""Export word vectors, their codes and their codebooks."""

from pathlib import Path

import numpy as np

from nbtrain.data.vectors import Vectors, read_vectors, write_rows
from nbtrain.engines.nmt_compress.model.codes import Coded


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
