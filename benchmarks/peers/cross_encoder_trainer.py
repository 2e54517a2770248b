"""sentence-transformers' cross-encoder trainer on WikiQA, with the rate and the warm-up that its guide advises."""

import json
import os
import sys
import tempfile
from pathlib import Path

import datasets
import pandas as pd
import torch
from sentence_transformers.cross_encoder import CrossEncoder, CrossEncoderTrainer, CrossEncoderTrainingArguments
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss

from nbtrain.training.ranks import has_bf16


def test_mrr(model: CrossEncoder, folder: Path) -> float:
    samples = [
        {"query": question, "positive": list(rows["passage"][is_match]), "negative": list(rows["passage"][~is_match])}
        for question, rows in pd.read_csv(folder / "test.csv").groupby("question")
        for is_match in [rows["label"] == 1]
    ]
    return float(CrossEncoderRerankingEvaluator(samples, at_k=10)(model)["mrr@10"])


if __name__ == "__main__":
    folder, model = Path(sys.argv[1]), CrossEncoder(sys.argv[2])
    pairs = pd.read_csv(folder / "train.csv")[["question", "passage", "label"]].astype({"label": float})
    with tempfile.TemporaryDirectory() as scratch:
        arguments = CrossEncoderTrainingArguments(
            scratch,
            num_train_epochs=1,
            learning_rate=2e-5,
            warmup_steps=0.1,
            per_device_train_batch_size=32,
            optim="adamw_torch_fused",
            bf16=has_bf16(model.device),
            use_cpu=not torch.cuda.is_available(),
            seed=int(os.environ["SEED"]),
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
        )
        rows = datasets.Dataset.from_pandas(pairs, preserve_index=False)
        trainer = CrossEncoderTrainer(model, arguments, rows, loss=BinaryCrossEntropyLoss(model))
        seconds = trainer.train().metrics["train_runtime"]
    print(json.dumps({"rate": len(pairs) / seconds, "quality": test_mrr(model, folder)}))
