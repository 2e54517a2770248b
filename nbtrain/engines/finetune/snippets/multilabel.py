"""Use a model that gives several labels."""

IS_ONNX = TAKES_PAIRS = MAX_LENGTH = LABEL_THRESHOLDS = ...

if IS_ONNX:
    import numpy as np

    from nbtrain.export.snippets.onnx import outputs_of

    THRESHOLDS = LABEL_THRESHOLDS

    def predict(texts):
        chosen = 1 / (1 + np.exp(-outputs_of(texts, "logits"))) >= list(THRESHOLDS.values())
        return [sorted(label for label, is_chosen in zip(THRESHOLDS, row, strict=True) if is_chosen) for row in chosen]
else:
    from nbtrain.export.snippets.pipeline import pipe

    THRESHOLDS = LABEL_THRESHOLDS

    def predict(texts):
        if TAKES_PAIRS:
            texts = [{"text": first, "text_pair": second} for first, second in texts]
        rows = pipe(
            texts, truncation=True, max_length=MAX_LENGTH, batch_size=16, top_k=None, function_to_apply="sigmoid"
        )
        return [sorted(one["label"] for one in row if one["score"] >= THRESHOLDS[one["label"]]) for row in rows]
