"""The line with no flags on few rows: its recipe, the fitted head, a time budget, and a student."""

import numpy as np
import pandas as pd
import pytest
import tiny_models
import torch
import transformers
from helpers import FOODS, WEATHER, easy
from in_process import InProcess, finetune

import nbtrain
from nbtrain.api.functions import checked
from nbtrain.data import samples
from nbtrain.data.sources import to_source
from nbtrain.engines.registry import get_engine
from nbtrain.models.mean_pooling import add_mean_pooling, pooled
from nbtrain.training.budget import Budget
from nbtrain.training.context import Stopped

REVIEWS = samples.make("reviews")
STILL = {"max_steps": 1, "lr": 1e-9, "head_lr": 1e-9}


def options_for(data, **given):
    return checked(get_engine("finetune"), {"data": to_source(data), **given}, thorough=False)[0]


def test_the_recipe_follows_from_the_rows_the_language_and_the_budget():
    few, some, many = (options_for(REVIEWS[:rows]) for rows in (50, 400, 4000))
    assert (few.model, few.rival_model) == ("intfloat/e5-small-v2", "sentence-transformers/all-MiniLM-L6-v2")
    assert [(one.folds, one.epochs) for one in (few, some, many)] == [(5, 12), (3, 3), (None, 3)]
    assert options_for(REVIEWS[:50], eval=0.2).folds is None
    assert options_for(REVIEWS[:50].assign(shop=[0, 1] * 25), group="shop").folds is None
    assert "MiniLM-L6" in options_for(REVIEWS, max_time=1).model
    chinese = pd.DataFrame({"text": [f"第{n}家店的菜很好吃" for n in range(40)], "label": ["好", "差"] * 20})
    assert "multilingual" in options_for(chinese).model


