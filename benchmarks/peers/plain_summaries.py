"""Summaries with Seq2SeqTrainer, on our rate, batch, warm-up and lengths, scored by rouge-score alone."""

import json
import os
import statistics
import sys
import tempfile

import numpy as np
import pandas as pd
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer

model, train_file, test_file, prefix, lr, batch_size, epochs = sys.argv[1:]
transformers.set_seed(seed := int(os.environ["SEED"]))
tokenizer = transformers.AutoTokenizer.from_pretrained(model)
train, test = map(pd.read_parquet, (train_file, test_file))


def encoded(text: str, summary: str) -> dict:
    labels = tokenizer(text_target=summary, truncation=True, max_length=128)["input_ids"]
    return {**tokenizer(prefix + text, truncation=True, max_length=512), "labels": labels}


with tempfile.TemporaryDirectory() as scratch:
    arguments = transformers.Seq2SeqTrainingArguments(
        scratch, num_train_epochs=float(epochs), learning_rate=float(lr), per_device_train_batch_size=int(batch_size),
        warmup_steps=0.06, weight_decay=0.01, save_strategy="no", disable_tqdm=True, seed=seed,
        use_cpu=not torch.cuda.is_available(), predict_with_generate=True, generation_max_length=129,
    )  # fmt: skip
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(model)
    rows = [encoded(text, summary) for text, summary in train.to_numpy()]
    trainer = transformers.Seq2SeqTrainer(
        network, arguments, transformers.DataCollatorForSeq2Seq(tokenizer, network), rows
    )
    seconds = trainer.train().metrics["train_runtime"]
    ids = trainer.predict([encoded(text, summaries[0]) for text, summaries in test.to_numpy()]).predictions

written = tokenizer.batch_decode(np.where(ids < 0, tokenizer.pad_token_id, ids), skip_special_tokens=True)
scorer = RougeScorer(["rougeL"], use_stemmer=True)
scores = [
    scorer.score_multi(list(own), text)["rougeL"].fmeasure for text, own in zip(written, test["summary"], strict=True)
]
print(json.dumps({"rate": len(train) * float(epochs) / seconds, "quality": statistics.mean(scores)}))
