"""Run an encoder in ONNX Runtime."""

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

folder = IN_BATCHES = ...

tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")  # It cuts and pads as training did.
session = onnxruntime.InferenceSession(f"{folder}/model.onnx")


def run(encodings, *outputs):
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    names = [one.name for one in session.get_inputs()]
    return session.run(outputs, {name: np.array([getattr(one, fields[name]) for one in encodings]) for name in names})


if IN_BATCHES:

    def outputs_of(texts, name):
        texts = [text if isinstance(text, str) else tuple(text) for text in texts]
        order = np.argsort([sum(one.attention_mask) for one in tokenizer.encode_batch(texts)])  # For less padding.
        batches = [[texts[row] for row in order[start : start + 16]] for start in range(0, len(texts), 16)]
        return np.concatenate([run(tokenizer.encode_batch(batch), name)[0] for batch in batches])[np.argsort(order)]
