"""A run shows the records that `--check` showed, and its unused fields."""

import pandas as pd
import pytest
from checks import without_helper_process  # noqa: F401
from helpers import easy
from in_process import InProcess

import nbtrain
from nbtrain.data.findings import EXAMPLES_TITLE

DIALOGUES = pd.DataFrame({"prompt": [f"Q{number}" for number in range(12)], "reply": "Yes", "city": "Leeds"})


@pytest.mark.parametrize("engine", ["finetune", "rlhf"])
def test_the_data_tab_agrees_with_the_check(engine, bert, gpt2):
    given = {
        "finetune": {"data": easy(rows=20).assign(city="Leeds"), "model": bert},
        "rlhf": {"data": DIALOGUES[:9], "eval": DIALOGUES[9:], "model": gpt2},
    }[engine]
    run = InProcess(engine, given | {"max_steps": 1}).train()
    [table] = [event for event in run.events if event.get("title") == EXAMPLES_TITLE]
    checked = getattr(nbtrain, engine)(**given, check=True)
    assert len(checked.examples) == 3
    assert [list(map(tuple, pieces)) for [pieces] in table["rows"]] == checked.marked
    assert "Nothing reads this field: city." in run.said("note")
