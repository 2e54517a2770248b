"""Score replies with a reward model."""

import transformers

from nbtrain.export.snippets.model import model

FOLDER = IS_PLAIN = ...

tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)


def score(chat):
    """Return the model's output at the token that ends the reply."""
    if IS_PLAIN:
        text = chat[-2]["content"] + chat[-1]["content"] + tokenizer.eos_token
    else:
        text = tokenizer.apply_chat_template(chat, tokenize=False).rstrip()
    ids = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"].to(model.device)
    return model(ids).logits[0, -1, 0].item()


def predict(chats):
    return [score(chat) for chat in chats]
