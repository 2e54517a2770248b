"""Use a classifier."""

IS_ONNX = TAKES_PAIRS = MAX_LENGTH = LABEL_NAMES = ...

if IS_ONNX:
    from nbtrain.export.snippets.onnx import outputs_of

    LABELS = LABEL_NAMES

    def predict(texts):
        return [LABELS[row.argmax()] for row in outputs_of(texts, "logits")]
else:
    from nbtrain.export.snippets.pipeline import pipe

    def predict(texts):
        if TAKES_PAIRS:
            texts = [{"text": first, "text_pair": second} for first, second in texts]
        return [result["label"] for result in pipe(texts, truncation=True, max_length=MAX_LENGTH, batch_size=16)]
