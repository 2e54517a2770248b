"""Run folders with no training behind them, and stand-ins for programs."""

import os
from pathlib import Path

from nbtrain.core.files import write_json
from nbtrain.kernels_support.store.folder import RunFolder


def bare_run(name, engine="finetune", status="done", root="nbtrain_runs", stages=("train",), **options):
    folder = RunFolder(Path(root, f"{name}-000000").absolute())
    folder.path.mkdir(parents=True)
    planned = [{"name": stage, "key": stage, "variants": ["model"], "answers": True} for stage in stages]
    record = {"format": 1, "engine": engine, "name": name, "created": 0, "choices": [], "inputs": {}, "stages": planned}
    write_json(folder.path / "run.json", record | {"options": {"device": "auto", "procs": 1} | options})
    folder.write_state(status)
    return folder


def write(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def script(name, text):
    path = write(Path("bin", name).absolute(), f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def put_scripts_on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
