"""The dense part: a Keras model on TensorFlow, with its training step compiled by XLA."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from nbtrain.core.errors import InputError, counted
from nbtrain.engines.widedeep.data.schema import Schema, Target
from nbtrain.engines.widedeep.options import WideDeepOptions

DENSE_WEIGHTS = "dense-weights.npz"
_CROSS_LAYERS, _EXPERTS = 3, 4
_BETA1, _BETA2 = 0.9, 0.999


@dataclass(frozen=True)
class Shape:
    slots: int
    embed_size: int
    numbers: int
    arch: str
    hidden_size: list[int]
    labels: int

    @classmethod
    def of(cls, schema: Schema) -> "Shape":
        inputs = len(schema.deep), schema.embed_size, len(schema.numbers)
        return cls(*inputs, schema.arch, schema.hidden_size, len(schema.targets))


def build(shape: Shape, options: WideDeepOptions) -> Any:
    """Build a model from [embeddings, numbers] to the deep part's logit for each label."""
    keras.utils.set_random_seed(options.seed)
    embeddings = keras.Input((shape.slots, shape.embed_size), name="embeddings")
    numbers = keras.Input((shape.numbers,), name="numbers")
    if options.tower:
        logit = options.tower(embeddings, numbers)
        logit = logit([embeddings, numbers]) if isinstance(logit, keras.Model) else logit
        count = shape.labels
        if not keras.backend.is_keras_tensor(logit) or (tuple(logit.shape[1:]) or (1,)) != (count,):
            raise InputError(
                f"--tower must return {counted(count, 'logit')} a row, as keras.layers.Dense({count})(x) does, "
                f"and returned {logit!r}."
            )
    else:
        logit = _built_in(embeddings, numbers, shape.arch, shape.hidden_size, shape.labels)
    return keras.Model([embeddings, numbers], logit)


def _built_in(embeddings: Any, numbers: Any, arch: str, sizes: list[int], labels: int) -> Any:
    """With several labels, each has the last layer to itself."""
    if not embeddings.shape[1]:
        return ops.stack([ops.sum(embeddings, axis=(1, 2)) + ops.sum(numbers, axis=1)] * labels, axis=1)
    inputs = ops.concatenate([layers.Flatten()(embeddings), numbers], axis=1)
    lower, upper = (sizes[:-1], sizes[-1:]) if sizes[1:] else (sizes, [])
    if arch == "mmoe":
        experts = ops.stack([_perceptron(inputs, lower) for _ in range(_EXPERTS)], axis=1)
        gates = [layers.Dense(_EXPERTS, activation="softmax")(inputs) for _ in range(labels)]
        tops = [_perceptron(ops.sum(ops.expand_dims(gate, 2) * experts, axis=1), upper) for gate in gates]
    else:
        shared = _perceptron(inputs, lower)
        tops = [_perceptron(shared, upper) for _ in range(labels)]
    if arch == "dcn":
        crossed = inputs
        for _ in range(_CROSS_LAYERS):
            crossed = inputs * layers.Dense(inputs.shape[1])(crossed) + crossed
        tops = [ops.concatenate([top, crossed], axis=1) for top in tops]
    logits = ops.concatenate([layers.Dense(1, use_bias=False)(top) for top in tops], axis=1)
    if arch == "deepfm":
        pairs = ops.square(ops.sum(embeddings, axis=1)) - ops.sum(ops.square(embeddings), axis=1)
        logits += 0.5 * ops.sum(pairs, axis=1, keepdims=True)
    return logits


def _perceptron(hidden: Any, sizes: list[int]) -> Any:
    for size in sizes:
        hidden = layers.Dense(size, activation="relu")(hidden)
    return hidden


