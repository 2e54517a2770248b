import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from in_process import InProcess
from inputs import widedeep, xor
from sklearn.metrics import log_loss, roc_auc_score

import nbtrain
from nbtrain import InputError
from nbtrain.data import samples, snapshots
from nbtrain.data.reader import read_table
from nbtrain.data.sources import ReadHints, to_source
from nbtrain.engines.widedeep.data import feed, parts
from nbtrain.engines.widedeep.data.schema import Schema, Slot
from nbtrain.engines.widedeep.data.split import labelled
from nbtrain.engines.widedeep.metrics import importance
from nbtrain.training.context import Context, Stopped

CLICKS = samples.make("clicks")


def test_it_learns_what_logistic_regression_cannot_and_an_export_serves_and_trains_on():
    done = widedeep(CLICKS, cross="site:device", hidden_size="64,64", lr=3e-3)
    assert done.metrics["auc"] > done.baseline("logistic") + 0.05
    assert "Left out impression_id" in done.said("note")
    saved = snapshots.load(Path("work/train/predictions.parquet"))
    rows = CLICKS.loc[saved.index]
    assert saved["truth"].tolist() == rows["clicked"].tolist()
    assert done.metrics["auc"] == pytest.approx(roc_auc_score(rows["clicked"], saved["prediction"]))
    assert done.metrics["logloss"] == pytest.approx(log_loss(rows["clicked"], saved["prediction"]))
    assert done.metrics["copc"] == pytest.approx(rows["clicked"].sum() / saved["prediction"].sum())
    assert {row[0] for row in done.views("samples")[-1]["tables"][2]["rows"][:2]} == {"ad", "site"}

    predictor = done.predictor()
    assert predictor.predict(to_source(rows))["prediction"].tolist() == pytest.approx(
        saved["prediction"].tolist(), abs=1e-5
    )
    strangers = rows[:50].assign(user_id=range(50), position=[None, 99, -1, 2.5, 3] * 10)
    signs, result = len(predictor.table), predictor.predict(to_source(strangers))
    assert len(predictor.table) == signs == done.metrics["signs"]
    assert (result["unseen"] > 0).all() and result["prediction"].between(0.001, 0.999).all()
    assert predictor.embed(to_source(strangers)).shape == (50, 6 * 8)

    predictor.export(Path("click-model"))
    served = done.engine.predictor("click-model", "cpu", {"runtime": "TensorFlow"}).predict(to_source(strangers))
    assert served["prediction"].tolist() == pytest.approx(result["prediction"].tolist(), abs=1e-5)

    next_day = widedeep(rows[:2000], "next", eval=rows, model="click-model", hidden_size=None, max_steps=1)
    assert next_day.curve("auc")[0] == pytest.approx(done.metrics["auc"], abs=1e-5)
    with pytest.raises(InputError, match="has --hidden-size"):
        widedeep(rows, "other", model="click-model")


def tower(embeddings, numbers):
    import keras

    product = keras.layers.Lambda(lambda slots: slots[:, 0] * slots[:, 1])(embeddings)
    return keras.layers.Dense(1)(keras.layers.BatchNormalization(momentum=0.5)(product))


@pytest.mark.matrix("options0-False")
@pytest.mark.parametrize(
    ("options", "learns"),
    [
        ({"deep": ""}, False),
        ({"deep": "", "cross": "a_id:b", "optimizer": "ftrl"}, True),
        ({"wide": "", "arch": "deepfm", "optimizer": "adam"}, True),
        ({"arch": "dcn", "ignore": "price", "class_weight": "balanced"}, True),
        ({"tower": tower, "hidden_size": None}, True),
    ],
)
def test_each_part_learns_what_it_should(options, learns):
    done = widedeep(xor(), lr=1e-2, **options)
    assert done.predictor().evaluate(to_source(xor(seed=1)))["auc"] > 0.9 if learns else done.metrics["auc"] < 0.6


