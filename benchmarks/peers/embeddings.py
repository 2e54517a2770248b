"""The same wide & deep model in Keras, plain or compiled by XLA, or on PyTorch sparse embeddings."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

SEED = int(os.environ["SEED"])
WARM_UP_STEPS = 3
HIDDEN = (512, 256, 256)

StepAndPredict = tuple[Callable[[np.ndarray, np.ndarray], Any], Callable[[np.ndarray], Any]]


def on_keras(slots: int, ids: int, *, tuned: bool) -> StepAndPredict:
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(SEED)
    inputs = keras.Input((slots,), dtype="int32")
    wide, deep = ([keras.layers.Embedding(ids, size)(inputs[:, slot]) for slot in range(slots)] for size in (1, 8))
    hidden = keras.layers.Concatenate()(deep)
    for size in HIDDEN:
        hidden = keras.layers.Dense(size, activation="relu")(hidden)
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()([hidden, *wide])))
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    step = tf.function(model.train_step, jit_compile=tuned)  # What fit runs, without its callbacks.
    return lambda rows, labels: step((rows.astype(np.int32), labels[:, None])), lambda rows: model(rows)[:, 0]


def on_torch(slots: int, ids: int) -> StepAndPredict:
    import torch

    torch.manual_seed(SEED)
    table = torch.nn.Embedding(slots * ids, 9, sparse=True)
    torch.nn.init.uniform_(table.weight, -0.01, 0.01)
    sizes = (slots * 8, *HIDDEN)
    layers = [part for n in range(len(HIDDEN)) for part in (torch.nn.Linear(sizes[n], sizes[n + 1]), torch.nn.ReLU())]
    dense = torch.nn.Sequential(*layers, torch.nn.Linear(HIDDEN[-1], 1))
    optimizers = [torch.optim.Adagrad(table.parameters()), torch.optim.Adam(dense.parameters(), fused=True)]

    def logits(rows: np.ndarray) -> torch.Tensor:
        found = table(torch.tensor(rows) + torch.arange(slots) * ids)
        return dense(found[..., 1:].flatten(1))[:, 0] + found[..., 0].sum(1)

    def step(rows: np.ndarray, labels: np.ndarray) -> None:
        torch.nn.functional.binary_cross_entropy_with_logits(logits(rows), torch.tensor(labels)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step, lambda rows: logits(rows).detach()


def main(peer: str, train_file: str, eval_file: str, ids: int, batch: int) -> None:
    began = time.perf_counter()
    data = pd.read_csv(train_file).to_numpy()
    reading = (time.perf_counter() - began) / len(data)
    slots = data.shape[1] - 1
    step, predict = on_torch(slots, ids) if peer == "torch" else on_keras(slots, ids, tuned=peer == "tuned")
    starts = range(0, len(data) - batch + 1, batch)
    for number, start in enumerate(starts):
        if number == WARM_UP_STEPS:
            began = time.perf_counter()
        step(data[start : start + batch, :-1], data[start : start + batch, -1].astype(np.float32))
    training = (time.perf_counter() - began) / ((len(starts) - WARM_UP_STEPS) * batch)
    held = pd.read_csv(eval_file).to_numpy()
    quality = roc_auc_score(held[:, -1], np.asarray(predict(held[:, :-1])))
    print(json.dumps({"rate": 1 / (reading + training), "quality": quality}))


if __name__ == "__main__":
    main(*sys.argv[1:4], int(sys.argv[4]), int(sys.argv[5]))
