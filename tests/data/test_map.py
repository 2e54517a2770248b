"""--map, the message that leads to it, and folders of files that differ."""

import json
from pathlib import Path

import pandas as pd
import pytest
from checks import json_lines, text_file, without_helper_process  # noqa: F401 - a fixture
from helpers import easy

import nbtrain
from nbtrain import InputError
from nbtrain.cli import main

ROWS = easy().reset_index(drop=True)
NESTED = [{"post": {"parts": [{"said": text}]}, "votes": [{"for": label}]} for text, label in ROWS.to_numpy()]


def flat(record):
    return {"text": record["post"]["parts"][0]["said"], "label": record["votes"][0]["for"]}


def test_an_unknown_layout_shows_its_first_record_and_a_function_that_works(bert):
    with pytest.raises(InputError, match="wants the fields text, label") as refused:
        nbtrain.finetune(json_lines(NESTED, "posts.jsonl"), check=True)
    assert str(NESTED[0]) in str(refused.value)
    Path("mine.py").write_text("def convert" + str(refused.value).partition("def convert")[2])
    assert main(["finetune", "posts.jsonl", "--map", "mine.py:convert", "--model", bert, "--check"]) == 0
    defined = {}
    exec(Path("mine.py").read_text(), defined)
    assert defined["convert"](NESTED[0]) == flat(NESTED[0])


@pytest.mark.parametrize("form", [pd.DataFrame, lambda records: json_lines(records, f"{len(records)}.jsonl")])
def test_it_turns_what_is_trained_evaluated_and_tested(form, bert, in_this_process):
    given = {"model": bert, "map": flat, "lr": 5e-3, "max_steps": 60, "keep_overlap": True}
    run = nbtrain.finetune(form(NESTED[:150]), eval=form(NESTED[150:180]), test=form(NESTED[180:]), **given)
    assert run.metrics["accuracy"] == run.metrics["test_accuracy"] == 1 and run.metrics["test_rows"] == 20
    assert run.evaluate(form(NESTED[:40]))["rows"] == 40
    assert run.predict(ROWS[:5])["prediction"].tolist() == ROWS["label"][:5].tolist()
    assert nbtrain.compare(run, run, data=form(NESTED[:40])).changed.empty
    assert nbtrain.compare(run, run, by="label").changed.empty


def test_a_record_may_become_several_rows_or_none_and_its_rows_stay_together(bert, in_this_process):
    def unfolded(record):
        if record["n"] < 95:
            return [{"text": f"{word} {record['n']}", "label": word} for word in record["words"].split()]
        return None

    pd.DataFrame({"n": range(100), "words": "soup rain"}).to_csv("both.csv", index=False)
    report = nbtrain.finetune("both.csv", map=unfolded, model=bert, check=True)
    assert "both.csv: --map made 190 rows of 100 records, and left 5 out." in report.notes
    held = nbtrain.finetune("both.csv", map=unfolded, model=bert, max_steps=1).predictions
    assert set(held.index.value_counts()) == {2} and held["text"].str.split().str[1].astype(int).eq(held.index).all()


def test_a_log_of_impressions_is_streamed_through_it():
    def impressions(record):
        shown = (item.split("-") for item in record["3"].split())
        return [{"user": record["0"], "seen": record["2"], "news": news, "label": int(click)} for news, click in shown]

    lines = [f"U{row % 9}\t{row}\t{'N1 N2 N3' * (row % 2)}\tN{row % 7}-1 N{7 + row % 5}-0" for row in range(300)]
    given = {"map": impressions, "header": False, "max_steps": 150, "lr": 1e-2}
    run = nbtrain.widedeep(text_file("behaviors.tsv", "\n".join(lines)), **given)
    assert run.metrics["auc"] > 0.95
    assert run.evaluate("behaviors.tsv")["rows"] == 600


def test_whole_lines_reach_it_and_other_engines_take_it(gpt2):
    text_file(
        "odd.csv", "\n".join(f"what is {row}, plus one? => it is {row + 1}" + ", yes" * (row % 3) for row in range(30))
    )

    def parted(*names):
        return lambda record: dict(zip(names, record["text"].split(" => "), strict=True))

    assert nbtrain.rlhf("odd.csv", sep="none", map=parted("prompt", "chosen"), model=gpt2, check=True).train_rows == 27
    translated = nbtrain.nmt_compress("odd.csv", sep="none", map=parted("target", "source"), check=True)
    assert translated.examples[0] == "source: it is 1 → target: ⟦what is 0, plus one?⟧"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda record: record["nope"], r"line \d+, raised KeyError: 'nope'. It was given row 0 of the list: {'post'"),
        (lambda record: "text", "returns a dict, a list of dicts or None, and for row 0"),
        (lambda record: None, "returned nothing for all 200 records"),
        (lambda record: {"a": 1, "b": 2}, "as --map returns it"),
    ],
)
def test_a_function_that_fails_is_told_where(function, message):
    with pytest.raises(InputError, match=message):
        nbtrain.finetune(NESTED, map=function, check=True)


def test_of_a_folder_the_files_that_the_flags_describe_are_read(bert):
    Path("shop").mkdir()
    ROWS[:100].to_csv("shop/june.csv", index=False)
    ROWS[100:].rename(columns=str.title).to_csv("shop/july.csv", index=False)
    text_file("shop/prices.csv", "item,price\nsoup,3\n")
    text_file("shop/notes.docx", "")
    with pytest.raises(InputError, match=r"prices\.csv has the columns item, price"):
        nbtrain.finetune("shop", check=True)
    report = nbtrain.finetune("shop", label="label", model=bert, check=True)
    assert report.train_rows + report.eval_rows == 200
    assert "left out prices.csv" in " ".join(report.notes) and "left out notes.docx" in " ".join(report.notes)
    with pytest.raises(InputError, match=r"only the start of a name\. Give one of these in full: june\.csv"):
        nbtrain.finetune("shop/june")


def test_a_line_that_is_now_refused_still_finds_its_finished_run(bert, in_this_process, monkeypatch):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS.to_dict("records"))))
    run = nbtrain.finetune("rows.jsonl", model=bert, max_steps=1)

    def refuse(*arguments, **keywords):
        raise InputError("A stricter check.")

    monkeypatch.setattr("nbtrain.engines.finetune.engine.infer", refuse)
    assert nbtrain.finetune("rows.jsonl", model=bert, max_steps=1).path == run.path
    with pytest.raises(InputError, match="stricter"):
        nbtrain.finetune("rows.jsonl", model=bert, max_steps=2)
