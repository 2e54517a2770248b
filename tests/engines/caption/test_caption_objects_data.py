"""Captions that come inside objects, as `--check` shows them."""

import json

import pytest
from checks import json_lines, text_file, told
from PIL import Image

import nbtrain
from nbtrain import InputError

NAMES = [f"{number}.png" for number in range(6)]
TEXT = "A red kite."


@pytest.fixture(autouse=True)
def images(workspace):
    for name in NAMES:
        Image.new("RGB", (8, 8)).save(name)


def check(data, **options):
    return nbtrain.caption(data, check=True, vocab_threshold=1, **options)


def table(**cells):
    return json_lines({"image": name, **cells} for name in NAMES)


FILES = {
    "tags": lambda: text_file("a.json", json.dumps({name: {"caption": TEXT, "tags": "sky"} for name in NAMES})),
    "sentences.sentid": lambda: table(sentences=[{"raw": TEXT, "sentid": 1}]),
    "source": lambda: table(
        source="web", conversations=[{"from": "human", "value": "<image> What is it?"}, {"from": "gpt", "value": TEXT}]
    ),
}


@pytest.mark.parametrize("unused", FILES)
def test_the_caption_is_taken_from_its_object(unused):
    findings = check(FILES[unused]())
    assert findings.examples[0].endswith(".png → ⟦a red kite <end>⟧")
    assert (findings.train_rows, findings.unused) == (5, [unused])


def test_an_unknown_object_is_a_question():
    with pytest.raises(InputError, match=r"as in --text caption\.en"):
        check(table(caption={"en": TEXT, "de": "Ein Drachen."}))
    assert check("data.jsonl", text="caption.de").examples[0].endswith("⟦ein drachen <end>⟧")


def test_marked_rows_are_left_out():
    rows = [{"image": name, "caption": TEXT, "answer": "accept"} for name in NAMES]
    rows[0]["caption"], rows[1]["answer"] = "#REF!", "reject"
    findings = check(json_lines(rows))
    assert findings.train_rows + findings.eval_rows == 4
    assert "spreadsheet error #REF!" in told(findings)
    assert "reject or ignore" in told(findings)
