"""Predicting, evaluating, exporting and repeating a run without a notebook."""

import csv
import json
import os
from pathlib import Path

import pandas as pd
import pytest
from exported import QUICK, record_of
from folders import write
from helpers import easy
from in_process import finished_run

import nbtrain
from nbtrain import InputError, cli
from nbtrain.api.functions import all_options
from nbtrain.core.flags import with_config
from nbtrain.core.options import convert_given
from nbtrain.data.writing import write_table
from nbtrain.engines.registry import get_engine
from nbtrain.export import exporter
from nbtrain.kernels_support.execution import launch
from nbtrain.magics import commands
from nbtrain.magics.line import split_line


def shell(*words):
    return cli.main(list(map(str, words)))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_predict_goes_chunk_by_chunk_and_keeps_columns_as_they_are(suffix, run_of, monkeypatch):
    monkeypatch.setattr(exporter, "CHUNK_ROWS", 7)
    run, rows = run_of("classify"), easy(rows=20).assign(code=[f"00{n}" for n in range(20)], score="theirs")
    rows.iloc[:7, 0] = ""
    rows.to_csv("rows.csv", index=False)
    assert shell("predict", run.path, "rows.csv", "--out", f"out.{suffix}", "--keep", "code,score") == 0
    out = {
        "parquet": lambda: pd.read_parquet("out.parquet"),
        "jsonl": lambda: pd.read_json("out.jsonl", lines=True, dtype=False),
        "csv": lambda: pd.read_csv("out.csv", dtype={"code": str}),
    }[suffix]()
    expected = run.predict("rows.csv")
    assert list(out.columns[:3]) == ["code", "input_score", "prediction"] and out["code"].tolist() == list(rows["code"])
    assert out["score"].tolist() == pytest.approx(expected["score"].tolist(), nan_ok=True, abs=1e-6)
    assert out["prediction"][:7].isna().all()
    assert [str(label).lstrip("'") for label in out["prediction"][7:]] == list(map(str, expected["prediction"][7:]))


def test_a_single_column_keeps_its_missing_rows_and_its_spaces(run_of):
    Path("rows.csv").write_text('text\nthe soup, then\n""\nthe rain\n\nthe fog\nthe bread\n')
    assert shell("predict", run_of("classify").path, "rows.csv", "--out", "out.parquet", "--keep", "text") == 0
    out = pd.read_parquet("out.parquet")
    assert out["text"].tolist() == ["the soup, then", "", "the rain", "the fog", "the bread"]
    assert out["prediction"].isna().tolist() == [False, True, False, False, False]
    kept = run_of("classify").predict(pd.DataFrame({"text": ["the soup"], "score": [7]}), keep=True)
    assert kept["input_score"].item() == 7 > kept["score"].item()


def test_text_stays_text_in_a_spreadsheet():
    texts = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", "  =1", "＝1", "a;=1", "-3.5", '北京\n"x"']
    [note] = write_table([pd.DataFrame({"=name": texts, "number": -1.5})], Path("out.csv").absolute())
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf") and '"a;=1",-1.5' in Path("out.csv").read_text()
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = [row[0] for row in csv.reader(file)]
    assert cells == [f"'{text}" for text in ("=name", *texts[:7])] + texts[7:] and note.startswith("8 cells")


def test_a_later_chunk_may_bring_a_type_or_a_column():
    span = {"label": "x", "start": 1}
    chunks = [
        pd.DataFrame({"spans": [[]], "id": [1]}),
        pd.DataFrame({"spans": [[span]], "id": ["b"], "error": ["bad"]}),
    ]
    assert "id holds values of several types" in write_table(chunks, Path("out.parquet").absolute())[0]
    out = pd.read_parquet("out.parquet")
    assert (out["spans"][1].tolist(), out["id"].tolist(), out["error"][1]) == ([span], ["1", "b"], "bad")


def test_a_mistake_is_told_and_leaves_the_earlier_file(run_of, monkeypatch, capsys):
    monkeypatch.setattr(exporter, "CHUNK_ROWS", 2)
    run = run_of("classify")
    write("rows.jsonl", '{"text": "the soup"}\n' * 5 + '{"text": {"a": "b"}}\n')
    write("out.csv", "earlier")
    for words, hint in (
        (["rows.jsonl", "--out", "out.csv"], "Row 5"),
        (["rows.jsonl", "--out", "out.csv", "--keep", "txet"], "Did you mean text"),
        (["rows.jsonl", "--out", "rows.jsonl"], "the input itself"),
        (["rows.jsonl", "--out", "out.xlsx"], ".parquet, .jsonl or .csv"),
        (["rows", "--out", "out.csv"], "Give one of these in full: rows.jsonl"),
        (["rows.jsonl"], "--out FILE"),
    ):
        assert shell("predict", run.path, *words) == 2 and hint in capsys.readouterr().err
    assert Path("out.csv").read_text() == "earlier" and not list(Path().glob(".*partial"))


