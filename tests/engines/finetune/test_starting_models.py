"""What a pretrained model already has is kept: its head, its prompts and its way of making a vector."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from helpers import easy
from in_process import InProcess, finetune
from sentence_transformers import SentenceTransformer

from nbtrain.data import samples
from nbtrain.data.labels import Labels
from nbtrain.engines.registry import get_engine

STILL = {"max_steps": 1, "lr": 1e-9, "precision": "fp32"}
TEXTS = ["the soup was fine", "the winter was quite fine"]


def classifier(bert, labels):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert, id2label=dict(enumerate(labels)))
    torch.nn.init.normal_(model.classifier.weight, std=1.0)
    model.save_pretrained("start")
    (tokenizer := transformers.AutoTokenizer.from_pretrained(bert)).save_pretrained("start")
    return model.eval()(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.detach()


def probability_of(label, done):
    found = done.predict(TEXTS, top_k=9)
    return [
        scores[labels.index(label)] for labels, scores in zip(found["top_labels"], found["top_scores"], strict=True)
    ]


@pytest.mark.parametrize("more", [{}, {"lora": 2}])
def test_a_rerankers_score_becomes_the_positive_class(bert, more):
    expected = classifier(bert, ["LABEL_0"])[:, 0].sigmoid()
    done = finetune(easy((1, 0)), model="start", **STILL | more)
    assert probability_of(1, done) == pytest.approx(expected.tolist(), abs=1e-4) and "is kept" in done.said("note")


@pytest.mark.parametrize("old", [["LABEL_0"], ["up", "down"]])
@pytest.mark.parametrize("names", [("answers", "off-topic"), ("off-topic", "answers")])
def test_where_no_name_says_which_way_a_head_points_the_rows_do(bert, old, names):
    classifier(bert, old)
    rows = easy().drop_duplicates("text")
    scorer = transformers.pipeline("text-classification", "start", top_k=None, device="cpu")
    scores = pd.Series(
        [next(one["score"] for one in row if one["label"] == old[0]) for row in scorer(list(rows["text"]))]
    )
    rows = rows.assign(label=np.where(scores > scores.quantile(0.3), *names))
    assert finetune(rows, model="start", eval=0.3, **STILL).metrics["roc_auc"] > 0.99


@pytest.mark.parametrize(
    ("old", "new"), [(("weather", "Food"), ("food", "weather")), (("NEG", "POS"), ("good", "poor"))]
)
def test_outputs_follow_their_labels_and_not_their_order(bert, old, new):
    expected = classifier(bert, old).softmax(-1)[:, 1]
    done = finetune(easy(new), model="start", **STILL)
    assert probability_of(new[0], done) == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_new_class_gets_a_new_output_and_a_head_that_does_not_fit_is_announced(bert):
    classifier(bert, ["food", "weather"])
    rows = easy().assign(label=lambda rows: rows["label"].where(np.arange(200) % 5 > 0, "other"))
    assert "with new outputs for other" in finetune(rows, model="start", **STILL).said("note")
    assert "is replaced" in finetune(easy((1.5, 9.5)), "numbers", task="regress", model="start", **STILL).said("note")
    assert "head" not in finetune(easy(), "plain", model=bert, **STILL).said("note")


@pytest.mark.parametrize(
    ("positive", "negative"),
    [
        *(("positive", "negative"), ("Pos", "NEG"), ("clicked", "not clicked"), ("clicked", "not_clicked")),
        *(("toxic", "non-toxic"), ("relevant", "irrelevant"), ("yes", "no"), (1, -1), (True, False), ("好评", "差评")),
        *(("churn", "no churn"), ("fraud", "none"), ("点击", "未点击"), ("safe", "unsafe")),
        *(("LABEL_1", "LABEL_0"), ("__label__pos", "__label__neg"), ("1 - positive", "0 - negative"), ("ja", "nein")),
        *(("positivo", "negativo"), ("👍", "👎"), ("match", "mismatch"), ("spam", "ham"), ("abnormal", "normal")),
    ],
)
def test_the_positive_class_is_chosen_by_its_meaning_even_where_it_is_the_commoner(positive, negative):
    labels = Labels.of(pd.Series([positive] * 9 + [negative], dtype=object))
    counts = np.array([9 if value == positive else 1 for value in labels.values])
    assert labels.values[labels.positive(None, counts)] == positive


def test_where_names_show_nothing_it_is_the_rarer():
    assert Labels(["ham", "spam"]).positive(None, np.array([9, 1])) == 1
    assert Labels(["north", "south"]).positive(None, np.array([1, 9])) == 0


def sentence_model(bert, pooling, normalises, prompts):
    kinds = ["Transformer", "Pooling", *["Normalize"] * normalises]
    transformers.AutoModel.from_pretrained(bert).save_pretrained("sentences")
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained("sentences")
    Path("sentences/1").mkdir()
    modules = [
        {"idx": n, "name": str(n), "path": str(n or ""), "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    modes = {"pooling_mode_cls_token": pooling == "cls", "pooling_mode_mean_tokens": pooling == "mean"}
    for name, content in {
        "modules.json": modules,
        "1/config.json": {"word_embedding_dimension": 32, **modes},
        "config_sentence_transformers.json": {"prompts": prompts},
    }.items():
        Path("sentences", name).write_text(json.dumps(content))
    return SentenceTransformer("sentences", device="cpu")


@pytest.mark.parametrize(("pooling", "normalises"), [("mean", True), ("cls", True), ("mean", False)])
def test_an_opened_sentence_model_gives_its_own_vectors(bert, pooling, normalises):
    theirs, engine = sentence_model(bert, pooling, normalises, {}), get_engine("finetune")
    ours = engine.predictor(str(Path("sentences").absolute()), "cpu", {}).embed(engine.inputs(TEXTS))
    np.testing.assert_allclose(ours, theirs.encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("names", [("query", "passage"), ("search_query", "Retrieval-document")])
def test_declared_prompts_are_trained_on_their_own_sides_and_exported(bert, names):
    prompts = dict(zip((*names, "clustering"), ("find: ", "text: ", "group: "), strict=True))
    theirs = sentence_model(bert, "mean", True, prompts)
    queries, passages = (theirs.encode(TEXTS, prompt_name=name) for name in names)
    pairs = samples.make("searches")[:40]
    done = InProcess("finetune", {"data": pairs, "task": "embed", "model": "sentences", **STILL}).train()
    predictor, inputs = done.predictor(), done.engine.inputs(TEXTS)
    np.testing.assert_allclose(predictor.embed(inputs), queries, atol=1e-5)
    np.testing.assert_allclose(predictor.embed(inputs, passages=True), passages, atol=1e-5)
    scores = done.predict(pd.DataFrame(dict.fromkeys(done.options.text, TEXTS)))["score"]
    np.testing.assert_allclose(scores, (queries * passages).sum(1), atol=1e-5)
    assert SentenceTransformer(str(done.model()), device="cpu").prompts.items() >= prompts.items()
