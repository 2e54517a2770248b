"""Use a regressor."""

IS_ONNX = TAKES_PAIRS = MAX_LENGTH = ...

if IS_ONNX:
    from nbtrain.export.snippets.onnx import outputs_of

    def predict(texts):
        return outputs_of(texts, "logits")[:, 0].tolist()
else:
    from nbtrain.export.snippets.pipeline import pipe

    def predict(texts):
        if TAKES_PAIRS:
            texts = [{"text": first, "text_pair": second} for first, second in texts]
        results = pipe(texts, truncation=True, max_length=MAX_LENGTH, batch_size=16, function_to_apply="none")
        return [result["score"] for result in results]
