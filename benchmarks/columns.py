"""Text with columns, beside the text alone and beside what scikit-learn and LightGBM make of the same columns."""

import os
import tempfile
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import pandas as pd
from common import DATA, main, report, report_text, train_here

from nbtrain.data.sample_tickets import ticket

SEEDS = range(int(os.environ.get("SEEDS", "1")))


def _peers(train: pd.DataFrame, test: pd.DataFrame, texts: list[str], columns: list[str]) -> dict[str, np.ndarray]:
    """Return each peer's chances for the test rows. Its settings are chosen by three folds of the training rows."""
    from lightgbm import LGBMClassifier
    from sklearn.compose import make_column_transformer
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    def plain(rows: pd.DataFrame) -> pd.DataFrame:
        times = {name: pd.to_datetime(rows[name]).astype("int64") for name in columns if name == "opened"}
        return rows.assign(words=rows[texts].fillna("").agg(" ".join, axis=1), **times)

    numbers = [name for name in columns if pd.api.types.is_numeric_dtype(plain(train)[name])]
    encoder = make_column_transformer(
        (TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, min_df=2), "words"),
        (StandardScaler(), numbers),
        (OneHotEncoder(handle_unknown="ignore"), [name for name in columns if name not in numbers]),
    )
    learned, asked = encoder.fit_transform(plain(train)), encoder.transform(plain(test))
    trees = {"n_estimators": [100, 400], "num_leaves": [7, 31], "min_child_samples": [5, 20]}
    peers = {
        "logistic regression": (LogisticRegression(max_iter=1000), {"C": [0.3, 1, 3, 10, 30, 100]}),
        "LightGBM": (LGBMClassifier(learning_rate=0.05, verbose=-1, n_jobs=1), trees),
    }
    search = partial(GridSearchCV, scoring="roc_auc", cv=3)
    return {name: search(*peer).fit(learned, train["label"]).predict_proba(asked)[:, 1] for name, peer in peers.items()}


def _compare(sides: list[tuple[pd.DataFrame, pd.DataFrame]], texts: list[str], columns: list[str]) -> None:
    """The first of the `texts` is the main one. Labels are 0 and 1."""
    from sklearn.metrics import roc_auc_score

    figures: list[dict[str, Any]] = []
    for seed, (train, test) in enumerate(sides):
        peers = _peers(train, test, texts, columns)
        own = {
            name: (roc_auc_score(test["label"], p), np.mean((p > 0.5) == test["label"])) for name, p in peers.items()
        }
        for name, features in {"ours": [*texts[1:], *columns], "the text alone": None}.items():
            with tempfile.TemporaryDirectory() as folder:
                given = {"text": texts[0], "label": "label", "seed": seed} | (
                    {"features": features} if features else {}
                )
                metrics = train_here("finetune", Path(folder), data=train, **given).evaluate(test)
            own[name] = metrics["roc_auc"], metrics["accuracy"]
            print(f"    seed {seed}: {own}", flush=True)
        figures.append(own)
    means = {name: np.mean([own[name] for own in figures], axis=0) for name in figures[0]}
    ours = means.pop("ours")
    report_text(f"rows to train on and to test, in {len(sides)} draws", f"{len(train):,} and {len(test):,}")
    for place, metric in enumerate(("AUC", "accuracy")):
        others = ", ".join(f"{name} {values[place]:.4f}" for name, values in means.items())
        report(f"{metric} ({others})", ours[place], least=max(values[place] for values in means.values()))


def clothing() -> None:
    rows = pd.read_parquet(next((DATA / "finetune/clothing_reviews").glob("*.parquet")))
    rows = rows.dropna(subset="Review Text").drop(columns="Rating").rename(columns={"Recommended IND": "label"})
    draws = (rows.sample(3200, random_state=seed) for seed in SEEDS)
    columns = ["Age", "Positive Feedback Count", "Division Name", "Department Name", "Class Name"]
    _compare([(draw[:1200], draw[1200:]) for draw in draws], ["Review Text", "Title"], columns)


def tickets() -> None:
    """These are generated. A ticket is urgent above an amount that depends on what its text asks for."""
    sides = []
    for random in (Random(100 + seed) for seed in SEEDS):
        rows = pd.DataFrame([ticket(random) for _ in range(4000)]).drop_duplicates("text")
        rows["label"] = (rows["label"] == "urgent").astype(int)
        sides.append((rows[:600], rows[600:2600]))
    _compare(sides, ["text"], ["amount", "plan", "opened"])


if __name__ == "__main__":
    main(clothing, tickets)
