"""Use a regressor."""

GIVES_LOGITS = TAKES_PAIRS = MAX_LENGTH = ...

if GIVES_LOGITS:
    from nbtrain.engines.finetune.snippets.logits import logits_of

    def predict(inputs):
        return logits_of(inputs)[:, 0].tolist()
else:
    from nbtrain.export.snippets.pipeline import pipe

    def predict(texts):
        if TAKES_PAIRS:
            texts = [{"text": first, "text_pair": second} for first, second in texts]
        results = pipe(texts, truncation=True, max_length=MAX_LENGTH, batch_size=16, function_to_apply="none")
        return [result["score"] for result in results]
