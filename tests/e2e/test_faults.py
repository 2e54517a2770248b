"""What is promised when processes, disks and networks fail."""

import gzip
import os
import shutil
import socket
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import own_engine
import pytest
from helpers import easy, last_step, processes_of, until
from in_process import InProcess, finetune
from kills import cases, kill_in_every_stage

import nbtrain
from nbtrain.data import limits
from nbtrain.engines.registry import ENGINES


@pytest.mark.matrix("finetune")
@pytest.mark.parametrize("engine", [*ENGINES, own_engine.Tabular.name])
def test_a_kill_in_every_stage(engine, bert, gpt2, resnet):
    options, example = cases(bert, gpt2, resnet)[engine]
    brief = options | {"test": None} | ({} if engine == "widedeep" else {"max_steps": 50})
    brief |= {"recovery_steps": 50} if engine == "nmt_compress" else {}
    kills = Counter()
    for attempt in range(4):  # On a busy machine, a stage may end before its kill lands.
        run, landed = kill_in_every_stage(
            engine, brief, example if engine == "finetune" else None, f"{engine}{attempt}"
        )
        kills += landed
        if not (spared := set(run.history["stage"]) - {stage for _, stage, _ in kills}):
            break
    assert not spared and (engine != "finetune" or kills["model server", "", "answering"])


@pytest.fixture
def small_disk():
    Path("disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", "disk"], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    disk = Path("disk").absolute()
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.wide
def test_a_full_disk_and_then_a_read_only_one(bert, small_disk, monkeypatch):
    monkeypatch.setenv("NBTRAIN_DIR", str(small_disk))
    run = nbtrain.finetune(easy(), model=bert, max_steps=10**6, patience=0, checkpoint_every=0.2)
    until(lambda: list(run.path.glob("stages/train/checkpoints/step-*")))
    with (small_disk / "filler").open("wb", buffering=0) as filler:
        # Until the worker is gone, since it frees its old checkpoint as it goes.
        while len(processes_of(run)) > 1:
            with suppress(OSError):
                filler.write(bytes(4096))
    with pytest.raises(nbtrain.RunFailed, match="The disk is full"):
        run.wait(30)
    (small_disk / "filler").unlink()
    assert run.resume(max_steps=last_step(run, may_have_failed=True) + 5).wait().status == "done"

    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    with pytest.raises(nbtrain.InputError, match=r"Read-only.*NBTRAIN_DIR"):
        nbtrain.finetune(easy(), model=bert)
    assert len(nbtrain.open_run(run.name).predict(["the soup was fine"])) == 1


@pytest.mark.wide
def test_two_kernels_start_one_run_in_an_odd_folder_which_then_moves(bert, monkeypatch):
    folder = Path("我的 项目 $(x) 'a'").absolute()
    folder.mkdir()
    easy().to_csv(folder / "数据 1.csv", index=False)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_TOKEN", "hf_thisMustStayOutOfTheRun")
    given = {"data": "数据 1.csv", "model": bert, "max_steps": 10**6, "patience": 0}
    code = f"import nbtrain; input(); print(nbtrain.finetune(**{given!r}).path)"
    kernels = [
        subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    for kernel in kernels:
        print(file=kernel.stdin, flush=True)
    [path] = {kernel.communicate()[0].strip() for kernel in kernels}
    run = nbtrain.open_run(path)
    until(lambda: last_step(run) > 0)
    reached = last_step(run.stop())

    moved = folder.rename(folder.with_name("moved"))
    run = nbtrain.open_run(moved / "nbtrain_runs" / run.path.name)
    with (run.path / "events.jsonl").open("ab") as log:
        log.write(b'{"kind":"metrics","stage":"train","st')
    shutil.copy(moved / "数据 1.csv", moved / "kept.csv")
    (moved / "数据 1.csv").write_text("text,label\n")
    with pytest.raises(nbtrain.InputError, match=r"数据 1\.csv has changed"):
        run.resume()
    shutil.copy(moved / "kept.csv", moved / "数据 1.csv")
    assert last_step(run.resume(max_steps=reached + 3).wait()) == reached + 3
    assert not any(b"thisMustStay" in path.read_bytes() for path in run.path.rglob("*") if path.is_file())


@pytest.mark.wide
def test_no_network_and_a_misspelt_model(monkeypatch):
    """The hub's address is a closed port on this machine."""
    import huggingface_hub

    cached = "google/bert_uncased_L-2_H-128_A-2"
    huggingface_hub.snapshot_download(cached, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    with pytest.raises(nbtrain.InputError, match="Check the spelling"):
        finetune(easy(), model="google/bert_uncased_L-2_H-128_A-two")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(nbtrain.RunFailed, match=r"could not be loaded.*network"):
            nbtrain.finetune(easy(), model="google/never-downloaded").wait(90)
        assert nbtrain.finetune(easy(), model=cached, max_steps=1).wait(90).status == "done"


@pytest.mark.matrix("finetune")
@pytest.mark.parametrize("engine", [*ENGINES, own_engine.Tabular.name])
def test_a_loss_that_is_not_finite_stops_with_advice(engine, bert, gpt2, resnet):
    options = cases(bert, gpt2, resnet)[engine][0] | {
        "lr": 1e30,
        "limit": 300,
        "eval": 0.02,
        "max_steps": 40,
        "eval_every": 20,
    }
    with pytest.raises(nbtrain.InputError, match=r"stopped being finite.*run.resume\(lr="):
        InProcess(engine, options).train()


@pytest.mark.matrix("a.json--[-nested")
@pytest.mark.parametrize(
    ("name", "start", "filling", "hint"),
    [
        ("a.csv", "text,label\n", "x", "a line may be up to"),
        ("a.jsonl", '{"a": 1}\n"', "x", "a line may be up to"),
        ("a.en", "", "x", "a line may be up to"),
        ("a.json", "", "[", "nested"),
    ],
)
def test_a_file_past_a_limit_is_refused_within_little_memory(name, start, filling, hint):
    """A gzip file of a few megabytes that holds one line of gigabytes."""
    piece = gzip.compress(filling.encode() * 10**7)
    Path(f"{name}.gz").write_bytes(
        gzip.compress(start.encode()) + piece * (1 if hint == "nested" else 4 * limits.LINE_BYTES // 10**6)
    )
    Path("a.de").write_text("x\n")
    command = ["nmt_compress", "a", "--src", "en"] if name == "a.en" else ["finetune", f"{name}.gz"]
    code = "import resource, sys; from nbtrain.cli import main"
    code += "; resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)); sys.exit(main())"
    result = subprocess.run(
        [sys.executable, "-c", code, *command, "--check"],
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
    assert result.returncode == 2 and hint in result.stderr, result.stderr[-500:]
