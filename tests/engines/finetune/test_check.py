"""What is inferred, reported and refused before anything is launched."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nbtrain
from nbtrain import InputError
from nbtrain.data import samples

REVIEWS = samples.make("reviews")[:200]


def check(data=REVIEWS, **options):
    return nbtrain.finetune(data, check=True, **options)


def test_check_trains_nothing_and_reports():
    report = check()
    assert (report.train_rows, report.eval_rows) == (200, 200) and "--folds 3" in report.choices
    assert report.tables["Labels"]["label"].tolist() == ["mixed", "negative", "positive"]
    assert not Path("nbtrain_runs").exists()


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (np.arange(200) % 20, "classify"),
        (np.arange(200) % 21, "regress"),
        (np.arange(200) % 2 + 0.5, "regress"),
        (np.arange(200) % 2 == 0, "classify"),
    ],
)
def test_the_task_follows_from_the_labels(labels, task):
    assert f"--task {task}" in check(REVIEWS.assign(label=labels)).choices


def test_columns_are_inferred_only_when_that_is_plain():
    frame = pd.DataFrame({"id": range(200), "body": REVIEWS["text"], "verdict": REVIEWS["label"]})
    assert {"--text body", "--label verdict"} <= set(check(frame).choices)
    assert "--task lm" in check(frame[["id", "body"]]).choices
    assert "--task ner" in check("sample:trips").choices
    with pytest.raises(InputError, match=r"Which column .* is the label.*--label verdict"):
        check(frame.assign(shop=list("ab") * 100))


def test_the_default_model_suits_the_language():
    assert (
        "--model sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
        in check(REVIEWS.assign(text=[f"第{n}次来很好吃" for n in range(200)])).choices
    )


def test_label_spellings_are_merged_with_a_note():
    report = check(REVIEWS.assign(label=["yes", "yes", "Yes ", "no", "no", "NO.", "no", "yes"] * 25))
    assert report.tables["Labels"]["label"].tolist() == ["no", "yes"]
    assert "'NO.' into 'no'" in " ".join(report.notes)


def test_missing_rows_are_dropped_counted_and_named():
    frame = REVIEWS.set_axis([f"r{n}" for n in range(200)]).copy()
    frame.loc[["r3", "r9"], "text"] = [None, "  "]
    frame.loc["r20", "label"] = None
    frame.loc[["r30", "r31"], "text"] = ["null", "NA"]
    report = check(frame)
    assert report.train_rows == report.eval_rows == 197
    assert "2 rows with no text (index r3, r9)" in repr(report)
    assert "1 row with no label (index r20)" in repr(report)


def test_the_positive_class():
    assert "--positive rare" in check(REVIEWS.assign(label=["rare", "usual", "usual", "usual"] * 50)).choices
    assert "--positive 1" in check(REVIEWS.assign(label=[0, 1, 1, 1] * 50)).choices


def test_trouble_in_the_data_is_pointed_out():
    train = REVIEWS.copy()
    train.loc[0, "label"] = "postive"
    warnings = " ".join(check(train, eval=REVIEWS[:20].assign(label=["new", "mixed"] * 10), keep_overlap=True).warnings)
    assert "Only one training row has the label postive" in warnings
    assert "10 evaluation rows will count as wrong" in warnings
    assert "are trained on and also in the evaluation data" in warnings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "txt"}, "no column 'txt'.*Did you mean text"),
        ({"epoch": 1}, "Did you mean epochs"),
        ({"lr": "fast"}, "--lr takes a number"),
        ({"batch_size": 0}, "must be 1 or more"),
        ({"lr": 1e-3, "learning_rate": 1e-4}, "given twice"),
        ({"eval": 1.5}, "between 0 and 1"),
        ({"max_time": "soon"}, "such as 90s"),
        ({"best_by": "acuracy"}, "Did you mean accuracy"),
        ({"best_by": "roc_auc"}, "not a metric here"),
        ({"positive": "good"}, "not a label"),
        ({"model": "./nowhere"}, "neither a folder"),
        ({"task": "regress"}, "row 0, column label"),
        ({"task": "lm", "positive": "a"}, "--positive is for --task classify"),
        ({"text": "label", "label": "label"}, "both --text and --label"),
        ({"eval": REVIEWS.rename(columns={"label": "y"})}, "no column 'label'"),
        ({"eval": REVIEWS.assign(label=7, text="Another text.")}, "No evaluation label occurs"),
        ({"trainer_arg": "learning_rate=1"}, "Use --lr"),
        ({"trainer_arg": "max_grad_nrm=1"}, "Did you mean max_grad_norm"),
        ({"name": "../outside"}, "no slashes"),
        ({"data": REVIEWS.assign(label="same")}, "needs two or more"),
        ({"data": "sample:review"}, "Did you mean reviews"),
        (
            {"data": pd.DataFrame({"tokens": [["a", "b"]] * 3, "tags": [["O", "B-X"]] * 2 + [["O"]]})},
            "row 2: 2 tokens but 1 tag",
        ),
    ],
)
def test_mistakes_are_refused_before_launch(options, message):
    with pytest.raises(InputError, match=message):
        nbtrain.finetune(**{"data": REVIEWS} | options)
    assert not list(Path().glob("nbtrain_runs/*/run.json"))


def test_a_secret_is_refused_and_not_repeated():
    with pytest.raises(InputError, match="is a secret") as refusal:
        check(trainer_arg="hub_token=hf_123")
    assert "hf_123" not in str(refusal.value)


def test_a_missing_extra_names_the_command():
    script = "import sys, nbtrain; sys.modules['peft'] = None; nbtrain.finetune('sample:reviews')"
    assert (
        'pip install ".[finetune]"'
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


def test_a_rare_class_is_evaluated():
    rows = pd.DataFrame({"text": [f"this is review {n}" for n in range(100)], "label": [0] * 96 + [1] * 4})
    assert check(rows, eval=0.1).tables["Labels"]["eval"].tolist() == [9, 1]


def test_the_one_other_column_is_the_label():
    prices = np.random.default_rng(0).permutation(200) * 7
    assert "--task regress" in check(REVIEWS[["text"]].assign(price=prices)).choices
    intents = ["I would like a refund please", "I want to book a table"] * 100
    assert "--label intent" in check(pd.DataFrame({"utterance": REVIEWS["text"], "intent": intents})).choices


def test_a_large_sorted_file_is_not_judged_by_its_head(monkeypatch):
    monkeypatch.setattr("nbtrain.data.reader._QUICK_BYTES", 10)
    monkeypatch.setattr("nbtrain.data.reader._QUICK_ROWS", 20)
    REVIEWS.assign(label=np.arange(200) // 25 / 2).to_csv("sorted.csv", index=False)
    assert "--task regress" in check("sorted.csv").choices


def test_every_engine_points_out_leaks_and_conflicts():
    clicks = samples.make("clicks")[:400].drop(columns="interests")
    flipped = pd.concat([clicks, clicks[:2].assign(clicked=lambda rows: 1 - rows["clicked"])])
    report = repr(nbtrain.widedeep(flipped, eval=clicks[:50], ignore="impression_id", check=True))
    assert "left 52 rows out of training" in report and "2 sets of equal rows have conflicting" in report
    with pytest.raises(nbtrain.InputError, match="row 0: the label 'maybe' is neither"):
        nbtrain.widedeep(clicks, eval=clicks.assign(clicked="maybe"), check=True)

    pairs = samples.make("preferences")[:100]
    swapped = pd.concat([pairs, pairs[:1].rename(columns={"chosen": "rejected", "rejected": "chosen"})])
    report = repr(nbtrain.rlhf(swapped, eval=pairs[50:], check=True))
    assert "conflicting preferences for 1 prompt" in report and "left 50 rows out of training" in report

    phrases = samples.make("phrases")[:100]
    report = repr(
        nbtrain.nmt_compress(pd.concat([phrases, phrases[:3].assign(de="Nein.")]), eval=phrases[9:21], check=True)
    )
    assert "left 12 rows out of training" in report and "differing translations of 3 sentences" in report

    scenes = samples.make("scenes")[:60]
    report = repr(nbtrain.caption(scenes, eval=scenes[:20], decoder="lstm", max_length=5, check=True))
    assert "left 20 rows out of training" in report and "--max-length 7 keeps all" in report
