"""The SavedModel reads raw cells as the run does."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from in_process import InProcess

from nbtrain import InputError
from nbtrain.data.sources import to_source
from nbtrain.engines.registry import get_engine
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.saved_model.inputs import input_names, text_rows

ROWS = 400


def every_kind_of_column():
    random = np.random.default_rng(0)

    def some(*values):
        return [values[number] for number in random.integers(len(values), size=ROWS)]

    hours = pd.to_timedelta(random.integers(24 * 700, size=ROWS), unit="h")
    frame = pd.DataFrame(
        {
            "City Name": some("Zürich", "北京", " padded\u00a0", "NA", "[kept]", "it's", None),
            "user_id": some(7, 8, 2**62, -3),
            "paid": some(True, False),
            "price": np.where(random.random(ROWS) < 0.1, np.nan, random.normal(0, 2000, ROWS).round(2)),
            "tags": some(["a", "b"], ["b"], [], ['say "hi", ok', "c\\d"], ["é"]),
            "joined": some("a|b", "b", "c|a|b", "c", ""),
            "vector": list(random.normal(size=(ROWS, 3)).round(3)),
            "user": [
                {"age": int(age), "home": {"town": town}} for age, town in zip(hours.days, some("x", "y"), strict=True)
            ],
            "seen": (pd.Timestamp("2023-01-01", tz="UTC") + hours).tz_convert("Europe/Berlin"),
            "waited": hours / 7,
        }
    )
    return frame.assign(clicked=(frame["paid"] ^ (random.random(ROWS) < 0.2)).astype(int))


def trained(data, folder, **options):
    """With a large rate, so that every slot matters."""
    given = {"data": data, "hidden_size": "8", "max_steps": 20, "sparse_lr": 0.5, "eval_every": 99, **options}
    predictor = InProcess("widedeep", given, folder / "work").train().predictor()
    predictor.export(folder / "out", format="savedmodel")
    return predictor, get_engine("widedeep").predictor(str(folder / "out"), "cpu", {})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    crosses = ["tags:joined", "price:City Name:paid"]
    return trained(every_kind_of_column(), tmp_path_factory.mktemp("clicks"), label="clicked", cross=crosses)


def assert_alike(models, rows):
    ours, served = (model.predict(to_source(rows)) for model in models)
    assert ours["prediction"].std() > 0.01
    pd.testing.assert_frame_equal(served, ours, atol=2e-6, rtol=0)


def test_every_kind_of_column_gives_the_runs_probability(models):
    assert {slot.form for slot in models[0]._schema.slots} == {
        "",
        "text",
        "list",
        "vector",
        "field",
        "date",
        "hour",
        "weekday",
        "duration",
    }
    rows = every_kind_of_column()
    assert_alike(models, rows)
    assert_alike(models, rows[:40].assign(user_id=range(40), price=[1e9, -1e9] * 20, vector=None, seen=None, user=None))


def test_cells_may_be_text_as_files_hold_them(models):
    rows = every_kind_of_column()[:60]
    local = rows["seen"].dt.tz_localize(None).astype(str)
    for change in (
        {"price": rows["price"].astype(str), "user_id": [" 7.00", "8"] * 30, "paid": ["TRUE", "false"] * 30},
        {"price": ["$1,200.50", "3", "n/a"] * 20, "tags": ["['a', 'b']", "[a b]", "b"] * 20, "seen": local},
        {
            "price": ["1.200,5", "-3,25", "1 234"] * 20,
            "seen": ["2023-10-29T02:30", "2024-02-29", "2023-06-01T10:00-05:30"] * 20,
        },
        {"waited": ["3600", "86400.5"] * 30, "vector": ["[0.1, 2, -1e-1]", ""] * 30},
    ):
        assert_alike(models, rows.assign(**change))


@pytest.mark.parametrize(
    ("column", "cell", "problem"),
    [
        ("price", "cheap", "is not a number"),
        ("price", "1,234", "is not a number"),
        ("seen", "03/04/2024", "is no date"),
        ("seen", "2023-02-29", "is no date"),
        ("vector", "[1, 2]", "is not a list of 3"),
    ],
)
def test_a_cell_that_cannot_be_read_is_named(models, column, cell, problem):
    rows = every_kind_of_column()[:2].assign(**{column: ["", cell]})
    with pytest.raises(InputError) as refusal:
        models[1].predict(to_source(rows))
    assert f"Row 1, column {column}: {cell} {problem}" in str(refusal.value)


def test_a_server_finds_named_inputs_and_standard_operations(models):
    import tensorflow as tf
    from tensorflow.core.protobuf import saved_model_pb2

    folder, rows = models[1]._folder, every_kind_of_column()[:5]
    [graph] = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
    names = input_names(schema := Schema.load(folder))
    assert set(graph.signature_def["serving_default"].inputs) == set(names.values()) > {"city_name", "user_home_town"}
    assert not [op.name for op in graph.meta_info_def.stripped_op_list.op if "PyFunc" in op.name]
    cells = {name: [row[key] for row in text_rows(rows, schema)] for key, name in names.items()}
    numbers = {"price": rows["price"], "user_age": list(map(float, cells["user_age"]))}
    numbers |= {"seen": rows["seen"].map(pd.Timestamp.timestamp), "waited": rows["waited"].dt.total_seconds()}
    # TF Serving runs the graph in a session, as this does.
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], str(folder)).signature_def["numbers"]
        feed = {signature.inputs[name].name: values for name, values in (cells | numbers).items()}
        served = session.run(signature.outputs["probability"].name, feed)
    assert served == pytest.approx(models[0].predict(to_source(rows))["prediction"], abs=2e-6)
    assert json.loads((folder / "nbtrain.json").read_text())["label"] == "clicked" and not (folder / "dense").exists()
    with pytest.raises(InputError, match="SavedModel alone"):
        InProcess("widedeep", {"data": every_kind_of_column(), "model": folder}).train()


def test_libfm_lines(tmp_path):
    random = np.random.default_rng(0)
    words, weights = random.integers(6, size=ROWS), random.choice([0.3, -2, 0, 1.1], ROWS)
    lines = [
        f"{word % 2} 0:{random.normal():.2f} {word + 1}:1 {random.integers(10, 90)}:{weight}"
        for word, weight in zip(words, weights, strict=True)
    ]
    Path("rows.libfm").write_text("\n".join(lines))
    models = trained("rows.libfm", tmp_path)
    assert {slot.form for slot in models[0]._schema.slots} == {"libfm", "libfm value"}
    assert_alike(models, "rows.libfm")
