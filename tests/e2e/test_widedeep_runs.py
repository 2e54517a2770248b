from pathlib import Path

import psutil
import pytest
from helpers import last_step, processes_of, state_of, until
from inputs import widedeep, xor
from kills import kill_in_every_stage

import nbtrain
from nbtrain.data import snapshots


@pytest.mark.wide
def test_two_ranks_agree_with_one_and_die_together():
    """The last batch has one row, so one rank has none. The files are uneven too, and one is empty."""
    data = xor(2401)
    data[:2300].to_csv("day-1.csv", index=False)
    data[2300:].to_csv("day-2.csv", index=False)
    Path("day-3.csv").touch()
    given = {"eval": xor(501, seed=1), "hidden_size": "32", "lr": 1e-2, "eval_every": 99}
    run = nbtrain.widedeep("day-*.csv", procs=2, batch_size=50, epochs=2, **given)
    alone = widedeep("day-*.csv", batch_size=100, epochs=2, **given)
    assert run.metrics["auc"] == pytest.approx(alone.metrics["auc"], abs=1e-4)
    assert run.metrics["signs"] == alone.metrics["signs"]
    expected = snapshots.load(Path("work/train/predictions.parquet"))["prediction"]
    assert run.predictions["prediction"].tolist() == pytest.approx(expected.tolist(), abs=1e-3)
    assert run.predict(given["eval"])["prediction"].tolist() == pytest.approx(expected.tolist(), abs=1e-3)

    reached = last_step(run)
    run.resume(epochs=10**4, patience=0, eval_every=10**6)
    until(lambda: last_step(run) > reached)
    assert not [link for process in processes_of(run) for link in process.net_connections() if link.status == "LISTEN"]
    psutil.Process(state_of(run)["workers"][1]).kill()
    until(lambda: run.status == "failed" and not processes_of(run), 5)

    # The checkpoint of two ranks goes on with three, which can be stopped.
    log = run.path / "events.jsonl"
    earlier = len(log.read_text())
    run.resume(procs=3)
    until(lambda: "train_logloss" in log.read_text()[earlier:])  # A stop before the first step has nothing to save.
    assert (run.stop().status, processes_of(run)) == ("stopped", [])
    assert len(list(run.path.glob("stages/train/checkpoints/*/models/model/table/rows-2.npy"))) == 1


@pytest.mark.wide
def test_two_ranks_recommend_as_one_does():
    given = {"items": "sample:films", "users": "sample:viewers", "max_steps": 60, "eval_every": 30, "limit": 8000}
    run = nbtrain.widedeep("sample:viewings", procs=2, batch_size=32, **given)
    alone = widedeep("sample:viewings", batch_size=64, **given | {"hidden_size": "64,32"})
    history = run.wait().history.set_index("step")
    for name in ("train_loss", "ndcg"):
        assert history[name].dropna().to_dict() == pytest.approx(alone.curve(name), abs=1e-3)
    assert run.metrics["best_step"] > 0
    users = list(range(1, 100))
    # Rounding may swap two items whose scores all but tie.
    both = run.recommend(users).merge(alone.predictor().recommend(users), on=["user", "item"])
    assert len(both) > 0.97 * 10 * len(users) and (both["score_x"] - both["score_y"]).abs().max() < 2e-3


@pytest.mark.wide
def test_a_recommender_that_is_killed_loses_nothing():
    often = {"checkpoint_every": 0.1, "patience": 0, "eval_every": 40, "max_steps": 200}
    given = {"data": "sample:viewings", "task": "recommend", "limit": 4000, **often}
    # On a busy machine, a stage may end before its kill lands.
    attempts = (kill_in_every_stage("widedeep", given, None, seed)[1] for seed in range(4))
    assert any(stage == "train" for kills in attempts for _, stage, _ in kills)
