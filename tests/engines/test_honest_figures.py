"""Noise is never called better, copies do not flatter a figure, and the baseline is a real one."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import FOODS, WEATHER, easy
from in_process import InProcess, finetune, finished_run

from nbtrain.data import snapshots
from nbtrain.engines.finetune.tasks.multilabel import Multilabel
from nbtrain.engines.finetune.tasks.qa import Questions
from nbtrain.training.evaluation import accuracy_of, luck_of
from nbtrain.training.verdict import Baseline, compare

ACCURACY = accuracy_of()


def word_salad(random, rows):
    return [" ".join(random.choice([*FOODS, *WEATHER], 6)) for _ in range(rows)]


def verdict_of(done):
    return next(event for event in done.events if event["kind"] == "verdict")


def test_over_groups_of_noise_intervals_cover_and_few_verdicts_are_better():
    covered = better = 0
    units = np.repeat(np.arange(10), 30)
    for seed in range(100):
        random = np.random.default_rng(seed)
        ours, theirs = (
            {"truth": np.ones(300, bool), "prediction": random.random(300) < random.random(10)[units]} for _ in range(2)
        )
        low, high = ACCURACY.interval(ours, units)
        baseline = Baseline.of({"accuracy": ACCURACY}, "accuracy", theirs, "guessing gives")
        covered += low <= 0.5 <= high
        better += compare(baseline, {"accuracy": ACCURACY.value(ours)}, ACCURACY, ours, units).standing == "better"
    assert covered >= 90 and better <= 6


def test_the_best_of_several_evaluations_is_charged_for_its_luck():
    def luck(*curve):
        metrics = {"accuracy": max(curve), "accuracy_low": max(curve) - 0.1, "accuracy_high": max(curve) + 0.1}
        return luck_of("accuracy", metrics, [{"accuracy": value} for value in curve])

    assert luck(0.52, 0.5, 0.58, 0.3, 0.52) == pytest.approx(0.05)
    assert luck(0.5, 0.52, 0.55, 0.58) == 0


def test_a_steady_gain_shows_row_by_row_though_the_intervals_overlap():
    truth = np.ones(200, bool)
    ours, theirs = ({"truth": truth, "prediction": np.arange(200) < right} for right in (110, 100))
    baseline = Baseline.of({"accuracy": ACCURACY}, "accuracy", theirs, "guessing gives")
    assert ACCURACY.interval(ours)[0] < baseline.value
    assert compare(baseline, {"accuracy": 0.55}, ACCURACY, ours, None).standing == "better"


def test_texts_that_repeat_with_other_punctuation_teach_nothing_of_the_evaluation(bert):
    random = np.random.default_rng(0)
    texts, labels = word_salad(random, 150), random.choice(["heads", "tails"], 150).tolist()
    spelt = [*texts, *(f"{text.upper()}!" for text in texts), *(text.replace(" ", ",  ") for text in texts)]
    done = finetune(pd.DataFrame({"text": spelt, "label": labels * 3}), model=bert, eval=0.3, max_steps=20)
    held = snapshots.load(Path("work/train/predictions.parquet")).index
    assert set(np.bincount(held % 150)) == {0, 3}
    assert verdict_of(done)["outcome"] != "better" and "on 135 rows in 45 groups" in done.said("verdict")


def test_a_click_log_whose_rows_each_occur_three_times():
    random = np.random.default_rng(0)
    ids = {name: [f"{name}{number}" for number in random.integers(2000, size=1000)] for name in ("user", "item")}
    log = pd.concat([pd.DataFrame(ids | {"clicked": random.integers(2, size=1000)})] * 3, ignore_index=True)
    done = InProcess("widedeep", {"data": log, "epochs": 3}).train()
    held = snapshots.load(Path("work/train/predictions.parquet")).index
    assert set(np.bincount(held % 1000)) == {0, 3} and 200 < len(held) < 400
    assert done.metrics["auc_low"] < 0.5 < done.metrics["auc_high"] and verdict_of(done)["outcome"] != "better"
    assert [one["method"] for one in verdict_of(done)["baselines"]] == ["logistic regression", "gradient boosting"]


def test_rows_of_a_few_small_categories_are_not_copies():
    random = np.random.default_rng(0)
    log = pd.DataFrame({name: random.choice(list("abcdef"), 1000) for name in ("shape", "colour", "size")})
    done = InProcess("widedeep", {"data": log.assign(clicked=log["shape"] < "c"), "max_steps": 2}).train()
    assert done.metrics["eval_rows"] == 100 and "repeat" not in done.said("note")


def test_an_undertrained_model_is_worse_than_tfidf_and_doubts_no_label(bert, tmp_path):
    run = finished_run(tmp_path / "runs", "finetune", easy(rows=400), model=bert, eval=0.3, max_steps=2, lr=1e-6)
    assert run.verdict.outcome == "worse" and "worse than TF-IDF" in run.verdict.text
    assert run.baselines["value"].max() == run.metrics["baseline_accuracy"] > 0.95 > run.baselines["value"].min()
    assert run.suspects.empty and len(run.corrected) == 400


def test_thresholds_do_not_flatter_the_f1_of_noise():
    random = np.random.default_rng(0)
    task = Multilabel(text=["text"], label="labels", classes=list(range(40)))
    rows = pd.DataFrame({"text": word_salad(random, 40)})
    tally = {"truth": random.random((40, 40)) < 0.4, "probabilities": random.random((40, 40)), "unseen": np.zeros(40)}
    tuned = task.tuned(tally)
    assert tuned.measures["f1"].value(tuned.cross_fitted(tally, rows)) < tuned.measures["f1"].value(tally) - 0.02


def test_a_label_that_the_model_predicts_is_no_suspect():
    task = Multilabel(text=["text"], label="labels", classes=["rare", "common"], thresholds=[0.05, 0.5])
    rows = pd.DataFrame({"labels": [["rare"], ["common"]]})
    assert task.is_suspect(rows, np.array([0.9, 0.9]), np.array([0, 1])).tolist() == [False, True]


def test_answers_that_were_all_right_leave_a_weak_one_doubtful():
    task = Questions(text=["question", "context"], label="answer")
    tuned = task.tuned({"score": np.linspace(0.9, 0.999, 100), "exact_match": np.ones(100)})
    weak, strong = tuned.confidence({"score": np.array([0.05, 0.99])})
    assert weak < 0.5 and strong == pytest.approx(0.99, abs=0.01)
