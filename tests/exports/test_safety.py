"""An export writes over nothing that is needed or is the user's, and holds no value of the data and no path."""

import json
import os
import shutil
import sys
from pathlib import Path

import families
import numpy as np
import pandas as pd
import pytest
import vision_models
from exported import QUICK, assert_agrees, predict_of_card
from helpers import PROJECT, easy
from in_process import finished_run
from stand_in_hub import stand_in_hub

import nbtrain
from nbtrain import InputError
from nbtrain.cli import main
from nbtrain.data import samples

PLANTED = "zq7planted"


def trained(data=None, engine="finetune", **options):
    return finished_run("nbtrain_runs", engine, easy() if data is None else data, **QUICK | options)


@pytest.fixture(autouse=True)
def own_runs(monkeypatch):
    monkeypatch.setenv("NBTRAIN_DIR", "nbtrain_runs")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("nbtrain_runs/.state").absolute()))


def test_a_base_is_never_written_over_but_run_all_may_export_it_again(bert):
    first = trained(model=bert)
    first.export("m", check=False)
    before, written = Path("m/model.safetensors").read_bytes(), Path("m/model.safetensors").stat().st_mtime_ns
    run = trained(model="m", lora=4)
    answers = run.predict(["the soup"])
    with pytest.raises(InputError, match="which this model was made from"):
        run.export("m")
    with pytest.raises(InputError, match=f"which the run {run.name} in .* needs"):
        trained(model=bert, seed=1).export("m", check=False)
    with pytest.raises(InputError, match="made from"):
        nbtrain.open_model(run.export("adapter", format="adapter", check=False)).export("m")
    first.export("m", check=False)
    assert (Path("m/model.safetensors").read_bytes(), Path("m/model.safetensors").stat().st_mtime_ns) == (
        before,
        written,
    )
    assert run.predict(["the soup"]).equals(answers)


def test_predictions_are_not_written_over_a_runs_data(bert, capsys):
    easy().to_csv("rows.csv", index=False)
    run, before = trained("rows.csv", model=bert), Path("rows.csv").read_text()
    assert main(["predict", run.name, "rows.csv", "--out", "rows.csv"]) == 2 and "needs" in capsys.readouterr().err
    assert Path("rows.csv").read_text() == before


@pytest.mark.parametrize("has_digests", [True, False])
def test_a_file_that_the_user_has_changed_is_theirs(run_of, has_digests):
    folder = run_of("classify").export("out", check=False)
    if not has_digests:
        (folder / ".nbtrain-files").write_text("\n".join(path.name for path in folder.glob("[!.]*")))
    time_passes = (folder / ".nbtrain-files").stat().st_mtime + 1
    (folder / "README.md").write_text("Mine.")
    os.utime(folder / "README.md", (time_passes, time_passes))
    for _ in range(2):
        run_of("classify").export("out", check=False)
        assert (folder / "README.md").read_text() == "Mine." and "## Use it" in (folder / "nbtrain-card.md").read_text()

    edited = json.dumps(json.loads((folder / "config.json").read_text()) | {"note": "mine"})
    (folder / "config.json").write_text(edited)
    run_of("classify").export("out", check=False)
    with pytest.raises(InputError, match=r"overwrite config\.json .* which you have added or changed"):
        run_of("ner").export("out", check=False)
    assert (folder / "config.json").read_text() == edited


def test_a_readme_on_the_hub_that_a_person_wrote_or_edited_stays(run_of, monkeypatch, tmp_path):
    run = run_of("classify")
    with stand_in_hub(monkeypatch, tmp_path) as repos:
        repos["me/written"] = {"private": True, "files": {"README.md": b"Mine."}}
        run.push_to_hub("me/written", check=False)
        assert repos["me/written"]["files"]["README.md"] == b"Mine."
        assert b"## Use it" in repos["me/written"]["files"]["nbtrain-card.md"]

        run.push_to_hub("me/new", check=False)
        files = repos["me/new"]["files"]
        run.push_to_hub("me/new", check_rows=3)
        assert b"3 of 3 answers" in files["README.md"] and "nbtrain-card.md" not in files
        files["README.md"] += b"Mine."
        run.push_to_hub("me/new", check=False)
        assert files["README.md"].endswith(b"Mine.") and "nbtrain-card.md" in files


