"""Nothing that is evaluated or tested is trained on, in any engine."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import easy
from in_process import InProcess, finetune

import nbtrain
from nbtrain.data import snapshots
from nbtrain.data.copies import copy_numbers, text_families
from nbtrain.data.sources import to_source


def sentences(rows, words=10, seed=0):
    letters = np.random.default_rng(seed).choice(list("abcdefghijklmnop"), (rows, words, 5))
    return [" ".join(map("".join, row)) for row in letters]


def texts(rows=100):
    return pd.DataFrame({"text": sentences(rows), "label": ["yes", "no"] * (rows // 2)})


def clicks(rows=100):
    random = np.random.default_rng(0)
    ids = {
        name: [f"{name}{number}" for number in random.integers(rows // 2, size=rows)]
        for name in ("user", "item", "site")
    }
    return pd.DataFrame(ids | {"clicked": random.integers(2, size=rows)})


TABLES = {
    "finetune": texts,
    "widedeep": clicks,
    "rlhf": lambda: pd.DataFrame({"prompt": sentences(100), "response": sentences(100, seed=1)}),
    "nmt_compress": lambda: pd.DataFrame({"en": sentences(100), "de": sentences(100, seed=1)}),
}
MARKS = ["Train"] * 70 + ["valid "] * 20 + ["test"] * 10


def held_index():
    return snapshots.load(Path("work/train/predictions.parquet")).index


@pytest.mark.parametrize("engine", TABLES)
@pytest.mark.parametrize("suffix", ["frame", "csv"])
def test_a_column_that_marks_the_split_is_obeyed(engine, suffix):
    data = TABLES[engine]().assign(partition=MARKS)
    if suffix == "csv":
        data.to_csv(data := "marked.csv", index=False)
    found = getattr(nbtrain, engine)(data, check=True)
    assert (found.train_rows, found.eval_rows) == (70, 20)
    assert "--split-column partition" in found.choices and not found.unused


@pytest.mark.parametrize(
    ("marks", "options", "sizes"),
    [
        ({"is_valid": [False] * 70 + [True] * 30}, {}, (70, 30)),
        ({"meta": [{"split": mark} for mark in MARKS]}, {}, (70, 20)),
        ({"part": ["tr"] * 70 + ["va"] * 20 + ["te"] * 10}, {}, (70, 20)),
        ({"split": MARKS, "author": np.arange(100) // 2}, {"group": "author"}, (70, 20)),
        ({"split": MARKS}, {"folds": 3}, (90, 90)),
    ],
)
def test_marks_in_other_forms_and_beside_other_flags(marks, options, sizes):
    found = nbtrain.finetune(texts().assign(**marks), check=True, **options)
    assert (found.train_rows, found.eval_rows) == sizes


def test_marked_images_are_held_out():
    scenes = to_source("sample:scenes").frame
    scenes = scenes[~scenes["image"].duplicated()][:100].assign(split=MARKS)
    found = nbtrain.caption(scenes, check=True)
    assert (found.train_rows, found.eval_rows) == (scenes["caption"][:70].map(len).sum(), 20)


def test_a_marked_run_is_tested_found_again_and_corrected_whole(bert, in_this_process):
    easy(rows=100).assign(split=MARKS[::-1], text=sentences(100)).to_csv("marked.csv", index=False)
    run = nbtrain.finetune("marked.csv", model=bert, max_steps=2)
    assert [run.metrics[name] for name in ("train_rows", "eval_rows", "test_rows")] == [70, 20, 10]
    assert list(run.predictions.index) == list(range(10, 30))
    assert run.corrected["split"].tolist() == MARKS[::-1]
    assert nbtrain.finetune("marked.csv", model=bert, max_steps=2).path == run.path
    assert run.resume(max_steps=4).metrics["test_rows"] == 10


def test_marks_that_cannot_be_obeyed_are_named():
    with pytest.raises(nbtrain.InputError, match="split marks the split, and has spare"):
        nbtrain.finetune(texts().assign(split=[*MARKS[:-1], "spare"]), check=True)
    with pytest.raises(nbtrain.InputError, match="fold marks the split, and has 0"):
        nbtrain.finetune(texts().assign(fold=[0, 1, 2, 2] * 25), split_column="fold", check=True)
    unlabelled = texts().assign(split=MARKS)
    unlabelled.loc[90:, "label"] = None
    assert "They have no label, and are left out" in " ".join(nbtrain.finetune(unlabelled, check=True).notes)
    travel = texts().assign(label=["train", "test"] * 50)
    assert nbtrain.finetune(travel, eval=0.1, check=True).train_rows == 90
    assert (
        nbtrain.finetune(texts().assign(split=MARKS), split_column="", label="label", eval=0.1, check=True).train_rows
        == 90
    )


@pytest.mark.parametrize("engine", ["finetune", "rlhf", "nmt_compress"])
def test_rows_that_the_test_data_has_are_left_out(engine):
    data = TABLES[engine]()
    given = {"eval": data[90:], "test": data[:15].map(str.upper), "check": True}
    found = getattr(nbtrain, engine)(data, **given)
    assert found.train_rows == 75 and "left 25 rows out of training" in repr(found)
    assert getattr(nbtrain, engine)(data, **given, keep_overlap=True).train_rows == 100


def test_clicks_and_lines_that_are_scored_are_left_out(gpt2):
    log = clicks(400)
    done = InProcess("widedeep", {"data": log, "eval": log[:50], "test": log[50:80], "max_steps": 2}).train()
    assert done.metrics["train_rows"] == 320
    lines = pd.DataFrame({"text": sentences(50) * 2})
    given = {"task": "lm", "model": gpt2, "line_by_line": True, "max_steps": 1}
    assert finetune(lines, "lm", eval=lines[:5], test=lines[5:10], **given).metrics["train_rows"] == 80


def test_adding_test_data_trains_anew_only_if_it_was_trained_on(bert, in_this_process):
    def key(**options):
        run = nbtrain.finetune(texts(), model=bert, max_steps=1, **options)
        return run._folder.record()["stages"][0]["key"]

    assert key() == key(test=texts(10).assign(text=sentences(10, seed=1))) != key(test=texts(20))


def test_texts_that_differ_by_a_word_are_copies_unless_they_follow_a_template():
    first = sentences(200, words=12)
    changed = [*(f"RT {text}" for text in first), *(text.replace(text.split()[5], "typo") for text in first)]
    numbers = copy_numbers([*first, *changed], near=text_families).reshape(3, -1)
    assert len(set(numbers[0])) == 200 and (numbers == numbers[0]).all(axis=0).mean() > 0.98
    template = [f"please send the parcel with the number {number} to my home today" for number in range(200)]
    assert len(set(copy_numbers(template, near=text_families))) == 200


def test_rows_that_share_either_group_stay_together(bert):
    rows = np.arange(200)
    data = texts(200).assign(author=rows // 4, thread=(rows + 2) // 4 + 100 * (rows // 8))
    finetune(data, model=bert, max_steps=1, group=["author", "thread"], eval=0.3)
    held = data.index.isin(held_index())
    assert not any(set(data[name][held]) & set(data[name][~held]) for name in ("author", "thread"))
    with pytest.raises(nbtrain.InputError, match="--group author,thread joins all rows"):
        nbtrain.finetune(data.assign(thread=(rows + 2) // 4), group="author,thread", check=True)


def test_a_log_holds_out_its_latest_rows():
    times = pd.Series(pd.date_range("2024-01-01", periods=3000, freq="min")).sample(frac=1, random_state=0)
    clicks(3000).assign(timestamp=times.astype(str).to_numpy()).to_csv("log.csv", index=False)
    InProcess("widedeep", {"data": "log.csv", "max_steps": 2}).train()
    assert set(times.index[held_index()]) == set(range(2700, 3000))
    for other in ({"birth_date": times[:100].to_numpy()}, {"time": range(100)}, {"hour": 14102100}):
        assert not any("split-by" in flag for flag in nbtrain.widedeep(clicks().assign(**other), check=True).choices)


def test_correcting_clicks_moves_no_row():
    log, held = clicks(400), []
    for number, labels in enumerate((log["clicked"], log["clicked"].where(log.index > 40, 1))):
        InProcess("widedeep", {"data": log.assign(clicked=labels), "max_steps": 1}, Path(str(number))).train()
        held.append(list(snapshots.load(Path(str(number), "train/predictions.parquet")).index))
    assert held[0] == held[1]
