"""Use a causal language model."""

from nbtrain.export.snippets.pipeline import pipe

USUAL_SETTINGS = ...

SETTINGS = USUAL_SETTINGS


def predict(texts, **settings):
    return [pipe(text, **SETTINGS | settings)[0]["generated_text"] for text in texts]
