"""The one stand-in for supervisors, workers and model servers: stages train, and models answer, in this process."""

import json
import os
import threading
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import nbtrain
from nbtrain.core.files import write_json
from nbtrain.core.options import convert_given, declared
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.execution import launch
from nbtrain.kernels_support.serving.model_client import ServedModel
from nbtrain.kernels_support.serving.model_server import ModelServer
from nbtrain.kernels_support.store import models
from nbtrain.kernels_support.store.event_log import EventWriter
from nbtrain.kernels_support.store.stored_options import borrowed_model, restore
from nbtrain.models.bases import link_model
from nbtrain.training.checkpoints import Checkpoints
from nbtrain.training.context import Context, Stopped
from nbtrain.training.reporter import plain

_turn = threading.RLock()
"""Real workers and servers are processes. Threads must take turns, since transformers patches itself to load."""


def run_stage(engine, stage, options, folder, sink, *, stop_at=None, **placement):
    """Return the stage's metrics. With `stop_at`, it is asked to stop once it has logged that step."""
    steps = []

    def watched(event):
        sink(event)
        if event["kind"] == "metrics":
            steps.append(event["step"])

    def stop_requested():
        return stop_at is not None and bool(steps) and steps[-1] >= stop_at

    with _turn:
        return engine.run(stage, options, Context(folder, sink=watched, stop_requested=stop_requested, **placement))


def train_here(folder, descriptor, device="cpu", stop_after=None):
    """Take a run's folder through its stages. With `stop_after`, each stage stops once, at that step."""
    os.close(descriptor)
    folder.clear_stop()
    engine = get_engine(folder.record()["engine"])
    options = restore(engine, folder)
    for name, described in folder.record()["inputs"].items():
        if "run" in described and not (target := borrowed_model(folder, name)).exists():
            earlier = models.folder_of(described, folder.path.parent)
            link_model(models.promised_model(earlier, described).path, target, within=earlier.path)
    for stage, planned in zip(engine.stages(options), folder.record()["stages"], strict=True):
        if folder.result(stage.name):
            continue
        own = folder.stage(stage.name)
        with EventWriter(folder.events) as log:
            if last := Checkpoints(own / "checkpoints").last():
                log.rewind(stage.name, last.step)
            try:
                stop_at = None if last else stop_after
                metrics = run_stage(
                    engine, stage, options, own, log, stop_at=stop_at, cache=folder.cache, device=device
                )
            except Stopped:
                return folder.write_state("stopped")
        write_json(own / "done.json", {"key": planned["key"], "metrics": plain(metrics)})
    return folder.write_state("done")


def finished_run(root, engine, data, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_start", partial(train_here, device=options.get("device", "cpu")))
        patch.setenv("NBTRAIN_DIR", str(root))
        patch.setenv("XDG_STATE_HOME", str(Path(root, ".state").absolute()))
        return getattr(nbtrain, engine)(data, **options)


def serve_here(monkeypatch, device="cpu"):
    """The model server's own code answers. Returns the function that lets its models go."""
    servers, has_ended = {}, threading.Event()

    def call(model, method, /, *arguments, **keywords):
        with _turn:
            assert not has_ended.is_set(), "A thread has outlived its test."
            server = servers.setdefault(model.host, ModelServer(model.engine, device))
            return server._call(model.request(method, arguments, keywords), SimpleNamespace(poll=bool))

    def end():
        with _turn:
            has_ended.set()
            for server in servers.values():
                server._without_model()

    monkeypatch.setattr(ServedModel, "call", call)
    return end


@dataclass
class InProcess:
    """An engine called as a script would call it, with no supervisor and no workers."""

    engine_name: str
    given: dict
    folder: Path = Path("work")
    events: list = field(default_factory=list)
    metrics: dict = field(default_factory=dict)
    finished: set = field(default_factory=set)

    def train(self, stop_at=None, stop_in=None, on="cpu", **changes):
        engine = self.engine = get_engine(self.engine_name)
        self.options, self.findings = engine.examine(
            engine.options(**convert_given(declared(engine.options), self.given | changes)), thorough=False
        )
        for stage in engine.stages(self.options):
            if stage.after and stage.name in self.finished:
                continue
            folder, stop = Path(self.folder).absolute() / stage.name, stop_at if stop_in in (None, stage.name) else None
            self.metrics |= run_stage(engine, stage, self.options, folder, self.events.append, stop_at=stop, device=on)
            self.finished.add(stage.name)
        return self

    def model(self, stage="train", variant="model"):
        return Path(self.folder).absolute() / stage / "models" / variant

    def predictor(self, stage="train", variant="model"):
        return self.engine.predictor(str(self.model(stage, variant)), "cpu", {})

    def predict(self, inputs, **options):
        return self.predictor().predict(self.engine.inputs(inputs), **options)

    def said(self, kind):
        return " ".join(event["text"] for event in self.events if event["kind"] == kind)

    def baseline(self, method):
        """The figure of the simple method whose name has this word."""
        verdict = next(event for event in self.events if event["kind"] == "verdict")
        return next(one["value"] for one in verdict["baselines"] if method in one["method"])

    def curve(self, name, stage=None):
        return {
            e["step"]: e["values"][name]
            for e in self.events
            if e["kind"] == "metrics" and name in e["values"] and stage in (None, e["stage"])
        }

    def views(self, kind):
        events = [event for event in self.events if event["kind"] == kind]
        return [
            json.loads((Path(self.folder) / event["stage"] / "views" / event["file"]).read_text()) for event in events
        ]


def finetune(data, folder="work", **options):
    return InProcess("finetune", {"data": data, **options}, folder).train()
