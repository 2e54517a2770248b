"""Kill a run's processes at seeded moments, and check what is promised after each. benchmarks/faults.py uses it too."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
from helpers import PROJECT, processes_of, state_of, until

import nbtrain
from nbtrain.kernels_support.serving.model_client import _processes
from nbtrain.kernels_support.store import catalog
from nbtrain.kernels_support.store.event_log import read_events
from nbtrain.training.progress import logging_interval


def cases(bert, gpt2, resnet):
    """For each engine: its options, and an input to predict. Every stage logs each step and saves often."""
    often = {"checkpoint_every": 0.1, "patience": 0, "eval_every": 40, "max_steps": 120}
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
        "tabular": (
            {"data": "sample:clicks", "label": "clicked", "eval": 0.01, "test": "sample:clicks", **often},
            "sample:clicks",
        ),
        "nmt_compress": ({"data": "sample:phrases", "eval": 0.002, **recovery, **often}, ["The dog sees the cat."]),
    }


def start_in_a_doomed_kernel(engine, options, dice):
    """The kernel dies during the launch or after it, and the same line then leads to one run. Also says when."""
    given = options | {"name": f"doomed-{dice.getrandbits(32)}"}
    imports = f"import sys; sys.path.append({str(PROJECT / 'examples')!r}); import own_engine; " * (engine == "tabular")
    code = f"{imports}import nbtrain; start = nbtrain.{engine}; print(flush=True); run = start(**{given!r}, fresh=True)"
    known = set(catalog.runs_root().glob("*"))
    with subprocess.Popen(
        [sys.executable, "-c", f"{code}; print(flush=True); run.wait()"], stdout=subprocess.PIPE, start_new_session=True
    ) as kernel:
        kernel.stdout.readline()
        moment = dice.choice(["checking", "creating the run", "creating the run", "waiting"])
        if moment == "creating the run":
            while not any(path.is_dir() for path in set(catalog.runs_root().glob("*")) - known):
                assert kernel.poll() is None
        elif moment == "waiting":
            kernel.stdout.readline()
        time.sleep(dice.uniform(0, {"checking": 0.2, "creating the run": 0.01, "waiting": 1}[moment]))
        os.killpg(kernel.pid, signal.SIGKILL)
    run = getattr(nbtrain, engine)(**given, fresh=set(_run_folders()) <= known)
    assert set(_run_folders()) - known == {run.path} and not list(catalog.runs_root().glob(".*.partial"))
    return run, moment


def _run_folders():
    return [folder.path for folder, _ in catalog.list_runs(catalog.runs_root())]


def kill_the_model_server(run, example):
    """Between two requests, and in the middle of one. Each time the answer is the same."""
    before = run.predict(example)

    def server():
        [pid] = [process.child.pid for host, process in _processes.items() if host.startswith(str(run.path))]
        return psutil.Process(pid)

    server().kill()
    assert run.predict(example).equals(before)
    with ThreadPoolExecutor() as pool:
        for _ in range(20):
            victim = server()
            until(lambda victim=victim: len(victim.net_connections("unix")) == 1)  # Only the one that it listens on.
            was_killed = _kill_while_answering(victim, answer := pool.submit(run.predict, example))
            assert answer.result().equals(before)
            if was_killed:
                break
    return Counter({("model server", "", "idle"): 1, ("model server", "", "answering"): int(was_killed)})


def _kill_while_answering(server, answer):
    """It is looked at while suspended, so that it cannot finish between the look and the kill."""
    while not answer.done():
        server.suspend()
        if len(server.net_connections("unix")) > 1 and not answer.done():
            server.kill()
            return True
        server.resume()
        time.sleep(0.0005)
    return False


def kill_in_every_stage(engine, options, example, seed, kills_a_stage=1):
    """Take one run to its end through kills, and return what was killed, in which stage and when.

    With an example to predict, the model's server is killed too.
    """
    dice = random.Random(seed)
    run, moment = start_in_a_doomed_kernel(engine, options, dice)
    kills = Counter({("kernel", "", moment): 1})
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
    assert not list(run.path.rglob("*.partial"))
    return run, kills if example is None else kills + kill_the_model_server(run, example)


def _await(run, stage, moment, dice):
    """False if the stage ended first. One that trains nothing is caught as it starts."""
    folder = run._folder

    def is_over():
        assert run.status != "failed", run.logs()[-3000:]
        return bool(folder.result(stage))

    until(lambda: is_over() or (state_of(run).get("stage") == stage and state_of(run).get("workers")), 500)
    if moment == "starting" or stage in ("test", "compare"):
        time.sleep(dice.uniform(0, 0.4))
        return not is_over()
    known = {path.name for path in folder.stage(stage).glob("checkpoints/step-*")}
    until(lambda: is_over() or {path.name for path in folder.stage(stage).glob("checkpoints/step-*")} - known, 500)
    if moment == "training":
        time.sleep(dice.uniform(0, 0.1))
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
