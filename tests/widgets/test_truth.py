"""What views say of a run is what the run gives."""

import numpy as np
import pandas as pd
import pytest
from helpers import easy
from in_process import train_here

import nbtrain
from nbtrain.api.functions import remove_runs
from nbtrain.data import samples
from nbtrain.training import review
from nbtrain.widgets.summary import GroupView, summarise
from nbtrain.widgets.view_model import RunView

pytestmark = pytest.mark.usefixtures("in_this_process")


def view_of(run):
    (view := RunView(run._folder)).refresh()
    return view


def played(run, *texts):
    model = run._model(False, None)
    return next(run._engine.predictor(model.model, "cpu", model.settings).play(list(texts), {}))


def test_no_folds_model_is_called_the_one_that_you_get(bert):
    view = view_of(nbtrain.finetune(easy(), model=bert, folds=2, max_steps=4))
    assert not any(frame["is_yours"] for frame in view.section("samples")["frames"])
    assert "out of fold" in view.section("samples")["frames"][-1]["tables"][0]["title"]
    assert [frame["stage"] for frame in view.section("embeddings")["frames"] if frame["is_yours"]] == ["train"]


def test_a_stopped_run_has_its_best_score_and_a_deleted_one_keeps_it(bert, monkeypatch):
    monkeypatch.setattr("nbtrain.kernels_support.execution.launch._start", lambda *run: train_here(*run, stop_after=9))
    runs = [nbtrain.finetune(easy(), model=bert, max_steps=40, eval_every=4, seed=seed) for seed in (2024, 7)]
    view, group = view_of(runs[0]), GroupView({run._folder.id: run._folder for run in runs})
    best = f"{runs[0].metrics['accuracy']:.4g}"
    assert runs[0].status == "stopped" and nbtrain.runs()["result"].str.startswith("accuracy").all()
    assert "accuracy" in summarise(view).text and group.table()["seed"].tolist() == ["2024", "7"]
    remove_runs(name := runs[0].name)
    assert runs[0].status == "deleted" and summarise(view).text.startswith(f"{name}: deleted")
    assert "accuracy" in summarise(view).text and summarise(view).picture
    row = group.table().loc[name]
    assert (row["status"], row["seed"], f"{row['accuracy']:.4g}") == ("deleted", "2024", best)


def test_corrected_data_keeps_its_types(bert):
    frame = easy(rows=300).assign(label=lambda rows: 1000 + 2000 * (rows["label"] == "food"), shop="a")
    frame = frame.astype({"shop": "category"})
    frame.iloc[::40, 1] += 9000
    run = nbtrain.finetune(frame, text="text", label="label", task="regress", model=bert, max_steps=60, lr=3e-3)
    suspect = review.read_queue(run.path)["rows"][0]
    review.decide(run.path, {"position": suspect["position"], "action": "relabel", "label": suspect["suggestion"]})
    assert run.corrected["label"].dtype == np.int64 and run.corrected["shop"].dtype == "category"
    assert run.corrected["label"].iloc[suspect["position"]] == suspect["suggestion"] < 5000


def test_a_click_models_playground_answers_as_predict_does():
    rows = pd.DataFrame({"work": ["Private", "State-gov", "Farm", "Shop"] * 50, "clicked": [1, 1, 0, 0] * 50})
    run = nbtrain.widedeep(rows, max_steps=20, batch_size=20)
    for text in ("Private", "[Private, State-gov]"):
        expected = run.predict(pd.DataFrame({"work": [text]}))["prediction"].iloc[0]
        assert played(run, text)["result"]["bars"][0][0][1] == pytest.approx(expected)


def test_a_captioners_examples_are_the_images_themselves(resnet):
    scenes = samples.make("scenes")[:40]
    run = nbtrain.caption(scenes, encoder=resnet, hidden_size=16, image_size=64, max_steps=2, eval=0.1)
    predictor = run._engine.predictor(run._model(False, None).model, "cpu", {})
    shown = next(predictor.play(["example:0"], {}))
    assert predictor._played[0] in set(scenes["image"])
    assert shown["caption"] == run.predict([predictor._played[0]], num_beams=1)["prediction"].iloc[0]


def test_a_translators_playground_refuses_what_predict_does():
    run = nbtrain.nmt_compress("sample:phrases", limit=100, max_steps=1, num_beams=1, compress="none")
    with pytest.raises(nbtrain.InputError, match="Split it into sentences"):
        played(run, "The dog sees the cat. " * 200)


def test_a_playground_of_several_labels_has_their_thresholds(bert):
    rows = easy().assign(label=lambda frame: [[label, "any"][: 1 + n % 2] for n, label in enumerate(frame["label"])])
    run = nbtrain.finetune(rows, model=bert, max_steps=4)
    [bars] = played(run, "the soup was fine")["result"]["bars"]
    chosen = {name for name, chance, threshold in bars if chance >= threshold}
    assert chosen == set(run.predict(["the soup was fine"])["prediction"].iloc[0])
