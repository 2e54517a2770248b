"""What comes from another machine is data."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from folders import bare_run, write

import nbtrain
from nbtrain.kernels_support.execution.remote import copies
from nbtrain.kernels_support.execution.remote.downloads import Downloads
from nbtrain.kernels_support.serving.plain_values import decoded, encoded
from nbtrain.kernels_support.store import signatures


class Offering:
    """A connection whose other end has these files."""

    round_trip = 0

    def __init__(self, files):
        self.files = files
        self.news = {"changed": {name: [len(files[name]), 0, n] for n, name in enumerate(files)}, "gone": []}

    def tell(self, action, run, ranges):
        self.chunks = [self.files[name][offset : offset + length] for name, _, offset, length in ranges]

    def answer(self):
        return {"result": list(map(len, self.chunks))}, b"".join(self.chunks)


def test_only_a_runs_own_results_are_written_and_none_is_trusted():
    folder = bare_run("far")
    before = {path: path.read_bytes() for path in Path().absolute().rglob("*") if path.is_file()}
    unwanted = (
        *("../out.txt", str(Path("out.txt").absolute()), "run.json", "remote.json", "inputs/metric.pickle"),
        *(
            "stages/../run.json",
            "stages/train/../../stop",
            "stages/other/a",
            "stages/train/.hidden",
            "logs/../../a.log",
        ),
        *("stages/train/OPENED-0.json", "logs/0-mirror.log", "decisions.jsonl"),
    )
    wanted = {
        "events.jsonl": b"{}\n",
        "stages/train/models/model/code.py": b"print(1)",
        "stages/train/resolved.json": b'{"lr": 1, "trust_remote_code": true, "on": "elsewhere"}',
    }
    there = Offering(dict.fromkeys(unwanted, b"x") | wanted)
    assert Downloads(folder).fetch_some(there, "", there.news, True)[0] == 0
    files = {path for path in Path().absolute().rglob("*") if path.is_file() and ".remote" not in path.parts}
    assert files - before.keys() == {folder.path / name for name in wanted}
    assert all(path.read_bytes() == content for path, content in before.items())
    assert folder.resolved("train") == {"lr": 1}
    with pytest.raises(nbtrain.InputError, match="you have not trusted"):
        signatures.require_for_model(folder, folder.stage("train") / "models/model")


def test_a_stage_appears_only_once_all_of_it_has_come():
    folder = bare_run("far")
    there = Offering({"stages/train/done.json": b"{}", "stages/train/models/model/weights": bytes(3 << 20)})
    assert Downloads(folder).fetch_some(there, "", there.news, False)[0] and not folder.stage("train").exists()
    again = Downloads(folder)
    while again.fetch_some(there, "", there.news, False)[0]:
        assert not folder.stage("train").exists()
    assert folder.result("train") == {} and (folder.stage("train") / "models/model/weights").stat().st_size == 3 << 20


def test_a_run_from_elsewhere_connects_nowhere(monkeypatch):
    monkeypatch.setenv("NBTRAIN_SSH", "touch connected --")
    folder = bare_run("theirs", status="running", on="their-box")
    write(folder.path / "remote.json", json.dumps({"host": "their-box", "ticket": "1", "hosts": ["their-box"]}))
    with pytest.raises(nbtrain.InputError, match="you have not trusted"):
        nbtrain.open_run("theirs").wait()
    [left] = copies.remove_everywhere(folder)
    assert "their-box is left" in left and not folder.exists() and not Path("connected").exists()


def test_answers_travel_as_plain_values():
    frame = pd.DataFrame(
        {
            "label": [1, "a"],
            "vector": list(np.eye(2, dtype="float32")),
            "spans": [[{"start": 1}], []],
            "p": [0.5, None],
        },
        index=pd.Index(["x", "y"], name="id"),
    ).assign(when=pd.Timestamp("2024-01-02"), kind=pd.Series(["u", "v"], ["x", "y"], dtype="str"))
    frame.attrs["calibrated"] = True
    back = decoded(json.loads(json.dumps(encoded({1: (frame, b"\0")}))))
    pd.testing.assert_frame_equal(back[1][0], frame)
    assert back[1][0].attrs == frame.attrs and back[1][1] == b"\0" and back[1][0]["vector"]["x"].dtype == "float32"
    with pytest.raises(TypeError):
        encoded(object())
