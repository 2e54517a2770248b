"""Splits that survive corrections, suspects and their review, folds, calibration, and the user's own code."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from helpers import easy, largest_difference, without_dropout
from in_process import InProcess, finetune, finished_run, serve_here
from sklearn import metrics as sklearn

import nbtrain
from nbtrain import InputError
from nbtrain.core.options import convert_given, declared
from nbtrain.data import samples, snapshots
from nbtrain.data.findings import Findings
from nbtrain.engines.finetune.data import prepare, read_data
from nbtrain.engines.finetune.engine import ENGINE
from nbtrain.engines.finetune.tasks.calibration import calibration_error, coverage_curve
from nbtrain.engines.finetune.tasks.classify import Classify, confusion
from nbtrain.engines.finetune.tasks.multilabel import Multilabel
from nbtrain.engines.finetune.tasks.whole_text import weakest
from nbtrain.training import review
from nbtrain.training.context import Stopped
from nbtrain.training.reporter import Reporter
from nbtrain.widgets.view_model import RunView

QUICK = {"lr": 5e-3, "batch_size": 16, "eval_every": 999}
REVIEWS = samples.make("reviews")[:300]
SWAPPED = [f"r{n}" for n in range(3, 200, 20)]


def held_out(frame, **given):
    options = ENGINE.options(**convert_given(declared(ENGINE.options), {"data": frame, "eval": 0.1, **given}))
    options = ENGINE.check(options, thorough=False)[0]
    return set(prepare(options, read_data(options), Findings()).eval.index)


def noisy(labels=("food", "weather")):
    frame = easy(labels).assign(note="kept")
    frame.loc[SWAPPED, "label"] = [labels[label == labels[0]] for label in frame.loc[SWAPPED, "label"]]
    return frame


@pytest.fixture(autouse=True)
def served_here(monkeypatch):
    serve_here(monkeypatch)


@pytest.fixture(scope="module")
def bert(bert, tmp_path_factory):
    """From the usual small weights, noisy labels leave so tiny a model at chance for a hundred steps."""
    folder = shutil.copytree(bert, tmp_path_factory.mktemp("lively") / "bert")
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(bert, initializer_range=0.1)
    transformers.BertModel(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def run(bert, tmp_path_factory):
    given = QUICK | {"model": bert, "epochs": 8, "eval": 0.3, "lr": 3e-3, "batch_size": 8}
    return finished_run(tmp_path_factory.mktemp("runs"), "finetune", noisy(), **given)


def test_correcting_labels_moves_no_row():
    changed = REVIEWS.assign(label=REVIEWS["label"].mask(REVIEWS.index % 7 == 0, "mixed"))
    assert held_out(changed) == held_out(REVIEWS) == held_out(REVIEWS[::-1]) != held_out(REVIEWS, seed=1)
    assert held_out(changed, stratify=True) != held_out(REVIEWS, stratify=True)


def test_swapped_labels_are_the_top_suspects(run):
    top = run.suspects[: len(SWAPPED)]
    assert sorted(top.index) == sorted(SWAPPED)
    assert top["prediction"].tolist() == easy().loc[top.index, "label"].tolist()
    assert set(top["judged"]) == {"in training", "held out"}
    assert run.suspects["score"].is_monotonic_decreasing


def test_decisions_come_back_as_data_with_the_same_split(run):
    view = RunView(run._folder)
    view.refresh()
    rows = view.section("review")["rows"]
    for row, action in zip(rows, ("keep", "relabel", "drop", "drop", "drop", "drop"), strict=False):
        review.decide(run.path, {"position": row["position"], "action": action, "label": row["suggestion"]})
    with (run.path / review.DECISIONS).open("a") as file:
        file.write('{"position": 1, "act')  # As a power cut leaves it.
    review.decide(run.path, {"position": rows[5]["position"], "action": "undo"})
    assert "review" in view.refresh()
    assert Counter(one["action"] for one in view.section("review")["decisions"].values()) == {
        "keep": 1,
        "relabel": 1,
        "drop": 3,
    }

    reopened, names = nbtrain.open_run(run.path), [row["row"] for row in rows]
    assert reopened.suspects["decision"][:6].fillna("").tolist() == ["keep", "relabel", "drop", "drop", "drop", ""]
    expected = noisy().drop(names[2:5])
    expected.loc[names[1], "label"] = easy().loc[names[1], "label"]
    pd.testing.assert_frame_equal(reopened.corrected[expected.columns], expected)
    assert held_out(reopened.corrected, eval=0.3) == set(run.predictions.index) - set(names[2:5])

    place = {"position": rows[0]["position"]}
    for bad in ([], {"position": -1, "action": "keep"}, place | {"action": "relabel", "label": "sport"}):
        with pytest.raises(InputError):
            review.decide(run.path, bad)


def test_several_labels_and_numbers_are_corrected_in_their_own_form(bert):
    frame = samples.make("mentions")[:400]
    frame = frame.assign(labels=frame["labels"].str.join("|"))
    row = frame.index[frame["labels"] == "food|service"][0]
    frame.loc[row, "labels"] = "food|service|setting"
    numbers = easy((1.5, 4.0))
    numbers.loc["r7", "label"] = 9.0
    for data, index, right, cell in ((frame, row, ["food", "service"], "food|service"), (numbers, "r7", 1.5, 1.5)):
        done = finished_run("runs", "finetune", data, model=bert, epochs=12 if data is frame else 5, eval=0, **QUICK)
        assert done.suspects["prediction"][index] == (pytest.approx(right, abs=1) if data is numbers else right)
        review.decide(done.path, {"position": data.index.get_loc(index), "action": "relabel", "label": right})
        assert done.corrected.iloc[data.index.get_loc(index), 1] == cell


def test_a_resumed_run_has_the_same_doubts(bert):
    given = {"data": noisy(), "model": bert, "epochs": 3, **QUICK}
    InProcess("finetune", given, "unbroken").train()
    broken = InProcess("finetune", given, "broken")
    with pytest.raises(Stopped):
        broken.train(stop_at=20)
    broken.train()
    found = [snapshots.load(Path(name, "train/suspects.parquet")) for name in ("unbroken", "broken")]
    assert len(found[0])
    pd.testing.assert_frame_equal(*found)


def test_predict_abstains_ranks_and_keeps_columns(run):
    rows = noisy()[:40]
    plain = run.predict(rows)
    threshold = plain["confidence"].median()
    results = run.predict(rows, threshold=threshold, top_k=2, keep=["note", "label"])
    assert results["prediction"].isna().equals(plain["confidence"] < threshold)
    assert results["top_labels"].str[0].tolist() == plain["prediction"].tolist()
    assert results["score"].equals(plain["score"]) and results["label"].equals(rows["label"])
    for keywords, message in (({"threshold": 80}, "1 or less"), ({"keep": "notes"}, "Did you mean note")):
        with pytest.raises(InputError, match=message):
            run.predict(rows, **keywords)


def test_the_table_by_class_and_the_interval(run):
    truth, predicted = run.predictions["truth"], run.predictions["prediction"]
    expected = np.transpose(sklearn.precision_recall_fscore_support(truth, predicted))
    np.testing.assert_allclose(run.by_class[["precision", "recall", "f1", "rows"]], expected)
    assert 0.7 < run.metrics["accuracy_low"] < run.metrics["accuracy"] < run.metrics["accuracy_high"]
    assert repr(run).endswith(f"to {run.metrics['accuracy_high']:.3f}, on 60 rows)>")


def timid_model(rows, seed):
    """Over 77 classes, with logits that are a third of what they should be."""
    random = np.random.default_rng(seed)
    logits = np.sort(random.normal(0, 5, (rows, 77)))[:, ::-1]
    truth = (logits + random.gumbel(size=logits.shape)).argmax(1)
    gaps = (logits - logits[:, :1]) / 3
    return {"gaps": gaps, "score": 1 / np.exp(gaps).sum(1), "truth": truth, "predicted": np.zeros(rows, dtype=int)}


def test_calibration_holds_on_new_rows():
    spec, new = Classify(text=["text"], classes=list(range(77))), timid_model(5000, 1)
    tuned = spec.tuned(timid_model(1000, 0))
    sure, right = tuned.confidence(new), tuned.success(new)
    assert tuned.calibration == pytest.approx([1 / 3], rel=0.1)
    assert calibration_error(sure, right) < 0.03 < 0.3 < calibration_error(new["score"], right)
    for threshold, answered, accuracy, _ in coverage_curve(sure, right).to_numpy():
        assert (answered, accuracy) == pytest.approx(((sure >= threshold).mean(), right[sure >= threshold].mean()))


def test_thresholds_suit_each_label():
    truth = np.random.default_rng(0).random((400, 2)) < 0.2
    probabilities = np.where(truth, [0.2, 0.9], [0.05, 0.7])
    spec = Multilabel(text=["text"]).tuned({"truth": truth, "probabilities": probabilities})
    assert (spec.chosen_labels(probabilities) == truth).all()


def test_confused_classes_are_neighbours_on_the_map():
    truth = np.repeat(np.arange(77), 10)
    predicted = np.concatenate([[{3: 60, 60: 3, 20: 41}.get(n, n)] * 4 + [n] * 6 for n in range(77)])
    spec = Classify(text=["text"], classes=[f"c{n}" for n in range(77)])
    table = confusion(spec, {"truth": truth, "predicted": predicted}, Reporter(None, "train", Path()))
    place = table["names"].index
    assert (table["style"], len(table["names"]), sum(row[2] for row in table["rows"])) == ("confusion", 77, 770)
    assert abs(place("c3") - place("c60")) == abs(place("c20") - place("c41")) == 1
    shown = weakest(spec.by_class({"truth": truth, "predicted": predicted}))
    assert {row[-1] for row in shown["rows"]} == {"c3", "c60", "c41", ""}


def test_folds_predict_every_row_and_leave_a_model(bert):
    def hits(truth, prediction):
        return (truth == prediction).sum()

    frame = noisy().assign(writer=np.arange(200) % 23).set_axis([7, *range(199)])
    given = {"model": bert, "label": "label", "folds": 3, "group": "writer", "epochs": 4, "metric": hits, **QUICK}
    done = finished_run("runs", "finetune", frame, **given)
    predictions, metrics = done.predictions, done.metrics
    right = (predictions["truth"] == predictions["prediction"]).to_numpy()
    assert predictions.index.equals(frame.index) and predictions["text"].tolist() == frame["text"].tolist()
    assert predictions["fold"].groupby(frame["writer"].to_numpy()).nunique().max() == 1
    assert metrics["accuracy"] == pytest.approx(right.mean()) == metrics["hits"] / 200 == 0.95
    by_fold = pd.Series(right).groupby(predictions["fold"].to_numpy()).mean()
    assert done.folds["accuracy"].tolist() == pytest.approx(by_fold.tolist())
    assert metrics["accuracy_std"] == pytest.approx(by_fold.std())
    assert metrics["train_rows"] == metrics["eval_rows"] == 200
    assert sorted(done.suspects.index) == [int(name[1:]) - 1 for name in SWAPPED]
    results = done.predict(["the soup was fine"])
    assert results["prediction"].item() == "food" and results.attrs["calibrated"]
    assert not list(done.path.glob("stages/fold-*/**/*.safetensors"))


@pytest.mark.parametrize("sample", ["trips", "questions", "searches", "mentions"])
def test_other_tasks_have_folds_too(bert, sample):
    frame = samples.make(sample)[:40]
    done = finetune(frame, model=bert, folds=2, max_steps=1)
    predictions = snapshots.load(Path("work/train/predictions.parquet"))
    assert predictions.index.equals(frame.index) and set(predictions["fold"]) == {1, 2}
    assert "on 40 rows) out of fold" in done.said("verdict")


@pytest.mark.parametrize("task", ["classify", "lm"])
def test_eval_0_trains_on_everything_and_claims_nothing(bert, gpt2, task):
    given = {"model": bert} if task == "classify" else {"model": gpt2, "line_by_line": True}
    done = finished_run("runs", "finetune", easy(rows=40), task=task, eval=0, max_steps=4, eval_every=2, **given)
    assert (done.metrics["train_rows"], done.metrics["eval_rows"], done.metrics["best_step"]) == (40, 0, 4)
    assert done.predictions.empty and not {"accuracy", "loss"} & done.metrics.keys()
    assert not done.predict(["the soup"]).attrs.get("calibrated")


def test_a_weight_of_two_is_a_row_twice_and_own_losses_replace_ours(bert):
    def plain(logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    frame = easy(rows=30).assign(w=[0, 1, 2] * 10)
    given = {"model": without_dropout(bert, "still"), "label": "label", "eval": 0, "max_steps": 3, "batch_size": 30}
    given |= {"optimizer": "sgd", "lr": 0.1}
    repeated = finetune(frame.iloc[np.repeat(np.arange(30), frame["w"])], "repeated", **given).model()
    assert largest_difference(finetune(frame, "weighted", weight="w", loss=plain, **given).model(), repeated) < 1e-5
    assert largest_difference(finetune(frame, "plain", **given).model(), repeated) > 1e-4
    with pytest.raises(InputError, match=r'a loss for each row.*reduction="none"'):
        finetune(frame, "mean", loss=torch.nn.CrossEntropyLoss(), **given)
    with pytest.raises(InputError, match="Row r0, column w: -1 is no weight"):
        finetune(frame.assign(w=-1), "negative", weight="w", **given)


def test_a_regressors_own_loss_is_in_the_labels_units(bert):
    def upper_quantile(logits, labels):
        assert labels.min() > 99
        return torch.maximum(0.9 * (labels - logits), 0.1 * (logits - labels))

    frame = easy().assign(label=np.random.default_rng(0).uniform(100, 200, 200))
    done = finetune(frame, model=bert, loss=upper_quantile, epochs=3, **QUICK)
    assert 175 < done.predict(frame)["prediction"].mean() < 200
