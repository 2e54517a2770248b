from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from in_process import InProcess
from inputs import widedeep, xor
from sklearn.metrics import ndcg_score, roc_auc_score

import nbtrain
from nbtrain.data import snapshots
from nbtrain.data.sources import to_source
from nbtrain.engines.widedeep import step
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.metrics import group_aucs, group_ndcgs
from nbtrain.training.context import Stopped


def watched(rows=3000, seed=0):
    """`bought` is known only after a click."""
    frame = xor(rows, seed)
    seconds = 1000 + 50 * frame["a_id"] * (frame["b"] == "b1") + np.random.default_rng(seed).normal(size=rows)
    return frame.assign(
        seconds=seconds, bought=(frame["b"] > "b1").map({True: "yes", False: "no"}).where(frame["label"])
    )


@pytest.mark.wide
@pytest.mark.parametrize("arch", ["widedeep", "mmoe"])
def test_several_labels_are_learned_served_and_trained_on(arch):
    given = {"label": ["label", "bought", "seconds"], "task": "classify,classify,regress", "positive": "true,yes"}
    done = widedeep(watched(), arch=arch, lr=1e-2, hidden_size="32,16", **given)
    new, predictor = watched(500, seed=1), done.predictor()
    metrics, said = predictor.evaluate(to_source(new)), predictor.predict(to_source(new[["a_id", "b", "price"]]))
    assert metrics["auc_label"] > 0.9 and metrics["auc_bought"] > 0.99
    assert done.metrics["rmse_seconds"] < 8 and done.metrics["baseline_rmse_seconds"] < new["seconds"].std()
    assert list(said) == ["prediction_label", "prediction_bought", "prediction_seconds", "unseen"]
    assert metrics["rmse_seconds"] == pytest.approx(
        np.sqrt(((said["prediction_seconds"] - new["seconds"]) ** 2).mean())
    )
    saved = snapshots.load(Path("work/train/predictions.parquet"))
    assert saved["truth_bought"].fillna("").tolist() == watched()["bought"][saved.index].fillna("").tolist()

    predictor.export(Path("model"))
    served = done.engine.predictor("model", "cpu", {"runtime": "TensorFlow"}).predict(to_source(new))
    pd.testing.assert_frame_equal(served, said, atol=1e-4)
    later = widedeep(new, "later", eval=new, model="model", hidden_size=None, max_steps=1)
    assert later.curve("loss")[0] == pytest.approx(metrics["loss"], rel=1e-3)


@pytest.mark.wide
def test_regression_and_each_slots_importance():
    done = widedeep(watched().drop(columns=["label", "bought"]), label="seconds", task="regress", lr=1e-2)
    assert done.metrics["r2"] > 0.95 and done.metrics["rmse_low"] < done.metrics["rmse"] < done.metrics["rmse_high"]
    gained = done.predictor().importance(None)["rmse_gained"]
    assert gained.index[-1] == "price" and gained["b"] > 20 > 2 > gained["price"]


def test_weights_decide_between_rows_that_disagree():
    frame = pd.DataFrame({"site": ["a", "a", "b", "b"] * 300, "label": [1, 0] * 600, "count": [9, 1, 1, 3] * 300})
    done = widedeep(frame, weight="count", eval_every=999)
    assert done.predict(frame[["site"]][1:3])["prediction"].tolist() == pytest.approx([0.9, 0.25], abs=0.04)


def test_ranking_metrics_are_scikit_learns():
    random = np.random.default_rng(0)
    groups, labels, scores = random.integers(60, size=300), random.integers(2, size=300), random.integers(5, size=300)
    mixed = [groups == one for one in pd.unique(groups) if len(set(labels[groups == one])) == 2]
    assert group_aucs(labels, scores, groups) == pytest.approx(
        [roc_auc_score(labels[own], scores[own]) for own in mixed]
    )
    assert group_ndcgs(labels, scores, groups) == pytest.approx(
        [ndcg_score([labels[own]], [scores[own]]) for own in mixed]
    )


