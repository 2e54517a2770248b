"""transformers' trainers as tutorials use them."""

import json
import os
import sys
import tempfile

import pandas as pd
import transformers

kind, model, train_file, eval_file = sys.argv[1:]
transformers.set_seed(seed := int(os.environ["SEED"]))
tokenizer, (train, held) = (
    transformers.AutoTokenizer.from_pretrained(model),
    map(pd.read_parquet, (train_file, eval_file)),
)

with tempfile.TemporaryDirectory() as scratch:
    quiet = {"output_dir": scratch, "num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True, "seed": seed}
    if kind == "translate":
        rows = [
            [tokenizer(source, text_target=target) for source, target in frame.to_numpy()] for frame in (train, held)
        ]
        network = transformers.AutoModelForSeq2SeqLM.from_pretrained(model)
        collate = transformers.DataCollatorForSeq2Seq(tokenizer, network)
        trainer = transformers.Seq2SeqTrainer(network, transformers.Seq2SeqTrainingArguments(**quiet), collate, *rows)
        seconds, quality = trainer.train().metrics["train_runtime"], trainer.evaluate()["eval_loss"]
    else:
        padding = {"padding": "max_length"} if kind == "pad128" else {}
        rows = [
            [
                tokenizer(text, max_length=128, truncation=True, **padding) | {"label": label}
                for text, label in frame.to_numpy()
            ]
            for frame in (train, held)
        ]
        network = transformers.AutoModelForSequenceClassification.from_pretrained(model)
        arguments = transformers.TrainingArguments(**quiet, per_device_train_batch_size=32, learning_rate=3e-4)
        trainer = transformers.Trainer(network, arguments, transformers.DataCollatorWithPadding(tokenizer), *rows)
        seconds = trainer.train().metrics["train_runtime"]
        quality = (trainer.predict(rows[1]).predictions.argmax(1) == held["label"]).mean()
print(json.dumps({"rate": len(train) / seconds, "quality": quality}))
