"""Use a masked language model."""

from nbtrain.export.snippets.pipeline import pipe


def predict(texts):
    texts = [text.replace("[MASK]", pipe.tokenizer.mask_token) for text in texts]
    return [pipe(text, top_k=1)[0]["token_str"].strip() for text in texts]
