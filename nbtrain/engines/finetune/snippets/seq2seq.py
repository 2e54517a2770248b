"""Use a model that writes a text from a text."""

import transformers

from nbtrain.export.snippets.model import model

FOLDER = MAX_LENGTH = TAKES_PAIRS = COLUMNS = HAS_PREFIX = PREFIX = ...

tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)


def write(text, **settings):
    if TAKES_PAIRS:
        text = "\n".join(f"{name}: {part}" for name, part in zip(COLUMNS, text, strict=True))
    if HAS_PREFIX:
        text = PREFIX + text
    inputs = tokenizer(text, truncation=True, max_length=MAX_LENGTH, return_tensors="pt").to(model.device)
    [ids] = model.generate(**inputs, **settings)
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()


def predict(texts, **settings):
    return [write(text, **settings) for text in texts]
