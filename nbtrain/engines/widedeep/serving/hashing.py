"""The hash of `data/signs.py` inside a graph. Signs are int64 here, with the same bits as there."""

from typing import Any

import numpy as np
import tensorflow as tf

from nbtrain.engines.widedeep.data.signs import FNV_BASIS, FNV_PRIME, SPELLINGS
from nbtrain.engines.widedeep.serving.parsing import is_among, trimmed

_PRIME = int(FNV_PRIME)


def start_of(slot: str) -> int:
    """The hash's state after a slot's name."""
    state = int(FNV_BASIS)
    for byte in slot.encode() + b"\0":
        state = (state ^ byte) * _PRIME % 2**64
    return _signed(state)


def hash_texts(states: Any, texts: Any) -> Any:
    """Each text's sign, from its slot's state."""
    texts = tf.strings.regex_replace(trimmed(texts), r"^(-?\d+)\.0+$", r"\1")
    for spellings, meaning in SPELLINGS:
        texts = tf.where(is_among(texts, spellings.to_pylist()), meaning, texts)
    lengths = tf.strings.length(texts)
    starts = tf.cumsum(lengths, exclusive=True)
    data = tf.cast(tf.io.decode_raw(tf.strings.reduce_join(texts) + " ", tf.uint8), tf.int64)

    def take_byte(position: Any, states: Any) -> tuple[Any, Any]:
        byte = tf.gather(data, starts + tf.minimum(position, lengths))
        return position + 1, tf.where(position < lengths, tf.bitwise.bitwise_xor(states, byte) * _PRIME, states)

    longest, shapes = tf.reduce_max(lengths), (tf.TensorShape([]), tf.TensorShape([None]))
    return _mix(tf.while_loop(lambda position, _: position < longest, take_byte, (0, states), shapes)[1])


def cross(first: Any, second: Any) -> Any:
    """For each row of two ragged tensors, the sign of each pair."""
    widths = second.row_lengths()
    pairs = tf.ragged.range(first.row_lengths() * widths)
    rows, numbers = pairs.value_rowids(), pairs.values
    width = tf.gather(widths, rows)
    ours = tf.gather(first.values, tf.gather(first.row_starts(), rows) + numbers // width)
    theirs = tf.gather(second.values, tf.gather(second.row_starts(), rows) + numbers % width)
    return pairs.with_values(_mix(ours * _PRIME + theirs))


def _mix(values: Any) -> Any:
    values = _folded(values, 30) * _signed(0xBF58476D1CE4E5B9)
    return _folded(_folded(values, 27) * _signed(0x94D049BB133111EB), 31)


def _folded(values: Any, bits: int) -> Any:
    """A shift of an int64 copies the sign bit, which the mask clears."""
    shifted = tf.bitwise.bitwise_and(tf.bitwise.right_shift(values, bits), (1 << 64 - bits) - 1)
    return tf.bitwise.bitwise_xor(values, shifted)


def _signed(value: int) -> int:
    return int(np.uint64(value).view(np.int64))