def test_rank_by_scores_the_order_within_groups():
    """The label follows the user alone, so AUC is high while no user's rows can be ordered."""
    random = np.random.default_rng(0)
    users = random.integers(40, size=6000)
    frame = pd.DataFrame(
        {"user_id": users, "x": random.random(6000), "label": random.random(6000) < 0.15 + 0.7 * (users % 2)}
    )
    done = widedeep(frame, rank_by="user_id", eval=0.3, best_by="gauc")
    assert done.metrics["auc"] > 0.8 and done.metrics["gauc"] == pytest.approx(0.5, abs=0.06)
    held = snapshots.load(Path("work/train/eval_rows.parquet"))
    assert done.predictor().evaluate(to_source(held))["ndcg"] == pytest.approx(done.metrics["ndcg"], abs=1e-3)


def test_rare_ids_are_learned_on_defaults_and_noise_is_not():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(8000, size=(16_000, 3))).add_suffix("_id")
    done = widedeep(frame.assign(label=(frame["0_id"] % 2 == 0) ^ (random.random(16_000) < 0.2)), eval=0.25, patience=1)
    assert [slot.variances[0] > 0.5 for slot in Schema.load(done.model()).slots] == [True, False, False]
    assert done.metrics["auc"] > 0.68


@pytest.mark.wide
def test_looking_ahead_changes_nothing(monkeypatch):
    given = {
        "data": xor(),
        "hidden_size": "8",
        "epochs": 2,
        "batch_size": 100,
        "eval_every": 7,
        "min_show": 30,
        "patience": 0,
    }
    plain = InProcess("widedeep", given, "plain").train()
    monkeypatch.setattr(step, "_LEAST_OVERLAPPED_SIGNS", 0)
    overlapped = InProcess("widedeep", given, "overlapped")
    with pytest.raises(Stopped):
        overlapped.train(stop_at=10)
    assert overlapped.train().curve("logloss") == plain.curve("logloss")


def test_the_playground_opens_on_a_real_typical_row():
    frame = xor().assign(
        gain=np.where(np.arange(3000) % 12, 0, np.arange(3000) + 114),
        when=pd.Timestamp("2024") + pd.to_timedelta(np.arange(3000) // 2, "h"),
        tags=[["a", "b"], ["c d"], ["a", "b"]] * 1000,
    )
    done = widedeep(frame, max_steps=20)
    predictor = done.predictor()
    setup = predictor.playground()
    typed = dict(zip(setup["fields"], setup["values"], strict=True))
    row = frame[frame["price"] == float(typed["price"])]
    assert (typed["gain"], typed["tags"], len(row)) == ("0", "[a, b]", 1)
    assert set(setup["choices"][setup["fields"].index("b")]) == {"b0", "b1", "b2", "b3"}
    [update] = predictor.play(setup["values"], {})
    assert update["result"]["bars"][0][0][1] == pytest.approx(done.predict(row)["prediction"].iloc[0])
    assert {slot.name: slot.usual for slot in Schema.load(done.model()).slots}["gain"] == "0"
    with pytest.raises(nbtrain.InputError, match=r"^price: 'cheap' is not a number[^-]*$"):
        list(predictor.play(list((typed | {"price": "cheap"}).values()), {}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "seconds"}, "add --task regress"),
        ({"label": "label,seconds", "task": "regress,regress,classify"}, "3 tasks for 2 labels"),
        ({"label": "b", "task": "regress"}, "is not a number"),
        ({"label": "label", "weight": "b"}, "--weight takes a number"),
        ({"label": "label", "best_by": "gauc"}, "not a metric here"),
    ],
)
def test_mistakes_are_refused_before_launch(options, message):
    with pytest.raises(nbtrain.InputError, match=message):
        nbtrain.widedeep(watched(300), **options)


def test_groups_that_a_split_would_cut_up_are_pointed_out():
    frame = xor(600).assign(query=np.arange(600) // 4, row=np.arange(600))
    assert "Add --group query" in repr(nbtrain.widedeep(frame, rank_by="query", check=True))
    assert "Add --group" not in repr(nbtrain.widedeep(frame, rank_by="query", group="query", check=True))
    with pytest.raises(nbtrain.InputError, match="nothing to rank"):
        nbtrain.widedeep(frame, rank_by="row", check=True)
    with pytest.raises(nbtrain.InputError, match="--task classify,regress,"):
        nbtrain.widedeep(frame, label="label,row", check=True)