def assert_private(folder, tmp_path):
    secrets = [PLANTED, str(tmp_path.parent), str(PROJECT), sys.prefix]
    for path in (path for path in Path(folder).rglob("*") if path.is_file()):
        assert not [secret for secret in secrets if secret.encode() in path.read_bytes()], path


def clicks():
    random = np.random.default_rng(0)
    rows = {"email": random.choice([f"{PLANTED}@example.com"] * 5 + ["b@example.com"], 400)}
    rows |= {"day": random.choice(["25/03/1987", "26/03/1987"], 400), "clicked": random.integers(2, size=400)}
    return pd.DataFrame(rows)


@pytest.mark.wide
def test_a_click_model_keeps_the_form_of_its_values_and_none_of_them(tmp_path):
    run = finished_run("nbtrain_runs", "widedeep", clicks(), max_steps=5)
    as_dates = clicks()[:4].assign(day=lambda rows: pd.to_datetime(rows["day"], dayfirst=True))
    for format in ("trainable", "savedmodel"):
        assert_private(folder := run.export(format, format=format, check=False), tmp_path)
        assert "1987" not in (folder / "nbtrain.json").read_text()
    assert nbtrain.open_model("trainable").predict(as_dates).equals(run.predict(clicks()[:4]))


def test_a_stored_model_loses_its_examples_when_it_is_exported(released_runs, tmp_path):
    run = released_runs("translate")
    stored = json.loads(next(run.path.glob("stages/base/models/base/nbtrain.json")).read_text())["example"]
    for format in ("transformers", "compact", "ctranslate2"):
        assert_private(folder := run.export(format, format=format, check=False), tmp_path)
        assert stored and stored not in (folder / "nbtrain.json").read_text()


@pytest.mark.matrix("chat-gguf")
@pytest.mark.parametrize(
    ("kind", "format"), [("classify", None), ("classify", "onnx"), ("chat", None), ("chat", "gguf"), ("embed", None)]
)
def test_no_export_names_a_path(run_of, kind, format, tmp_path):
    assert_private(run_of(kind).export("out", format=format, check=False), tmp_path)


@pytest.mark.matrix("caption")
@pytest.mark.parametrize("engine", ["caption", "a captioner of our own", "nmt_compress"])
def test_nor_does_one_of_the_other_engines(engine, resnet, tmp_path):
    few = {"max_steps": 1, "limit": 20}
    if engine == "nmt_compress":
        run = finished_run(
            "nbtrain_runs", engine, samples.make("phrases")[:60], max_steps=1, compress="none", num_beams=1
        )
    elif engine == "caption":
        model = vision_models.saved(vision_models.smolvlm, tmp_path / "start")
        run = finished_run("nbtrain_runs", engine, "sample:scenes", model=model, max_length=4, **few)
    else:
        run = finished_run("nbtrain_runs", "caption", "sample:scenes", encoder=resnet, image_size=64, **few)
    assert_private(run.export("out", check=False), tmp_path)


@pytest.mark.wide
def test_an_adapter_names_its_base_from_where_it_lies_or_takes_it_along(tmp_path):
    run = trained(model=families.build("xlm-roberta", "project/models/start"), lora=2)
    assert_private(run.export("project/out/adapter", format="adapter"), tmp_path)
    assert_agrees("project/out/adapter", "peft")
    expected = run.predict(["the soup"])["score"][0]
    assert predict_of_card("project/out/adapter")(["the soup"]) == run.predict(["the soup"])["prediction"].tolist()

    whole = trained(model="project/models/start")
    later = trained(model=whole.path / "stages/train/models/model", lora=2)
    assert_private(later.export("over-a-run", format="adapter"), tmp_path)
    assert_agrees("over-a-run", "peft")
    answers = later.predict(["the soup"])["score"][0]
    shutil.rmtree("nbtrain_runs")
    Path("project").rename("moved")
    for folder, score in (("moved/out/adapter", expected), ("over-a-run", answers)):
        assert nbtrain.open_model(folder).predict(["the soup"])["score"][0] == pytest.approx(score)
