"""A click model with a dense part of your own, in which the slots attend to one another."""

from typing import Any

import nbtrain


def tower(embeddings: Any, numbers: Any) -> Any:
    """`embeddings` is rows x deep slots x --embed-size, and `numbers` is rows x numeric slots."""
    from keras import layers  # Here, so that only the training process loads TensorFlow.

    mixed = embeddings + layers.MultiHeadAttention(num_heads=2, key_dim=8)(embeddings, embeddings)
    joined = layers.Concatenate()([layers.Flatten()(mixed), numbers])
    return layers.Dense(1)(layers.Dense(64, activation="relu")(joined))


run = nbtrain.widedeep("sample:clicks", label="clicked", tower=tower)
print(f"AUC {run.metrics['auc']:.3f}, and {run.metrics['baseline_auc']:.3f} by the strongest simple model")
