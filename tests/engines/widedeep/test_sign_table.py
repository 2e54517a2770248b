"""Signs, the sparse table against a plain dict, and its optimisers against their formulas."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbtrain.engines.widedeep.data.schema import Schema, Slot
from nbtrain.engines.widedeep.data.signs import encode
from nbtrain.engines.widedeep.table import SignTable


def signs_of(values, slot="user", dtype=None):
    schema = Schema([Slot(slot, "category", wide=True, deep=True)], "y", [0, 1], [], 2, "adagrad")
    return encode(pd.DataFrame({slot: pd.Series(values, dtype=dtype)}), schema).signs.tolist()


@pytest.mark.wide
@given(
    st.lists(
        st.text("a7.0 \t\xa0\u3000é") | st.sampled_from(["NA", "null", "True", "FALSE", "None", "Tea"]), min_size=1
    )
)
@settings(deadline=None)
def test_a_sign_does_not_depend_on_how_tidy_its_neighbours_are(texts):
    assert [signs_of([text])[0] for text in texts] == signs_of([*texts, " untidy "])[:-1]


def test_an_id_has_one_sign_however_it_arrives():
    seven = signs_of([7])
    for same in ([7.0], ["7"], [" 7 "], ["7.00"], [[7]], [b"7"], pd.Categorical([7]), pd.array([7], dtype="Int8")):
        assert signs_of(same) == seven
    assert signs_of([7, "x"])[:1] == seven
    assert len({*seven, *signs_of(["07", "7.5", "70", "7.0.0", "-7"]), *signs_of([7], slot="item")}) == 7
    assert len({*signs_of([None, np.nan, "", []]), *signs_of([np.nan]), *signs_of([None], dtype="Int64")}) == 1


def test_a_file_gives_the_signs_of_its_dataframe():
    assert signs_of(["true", "False", "NA"]) == signs_of([True, False, None], dtype=object)
    assert len(signs_of([{1, 2}, {"a": 1}, [[1], [2]]])) == 5


def test_huge_ids_stay_exact():
    for base in (2**53, 2**63, 2**70):
        signs = signs_of([base, base + 1])
        assert signs == signs_of([str(base), str(base + 1)])
        assert signs[0] != signs[1]


SIGNS = st.lists(
    st.integers(0, 40) | st.integers(2**64 - 40, 2**64 - 1) | st.integers(0, 40).map(lambda n: n << 40),
    unique=True,
    max_size=30,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(["push", "push", "read", "age"]), SIGNS), max_size=25),
    st.sampled_from(["adagrad", "adam", "ftrl"]),
)
def test_the_table_behaves_as_a_dict(actions, optimizer):
    table, plain = SignTable(2, optimizer), {}
    for action, signs in actions:
        if action == "age":
            table.age(0.5, 0.4, 2)
            plain = {
                sign: row | {"show": row["show"] / 2, "age": row["age"] + 1}
                for sign, row in plain.items()
                if row["show"] >= 0.4 and row["age"] < 2
            }
            continue
        rows = table.find(np.array(signs, np.uint64), add=action == "push")
        if action == "push":
            table.push(rows, np.array([[sign % 7 - 3, 1, -1, 1, 0] for sign in signs], np.float32).reshape(-1, 5), 0.1)
            for sign, weights in zip(signs, table.weights(rows).tolist(), strict=True):
                plain[sign] = {"show": plain.get(sign, {"show": 0})["show"] + 1, "age": 0, "weights": weights}
        assert (rows >= 0).tolist() == [sign in plain for sign in signs]
    rows = table.find(np.array(list(plain), np.uint64), add=False)
    assert len(table) == len(plain)
    assert table.weights(rows).tolist() == [row["weights"] for row in plain.values()]
    assert table.counts(rows)[:, 0].tolist() == [row["show"] for row in plain.values()]


def adagrad(w, gradients, lr):
    sums = np.array([1.0, 0.01, 0.01])
    for g in gradients:
        sums += [g[0] ** 2, *[np.mean(g[1:] ** 2)] * 2]
        w = w - lr * g / (1e-8 + np.sqrt(sums))
    return w


def adam(w, gradients, lr):
    m = v = 0
    for g in gradients:
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w = w - lr * m / (1e-8 + np.sqrt(v))
    return w


def ftrl(w, gradients, lr):
    z, n, l1 = -w * (1 / lr + 1), 0, np.array([0.1, 0, 0])
    for g in gradients:
        z, n = z + g - (np.sqrt(n + g**2) - np.sqrt(n)) / lr * w, n + g**2
        w = np.where(abs(z) <= l1, 0, -(z - np.sign(z) * l1) / ((1 + np.sqrt(n)) / lr + 1))
    return w


@pytest.mark.parametrize("formula", [adagrad, adam, ftrl])
def test_optimisers_follow_their_formulas(formula):
    table = SignTable(2, formula.__name__)
    rows = table.find(np.array([5], np.uint64), add=True)
    start, gradients = table.weights(rows)[0], np.array([[0.05, 0.3, -0.2], [0.9, -0.1, 0.4], [-0.3, 0.2, 0.1]])
    for count, gradient in enumerate(gradients, 1):
        table.push(rows, np.array([[*gradient, 2, 1]], np.float32), 0.1)
        assert table.weights(rows)[0] == pytest.approx(formula(start, gradients[:count], 0.1), abs=1e-5)
    assert table.counts(rows).tolist() == [[6, 3]]


def test_a_saved_table_loads_on_any_number_of_ranks():
    signs = np.random.default_rng(0).integers(2**64, size=100_000, dtype=np.uint64)
    whole = SignTable(4, "adam", seed=3)
    expected = whole.weights(whole.find(signs, add=True))
    for rank in range(2):
        shard = SignTable(4, "adam", seed=3)
        shard.find(signs[signs % 2 == rank], add=True)
        shard.save(Path("model"), rank)
    for rank in range(3):
        shard, mine = SignTable(4, "adam"), signs % 3 == rank
        shard.load(Path("model"), rank, 3)
        assert len(shard) == mine.sum()
        assert (shard.weights(shard.find(signs[mine], add=False)) == expected[mine]).all()
