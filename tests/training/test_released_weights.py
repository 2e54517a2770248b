"""The plain step trains the weights that the released commit did, which trained through transformers' Trainer."""

import importlib
from pathlib import Path

import pytest
import released
from helpers import PROJECT, InProcess

from nbtrain.engines.rlhf.train.ppo import PpoObjective


@pytest.mark.parametrize("name", [name for name, case in released.CASES.items() if case[0] != "widedeep"])
def test_the_plain_step_gives_the_released_weights(name, workspace, monkeypatch):
    def play_as_released(own, rows, play=PpoObjective.play):
        own.state["own_seeds"] = False
        return play(own, rows)

    monkeypatch.setattr(PpoObjective, "play", play_as_released)
    released.unpack(workspace)
    engine, options, _, model, _ = released.CASES[name]
    options = options | ({"stratify": True} if name == "classify" else {})  # The split that it made.
    InProcess(engine, options | {"compile": "off"} | ({"compress": "none"} if "compress" in options else {})).train()
    (finished,) = Path("done", name).glob("*-*")
    released.assert_same_weights(name, Path("work", model), finished / "stages" / model)


def test_nothing_subclasses_trainer():
    import transformers

    for path in (PROJECT / "nbtrain/training").glob("[a-z]*.py"):
        importlib.import_module(f"nbtrain.training.{path.stem}")
    assert not [kind for kind in transformers.Trainer.__subclasses__() if kind.__module__.startswith("nbtrain")]
