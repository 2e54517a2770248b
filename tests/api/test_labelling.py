"""%label: which rows it offers, that labels outlast it, and that it scores itself honestly."""

import numpy as np
import pandas as pd
import pytest
from helpers import easy

import nbtrain
from nbtrain.engines.finetune import asking
from nbtrain.engines.finetune.ridge import fit_ridge, standardised

ROWS = easy(rows=300)


@pytest.fixture
def start(encoder, in_this_process):
    return lambda data=ROWS[["text"]], **options: nbtrain.label(data, model=encoder, **options)


def test_labels_are_saved_and_the_same_line_finds_them(start):
    labels = start(classes="food,weather")
    for _ in range(4):
        offered = labels.next(10)
        assert not set(offered.index) & set(labels.labelled.index) and offered["text"].is_unique
        for index in offered.index:
            labels.set(index, ROWS["label"][index].upper())
    offered = labels.next(15)
    assert (offered["guess"] == ROWS["label"][offered.index]).mean() > 0.7
    labels.set(offered.index[0], "other")
    labels.set(offered.index[1], "food")
    labels.set(offered.index[1], None)

    again = start(classes="food,weather,sport")
    pd.testing.assert_frame_equal(again.labelled, labels.labelled)
    assert again.classes == ["food", "weather", "sport", "other"] and len(again.labelled) == 41
    assert again.next(5).index.equals(labels.next(5).index)
    assert start(classes="short,long").labelled.empty
    with pytest.raises(nbtrain.InputError, match="No row has the index 7"):
        labels.set(7, "food")


def test_it_starts_from_the_labels_that_the_data_has(start):
    data = pd.DataFrame(
        {"text": ROWS["text"], "class": (ROWS["label"] == "food").astype(int).where(np.arange(300) < 30)}
    )
    labels = start(data)
    offered = labels.next(3)
    assert len(labels.labelled) == 30 and not set(offered["text"]) & set(data["text"][:30])
    labels.set(offered.index[0], "1")
    assert labels.labelled["class"][offered.index[0]] == 1 and len(labels.classes) == 2


def test_a_label_stays_with_its_row_among_copies_and_keeps_its_type(start):
    rows = pd.DataFrame({"text": ["the soup", "the rain", "the soup", "the bread"]})
    start(rows, classes=[0, 1]).set(2, 1)
    for later in (rows[::-1], rows.drop_duplicates(keep="last")):
        assert start(later, classes=[0, 1]).labelled["label"].to_dict() == {2: 1}


def test_leaving_a_row_out_gives_what_refitting_without_it_would():
    random = np.random.default_rng(0)
    vectors, targets = random.normal(size=(30, 50)) / 7, random.normal(size=(30, 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbtrain.engines.finetune.ridge._STRENGTHS", (1.0,))
        assert np.allclose(
            fit_ridge(vectors, targets).left_out[0], fit_ridge(vectors[1:], targets[1:]).scores(vectors[0])
        )


def test_chosen_rows_find_a_rare_class_and_the_score_is_that_of_random_ones():
    random = np.random.default_rng(0)
    classes = random.choice(8, 1500, p=[0.4, 0.3, 0.2, *[0.02] * 5])
    vectors = standardised(random.normal(size=(8, 40))[classes] + 1.6 * random.normal(size=(1500, 40)))
    labels = {}
    while len(labels) < 200:
        rows = asking.next_rows(vectors, asking.Known(labels, frozenset()), asking.class_scores(vectors, labels), 10)
        labels |= {row: classes[row] for row in rows}

    def accuracy(known):
        return (asking.class_scores(vectors, known).argmax(1) == classes)[500:].mean()

    score = asking.score_of(vectors, asking.Known(labels, frozenset()))
    assert accuracy(labels) > accuracy(dict(enumerate(classes[:300])))
    assert score.interval[0] < accuracy(labels) < score.interval[1] and 40 <= score.rows < 60
    assert score.curve[0][1] < score.curve[-1][1]
