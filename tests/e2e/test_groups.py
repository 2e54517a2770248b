"""Sweeps, comparisons and housekeeping."""

import os
import signal
import time

import pytest
from helpers import easy, last_step, new_rows, state_of, until
from IPython.core.interactiveshell import InteractiveShell
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nbtrain
from nbtrain.kernels_support.execution.gpus import Lease


@pytest.fixture
def magic():
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "nbtrain")
    shell.user_ns["frame"] = easy()
    yield shell.run_line_magic
    InteractiveShell.clear_instance()


@pytest.mark.wide
def test_a_sweep_takes_turns_survives_a_kill_and_is_found_again(bert, magic):
    line = f'finetune frame --model "{bert}" --max-steps 40 --best-by loss --report-to tensorboard'
    line += " --over lr=1e-7,5e-3,1e-6"
    group = magic("sweep", line)

    def working():
        going = [run for run in group.runs if run.status == "running" and state_of(run).get("workers")]
        assert len(going) <= 1
        return going

    until(lambda: working() == group.runs[:1])
    os.kill(state_of(group.runs[0])["supervisor"], signal.SIGKILL)
    until(lambda: not working() and [run.status for run in group.runs] == ["failed", "done", "done"])
    assert group.best.options["lr"] == 5e-3
    assert list(group.table.columns[:2]) == ["status", "lr"] and group.table["loss"].idxmin() == group.best.name
    [chart] = [chart for chart in group.panel()._curves["charts"] if chart["title"] == "loss"]
    assert [series["name"] for series in chart["series"]] == ["frame-2", "frame-3"]

    [folder] = group.best.path.glob("stages/train/runs/*")
    logged = EventAccumulator(str(folder)).Reload().Scalars("eval/loss")
    assert {event.step: event.value for event in logged} == pytest.approx(
        group.best.history.set_index("step")["loss"].dropna().to_dict()
    )

    again = magic("sweep", line)
    assert [run.path for run in again.runs] == [run.path for run in group.runs] and again.runs[0].status != "failed"
    with pytest.raises(nbtrain.InputError, match="in use by frame-1"):
        magic("runs", "clean")
    again.stop()
    assert magic("runs", "compare frame-2 frame-3").table["lr"].tolist() == [5e-3, 1e-6]
    assert (magic("runs", "")["disk_mb"][["frame-2", "frame-3"]] > 0.1).all()
    magic("runs", "rm frame-1 frame-3")
    magic("runs", "clean")
    assert nbtrain.runs().index.tolist() == ["frame-2"] and not os.path.exists("nbtrain_runs/.cache")  # noqa: PTH110
    assert last_step(group.runs[1]) == 40


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("frame --over lr=1", "Say what to sweep first"),
        ("finetune frame", "Say what to vary"),
        ("finetune frame --over lr", "--over lr=1e-5,3e-5"),
        ("finetune frame --over epoch=1,2", "mean epochs"),
        ("finetune frame --over lr=1,fast", "--lr takes a number"),
        ("finetune frame --lr 1 --over lr=1,2", "given twice"),
        ("finetune frame --over lr=1,2 --over label=label,nothing", "no column 'nothing'"),
    ],
)
def test_a_mistake_in_any_setting_starts_nothing(magic, line, hint):
    with pytest.raises(nbtrain.InputError, match=hint):
        magic("sweep", line)
    assert nbtrain.runs().empty


@pytest.mark.wide
def test_runs_start_in_their_order_and_skip_one_that_was_stopped(bert):
    busy = Lease.take(["cpu"], 1)
    group = nbtrain.sweep("finetune", easy(), model=bert, max_steps=1, device="cpu", over={"seed": range(4)})
    until(lambda: all(run.status == "queued" for run in group.runs))
    first, stopped, *rest = group.runs
    stopped.stop()
    supervisor = state_of(first)["supervisor"]
    os.kill(supervisor, signal.SIGSTOP)  # As on a busy machine, it is the last to see that the CPU is free.
    try:
        busy.release()
        time.sleep(2)
        assert [run.status for run in rest] == ["queued"] * 2
    finally:
        os.kill(supervisor, signal.SIGCONT)
    assert group.wait().table["status"].tolist() == ["done", "stopped", "done", "done"]
    ends = [state_of(run)["time"] for run in (first, *rest)]
    assert ends == sorted(ends)


def test_runs_that_waited_share_a_stage_that_finished_meanwhile(bert):
    group = nbtrain.sweep(
        "finetune", easy(), model=bert, max_steps=3, over={"test": [new_rows(10), new_rows(12)]}
    ).wait()
    assert group.table["test_rows"].tolist() == [10, 12]
    assert len([log for run in group.runs for log in run.path.glob("logs/1-train-*")]) == 1
