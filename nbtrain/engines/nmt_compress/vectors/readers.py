"""Word vectors in GloVe's, word2vec's and NumPy's formats."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from nbtrain.core.errors import InputError
from nbtrain.data.encodings import open_bytes, open_text
from nbtrain.data.sources import suffix_of


@dataclass
class Vectors:
    words: list[str]
    matrix: np.ndarray


def read_vectors(path: Path, encoding: str | None, most_rows: int | None = None) -> Vectors:
    """The rows of a .npy file are named by their numbers."""
    suffix = suffix_of(path)
    if suffix == ".npy":
        vectors = _read_array(path, most_rows)
    else:
        vectors = _read_binary(path, most_rows) if suffix == ".bin" else _read_text(path, encoding, most_rows)
    if len(vectors.words) < 2:
        raise InputError(f"{path} holds fewer than two vectors.")
    if len(bad := np.flatnonzero(~np.isfinite(vectors.matrix).all(axis=1))):
        raise InputError(f"{path}: the vector of {vectors.words[bad[0]]!r} is not finite. Mend or remove it.")
    return vectors


def _read_array(path: Path, most_rows: int | None) -> Vectors:
    try:
        matrix = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"{path} is not a NumPy array of numbers ({error}). Save it with numpy.save.") from None
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiu":
        raise InputError(f"{path} holds {matrix.dtype} in the shape {matrix.shape}. Give numbers, a row for each word.")
    matrix = np.array(matrix[:most_rows], dtype=np.float32)
    return Vectors([str(row) for row in range(len(matrix))], matrix)


def _read_text(path: Path, encoding: str | None, most_rows: int | None) -> Vectors:
    words, rows = [], []
    with open_text(path, encoding, newline=None) as file:
        lines = ((number, line.rstrip(" \t\r\n")) for number, line in enumerate(file, 1))
        lines = (item for item in lines if item[1])
        head = list(islice(lines, 2))
        fields = [line.replace("\t", " ").split(" ") for _, line in head]
        has_header = len(head) == 2 and len(fields[0]) == 2 and fields[0][0].isdigit() and len(fields[1]) > 2
        width = len(fields[has_header]) - 1 if head else 0
        for number, line in islice(chain(head[has_header:], lines), most_rows):
            # From the right, since a few of GloVe's words hold spaces.
            word, *values = line.replace("\t", " ").rsplit(" ", width)
            try:
                row = np.array(values, dtype=np.float32)
            except ValueError:
                row = np.zeros(0, np.float32)
            if len(row) != width or not width or _ends_in_fraction(word):
                raise InputError(f"{path}, line {number}: expected a word and then {width or 'some'} numbers.")
            words.append(word)
            rows.append(row)
    if has_header and most_rows is None and int(fields[0][0]) != len(rows):
        raise InputError(f"{path} announces {fields[0][0]} vectors and holds {len(rows)}. Copy or download it again.")
    return Vectors(words, np.array(rows, dtype=np.float32))


def _ends_in_fraction(word: str) -> bool:
    """Say whether a line seems to have a number too many."""
    before, _, last = word.rpartition(" ")
    return bool(before) and "." in last and last.replace(".", "", 1).lstrip("-").isdigit()


def _read_binary(path: Path, most_rows: int | None) -> Vectors:
    words = []
    rows: list[np.ndarray] = []
    with open_bytes(path) as file:
        header = file.readline(100).split()
        if len(header) != 2 or not all(part.isdigit() for part in header) or not 0 < int(header[1]) < 1 << 20:
            raise InputError(f"{path} is not in word2vec's binary format. For fastText, give its .vec file.")
        count, size = int(header[0]), 4 * int(header[1])
        for _ in range(min(count, most_rows or count)):
            word = bytearray()
            while (byte := file.read(1)) not in (b" ", b""):
                word += byte
            if len(content := file.read(size)) < size:
                raise InputError(f"{path} ends after {len(rows):,} of {count:,} vectors. Copy or download it again.")
            words.append(word.lstrip(b"\n").decode(errors="replace"))
            rows.append(np.frombuffer(content, "<f4"))
    return Vectors(words, np.array(rows, dtype=np.float32))


def write_rows(path: Path, names: Iterable[str] | None, rows: np.ndarray, header: Sequence[int] = ()) -> None:
    """Write a line for each row, after its name. Nine digits give a float32 back exactly."""
    with path.open("w", encoding="utf-8", newline="\n") as file:
        if header:
            print(*header, file=file)
        labels = [[]] * len(rows) if names is None else [[name] for name in names]
        for label, row in zip(labels, rows, strict=True):
            print(*label, *(f"{value:.9g}" for value in row.tolist()), file=file)
