"""Use an embedding model."""

IS_ONNX = FOLDER = MAX_LENGTH = HAS_PREFIX = PREFIX = POOLED = ...

if IS_ONNX:
    from nbtrain.export.snippets.onnx import outputs_of

    def predict(texts):
        if HAS_PREFIX:
            texts = [PREFIX + text for text in texts]
        return outputs_of(texts, "sentence_embedding")
else:
    import transformers

    from nbtrain.export.snippets.model import model

    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)

    def embed(text):
        if HAS_PREFIX:
            text = PREFIX + text
        inputs = tokenizer(text, truncation=True, max_length=MAX_LENGTH, return_tensors="pt").to(model.device)
        [states] = model(**inputs).last_hidden_state.detach().float()
        vector = states[POOLED].mean(0)
        return (vector / vector.norm()).cpu().numpy()

    def predict(texts):
        return [embed(text) for text in texts]
