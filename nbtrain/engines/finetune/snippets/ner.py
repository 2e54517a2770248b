"""Use a tagger. A word's tag is that of its first token."""

import re

IS_ONNX = LABEL_NAMES = WORD_PATTERN = TAG_PATTERN = OUTSIDE_TAGS = ...

if IS_ONNX:
    from nbtrain.export.snippets.onnx import run, tokenizer

    LABELS = LABEL_NAMES

    def first_tags(words):
        encoding = tokenizer.encode(words, is_pretokenized=True)
        tokens = zip(encoding.word_ids, run([encoding], "logits")[0][0].argmax(1), strict=True)
        return {word: LABELS[tag] for word, tag in reversed(list(tokens)) if word is not None}
else:
    from nbtrain.export.snippets.pipeline import pipe

    def first_tags(words):
        [tokens] = pipe([words], is_split_into_words=True, ignore_labels=[])
        word_ids = pipe.tokenizer(words, is_split_into_words=True, truncation=True).word_ids()
        return {word_ids[token["index"]]: token["entity"] for token in reversed(tokens)}


def entities(text):
    words = list(re.finditer(WORD_PATTERN, text))
    tags, found, is_open = [], [], False
    while len(tags) < len(words):  # A long text is read in parts.
        part = first_tags([word[0] for word in words[len(tags) :]])
        tags += [part.get(word, "O") for word in range(max(part, default=0) + 1)]
    for word, tag in zip(words, tags, strict=True):
        if tag in OUTSIDE_TAGS:
            is_open = False
            continue
        prefix, label = parts.groups() if (parts := re.fullmatch(TAG_PATTERN, tag)) else ("I", tag)
        goes_on = is_open and prefix not in "BSU" and found[-1]["label"] == label
        start = found.pop()["start"] if goes_on else word.start()
        found.append({"text": text[start : word.end()], "label": label, "start": start, "end": word.end()})
        is_open = prefix not in "ELSU"
    return found


def predict(texts):
    return [entities(text) for text in texts]
