"""The batch plan, the event log, checkpoints and fingerprints."""

import os
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbtrain.engines.checkpoints import Checkpoints
from nbtrain.engines.shared.batching import BatchPlan, Position
from nbtrain.kernels_support import event_log, fingerprints
from nbtrain.kernels_support.event_log import EventWriter, read_events
from nbtrain.kernels_support.folder import RunFolder
from nbtrain.widgets.curves import Thinned
from nbtrain.widgets.view_model import RunView

LENGTHS = np.random.default_rng(0).integers(3, 100, 1003)


@pytest.mark.parametrize(("sizes", "by_tokens"), [((16, 16, 16), False), ((16, 7, 50), False), ((800, 300, 800), True)])
def test_every_row_is_seen_once_an_epoch_whatever_the_resumes(sizes, by_tokens):
    position, seen = Position(), []
    for number, size in enumerate(sizes):
        plan = BatchPlan(LENGTHS, size, 0, by_tokens=by_tokens)
        for rows, after, _ in islice(plan.steps(position), 9 if number < 2 else plan.steps_left(position, 2)):
            seen += rows.tolist()
            position = after
    assert sorted(seen[:1003]) == sorted(seen[1003:]) == list(range(1003))
    assert seen[:1003] != seen[1003:]


def test_batches_hold_rows_of_like_length():
    plan = BatchPlan(LENGTHS, 16, 0)
    padded = sum(len(rows) * LENGTHS[rows].max() for rows, _, _ in islice(plan.steps(Position()), plan.steps_per_epoch))
    assert padded < 1.06 * LENGTHS.sum()


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from(["step", "step", "step", "crash", "read"]), st.integers(0, 5)), max_size=40))
def test_the_log_survives_torn_lines_and_rewinds(actions):
    path = Path("events.jsonl")
    path.unlink(missing_ok=True)
    Path("run.json").write_text('{"format": 1}')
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


def test_a_half_written_checkpoint_is_never_seen():
    store = Checkpoints(Path("checkpoints"))
    for step, best in [(1, 1), (2, 2), (3, 2), (4, 2)]:
        with store.writing(step, best, {}) as folder:
            (folder / "resume" / "state").write_text(str(step))
    with pytest.raises(OSError), store.writing(5, 5, {}):
        raise OSError
    assert (store.last().step, store.best().step) == (4, 2)
    assert [path.read_text() for path in store.folder.glob("step-*/resume/state")] == ["4"]
    with store.writing(5, 5, {}):
        pass
    assert [path.name for path in store.folder.iterdir()] == ["step-5-0"]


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


def test_a_thinned_curve_stays_small_and_true():
    curve = Thinned()
    for step in range(100_000):
        curve.add(step, step / 1000)
    points = curve.points()
    assert 150 <= len(points) <= 300
    assert points[-1][0] == 99_999
    assert all(abs(value - step / 1000) < 0.3 for step, value in points)
