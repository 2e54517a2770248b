"""Put the readers, the hash, the table and the dense part into one SavedModel."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from nbtrain.engines.widedeep.data.cells import TIME_FORMS, may_hold_dates, vector_form
from nbtrain.engines.widedeep.data.schema import Schema, Slot
from nbtrain.engines.widedeep.data.signs import FNV_BASIS, FNV_PRIME, FOLDED_SPELLINGS, SPELLINGS, bucket_signs
from nbtrain.engines.widedeep.saved_model import parsing
from nbtrain.engines.widedeep.saved_model.inputs import column_of, input_names, numeric_columns, output_names
from nbtrain.engines.widedeep.saved_model.parsing import is_among, trimmed

_PRIME = int(FNV_PRIME)


def start_of(slot: str) -> int:
    """Return the hash's state after a slot's name."""
    state = int(FNV_BASIS)
    for byte in slot.encode() + b"\0":
        state = (state ^ byte) * _PRIME % 2**64
    return _signed(state)


def hash_texts(states: Any, texts: Any) -> Any:
    """Return each text's sign, from its slot's state."""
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
    """Return, for each row of two ragged tensors, the sign of each pair."""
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


def write_saved_model(schema: Schema, signs: np.ndarray, weights: np.ndarray, dense: Any, folder: Path) -> None:
    """`weights` has each sign's wide weights, and then its vector."""
    model, names, numeric = _Model(schema, signs, weights, dense), input_names(schema), numeric_columns(schema)

    def signature(as_numbers: list[str]) -> Any:
        specs = {
            name: tf.TensorSpec([None], tf.float64 if column in as_numbers else tf.string, name)
            for column, name in names.items()
        }
        serve = tf.function(lambda **given: model.serve({key: given[names[key]] for key in names}), autograph=False)
        return serve.get_concrete_function(**specs)

    root = tf.Module()
    root.dense, root.signs, root.weights = dense, model.signs, model.weights
    tf.saved_model.save(root, str(folder), {"serving_default": signature([]), "numbers": signature(numeric)})


class _Model:
    def __init__(self, schema: Schema, signs: np.ndarray, weights: np.ndarray, dense: Any) -> None:
        self._schema, self._dense = schema, dense
        order = np.argsort(signs.view(np.int64))
        # Variables, since a graph's constants may take 2 GB at most. The last row stands for all unseen signs.
        self.signs = tf.Variable(np.append(signs.view(np.int64)[order], np.iinfo(np.int64).max), trainable=False)
        self.weights = tf.Variable(np.concatenate([weights[order], np.zeros((1, weights.shape[1]), np.float32)]))

    def serve(self, columns: dict[str, Any]) -> dict[str, Any]:
        schema, rows = self._schema, tf.size(next(iter(columns.values())))
        texts, values = _read(columns, schema)
        number_signs, numbers = _bucketed(values, schema, rows)
        signs = _hashed(texts, schema) | number_signs
        for slot in schema.slots:
            for part in slot.parts:
                signs[slot.name] = cross(signs[slot.name], signs[part]) if slot.name in signs else signs[part]

        used = [signs[slot.name] for slot in schema.used]
        flat, counts = tf.concat([one.values for one in used], 0), tf.stack([one.row_lengths() for one in used])
        cells = tf.repeat(tf.range(tf.size(counts)), tf.reshape(counts, [-1]))
        places = tf.searchsorted(self.signs, flat)
        is_known = tf.gather(self.signs, places) == flat
        found = tf.gather(self.weights, tf.where(is_known, places, self.signs.shape[0] - 1))
        sums = tf.math.unsorted_segment_sum(found, cells, tf.size(counts))
        labels = len(schema.targets)
        sums = tf.reshape(sums, [len(used), rows, labels + schema.embed_size])

        wide, deep = (
            tf.constant([number for number, slot in enumerate(schema.used) if getattr(slot, part)], tf.int32)
            for part in ("wide", "deep")
        )
        vectors = tf.gather(sums[..., labels:] / tf.cast(counts, tf.float32)[..., None], deep)
        wide_sums = tf.reduce_sum(tf.gather(sums[..., :labels] if labels > 1 else sums[..., 0], wide), 0)
        outputs = tf.reshape(self._dense.serve(tf.transpose(vectors, [1, 0, 2]), numbers, wide_sums), [rows, labels])
        unseen = tf.math.unsorted_segment_mean(tf.cast(~is_known, tf.float32), cells % tf.maximum(rows, 1), rows)
        return dict(zip(output_names(schema), tf.unstack(outputs, labels, 1), strict=True)) | {"unseen": unseen}


