"""Question answering as transformers' guide does it: windows of 384 tokens, Trainer, and the best of 20 x 20 spans."""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from nbtrain.engines.finetune.tasks.text_scores import squad_scores

model, train_file, test_file, lr, batch_size, epochs = sys.argv[1:]
transformers.set_seed(seed := int(os.environ["SEED"]))
tokenizer = transformers.AutoTokenizer.from_pretrained(model)


def questions_in(path: str) -> list[dict]:
    paragraphs = [
        paragraph for article in json.loads(Path(path).read_text())["data"] for paragraph in article["paragraphs"]
    ]
    return [asked | {"context": paragraph["context"]} for paragraph in paragraphs for asked in paragraph["qas"]]


def windows_of(questions: list[dict]) -> tuple[list[dict], list[tuple[int, dict]]]:
    """The model's inputs, and for each its question and the characters of its context's tokens."""
    texts = [[one[name].rstrip() for one in questions] for name in ("question", "context")]
    settings = {"truncation": "only_second", "max_length": 384, "stride": 128}
    encoded = tokenizer(*texts, return_overflowing_tokens=True, return_offsets_mapping=True, **settings)
    inputs, places = [], []
    for window, number in enumerate(encoded["overflow_to_sample_mapping"]):
        sides = encoded.sequence_ids(window)
        spans = {token: span for token, span in enumerate(encoded["offset_mapping"][window]) if sides[token] == 1}
        answer = questions[number]["answers"][0]
        start, end = answer["answer_start"], answer["answer_start"] + len(answer["text"])
        covered = [token for token, (left, right) in spans.items() if right > start and left < end]
        is_inside = covered and spans[min(spans)][0] <= start and end <= spans[max(spans)][1]
        first, last = (covered[0], covered[-1]) if is_inside else (0, 0)
        fields = {name: encoded[name][window] for name in tokenizer.model_input_names}
        inputs.append(fields | {"start_positions": first, "end_positions": last})
        places.append((number, spans))
    return inputs, places


train, test = questions_in(train_file), questions_in(test_file)
with tempfile.TemporaryDirectory() as scratch:
    arguments = transformers.TrainingArguments(
        scratch, num_train_epochs=float(epochs), learning_rate=float(lr), per_device_train_batch_size=int(batch_size),
        warmup_steps=0.06, weight_decay=0.01, save_strategy="no", disable_tqdm=True, seed=seed,
        use_cpu=not torch.cuda.is_available(),
    )  # fmt: skip
    network = transformers.AutoModelForQuestionAnswering.from_pretrained(model)
    trainer = transformers.Trainer(
        network, arguments, transformers.DataCollatorWithPadding(tokenizer), windows_of(train)[0]
    )
    seconds = trainer.train().metrics["train_runtime"]
    inputs, places = windows_of(test)
    logits = trainer.predict(inputs).predictions

best = [(-np.inf, "")] * len(test)
for (number, spans), starts, ends in zip(places, *logits, strict=True):
    for first in np.argsort(-starts)[:20]:
        for last in np.argsort(-ends)[:20]:
            if first in spans and last in spans and 0 <= last - first < 30:
                text = test[number]["context"][spans[first][0] : spans[last][1]]
                best[number] = max(best[number], (starts[first] + ends[last], text))
scores = [
    squad_scores(text, [one["text"] for one in asked["answers"]])[1]
    for asked, (_, text) in zip(test, best, strict=True)
]
print(json.dumps({"rate": len(train) * float(epochs) / seconds, "quality": float(np.mean(scores))}))
