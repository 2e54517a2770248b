"""Runs as real processes."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import transformers
from helpers import easy, last_step, new_rows, processes_of, state_of, until

import nbtrain
from nbtrain import InputError, RunFailed
from nbtrain.kernels_support.execution import gpus
from nbtrain.kernels_support.serving import model_client

ENDLESS = {"max_steps": 10**6, "patience": 0, "eval_every": 100}


def cli(*arguments):
    return subprocess.run([sys.executable, "-m", "nbtrain", *arguments], capture_output=True, text=True)


def test_a_whole_run(bert, capsys, monkeypatch):
    folder = Path("my 数据 folder")
    folder.mkdir()
    monkeypatch.chdir(folder)
    frame, given = easy(), {"model": bert, "epochs": 8, "lr": 5e-3, "batch_size": 16}
    with ThreadPoolExecutor() as pool:
        run, twin = pool.map(lambda _: nbtrain.finetune(frame, name="first", **given), range(2))
    assert (twin.path, run.status) == (run.path, "running")
    following = nbtrain.finetune(frame, model="run:first", max_steps=1)
    until(lambda: following.status == "queued")
    with pytest.raises(TimeoutError):
        run.wait(timeout=0.01)

    assert run.predict(["the soup was fine", "the winter was fine"])["prediction"].tolist() == ["food", "weather"]
    assert run.predict("the soup was fine").shape == (1, 5)
    assert len(run.predict([])) == 0
    assert run.predict(frame[:2].assign(own=type("Own", (), {})())).index.tolist() == ["r0", "r1"]
    with pytest.raises(InputError, match="no column 'text'"):
        run.predict(frame.assign(id=1)[["id"]])
    assert (run.status, processes_of(run)) == ("done", [])
    assert (run.metrics["accuracy"], run.metrics["train_rows"], run.metrics["eval_rows"]) == (1, 181, 19)
    assert run.predictions["truth"].equals(frame.loc[run.predictions.index, "label"].rename("truth"))
    assert run.evaluate(frame)["accuracy"] == 1
    assert run.embed(frame).shape == (200, 32)
    assert (run.options["text"], run.options["max_length"]) == (["text"], 64)
    assert run.history["step"].tolist() == list(range(97))
    assert "Loaded" in run.logs()
    assert run.load().config.id2label == {0: "food", 1: "weather"}
    with pytest.raises(InputError, match="generate is for --task lm"):
        run.generate("Once")
    with pytest.raises(InputError, match="no column 'text'"):
        run.predict(frame.rename(columns={"text": "body"}))

    run.export("out")
    Path("out/mine.txt").write_text("kept")
    assert (
        transformers.pipeline("text-classification", str(run.export("out")))("the soup was fine")[0]["label"] == "food"
    )
    assert Path("out/mine.txt").exists()
    with pytest.raises(InputError, match="not an export"):
        run.export(".")

    assert following.wait().history["accuracy"].iloc[0] == 1

    # The same line again trains nothing, wherever it is told to run.
    capsys.readouterr()
    events = (run.path / "events.jsonl").read_bytes()
    again = nbtrain.finetune(frame.copy(), name="first", device="cpu", wait=True, **given)
    assert (again.path, (run.path / "events.jsonl").read_bytes()) == (run.path, events)
    assert "already trained" in capsys.readouterr().err

    # Adding --test makes a new run that takes the name, and shares the finished stage.
    tested = nbtrain.finetune(frame, name="first", test=new_rows(50), **given)
    assert (tested.metrics["test_accuracy"], tested.name, run.name) == (1, "first", "first-1")
    assert tested.history.equals(run.history)
    assert not list(tested.path.glob("logs/*train*"))
    for different in ({"data": frame[1:]}, {"fresh": True}, {"seed": 1}):
        assert nbtrain.finetune(**{"data": frame, "name": "first"} | given | different).stop().status == "stopped"
    assert len(nbtrain.runs()) == 6

    # The folder is the whole run, and a finished run can be trained further.
    moved = nbtrain.open_run(shutil.move(run.path, Path("elsewhere")))
    assert moved.predictions.equals(tested.predictions)
    with pytest.raises(InputError, match="cannot change seed"):
        moved.resume(seed=3)
    assert moved.resume(max_steps=108).wait().history["epoch"].max() == 9
    assert tested.history["epoch"].max() == 8


@pytest.mark.wide
def test_weights_outlast_the_checkpoints_that_are_written_while_they_load(bert):
    run = nbtrain.finetune(easy(), model=bert, checkpoint_every=0.1, **ENDLESS)
    model = run._model(live=True, variant=None)
    store, seen = Path(model.model).parents[2], set()

    def two_later_ones_were_written():
        run._model(live=True, variant=None)
        seen.update(store.glob("step-*"))
        return len([path for path in seen if int(path.name.split("-")[1]) > model.step]) >= 2

    until(two_later_ones_were_written)
    assert model.call("playground")["mode"]
    run.stop()
    model_client.end_servers()
    shutil.rmtree(model.model, ignore_errors=True)  # As the end of a stage does to its snapshots.
    with pytest.raises(InputError, match="stage ended while step"):
        model.call("playground")


@pytest.mark.wide
def test_live_weights_stop_and_every_kind_of_death(bert, capsys):
    easy().to_csv("data.csv", index=False)
    given = {"model": bert, "checkpoint_every": 0.3, **ENDLESS}
    run = nbtrain.finetune("data.csv", **given)
    live = run.predict(["the soup was fine"], live=True)
    assert run.status == "running"
    assert f"weights from step {live.attrs['step']}" in capsys.readouterr().err

    until(lambda: last_step(run) > 200)
    assert (run.stop().status, processes_of(run)) == ("stopped", [])
    assert len(list(run.path.glob("stages/train/checkpoints/*"))) <= 2
    assert len(run.predictions) == run.metrics["eval_rows"] == 19
    assert "best checkpoint" in capsys.readouterr().err

    for victim, cause in [
        ("workers", r"SIGKILL.*memory.*resume\(batch_size=16, grad_accum=2\)"),
        ("supervisor", "supervisor was killed"),
    ]:
        reached = last_step(run, may_have_failed=True)
        assert nbtrain.finetune("data.csv", **given).path == run.path
        assert "Resuming" in capsys.readouterr().err
        until(lambda reached=reached: last_step(run) > reached + 200)
        pid = state_of(run)[victim]
        psutil.Process(pid[0] if victim == "workers" else pid).kill()
        until(lambda: run.status == "failed" and not processes_of(run), 5)
        with pytest.raises(RunFailed, match=cause):
            run.wait()

    original = Path("data.csv").read_text()
    Path("data.csv").write_text(original.replace("soup", "stew"))
    with pytest.raises(InputError, match="has changed since"):
        run.resume()
    Path("data.csv").write_text(original)
    end = last_step(run, may_have_failed=True) + 100
    steps = run.resume(max_steps=end).wait().history["step"]
    assert steps.is_unique and steps.is_monotonic_increasing
    assert steps.iloc[-1] == end and steps.diff().max() <= 50

    # A host that has died is replaced without a word.
    [host] = model_client._processes.values()
    os.kill(host.child.pid, signal.SIGKILL)
    assert len(run.predict(["the soup was fine"])) == 1


def test_an_exception_in_the_worker_is_the_cause(bert):
    shutil.copytree(bert, "broken")
    Path("broken/model.safetensors").write_bytes(b"not weights")
    run = nbtrain.finetune(easy(), model="broken")
    with pytest.raises(RunFailed, match=r"(?s)SafetensorError.*run\.logs\(\)"):
        run.predict(["text"])
    assert "Traceback" in run.logs()
    assert cli("wait", run.name).returncode == 1


def test_a_stuck_worker_is_ended_and_a_deleted_run_ends_itself(bert, monkeypatch):
    monkeypatch.setenv("NBTRAIN_STOP_SECONDS", "0.5")
    run = nbtrain.finetune(easy(), model=bert, precision="fp16", **ENDLESS).stop()
    # The line decides the placement, also when it resumes.
    assert nbtrain.finetune(easy(), model=bert, **ENDLESS).options["precision"] == "auto"
    psutil.Process(until(lambda: state_of(run).get("workers"))[0]).suspend()
    assert (run.stop().status, processes_of(run)) == ("stopped", [])
    with pytest.raises(InputError, match="saved no model"):
        run.predict(["text"])
    until(lambda: state_of(run.resume()).get("workers"))
    run.path.rename("deleted")
    until(lambda: not processes_of(run), 5)
    assert run.status == "deleted"


@pytest.mark.wide
def test_runs_queue_for_a_gpu_and_a_host_makes_way(bert, monkeypatch):
    """The queue needs only nvidia-smi's answer. The workers then find no real GPU, and use the CPU."""
    Path("bin").mkdir()
    Path("bin/nvidia-smi").write_text("#!/bin/sh\necho GPU-test\n")
    Path("bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(InputError, match="needs a GPU each"):
        nbtrain.finetune(easy(), model=bert, procs=2)

    first = nbtrain.finetune(easy(), model=bert, **ENDLESS)
    worker = psutil.Process(until(lambda: state_of(first).get("workers"))[0])
    assert worker.environ()["CUDA_VISIBLE_DEVICES"] == "GPU-test"
    second = nbtrain.finetune(easy(), model=bert, max_steps=3)
    until(lambda: second.status == "queued" and last_step(first) > 0)
    assert second.stop().status == "stopped"

    until(lambda: not gpus.is_wanted("GPU-test"))
    assert first.stop().metrics["eval_rows"] == 19
    first.predict(["text"])
    [host] = model_client._processes.values()
    until(lambda: state_of(second.resume()).get("workers"))
    assert until(lambda: host.child.poll() is not None, 5) and host.child.poll() == 0


@pytest.mark.wide
def test_the_command_line(bert):
    easy().to_csv("data.csv", index=False)
    assert "200 rows to train on" in cli("finetune", "data.csv", "--check").stdout
    refused = cli("finetune", "data.csv", "--lable", "x")
    assert (refused.returncode, refused.stderr) == (
        2,
        "nbtrain: There is no flag --lable. Did you mean --label? --help lists them all.\n",
    )

    started = cli("finetune", "data.csv", "--model", bert, "--max-steps", "300", "--patience", "0", "--name", "shell")
    assert started.stdout == "shell is running.\n"
    assert "Stop it first" in cli("rm", "shell").stderr
    assert cli("stop", "shell").stdout == "shell is stopped.\n"

    # On a terminal, the command waits and draws a bar.
    screen, terminal = pty.openpty()
    arguments = [sys.executable, "-m", "nbtrain", "resume", "shell", "--batch-size", "8"]
    resumed = subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"COLUMNS": "150", "LINES": "40"}
    )
    os.set_blocking(screen, False)
    drawn = b""
    while resumed.poll() is None:
        time.sleep(0.05)
        try:
            drawn += os.read(screen, 65536)
        except BlockingIOError:
            continue
    assert json.loads(resumed.stdout.read())["train_rows"] == 181
    assert b"Training" in drawn and b"/300" in drawn

    assert "done" in cli("runs").stdout
    assert "Loaded" in cli("logs", "shell").stdout
    assert "Did you mean shell" in cli("logs", "shel").stderr
    cli("rm", "shell")
    assert nbtrain.runs().empty


def test_a_newer_format_is_refused_and_left_alone():
    Path("future").mkdir()
    Path("future/run.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="newer nbtrain"):
        nbtrain.open_run("future")