def _read(columns: dict[str, Any], schema: Schema) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return, by slot, the categories' items as ragged text, and the numbers."""
    by_column: defaultdict[str, list[Slot]] = defaultdict(list)
    for slot in schema.slots:
        if slot.kind != "cross":
            by_column[column_of(slot)].append(slot)
    texts: dict[str, Any] = {}
    values: dict[str, Any] = {}
    plain = {}
    for column, slots in by_column.items():
        cells, first = columns[column], slots[0]
        if first.form in TIME_FORMS:
            zone, is_text = first.key or "UTC", cells.dtype == tf.string
            seconds = parsing.moments(cells, zone, column, first.spelling) if is_text else cells
            parts = parsing.hours_and_weekdays(seconds, zone) if slots[-1].form != "date" else {}
            values |= {slot.name: seconds for slot in slots if slot.form == "date"}
            texts |= {slot.name: _one_each(parts[slot.form]) for slot in slots if slot.form in parts}
        elif cells.dtype != tf.string:
            values[first.name] = cells
        elif first.form == "vector":
            matrix = parsing.vectors(cells, *vector_form(first.key), column)
            values |= {slot.name: matrix[int(slot.key.partition("/")[0])] for slot in slots}
        elif first.form.startswith("libfm"):
            numeric = [slot for slot in slots if slot.form == "libfm value"]
            matrix, others = parsing.libfm(cells, [slot.key for slot in numeric], column)
            values |= {slot.name: matrix[row] for row, slot in enumerate(numeric)}
            texts |= {slot.name: others for slot in slots if slot.form == "libfm"}
            if fields := [slot.name for slot in slots if slot.form == "libfm field"]:
                texts |= dict(
                    zip(fields, map(_one_each, parsing.fields(others, len(fields), cells, column)), strict=True)
                )
        elif first.form == "words":
            texts |= {slot.name: parsing.words(cells) if slot is first else _one_each(cells) for slot in slots}
        elif first.kind == "category" and _is_whole_text(first):
            texts[first.name] = _one_each(cells)
        elif first.kind == "category":
            texts[first.name] = parsing.lists(cells, first.key if first.form == "list" else "", column)
        elif first.form == "duration":
            values[first.name] = parsing.durations(cells, column)
        elif may_hold_dates(first):
            is_date = parsing.is_date(cells)
            seconds = parsing.moments(tf.where(is_date, cells, ""), "UTC", column)
            values[first.name] = tf.where(
                is_date, seconds, parsing.numbers(tf.where(is_date, "", cells)[None], [column])[0]
            )
        else:
            plain[first.name] = parsing.with_point(cells, first.spelling) if first.spelling else cells
    if plain:  # Together, since a graph's time goes by its operations more than by their size.
        values |= dict(
            zip(plain, tf.unstack(parsing.numbers(tf.stack(list(plain.values())), list(plain))), strict=True)
        )
    return texts, values


def _is_whole_text(slot: Slot) -> bool:
    """A model from before slots had forms learned a list that a CSV file had printed as one category."""
    return slot.form == "text" or (not slot.form and slot.usual.startswith("["))


def _one_each(values: Any) -> Any:
    return tf.RaggedTensor.from_row_splits(values, tf.range(tf.size(values, tf.int64) + 1), validate=False)


def _hashed(texts: dict[str, Any], schema: Schema) -> dict[str, Any]:
    if not texts:
        return {}
    folding = {slot.name for slot in schema.slots if slot.folds_case}
    sizes = tf.stack([tf.size(items.values) for items in texts.values()])
    states = tf.repeat(tf.constant([start_of(name) for name in texts], tf.int64), sizes)
    written = tf.concat([items.values for items in texts.values()], 0)
    if folding:
        small = trimmed(parsing.folded(written))
        small = tf.where(is_among(small, FOLDED_SPELLINGS[0][0].to_pylist()), "", small)
        written = tf.where(tf.repeat([name in folding for name in texts], sizes), small, written)
    signs = tf.split(hash_texts(states, written), sizes)
    return {name: items.with_values(own) for (name, items), own in zip(texts.items(), signs, strict=True)}


def _bucketed(values: dict[str, Any], schema: Schema, rows: Any) -> tuple[dict[str, Any], Any]:
    """Return each number's sign, and the dense part's numbers."""
    slots = [slot for slot in schema.slots if slot.kind == "number"]
    if not slots:
        return {}, tf.zeros([rows, 0])
    width = max(len(slot.edges) for slot in slots) + 1

    def table(each: list[Any], dtype: Any) -> Any:
        """Return a row for each slot, filled up with its last value."""
        padded = [np.pad(row, (0, width + 1 - len(row)), "edge") if len(row) else np.zeros(width + 1) for row in each]
        return tf.constant(np.stack(padded), dtype)

    given = tf.stack([values[slot.name] for slot in slots])
    is_missing, counts = tf.math.is_nan(given), tf.constant([[len(slot.edges)] for slot in slots])
    edges, ranks = (table([getattr(slot, name) for slot in slots], tf.float64) for name in ("edges", "ranks"))
    buckets = tf.minimum(tf.searchsorted(edges, given, side="right"), counts)
    each_sign = table([bucket_signs(slot).view(np.int64) for slot in slots], tf.int64)
    signs = tf.gather(each_sign, tf.where(is_missing, counts + 1, buckets), batch_dims=1)

    (left, right), (low, high) = (
        [tf.gather(known, at, batch_dims=1) for at in (tf.maximum(buckets - 1, 0), buckets)] for known in (edges, ranks)
    )
    between = low + tf.math.divide_no_nan(tf.clip_by_value(given, left, right) - left, right - left) * (high - low)
    numbers = tf.where(is_missing, 0.0, tf.cast(between, tf.float32))
    deep = tf.constant([number for number, slot in enumerate(slots) if slot.deep], tf.int32)
    each = {slot.name: _one_each(own) for slot, own in zip(slots, tf.unstack(signs, len(slots)), strict=True)}
    return each, tf.transpose(tf.gather(numbers, deep))
