"""A recommender learns, tells the truth about itself, and is handed over."""

import dataclasses
from functools import partial

import numpy as np
import pandas as pd
import pytest
from in_process import InProcess, finished_run, train_here
from inputs import xor
from scipy.sparse import random as sparse_random
from sklearn.metrics import ndcg_score

import nbtrain
from nbtrain.data import samples
from nbtrain.engines.widedeep.recommend import retrieval
from nbtrain.engines.widedeep.recommend.candidates import Finder, Timeline
from nbtrain.engines.widedeep.recommend.log import Log
from nbtrain.engines.widedeep.recommend.metrics import MEASURES, is_ahead
from nbtrain.engines.widedeep.recommend.model import fit_retrievers
from nbtrain.engines.widedeep.recommend.preparation import example_events
from nbtrain.engines.widedeep.recommend.sparse import product_at, top_of_product
from nbtrain.training.evaluation import metrics_of

FILMS, VIEWERS = samples.make("films"), samples.make("viewers")
EVENTS = samples.make("viewings").sort_values("time").drop_duplicates(["user_id", "film_id"])
_IS_LAST = ~EVENTS["user_id"].duplicated(keep="last") & EVENTS["user_id"].duplicated()
LOG, LATER, TINY = EVENTS[~_IS_LAST], EVENTS[_IS_LAST], EVENTS[EVENTS["user_id"].between(300, 320)]
pytestmark = pytest.mark.usefixtures("in_this_process")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("recommender")
    return finished_run(root, "widedeep", LOG, items=FILMS, users=VIEWERS, test=LATER, epochs=2, eval_every=100)


def ndcg_of(recommended, events):
    """Each user has one event here."""
    hits = recommended.merge(events, left_on=["user", "item"], right_on=["user_id", "film_id"])
    return (1 / np.log2(hits["rank"] + 1)).sum() / len(events)


def test_it_beats_the_baselines_and_its_figure_is_what_users_get(run):
    metrics = run.metrics
    assert run.verdict.outcome == "better" and {"EASE", "popularity"} <= set(run.baselines.index)
    assert metrics["ndcg"] > 1.2 * metrics["baseline_ndcg"] > 2 * run.baselines.loc["popularity", "value"]
    assert metrics["ndcg"] > 1.1 * run.history["ndcg"].iloc[0]  # That is the best retriever's.
    assert metrics["recall_low"] < metrics["recall"] < metrics["recall_high"]
    assert ndcg_of(run.recommend(LATER["user_id"]), LATER) == pytest.approx(metrics["test_ndcg"])
    assert metrics["test_ndcg"] == pytest.approx(metrics["ndcg"], rel=0.2)


def test_held_out_events_get_their_own_figure_again_and_learned_ones_none(run):
    held = LOG.loc[run.predictions.index]
    assert run.predictions["truth"].equals(held["film_id"].rename("truth"))
    assert run.evaluate(held)["ndcg"] == pytest.approx(run.metrics["ndcg"], abs=1e-3)
    mixed = run.evaluate(pd.concat([LATER, held[:7]]))
    assert (mixed["repeated_rows"], mixed["ndcg"]) == (7, run.metrics["test_ndcg"])
    with pytest.raises(nbtrain.InputError, match="has learned every event"):
        run.evaluate(LOG.drop(held.index))


def test_slices_and_items_that_it_never_saw(run):
    by_age = run.evaluate(LATER.merge(VIEWERS), by="age")
    assert len(by_age) == 4 and (by_age["ndcg_low"] < by_age["ndcg"]).all()
    assert np.average(by_age["ndcg"], weights=by_age["rows"]) == pytest.approx(run.metrics["test_ndcg"])
    unseen = run.evaluate(LATER[:20].assign(film_id="not a film"))
    assert (unseen["ndcg"], unseen["unseen_label_rows"]) == (0, 20)


def test_recommendations_are_in_the_users_own_ids_and_new_to_them(run):
    users = LOG["user_id"].unique()
    table = run.recommend(users)
    assert list(table.columns) == ["user", "item", "rank", "score"] and table["user"].dtype == np.int64
    assert table["user"].tolist() == users.repeat(10).tolist() and table["rank"].tolist()[:11] == [*range(1, 11), 1]
    assert set(table["item"]) <= set(FILMS["film_id"]) and (table.groupby("user")["score"].diff().dropna() <= 0).all()
    assert table.merge(LOG, left_on=["user", "item"], right_on=["user_id", "film_id"]).empty
    first = table["item"][:10].tolist()
    for given in (users[0], str(users[0]), [float(users[0])] * 2, LOG[:1], {"user_id": users[0]}):
        assert run.recommend(given)["item"].tolist() == first
    assert run.predict([users[0]], k=3)["prediction"].tolist() == [first[:3]]
    assert run.recommend([]).empty
    with pytest.raises(nbtrain.InputError, match="k is the number of items"):
        run.recommend(1, k=0)