def test_a_gpu_gets_a_stronger_encoder(monkeypatch):
    monkeypatch.setattr("nbtrain.kernels_support.execution.gpus.visible_gpus", lambda: ["GPU-0"])
    assert options_for(REVIEWS).model == "intfloat/e5-base-v2" != options_for(REVIEWS, device="cpu").model


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta"])
def test_a_stock_classifier_reads_the_mean_of_the_tokens(family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = getattr(transformers, f"{family}Config")(vocab_size=50, num_labels=32, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    layer = model.classifier if family == "Bert" else model.classifier.out_proj
    layer.weight.data, ids = torch.eye(32), torch.randint(5, 50, (3, 9))
    mask = torch.arange(9) < torch.tensor([[9], [4], [6]])
    with torch.no_grad():
        means = (model.base_model(ids, mask)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        add_mean_pooling(model, means.mean(0))
        model.save_pretrained("saved")
        logits = transformers.AutoModelForSequenceClassification.from_pretrained("saved")(ids, mask).logits
    assert torch.allclose(logits, pooled(means, means.mean(0)), atol=0.01)


def test_the_fitted_head_is_good_before_any_step_and_is_kept_if_tuning_harms(encoder, bert, tmp_path):
    blind = tiny_models.sentence_encoder(tmp_path / "blind", bert, is_blind=True)
    done = finetune(easy(), model=blind, rival_model=encoder, eval=0.3, max_steps=4, lr=1.0)
    assert done.metrics["best_step"] == 0 and done.metrics["accuracy"] > 0.9
    assert "Tuning did not help" in done.said("note")
    texts = easy()["text"][:20].tolist()
    answers = transformers.pipeline("text-classification", str(done.model()))(texts)
    assert [answer["label"] for answer in answers] == done.predict(texts)["prediction"].tolist()
    assert done.train(max_steps=6).metrics["best_step"] == 0


def test_folds_decide_whether_the_final_model_is_tuned(encoder, in_this_process):
    run = nbtrain.finetune(easy(), model=encoder, folds=2, max_steps=4, lr=1.0)
    assert run.metrics["best_step"] == 0 and len(run.predictions) == 200
    assert run.metrics["accuracy"] == (run.predictions.eval("truth == prediction")).mean() > 0.7
    assert np.average(run.folds["accuracy"], weights=run.folds["rows"]) == pytest.approx(run.metrics["accuracy"])
    assert run.evaluate(easy())["accuracy"] > 0.9 and "--eval" not in run.verdict.text


def test_numbers_several_labels_and_tags_start_from_a_fitted_head(encoder, bert):
    rows = easy()
    numbers = finetune(
        rows.assign(label=(rows["label"] == "food") * 100.5), "a", model=encoder, task="regress", **STILL
    )
    assert numbers.metrics["rmse"] < 25 and abs(numbers.predict(rows)["prediction"].mean() - 50) < 10
    several = rows.assign(label=[[label, "all"] for label in rows["label"]])
    assert finetune(several, "b", model=encoder, **STILL).metrics["f1"] > 0.9
    words = rows["text"].str.split()
    tags = [["B-food" if word in FOODS else "B-sky" if word in WEATHER else "O" for word in row] for row in words]
    tagged = pd.DataFrame({"tokens": words.tolist(), "tags": tags})
    assert finetune(tagged, "c", model=bert, max_steps=1, lr=1e-9).metrics["f1"] > 0.9


def test_a_pooled_model_takes_a_new_class_and_another_task(encoder):
    rows = easy()
    first = str(finetune(rows, "first", model=encoder, **STILL).model())
    more = rows.assign(label=rows["label"].mask(rows["text"].str.contains(FOODS[0]), "new"))
    assert finetune(more, "second", model=first, eval=0.3, **STILL).metrics["f1"] > 0.8
    words = rows["text"].str.split().tolist()
    tagged = pd.DataFrame({"tokens": words, "tags": [["O", "B-thing", *["O"] * (len(row) - 2)] for row in words]})
    assert finetune(tagged, "third", model=first, max_steps=1, lr=1e-9).metrics["f1"] > 0.9


def test_a_budget_leaves_time_for_evaluations_and_settles_once():
    budget, step = Budget(100.0), 0
    while not budget.is_settled:
        budget.add_step(step := step + 1, 0.5, 10 + step / 2, evaluation_seconds=2.0)
    steps = budget.steps
    assert 90 < 10 + steps / 2 + budget.evaluations * 2.9 <= 100 and step < steps / 2
    budget.add_step(step + 1, 9.0, 60, evaluation_seconds=2.0)
    assert budget.steps == steps


def test_a_slow_first_step_does_not_cut_a_budget_short():
    budget, step, spent = Budget(60.0), 0, 0.0
    while not budget.steps or step < budget.steps:
        spent += (seconds := 0.01 if step else 2.0)
        budget.add_step(step := step + 1, seconds, spent, evaluation_seconds=0.0)
    assert 48 < spent < 60


def test_a_schedule_is_fitted_to_the_time_and_outlasts_a_stop(bert):
    done = InProcess("finetune", {"data": easy(), "model": bert, "epochs": 1e5, "max_time": 600})
    with pytest.raises(Stopped):
        done.train(stop_at=50)
    totals = [event["total"] for event in done.events if event.get("phase") == "Stopping"]
    done.events.clear()
    with pytest.raises(Stopped):
        done.train(stop_at=100)
    assert totals == [event["total"] for event in done.events if event.get("phase") == "Stopping"]
    assert 100 < totals[0] < 6e5


def test_a_student_learns_what_only_its_teacher_was_taught(encoder, bert, in_this_process):
    rows = easy(rows=400).drop_duplicates("text")
    is_known = rows["text"].str.contains(f"{FOODS[0]}|{WEATHER[0]}")
    teacher = nbtrain.finetune(rows, model=encoder, eval=0, max_steps=30, lr=1e-3)
    unlabelled = pd.DataFrame({"text": [f"and {text}" for text in rows["text"]]})
    given = {"model": bert, "teacher": teacher, "unlabelled": unlabelled, "max_steps": 200, "lr": 3e-3}
    given["eval_every"] = 200
    held = rows[~is_known].assign(text=lambda frame: "so " + frame["text"])
    student = nbtrain.finetune(rows[is_known], eval=held, **given)
    assert student.metrics["accuracy"] > 0.9 and student.metrics["speedup"] > 0
    assert student.metrics["teacher_accuracy"] == teacher.evaluate(held)["accuracy"]
    assert "times as fast as its teacher, and" in student.verdict.text

    flattered = nbtrain.finetune(rows, **given | {"max_steps": 1})
    assert "The teacher trained on" in flattered.verdict.text and "points_lost" not in flattered.metrics
    with pytest.raises(nbtrain.InputError, match="--teacher does not know the labels rain"):
        nbtrain.finetune(rows.replace("weather", "rain"), **given)
