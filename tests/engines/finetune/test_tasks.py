"""Several labels, questions, targets and embeddings: each learns, resumes, and loads in its usual library."""

from pathlib import Path

import families
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from exported import assert_agrees
from helpers import easy, largest_difference, weights
from in_process import InProcess, finetune, finished_run, serve_here
from sklearn import metrics as sklearn
from sklearn.preprocessing import MultiLabelBinarizer

from nbtrain.data import samples, snapshots
from nbtrain.data.sources import to_source
from nbtrain.engines.finetune.heads import embed
from nbtrain.engines.finetune.tasks import saved_task
from nbtrain.engines.finetune.tasks.embed import Embed, Matches
from nbtrain.training.context import Stopped

QUICK = {"eval_every": 999, "lr": 4e-3}
SEARCHES = samples.make("searches")


def saved(folder="work"):
    return snapshots.load(Path(folder, "train/predictions.parquet"))


def played(done, *texts):
    result, attention = done.predictor().play(list(texts), {})
    assert attention["attention"]["shape"][0] == 2
    assert "could not be drawn" not in done.said("warning")
    return result["result"]


def copies():
    """The target names what the text is about."""
    frame = easy(rows=240).drop(columns="label")
    return frame.assign(summary=[f"about the {text.split()[1]}" for text in frame["text"]])


def test_several_labels(bert):
    frame = samples.make("mentions")[:800]
    done = finetune(frame, model=bert, epochs=5, **QUICK)
    assert done.metrics["f1"] > 0.9 > done.baseline("every label") + 0.2 and done.baseline("TF-IDF") > 0.9
    predictions, spec = saved(), saved_task(done.model())
    truth, predicted = map(
        MultiLabelBinarizer(classes=spec.classes).fit_transform, predictions[["truth", "prediction"]].T.to_numpy()
    )
    rows = frame.loc[predictions.index]
    scored = done.predictor().evaluate(to_source(rows))  # The run's own figures are cross-fitted.
    assert scored["f1"] == pytest.approx(sklearn.f1_score(truth, predicted, average="macro"))
    assert scored["micro_f1"] == pytest.approx(sklearn.f1_score(truth, predicted, average="micro"))

    assert done.predict(rows)["prediction"].tolist() == predictions["prediction"].tolist()
    assert done.predict(rows, threshold=0)["prediction"].iloc[0] == spec.classes
    joined = rows.assign(labels=[";".join([*labels, "price"]) for labels in rows["labels"]])
    assert done.predictor().evaluate(to_source(joined))["unseen_label_rows"] == len(rows)
    piped = transformers.pipeline("text-classification", str(done.model()), top_k=None)(rows["text"].iloc[0])[0]
    assert {one["label"]: one["score"] for one in piped} == pytest.approx(
        {name: predictions[f"p_{name}"].iloc[0] for name in spec.classes}, abs=1e-4
    )
    assert played(done, rows["text"].iloc[0])["headline"] == (
        ", ".join(predictions["prediction"].iloc[0]) or "No label"
    )


def test_questions_in_windows_and_with_no_answer(bert):
    frame = samples.make("questions")
    frame["context"] = ["We sat by the window. " * (row % 3) * 2 + text for row, text in enumerate(frame["context"])]
    frame = frame[frame["question"].str.startswith("What")]
    done = finetune(frame, model=bert, max_length=48, stride=12, epochs=5, **QUICK)
    assert "are read in overlapping windows" in done.said("note")
    assert done.metrics["exact_match"] > 0.85 > done.metrics["baseline_f1"]
    assert done.metrics["no_answer_accuracy"] == 1
    assert done.metrics["train_rows"] + done.metrics["eval_rows"] == len(frame)

    rows = frame.loc[saved().index]
    results = done.predict(rows, top_k=3, keep="context")
    assert results["prediction"].tolist() == saved()["prediction"].tolist()
    for row in results.itertuples():
        assert row.prediction == ("" if pd.isna(row.start) else row.context[row.start : row.end]) == row.top_answers[0]
    assert done.predict(rows, threshold=1)["prediction"].isna().all()

    asked = (
        "What did the fox find?",
        "It was raining. One morning the fox found a red boot. The fox lived by the river.",
    )
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(done.model())
    inputs = (tokenizer := transformers.AutoTokenizer.from_pretrained(done.model()))(*asked, return_tensors="pt")
    start, end = (int(logits.argmax()) for logits in model(**inputs).to_tuple())
    assert tokenizer.decode(inputs["input_ids"][0, start : end + 1]) == "a red boot"
    assert ["a red boot", True] in played(done, *asked)["pieces"]


