import json
from pathlib import Path

import pytest
import released
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nbtrain

ONE_OF_EACH_ENGINE = ["classify", "dpo", "caption", "widedeep", "translate"]


@pytest.fixture(autouse=True)
def offline(monkeypatch, workspace):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    released.unpack(workspace)


def start(name, **changes):
    engine, options, *_ = released.CASES[name]
    shorter = {"max_steps": 6} | {"dpo": {"stages": "dpo"}, "translate": {"compress": "none"}}.get(name, {})
    return getattr(nbtrain, engine)(**options | shorter | changes)


@pytest.mark.wide
@pytest.mark.parametrize("name", ONE_OF_EACH_ENGINE)
def test_every_engine_reports_its_curve(name):
    run = start(name, report_to="tensorboard").wait()
    (folder,) = run.path.glob("stages/*/runs/*")
    curves = EventAccumulator(str(folder)).Reload()
    loss = "logloss" if name == "widedeep" else "loss"
    ours = run.history.set_index("step")[f"train_{loss}"].dropna()
    assert {event.step: event.value for event in curves.Scalars(f"train/{loss}")} == pytest.approx(ours.to_dict())
    assert [event.step for event in curves.Scalars(f"eval/{loss}")] == [0, 6]


def wandb_records(path):
    """The file is a LevelDB log, and this one fits its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()[7:]
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        yield Record.FromString(data[7:end])
        data = data[end:]


def test_an_offline_wandb_run_is_finished():
    run = start("classify", report_to="wandb").wait()
    (path,) = Path().rglob("offline-run-*/*.wandb")
    records = list(wandb_records(path))
    logged = [item for record in records for item in record.history.item if "eval/accuracy" in item.nested_key]
    assert json.loads(logged[-1].value_json) == pytest.approx(run.metrics["accuracy"])
    assert any(record.HasField("exit") for record in records)


def test_an_unknown_tracker_is_named():
    with pytest.raises(nbtrain.RunFailed, match="--report-to wandbb is no tracker"):
        start("classify", report_to="wandbb").wait()
