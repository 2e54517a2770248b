"""Whole runs on the GPU, with their supervisors, workers and model servers."""

import os
import subprocess
import sys
from pathlib import Path

import families
import pandas as pd
import pytest
import torch
from helpers import easy, last_step, processes_of, state_of, until
from kills import cases

import nbtrain
from nbtrain.engines.registry import ENGINES
from nbtrain.kernels_support.execution import gpus
from nbtrain.kernels_support.serving import model_client
from nbtrain.kernels_support.store.event_log import read_events

pytestmark = pytest.mark.gpu
REPLIES = pd.DataFrame({"prompt": [f"Why {n}?" for n in range(20)], "chosen": "The fox."})
WIDE = {"hidden_size": 256, "intermediate_size": 4096, "dtype": torch.bfloat16}
"""About 14 MiB of weights."""
BRIEF = {"max_new_tokens": 3, "do_sample": False}


def devices():
    return [process.gpu or "cpu" for process in model_client._processes.values()]


@pytest.mark.skipif("PRETEND_GPU" in os.environ, reason="on the pretend GPU, test_matrix.py does this more quickly")
@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_learns_on_the_gpu_and_gives_its_memory_back(engine, bert, gpt2, resnet):
    options, example = cases(bert, gpt2, resnet)[engine]
    if engine == "widedeep" and not gpus.are_usable():
        pytest.skip(gpus.ADVICE)
    run = getattr(nbtrain, engine)(**options | {"device": "cuda", "lr": 2e-3, "checkpoint_every": 300})
    workers = until(lambda: state_of(run).get("workers"))
    history = run.wait().history
    losses = history[history["stage"] == history["stage"][0]].filter(regex="^(log)?loss$").dropna().iloc[:, 0]
    assert losses.min() < losses.iloc[0]
    if engine != "widedeep":
        assert any(event.get("gpu_bytes") for event in read_events(run.path / "events.jsonl"))
        assert run.options["precision"] in ("bf16", "fp16", "fp32")
    until(lambda: not processes_of(run), 10)
    holders = subprocess.check_output(["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"], text=True)
    assert not set(map(str, workers)) & set(holders.split())
    assert run.predict(example)["prediction"].notna().all()


def test_the_readmes_line_needs_no_network_and_warns_of_nothing(bert, capsys, has_bf16):
    rows = easy(rows=300)
    rows["text"] += [" " + " ".join("abcdefghij"[int(digit)] for digit in str(number)) for number in range(300)]
    run = nbtrain.finetune(rows, model=bert, max_steps=60, lr=3e-3)
    assert run.predict(["the soup was fine b c"])["prediction"].tolist() == ["food"]
    run.export("export")
    assert run.options["precision"] == ("bf16" if has_bf16 else "fp16") and devices() == gpus.visible_gpus()[:1]
    assert not [event for event in read_events(run.path / "events.jsonl") if event["kind"] == "warning"]
    said = capsys.readouterr().err
    assert "answers are the run's" in said and "Warning" not in said and "CPU" not in said


def test_a_playground_says_that_the_cpu_answers_during_training_and_moves_afterwards(bert, capsys):
    if len(gpus.visible_gpus()) > 1:
        pytest.skip("another GPU is free")
    run = nbtrain.finetune(easy(), model=bert, max_steps=100_000, patience=0)
    until(lambda: last_step(run) > 0)
    playground, sent = run.playground(), []
    playground.send = sent.append

    def note():
        sent.clear()
        playground._act("play", {"request": "a", "texts": ["the soup"], "decoding": {}})
        return until(lambda: sent[-1].get("done") and sent[-1])["note"]

    assert (note(), devices()) == (model_client.TRAINING, ["cpu"])
    for _ in range(2):
        run.predict(["the soup"], live=True)
    assert capsys.readouterr().err.count(model_client.TRAINING) == 1
    run.stop()
    assert (note(), devices()) == (None, gpus.visible_gpus())


def test_a_lora_runs_base_is_the_same_weights_and_idle_servers_make_room(pretend, monkeypatch, capsys):
    start = families.build("llama", "start", **WIDE)
    run = nbtrain.rlhf(REPLIES, model=start, lora=4, lr=1e-2, max_steps=20, eval_every=20, device="cpu").wait()
    run._folder.update_record(options=run._folder.record()["options"] | {"device": "auto"})
    for stage in run.path.glob("stages/*/resolved.json"):
        stage.write_text(stage.read_text().replace('"cpu"', '"auto"'))
    monkeypatch.setenv("PRETEND_GPU_MIB", "26")  # There is room for one copy of the weights.
    tuned, base = (run.generate("Why 3?", variant=variant, **BRIEF) for variant in (None, "base"))
    assert [run.generate("Why 3?", variant=variant, **BRIEF) for variant in (None, "base")] == [tuned, base]
    assert "The fox.".startswith(tuned) and tuned != base and devices() == ["GPU-pretend"]

    nbtrain.open_model(start).generate("Why?", **BRIEF)
    assert list(model_client._processes) == [start] and devices() == ["GPU-pretend"]
    assert "CPU" not in capsys.readouterr().err

    # Merged in float32 it does not fit, so its check goes to the CPU, and the run's model comes back afterwards.
    run.export("export", variant="sft", check_rows=1)
    assert "1 of 1 answers" in capsys.readouterr().err
    assert nbtrain.open_model("export").generate("Why 3?", **BRIEF) == tuned
    assert model_client.NO_ROOM in capsys.readouterr().err
    assert run.generate("Why 3?", **BRIEF) == tuned and devices()[-1] == "GPU-pretend"


def test_the_doctor_tries_the_gpu(has_bf16):
    done = subprocess.run([sys.executable, "-m", "nbtrain", "doctor"], capture_output=True, text=True)
    on_gpu = done.stdout.partition("PyTorch on cuda:0")[2]
    assert done.returncode == 0, done.stdout + done.stderr
    assert on_gpu.count(f"learned and answered in {'bf16' if has_bf16 else 'fp16'}") >= 2
    assert not list(Path().iterdir()) or {path.name for path in Path().iterdir()} == {".gpus"}
