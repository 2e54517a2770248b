"""--metric, and the intervals of headline metrics, in every engine."""

import numpy as np
import pandas as pd
import pytest
from checks import json_lines, without_helper_process  # noqa: F401
from helpers import easy
from in_process import InProcess, finetune, finished_run, serve_here
from sklearn.metrics import cohen_kappa_score

import nbtrain
from nbtrain import InputError
from nbtrain.data import samples
from nbtrain.training import evaluation
from nbtrain.training.evaluation import mean_of


def shapes(truth, prediction):
    assert len(truth) == len(prediction)
    return {"seen": len(truth), "texts": np.mean([isinstance(one, str) for one in prediction])}


def assert_interval(metrics, name):
    assert metrics[f"{name}_low"] <= metrics[name] <= metrics[f"{name}_high"] > metrics[f"{name}_low"]


def test_it_chooses_the_checkpoint_and_scores_other_data(bert, monkeypatch):
    def mistakes(truth, prediction):
        return sum(a != b for a, b in zip(truth, prediction, strict=True))

    serve_here(monkeypatch)
    given = {"model": bert, "metric": mistakes, "best_by": "mistakes", "lr": 5e-3, "max_steps": 80, "eval_every": 20}
    most = finetune(easy(), **given | {"max_steps": 15, "eval_every": 1, "patience": 0, "lower_is_better": False})
    assert most.metrics["mistakes"] == max(list(most.curve("mistakes").values())[1:]) > 0
    run = finished_run("runs", "finetune", easy(), test=easy(("weather", "food"), 30), keep_overlap=True, **given)
    assert (run.metrics["mistakes"], run.metrics["test_mistakes"]) == (0, 30)
    assert run.trust().evaluate(easy(("weather", "food"), 12))["mistakes"] == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": lambda truth: 0}, r"is called as f\(truth, prediction\)"),
        ({"metric": lambda truth, prediction: truth == prediction}, "return their mean"),
        ({"metric": lambda truth, prediction: 1 / 0}, "raised ZeroDivisionError"),
        ({"metric": shapes, "best_by": "sean"}, "Did you mean seen"),
        ({"lower_is_better": True}, "your own --metric"),
    ],
)
def test_a_mistake_shows_before_the_first_step(bert, options, message):
    run = InProcess("finetune", {"data": easy(rows=40), "model": bert, **options})
    with pytest.raises(InputError, match=message):
        run.train()
    assert not run.curve("train_loss")


def test_check_takes_a_metric_from_scikit_learn(bert):
    report = nbtrain.finetune(easy(), model=bert, metric=cohen_kappa_score, best_by="cohen_kappa_score", check=True)
    assert report.eval_rows == 19


def test_a_name_that_is_taken_replaces_nothing(bert):
    done = finetune(easy(rows=40), model=bert, max_steps=1, metric=lambda truth, prediction: {"accuracy": 7})
    assert done.metrics["own_accuracy"] == 7 and done.metrics["accuracy"] <= 1


@pytest.mark.parametrize("stage", ["sft", "rm", "dpo", "kto", "grpo"])
def test_a_chat_models_stages(short_run, stage):
    given = {"stages": stage, "max_steps": 1, "eval": 0.08, "metric": shapes, "test": samples.make("preferences")[-6:]}
    if stage == "grpo":
        given |= {"reward": lambda prompts, replies: list(map(len, prompts)), "max_new_tokens": 3, "generations": 2}
    done = short_run("dpo", **given).train()
    assert done.metrics["seen"] >= 5 and (done.metrics["texts"], done.metrics["test_seen"]) == (1, 6)
    assert_interval(done.metrics, done.engine.headline(done.options))
    assert "95% interval" in done.said("verdict")


@pytest.mark.parametrize("kind", ["lm", "mlm"])
def test_a_language_model(short_run, kind):
    done = short_run(kind, max_steps=1, metric=shapes, block_size=24).train()
    assert (done.metrics["seen"], done.metrics["texts"]) == (done.metrics["eval_rows"], kind == "lm")


def test_one_pair_is_no_certainty(short_run):
    done = short_run("dpo", max_steps=1, eval=samples.make("preferences")[-1:]).train()
    assert done.metrics["dpo_accuracy_high"] - done.metrics["dpo_accuracy_low"] > 0.75
    assert "on 1 pair)" in done.said("verdict")


@pytest.mark.wide
def test_a_translator(short_run):
    done = short_run("translate", max_steps=1, eval=0.05, metric=shapes, best_by="seen").train()
    assert (done.metrics["seen"], done.metrics["texts"], done.curve("seen")[1]) == (6, 1, 6)
    assert done.metrics["bleu_low"] <= done.metrics["bleu_high"] and "on 6 evaluation pairs" in done.said("verdict")


@pytest.mark.wide
def test_a_captioner(resnet):
    scenes = samples.make("scenes")
    given = {"data": scenes[:30], "eval": 0.3, "test": scenes[30:36], "encoder": resnet, "image_size": 64}
    done = InProcess("caption", given | {"max_steps": 1, "embed_size": 8, "hidden_size": 8, "metric": shapes}).train()
    assert (done.metrics["seen"], done.metrics["texts"], done.metrics["test_seen"]) == (9, 1, 6)
    assert done.metrics["cider_low"] <= done.metrics["cider"] <= done.metrics["cider_high"]


@pytest.mark.wide
def test_a_click_model():
    clicks = samples.make("clicks")
    given = {"data": clicks[:600], "test": clicks[600:700], "max_steps": 2, "hidden_size": "8", "metric": shapes}
    done = InProcess("widedeep", given).train()
    assert (done.metrics["seen"], done.metrics["test_seen"]) == (60, 100)
    assert_interval(done.metrics, "auc")
    assert_interval(done.metrics, "test_auc")


def test_intervals_cover_the_truth_about_19_times_in_20():
    random, positive, covered = np.random.default_rng(0), np.arange(120) < 30, []
    for _ in range(150):
        values = random.normal(size=120)
        found = {
            0.8413: evaluation.of_share((values < 1).mean(), 120),
            0.0: mean_of("x", is_share=False).interval({"x": values}),
            0.7602: evaluation.of_auc(positive, values + positive),
        }
        covered.append([low < truth < high for truth, (low, high) in found.items()])
    assert ((np.mean(covered, 0) > 0.9) & (np.mean(covered, 0) < 0.995)).all()
    assert mean_of("x").interval({"x": np.ones(8)})[0] < 0.7
    assert mean_of("x", is_share=False).interval({"x": np.arange(3.0)}) is None


def test_conversations_are_the_run_that_rlhf_makes(gpt2):
    pairs = samples.make("preferences")[:30].to_numpy()
    turns = [[{"role": "user", "content": asked}, {"role": "assistant", "content": reply}] for asked, reply, _ in pairs]
    data, given = json_lines({"messages": one} for one in turns), {"model": gpt2, "max_steps": 1}
    run = finished_run("runs", "finetune", data, **given)
    assert run.path == finished_run("runs", "rlhf", data, stages="sft", **given).path
    assert run.metrics["sft_perplexity"] < run.metrics["sft_perplexity_before"]
    replies = pd.DataFrame(pairs[:, :2], columns=["prompt", "completion"])
    assert pairs[0, 1] in nbtrain.finetune(replies, check=True, **given).examples[0]
    with pytest.raises(InputError, match=r"%rlhf --stages sft trains on\. That takes no --folds"):
        nbtrain.finetune(data, folds=3, **given)
