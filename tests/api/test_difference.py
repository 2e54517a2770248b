"""What a retrain broke: slices of an evaluation, and two models row by row."""

import numpy as np
import pandas as pd
import pytest
from helpers import easy

import nbtrain

pytestmark = pytest.mark.usefixtures("in_this_process")
LEARNS = {"max_steps": 40, "lr": 3e-3}


@pytest.fixture
def rows():
    return easy(rows=120).assign(region=["north", "<b>south</b>", None] * 40).set_axis(np.arange(120) // 2)


def test_a_class_that_the_new_model_lost_comes_first(bert, rows):
    data = easy(rows=300)
    lost, kept = sorted(set(data["label"]))
    old = nbtrain.finetune(data, model=bert, **LEARNS)
    new = nbtrain.finetune(data.assign(label=data["label"].replace(lost, "other")), model=bert, **LEARNS)
    found = nbtrain.compare(old, old.export("export", check=False), data=rows)
    assert found.difference.loc["all", "difference"] == 0 < found.difference.loc["all", "high"] and found.changed.empty

    found = nbtrain.compare("export", new, data=rows, by="label")
    table, wrong = found.difference, int((rows["label"] == lost).sum())
    assert list(table.index) == ["all", lost, kept]
    assert table.loc[lost, "difference"] == -1 and table.loc["all", "high"] < 0 < table.loc[kept, "high"]
    assert table.loc["all", "new"] == new.evaluate(rows)["accuracy"]
    assert found.changed["change"].tolist() == ["broken"] * wrong and set(found.changed["new_prediction"]) == {"other"}
    assert sorted(found.changed.index) == sorted(rows.index[rows["label"] == lost])
    assert set(nbtrain.compare(new, old, data=rows).changed["change"]) == {"fixed"}
    page = nbtrain.compare(old, new, data=rows, by="region").panel()._repr_html_()
    assert "&lt;b&gt;south" in page and "<b>south" not in page and page.count("<details>") == 4

    sliced = new.evaluate(rows, by="Region")
    assert set(sliced.index) == {"north", "<b>south</b>", "(missing)"} and sliced["rows"].tolist() == [40] * 3
    north = new.evaluate(rows[rows["region"] == "north"])
    assert all(sliced.loc["north", name] == north[name] for name in ("accuracy", "accuracy_low", "accuracy_high"))
    with pytest.raises(nbtrain.InputError, match=r"no column 'regoin'.*region"):
        new.evaluate(rows, by="regoin")


def test_runs_with_one_test_set_are_comparable_and_a_small_lead_is_noise(bert, capsys):
    test = easy(rows=40).assign(text=lambda frame: "so " + frame["text"])
    runs = [nbtrain.finetune(easy(), model=bert, test=test, seed=seed, max_steps=2) for seed in (1, 2)]
    group = nbtrain.compare(runs)
    said = capsys.readouterr().err
    assert "cannot be compared" not in said and "the same --test rows" in said
    gain = runs[1].metrics["test_accuracy"] - runs[0].metrics["test_accuracy"]
    assert group.difference.loc["all", "difference"] == pytest.approx(gain)

    runs = [nbtrain.finetune(easy(), model=bert, max_steps=steps, best_by="loss", lr=1e-3) for steps in (1, 2, 3)]
    runs[2]._folder.write_state("stopped")
    assert nbtrain.compare(runs).best.path in (runs[0].path, runs[1].path)
    said = capsys.readouterr().err
    assert "within noise" in said and f"{runs[2].name} (stopped)" in said


def test_click_models_and_language_models_are_sliced_and_compared(gpt2):
    random = np.random.default_rng(0)
    log = pd.DataFrame({name: random.choice(list("abcdef"), 2000) for name in ("shape", "colour")})
    log["clicked"] = random.random(2000) < np.where(log["shape"] < "d", 0.9, 0.1)
    old, new = (nbtrain.widedeep(log[:1500], max_steps=30, **flags) for flags in ({"ignore": "shape"}, {}))
    found = nbtrain.compare(old, new, data=log[1500:], by="colour")
    assert found.metric == "auc" and found.difference.loc["all", "low"] > 0.2 and len(found.difference) == 7
    assert found.difference.loc["all", "fixed"] > 3 * found.difference.loc["all", "broken"]
    assert new.evaluate(log[1500:], by="colour")["rows"].sum() == 500

    texts = easy(rows=200)
    given = {"task": "lm", "model": gpt2, "block_size": 16, "lr": 3e-3}
    old, new = (nbtrain.finetune(texts[["text"]], max_steps=steps, **given) for steps in (1, 30))
    found = nbtrain.compare(old, new, data=texts, by="label")
    assert (found.difference["high"] < 0).all() and "better" in repr(found)
