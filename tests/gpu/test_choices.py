"""The GPU decides which fast paths `auto` uses, among paths that gain, lose, differ, raise and crash."""

from pathlib import Path

import pytest
from helpers import easy, paths_in_use, usual_difference
from staged_paths import loss_with_a_fault, stage

import nbtrain
from nbtrain.kernels_support.store.event_log import read_events
from nbtrain.training.fast_paths import outcomes

pytestmark = pytest.mark.gpu


def trained(short_run, folder, **changes):
    return short_run("classify", folder, **changes).train(on="cuda")


@pytest.mark.parametrize(
    ("speed", "fault", "start_seconds", "paths", "said"),
    [
        (2, None, 0, "last-layer", "2.0 times as fast"),
        (1.05, None, 0, "off", "1.05 times as fast"),
        (2, None, 100, "off", "100.0 s to start"),
        (2, "differs", 0, "off", "differed from the plain step's"),
        (2, "raises", 0, "off", "raised ZeroDivisionError"),
    ],
)
def test_a_path_stays_if_it_is_equal_and_repays_its_start(
    speed, fault, start_seconds, paths, said, short_run, monkeypatch
):
    clock = stage(monkeypatch, {"last-layer": speed}, fault, start_seconds=start_seconds)
    plain, first = trained(short_run, "plain", compile="off"), trained(short_run, "first")
    assert paths_in_use(first) == paths and said in first.said("note")
    assert usual_difference(plain.trained, first.trained) < 2e-5
    clock.readings = 0
    assert paths_in_use(trained(short_run, "too short to time", max_steps=8)) == paths and not clock.readings


def test_a_slow_start_is_repaid_by_a_longer_run(short_run, monkeypatch):
    stage(monkeypatch, {"last-layer": 2}, start_seconds=10)
    assert paths_in_use(trained(short_run, "short")) == "off"
    assert paths_in_use(trained(short_run, "long", max_steps=24)) == "last-layer"


@pytest.mark.parametrize(("fault", "said"), [("crashes", "it ended its process"), ("raises", "illegal memory access")])
def test_a_worker_whose_path_failed_is_thrown_away_once(fault, said, bert):
    log = Path("tried").absolute()
    given = {"model": bert, "loss": loss_with_a_fault(fault, str(log)), "max_steps": 60, "lr": 3e-3, "device": "cuda"}
    run = nbtrain.finetune(easy(), **given).wait()
    assert any(said in event.get("text", "") for event in read_events(run.path / "events.jsonl"))
    assert run.metrics["accuracy"] == 1 and said in outcomes.table()[-1]
    assert (run.path / "stages/train/failed-last-layer.json").exists()
    nbtrain.finetune(easy(), **given, seed=1).wait()
    assert len(log.read_text().split()) == 1


def test_auto_trains_whatever_this_gpu_makes_of_graphs(bert):
    run = nbtrain.finetune(easy(), model=bert, max_steps=60, lr=3e-3, device="cuda").wait()
    assert run.metrics["accuracy"] == 1
    assert [row.split()[0] for row in outcomes.table()[2:]] == ["graphs", "last-layer"]