@pytest.mark.parametrize("family", families.SEQ2SEQ)
def test_texts_and_targets(family):
    given = {"task": "seq2seq", "max_target_length": 12, "prefix": "say: ", "batch_size": 16, "epochs": 14, **QUICK}
    done = finetune(copies(), model=families.build(family, "model"), **given | {"lr": 6e-3})
    assert done.metrics["rouge_l"] > 0.85 > max(done.metrics["rouge_l_before"], done.metrics["baseline_rouge_l"])
    predictions, predictor = saved(), done.predictor()
    texts = predictions["text"].tolist()
    assert done.predict(texts)["prediction"].tolist() == predictions["prediction"].tolist()
    assert len(predictor.generate(texts[:1], num_beams=3, num_return_sequences=2)[0]) == 2
    several = pd.DataFrame({"text": texts, "summary1": "no such thing", "summary2": predictions["prediction"].tolist()})
    assert predictor.evaluate(to_source(several))["rouge_l"] == 1

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(done.model())
    inputs = (tokenizer := transformers.AutoTokenizer.from_pretrained(done.model()))(
        f"say: {texts[0]}", return_tensors="pt"
    )
    written = tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True).strip()
    assert [[written, None]] == played(done, texts[0])["pieces"] == [[predictions["prediction"].iloc[0], None]]
    labels = tokenizer(text_target=predictions["truth"].iloc[0], return_tensors="pt")["input_ids"]
    alone = predictor.evaluate(to_source(copies().loc[predictions.index[:1]]))["loss"]
    assert alone == pytest.approx(model(**inputs, labels=labels).loss.item(), abs=1e-4)


def test_pairs_make_vectors_that_sentence_transformers_gives_too(bert):
    from sentence_transformers import SentenceTransformer

    frame = easy(rows=300).rename(columns={"text": "query"})
    words = dict(
        zip(
            frame["query"].str.split().str[1].unique(),
            ("fox", "owl", "hare", "map", "boot", "bell", "key", "jar"),
            strict=True,
        )
    )
    frame = frame.drop(columns="label").assign(positive=[f"a {words[text.split()[1]]}" for text in frame["query"]])
    done = finetune(frame, model=bert, prefix="so ", epochs=5, eval=0.25, **QUICK)
    assert done.metrics["ndcg"] > 0.95 > max(done.metrics["ndcg_before"], done.metrics["baseline_ndcg"]) + 0.2
    texts = ["the soup was fine", "a fox", "the morning was " + "quite " * 99]
    vectors = done.predictor().embed(to_source(texts))
    np.testing.assert_allclose(np.stack(done.predict(texts)["prediction"]), vectors)
    np.testing.assert_allclose(SentenceTransformer(str(done.model())).encode(texts), vectors, atol=1e-5)
    assert done.predict([texts[:2]])["score"].item() == pytest.approx(vectors[0] @ vectors[1], abs=1e-5)
    assert played(done, texts[0], "\n".join(frame["positive"].unique()))["ranking"][0][0] == f"a {words['soup']}"


def test_labels_make_vectors_whose_ndcg_can_be_recomputed(bert):
    frame = easy(rows=300)
    frame = frame.assign(text=frame["text"] + [f" {chr(97 + n % 26)} {chr(97 + n // 26)}" for n in range(300)])
    done = finetune(frame, task="embed", model=bert, max_steps=12, **QUICK)
    assert done.metrics["ndcg"] > done.metrics["ndcg_before"] + 0.15
    rows = frame.loc[saved().index]
    vectors, others = done.predictor().embed(to_source(rows)), ~np.eye(len(rows), dtype=bool)
    same = rows["label"].to_numpy()[:, None] == rows["label"].to_numpy()
    gains, scores = (matrix[others].reshape(len(rows), -1) for matrix in (same, vectors @ vectors.T))
    assert done.metrics["ndcg"] == pytest.approx(sklearn.ndcg_score(gains, scores, k=10), abs=1e-4)


