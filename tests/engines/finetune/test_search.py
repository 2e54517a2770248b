"""Search: the corpus that queries are scored on, mined negatives, and the reranker."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import transformers
from helpers import FOODS, largest_difference
from in_process import InProcess, finetune
from sklearn.metrics import ndcg_score

import nbtrain
from nbtrain.data import samples
from nbtrain.data.findings import Findings
from nbtrain.data.sources import ReadHints, to_source
from nbtrain.engines.finetune.passages import read_passages
from nbtrain.engines.finetune.tasks.embed import Embed, Matches, hard_negatives, search_tally
from nbtrain.engines.finetune.tasks.rerank import Candidates, Rerank
from nbtrain.training.context import Stopped

pytestmark = pytest.mark.usefixtures("in_this_process")
PAIRS = samples.make("searches")[:120]
STRANGERS = samples.make("reviews")["text"][:300].tolist()
RERANK = Rerank(text=["query", "passage"], label="label")


def graded(queries=60):
    """Each query has four passages, and the one with a kind word answers it. No word of the query tells which."""
    random, words = np.random.default_rng(0), ("lovely", "awful", "poor", "dull")
    rows = [
        (text, f"the {random.choice(FOODS)} was {word}", int(word == "lovely"))
        for text in STRANGERS[:queries]
        for word in random.permutation(words)
    ]
    return pd.DataFrame(rows, columns=["query", "passage", "label"])


def write_beir(folder):
    passages = [*PAIRS["positive"].unique(), *STRANGERS]
    (folder / "qrels").mkdir(parents=True)
    for name, texts in {"corpus": passages, "queries": PAIRS["query"]}.items():
        records = (json.dumps({"_id": f"{name}{n}", "title": "", "text": text}) for n, text in enumerate(texts))
        (folder / f"{name}.jsonl").write_text("\n".join(records))
    lines = [f"queries{n}\tcorpus{passages.index(text)}\t1\n" for n, text in enumerate(PAIRS["positive"])]
    for name, own in {"train": lines[:90], "test": lines[90:]}.items():
        (folder / f"qrels/{name}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(own))
    return passages


def ndcg_by_hand(model, pairs, passages):
    scores = model.embed(pairs["query"].tolist()) @ model.embed(passages, passages=True).T
    return ndcg_score(pairs["positive"].to_numpy()[:, None] == np.array(passages), scores, k=10)


def test_queries_search_every_passage_that_the_run_knows(encoder):
    run = nbtrain.finetune(PAIRS, model=encoder, max_steps=10)
    held, passages = PAIRS.loc[run.predictions.index], PAIRS["positive"].unique().tolist()
    assert run.metrics["ndcg"] == pytest.approx(ndcg_by_hand(run, held, passages), abs=1e-4)
    assert run.evaluate(held)["ndcg"] == pytest.approx(run.metrics["ndcg"], abs=1e-4)
    wider = ndcg_by_hand(run, held, [*held["positive"].unique(), *STRANGERS])
    elsewhere = run.evaluate(held, corpus=STRANGERS)
    assert elsewhere["ndcg"] == pytest.approx(wider, abs=1e-4)
    assert elsewhere["passages_not_in_corpus"] == held["positive"].nunique()
    sliced = run.evaluate(held.assign(part="all"), by="part", corpus=STRANGERS)
    assert sliced.loc["all", "ndcg"] == pytest.approx(wider, abs=1e-4)
    [check] = json.loads((run.export("out") / "nbtrain-export.json").read_text())["checks"]
    assert check["export"] == pytest.approx(check["run"], abs=1e-4)


def test_a_beir_folder_brings_its_corpus(encoder):
    passages = write_beir(Path("beir"))
    run = nbtrain.finetune("beir", test="beir", model=encoder, max_steps=4, negatives=3)
    assert run.metrics["test_ndcg"] == pytest.approx(ndcg_by_hand(run, PAIRS[90:], passages), abs=1e-4)
    untuned = nbtrain.open_model(encoder)
    assert untuned.evaluate("beir")["ndcg"] == pytest.approx(ndcg_by_hand(untuned, PAIRS[90:], passages), abs=1e-4)


def test_a_query_counts_once_however_many_passages_answer_it():
    frame = pd.DataFrame({"q": ["a"] * 3 + ["b"], "p": ["a1", "a2", "a3", "b1"]})
    task = Embed(text=["q", "p"], pairing="pairs")
    tally = search_tally(lambda queries, corpus: np.tile([4.0, 3, 2, 1], (len(queries), 1)), Matches.of(frame, task))
    assert task.measures["mrr"].value(tally) == pytest.approx((1 + 1 / 4) / 2)


@pytest.mark.parametrize("form", ["list", "titled", "untitled", "lines", "files"])
def test_a_corpus_is_read_in_the_form_that_the_labelled_rows_have(form):
    texts, titles = ["Soup is served hot.", "Bread is baked daily.", "Curry has rice."], ["Soup", "Bread", None]
    titled = ["Soup Soup is served hot.", "Bread Bread is baked daily.", texts[2]]
    Path("lines.txt").write_text("\n".join([*texts, "", texts[0]]))
    Path("files").mkdir()
    for number, text in enumerate(texts):
        Path(f"files/{number}.txt").write_text(f"{text}\n")
    table = pd.DataFrame({"id": [1, 2, 3], "Title": titles, "body": texts})
    given = {"list": texts, "titled": table, "untitled": table, "lines": "lines.txt", "files": "files"}[form]
    wanted, findings = titled if form == "titled" else texts, Findings()
    assert read_passages(to_source(given), ReadHints(), "positive", wanted[:2], findings) == wanted
    assert not findings.warnings


def test_mining_passes_over_matches_and_what_is_as_like_as_the_match():
    frame = pd.DataFrame({"q": ["q", "q"], "p": ["match", "other match"]})
    matches = Matches.of(frame, Embed(text=["q", "p"], pairing="pairs"), ["twin", "hard", "easy"])
    scores = np.array([0.8, 0.05, 0.79, 0.7, 0.1])
    mined = hard_negatives(lambda queries, _: np.tile(scores, (len(queries), 1)), matches, 2, 0.95)
    assert np.array(matches.plain)[mined].tolist() == [["hard", "easy"], ["other match"] * 2]


def test_mined_negatives_are_learned_and_kept_for_resuming(encoder):
    given = {"data": PAIRS, "model": encoder, "corpus": STRANGERS, "max_steps": 6, "eval": 0, "batch_size": 8}
    whole, plain = (InProcess("finetune", given, name).train(negatives=n) for name, n in (("whole", 2), ("plain", 0)))
    broken = InProcess("finetune", given | {"negatives": 2}, "broken")
    with pytest.raises(Stopped):
        broken.train(stop_at=2)
    assert largest_difference(broken.train().model(), whole.model()) < 1e-6
    assert whole.curve("train_loss")[1] > plain.curve("train_loss")[1]


def test_a_model_of_triplets_is_evaluated_on_pairs_of_any_name(encoder):
    run = nbtrain.finetune(PAIRS.assign(negative=STRANGERS[:120]), model=encoder, max_steps=2)
    forms = (PAIRS[:30], PAIRS[:30].set_axis(["question", "passage"], axis=1), PAIRS[:30].to_numpy().tolist())
    assert len({run.evaluate(pairs)["ndcg"] for pairs in forms}) == 1


def test_a_reranker_learns_and_its_export_opens_in_sentence_transformers(bert):
    from sentence_transformers import CrossEncoder

    rows = graded()
    run = nbtrain.finetune(rows, task="rerank", model=bert, epochs=8, lr=3e-3, eval=0.3)
    assert run.metrics["mrr"] > 0.95 and run.verdict.outcome == "better"
    assert set(run.baselines.index) == {"BM25", "the untrained model"}
    held = run.predictions
    assert (held.groupby("query").size() == 4).all() and held.query("truth == 1")["rank"].mean() < 1.1
    pairs = rows[["query", "passage"]][:8].to_numpy().tolist()
    ours = run.predict(pairs)["prediction"].to_numpy()
    assert CrossEncoder(str(run.export("out"))).predict(pairs) == pytest.approx(ours, abs=1e-4)
    [check] = json.loads(Path("out/nbtrain-export.json").read_text())["checks"]
    assert check["same"] == check["rows"] and check["export"] == pytest.approx(check["run"])
    triplets = pd.DataFrame({"query": STRANGERS[:20], "pos": "the soup was lovely", "neg": "the soup was poor"})
    assert run.evaluate(triplets)["accuracy"] == 1

    again = finetune(rows, task="rerank", model="out", max_steps=1, lr=1e-9, eval=0.3)
    assert again.metrics["ndcg_before"] == pytest.approx(run.metrics["ndcg"])
    [shown, _] = again.predictor().play(["How was it?", "the soup was dull\nthe soup was lovely"], {})
    assert shown["result"]["ranking"][0][0] == "the soup was lovely"


def test_a_reranker_is_scored_by_query_as_scikit_learn_scores_it():
    random, rows = np.random.default_rng(0), graded(10).drop_duplicates()
    rows["label"], scores = random.integers(3, size=len(rows)), random.normal(size=len(rows))
    rows.loc[rows["query"] == STRANGERS[0], "label"] = 0
    each = [ndcg_score([own["label"]], [scores[own.index]]) for _, own in rows.groupby("query") if own["label"].any()]
    assert RERANK.measures["ndcg"].value(Candidates.of(rows, RERANK).tally(scores)) == pytest.approx(np.mean(each))


def test_a_match_gains_nothing_by_standing_first_or_by_being_added_to_the_results():
    rows = graded(200).sort_values("label", ascending=False)
    rows["passage"] += " " + rows["query"]
    assert RERANK.measures["accuracy"].value(Candidates.of(rows, RERANK).tally(np.zeros(len(rows)))) < 0.4
    unfound = pd.DataFrame({"query": ["hot soup"], "passage": ["warm broth"], "label": [1]})
    candidates = Candidates.of(unfound, RERANK).with_retrieved(["hot curry", "cold soup", "bread"], 2)
    assert candidates.tally(np.array([9.0, 0, 0]))["ndcg"] == [0]


@pytest.mark.parametrize("form", ["pairs", "lists", "words"])
def test_a_reranker_takes_data_of_every_shape(bert, form):
    lists = PAIRS.assign(negatives=[STRANGERS[n : n + 2] for n in range(120)])
    words = graded().replace({"label": {1: "relevant", 0: "not relevant"}})
    data = {"pairs": PAIRS, "lists": lists, "words": words}[form]
    done = finetune(data, task="rerank", model=bert, max_steps=2, test=data[:12])
    assert done.metrics["train_rows"] + done.metrics["eval_rows"] > 100 and 0 < done.metrics["test_ndcg"] <= 1
    assert ("BM25 found" in done.said("note")) == (form == "pairs")


@pytest.mark.parametrize("labels", [1, 3])
def test_anyone_s_cross_encoder_takes_pairs(bert, labels):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert, num_labels=labels).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    for part in (model, tokenizer):
        part.save_pretrained("my-reranker")
    answer = nbtrain.open_model("my-reranker").predict([("the soup", "was fine")]).iloc[0]
    [logits] = model(**tokenizer("the soup", "was fine", return_tensors="pt")).logits.detach()
    expected = logits[0] if labels == 1 else logits.softmax(0).max()
    assert answer["prediction" if labels == 1 else "score"] == pytest.approx(float(expected), abs=1e-5)


def test_a_corpus_says_that_two_texts_are_a_query_and_its_passage(bert):
    report = nbtrain.finetune(PAIRS.set_axis(["question", "answer"], axis=1), model=bert, corpus=STRANGERS, check=True)
    assert "--task embed" in report.choices


def test_a_corpus_is_refused_where_nothing_searches_it(bert):
    with pytest.raises(nbtrain.InputError, match="--corpus is for --task embed or rerank"):
        finetune(graded(), model=bert, text="query,passage", task="classify", corpus=STRANGERS)
    with pytest.raises(nbtrain.InputError, match="use --task rerank"):
        finetune(graded(), model=bert, task="embed", corpus=STRANGERS)
    with pytest.raises(nbtrain.InputError, match="Which column of the corpus"):
        finetune(PAIRS, model=bert, corpus=pd.DataFrame({"a": STRANGERS, "b": STRANGERS}))