def test_a_k_beyond_the_catalogue_gives_all_that_the_user_has_not_had(run):
    table = run.recommend(1, k=10**9)
    assert sorted(table["item"]) == sorted(set(FILMS["film_id"]) - set(LOG[LOG["user_id"] == 1]["film_id"]))
    assert table["item"][:10].tolist() == run.recommend(1)["item"].tolist() and table["score"].is_monotonic_decreasing


def test_new_users_get_recent_films_that_suit_what_is_known_of_them(run):
    recent = LOG[-2000:]["film_id"].value_counts()
    assert recent.reindex(run.recommend("nobody")["item"], fill_value=0).mean() > 1.5 * recent.mean()
    cold = VIEWERS[~VIEWERS["user_id"].isin(LOG["user_id"]) & (VIEWERS["age"] == "under 18")]
    genres = run.recommend(cold).merge(FILMS, left_on="item", right_on="film_id")["genre"]
    assert genres.isin(["Animation", "Documentary"]).mean() > 0.8


def test_now_gives_a_user_who_left_long_ago_todays_films(run):
    last_seen = LOG.groupby("user_id")["time"].max().nsmallest(20).index
    then, now = (run.recommend(last_seen, now=now)["item"].astype(int).mean() for now in (False, True))
    assert now > then + 50  # Films are numbered as they come out.


def test_the_export_is_checked_and_recommends_as_the_run_does(run, capsys):
    folder = run.export("out")
    assert "200 of 200 answers are the run's" in capsys.readouterr().err
    assert "holds your data" in (folder / "README.md").read_text()
    opened = nbtrain.open_model(folder)
    pd.testing.assert_frame_equal(opened.recommend([1, 2, 10**6], k=5), run.recommend([1, 2, 10**6], k=5))
    assert opened.evaluate(LATER)["ndcg"] == run.metrics["test_ndcg"]
    with pytest.raises(nbtrain.InputError, match="no format savedmodel"):
        run.export("other", format="savedmodel")
    with pytest.raises(nbtrain.InputError, match="is a recommender"):
        nbtrain.widedeep(xor(), model=str(folder))


def test_the_playground_shows_a_history_beside_recommendations_by_title(run):
    predictor = run._engine.predictor(str(run.path / "stages/train/models/model"), "cpu", {})
    user = predictor.playground()["examples"][0]
    (shown,), titles = [part["recommendation"] for part in predictor.play([user], {})], FILMS.set_index("film_id").title
    had = LOG[LOG["user_id"] == int(user)]["film_id"]
    assert shown["history"] == titles[had[::-1][:10]].tolist() and shown["events"] == len(had)
    assert [title for title, _ in shown["items"]] == titles[run.recommend(user)["item"]].tolist()
    assert next(predictor.play([""], {}))["recommendation"]["events"] == 0


def test_a_network_that_ranks_worse_is_not_served():
    """Its logits are noise, which two steps cannot undo."""

    def noise(embeddings, numbers):
        import keras

        return 100 * keras.layers.Dense(1)(numbers)

    run = nbtrain.widedeep(LOG[::3], task="recommend", tower=noise, eval=LATER, max_steps=2)
    assert run.history["ndcg"].iloc[-1] < run.metrics["baseline_ndcg"] <= run.metrics["ndcg"]
    assert run.metrics["best_step"] == 0 and "The network was not clearly better" in run.verdict.text
    for model in (run, nbtrain.open_model(run.export("out", check=False))):
        assert ndcg_of(model.recommend(LATER["user_id"]), LATER) == pytest.approx(run.metrics["ndcg"])


def test_a_lead_within_chance_does_not_count():
    def tally(hits):
        return {"user": np.arange(100), "rank": np.isin(np.arange(100), hits).astype(int)}

    assert is_ahead(tally(range(10, 40)), tally(range(20))) and not is_ahead(tally(range(10, 32)), tally(range(20)))


def test_a_tiny_log_resumes_as_if_unbroken(monkeypatch):
    def hit_rate(truth, prediction):
        return np.mean([item in items for item, items in zip(truth, prediction, strict=True)])

    given = {"task": "recommend", "max_steps": 12, "eval_every": 4, "metric": hit_rate}
    whole = nbtrain.widedeep(TINY, **given)
    assert len(TINY) < 400 and whole.metrics["hit_rate"] == whole.predictions["rank"].notna().mean()
    monkeypatch.setattr("nbtrain.kernels_support.execution.launch._start", partial(train_here, stop_after=5))
    broken = nbtrain.widedeep(TINY, **given, fresh=True)
    assert broken.status == "stopped" and len(broken.recommend(300)) == 10
    assert broken.resume().wait().status == "done"
    for name in ("train_loss", "ndcg"):
        assert broken.history[name].dropna().tolist() == whole.history[name].dropna().tolist()
    pd.testing.assert_frame_equal(broken.recommend(TINY), whole.recommend(TINY))
    assert whole.resume(max_steps=16).wait().history["step"].max() == 16


