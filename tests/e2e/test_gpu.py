"""These need an NVIDIA GPU, and skip without one."""

import subprocess

import pytest
from helpers import processes_of, state_of, until
from kills import cases

import nbtrain
from nbtrain.engines.registry import ENGINES
from nbtrain.kernels_support.execution import tensorflow_gpus
from nbtrain.kernels_support.execution.gpus import visible_gpus
from nbtrain.kernels_support.store.event_log import EventReader

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not visible_gpus(), reason="there is no GPU")]


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_learns_on_the_gpu_and_gives_its_memory_back(engine, bert, gpt2, resnet):
    options, example = cases(bert, gpt2, resnet)[engine]
    if engine == "widedeep" and not tensorflow_gpus.are_usable():
        pytest.skip(tensorflow_gpus.ADVICE)
    run = getattr(nbtrain, engine)(**options | {"device": "cuda", "lr": 2e-3, "checkpoint_every": 300})
    workers = until(lambda: state_of(run).get("workers"))
    history = run.wait().history
    losses = history[history["stage"] == history["stage"][0]].filter(regex="^(log)?loss$").dropna().iloc[:, 0]
    assert losses.min() < losses.iloc[0]
    if engine != "widedeep":
        assert any(event.get("gpu_bytes") for event in EventReader(run.path / "events.jsonl").new_events())
        assert run.options["precision"] in ("bf16", "fp16", "fp32")
    until(lambda: not processes_of(run), 10)
    holders = subprocess.check_output(["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"], text=True)
    assert not set(map(str, workers)) & set(holders.split())
    assert run.predict(example)["prediction"].notna().all()
