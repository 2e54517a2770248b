"""Translate in transformers."""

import transformers

from nbtrain.export.snippets.model import model

FOLDER = HAS_PREFIX = PREFIX = STRETCH = BEAMS = WRITES_MARK = ...

tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)


def translate(text):
    if HAS_PREFIX:
        text = PREFIX + text
    inputs = tokenizer(text, truncation=True, return_tensors="pt").to(model.device)
    most = min(int(STRETCH * inputs["input_ids"].shape[1]) + 10, 511)
    [ids] = model.generate(**inputs, num_beams=BEAMS, max_new_tokens=most, max_length=None)
    if WRITES_MARK:
        ids = ids[2:]  # Not every tokenizer skips a language's token.
    return " ".join(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).split())


def predict(texts):
    return [translate(text) for text in texts]
