"""Classification, regression and tagging, called in-process on tiny models."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import transformers
from helpers import easy, largest_difference, without_dropout
from in_process import InProcess, finetune
from sklearn import metrics as sklearn

from nbtrain import InputError
from nbtrain.data import samples, snapshots
from nbtrain.data.sources import to_source
from nbtrain.engines.finetune.tasks.ner import Entity, entities, entity_counts, entity_scores
from nbtrain.training.checkpoints import Checkpoints
from nbtrain.training.context import Stopped


def test_a_classifier_learns_and_its_figures_can_be_recomputed(bert):
    # Negation is too much for a model this small and this new.
    reviews = samples.make("reviews")[lambda frame: ~frame["text"].str.contains("not|far from|hardly")]
    done = finetune(reviews, model=bert, epochs=6, lr=2e-3, eval=0.15, patience=0)
    assert done.metrics["accuracy"] > done.baseline("commonest") + 0.15
    saved = snapshots.load(Path("work/train/predictions.parquet"))
    assert len(saved) == done.metrics["eval_rows"] == round(0.15 * len(reviews))
    assert done.metrics["f1"] == pytest.approx(sklearn.f1_score(saved["truth"], saved["prediction"], average="macro"))
    assert done.metrics["accuracy"] == max(list(done.curve("accuracy").values())[1:])
    rows = reviews.loc[saved.index]
    assert done.predictor().evaluate(to_source(rows))["accuracy"] == pytest.approx(done.metrics["accuracy"])

    piped = transformers.pipeline("text-classification", str(done.model()))(rows["text"].tolist()[:20])
    assert [result["label"] for result in piped] == saved["prediction"].tolist()[:20]
    assert [result["score"] for result in piped] == pytest.approx(saved["score"].tolist()[:20], abs=1e-4)

    # The map shows the classes drawing apart, and does not flip from step to step.
    places = [np.reshape(frame["xy"], (-1, 2)) for frame in done.views("embeddings")]
    from_labels = [sklearn.silhouette_score(frame, saved["truth"]) for frame in (places[0], places[-1])]
    assert from_labels[1] > from_labels[0] + 0.1
    assert np.corrcoef(places[-1].ravel(), places[-2].ravel())[0, 1] > 0.9
    assert done.views("attention")[-1]["examples"][0]["shape"][:2] == [2, 2]


@pytest.mark.parametrize(
    "labels", [(7, -1), (True, False), ("NA", "null"), (datetime.date(2020, 1, 1), datetime.date(2021, 1, 1))]
)
def test_labels_come_back_as_given(bert, labels):
    done = finetune(easy(labels), model=bert, epochs=8, lr=5e-3, batch_size=16)
    result = done.predict(pd.DataFrame({"text": ["the soup was fine", None, "the winter was fine"]}, index=[5, 5, 1]))
    assert result.index.tolist() == [5, 5, 1]
    assert [(value, type(value)) for value in result["prediction"].iloc[::2]] == [
        (label, type(label)) for label in labels
    ]
    assert result.iloc[1].isna().all()
    assert result[[f"p_{label}" for label in labels]].iloc[0].sum() == pytest.approx(1)
    assert done.metrics["roc_auc"] == pytest.approx(done.metrics["pr_auc"]) == 1


def test_pairs_and_files_with_no_header(bert):
    frame = easy()
    pairs = pd.DataFrame(
        {"label": (frame["label"] == "food").astype(int), "a": "we sat by the window", "b": frame["text"]}
    )
    pairs.to_csv("train.csv", header=False, index=False)
    done = finetune("train.csv", text="1,2", label=0, model=bert, epochs=10, lr=5e-3, batch_size=16)
    pairs[["a", "b"]].to_csv("new.csv", header=False, index=False)
    for inputs in ("train.csv", "new.csv", pairs[["a", "b"]].to_numpy().tolist()):
        assert done.predict(inputs)["prediction"].tolist() == pairs["label"].tolist()
    with pytest.raises(InputError, match="1 unnamed column"):
        done.predict(["one text"])


def test_long_texts_are_truncated_and_counted(bert):
    done = finetune(easy().assign(text=lambda frame: frame["text"] + " fine" * 100), model=bert, max_steps=2)
    assert "100.0% of the training texts were truncated to 64 tokens" in done.said("warning")
    assert done.predictor().embed(to_source(["soup " * 500, "soup"])).shape == (2, 32)


def test_tokens_are_cached_by_content(bert):
    def cached():
        return {path: path.stat().st_mtime_ns for path in Path("work/cache/tokens").glob("*/input_ids")}

    finetune(easy(), model=bert, max_steps=1)
    first = cached()
    Path("work/train").rename("work/old")
    finetune(easy(), model=bert, max_steps=1, lr=1e-3)
    assert len(first) == 2
    assert cached() == first
    Path("work/train").rename("work/older")
    finetune(easy().replace("the soup was fine", "the soup was poor"), model=bert, max_steps=1)
    assert len(cached()) > 2


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("stop_at", [17, 20])
def test_stopping_in_the_second_epoch_changes_nothing(bert, stop_at, lora):
    """Step 20 is an evaluation, which the stop interrupts."""
    given = {
        "data": easy(),
        "model": bert,
        "epochs": 3,
        "batch_size": 16,
        "eval_every": 10,
        "best_by": "loss",
        "lora": lora,
    }
    given["lr"] = 5e-3
    unbroken = InProcess("finetune", given, "unbroken").train()
    broken = InProcess("finetune", given, "broken")
    with pytest.raises(Stopped):
        broken.train(stop_at=stop_at)
    assert Checkpoints(Path("broken/train/checkpoints")).last().step == stop_at
    broken.train()
    assert unbroken.metrics["best_step"] >= stop_at and max(broken.curve("loss")) > stop_at
    assert largest_difference(unbroken.model(), broken.model()) < 1e-6
    assert broken.curve("loss") == pytest.approx(unbroken.curve("loss"))


def test_resuming_with_a_smaller_batch_finishes_the_same_epochs(bert):
    rows = easy().assign(text=lambda frame: frame["text"] + " " + frame.index)  # With no copies, 180 are trained on.
    run = InProcess(
        "finetune", {"data": rows, "model": bert, "epochs": 2, "batch_size": 18, "warmup": 0, "patience": 0}
    )
    with pytest.raises(Stopped):
        run.train(stop_at=5)
    run.train(batch_size=9)
    assert list(run.curve("epoch").items())[-1] == (5 + 10 + 20, 2.0)
    rates = list(run.curve("lr").values())
    assert rates == sorted(rates, reverse=True)


def test_accumulation_equals_the_large_batch_with_class_weights(bert):
    given = {
        "model": without_dropout(bert, "still"),
        "epochs": 1,
        "class_weight": "balanced",
        "eval_every": 99,
        "trainer_arg": "optim=sgd",
        "lr": 0.5,
    }
    data = easy()[lambda frame: (frame["label"] == "food") | (np.arange(200) < 60)]
    whole = finetune(data, "whole", batch_size=24, **given)
    parts = finetune(data, "parts", batch_size=6, grad_accum=4, **given)
    unweighted = finetune(data, "unweighted", batch_size=24, **given | {"class_weight": None})
    assert (
        largest_difference(whole.model(), parts.model())
        < 1e-5
        < 1e-3
        < largest_difference(whole.model(), unweighted.model())
    )


def test_early_stopping_keeps_the_best_and_the_last_only(bert):
    noise = easy().assign(text=samples.make("reviews")["text"][:200].tolist())
    done = finetune(noise, model=bert, epochs=200, lr=5e-3, best_by="loss", eval_every=10, patience=3, warmup=0)
    losses = {step: loss for step, loss in done.curve("loss").items() if step}
    best = min(losses, key=losses.get)
    assert (done.metrics["best_step"], max(losses)) == (best, best + 30)
    assert sorted(int(path.name.split("-")[1]) for path in Path("work/train/checkpoints").iterdir()) == [
        best,
        best + 30,
    ]
    assert done.predictor().evaluate(to_source(noise.loc[snapshots.load(Path("work/train/eval_rows.parquet")).index]))[
        "loss"
    ] == pytest.approx(losses[best], abs=1e-5)


def test_max_time_ends_as_done(bert):
    done = finetune(easy(), model=bert, max_steps=10**6, max_time=0.5, test=easy(rows=30))
    assert "--max-time" in done.said("note") and max(done.curve("train_loss")) < 10**4
    assert done.metrics["test_rows"] == 30


def test_divergence_stops_with_advice(bert):
    with pytest.raises(InputError, match=r"stopped being finite.*resume\(lr="):
        finetune(easy(), model=bert, lr=1e30, warmup=0)


def test_a_regressor_speaks_the_users_units_without_nbtrain(bert):
    frame = easy((250_000.5, 900_000.5))
    done = finetune(frame, model=bert, epochs=10, lr=5e-3, batch_size=16)
    assert done.metrics["rmse"] < 0.2 * done.baseline("mean")
    assert done.metrics["pearson"] > 0.95 and done.metrics["spearman"] > 0.8
    ours = done.predict(["the winter was fine"])["prediction"][0]
    assert ours == pytest.approx(900_000, rel=0.1)
    assert transformers.pipeline("text-classification", str(done.model()))("the winter was fine")[0][
        "score"
    ] == pytest.approx(ours, rel=1e-4)
    further = finetune(frame, "further", model=str(done.model()), max_steps=1)
    assert further.curve("rmse")[0] == pytest.approx(done.metrics["rmse"], rel=1e-2)


def test_a_tagger_returns_spans_with_character_offsets(bert):
    with Path("trips.conll").open("w") as file:
        for tokens, tags in samples.make("trips").itertuples(index=False):
            file.write("".join(f"{token}\t{tag}\n" for token, tag in zip(tokens, tags, strict=True)) + "\n")
    done = finetune("trips.conll", model=bert, epochs=8, lr=8e-3, patience=0)
    assert done.metrics["f1"] > max(done.metrics["baseline_f1"], 0.7)
    text = "It rained  all week in Kalomar."
    long = "It rained all week in Kalomar . " * 30
    spans, many = done.predict([text, long])["prediction"]
    assert [(text[span["start"] : span["end"]], span["label"]) for span in spans] == [("Kalomar", "place")]
    assert many[-1]["end"] > len(long) - 40
    assert done.predict([text.rstrip(".").split()])["prediction"][0][0]["text"] == "Kalomar"


def test_entities_are_scored_whole():
    assert entities(["B-a", "I-a", "B-a", "O", "I-b", "S-b", "B-c", "E-c"]) == [
        Entity("a", 0, 2), Entity("a", 2, 3), Entity("b", 4, 5), Entity("b", 5, 6), Entity("c", 6, 8),
    ]  # fmt: skip
    counts = entity_counts([["B-a", "I-a", "O", "B-b"]], [["B-a", "O", "B-a", "B-b"]])
    assert entity_scores(counts) == pytest.approx({"precision": 1 / 3, "recall": 1 / 2, "f1": 0.4})


@pytest.mark.wide
@pytest.mark.parametrize("model", ["bert", "gpt2"])
def test_a_lora_run_predicts_as_the_model_that_was_evaluated(model, request):
    done = finetune(
        easy(),
        model=request.getfixturevalue(model),
        lora=4,
        epochs=12,
        lr=1e-2,
        batch_size=16,
        gradient_checkpointing=True,
    )
    assert done.metrics["accuracy"] > 0.9
    assert not (done.model() / "model.safetensors").exists()
    saved = snapshots.load(Path("work/train/predictions.parquet"))
    assert done.predict(saved)["score"].tolist() == pytest.approx(saved["score"].tolist(), abs=1e-4)


def test_a_model_that_cannot_be_loaded_is_explained(bert):
    Path("empty").mkdir()
    (Path("empty") / "config.json").write_text((Path(bert) / "config.json").read_text())
    with pytest.raises(InputError, match="--tokenizer"):
        finetune(easy(), model="empty")
    with pytest.raises(InputError, match="could not be loaded"):
        finetune(easy(), model="empty", tokenizer=bert)