def test_export_and_evaluate_take_a_run_by_name_or_an_export(run_of, monkeypatch, capsys):
    run = run_of("classify")
    monkeypatch.setenv("NBTRAIN_DIR", str(run.path.parent))
    easy(("=food", 7), 30).to_csv("rows.csv", index=False, sep="|")
    write("export.yaml", "dtype: bfloat16\ncheck-rows: 4\n")
    assert shell("export", run.name, "out", "--config", "export.yaml") == 0
    assert (record_of("out")["dtype"], record_of("out")["checks"][0]["rows"]) == ("bfloat16", 4)
    assert shell("export", "out", "--out", "again", "--no-check") == 0
    capsys.readouterr()
    for model in (run.name, f"run:{run.name}/model", "again"):
        assert shell("evaluate", model, "rows.csv", "--sep", "|") == 0
        assert json.loads(capsys.readouterr().out).items() >= {"accuracy": 1, "rows": 30}.items()
    assert shell("evaluate", run.name[:-1], "rows.csv") == 2 and "Did you mean" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("case", "name", "text"),
    [
        ("dpo", "rows.jsonl", '{"prompt": "How?"}\n{"prompt": "Why?"}\n'),
        ("translate", "rows.txt", "The dog sees the cat.\n\nThe cat.\n"),
        ("widedeep", "clicks.csv", None),
        ("caption", "images/0.png", None),
    ],
)
def test_every_engine_predicts_into_a_file(case, name, text, released_runs):
    run = released_runs(case)
    data = write(name, text) if text else run.path.parents[2] / name
    assert shell("predict", run.path, data, "--out", "out.parquet") == 0
    assert pd.read_parquet("out.parquet")["prediction"].tolist() == run.predict(data)["prediction"].tolist()


def test_a_config_means_what_its_flags_would():
    options = all_options(get_engine("finetune"))
    write(
        "a.yaml",
        "label: no\npositive: 1.10\nlr: 1e-3\nbatch-size: 4\ntext: [a, b]\nlimit:\ntrainer_arg: {adam_epsilon: 1e-6}\n",
    )
    read = convert_given(options, with_config(options, {"config": "a.yaml", "per_device_train_batch_size": 2}))
    assert read.pop("trainer_arg") == {"adam_epsilon": 1e-6}
    assert read == {"label": "no", "positive": "1.10", "lr": 1e-3, "text": ["a", "b"], "batch_size": 2}
    for text, hint in {
        "lr: 1\nepohcs: 2": "line 2: There is no option epohcs. Did you mean epochs",
        "lr: 1\nlearning_rate: 2": "line 2: learning_rate is given twice",
        "\nlr: fast": "line 2: --lr takes a number",
        "label: a: b": "line 1: mapping values",
        "label: !!python/name:os.getcwd ''": "means nothing here",
        "- lr": "a flag on each line",
    }.items():
        with pytest.raises(InputError, match=hint):
            nbtrain.finetune(easy(), config=write("bad.yaml", text))
    with pytest.raises(InputError, match="cannot be read"):
        nbtrain.finetune(config="none.yaml")


def test_a_runs_line_and_file_lead_back_to_it(bert, capsys):
    name = 'it\'s "x" {y} $z'
    easy().rename(columns={"label": name}).to_csv("my rows.csv", index=False)
    given = {"model": bert, "label": name, "trainer_arg": {"adam_beta1": 0.8}, "header": True, "name": "first"}
    run = finished_run("nbtrain_runs", "finetune", "my rows.csv", **QUICK | given)
    magic, _, words = run.line.partition(" ")
    assert magic == "%finetune" and commands.train("finetune", split_line(words, {}), {}, {}).path == run.path
    assert nbtrain.finetune(config=run.save_config("run.yaml")).path == run.path
    capsys.readouterr()
    assert shell("config", "first") == 0 and capsys.readouterr().out == Path("run.yaml").read_text()
    assert shell("finetune", "--config", "run.yaml") == 0 and "already trained this" in capsys.readouterr().err


def test_a_file_names_the_runs_copy_of_a_frame_and_asks_for_its_function(gpt2, monkeypatch):
    def brevity(prompts, replies):
        return [-len(reply) for reply in replies]

    monkeypatch.setattr(launch, "_start", lambda folder, lock: (folder.write_state("done"), os.close(lock)))
    run = nbtrain.rlhf(easy()[["text"]].set_axis(["prompt"], axis=1), model=gpt2, reward=brevity, stages="ppo")
    assert "--reward brevity --stages ppo" in run.line
    with pytest.raises(InputError, match="cannot hold the function brevity"):
        nbtrain.rlhf(config=run.save_config("run.yaml"))
    again = nbtrain.rlhf(config="run.yaml", reward=brevity)
    assert again.options["data"] == str(run.path / "inputs/data.parquet") and again.options["reward"] == "brevity"
