"""A run that version 0.1.0 began goes on with its own rows, and says so."""

from pathlib import Path

import pandas as pd
from checks import text_file
from helpers import finetune

from nbtrain.core.files import write_json
from nbtrain.data import legacy
from nbtrain.data.findings import Findings
from nbtrain.data.sources import ReadHints, to_source
from nbtrain.data.tables import read_table
from nbtrain.engines.rlhf.data import splits
from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.training.results import SIZES


def test_only_a_released_run_keeps_marked_rows(bert):
    frame = pd.DataFrame({"text": [f"the soup {n}" for n in range(40)], "label": ["a", "b", "#N/A", "-1"] * 10})
    Path("old/train").mkdir(parents=True)
    write_json(Path("old/train", SIZES), {"train_rows": 36, "eval_rows": 4})
    for _ in range(2):  # A second resumption reads as the first did.
        old, new = (finetune(frame, folder, model=bert, max_steps=1) for folder in ("old", "new"))
        assert (old.metrics["train_rows"], new.metrics["train_rows"]) == (36, 18)
        assert "--fresh" in old.said("warning")
        assert "--fresh" not in new.said("warning")


def test_a_released_run_on_clean_data_gets_no_warning(bert):
    Path("work/train").mkdir(parents=True)
    write_json(Path("work/train", SIZES), {"train_rows": 18, "eval_rows": 2})
    data = text_file("a.csv", "text,label\n" + "".join(f"the soup {n},{n % 2}\n" for n in range(20)))
    run = finetune(data, model=bert, max_steps=1)
    assert (run.metrics["train_rows"], "--fresh" in run.said("warning")) == (18, False)


def test_a_warning_comes_only_where_the_readings_differ():
    def tokens(line):
        return read_table(to_source(text_file("a.conll", line * 3)), ReadHints()).frame["tokens"][0]

    warnings = []
    with legacy.reading(warnings.append):
        assert (tokens("Mira B-PER\nleft O\n\n"), warnings) == (["Mira", "left"], [])
        assert (tokens("1 Mira B-PER\n2 left O\n\n"), len(warnings)) == (["1", "2"], 1)
    assert tokens("1 Mira B-PER\n2 left O\n\n") == ["Mira", "left"]


def test_a_released_rlhf_stage_goes_on_with_its_saved_split():
    rows = pd.DataFrame({"system_prompt": "Be brief.", "question": [f"Q{n}" for n in range(12)], "response": "Yes"})
    options = RlhfOptions(data=to_source(rows), stages=["sft"])
    for name in splits.FILES:
        text_file(name, '{"prompt": "Q0", "chosen": "Yes"}\n')

    def prompts():
        parts = splits.of_stage(options, "sft", Path(), Findings(), lambda records: (records, {}))
        return [[turn["content"] for turn in record.prompt] for record in parts.train["sft"]]

    assert [prompt[0] for prompt in prompts()] == ["Be brief."] * 11
    Path("checkpoints/step-1-0").mkdir(parents=True)
    assert prompts() == [["Q0"]]
