"""Prints the rows per second of the same wide & deep model on Keras Embedding layers or PyTorch sparse embeddings."""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

SECONDS = 6
HIDDEN = (512, 256, 256)


def keras_step(slots: int, ids: int) -> Callable[[np.ndarray, np.ndarray], Any]:
    import keras
    import tensorflow as tf

    inputs = keras.Input((slots,), dtype="int32")
    wide, deep = ([keras.layers.Embedding(ids, size)(inputs[:, slot]) for slot in range(slots)] for size in (1, 8))
    hidden = keras.layers.Concatenate()(deep)
    for size in HIDDEN:
        hidden = keras.layers.Dense(size, activation="relu")(hidden)
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()([hidden, *wide])))
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    step = tf.function(model.train_step)  # What fit runs, without its callbacks.
    return lambda rows, labels: step((rows.astype(np.int32), labels[:, None]))["loss"].numpy()


def torch_step(slots: int, ids: int) -> Callable[[np.ndarray, np.ndarray], Any]:
    import torch

    table = torch.nn.Embedding(slots * ids, 9, sparse=True)
    sizes = (slots * 8, *HIDDEN)
    layers = [part for n in range(len(HIDDEN)) for part in (torch.nn.Linear(sizes[n], sizes[n + 1]), torch.nn.ReLU())]
    dense = torch.nn.Sequential(*layers, torch.nn.Linear(HIDDEN[-1], 1))
    optimizers = [torch.optim.Adagrad(table.parameters()), torch.optim.Adam(dense.parameters(), fused=True)]

    def step(rows: np.ndarray, labels: np.ndarray) -> None:
        found = table(torch.tensor(rows) + torch.arange(slots) * ids)
        logits = dense(found[..., 1:].flatten(1))[:, 0] + found[..., 0].sum(1)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(labels)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def main(peer: str, path: str, ids: int, batch: int) -> None:
    began = time.perf_counter()
    data = pd.read_csv(path).to_numpy()
    reading = (time.perf_counter() - began) / len(data)
    step = {"keras": keras_step, "torch": torch_step}[peer](data.shape[1] - 1, ids)
    for number, start in enumerate(range(0, len(data) - batch, batch)):
        step(data[start : start + batch, :-1], data[start : start + batch, -1].astype(np.float32))
        if number == 2:
            began = time.perf_counter()
        elif number > 2 and time.perf_counter() - began > SECONDS:
            break
    print(1 / (reading + (time.perf_counter() - began) / ((number - 2) * batch)))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