class Dense:
    """Adam is written out so that its step can be fused with the backward pass, or split from it for an all-reduce."""

    epsilon = 1e-8

    def __init__(self, model: Any, targets: list[Target], base_logits: np.ndarray) -> None:
        several, self._targets = len(targets) > 1, targets
        self.model, self._bias = model, tf.Variable(base_logits if several else base_logits[0], dtype=tf.float32)
        self._is_click = [bool(target.classes) for target in targets]
        self._trained = [self._bias, *(variable.value for variable in model.trainable_variables)]
        self._all = [self._bias, *(variable.value for variable in model.variables)]
        self._moments = [tf.Variable(tf.zeros_like(variable)) for variable in self._trained for _ in range(2)]
        self._steps = tf.Variable(0.0)
        self.outputs = tf.function(self._outputs, jit_compile=True)
        self._compiled: dict[Any, Any] = {}
        self._serving = tf.Module()
        self._serving.weights = self._all
        self._serving.serve = tf.function(
            (lambda embeddings, numbers, wide: self._outputs(embeddings, numbers, wide))
            if several
            else (lambda embeddings, numbers, wide: self._outputs(embeddings, numbers, wide[:, None])[:, 0]),
            input_signature=[
                *(tf.TensorSpec(tensor.shape, name=tensor.name) for tensor in model.inputs),
                tf.TensorSpec([None, len(targets)] if several else [None], name="wide"),
            ],
        )

    def step(
        self, batch: tuple[np.ndarray, ...], scale: float, lr: float, total: Callable[[np.ndarray], np.ndarray] | None
    ) -> tuple[Any, ...]:
        """Return the summed loss, and its gradients by the embeddings and by the wide sum.

        `batch` is embeddings, numbers, wide, labels and weights. `total` sums an array over the ranks.
        """
        rates = np.array([scale, lr], np.float32)
        if total is None:
            return self._call(self._fused, *batch, rates)
        *results, flat = self._call(self._backward, *batch)
        self._call(self._update_from_flat, total(flat), rates)
        return tuple(results)

    def _call(self, method: Any, *arrays: np.ndarray) -> tuple[Any, ...]:
        """Call through the concrete function, since matching arguments to a trace costs as much as a small step."""
        if method not in self._compiled:
            specs = [tf.TensorSpec(array.shape, array.dtype) for array in arrays]
            self._compiled[method] = tf.function(method, jit_compile=True, autograph=False).get_concrete_function(
                *specs
            )
        return tuple(result.numpy() for result in self._compiled[method](*map(tf.constant, arrays)))

    def _logits(self, embeddings: Any, numbers: Any, wide: Any, training: bool = False) -> Any:
        return (
            tf.reshape(self.model([embeddings, numbers], training=training), [-1, len(self._targets)])
            + wide
            + self._bias
        )

    def _outputs(self, embeddings: Any, numbers: Any, wide: Any) -> Any:
        """Return probabilities, and numbers in the user's units."""
        logits = self._logits(embeddings, numbers, wide)
        scales, means = ([getattr(target, name) for target in self._targets] for name in ("scale", "mean"))
        return tf.where(self._is_click, tf.sigmoid(logits), logits * scales + means)

    def losses(self, logits: Any, labels: Any) -> Any:
        """Return a loss for each row and label."""
        of_clicks = tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
        return tf.where(self._is_click, of_clicks, tf.square(logits - labels) / 2)

    def _gradients(self, embeddings: Any, numbers: Any, wide: Any, labels: Any, weights: Any) -> tuple[Any, ...]:
        with tf.GradientTape() as tape:
            tape.watch([embeddings, wide])
            loss = tf.reduce_sum(weights * self.losses(self._logits(embeddings, numbers, wide, True), labels))
            penalised = loss + tf.reduce_sum(weights) * sum(self.model.losses)
        of_embeddings, of_wide, *of_weights = tape.gradient(
            penalised, [embeddings, wide, *self._trained], unconnected_gradients="zero"
        )
        return loss, of_embeddings, of_wide, of_weights

    def _fused(self, embeddings: Any, numbers: Any, wide: Any, labels: Any, weights: Any, rates: Any) -> list[Any]:
        *results, of_weights = self._gradients(embeddings, numbers, wide, labels, weights)
        self._update(of_weights, rates)
        return results

    def _backward(self, embeddings: Any, numbers: Any, wide: Any, labels: Any, weights: Any) -> list[Any]:
        *results, of_weights = self._gradients(embeddings, numbers, wide, labels, weights)
        return [*results, tf.concat([tf.reshape(part, [-1]) for part in of_weights], 0)]

    def _update_from_flat(self, flat: Any, rates: Any) -> list[Any]:
        parts = tf.split(flat, [variable.shape.num_elements() for variable in self._trained])
        self._update(
            [tf.reshape(part, variable.shape) for part, variable in zip(parts, self._trained, strict=True)], rates
        )
        return []

    def _update(self, gradients: list[Any], rates: Any) -> None:
        steps = self._steps.assign_add(1.0)
        lr = rates[1] * tf.sqrt(1 - _BETA2**steps) / (1 - _BETA1**steps)
        for variable, gradient, mean, square in zip(
            self._trained, gradients, self._moments[::2], self._moments[1::2], strict=True
        ):
            new_mean = mean.assign(_BETA1 * mean + (1 - _BETA1) * rates[0] * gradient)
            new_square = square.assign(_BETA2 * square + (1 - _BETA2) * tf.square(rates[0] * gradient))
            variable.assign_sub(lr * new_mean / (tf.sqrt(new_square) + self.epsilon))

    def is_finite(self) -> bool:
        return all(np.isfinite(variable.numpy()).all() for variable in self._trained)

    def save(self, folder: Path) -> None:
        """Write a SavedModel to predict with, which needs none of the user's code, and the weights to train on from."""
        tf.saved_model.save(self._serving, str(folder / "dense"))
        np.savez(folder / DENSE_WEIGHTS, *(variable.numpy() for variable in self._all))

    def load(self, folder: Path) -> None:
        if not _assign(self._all, folder / DENSE_WEIGHTS):
            raise InputError("--model has another dense part than this --tower builds. Give the one that it had.")

    def save_optimizer(self, folder: Path) -> None:
        np.savez(folder / "adam.npz", *(variable.numpy() for variable in (self._steps, *self._moments)))

    def load_optimizer(self, folder: Path) -> None:
        _assign([self._steps, *self._moments], folder / "adam.npz")


def _assign(variables: list[Any], path: Path) -> bool:
    with np.load(path) as saved:
        arrays = [saved[f"arr_{number}"] for number in range(len(saved))]
    if [array.shape for array in arrays] != [tuple(variable.shape) for variable in variables]:
        return False
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(array)
    return True


def open_saved(folder: Path) -> Any:
    return tf.saved_model.load(str(folder / "dense"))


def use_threads(count: int) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(count)
    tf.config.threading.set_inter_op_parallelism_threads(1)
