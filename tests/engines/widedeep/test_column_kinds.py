"""Times, words, ids and fields, as they are learned and as the SavedModel reads them."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from checks import text_file
from exported import assert_agrees
from in_process import InProcess

import nbtrain
from nbtrain.data.findings import Findings
from nbtrain.data.kinds import kind_of
from nbtrain.data.sources import ReadHints, to_source
from nbtrain.engines.widedeep.data.cells import slot_values
from nbtrain.engines.widedeep.data.forms import slots_of
from nbtrain.engines.widedeep.data.parts import aligned_chunks
from nbtrain.engines.widedeep.data.signs import encode
from nbtrain.engines.widedeep.options import WideDeepOptions
from nbtrain.engines.widedeep.saved_model import parsing
from nbtrain.engines.widedeep.train import _new_schema

RANDOM = np.random.default_rng(0)
ROWS = 1500
LOG = pd.DataFrame(
    {
        "time": pd.date_range("2024-03-10", periods=ROWS, freq="37min"),
        "shop": RANDOM.choice(["Leeds", "York", "Bath"], ROWS),
        "price": RANDOM.uniform(1, 2000, ROWS).round(2),
    }
).assign(click=lambda log: (log["time"].dt.hour >= 12).astype(int))


def encoded(data, schema=None, **options):
    schema = schema or _new_schema(WideDeepOptions(data=to_source(data), **options), Findings())[1]
    rows = encode(next(aligned_chunks(to_source(data), schema, ReadHints(), labelled=False)), schema)
    return schema, rows.signs.tolist(), rows.numbers.tolist()


@pytest.mark.parametrize(
    "saved",
    [
        {},
        {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y %H:%M"},
        {"sep": "\t", "date_format": "%m/%d/%Y %I:%M:%S %p"},
        {"sep": "|", "date_format": "%d/%m/%y %H:%M"},
    ],
)
def test_a_log_gives_one_model_however_it_is_saved_and_read(saved):
    LOG.to_csv("log.csv", index=False, **saved)
    schema, *rows = encoded(LOG)
    assert [slot.name for slot in schema.slots] == ["time.hour", "time.weekday", "shop", "price"]
    assert list(encoded("log.csv")[1:]) == list(encoded(pd.read_csv("log.csv", sep=saved.get("sep", ",")))[1:]) == rows


@pytest.mark.parametrize("gap", ["", "NaT", "0000-00-00 00:00:00"])
def test_a_log_with_gaps_in_its_times_is_still_split_by_them(gap):
    times = LOG["time"].astype(str).mask(LOG.index % 5 == 1, gap).mask(LOG.index == 7, "9999-12-31 00:00:00")
    report = nbtrain.widedeep(LOG.assign(time=times), check=True)
    assert "--split-by time" in report.choices and "time.hour=missing" in report.examples[1]


def test_a_grouped_number_is_read_by_itself_as_in_training():
    german = LOG["price"].map(lambda price: f"{price:,.2f}".translate(str.maketrans(",.", ".,")))
    schema = encoded(LOG.assign(price=german))[0]
    assert encoded(LOG[:1].assign(price="1.234"), schema)[2] == encoded(LOG[:1].assign(price=1234.0), schema)[2]
    assert parsing.with_point(tf.constant(["1.234", "NA"]), schema.slots[-1].spelling)[0] == "1234"


@pytest.mark.parametrize(
    "cells",
    [
        *(LOG["time"].dt.strftime(form) for form in ("%m/%d/%y %I:%M %p", "%d/%b/%Y:%H:%M:%S +0230", "%Y%m%d%H")),
        (LOG["time"] - pd.Timestamp(0)) // pd.Timedelta("1ms"),
        (LOG["time"] - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D"),
        LOG["time"].dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin"),
    ],
    ids=["us", "server", "digits", "milliseconds", "spreadsheet", "summer time"],
)
def test_a_graph_reads_the_same_moment_hour_and_weekday(cells):
    slots = slots_of(cells, kind_of(cells), None)
    ours, zone = slot_values(cells.to_frame(), slots), slots[0].key
    seconds = parsing.moments(tf.constant(cells.astype(str).tolist()), zone, "time", slots[0].spelling)
    hours = cells.dt.hour if cells.dtype.kind == "M" else LOG["time"].dt.hour
    assert ours["time.hour"].tolist() == hours.tolist()
    assert cells.dtype.kind == "M" or seconds.numpy().tolist() == ours["time"].tolist()
    for part, texts in parsing.hours_and_weekdays(seconds, zone).items():
        assert texts.numpy().astype(str).tolist() == ours[f"time.{part}"].astype(str).tolist()


def test_hours_and_words_are_learned_and_exported(in_this_process):
    words = ["late", "wet", "kite", "ΟΔΟΣ", "İyi", "谢谢", "please", "again"]
    notes = [" ".join(RANDOM.choice(words, 5)) + ending for ending in RANDOM.choice([".", " REFUND!"], ROWS)]
    log = LOG.assign(note=notes, click=LOG["click"] & pd.Series(notes).str.contains("REFUND"))
    log.assign(shop=log["shop"].mask(log.index % 3 == 0, " LEEDS")).to_csv(
        "log.csv", index=False, date_format="%d.%m.%Y %H:%M"
    )
    run = nbtrain.widedeep("log.csv", label="click")
    assert run.metrics["auc"] > 0.98
    asked = pd.DataFrame({"time": ["01.01.2030 15:00", "2030-01-01 03:00"], "shop": "leeds", "price": 5})
    afternoon, night = run.predict(asked.assign(note="Late, wet kite again, please refund"))["prediction"]
    assert afternoon > 0.5 > night
    assert_agrees(run.export("served"), "TensorFlow")


def test_case_is_folded_but_not_in_ids_that_mix_it_or_in_stored_models():
    videos = ["".join(RANDOM.choice(list("abcdABCD12"), 6)) for _ in range(60)]
    rows = LOG.assign(video=RANDOM.choice(videos, ROWS))
    schema, signs, _ = encoded(rows)
    shouted = rows.assign(shop=rows["shop"].str.upper() + " ")
    assert encoded(shouted, schema)[1] == signs != encoded(rows.assign(video=rows["video"].str.lower()), schema)[1]
    stored = dataclasses.replace(schema, slots=[dataclasses.replace(one, folds_case=False) for one in schema.slots])
    assert encoded(shouted, stored)[1] != encoded(rows, stored)[1]


def test_libfm_fields_get_a_slot_each(in_this_process):
    lines = [f"{user % 2} {2 * user}:1 {2 * item + 1}:1" for user, item in RANDOM.integers(20, size=(400, 2))]
    run = nbtrain.widedeep(text_file("train.libfm", "\n".join(lines)), max_steps=40)
    assert set(run.importance().index) == {"features.1", "features.2"} and run.metrics["auc"] > 0.95
    assert_agrees(run.export("served"), "TensorFlow")
    with pytest.raises(nbtrain.InputError, match="it has 1 ids, and the first rows have one for each of 2 fields"):
        run.predict(text_file("odd.libfm", "1 2:1"))


def test_feature_lists_are_lists():
    with tf.io.TFRecordWriter("seen.tfrecord") as writer:
        for row in range(40):
            record = tf.train.SequenceExample()
            record.context.feature["label"].int64_list.value.append(row % 2)
            for item in (row % 2, 7):
                record.feature_lists.feature_list["seen"].feature.add().int64_list.value.append(item)
            writer.write(record.SerializeToString())
    assert nbtrain.widedeep("seen.tfrecord", check=True).examples[1] == "seen=[1, 7] → ⟦1⟧"


def test_one_value_is_predicted_against_the_rest_and_a_files_marked_split_is_obeyed():
    marks = np.resize(["train"] * 8 + ["val", "test"], ROWS)
    LOG[["shop", "price"]].assign(
        action=LOG["shop"].map({"Leeds": "buy", "York": "view", "Bath": "cart"}), split=marks
    ).to_csv("log.csv", index=False)
    done = InProcess("widedeep", {"data": "log.csv", "label": "action", "positive": "buy", "max_steps": 60}).train()
    assert (done.metrics["train_rows"], done.metrics["eval_rows"], done.metrics["test_rows"]) == (1200, 150, 150)
    assert done.predict({"shop": ["Leeds", "Bath", "York"], "price": [5] * 3})["prediction"].round().tolist() == [
        1,
        0,
        0,
    ]
