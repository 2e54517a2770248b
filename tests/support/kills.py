"""Kill a run's processes at seeded moments, and check what is promised after each. benchmarks/faults.py uses it too."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from helpers import processes_of, state_of, until

import nbtrain
from nbtrain.kernels_support.serving.model_client import _processes
from nbtrain.kernels_support.store.event_log import read_events
from nbtrain.training.schedule import logging_interval


def cases(bert, gpt2, resnet):
    """For each engine: its options, and an input to predict. Every stage logs each step and saves often."""
    often = {"checkpoint_every": 0.3, "patience": 0, "eval_every": 40, "max_steps": 120}
    recovery = {"compress": "codes:4x4+prune:0.5", "recovery_steps": 120, "batch_tokens": 60, "num_beams": 1}
    small = {"embed_size": 8, "hidden_size": 16, "image_size": 64, "batch_size": 4}
    return {
        "finetune": (
            {"data": "sample:reviews", "model": bert, "eval": 0.01, "test": "sample:reviews", **often},
            ["fine"],
        ),
        "rlhf": (
            {"data": "sample:preferences", "model": gpt2, "eval": 0.01, "batch_size": 2, "max_new_tokens": 4, **often},
            ["How?"],
        ),
        "caption": (
            {"data": "sample:scenes", "encoder": resnet, "eval": 0.02, "test": "sample:scenes", **small, **often},
            "sample:scenes",
        ),
        "widedeep": (
            {"data": "sample:clicks", "eval": 0.01, "test": "sample:clicks", **often, "max_steps": 390},
            "sample:clicks",
        ),
        "nmt_compress": ({"data": "sample:phrases", "eval": 0.002, **recovery, **often}, ["The dog sees the cat."]),
    }


def start_in_a_doomed_kernel(engine, options):
    code = f"import nbtrain, time; print(nbtrain.{engine}(**{options!r}, fresh=True).path, flush=True); time.sleep(600)"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as kernel:
        path = Path(kernel.stdout.readline().strip())
        os.killpg(kernel.pid, signal.SIGKILL)
    return nbtrain.open_run(path)


def kill_in_every_stage(engine, options, example, seed, kills_a_stage=1):
    """Take one run to its end through kills, and return what was killed, in which stage and when.

    With an example to predict, the model's server is killed too.
    """
    dice, run = random.Random(seed), start_in_a_doomed_kernel(engine, options)
    kills = Counter({("kernel", "", "at launch"): 1})
    for stage in [stage["name"] for stage in run._folder.record()["stages"]]:
        for _ in range(kills_a_stage):
            moment, victim = (
                dice.choice(["starting", "training", "training", "saving", "saving"]),
                dice.choice(["worker", "worker", "supervisor"]),
            )
            if _await(run, stage, moment, dice) and _kill(run, victim, dice):
                kills["rank" if victim == "worker" and options.get("procs") else victim, stage, moment] += 1
                until(lambda: run.status != "running" and not processes_of(run), 15)
                assert run.status in ("failed", "done"), run.status
                run.resume()
    assert run.wait(500).status == "done"
    until(lambda: not processes_of(run), 15)
    _check_history(run)

    if example is None:
        return run, kills
    before = run.predict(example)
    for server in list(_processes.values()):
        os.kill(server.child.pid, signal.SIGKILL)
    assert run.predict(example).equals(before)
    kills["model server", "", "idle"] += 1
    return run, kills


def _await(run, stage, moment, dice):
    """False if the stage ended first. One that trains nothing is caught as it starts."""
    folder = run._folder

    def is_over():
        assert run.status != "failed", run.logs()[-3000:]
        return bool(folder.result(stage))

    until(lambda: is_over() or (state_of(run).get("stage") == stage and state_of(run).get("workers")), 500)
    if moment == "starting" or stage in ("test", "compare"):
        time.sleep(dice.uniform(0, 3))
        return not is_over()
    known = {path.name for path in folder.stage(stage).glob("checkpoints/step-*")}
    until(lambda: is_over() or {path.name for path in folder.stage(stage).glob("checkpoints/step-*")} - known, 500)
    if moment == "training":
        time.sleep(dice.uniform(0, 0.4))
    while (
        moment == "saving"
        and not (folder.stage(stage) / "checkpoints/.next.partial").exists()
        and not folder.result(stage)
    ):
        time.sleep(0.001)
    return not folder.result(stage)


def _kill(run, victim, dice):
    state = state_of(run)
    with suppress(psutil.NoSuchProcess, KeyError, IndexError):
        process = psutil.Process(state["supervisor"] if victim == "supervisor" else dice.choice(state["workers"]))
        if str(run.path) in process.cmdline():
            process.kill()
            with suppress(AssertionError):
                until(lambda: run.status != "running", 10)
            return run.status != "running" or not process.is_running()
    return False


def _check_history(run):
    logged = Counter(
        (event["stage"], event["step"], name)
        for event in read_events(run.path / "events.jsonl")
        for name in event.get("values", {})
        if name != "epoch"
    )
    assert max(logged.values()) == 1, logged.most_common(3)
    for stage in {stage for stage, _, _ in logged}:
        steps = sorted(step for own, step, name in logged if own == stage and name in ("train_loss", "train_logloss"))
        assert logging_interval(steps[-1]) == 1 and steps == list(range(1, steps[-1] + 1)), (stage, steps)
