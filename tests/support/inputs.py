"""Small inputs that both an engine's own tests and the end-to-end ones train on."""

import numpy as np
import pandas as pd
from in_process import InProcess

from nbtrain.data import samples

SCENES, PHRASES = samples.make("scenes"), samples.make("phrases")


def quick_caption(resnet, **changes):
    given = {
        "data": SCENES[:40],
        "eval": SCENES[40:52],
        "encoder": resnet,
        "image_size": 64,
        "embed_size": 8,
        "hidden_size": 16,
    }
    return given | {"max_steps": 8, "batch_size": 8, "eval_every": 4, "vocab_threshold": 1} | changes


def xor(rows=3000, seed=0):
    """No linear model can learn this, unless it is given the cross."""
    random = np.random.default_rng(seed)
    a, b = random.integers(4, size=(2, rows))
    noise = random.random(rows) < 0.05
    return pd.DataFrame(
        {
            "a_id": a,
            "b": [f"b{n}" for n in b],
            "price": random.lognormal(size=rows),
            "label": ((a + b) % 2 == 0) ^ noise,
        }
    )


def widedeep(data, folder="work", **options):
    return InProcess("widedeep", {"data": data, "hidden_size": "32", **options}, folder).train()
