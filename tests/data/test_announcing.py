"""What a launch, an evaluation and the command line say about the data."""

import os
import subprocess
import sys
from pathlib import Path

from checks import text_file
from helpers import easy, finetune

import nbtrain
from nbtrain.api.announcing import with_unseen_labels_told
from nbtrain.data.sources import to_source
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.widgets.view_model import RunView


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
    assert with_unseen_labels_told(metrics)["unseen_label_rows"] == 2
    assert "never saw the labels of 2 rows of 4" in capsys.readouterr().err


def test_a_check_ends_quietly_when_its_reader_has_gone():
    data = text_file("a.tsv", "en\tde\n" + "".join(f"Train {n}\tZug {n}\n" for n in range(9)))
    command = [sys.executable, "-m", "nbtrain", "nmt_compress", data, "--check"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)
