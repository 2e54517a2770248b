from functools import cache

import families
import pytest
import released
from exported import QUICK
from helpers import easy
from in_process import finished_run, serve_here

import nbtrain
from nbtrain.data import samples


@pytest.fixture(autouse=True)
def served_here(monkeypatch):
    unload = serve_here(monkeypatch)
    yield
    unload()


@pytest.fixture(scope="session")
def released_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    released.unpack(folder)
    return lambda case, state="done": nbtrain.open_run(next((folder / state / case).glob("*/run.json")).parent)


@pytest.fixture(scope="session")
def run_of(bert, tmp_path_factory):
    """A finished run of each kind, trained when it is first asked for."""
    root = tmp_path_factory.mktemp("runs")
    fables = samples.make("fables")[:60][["text"]]

    def family(name):
        return families.build(name, root / name)

    kinds = {
        "classify": lambda: {"data": easy(("=food", 7), 300), "model": bert, "max_steps": 60, "batch_size": 32},
        "regress": lambda: {
            "data": easy((100.0, 500.5)).assign(other="it was so"),
            "task": "regress",
            "text": ["text", "other"],
            "model": bert,
            "lora": 2,
        },
        "ner": lambda: {"data": samples.make("trips")[:200], "model": bert, "max_steps": 40},
        "multilabel": lambda: {"data": samples.make("mentions")[:200], "model": bert, "max_steps": 20},
        "qa": lambda: {"data": samples.make("questions")[:60], "model": bert},
        "embed": lambda: {"data": samples.make("searches")[:100], "task": "embed", "model": bert, "lora": 2},
        "seq2seq": lambda: {
            "data": samples.make("summaries")[:30],
            "task": "seq2seq",
            "model": family("t5"),
            "lora": 2,
            "prefix": "sum: ",
            "max_target_length": 6,
        },
        "quantised": lambda: {"data": easy(rows=60), "model": family("mistral"), "quantize": "4bit", "max_steps": 2},
        "mlm": lambda: {"data": fables, "task": "mlm", "model": bert},
        "lm": lambda: {"data": fables, "task": "lm", "model": family("qwen2"), "block_size": 32, "lora": 2},
    }

    @cache
    def run(kind):
        if kind == "chat":
            given = {"model": family("llama"), "stages": "sft,dpo", "lora": 2, "eval": 0.1, "lr": 2e-2}
            return finished_run(root, "rlhf", samples.make("preferences")[:60], **QUICK | given)
        if kind == "parrot":
            rows = easy(("It was food.", "It was weather.")).set_axis(["prompt", "chosen"], axis=1)
            given = {"model": family("qwen3"), "stages": "sft", "max_steps": 60, "lr": 1e-2}
            return finished_run(root, "rlhf", rows, **QUICK | given)
        return finished_run(root, "finetune", **QUICK | kinds[kind]())

    return run
