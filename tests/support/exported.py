"""Runs that train and answer in the test's own process, and the runtimes that their exports are tried in."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import PROJECT, need

import nbtrain
from nbtrain.core.files import write_json
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.execution import launch
from nbtrain.kernels_support.serving.model_client import ServedModel
from nbtrain.kernels_support.serving.model_server import ModelServer
from nbtrain.kernels_support.store.event_log import EventWriter
from nbtrain.kernels_support.store.stored_options import restore
from nbtrain.training.context import Context, Stopped
from nbtrain.training.reporter import plain

RUNTIMES, VERSION_4 = PROJECT / ".venv/runtimes", PROJECT / ".venv/transformers-4"
QUICK = {"max_steps": 8, "eval_every": 99, "precision": "fp32", "lr": 3e-3, "batch_size": 8}


def train_here(folder, descriptor, device="cpu", stop_after=None):
    """Stand in for a supervisor and its workers. With `stop_after`, each stage stops once, at that step."""
    os.close(descriptor)
    folder.clear_stop()
    engine = get_engine(folder.record()["engine"])
    options = restore(engine, folder)
    for stage, planned in zip(engine.stages(options), folder.record()["stages"], strict=True):
        if folder.result(stage.name):
            continue
        with EventWriter(folder.events) as log:
            steps = [0]

            def sink(event, steps=steps):
                log(event)
                steps += [event["step"]] * (event["kind"] == "metrics")

            context = Context(folder.stage(stage.name), sink=sink, cache=folder.cache, device=device)
            if last := context.checkpoints.last():
                log.rewind(stage.name, last.step)
            elif stop_after:
                context = Context(
                    context.folder,
                    sink=sink,
                    stop_requested=lambda steps=steps: steps[-1] >= stop_after,
                    cache=folder.cache,
                    device=device,
                )
            try:
                metrics = engine.run(stage, options, context)
            except Stopped:
                return folder.write_state("stopped")
        write_json(folder.stage(stage.name) / "done.json", {"key": planned["key"], "metrics": plain(metrics)})
    return folder.write_state("done")


def finished_run(root, engine, data, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_start", partial(train_here, device=options.get("device", "cpu")))
        patch.setenv("NBTRAIN_DIR", str(root))
        patch.setenv("XDG_STATE_HOME", str(Path(root, ".state").absolute()))
        return getattr(nbtrain, engine)(data, **options)


def serve_here(monkeypatch, device="cpu"):
    """The model server's own code answers. Returns the function that lets its models go."""
    servers = {}

    def call(model, method, /, *arguments, **keywords):
        server = servers.setdefault(model.host, ModelServer(model.engine, device))
        return server._call(model.request(method, arguments, keywords), SimpleNamespace(poll=bool))

    monkeypatch.setattr(ServedModel, "call", call)
    return lambda: [server._without_model() for server in servers.values()]


def put_on_path(monkeypatch, *programs):
    """These runtimes and no others."""
    places = os.pathsep.join([*map(str, RUNTIMES.glob("*/bin")), os.environ["PATH"]])
    found = {name: shutil.which(name, path=places) for name in programs}
    need(all(found.values()), f"{' and '.join(programs)} must be installed; run make runtimes")
    shutil.rmtree("runtimes", ignore_errors=True)
    Path("runtimes").mkdir()
    for name, path in found.items():
        Path("runtimes", name).symlink_to(path)
    monkeypatch.setenv("PATH", str(Path("runtimes").absolute()))


def record_of(folder):
    return json.loads(Path(folder, "nbtrain-export.json").read_text())


def assert_agrees(folder, *runtimes):
    """Its own check ran in these runtimes, and found every answer to be the run's."""
    checks = record_of(folder)["checks"]
    assert [check.get("runtime") for check in checks] == list(runtimes), checks
    for check in checks:
        assert check.get("same") == check.get("rows", -1) > 0 and check.get("overlong_same", True), checks
        assert check.get("export", 0) == pytest.approx(check.get("run", 0), rel=0.01), checks
    return checks[0]


def code_in_card(folder):
    return re.search(r"```python\n(.*?)\n```", Path(folder, "README.md").read_text(), re.DOTALL)[1]


def predict_of_card(folder):
    names = {}
    exec(code_in_card(folder), names)
    return names["predict"]


def answers_alone(folder, inputs, *, without):
    """What the card's code gives in a new process, which cannot import nbtrain or the other modules."""
    script = f"import json, sys\nsys.modules.update(dict.fromkeys({('nbtrain', *without)!r}))\n{code_in_card(folder)}\n"
    script += "print(json.dumps(predict(json.load(sys.stdin)), default=lambda array: array.tolist()))"
    done = subprocess.run([sys.executable, "-c", script], input=json.dumps(inputs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
