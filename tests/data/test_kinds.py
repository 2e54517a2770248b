"""What a column holds, by its values and then by its name."""

import numpy as np
import pandas as pd
import pytest
from checks import without_helper_process  # noqa: F401 - a fixture

import nbtrain
from nbtrain import InputError
from nbtrain.data.kinds import converted, kind_of

RANDOM = np.random.default_rng(0)
ROWS = 3000
WHEN = pd.Series(pd.date_range("2024-03-10", periods=ROWS, freq="37min"))
POPULAR = RANDOM.permutation(400)[RANDOM.choice(400, ROWS, p=(weights := 1 / np.arange(8, 408)) / weights.sum())]


def joined(mark, prefix="N"):
    return [mark.join(f"{prefix}{item}" for item in RANDOM.integers(90, size=1 + row % 5)) for row in range(ROWS)]


COLUMNS = [
    ("0", RANDOM.integers(1, 400, ROWS), "category"),
    ("artist", POPULAR, "category"),
    ("shelf", 2_000_000 + RANDOM.integers(80, size=ROWS), "category"),
    ("user_id_hashed", RANDOM.integers(9, size=ROWS), "category"),
    ("maker:token", RANDOM.integers(9, size=ROWS), "category"),
    ("zip", [f"0{code}" for code in RANDOM.integers(1000, 9999, ROWS)], "category"),
    ("post", [f"LS{row % 9} {row % 7}AP" for row in range(ROWS)], "category"),
    ("city", ["New York", "San Jose", "Leeds"] * (ROWS // 3), "category"),
    ("1", RANDOM.normal(40, 12, ROWS).clip(17).astype(int), "number"),
    ("2", RANDOM.lognormal(3, 1.5, ROWS).astype(int), "number"),
    ("3", RANDOM.normal(600, 70, ROWS).astype(int), "number"),
    ("miles", RANDOM.integers(1000, size=ROWS), "number"),
    ("built", RANDOM.integers(1950, 2020, ROWS), "number"),
    ("user_id_count", RANDOM.integers(9, size=ROWS), "number"),
    ("revenue", RANDOM.integers(10**9, 2 * 10**9, ROWS), "number"),
    ("price", [f"{value:.2f}".replace(".", ",") for value in RANDOM.uniform(1, 99, ROWS)], "number"),
    ("ratio", ["inf", *map(str, RANDOM.uniform(size=ROWS - 1))], "number"),
    ("5", RANDOM.uniform(35_000, 50_000, ROWS), "number"),
    ("stars", ["3,5", "4", "4,5", "3", "5"] * (ROWS // 5), "number"),
    ("views", [f"{value:,}" for value in RANDOM.integers(5_000_000, size=ROWS)], "number"),
    ("4", 970_000_000 + 977 * np.arange(ROWS), "time"),
    ("created_at", 1_700_000_000_000 + 977_000 * np.arange(ROWS), "time"),
    ("ts", np.where(np.arange(ROWS) % 9, 1_700_000_000_000_000_000 + 10**12 * np.arange(ROWS), 0), "time"),
    ("lines_of_code", RANDOM.integers(1, 900, ROWS), "number"),
    ("followers", RANDOM.choice(RANDOM.lognormal(6, 2, 300).astype(int), ROWS), "number"),
    ("campaign", RANDOM.integers(1, 300, ROWS), "category"),
    ("seen", joined(" "), "list"),
    ("seen", joined("^"), "list"),
    ("seen", joined(",", ""), "list"),
    ("seen", [str(np.array(cell.split())) for cell in joined(" ")], "list"),
    ("note", [f"The parcel {row % 50} was late, and wet, again." for row in range(ROWS)], "text"),
    ("note", [f"[urgent] box {row} is missing [again]" for row in range(ROWS)], "text"),
    ("photo", [f"my holiday photos/day {row} at sea.JPG" for row in range(ROWS)], "image"),
]


@pytest.mark.parametrize(("name", "values", "kind"), COLUMNS, ids=[f"{one[0]}-{one[2]}" for one in COLUMNS])
def test_a_column_has_one_kind_in_a_frame_and_in_a_file(name, values, kind):
    column = pd.Series(values, name=name)
    assert [(one.name, one.doubt) for one in map(kind_of, (column, column.astype(str)))] == [(kind, "")] * 2


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%dT%H:%M:%SZ",
        "%d.%m.%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d %b %Y %H:%M",
        "%Y/%m/%d %H:%M",
        "%Y%m%d%H%M",
        "%a %b %d %H:%M:%S +0000 %Y",
        "%Y年%m月%d日 %H:%M",
    ],
)
def test_a_time_is_read_in_any_spelling(form):
    column = WHEN.dt.strftime(form).rename("time")
    assert converted(column, kind_of(column)).dt.tz_localize(None).tolist() == WHEN.tolist()


def test_what_could_be_read_in_two_ways_is_asked_about_and_types_answers():
    rows = pd.DataFrame({"shop": ["a", "b"] * 30, "click": [0, 1, 1] * 20})
    early = rows.assign(when=[f"0{1 + row // 10}/03/2024" for row in range(60)])
    with pytest.raises(InputError, match=r"day or the month first, or the year\. Add --types when=time:dayfirst"):
        nbtrain.widedeep(early, check=True)
    for order, weekday in (("dayfirst", "Fri"), ("monthfirst", "Wed")):
        assert f"weekday={weekday}" in nbtrain.widedeep(early, types=f"when=time:{order}", check=True).examples[0]
    short = rows.assign(when=[f"24-01-{13 + row // 10}" for row in range(60)])
    with pytest.raises(InputError, match="or the year"):
        nbtrain.widedeep(short, check=True)
    assert "weekday=Sat" in nbtrain.widedeep(short, types="when=time:yearfirst", check=True).examples[0]
    with pytest.raises(InputError, match=r"'1\.101' could be thousands or a decimal"):
        nbtrain.widedeep(rows.assign(size=[f"1.{100 + row}" if row % 2 else "532" for row in range(60)]), check=True)
    large = rows.assign(size=[f"{1 + row % 9},{100 + row}" for row in range(60)])
    with pytest.raises(InputError, match="'1,100' could be thousands, a decimal or a list"):
        nbtrain.widedeep(large, check=True)
    for mark, value in (("point", "1100"), ("comma", "1.1")):
        assert f"size={value} " in nbtrain.widedeep(large, types={"size": f"number:{mark}"}, check=True).examples[0]


def test_types_settles_a_label_and_the_report_shows_the_kinds(bert):
    rows = pd.DataFrame({"text": [f"visit {row} was about the food" for row in range(60)]})
    rows.assign(labels=["3", "12", "27", "3,27", "12,3", "27,12"] * 10).to_csv("moods.csv", index=False)
    with pytest.raises(InputError, match="'3,27' could be a list or a decimal"):
        nbtrain.finetune("moods.csv", model=bert, check=True)
    for kind, task in (("list", "multilabel"), ("number", "regress")):
        report = nbtrain.finetune("moods.csv", model=bert, types=f"labels={kind}", check=True)
        assert f"--task {task}" in report.choices and report.tables["Columns"]["kind"].tolist() == ["text", kind]
    many = rows.assign(label=np.arange(60) % 25)
    assert "--task classify" in nbtrain.finetune(many, model=bert, types="label=category", check=True).choices
    for types, message in (
        ("lable=list", "Did you mean label"),
        ("label=tim", "Did you mean time"),
        ("label", "as in"),
    ):
        with pytest.raises(InputError, match=message):
            nbtrain.finetune(many, types=types, check=True)


def test_paths_of_images_are_never_the_text():
    rows = pd.DataFrame({"file": [f"my cat photos/cat number {row}.png" for row in range(40)], "label": [0, 1] * 20})
    with pytest.raises(InputError, match="40 of its 40 images are missing"):
        nbtrain.finetune(rows, check=True)
    with pytest.raises(InputError, match="has images in file, and no text"):
        nbtrain.finetune(rows, task="seq2seq", check=True)