def test_resuming_changes_nothing_and_every_row_is_seen_once(monkeypatch):
    monkeypatch.setattr(parts, "PART_ROWS", 700)
    given = {"data": xor(), "hidden_size": "32", "epochs": 2, "batch_size": 100, "eval_every": 99, "show_decay": 1}
    unbroken, broken = InProcess("widedeep", given, "unbroken").train(), InProcess("widedeep", given, "broken")
    with pytest.raises(Stopped):
        broken.train(stop_at=40)
    broken.train()
    rows = [np.load(run.model() / "table/rows-0.npy") for run in (unbroken, broken)]
    np.testing.assert_allclose(*rows, atol=1e-6)
    assert rows[0][:, 0].sum() == 2 * 3 * unbroken.metrics["train_rows"]


def test_rare_signs_are_evicted():
    data = xor().assign(b=lambda frame: frame["b"].where(frame.index % 2 == 0, frame.index.astype(str)))
    assert widedeep(data, ignore="price", epochs=1, eval_every=99, min_show=2).metrics["signs"] == 8


@pytest.mark.parametrize(("labels", "positive"), [((-1, 1), 1), (("rare", "common"), "rare")])
def test_labels_from_a_sorted_file(labels, positive, monkeypatch):
    monkeypatch.setattr("nbtrain.engines.widedeep.data.profile.SAMPLE_ROWS", 100)
    frame = xor(400).assign(label=[labels[1]] * 300 + [labels[0]] * 99 + [None])
    frame.convert_dtypes().to_csv("data.csv", index=False)
    done = widedeep("data.csv", max_steps=1)
    assert Schema.load(done.model()).classes[1] == positive
    assert "dropped 1 row with no label (index 399)" in done.said("note")


def test_the_check_describes_slots_and_finds_a_leak():
    frame = xor().assign(row=range(3000), same=1, paid=lambda frame: frame["label"] * 9.5, gaps=[None, "x", "y"] * 1000)
    report = nbtrain.widedeep(frame, check=True, categorical="paid")
    slots = report.tables["Slots"].set_index("slot")
    assert slots["kind"].to_dict() == {
        "a_id": "category",
        "b": "category",
        "price": "number",
        "paid": "category",
        "gaps": "category",
    }
    assert slots.loc["gaps", ["values", "missing"]].tolist() == [2, "33.3%"]
    assert [warning.split()[0] for warning in report.warnings] == ["paid"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "b"}, "must have two values, and has 4"),
        ({"wide": "prize"}, "Did you mean price"),
        ({"numeric": "b"}, "Row 0, column b: 'b.' is not a number"),
        ({"cross": "b"}, "with a colon"),
        ({"wide": "", "deep": ""}, "both empty"),
        ({"eval": xor().drop(columns="b")}, "no column 'b'"),
    ],
)
def test_mistakes_are_refused_before_launch(options, message):
    with pytest.raises(InputError, match=message):
        nbtrain.widedeep(xor(500), **options)


def test_tfrecord_parts_with_ragged_bytes_and_absent_features():
    import tensorflow as tf

    for part in range(3):
        with tf.io.TFRecordWriter(f"part-{part}", "GZIP" if part else "") as file:
            for n in range(300 if part < 2 else 0):
                example = tf.train.Example()
                features = example.features.feature
                features["label"].int64_list.value.append(n % 2)
                features["ids"].int64_list.value.extend([2**62 + n % 2, 5, 6][: 1 + n % 3])
                features["raw"].bytes_list.value.extend([b"\xff\x00"] * (n % 3))
                if not part:
                    features["x"].float_list.value.append(n / 4)
                file.write(example.SerializeToString())
    Path("part-2").write_bytes(b"")
    frame = read_table(to_source("part-*"), ReadHints()).frame
    assert (len(frame), frame["ids"][:2].tolist(), frame["x"][1]) == (600, [2**62, [2**62 + 1, 5]], 0.25)
    assert widedeep("part-*", lr=1e-2).metrics["auc"] > 0.99
    Path("part-0").write_bytes(Path("part-0").read_bytes()[:-9])
    with pytest.raises(InputError, match="part-0, record 300"):
        read_table(to_source("part-*"), ReadHints())


