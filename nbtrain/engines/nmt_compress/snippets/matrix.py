"""Read exported word vectors."""

import numpy as np

folder = IS_NPY = HAS_HEADER = ...

if IS_NPY:
    matrix = np.load(f"{folder}/embeddings.npy")  # words.txt has the word of each row.
else:
    with open(f"{folder}/embeddings.txt", encoding="utf-8", newline="\n") as file:
        if HAS_HEADER:
            next(file)
        lines = [line.rstrip("\n").split(" ") for line in file]
    width = min(map(len, lines)) - 1
    words = [" ".join(line[:-width]) for line in lines]
    matrix = np.array([line[-width:] for line in lines], dtype=float)


def predict(rows):
    return matrix[np.mod(rows, len(matrix))]
