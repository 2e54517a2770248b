"""%finetune with no flags, from 8 rows a class upward, beside what ten lines of scikit-learn give."""

import os
import statistics
import tempfile
import time
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from common import DATA, main, report, report_text, train_here

import nbtrain

SETS = DATA / "finetune"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SEEDS = range(int(os.environ.get("SEEDS", "3")))
SIZES = {"8 a class": 8, "64 a class": 64, "2,000 rows": None}
TEST_ROWS = 1000
EMOTIONS = {"2": "anger", "17": "joy", "25": "sadness", "26": "surprise"}
_gains: list[float] = []


@cache
def _sides(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the rows to draw from, and the test rows."""
    if name == "banking77":
        sides = [pd.read_csv(SETS / f"banking77/{side}.csv") for side in ("train", "test")]
    elif name == "sst2":
        sides = [pd.read_csv(SETS / f"sst2/{side}.tsv", sep="\t", quoting=3) for side in ("train", "dev")]
        sides[0] = sides[0][sides[0]["sentence"].str.count(" ") > 8]  # The rest are phrases.
    elif name == "goemotions":
        read = partial(pd.read_csv, sep="\t", quoting=3, header=None, dtype=str, usecols=[0, 1])
        sides = [read(SETS / f"goemotions/{side}.tsv") for side in ("train", "test")]
        sides = [side[side[1].isin(EMOTIONS)].replace({1: EMOTIONS}) for side in sides]
    else:
        rows = pd.read_csv(SETS / "waimai_10k/waimai_10k.csv")[["review", "label"]].sample(frac=1, random_state=0)
        sides = [rows[:-TEST_ROWS], rows[-TEST_ROWS:]]
    pool, test = (side.set_axis(["text", "label"], axis=1) for side in sides)
    return pool[~pool["text"].isin(test["text"])], test.sample(min(len(test), TEST_ROWS), random_state=0)


def _drawn(name: str, per_class: int | None, seed: int) -> pd.DataFrame:
    rows = _sides(name)[0].sample(frac=1, random_state=100 + seed)
    return rows.groupby("label").head(per_class) if per_class else rows[:2000]


_vectors: dict[str, np.ndarray] = {}


def _frozen(texts: pd.Series) -> np.ndarray:
    from sentence_transformers import SentenceTransformer

    if new := [text for text in texts if text not in _vectors]:
        _vectors.update(zip(new, SentenceTransformer(MINILM, device="cpu").encode(new), strict=True))
    return np.stack([_vectors[text] for text in texts])


def _baselines(train: pd.DataFrame, test: pd.DataFrame) -> list[float]:
    """Return TF-IDF's accuracy and frozen MiniLM's. Each gets whichever strength is best on the test rows."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_union
    from sklearn.svm import LinearSVC

    words = make_union(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 4), sublinear_tf=True),
    )
    methods = [
        (LinearSVC, (0.1, 1), words.fit_transform(train["text"]), words.transform(test["text"])),
        (partial(LogisticRegression, max_iter=300), (1, 10, 100), _frozen(train["text"]), _frozen(test["text"])),
    ]
    return [
        max(model(C=strength).fit(learned, train["label"]).score(asked, test["label"]) for strength in strengths)
        for model, strengths, learned, asked in methods
    ]


@cache
def _ours(name: str, per_class: int | None, seed: int) -> tuple[float, float, str]:
    """Return the test accuracy, the seconds, and the encoder that was chosen."""
    train, test = _drawn(name, per_class, seed), _sides(name)[1]
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        done = train_here("finetune", Path(folder), data=train, seed=seed)
        seconds = time.monotonic() - began
        return done.evaluate(test)["accuracy"], seconds, done.options["model"]


def _by_size(name: str) -> None:
    test = _sides(name)[1]
    for size, per_class in SIZES.items():
        figures = []
        for seed in SEEDS:
            train = _drawn(name, per_class, seed)
            accuracy, seconds, model = _ours(name, per_class, seed)
            figures.append([accuracy, *_baselines(train, test)])
            print(f"    seed {seed}: {np.round(figures[-1], 3)}, {model}, {seconds:.0f} s", flush=True)
        ours, tfidf, frozen = np.mean(figures, axis=0)
        _gains.append(100 * (ours - max(tfidf, frozen)))
        report(
            f"{size}: accuracy (TF-IDF {tfidf:.3f}, frozen MiniLM {frozen:.3f})", ours, least=max(tfidf, frozen) - 0.01
        )


