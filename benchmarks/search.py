"""Search: a reranker against sentence-transformers' trainer, and an embedding model on a whole corpus."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import DATA, main, report, report_text, train_here
from side_by_side import RACING, Turn, follow, peer_turn, race, training_seconds

import nbtrain
from nbtrain.engines.registry import get_engine

SETS = DATA / "finetune"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEST_QUERIES = 75


def wikiqa() -> None:
    """Both sides take one epoch in batches of 32, and are scored by sentence-transformers' own evaluator."""
    from peers.cross_encoder_trainer import test_mrr
    from sentence_transformers import CrossEncoder

    folder, figures = SETS / "wikiqa", {"ours": list[float](), "theirs": list[float]()}

    def ours(seed: int) -> Turn:
        run = nbtrain.finetune(folder / "train.csv", task="rerank", eval=0, epochs=1, seed=seed, **RACING)
        events, peak = follow(run)
        with tempfile.TemporaryDirectory() as scratch:
            figures["ours"].append(test_mrr(CrossEncoder(str(run.export(scratch, check=False))), folder))
        return Turn(run.metrics["train_rows"] / training_seconds(events), figures["ours"][-1], peak)

    def theirs(seed: int) -> Turn:
        turn = peer_turn("cross_encoder_trainer.py", seed, folder, RERANKER)
        figures["theirs"].append(turn.quality)
        return turn

    report("test MRR before training", test_mrr(CrossEncoder(RERANKER), folder))
    race(ours, {"CrossEncoderTrainer": (theirs, 1.5)}, "test MRR")
    report("our MRR less theirs", float(np.mean(figures["ours"]) - np.mean(figures["theirs"])), least=-0.01)


def _cranfield_as_beir(folder: Path) -> tuple[list[str], list[str], pd.DataFrame]:
    """Return the abstracts, the queries and the test judgements, which count both from 1."""

    def fields(file: str, tag: str) -> list[str]:
        found = re.findall(f"<{tag}>(.*?)</{tag}>", (SETS / "cranfield" / file).read_text(), re.DOTALL)
        return [" ".join(text.split()) for text in found]

    texts = {"corpus": fields("cran.all.1400.xml", "text"), "queries": fields("cran.qry.xml", "title")}
    for name, own in texts.items():
        lines = (json.dumps({"_id": str(number), "text": text}) for number, text in enumerate(own, 1))
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    judged = pd.read_csv(SETS / "cranfield/cranqrel.trec.txt", sep=r"\s+", header=None, usecols=[0, 2, 3])
    judged = judged.set_axis(["query-id", "corpus-id", "score"], axis=1)
    is_test = judged["query-id"].isin(np.random.default_rng(0).permutation(len(texts["queries"]))[:TEST_QUERIES] + 1)
    (folder / "qrels").mkdir()
    for name, rows in {"train": judged[~is_test], "test": judged[is_test]}.items():
        rows.to_csv(folder / f"qrels/{name}.tsv", sep="\t", index=False)
    return texts["corpus"], texts["queries"], judged[is_test & (judged["score"] > 0)]


def _bm25_ndcg(corpus: list[str], queries: list[str], judged: pd.DataFrame) -> float:
    """Use stop words and a stemmer, as bm25s advises."""
    import bm25s
    from nltk.stem import SnowballStemmer
    from sklearn.metrics import ndcg_score

    def words(texts: list[str]) -> list[list[str]]:
        stemmed = lambda found: list(map(SnowballStemmer("english").stem, found))  # noqa: E731
        return list(bm25s.tokenize(texts, stopwords="en", stemmer=stemmed, return_ids=False, show_progress=False))

    index = bm25s.BM25()
    index.index(words(corpus), show_progress=False)
    wanted = judged.groupby("query-id")["corpus-id"].agg(list)
    scores = [index.get_scores(query) for query in words([queries[number - 1] for number in wanted.index])]
    return float(ndcg_score([np.isin(np.arange(len(corpus)) + 1, own) for own in wanted], scores, k=10))


def cranfield() -> None:
    """The line has no flags. A third of the queries are kept for the test, and search all 1,400 abstracts."""
    engine = get_engine("finetune")
    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, "cranfield")).mkdir()
        bm25 = _bm25_ndcg(*_cranfield_as_beir(data))
        done = train_here("finetune", Path(scratch, "run"), data=data)
        report_text("verdict on its own held-out queries", str(done.outcome))
        untuned = engine.predictor(done.options["model"], "cpu", {}).evaluate(engine.labelled(data))["ndcg"]
        name = f"nDCG@10 on {TEST_QUERIES} test queries (BM25 {bm25:.3f}, untuned {untuned:.3f})"
        report(name, done.evaluate(data)["ndcg"], least=max(bm25, untuned))


if __name__ == "__main__":
    main(wikiqa, cranfield)
