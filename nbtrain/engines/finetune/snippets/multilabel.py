"""Use a model that gives several labels."""

GIVES_LOGITS = TAKES_PAIRS = MAX_LENGTH = LABEL_THRESHOLDS = ...

if GIVES_LOGITS:
    import numpy as np

    from nbtrain.engines.finetune.snippets.logits import logits_of

    THRESHOLDS = LABEL_THRESHOLDS

    def predict(inputs):
        chosen = 1 / (1 + np.exp(-logits_of(inputs))) >= list(THRESHOLDS.values())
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
