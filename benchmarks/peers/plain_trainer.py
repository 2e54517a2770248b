"""transformers' trainers, on their defaults or tuned as their docs advise: rows of like length, in our batch size."""

import json
import os
import sys
import tempfile

import pandas as pd
import torch
import transformers

kind, setup, model, train_file, eval_file, precision, lr, batch_size = sys.argv[1:]
transformers.set_seed(seed := int(os.environ["SEED"]))
tokenizer = transformers.AutoTokenizer.from_pretrained(model)
train, held = map(pd.read_parquet, (train_file, eval_file))

with tempfile.TemporaryDirectory() as scratch:
    settings = {
        "output_dir": scratch, "num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True, "seed": seed,
        "learning_rate": float(lr), "use_cpu": not torch.cuda.is_available(), precision: True,
    }  # fmt: skip
    settings.pop("fp32", None)
    if setup == "tuned" or kind == "classify":
        settings["per_device_train_batch_size"] = int(batch_size)
    if setup == "tuned":
        settings |= {"train_sampling_strategy": "group_by_length", "optim": "adamw_torch_fused"}
    if kind == "translate":
        rows = [
            [tokenizer(source, text_target=target) for source, target in frame.to_numpy()] for frame in (train, held)
        ]
        network = transformers.AutoModelForSeq2SeqLM.from_pretrained(model)
        collate = transformers.DataCollatorForSeq2Seq(tokenizer, network)
        # A translator that starts from nothing needs our recipe for its loss to be comparable.
        settings |= {"warmup_steps": 0.12, "adam_beta2": 0.98, "weight_decay": 0.01} if setup == "tuned" else {}
        settings |= {} if setup == "tuned" else {"learning_rate": 5e-4}
        trainer = transformers.Seq2SeqTrainer(
            network, transformers.Seq2SeqTrainingArguments(**settings), collate, *rows
        )
        seconds, quality = trainer.train().metrics["train_runtime"], trainer.evaluate()["eval_loss"]
    else:
        rows = [
            [tokenizer(text, max_length=128, truncation=True) | {"label": label} for text, label in frame.to_numpy()]
            for frame in (train, held)
        ]
        network = transformers.AutoModelForSequenceClassification.from_pretrained(model)
        arguments = transformers.TrainingArguments(**settings)
        trainer = transformers.Trainer(network, arguments, transformers.DataCollatorWithPadding(tokenizer), *rows)
        seconds = trainer.train().metrics["train_runtime"]
        arguments.train_sampling_strategy = "random"  # Or the predictions would come back in another order.
        quality = (trainer.predict(rows[1]).predictions.argmax(1) == held["label"]).mean()
print(json.dumps({"rate": len(train) / seconds, "quality": quality}))
