"""Whether a figure can be trusted: verdicts and intervals on pure noise, and what --replay saves from forgetting."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import DATA, main, report, train_here

import nbtrain

SEEDS = int(os.environ.get("SEEDS", "100"))
QUICK = {"model": "google/bert_uncased_L-2_H-128_A-2", "max_steps": 60, "lr": 1e-3}
WORDS = (DATA / "finetune/wikitext2/valid.txt").read_text().lower().split() if DATA.is_dir() else []


def _chances(random: np.random.Generator, rows: int, has_groups: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's group, and its chances of three labels. Each group leans its own way."""
    groups = np.arange(rows) // 10 if has_groups else np.arange(rows)
    return groups, random.random((rows, 3))[groups] if has_groups else np.full((rows, 3), 0.5)


def _texts(random: np.random.Generator, rows: int, has_groups: bool, several: bool) -> pd.DataFrame:
    words = sorted({word for word in WORDS[:50_000] if word.isalpha()})
    groups, chances = _chances(random, rows, has_groups)
    names, bodies = random.choice(words, (rows, 2)), random.choice(words, (rows, 4))
    marks = random.random((rows, 3)) < chances
    labels = (
        [[name for name, mark in zip("abc", row, strict=True) if mark] for row in marks] if several else marks[:, 0]
    )
    texts = [" ".join([*name, *body]) for name, body in zip(names[groups], bodies, strict=True)]
    return pd.DataFrame({"text": texts, "label": labels, "author": groups})


def _clicks(random: np.random.Generator, rows: int, has_groups: bool) -> pd.DataFrame:
    groups, chances = _chances(random, rows, has_groups)
    ids = {name: [f"{name}{number}" for number in random.integers(rows, size=rows)] for name in ("user", "item")}
    return pd.DataFrame(ids | {"label": random.random(rows) < chances[:, 0], "author": groups.astype(str)})


def _with_copies(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.drop(columns="author")
    if "text" not in rows:
        return pd.concat([rows] * 3, ignore_index=True)
    spelt = [rows["text"], rows["text"].str.upper() + "!", rows["text"].str.replace(" ", ",  ")]
    return pd.concat([rows.assign(text=texts) for texts in spelt], ignore_index=True)


def _on_noise(engine: str, metric: str, make: Callable[..., pd.DataFrame], **options: Any) -> None:
    """Even seeds have 200 rows three times over, and odd seeds 100 groups of 10. The truth is measured on new rows."""
    better = covered = 0
    for seed in range(SEEDS):
        random, has_groups = np.random.default_rng(seed), bool(seed % 2)
        data = make(random, 1000, True) if has_groups else _with_copies(make(random, 200, False))
        with tempfile.TemporaryDirectory() as folder:
            given = options | {"data": data, "seed": seed, "group": "author" if has_groups else None}
            done = train_here(engine, Path(folder), **given)
            truth = done.evaluate(make(random, 2000, has_groups))[metric] if engine == "finetune" else 0.5
        better += done.outcome == "better"
        covered += done.metrics.get(f"{metric}_low", 0) <= truth <= done.metrics.get(f"{metric}_high", 1)
    report(f'verdicts that say "better", of {SEEDS}', better, most=0.06 * SEEDS)
    report(f"intervals that cover the truth, of {SEEDS}", covered, least=0.9 * SEEDS)


def classifier() -> None:
    _on_noise("finetune", "accuracy", lambda *given: _texts(*given, several=False), **QUICK)


def multilabel() -> None:
    _on_noise("finetune", "f1", lambda *given: _texts(*given, several=True), **QUICK)


def clicks() -> None:
    _on_noise("widedeep", "auc", _clicks)


def replay() -> None:
    """A narrow task: name the intent of a question to a bank."""
    rows = pd.read_csv(DATA / "finetune/banking77/train.csv")
    rows = rows[rows["category"].isin(rows["category"].unique()[:10])].sample(520, random_state=0)
    rows = rows.set_axis(["prompt", "response"], axis=1)
    given = {"stages": "sft", "eval": rows[320:], "max_steps": 40, "eval_every": 40, "lr": 2e-4}
    plain, replayed = (nbtrain.rlhf(rows[:320], replay=share, **given).metrics for share in (None, 0.2))
    report("forgetting without --replay", plain["forgetting"])
    report("forgetting with --replay 0.2", replayed["forgetting"], most=plain["forgetting"] / 2)
    losses = [np.log(metrics["sft_perplexity"]) for metrics in (plain, replayed)]
    report("loss on the task without --replay", losses[0])
    report("loss on the task with it", losses[1], most=1.05 * losses[0])


if __name__ == "__main__":
    main(classifier, multilabel, clicks, replay)
