"""%finetune's help with labels, and its further tasks beside the tools that people use for them."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
from common import DATA, TURNS, main, report, report_text
from side_by_side import RACING, Turn, follow, on_defaults_and_tuned, peer_turn, race, training_seconds

import nbtrain

SETS = DATA / "finetune"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def _scratch(name: str, frame: pd.DataFrame) -> Path:
    path = Path(os.environ["NBTRAIN_DIR"], f".{name}.parquet")
    frame.to_parquet(path, index=False)
    return path


def _calibration_error(confidence: pd.Series, right: pd.Series) -> float:
    bins = pd.DataFrame({"gap": confidence - right}).groupby(np.minimum(confidence * 15, 14).astype(int).to_numpy())
    return float(bins["gap"].sum().abs().sum() / len(right))


def banking77() -> None:
    """Measure the calibration on defaults. few_rows.py has the accuracy."""
    run, test = nbtrain.finetune(SETS / "banking77/train.csv"), pd.read_csv(SETS / "banking77/test.csv")
    results = run.predict(test)
    right = results["prediction"] == test["category"]
    report("calibration error of confidence", _calibration_error(results["confidence"], right), most=0.03)
    report("calibration error of score", _calibration_error(results["score"], right))
    for threshold in (0.5, 0.9):
        answered = results["confidence"] >= threshold
        report_text(f"threshold={threshold}", f"answers {answered.mean():.1%}, {right[answered].mean():.1%} rightly")


def suspects() -> None:
    """5% of Banking77's labels are swapped for another at random. One run on defaults, with no folds."""
    frame, random = pd.read_csv(SETS / "banking77/train.csv"), np.random.default_rng(0)
    ids, classes = pd.factorize(frame["category"])
    swapped = random.choice(len(frame), len(frame) // 20, replace=False)
    wrong = ids.copy()
    wrong[swapped] = (ids[swapped] + random.integers(1, len(classes), len(swapped))) % len(classes)
    found = nbtrain.finetune(frame.assign(category=classes[wrong])).suspects
    top = found[: len(swapped)]
    caught = top[top.index.isin(swapped)]
    report(
        f"share of the {len(swapped)} swapped rows among as many top suspects", len(caught) / len(swapped), least=0.8
    )
    report(
        "share of those whose suggestion is the old label",
        (caught["prediction"] == frame["category"][caught.index]).mean(),
    )
    report("suspects", len(found))


def goemotions() -> None:
    names = (SETS / "goemotions/labels.txt").read_text().split()
    data, held, test = (
        pd.read_csv(
            SETS / f"goemotions/{name}.tsv", sep="\t", names=["text", "labels"], usecols=[0, 1], dtype=str
        ).assign(labels=lambda frame: [[names[int(number)] for number in cell.split(",")] for cell in frame["labels"]])
        for name in ("train", "dev", "test")
    )
    given = {"model": os.environ.get("MODEL", MINILM), "epochs": float(os.environ.get("EPOCHS", "2"))}
    metrics = nbtrain.finetune(data, eval=held, test=test, eval_every=1357, **given).metrics
    report_text("model and epochs", f"{given['model']}, {given['epochs']:g}")
    report("evaluation macro F1", metrics["f1"])
    report(
        f"test macro F1 ({metrics['test_f1_low']:.3f} to {metrics['test_f1_high']:.3f})", metrics["test_f1"], least=0.48
    )
    report("test micro F1", metrics["test_micro_f1"])


def xquad() -> None:
    """Both sides get the same questions, model, rate, batch and windows. Every fifth article is held out."""
    articles = json.loads((SETS / "xquad/xquad.en.json").read_text())["data"]
    files = [Path(os.environ["NBTRAIN_DIR"], f".xquad-{name}.json") for name in ("train", "test")]
    for path, is_test in zip(files, (False, True), strict=True):
        path.write_text(json.dumps({"data": [one for n, one in enumerate(articles) if (n % 5 == 0) == is_test]}))
    model, lr, batch_size, epochs = os.environ.get("MODEL", MINILM), 2e-4, 12, 2
    given = {"model": model, "lr": lr, "batch_size": batch_size, "epochs": epochs, "eval_every": 10**6}
    metrics = nbtrain.finetune(files[0], eval=files[1], **given).metrics
    report_text("questions to train on and to score", f"{metrics['train_rows']} and {metrics['eval_rows']}")
    report("exact match", metrics["exact_match"])
    report(f"F1 ({metrics['f1_low']:.3f} to {metrics['f1_high']:.3f})", metrics["f1"])
    theirs = peer_turn("plain_qa.py", 0, model, *files, lr, batch_size, epochs).quality
    report("F1 of transformers' recipe", theirs)
    report("ours less theirs", metrics["f1"] - theirs, least=-0.02)


def dialogsum() -> None:
    """Trains on the 500 dev dialogues, and is scored greedily on 250 test dialogues, against the closest summary."""
    model, prefix, lr, batch_size, epochs = "google/flan-t5-small", "summarize: ", 5e-4, 8, 1
    train, test = (pd.read_json(SETS / f"dialogsum/dialogsum.{name}.jsonl", lines=True) for name in ("dev", "test"))
    test["summary"] = test[["summary1", "summary2", "summary3"]].to_numpy().tolist()
    train, test = train[["dialogue", "summary"]], test[["dialogue", "summary"]][:250]
    given = {"model": model, "prefix": prefix, "lr": lr, "batch_size": batch_size, "epochs": epochs}
    files = _scratch("dialogues", train), _scratch("dialogues-test", test)
    ours, theirs = [], []
    for seed in range(TURNS):
        # With one evaluation at the end, the test rows choose nothing, and the one at step 0 scores the untuned model.
        metrics = nbtrain.finetune(train, eval=test, eval_every=10**6, precision="fp32", seed=seed, **given).metrics
        ours.append(100 * metrics["rouge_l"])
        theirs.append(
            100 * peer_turn("plain_summaries.py", seed, model, *files, prefix, lr, batch_size, epochs).quality
        )
    report("untuned ROUGE-L", before := 100 * metrics["rouge_l_before"])
    for name, scores, least in (("ROUGE-L", ours, before + 5), ("Seq2SeqTrainer's ROUGE-L", theirs, None)):
        report(f"{name} ({min(scores):.2f} to {max(scores):.2f} in {TURNS} turns)", float(np.mean(scores)), least=least)
    report("ours less theirs", float(np.mean(ours) - np.mean(theirs)), least=0)


def retrieval() -> None:
    """Each Banking77 text is paired with another of its intent. Each test text then searches the other ones."""
    train, test = (pd.read_csv(SETS / f"banking77/{name}.csv") for name in ("train", "test"))
    shuffled = train.sample(frac=1, random_state=0)
    partners = shuffled.groupby("category")["text"].transform(lambda texts: np.roll(texts, 1))
    pairs = pd.DataFrame({"anchor": shuffled["text"], "positive": partners})[: int(os.environ.get("PAIRS", len(train)))]
    files, lr, batch_size = (_scratch("pairs", pairs), _scratch("intents", test)), 1e-4, 32
    given = {"model": MINILM, "epochs": 1, "lr": lr, "batch_size": batch_size, "eval": 0, **RACING}
    runs = []

    def ours(seed: int) -> Turn:
        runs.append(nbtrain.finetune(files[0], seed=seed, **given))
        events, peak = follow(runs[-1])
        return Turn(len(pairs) / training_seconds(events), _ndcg(runs[-1].embed(test["text"]), test["category"]), peak)

    def theirs(seed: int, setup: str) -> Turn:
        return peer_turn(
            "sentence_trainer.py", seed, setup, MINILM, *files, runs[-1].options["precision"], lr, batch_size
        )

    report("pairs", len(pairs))
    race(ours, on_defaults_and_tuned("sentence-transformers", theirs, 1.5), "nDCG@10")


def _ndcg(vectors: np.ndarray, labels: pd.Series) -> float:
    from sklearn.metrics import ndcg_score

    others, same = ~np.eye(len(labels), dtype=bool), labels.to_numpy()[:, None] == labels.to_numpy()
    gains, scores = (matrix[others].reshape(len(labels), -1) for matrix in (same, vectors @ vectors.T))
    return float(ndcg_score(gains, scores, k=10, ignore_ties=True))


if __name__ == "__main__":
    main(banking77, suspects, goemotions, xquad, dialogsum, retrieval)
