"""The runtimes that exports are tried in, and what is checked of an export."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PROJECT, need

RUNTIMES, VERSION_4 = PROJECT / ".venv/runtimes", PROJECT / ".venv/transformers-4"
QUICK = {"max_steps": 8, "eval_every": 99, "precision": "fp32", "lr": 3e-3, "batch_size": 8}


def put_on_path(monkeypatch, *programs):
    """These runtimes and no others."""
    places = os.pathsep.join([*map(str, RUNTIMES.glob("*/bin")), os.environ["PATH"]])
    found = {name: shutil.which(name, path=places) for name in programs}
    need(all(found.values()), f"{' and '.join(programs)} must be installed; run make runtimes")
    shutil.rmtree("runtimes", ignore_errors=True)
    Path("runtimes").mkdir()
    for name, path in found.items():
        Path("runtimes", name).symlink_to(path)
    monkeypatch.setenv("PATH", str(Path("runtimes").absolute()))


def record_of(folder):
    return json.loads(Path(folder, "nbtrain-export.json").read_text())


def assert_agrees(folder, *runtimes):
    """Its own check ran in these runtimes, and found every answer to be the run's."""
    checks = record_of(folder)["checks"]
    assert [check.get("runtime") for check in checks] == list(runtimes), checks
    for check in checks:
        assert check.get("same") == check.get("rows", -1) > 0 and check.get("overlong_same", True), checks
        assert check.get("export", 0) == pytest.approx(check.get("run", 0), rel=0.01), checks
    return checks[0]


def code_in_card(folder):
    return re.search(r"```python\n(.*?)\n```", Path(folder, "README.md").read_text(), re.DOTALL)[1]


def predict_of_card(folder):
    names = {}
    exec(code_in_card(folder), names)
    return names["predict"]


def answers_alone(folder, inputs, *, without):
    """What the card's code gives in a new process, which cannot import nbtrain or the other modules."""
    script = f"import json, sys\nsys.modules.update(dict.fromkeys({('nbtrain', *without)!r}))\n{code_in_card(folder)}\n"
    script += "print(json.dumps(predict(json.load(sys.stdin)), default=lambda array: array.tolist()))"
    done = subprocess.run([sys.executable, "-c", script], input=json.dumps(inputs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
