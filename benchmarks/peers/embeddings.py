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
HIDDEN = (256, 128)
MOST_PASSES, PATIENCE = 10, 1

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


def build(peer: str, slots: int, ids: int) -> StepAndPredict:
    return on_torch(slots, ids) if peer == "torch" else on_keras(slots, ids, tuned=peer == "tuned")


def auc(predict: Callable[[np.ndarray], Any], rows: np.ndarray) -> float:
    return float(roc_auc_score(rows[:, -1], np.asarray(predict(rows[:, :-1]))))


def quality(peer: str, train_file: str, test_file: str, ids: int, batch: int) -> None:
    """With early stopping on a tenth of the training rows, which is looked at four times in a pass."""
    random, test = np.random.default_rng(SEED), pd.read_csv(test_file).to_numpy()
    data = random.permutation(pd.read_csv(train_file).to_numpy())
    held, train = np.split(data, [len(data) // 10])
    step, predict = build(peer, data.shape[1] - 1, ids)
    seen: list[tuple[float, float]] = []
    for part in (part for _ in range(MOST_PASSES) for part in np.array_split(random.permutation(train), 4)):
        for start in range(0, len(part) - batch + 1, batch):
            step(part[start : start + batch, :-1], part[start : start + batch, -1].astype(np.float32))
        seen.append((auc(predict, held), auc(predict, test)))
        if len(seen) - seen.index(max(seen)) > 4 * PATIENCE:
            break
    print(json.dumps({"rate": 0, "quality": max(seen)[1]}))


def speed(peer: str, train_file: str, eval_file: str, ids: int, batch: int) -> None:
    """One pass."""
    began = time.perf_counter()
    data = pd.read_csv(train_file).to_numpy()
    reading = (time.perf_counter() - began) / len(data)
    slots = data.shape[1] - 1
    step, predict = build(peer, slots, ids)
    starts = range(0, len(data) - batch + 1, batch)
    for number, start in enumerate(starts):
        if number == WARM_UP_STEPS:
            began = time.perf_counter()
        step(data[start : start + batch, :-1], data[start : start + batch, -1].astype(np.float32))
    training = (time.perf_counter() - began) / ((len(starts) - WARM_UP_STEPS) * batch)
    print(json.dumps({"rate": 1 / (reading + training), "quality": auc(predict, pd.read_csv(eval_file).to_numpy())}))


if __name__ == "__main__":
    {"speed": speed, "quality": quality}[sys.argv[1]](*sys.argv[2:5], int(sys.argv[5]), int(sys.argv[6]))
