"""Marks and layouts of further labelling tools, through `--check`."""

import json
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
from checks import json_lines, text_file, told, without_helper_process  # noqa: F401
from helpers import easy

import nbtrain
from nbtrain import InputError


@pytest.fixture
def check(bert):
    return lambda data, **given: nbtrain.finetune(data, model=bert, check=True, **given)


@pytest.fixture
def chat(gpt2):
    def check(row):
        rows = [json.loads(json.dumps(row).replace("Q", f"Q{number}")) for number in range(12)]
        return nbtrain.rlhf(json_lines(rows), model=gpt2, check=True, stages="sft")

    return check


def trained(findings):
    return [
        text.replace("<|endoftext|>", "").strip() for text in re.findall("⟦(.*?)⟧", findings.examples[0], re.DOTALL)
    ]


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("status", "Validated", "Discarded"), ("label.status", ["submitted"], ["discarded"])]
)
def test_discarded_rows_are_left_out(check, name, good, bad):
    found = check(easy(rows=60).assign(**{name: [bad] * 20 + [good] * 40}), label="label")
    assert found.train_rows + found.eval_rows == 40
    assert f"whose {name} is discarded" in told(found) and not found.unused


def test_columns_that_may_be_marks_get_a_warning(check):
    found = check(
        easy(rows=60).assign(weight=[0.0] * 5 + [1.0] * 55, split=["train"] * 53 + ["test"] * 7), label="label"
    )
    assert "weight is 0 in 5 rows" in told(found) and "split marks 7 rows as test" in told(found)


def test_a_binary_prodigy_export_gives_the_line_that_reads_it(check):
    rows = easy(("accept", "reject"), rows=60).rename(columns={"label": "answer"}).assign(label="FOOD")
    with pytest.raises(InputError, match="--label answer --positive accept"):
        check(rows)
    assert check(rows, label="answer", positive="accept").train_rows > 40


def test_arrays_of_tags_that_pandas_wrote_to_csv(check):
    pd.DataFrame({"tokens": [np.array(["mira", "flew", "in"])] * 30, "tags": [np.array([1, 0, 0])] * 30}).to_csv(
        "t.csv", index=False
    )
    assert trained(check("t.csv", task="ner")) == ["1 0 0"]


def test_offsets_that_count_an_emoji_as_two(check):
    span = {"start": 5, "end": 9, "text": "mira", "label": "PER"}
    found = check(json_lines([{"text": f"😀😀 mira flew {n}", "spans": [span]} for n in range(30)]))
    assert trained(found) == ["O O B-PER O O"]


def test_the_outer_entities_of_two_columns_are_taken(check):
    found = check(text_file("t.conll", "1\tbayern\tB-ORG\tB-LOC\n2\tflew\tO\tO\n\n" * 30))
    assert trained(found) == ["B-ORG O"]


def test_a_workbooks_cover_sheet_and_escapes(check):
    book = openpyxl.Workbook()
    book.active.append(["Label each review on the next sheet."])
    table = book.create_sheet("Data")
    for row in [("text", "label"), *((f"cold_x000D_\nsoup {n}", "ab"[n % 2]) for n in range(30))]:
        table.append(row)
    book.save("two.xlsx")
    with pytest.raises(InputError, match="sheet_name='Data'"):
        check("two.xlsx")
    book.remove(book.active)
    book.save("one.xlsx")
    assert "cold\r\nsoup" in check("one.xlsx").examples[0]


def test_a_line_break_parts_words_and_two_target_languages_are_a_question():
    def file(language):
        unit = "<trans-unit><source>Hot<x id='1'/>The soup {0}</source><target>Soupe {1} {0}</target></trans-unit>"
        units = "".join(unit.format(number, language) for number in range(30))
        return f"<file source-language='en' target-language='{language}'><body>{units}</body></file>"

    path = text_file("two.xlf", f"<xliff version='1.2'>{file('fr')}{file('de')}</xliff>")
    with pytest.raises(InputError, match="--tgt"):
        nbtrain.nmt_compress(path, check=True)
    assert nbtrain.nmt_compress(path, tgt="fr", check=True).examples[0].startswith("en: Hot The soup 0 → fr:")


def turns(*contents, **marks):
    return [
        {"role": "assistant" if number % 2 else "user", "content": content} | (marks if number == 1 else {})
        for number, content in enumerate(contents)
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "User: Q broke.\nAssistant: Go away.\nRate the chat above.", "completion": "Right"},
        {"prompt": turns("Q", "Context", "More"), "completion": [{"role": "assistant", "content": "Right"}]},
        {"messages": turns("Q", "Wrong", "Again", "Right", training=False)},
        {"instruction": "Q", "output": ["Wrong", "Right"], "scores": [1, 5]},
        {"instruction": "Q", "output": ["Wrong", "Right"], "ranks": [2, 1]},
        {
            "contents": [
                {"role": "user", "parts": [{"text": "Q"}]},
                {"role": "model", "parts": [{"text": "Hm", "thought": True}, {"text": "Right"}]},
            ]
        },
    ],
)
def test_only_the_reply_is_learned(chat, row):
    found = chat(row)
    assert trained(found) == ["Right"]


def test_a_ranking_is_announced(chat):
    assert "Each list in output is read as several replies" in told(chat({"instruction": "Q", "output": ["A", "B"]}))


def test_a_class_number_beside_instructions_is_no_verdict(gpt2):
    rows = [{"instruction": f"Mood of {n}?", "output": ("bad", "good")[n % 2], "label": n % 2} for n in range(30)]
    found = nbtrain.rlhf(json_lines(rows), model=gpt2, check=True)
    assert found.train_rows + found.eval_rows == 30 and "add --label label" in told(found)