def test_a_log_that_gives_the_network_no_example_still_recommends():
    log = pd.DataFrame({"user": "a", "item": [7, 3, 5]})
    run = nbtrain.widedeep(log, task="recommend")
    assert run.recommend("a").empty and sorted(run.recommend("b")["item"]) == [3, 5, 7]


def test_a_click_model_says_how_to_get_a_recommender():
    with pytest.raises(nbtrain.InputError, match="train with --task recommend"):
        nbtrain.widedeep(xor(200), max_steps=1).recommend([1])


def test_nothing_is_found_where_nothing_can_be_known():
    """A leak of the held-out events would lift the figure above chance."""
    random = np.random.default_rng(0)
    log = pd.DataFrame({"user": np.arange(6000) % 750, "item": random.integers(200, size=6000)})
    run = InProcess("widedeep", {"data": log, "task": "recommend", "epochs": 3}).train()
    assert run.metrics["recall"] == pytest.approx(10 / 193, abs=0.025) and run.metrics["best_step"] == 0
    assert min(run.curve("train_loss").values()) > 0.9 * np.log(32)


def test_an_example_owes_nothing_to_its_own_event_or_its_users_later_ones(run):
    model = run.load()
    log, catalogue = model.log, model.catalogue
    events, _ = example_events(log, 0, seed=0)
    event = next(event for event in events if log.later[event] > 2 and log.sizes[log.users[event]] > 8)

    def candidates(log):
        others = example_events(log, 0, seed=0)[1]
        return Finder(fit_retrievers(others, catalogue, 0.01), retrieval.EASE).find(log.before(np.array([event])))

    def with_other_items(rows):
        items = log.items.copy()
        items[rows] = np.setdiff1d(np.arange(log.shape[1]), log.items[log.users == log.users[event]])[: len(rows)]
        return dataclasses.replace(log, items=items)

    found = candidates(log)
    assert np.array_equal(candidates(with_other_items(event + np.arange(log.later[event] + 1))).numbers, found.numbers)
    assert not np.array_equal(candidates(with_other_items([event - 1])).numbers, found.numbers)


def test_popularity_is_counted_only_up_to_a_querys_time():
    def features(items):
        log = Log(np.arange(100), np.array(items), np.arange(100.0), np.ones(100), (100, 3))
        return np.array(Timeline(log).features(np.array([[0, 1, 2]]), np.array([49.0])))

    assert np.array_equal(features([0, 1] * 25 + [2] * 50), features([0, 1] * 25 + [0] * 50))
    assert not np.array_equal(features([0, 1] * 25 + [2] * 50), features([0, 1] * 24 + [2] * 52))


def test_ndcg_is_scikit_learns():
    random = np.random.default_rng(0)
    scores, is_true = random.random((30, 40)), random.random((30, 40)) < np.linspace(0.2, 0.6, 30)[:, None]
    ranks = (-scores).argsort(1).argsort(1)[is_true] + 1
    figures = metrics_of(MEASURES, {"user": np.nonzero(is_true)[0], "rank": np.where(ranks <= 10, ranks, 0)})
    assert figures["ndcg"] == pytest.approx(ndcg_score(is_true, scores, k=10))


def test_the_sparse_loops_and_ease_agree_with_dense_arithmetic(monkeypatch):
    events = sparse_random(60, 30, 0.3, format="csr", dtype=np.float32, random_state=0).sign()
    users, items = events.nonzero()
    log = Log(users, items, np.zeros(len(users)), np.zeros(len(users)), events.shape)
    inverse = np.linalg.inv((events.T @ events).toarray() + 5 * np.eye(30))
    scores = events @ (np.eye(30) - inverse / np.diag(inverse))
    weights = retrieval.ease(log, 5)
    best, values = top_of_product(events, weights, events, 3)
    assert np.array_equal(best, np.argsort(-np.where(events.toarray(), -1, scores), axis=1)[:, :3])
    for found in (values, product_at(events, weights, best)):
        assert found == pytest.approx(np.take_along_axis(scores, best, 1), abs=1e-5)
    monkeypatch.setattr(retrieval, "EASE_ITEMS", 8)
    assert set(retrieval.ease(log, 5).indices) == set(np.argsort(-np.bincount(items), kind="stable")[:8])
