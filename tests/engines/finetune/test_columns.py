"""Text with columns: what --features learns, what it says of each column, and its exports."""

import json
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import pytest
from helpers import FOODS, WEATHER, largest_difference
from in_process import InProcess, finetune

import nbtrain
from nbtrain.data.columns import Table
from nbtrain.data.sample_tickets import ticket
from nbtrain.engines.finetune import features
from nbtrain.export.check import differs
from nbtrain.training.context import Stopped

pytestmark = pytest.mark.usefixtures("in_this_process")
ASIDES = ("sister", "window", "place", "fox", "otter", "hare", "owl", "river", "mill", "hill", "key", "map", "bell")


def rows(count=400, seed=0):
    """`is_food` shows only in the text, and the other columns say nothing of it."""
    random = np.random.default_rng(seed)
    is_food = random.random(count) < 0.5
    texts = [" ".join([*random.choice(FOODS if food else WEATHER, 3), *random.choice(ASIDES, 2)]) for food in is_food]
    columns = {
        "amount": random.uniform(0, 1000, count).round(2),
        "noise": random.normal(size=count),
        "shop": random.choice(["North", "South", "East", None], count),
        "opened": (pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(500_000, size=count), "m")),
        "tags": [list(random.choice(["a", "b", "c"], random.integers(3), replace=False)) for _ in texts],
        "title": random.choice(["the service was lovely", "the staff was awful", None], count),
    }
    return pd.DataFrame({"text": texts, **columns}), is_food


def checks_of(folder):
    return json.loads(Path(folder, "nbtrain-export.json").read_text())["checks"]


@pytest.mark.parametrize("rule", [np.logical_and, np.logical_xor])
def test_a_label_that_needs_the_text_and_a_threshold_is_learned(encoder, rule):
    frame, is_food = rows()
    frame["label"] = rule(is_food, frame["amount"] > 430)
    run = nbtrain.finetune(frame, model=encoder, text="text", features="amount,noise,shop", eval=0.3, epochs=2)
    assert run.metrics["accuracy"] > 0.93 and len(run.baselines) == 3
    gains = run.importance
    assert (gains.loc[["text", "amount"], "low"] > 0.05).all() and (gains.loc[["noise", "shop"], "low"] < 0).all()
    answers = run.predict(
        [{"text": "soup bread curry fox", "amount": one, "noise": 0, "shop": "new"} for one in (300, 600)]
    )
    assert answers["prediction"].tolist() == rule(True, [False, True]).tolist()


@pytest.mark.matrix("regress-transformers", "multilabel-transformers")
@pytest.mark.parametrize("format", ["transformers", "onnx"])
@pytest.mark.parametrize("task", ["regress", "multilabel"])
def test_every_kind_of_column_is_learned_and_exported(encoder, task, format):
    frame, is_food = rows()
    signs = {"food": is_food, "night": frame["opened"].dt.hour < 8, "north": frame["shop"] == "North"}
    signs |= {
        "tagged": frame["tags"].map(lambda tags: "a" in tags),
        "kind": frame["title"].eq("the service was lovely"),
    }
    signs = pd.DataFrame(signs)
    frame["label"] = (
        5000.5 + 100 * signs.sum(axis=1)
        if task == "regress"
        else [list(signs.columns[row]) for row in signs.to_numpy()]
    )
    given = {"text": "text", "features": "opened,shop,tags,title", "types": {"title": "text"}, "folds": 2, "epochs": 1}
    run = nbtrain.finetune(frame, model=encoder, **given)
    assert run.metrics["rmse"] < 45 if task == "regress" else run.metrics["f1"] > 0.9
    assert len(run.importance) == 5 and (run.importance["low"] > 0).all()
    [check] = checks_of(run.export("out", format=format))
    assert check["same"] == check["rows"] and check["overlong_same"]
    assert nbtrain.open_model("out").evaluate(frame)["loss"] == pytest.approx(run.evaluate(frame)["loss"], rel=1e-3)


