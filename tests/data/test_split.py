import numpy as np
import pandas as pd
import pytest

from nbtrain import InputError
from nbtrain.data.columns import Table
from nbtrain.data.copies import copy_numbers
from nbtrain.data.findings import Findings
from nbtrain.data.split import Begun, Keys, SplitSettings, split_rows, stratified

ROWS = pd.DataFrame({"text": [f"row {number}" for number in range(100)], "group": np.arange(100) % 17})


def split(rows=ROWS, held=None, findings=None, are_copies=True, **settings):
    def keys(frame):
        return Keys(frame["text"].tolist(), are_copies=are_copies)

    return split_rows(Table("rows", rows), held, None, keys, SplitSettings(**settings), findings or Findings())


def test_a_split_follows_from_the_seed_and_the_inputs_alone():
    held = set(split().eval["text"])
    assert len(held) == 10 and held != set(split(seed=1).eval["text"])
    assert set(split(ROWS.sample(frac=1, random_state=0)).eval["text"]) == held


def test_each_class_gives_its_share():
    strata = np.array([0] * 90 + [1] * 9 + [2])
    assert np.bincount(strata[stratified(strata, 20, 0)], minlength=3).tolist() == [18, 2, 0]
    assert (stratified(strata, 20, 0) != stratified(strata, 20, 1)).any()


def test_groups_stay_whole_and_the_latest_rows_are_held_out():
    grouped = split(group="group", share=0.2)
    assert 15 <= len(grouped.eval) <= 25 and not set(grouped.eval["group"]) & set(grouped.train["group"])

    days = pd.Series(pd.date_range("2024-01-01", periods=100)).sample(frac=1, random_state=0, ignore_index=True)
    timed = split(ROWS.assign(when=days.dt.strftime("%d/%m/%Y")), split_by="when")
    assert days[timed.eval.index].min() > days[timed.train.index].max()
    with pytest.raises(InputError, match="day or the month first"):
        split(ROWS[:3].assign(when=["01/02/2024", "02/01/2024", "03/01/2024"]), split_by="when")


def test_copies_stay_on_one_side_and_in_one_fold():
    rows = pd.concat([ROWS, ROWS.assign(text=" " + ROWS["text"].str.upper())], ignore_index=True)
    parts = split(rows)
    assert len(parts.eval) == 20 and not set(parts.eval.index % 100) & set(parts.train.index % 100)
    folds = split(rows, folds=4).folds
    assert (folds[:100] == folds[100:]).all() and np.bincount(folds).tolist() == [50] * 4


def test_rows_that_are_equal_by_chance_are_split_like_any_others():
    rows = ROWS.assign(text=["a", "b"] * 50)
    assert split(rows, are_copies=False).eval["text"].nunique() == 2
    assert len(split(rows, rows[:5], are_copies=False).train) == 100


def test_rows_that_are_also_evaluated_are_left_out_unless_asked_for():
    findings, held = Findings(), ROWS[:5].assign(text=ROWS["text"].str.title())
    assert split(held=held, findings=findings).train.index.tolist() == list(range(5, 100))
    assert "left 5 rows out of training" in findings.notes[0]
    assert len(split(held=held, findings=findings, keep_overlap=True).train) == 100
    assert "flatters the scores" in findings.warnings[0]
    assert findings.flaw is None
    assert len(split(held=ROWS, findings=findings).train) == 100 and "says nothing of new rows" in findings.flaw


def test_a_stage_that_has_begun_keeps_its_rows():
    assert split(begun=Begun(pd.Index([3, 50, 51]), 97)).eval.index.tolist() == [3, 50, 51]
    assert len(split(held=ROWS[:5], begun=Begun(ROWS.index[:5], 100)).train) == 100
    folds = split(folds=4, begun=Begun(folds={0: ROWS.index[:25]})).folds
    assert (folds[:25] == 0).all() and np.bincount(folds).tolist() == [25] * 4


@pytest.mark.parametrize(
    ("first", "second", "are_copies"),
    [
        ("Don't go, Bob!", "dont  go bob", True),
        ("很好。", "很 好!", True),
        ("ORDER #12", "order 12.", True),
        ("it is -5", "it is 5", False),
        ("1.5 kg", "15 kg", False),
        ("(1, 23)", "(12, 3)", False),
        ("?", "!", False),
    ],
)
def test_which_texts_are_copies(first, second, are_copies):
    assert (copy_numbers([first, second]).max() == 0) == are_copies