def test_scored_pairs_make_vectors(bert):
    first, second = easy(rows=400), easy(rows=800)[400:]
    scores = 4.0 * (first["label"].to_numpy() == second["label"].to_numpy())
    frame = pd.DataFrame({"a": first["text"].tolist(), "b": second["text"].tolist(), "score": scores})
    done = finetune(frame, task="embed", text="a,b", model=bert, epochs=5, batch_size=16, **QUICK)
    assert done.metrics["spearman"] > 0.8 > done.metrics["spearman_before"] + 0.3
    assert done.metrics["spearman"] == pytest.approx(saved()[["truth", "prediction"]].corr("spearman").iloc[0, 1])


def test_a_true_match_is_never_a_negative():
    pairs = [("q1", "d1"), ("q2", "d1"), ("q1", "d2"), ("q3", "d3"), ("d3", "d4"), ("q4", "d5")]
    frame = pd.DataFrame(pairs, columns=["a", "b"]).assign(c=["d3", "d2", "d5", "d1", "d1", "q4"])
    matches = Matches.of(frame, Embed(text=["a", "b", "c"], pairing="triplets"))
    texts, names = matches.texts.T.ravel(), [*frame["b"], *frame["c"]]
    negatives = [{names[at] for at in np.flatnonzero(row)} for row in embed._by_pair(matches, texts, 6)["negatives"]]
    assert negatives[0] == {"d3", "d4", "d5", "q4"}
    assert negatives[1] == negatives[0] | {"d2"}  # The data itself calls that one a negative.
    assert negatives[3] == {"d1", "d2", "d5", "q4"}

    labelled = pd.DataFrame({"text": list("abcda"), "label": list("xxyyy")})
    goal = embed._by_class(Matches.of(labelled, Embed(text=["text"], label="label", pairing="labels")), np.arange(4))
    assert np.argwhere(goal["negatives"]).tolist() == [[1, 2], [1, 3], [2, 1], [3, 1]]


def test_grouping_by_length_leaves_the_loss_as_it_is(bert):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    task = embed.EmbedHead(Embed(text=["query", "positive"], max_length=64, pairing="pairs"), tokenizer)
    task.attach(transformers.AutoModel.from_pretrained(bert).eval())
    task.passes, frame = 3, SEARCHES.drop_duplicates("positive")[:9]
    ours = task.summed_loss(task.model, task.batch(task.examples(frame), np.arange(9), (0,))[0])
    queries, passages = (torch.from_numpy(task.embed(frame.assign(query=frame[name]))) for name in frame)
    plain = torch.nn.functional.cross_entropy(20 * queries @ passages.T, torch.arange(9), reduction="sum")
    assert ours.item() == pytest.approx(plain.item(), rel=1e-4)


@pytest.mark.matrix("multilabel")
@pytest.mark.parametrize("task", ["multilabel", "qa", "seq2seq", "embed"])
def test_a_stopped_lora_run_ends_as_an_unbroken_one_and_exports(bert, task, monkeypatch):
    data = {
        "multilabel": samples.make("mentions"),
        "qa": samples.make("questions"),
        "seq2seq": copies(),
        "embed": easy(),
    }[task][:80]
    given = {"data": data, "task": task, "model": families.build("t5", "t5") if task == "seq2seq" else bert, "lora": 2}
    given |= {"max_steps": 6, "eval_every": 99, "batch_size": 8} | (
        {"max_target_length": 6} if task == "seq2seq" else {}
    )
    unbroken, broken = finished_run("runs", "finetune", **given), InProcess("finetune", given, "broken")
    with pytest.raises(Stopped):
        broken.train(stop_at=3)
    broken.train()
    assert not any("lm_head" in name for name in weights(broken.model() / "adapter"))
    assert largest_difference(unbroken.path / "stages/train/models/model/adapter", broken.model() / "adapter") == 0
    assert broken.metrics == pytest.approx(unbroken.metrics, nan_ok=True)
    assert broken.metrics["loss"] != broken.curve("loss")[0]
    held = data.loc[saved("broken").index]
    assert broken.predictor().evaluate(to_source(held))["loss"] == pytest.approx(broken.metrics["loss"], rel=1e-4)
    serve_here(monkeypatch)
    assert_agrees(unbroken.export("merged"), "transformers' pipeline" if task == "multilabel" else "transformers")
