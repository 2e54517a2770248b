"""Cells mean the same in training, in `predict` and in the playground."""

import numpy as np
import pandas as pd
import pytest
from checks import json_lines, text_file, told

import nbtrain
from nbtrain import InputError
from nbtrain.data.findings import Findings
from nbtrain.data.sources import ReadHints, to_source
from nbtrain.engines.widedeep.data import profile
from nbtrain.engines.widedeep.data.cells import starter
from nbtrain.engines.widedeep.data.parts import aligned_chunks
from nbtrain.engines.widedeep.data.schema import Target
from nbtrain.engines.widedeep.data.signs import encode
from nbtrain.engines.widedeep.options import WideDeepOptions

CLICKS = np.arange(60) % 2
GENRES = [["folk", "jazz"], ["jazz", "soul"], ["folk"]] * 20
FRAME = pd.DataFrame(
    {
        "genres": GENRES,
        "taste": [[n / 7, 1 - n / 9] for n in range(60)],
        "when": pd.date_range("2024-03-13", periods=60, freq="7h"),
        "click": CLICKS,
    }
)


def check(data, **options):
    return nbtrain.widedeep(data, check=True, **options)


def schema_of(data, **given):
    options = WideDeepOptions(data=to_source(data), label="click", **given)
    table = profile.sample(options, 1000, Findings())
    return profile.build_schema(table, [Target("click", [0, 1])], options, Findings())


def signs(data, schema):
    return encode(next(aligned_chunks(to_source(data), schema, ReadHints(), labelled=False)), schema).signs.tolist()


@pytest.mark.parametrize("spell", ["|".join, "#".join, str, lambda items: str(np.array(items))])
def test_several_values_in_a_cell_are_a_list(spell):
    data = text_file("a.csv", pd.DataFrame({"genres": map(spell, GENRES), "click": CLICKS}).to_csv(index=False))
    assert check(data).examples[0] == "genres=[folk, jazz] → ⟦0⟧"
    schema = schema_of(data)
    assert signs(data, schema) == signs(FRAME, schema)


def test_vectors_and_dates_mean_the_same_as_text_and_in_a_file():
    schema = schema_of(FRAME)
    assert [slot.kind for slot in schema.slots] == ["category", "number", "number", "number", "category", "category"]
    expected = signs(FRAME, schema)
    assert signs(text_file("a.csv", FRAME.to_csv(index=False)), schema) == expected
    assert signs(FRAME.assign(when=FRAME["when"].dt.strftime("%d %B %Y %H:%M")), schema) == expected
    with pytest.raises(InputError, match="'03/04/2024' is no date, or could have the day or the month first"):
        signs(FRAME.assign(when="03/04/2024"), schema)


def test_dates_that_were_categories_in_training_match_as_dates():
    days = FRAME.assign(when=FRAME["when"].dt.normalize())
    schema = schema_of(data := text_file("a.csv", days.to_csv(index=False)), types={"when": "category"})
    assert signs(days, schema) == signs(data, schema)


def test_the_playground_starts_from_cells_that_it_can_read():
    schema = schema_of(FRAME)
    typed = {name: starter([slot for slot in schema.slots if slot.source == name]) for name in schema.inputs}
    same = typed | {"taste": [float(slot.usual) for slot in schema.slots[1:3]], "when": pd.Timestamp(typed["when"])}
    assert signs([typed], schema) == signs([same], schema)


def test_libsvm_values_get_buckets_from_their_own_spread():
    findings = check(
        text_file("a.libsvm", "".join(f"{int(n > 50)} 1:{0.9 + n / 500:.3f} {n % 3 + 2}:1\n" for n in range(100)))
    )
    assert findings.examples[0] == "features=[2]  features[1]=0.9 (bucket 1) → ⟦0⟧"


def test_a_label_is_not_guessed_from_a_trait():
    ratings = pd.DataFrame({"user_id": range(60), "rating": np.arange(60) % 5, "gender": ["M", "F"] * 30})
    with pytest.raises(
        InputError,
        match=r"Which column .* rating has more than two values, so add --task regress, or give it a threshold",
    ):
        check(ratings)
    with pytest.raises(InputError, match="Which column"):
        check(text_file("users.dat", "".join(f"{n}::{'MF'[n % 2]}::{n % 7}\n" for n in range(60))))


def test_marked_rows_have_no_label_and_unread_fields_are_listed():
    rows = [
        {"user": {"city": "ab"[n % 2]}, "seen": [{"id": n}], "click": n % 3 % 2, "answer": "accept"} for n in range(60)
    ]
    rows[0]["click"], rows[1]["answer"] = -1, "reject"
    findings = check(json_lines(rows))
    assert "dropped 2 rows with no label (index 0, 1)" in told(findings)
    assert (findings.examples[0], findings.unused) == ("user.city=a → ⟦0⟧", ["seen.id"])