def test_libfm():
    Path("train.txt").write_text(
        "".join(f"{'+1' if n % 2 else '-1'} {n % 2}:1 {5 + n % 7}:0.5 99:0\n" for n in range(400))
    )
    assert read_table(to_source("train.txt"), ReadHints()).frame.iloc[1].tolist() == [1, ["1", "6:0.5"]]
    assert widedeep("train.txt").metrics["auc"] > 0.99


@pytest.mark.wide
@pytest.mark.real_data
def test_criteo_and_avazu_as_they_are(public_data):
    folder = public_data / "widedeep"
    done = widedeep(folder / "criteo/train_first10k.txt", epochs=1)
    unlabelled = folder / "criteo/test_unlabelled_10k.txt"
    by_hand = pd.read_csv(unlabelled, sep="\t", names=range(1, 40), dtype=dict.fromkeys(range(14, 40), str))
    assert done.predict(str(unlabelled))["prediction"].tolist() == pytest.approx(
        done.predict(by_hand)["prediction"].tolist()
    )
    assert done.metrics["auc"] > 0.68
    assert re.search("(?s)Left out id.*Left out hour", repr(nbtrain.widedeep(folder / "avazu/train.csv", check=True)))


def test_a_file_sorted_by_label_is_mixed(monkeypatch):
    monkeypatch.setattr(feed, "_WINDOW_ROWS", 500)
    monkeypatch.setattr(feed, "_SLICE_ROWS", 10)
    data = xor().assign(label=np.arange(3000) < 300)
    schema = Schema([Slot("b", "category", wide=True, deep=True)], "label", [False, True], [], 2, "adagrad")
    encoded = parts.encode_source(to_source(data), schema, ReadHints(), Path("parts"), Context(Path("stage")))
    positives = [batch.labels.sum() for batch in feed.Feed(encoded, labelled).shuffled(0, 0, 0, 250)]
    assert (sum(positives), min(positives) > 10) == (300, True)


def test_untidy_columns():
    frame = xor(600).assign(
        userid=np.arange(600) % 90,
        when=pd.Timestamp("2024") + pd.to_timedelta(np.arange(600) // 2, "h"),
        tags=[{1, 2}, {3}] * 300,
    )
    kinds = nbtrain.widedeep(frame, check=True).tables["Slots"].set_index("slot")["kind"]
    assert kinds[["userid", "when.hour", "tags"]].tolist() == ["category", "time", "category, list"]
    with pytest.raises(InputError, match="Row 599, column price: 'unknown' is not a number"):
        nbtrain.widedeep(frame.assign(price=[*frame["price"][:599], "unknown"]), check=True)


def test_the_importance_view_costs_a_few_passes_however_many_columns_there_are():
    slots = [Slot(f"c{n}", "category", wide=True, deep=True) for n in range(500)]
    schema, random = Schema(slots, "y", [0, 1], [], 4, "adagrad"), np.random.default_rng(0)
    inputs = random.normal(size=(300, 500, 1)), random.normal(size=(300, 500, 4)), np.zeros((300, 0))
    before, passes = [array.copy() for array in inputs], []

    def predict(wide, vectors, numbers):
        passes.append(wide is inputs[0] and vectors is inputs[1])
        return 2 * wide[:, 7] + vectors[:, 400, 2:3]

    table = importance(schema, inputs, (predict(*inputs) > 0).astype(float), predict, most=40)
    assert list(table.index[:2]) == ["c7", "c400"] and len(passes) < 50 and all(passes)
    assert all(map(np.array_equal, inputs, before))
