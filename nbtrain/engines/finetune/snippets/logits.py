"""Define `logits_of`, for whatever a model reads."""

OF_TEXTS = OF_ROWS = OF_PHOTOS = ...

if OF_ROWS:
    from nbtrain.engines.finetune.snippets.rows import logits_of
if OF_PHOTOS:
    from nbtrain.engines.finetune.snippets.photos import logits_of
if OF_TEXTS:
    from nbtrain.export.snippets.onnx import outputs_of

    def logits_of(texts):
        return outputs_of(texts, "logits")
