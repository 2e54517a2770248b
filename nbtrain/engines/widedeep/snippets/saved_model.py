"""Predict with the SavedModel."""

import tensorflow as tf

folder = INPUT_NAMES = OUTPUT_NAMES = OUTPUT_NAME = HAS_SEVERAL = ...

model = tf.saved_model.load(folder)
INPUTS = INPUT_NAMES


def predict(rows):
    """Each row is a dict of cells by column. A number, or a list of them, may be text or not."""
    cells = {name: ["" if row[key] is None else str(row[key]) for row in rows] for key, name in INPUTS.items()}
    outputs = model.signatures["serving_default"](**cells)
    if HAS_SEVERAL:
        return tf.stack([outputs[name] for name in OUTPUT_NAMES], 1).numpy().tolist()
    else:
        return outputs[OUTPUT_NAME].numpy().tolist()
