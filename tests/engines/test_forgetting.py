"""A tuned language model says what it lost, and --replay makes it lose less."""

import pandas as pd
import pytest
from in_process import InProcess

from nbtrain.engines.general_prompts import MEASURED, REPLAYED

CHATS = pd.DataFrame({"prompt": [f"is {number} a number" for number in range(80)], "response": "yes yes yes"})
LINES = {
    "rlhf": {"data": CHATS, "stages": "sft"},
    "finetune": {"data": CHATS[["prompt"]], "task": "lm", "line_by_line": True},
}


@pytest.mark.parametrize("engine", LINES)
def test_forgetting_is_named_and_replay_lessens_it(engine, llama):
    given = LINES[engine] | {"model": llama, "max_steps": 40, "lr": 1e-2, "eval_every": 20}
    plain, replayed = (InProcess(engine, given | {"replay": share}, str(share)).train() for share in (None, 0.3))
    assert plain.curve("forgetting")[0] == 0 and plain.metrics["forgetting"] > 0.5
    assert "It has forgotten much" in plain.said("verdict") and "--replay 0.2" in plain.said("verdict")
    assert "It is better than the untrained model" in plain.said("verdict")
    assert replayed.metrics["forgetting"] < plain.metrics["forgetting"] / 2
    [table] = [event for event in plain.events if event.get("title") == "Replies to general prompts"]
    assert table["tab"] == "results" and len(table["rows"]) == 3


def test_no_measured_prompt_is_replayed():
    assert len(set(REPLAYED)) == len(REPLAYED) > 400 and not set(REPLAYED) & set(MEASURED)