def test_an_untidy_file_and_the_playground_give_what_a_frame_gives(encoder):
    frame, is_food = rows(120)
    frame = frame[["text", "amount", "shop", "opened"]].assign(label=is_food & (frame["amount"] > 400))
    frame.loc[::7, "amount"] = np.nan
    untidy = frame.assign(shop=" " + frame["shop"].str.upper(), opened=frame["opened"].dt.strftime("%d.%m.%Y %H:%M"))
    untidy.to_csv("rows.csv", sep=";", decimal=",", na_rep="", index=False)
    done = finetune("rows.csv", model=encoder, features="amount,shop,opened", max_steps=1)
    clean = done.predict(frame)["p_True"].to_numpy()
    assert done.predict("rows.csv")["p_True"].to_numpy() == pytest.approx(clean) and clean.std() > 0.1
    row = frame.iloc[1]
    shown, _ = done.predictor().play([row["text"], str(row["amount"]), row["shop"], str(row["opened"])], {})
    assert dict(shown["result"]["bars"][0])["True"] == pytest.approx(clean[1], abs=1e-4)
    with pytest.raises(nbtrain.InputError, match=r"Row 0, column amount: 'lots' is not a number"):
        done.predict(frame[:1].assign(amount="lots"))
    with pytest.raises(nbtrain.InputError, match="no column 'shop'"):
        done.predict(frame.drop(columns="shop"))


@pytest.mark.matrix("plain")
@pytest.mark.parametrize("how", ["plain", "lora"])
def test_any_model_takes_columns_and_resumes_exactly(bert, how):
    frame, is_food = rows(200)
    given = {"data": frame.assign(label=is_food & (frame["amount"] > 400)), "model": bert, "text": "text"}
    given |= {"features": "amount", "max_steps": 8, "eval": 0, "lora": 4 if how == "lora" else None}
    whole, broken = InProcess("finetune", given, "whole").train(), InProcess("finetune", given)
    with pytest.raises(Stopped):
        broken.train(stop_at=3)
    assert largest_difference(broken.train().model(), whole.model()) < 1e-6
    assert broken.predict(frame)["score"].to_numpy() == pytest.approx(whole.predict(frame)["score"].to_numpy())
    assert (whole.predict(frame)["prediction"] == given["data"]["label"]).mean() > 0.9


def test_unread_columns_are_named_only_if_they_could_help():
    random = Random(0)
    frame = pd.DataFrame([ticket(random) for _ in range(400)]).sort_values("label").assign(id=range(400))
    notes = [note for note in nbtrain.finetune(frame, check=True).notes if "could help" in note]
    assert notes == [
        "amount could help. To learn from them, add --features amount, less any that is known only once the label is."
    ]
    noise = Table("", pd.DataFrame(np.random.default_rng(0).normal(size=(300, 200))).add_prefix("x"))
    assert len(features.could_help(noise, noise.frame, np.arange(300) % 3)) <= 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"features": "label", "label": "label"}, "Leave it out of --features"),
        ({"features": "amuont"}, "Did you mean amount"),
        ({"features": "amount", "task": "embed"}, "--features is for --task classify"),
    ],
)
def test_a_mistake_is_named(given, message):
    with pytest.raises(nbtrain.InputError, match=message):
        finetune(rows(40)[0].assign(label=[0, 1] * 20), text="text", **given)


def test_a_code_is_known_however_it_was_read_and_an_unknown_one_is_average():
    kinds = {"zip": ["category", ""], "member": ["category", ""]}
    known = pd.DataFrame({"zip": ["02134", "02134", "94110", "94110"], "member": [True, False] * 2})
    encoding = features.fit_encoding(features.values_of(known, kinds), np.zeros((4, 1)), np.zeros((4, 1)))
    asked = pd.DataFrame({"zip": [2134, 99999], "member": [1, None]})
    assert features.encoded(features.values_of(asked, kinds), encoding, 2).tolist() == [[1, 0, 0, 1], [0.5] * 4]


def test_a_row_with_one_of_two_texts_is_learned_and_predicted(bert):
    frame, is_food = rows(60)
    run = nbtrain.finetune(frame.assign(label=is_food), text="title,text", label="label", model=bert, max_steps=1)
    assert run.metrics["train_rows"] + run.metrics["eval_rows"] == 60
    assert run.predict(frame)["prediction"].notna().all()
    [check] = checks_of(run.export("out"))
    assert check["rows"] and not differs(check)
