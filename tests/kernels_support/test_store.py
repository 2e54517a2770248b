"""The event log and fingerprints."""

import json
import os
from pathlib import Path

from folders import write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbtrain.kernels_support.store import event_log, fingerprints
from nbtrain.kernels_support.store.event_log import EventWriter, read_events
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.widgets.view_model import RunView


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from(["step", "step", "step", "crash", "read"]), st.integers(0, 5)), max_size=40))
def test_the_log_survives_torn_lines_and_rewinds(actions):
    path = Path("events.jsonl")
    path.unlink(missing_ok=True)
    Path("run.json").write_text(
        json.dumps({"format": 1, "name": "a", "engine": "a", "created": 0, "options": {}, "stages": []})
    )
    view, step = RunView(RunFolder(Path.cwd())), 0
    for action, lost in actions:
        if action == "read":
            view.refresh()
            continue
        if action == "crash":
            with path.open("ab") as file:
                file.write(b'{"kind":"metrics","stage":"a","step":99')
            view.refresh()
        with EventWriter(path) as log:
            step = step + 1 if action == "step" else max(step - lost, 0)
            metrics = {"kind": "metrics", "stage": "a", "step": step, "values": {"loss": 1}}
            log(metrics) if action == "step" else log.rewind("a", step)
    view.refresh()
    drawn = [point[0] for chart in view.curves.charts() for point in chart["series"][0]["points"]]
    assert drawn == [event["step"] for event in read_events(path)] == list(range(1, step + 1))


def test_skimming_a_long_log_keeps_rare_events_and_the_last(monkeypatch):
    monkeypatch.setattr(event_log, "_SKIMMED_BYTES", 20_000)
    with EventWriter(Path("events.jsonl")) as log:
        for step in range(1, 10_004):
            values = {"train_loss": 1, "lr": 1} if step % 1000 else {"loss": 2}
            log({"kind": "metrics", "stage": "a", "step": step, "values": values})
    events = list(event_log.EventReader(Path("events.jsonl")).new_events(skim=True))
    assert len(events) < 600 and events[-1]["step"] == 10_003
    assert sum("loss" in event["values"] for event in events) == 10


def test_a_large_file_is_known_by_time_until_it_is_hashed(monkeypatch):
    monkeypatch.setattr(fingerprints, "_QUICK_BYTES", 1)
    path, cache = Path("big.csv").absolute(), Path("cache")
    path.write_text("abc")
    [stamp] = fingerprints.stamp_files((path,), Path.cwd())
    assert stamp["sha256"] is None and fingerprints.has_content(path, stamp, cache)
    fingerprints.remember_hash(stamp, cache)
    os.utime(path, (1, 1))
    assert fingerprints.has_content(path, stamp, cache)
    path.write_text("abd")
    os.utime(path, (2, 2))
    assert not fingerprints.has_content(path, stamp, cache)


def test_many_images_are_known_by_time_until_they_are_hashed(monkeypatch):
    monkeypatch.setattr(fingerprints, "_QUICK_BYTES", 1)
    paths, cache = [str(write(name, "abc")) for name in ("a.png", "b.png")], Path("cache")
    stamp = fingerprints.stamp_set(paths)
    assert stamp["sha256"] is None and fingerprints.set_has_content(paths, stamp, cache)
    fingerprints.remember_set_hash(paths, stamp, cache)
    os.utime("a.png", (1, 1))
    assert fingerprints.set_has_content(paths, stamp, cache)
    write("b.png", "abd")
    assert not fingerprints.set_has_content(paths, stamp, cache)
