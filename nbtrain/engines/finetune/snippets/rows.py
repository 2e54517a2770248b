"""Run a model of a text with columns."""

import json
import re
from datetime import UTC, datetime

import numpy as np

folder = IS_ONNX = FOLDER = MAX_LENGTH = TEXT_COLUMNS = PROSE_COLUMNS = HAS_PROSE = ...

with open(f"{folder}/nbtrain.json", encoding="utf-8") as file:
    encoding = json.load(file)["encoding"]


def measured(value, unit):
    if unit is None:
        return value
    moment = datetime.fromisoformat(str(value))
    moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    return getattr(moment, unit) if unit in ("hour", "month") else getattr(moment, unit)()


def key_of(value):
    text = re.sub(r"^0*(\d+)(\.0+)?$", r"\1", " ".join(str(value).split()).casefold().removesuffix("."))
    return {"true": "1", "false": "0"}.get(text, text)


def columns_of(row):
    numbers = []
    for part in encoding:
        value = row.get(part["column"])
        if "values" in part:
            given = (value or [""]) if isinstance(value, list) else ["" if value is None else value]
            marks = [key in set(map(key_of, given)) for key in part["values"]]
            numbers += marks if any(marks) else part["shares"]
        else:
            number = part["usual"] if value is None else measured(value, part["unit"])
            numbers += [min(max((number - low) / (high - low), 0), 1) for low, high in part["ranges"]] + [value is None]
    return np.array([numbers], dtype=np.float32)


def texts_of(row):
    texts = [row[name] for name in TEXT_COLUMNS]
    if HAS_PROSE:
        texts[0] = "".join(f"{name}: {row[name].strip()}. " for name in PROSE_COLUMNS if row.get(name)) + texts[0]
    return texts


if IS_ONNX:
    import onnxruntime
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")  # It cuts as training did.
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")

    def run(row):
        tokens = tokenizer.encode(*texts_of(row))
        inputs = {"input_ids": [tokens.ids], "attention_mask": [tokens.attention_mask], "columns": columns_of(row)}
        inputs["token_type_ids"] = [tokens.type_ids]
        return session.run(["logits"], {one.name: np.array(inputs[one.name]) for one in session.get_inputs()})[0]
else:
    import transformers
    from safetensors.numpy import load_file

    from nbtrain.export.snippets.model import model

    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)
    layers = load_file(f"{folder}/columns.safetensors")

    def run(row):
        tokens = tokenizer(*texts_of(row), truncation=True, max_length=MAX_LENGTH, return_tensors="pt")
        states = model(**tokens.to(model.device), output_hidden_states=True).hidden_states[-1]
        vector = states.detach().float().mean(1).cpu().numpy()
        joined = np.hstack([(vector - layers["centre"]) / layers["scale"], columns_of(row)])
        hidden = (joined @ layers["hidden.weight"].T + layers["hidden.bias"]).clip(0)
        return joined @ layers["linear.weight"].T + layers["linear.bias"] + hidden @ layers["output.weight"].T


def logits_of(rows):
    present = ({name: cell for name, cell in row.items() if str(cell) not in ("nan", "NaT", "<NA>")} for row in rows)
    return np.concatenate([run(row) for row in present])
