"""Use a classifier."""

GIVES_LOGITS = TAKES_PAIRS = MAX_LENGTH = LABEL_NAMES = ...

if GIVES_LOGITS:
    from nbtrain.engines.finetune.snippets.logits import logits_of

    LABELS = LABEL_NAMES

    def predict(inputs):
        return [LABELS[row.argmax()] for row in logits_of(inputs)]
else:
    from nbtrain.export.snippets.pipeline import pipe

    def predict(texts):
        if TAKES_PAIRS:
            texts = [{"text": first, "text_pair": second} for first, second in texts]
        return [result["label"] for result in pipe(texts, truncation=True, max_length=MAX_LENGTH, batch_size=16)]
