"""--on, against a real sshd."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from folders import write
from helpers import easy, largest_difference, last_step, new_rows, state_of, until
from kills import cases
from remote_machine import remote_machine
from stand_in_hub import hub_server

import nbtrain
from nbtrain import cli
from nbtrain.api.functions import remove_runs
from nbtrain.data import samples
from nbtrain.kernels_support.execution.remote import connection
from nbtrain.kernels_support.serving import model_client, remote_model
from nbtrain.widgets.view_model import RunView

ENDLESS = {"max_steps": 10**6, "patience": 0, "eval_every": 20, "lr": 3e-3, "warmup": 0}
MEGABYTE = 1 << 20


@pytest.fixture(scope="module")
def shared_machine(tmp_path_factory):
    with remote_machine([tmp_path_factory.getbasetemp()]) as machine:
        yield machine


def reach(machine, monkeypatch):
    monkeypatch.setenv("NBTRAIN_SSH", machine.ssh)
    return machine


@pytest.fixture
def box(shared_machine, monkeypatch):
    shared_machine.link.reset()
    yield reach(shared_machine, monkeypatch)
    shared_machine.link.reset()
    shared_machine.know_as("host_key")
    for name in nbtrain.runs().index:
        nbtrain.open_run(name).stop()
        remove_runs(name)


def header(run):
    view = RunView(run._folder)
    view.refresh()
    return view.header()


def model_of(run):
    return run.path / "stages/train/models/model"


def with_ballast(model, megabytes):
    """The model with a file that takes a while to send."""
    shutil.copytree(model, "heavy")
    Path("heavy/ballast.dat").write_bytes(os.urandom(megabytes * MEGABYTE))
    return "./heavy"


def test_a_run_trains_there_comes_home_and_answers_on_either_side(box, bert, capsys):
    easy().to_csv("it's a $(file).csv", index=False)
    write("bonus.txt", "7")
    write("private.txt", "not named by anything")

    def bonus(truth, prediction):
        return float(Path("bonus.txt").read_text())

    line = {"model": with_ballast(bert, 4), "max_steps": 40, "lr": 3e-3, "metric": bonus, "on": "gpu-box"}
    run = nbtrain.finetune("it's a $(file).csv", **line)
    assert run.metrics["accuracy"] > 0.9 and run.metrics["bonus"] == 7 and last_step(run) == 40
    assert "needs nothing more from gpu-box" in run.machine == header(run)["machine"] and "--on gpu-box" in run.line
    assert not list(box.path().rglob("private.txt")) and box.link.passed["up"] > 4 * MEGABYTE
    view = RunView(run._folder)
    assert view.refresh() and view.section("samples")["frames"]

    new_rows(20).to_csv("new.csv", index=False)
    there = run.predict(new_rows(20), keep="label"), run.predict("new.csv"), run.embed(["the soup"])
    assert box.processes("model_server") and not model_client._processes
    with pytest.raises(nbtrain.InputError, match="no_such_keyword"):
        run.predict(["the soup"], no_such_keyword=1)
    box.link.cut()
    here = run.predict(new_rows(20), keep="label"), run.predict("new.csv"), run.embed(["the soup"])
    assert "The copy on this computer answers" in capsys.readouterr().err
    for ours, theirs in zip(here[:2], there[:2], strict=True):
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-5)
        assert ours.attrs == theirs.attrs
    np.testing.assert_allclose(here[2], there[2], atol=1e-5)
    assert nbtrain.finetune("it's a $(file).csv", **line).path == run.path

    box.link.reset()
    second = nbtrain.finetune("it's a $(file).csv", **line | {"max_steps": 2}).wait()
    assert box.link.passed["up"] < MEGABYTE
    remove_runs(run.name, second.name)
    assert not list(box.path("runs").iterdir()) and not list(box.path("store").glob("[!.]*"))


def test_a_run_that_moves_there_and_back_ends_as_an_unbroken_one(box, bert, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    line = {"model": bert, "max_steps": 900, "eval_every": 900, "batch_size": 4, "fresh": True}
    run, steps = nbtrain.finetune(easy(), **line), [0]
    for place in ("gpu-box", None):
        until(lambda: last_step(run) > steps[-1])
        steps.append(last_step(run.stop()))
        assert run.status == "stopped"
        run.resume(on=place)
    assert steps[1] < steps[2] < 900 and list(box.path("runs").iterdir())
    unbroken = nbtrain.finetune(easy(), **line).wait()
    assert largest_difference(model_of(run.wait()), model_of(unbroken)) == 0
    assert run.history["step"].is_unique and set(run.history["step"]) >= set(unbroken.history["step"])


@pytest.mark.wide
@pytest.mark.parametrize("engine", ["finetune", "rlhf", "caption", "widedeep", "nmt_compress", "tabular", "photos"])
def test_each_engine_trains_stops_resumes_predicts_and_exports(box, engine, bert, gpt2, resnet, dino):
    import own_engine  # noqa: F401 - it registers "tabular"

    options, example = cases(bert, gpt2, resnet).get(engine) or ({"model": dino}, None)
    options = {name: value for name, value in options.items() if name != "test"} | {"checkpoint_every": 300}
    if engine in ("caption", "photos"):
        rows = samples.make("scenes" if engine == "caption" else "shapes")[:60]
        for number, image in enumerate(rows["image"]):
            write(f"pictures/{number}.png").write_bytes(image)
        rows.assign(image=[f"pictures/{n}.png" for n in range(60)]).drop(columns="boxes", errors="ignore").to_json(
            "rows.jsonl", orient="records", lines=True
        )
        options |= {"data": "rows.jsonl", "eval": 0.1, "max_steps": 200, "patience": 0}
        example = [str(shutil.copy("pictures/0.png", "new.png"))]
    options |= (
        {"procs": 2}
        if engine == "widedeep"
        else {"stages": "sft,dpo", "max_new_tokens": None}
        if engine == "rlhf"
        else {}
    )
    options |= {"max_steps": 3000} if engine in ("widedeep", "tabular") else {}
    options |= {"limit": 200, "eval": 0.05, "compress": "int8"} if engine == "nmt_compress" else {}
    example = samples.make("clicks")[:50] if example == "sample:clicks" else example
    run = getattr(nbtrain, engine.replace("photos", "finetune"))(**options, on="gpu-box")
    until(lambda: last_step(run) > 0, 300)
    assert run.stop().status == "stopped" and list(run.path.glob("stages/*/checkpoints/*/checkpoint.json"))
    assert run.resume().wait().status == "done"
    there = run.predict(example)
    assert not model_client._processes and there["prediction"].notna().all()
    box.link.cut()
    pd.testing.assert_frame_equal(run.predict(example), there, atol=1e-4)
    assert len(run.predictions)
    export = run.export("export")
    assert len(nbtrain.open_model(export).predict(example)) == len(there)
    checks = [
        check
        for path in export.rglob("nbtrain-export.json")
        for check in json.loads(path.read_text()).get("checks", ())
    ]
    assert checks and all(check.get("rows") for check in checks), checks


@pytest.mark.wide
def test_a_cut_while_sending_or_fetching_goes_on_where_it_stopped(box, bert):
    easy().assign(unread=[os.urandom(100_000).hex() for _ in range(200)]).to_parquet("data.parquet")
    size = Path("data.parquet").stat().st_size
    box.link.cut_after = {"up": 0.7 * size}
    run = nbtrain.finetune("data.parquet", text="text", label="label", model=bert, on="gpu-box", **ENDLESS)
    until(lambda: "cannot be reached" in str(header(run)["warnings"]))
    assert run.status == "queued"
    box.link.reset()
    until(lambda: last_step(run) > 20)
    assert box.link.passed["up"] < 0.5 * size

    [stage] = box.path("runs").glob("*/files/**/stages/train")
    (stage / "large.bin").write_bytes(content := os.urandom(30 * MEGABYTE))
    box.link.reset()
    box.link.cut_after = {"down": 24 * MEGABYTE}
    box.link.bytes_a_second = 10 * MEGABYTE
    with pytest.raises(nbtrain.InputError, match="stops as soon as it can be"):
        run.stop()
    assert run.status == "running" and not list(run.path.glob("stages/train/checkpoints/*"))
    box.link.reset()
    until(lambda: run.status == "stopped")
    assert (run.path / "stages/train/large.bin").read_bytes() == content
    assert box.link.passed["down"] < 20 * MEGABYTE


@pytest.mark.wide
def test_a_run_outlasts_a_silent_link_a_dead_mirror_and_tells_of_a_killed_worker(box, bert):
    run = nbtrain.finetune(easy(), model=bert, on="gpu-box", checkpoint_every=1, **ENDLESS)
    until(lambda: last_step(run) > 60)
    assert run.predict(["the soup was fine"], live=True).attrs["step"] > 0
    playground = run.playground()
    until(lambda: "mode" in playground._setup)
    with pytest.raises(nbtrain.InputError, match="comes home when the run ends"):
        run.export("early", live=True)
    box.link.is_frozen = True
    until(lambda: "gpu-box cannot be reached" in str(header(run)["warnings"]))
    psutil.Process(state_of(run)["supervisor"]).kill()
    until(lambda: header(run)["phase"] == "Not connected to gpu-box")
    assert run.status == "running"
    seen = last_step(run)
    box.link.cut()
    box.link.reset()
    assert nbtrain.finetune(easy(), model=bert, on="gpu-box", checkpoint_every=1, **ENDLESS).path == run.path
    until(lambda: last_step(run) > seen and not header(run)["warnings"])

    [state] = box.path("runs").glob("*/files/**/state.json")
    [worker] = [one for one in box.processes() if one.pid in json.loads(state.read_text())["workers"]]
    worker.kill()
    with pytest.raises(nbtrain.RunFailed, match="On gpu-box: The worker was killed"):
        run.wait()
    seen = last_step(run, may_have_failed=True)
    run.resume()
    until(lambda: last_step(run) > seen)
    assert run.stop().history["step"].is_unique


@pytest.mark.wide
def test_a_machine_that_has_gone_can_be_left(box, bert, capsys):
    runs = [nbtrain.finetune(easy(), model=bert, on="gpu-box", seed=seed, **ENDLESS) for seed in (1, 2)]
    until(lambda: min(map(last_step, runs)) > 0)
    stopped_at = last_step(runs[0].stop())
    until(lambda: last_step(runs[0].resume()) > stopped_at)
    box.link.cut()
    runs[0].resume(on=None)
    remove_runs(runs[1].name)
    said = capsys.readouterr().err
    assert "it may still train" in said and "its copy on gpu-box is left in ~/.nbtrain/runs/" in said
    until(lambda: '"rewind"' in (runs[0].path / "events.jsonl").read_text().split('"rewind"', 2)[2])
    events = map(json.loads, (runs[0].path / "events.jsonl").read_text().splitlines())
    assert [event["step"] for event in events if event["kind"] == "rewind"][-1] >= stopped_at
    for process in box.processes("kernels_support.execution /"):
        process.kill()
    shutil.rmtree(max(box.path("runs").iterdir(), key=lambda path: path.name in said))


@pytest.mark.wide
def test_a_full_disk_there_loses_nothing(bert, monkeypatch, tmp_path_factory):
    with remote_machine([tmp_path_factory.getbasetemp()], disk="80m") as box:
        reach(box, monkeypatch)
        (filler := box.path().parent / "filler").write_bytes(bytes(50 * MEGABYTE))
        run = nbtrain.finetune(easy(), model=with_ballast(bert, 30), on="gpu-box", checkpoint_every=0.5, **ENDLESS)
        with pytest.raises(nbtrain.RunFailed, match=r"On gpu-box: The disk of .* is full"):
            run.wait()
        filler.unlink()
        run.resume()
        until(lambda: last_step(run) > 60 and list(box.path("runs").glob("*/files/**/checkpoint.json")))
        while run.status == "running":
            with filler.open("ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
                while True:
                    file.write(bytes(4096))
            time.sleep(0.01)
        with pytest.raises(nbtrain.RunFailed, match="On gpu-box: The disk is full"):
            run.wait()
        assert list(run.path.glob("stages/train/checkpoints/*/models/model/model.safetensors"))
        filler.unlink()
        seen = last_step(run, may_have_failed=True)
        run.resume()
        until(lambda: last_step(run) > seen)
        run.stop()


def test_a_machine_that_will_not_do_is_refused_before_anything_is_sent(box, bert, monkeypatch):
    def refusal(**options):
        with pytest.raises(nbtrain.InputError) as caught:
            nbtrain.finetune(easy(), model=bert, **options)
        return str(caught.value)

    assert "Check the name" in refusal(on="gpu-bx")
    assert all("takes a name" in refusal(on=name) for name in ("-oProxyCommand=x", "a;b", "a b"))
    box.know_as("other_key")
    assert "host key has changed" in refusal(on="gpu-box")
    (box.folder / "known_hosts").write_text("")
    assert "accept its key" in refusal(on="gpu-box")
    box.know_as("host_key")
    assert "shows none" in refusal(on="gpu-box", device="cuda")
    monkeypatch.setattr(connection, "sys", newer := type("sys", (), {"version_info": (3, sys.version_info[1] + 20)}))
    monkeypatch.setattr("nbtrain.kernels_support.execution.remote.uploads.sys", newer)
    assert "cannot load" in refusal(on="gpu-box", metric=lambda truth, prediction: 0)
    assert box.link.passed["up"] < 50_000 and nbtrain.runs().empty


@pytest.mark.wide
def test_a_sweep_slurm_procs_and_an_earlier_run_work_there(box, bert):
    line = {"model": with_ballast(bert, 4), "max_steps": 40, "on": "gpu-box"}
    group = nbtrain.sweep("finetune", easy(), over={"lr": [1e-7, 3e-3]}, **line)
    assert group.best.options["lr"] == 3e-3 and box.link.passed["up"] < 7 * MEGABYTE
    job = nbtrain.finetune(easy(), **line | {"model": group.best, "slurm": "time=10 cpus=2", "procs": 2})
    assert job.metrics["accuracy"] > 0.9 and len(list(job.path.glob("logs/*rank*"))) == 2
    assert list(box.path("runs").glob("*/files/**/slurm/claim.json"))
    assert len(job.predict(["the soup"])) == 1 and not remote_model.answers_remotely(job._folder)


@pytest.mark.wide
def test_a_token_goes_only_with_a_closed_model_and_never_to_disk(bert, monkeypatch, tmp_path, tmp_path_factory):
    files = {path.name: path.read_bytes() for path in Path(bert).iterdir()}
    monkeypatch.setattr("stand_in_hub.TOKEN", token := os.urandom(8).hex())  # A module's source travels.

    def knows_token(truth, prediction):
        return float("HF_TOKEN" in os.environ)

    with hub_server() as hub:
        hub.repos |= {f"someone/{name}": {"private": name == "closed", "files": files} for name in ("open", "closed")}
        variables = {"HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        for name, value in (variables | {"HF_TOKEN": token, "HF_HOME": str(tmp_path / "hub")}).items():
            monkeypatch.setenv(name, value)
        with remote_machine([tmp_path_factory.getbasetemp()], variables) as box:
            reach(box, monkeypatch)
            for name, expected in (("open", 0), ("closed", 1)):
                run = nbtrain.finetune(easy(), model=f"someone/{name}", max_steps=2, metric=knows_token, on="gpu-box")
                assert run.metrics["knows_token"] == expected
            written = [*box.folder.rglob("*"), *Path("nbtrain_runs").rglob("*")]
            assert not [path for path in written if path.is_file() and token.encode() in path.read_bytes()]


@pytest.mark.wide
def test_the_doctor_examines_it(box, capsys):
    assert cli.main(["doctor", "--on", "gpu-bx"]) == 2
    assert cli.main(["doctor", "--on", "gpu-box"]) == 0
    assert "ok: a classifier learned and answered" in capsys.readouterr().out
