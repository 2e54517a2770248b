"""SetFit as its paper and its docs advise: 20 pairs of each kind for a row, batches of 16, and a cap on the steps."""

import math
import tempfile
import time

import pandas as pd

MOST_STEPS = 300


def accuracy_and_seconds(encoder: str, train: pd.DataFrame, test: pd.DataFrame, seed: int) -> tuple[float, float]:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    began, classes = time.monotonic(), pd.Index(train["label"].unique())
    rows = Dataset.from_dict({"text": train["text"].tolist(), "label": classes.get_indexer(train["label"])})
    with tempfile.TemporaryDirectory() as folder:
        model = SetFitModel.from_pretrained(encoder, device="cpu")
        settings = TrainingArguments(
            folder,
            batch_size=16,
            num_iterations=20,
            max_steps=min(math.ceil(2 * 20 * len(train) / 16), MOST_STEPS),
            seed=seed,
            save_strategy="no",
            report_to="none",
            show_progress_bar=False,
        )
        Trainer(model=model, args=settings, train_dataset=rows).train()
    seconds = time.monotonic() - began
    predicted = classes[model.predict(test["text"].tolist(), as_numpy=True)]
    return float((predicted == test["label"].to_numpy()).mean()), seconds
