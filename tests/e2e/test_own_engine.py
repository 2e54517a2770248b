"""The engine of examples/own_engine.py, as a user has it: in a file of their own, with real workers."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import own_engine
import pandas as pd
import pytest
from helpers import PROJECT
from lab import evaluate, notebook_page

import nbtrain
from nbtrain.engines.table.engine import TableEngine


def rings(rows=600):
    """No linear model tells the inner points from the outer ones."""
    x, y = np.random.default_rng(0).normal(size=(2, rows))
    return pd.DataFrame({"x": x, "y": y, "ring": np.where(np.hypot(x, y) > 1.2, "outer", "inner")})


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.wide
@pytest.mark.browser
def test_it_has_a_magic_and_a_panel_and_its_runs_outlive_its_file():
    shutil.copy(PROJECT / "examples/own_engine.py", "mine.py")
    rings()[:500].to_csv("rings.csv", index=False)
    rings()[500:].to_csv("new.csv", index=False)
    line = "run = %tabular rings.csv --label ring --width 32 --test new.csv --name rings"
    with notebook_page("import mine", line) as page:
        page.get_by_text("always guessing the commonest label gives").first.wait_for()
        assert float(evaluate(page, "run.metrics['test_accuracy']")) > 0.9
        assert evaluate(page, "run.load()[0].out_features") == "32"
    Path("mine.py").unlink()
    python("-m", "nbtrain", "predict", "rings", "new.csv", "--out", "answers.csv")
    assert (pd.read_csv("answers.csv")["prediction"] == rings()["ring"][500:].to_numpy()).mean() > 0.9


def test_a_line_finds_its_run_until_the_engine_is_edited():
    source = (PROJECT / "examples/own_engine.py").read_text()
    rings(100).to_csv("rings.csv", index=False)
    code = "import mine, nbtrain; print(nbtrain.tabular('rings.csv', label='ring', max_steps=2).stop().name)"
    names = []
    for text in (source, f"# A comment moves every line.\n{source}", source.replace("Dropout(0.1)", "Dropout(0.25)")):
        Path("mine.py").write_text(text)
        names.append(python("-B", "-c", code))
    assert names[0] == names[1] != names[2]


def test_an_engine_that_could_not_run_is_refused():
    class Empty(TableEngine):
        name = "empty"

    class Taken(own_engine.Tabular):
        name = "finetune"

    with pytest.raises(nbtrain.InputError, match=r"Empty lacks build, describe, .*summary, measures"):
        nbtrain.register_engine(Empty)
    with pytest.raises(nbtrain.InputError, match="cannot be named 'finetune'"):
        nbtrain.register_engine(Taken)
    with pytest.raises(nbtrain.InputError, match=r"Which column .* is the label\? Say so with --label"):
        nbtrain.tabular(rings().rename(columns={"y": "z"}))
    with pytest.raises(nbtrain.InputError, match="Every row has the same ring"):
        nbtrain.tabular(rings().assign(ring="inner"), label="ring")
