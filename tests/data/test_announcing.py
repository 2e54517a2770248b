"""What a launch, an evaluation and the command line say about the data."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from checks import text_file
from folders import bare_run
from helpers import easy
from in_process import finetune

import nbtrain
from nbtrain.api.notices import launch_notes, with_caveats_told
from nbtrain.data.findings import Findings
from nbtrain.data.sources import to_source
from nbtrain.kernels_support.store.fingerprints import stamp_files
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.widgets.view_model import RunView


@pytest.mark.wide
def test_a_launch_names_unused_fields_and_a_guessed_encoding(bert, capsys, monkeypatch):
    monkeypatch.setattr("nbtrain.kernels_support.execution.launch._start", lambda folder, lock: os.close(lock))
    Path("a.csv").write_bytes(easy().assign(city="São João").to_csv(index=False).encode("cp1252"))
    run = nbtrain.finetune("a.csv", model=bert)
    said = capsys.readouterr().err
    assert "Nothing reads this field: city." in said
    assert "as Windows-1252, which gives 'ão João" in said
    assert RunView(RunFolder(run.path)).section("data")["notes"] == ["Nothing reads this field: city."]


def test_evaluate_counts_labels_that_the_model_never_saw(bert, capsys):
    predictor = finetune(easy(rows=40), model=bert, max_steps=1).predictor()
    metrics = predictor.evaluate(to_source(easy(rows=4).assign(label=["food", "sport", "sport", "weather"])))
    assert with_caveats_told(metrics)["unseen_label_rows"] == 2
    assert "never saw the labels of 2 rows of 4" in capsys.readouterr().err


def test_a_check_ends_quietly_when_its_reader_has_gone():
    data = text_file("a.tsv", "en\tde\n" + "".join(f"Train {n}\tZug {n}\n" for n in range(9)))
    command = [sys.executable, "-m", "nbtrain", "nmt_compress", data, "--check"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)


@pytest.mark.parametrize(
    ("data", "key", "seed", "warns"),
    [("a.csv", "1", 0, False), ("a.csv", "1", 5, True), ("a.csv", "grown", 0, True), ("b.csv", "2", 5, False)],
)
def test_a_launch_warns_when_the_run_before_it_may_have_trained_on_its_evaluation_rows(data, key, seed, warns):
    first, second = bare_run("first", data="a.csv", seed=0), bare_run("second", data=data, seed=seed)
    easy().to_csv("a.csv", index=False)
    easy().assign(text=lambda rows: rows["text"] + " today").to_csv("b.csv", index=False)
    for run, key_of_run, others in ((first, "1", {}), (second, key, {"model": {"run": str(first.path)}})):
        files = stamp_files([Path(run.record()["options"]["data"]).absolute()], run.path.parent)
        run.update_record(inputs={"data": {"key": key_of_run, "files": files}, **others})
    assert ("first trained on another split" in " ".join(launch_notes(second, Findings()))) == warns
