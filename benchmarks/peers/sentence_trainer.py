"""sentence-transformers' trainer on pairs. Tuned, it warms up and keeps duplicates out of a batch."""

import json
import os
import sys
import tempfile

import datasets
import numpy as np
import pandas as pd
import torch
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sklearn.metrics import ndcg_score

setup, name, train_file, test_file, precision, lr, batch_size = sys.argv[1:]
pairs, test = map(pd.read_parquet, (train_file, test_file))
model = SentenceTransformer(name)

with tempfile.TemporaryDirectory() as scratch:
    settings = {
        "num_train_epochs": 1, "learning_rate": float(lr), "per_device_train_batch_size": int(batch_size),
        "save_strategy": "no", "disable_tqdm": True, "seed": int(os.environ["SEED"]), "report_to": "none",
        "use_cpu": not torch.cuda.is_available(), precision: True,
    }  # fmt: skip
    settings.pop("fp32", None)
    if setup == "tuned":
        settings |= {"batch_sampler": "no_duplicates", "warmup_steps": 0.06, "optim": "adamw_torch_fused"}
    trainer = SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(scratch, **settings),
        datasets.Dataset.from_pandas(pairs, preserve_index=False),
        loss=MultipleNegativesRankingLoss(model),
    )
    seconds = trainer.train().metrics["train_runtime"]

vectors, labels = model.encode(test["text"].tolist(), normalize_embeddings=True), test["category"].to_numpy()
others = ~np.eye(len(test), dtype=bool)
gains, scores = (matrix[others].reshape(len(test), -1) for matrix in (labels[:, None] == labels, vectors @ vectors.T))
print(json.dumps({"rate": len(pairs) / seconds, "quality": float(ndcg_score(gains, scores, k=10, ignore_ties=True))}))