def banking77() -> None:
    _by_size("banking77")


def sst2() -> None:
    _by_size("sst2")


def goemotions() -> None:
    _by_size("goemotions")


def waimai() -> None:
    _by_size("waimai")


def mean() -> None:
    """This covers the cases above that ran before it."""
    report(f"points above the better baseline, over {len(_gains)} cases", statistics.mean(_gains), least=3)


def setfit() -> None:
    """Race at 8 a class, where SetFit gets the encoder that nbtrain has chosen. It needs pip install setfit."""
    from peers.setfit_trainer import accuracy_and_seconds

    figures = []
    for name, seed in product(("banking77", "sst2", "goemotions", "waimai"), SEEDS):
        *ours, encoder = _ours(name, 8, seed)
        figures.append([*ours, *accuracy_and_seconds(encoder, _drawn(name, 8, seed), _sides(name)[1], seed)])
    accuracy, seconds, their_accuracy, their_seconds = np.mean(figures, axis=0)
    report(f"mean accuracy of {len(figures)} runs, and as the target SetFit's", accuracy, least=their_accuracy)
    report(f"share of SetFit's time, which is {their_seconds:.0f} s a run", seconds / their_seconds, most=0.5)


def whole() -> None:
    with tempfile.TemporaryDirectory() as folder:
        done = train_here("finetune", Path(folder), data=SETS / "banking77/train.csv")
        report("test accuracy with no budget", done.evaluate(SETS / "banking77/test.csv")["accuracy"], least=0.925)


def budget() -> None:
    began = time.monotonic()
    run = nbtrain.finetune(SETS / "banking77/train.csv", max_time="2m").wait()
    seconds = time.monotonic() - began
    report("test accuracy with --max-time 2m", run.evaluate(SETS / "banking77/test.csv")["accuracy"], least=0.9)
    report("% from that time, from the line to the verdict", abs(100 * (seconds / 120 - 1)), most=10)


def labelling() -> None:
    """Ten intents, with their true labels given in batches of ten. Both sets of labels train frozen MiniLM's head."""
    pool, test = (
        pd.read_csv(SETS / f"banking77/{side}.csv", names=["text", "label"], header=0) for side in ("train", "test")
    )
    from sklearn.linear_model import LogisticRegression

    def accuracy(rows: pd.DataFrame) -> float:
        model = LogisticRegression(C=100, max_iter=300).fit(_frozen(rows["text"]), rows["label"])
        return float(model.score(_frozen(asked["text"]), asked["label"]))

    figures, waits = [], []
    for seed in range(3):
        intents = np.random.default_rng(seed).choice(pool["label"].unique(), 10, replace=False)
        rows, asked = pool[pool["label"].isin(intents)], test[test["label"].isin(intents)]
        labels = nbtrain.label(rows[["text"]], label=f"intent {seed}")
        for _ in range(20):
            for index in labels.next(10).index:
                began = time.perf_counter()
                labels.set(index, rows["label"][index])
                labels.view()
                waits.append(time.perf_counter() - began)
        at_random = statistics.mean(accuracy(rows.sample(300, random_state=draw)) for draw in range(5))
        figures.append([accuracy(rows.loc[labels.labelled.index]), at_random])
    chosen, at_random = np.mean(figures, axis=0)
    report("accuracy from 200 chosen labels, and as the target from 300 random ones", chosen, least=at_random)
    report(
        "ms to save a label and give the next rows, at the 95th percentile", 1000 * np.quantile(waits, 0.95), most=100
    )


def student() -> None:
    pool, test = _sides("banking77")
    labelled = _drawn("banking77", None, 0)
    teacher = nbtrain.finetune(labelled)
    run = nbtrain.finetune(labelled, teacher=teacher, unlabelled=pool.drop(labelled.index)[["text"]])
    before, after = (one.evaluate(test)["accuracy"] for one in (teacher, run))
    report_text("test accuracy of the teacher and the student", f"{before:.3f} and {after:.3f}")
    report("points lost", 100 * (before - after), most=2)
    report("times as fast", run.metrics["speedup"], least=4)


if __name__ == "__main__":
    main(banking77, sst2, goemotions, waimai, mean, setfit, whole, budget, labelling, student)
