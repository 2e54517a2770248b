"""The routes, on a real server under a base URL."""

import json
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from helpers import last_step, until
from lab import jupyterlab

import nbtrain


def ask(server, method, path, token=None):
    headers = {"Authorization": f"token {server.token if token is None else token}"} if token != "" else {}
    request = urllib.request.Request(f"{server.url}nbtrain/api/{path}", method=method, headers=headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()


@pytest.mark.wide
def test_routes_and_their_refusals(bert, tmp_path, monkeypatch):
    for name in ("served", "outside"):
        Path(name).mkdir()
    monkeypatch.chdir("outside")
    outside = nbtrain.finetune("sample:reviews", model=bert, name="outside").stop()
    monkeypatch.chdir(tmp_path / "served")
    with jupyterlab() as server:
        run = nbtrain.finetune("sample:reviews", model=bert, max_steps=10**6, patience=0)
        Path("nbtrain_runs/link").symlink_to(outside.path)
        Path("nbtrain_runs/not-a-run").mkdir()
        own = f"runs/{run._folder.id}"
        routes = [("GET", ""), ("DELETE", ""), ("POST", "/resume"), ("POST", "/stop")]
        for method, path in [("GET", "runs"), ("GET", "demos/rlhf"), *((method, own + end) for method, end in routes)]:
            assert ask(server, method, path, token="")[0] == ask(server, method, path, token="wrong")[0] == 403
        for method, end in routes:
            for other in ("abc123", "..%2F..", *[outside._folder.id] * (end != "/stop")):
                assert ask(server, method, f"runs/{other}{end}")[0] in (403, 404)
        assert ask(server, "GET", "demos/..%2Fpyproject")[0] == ask(server, "GET", "demos/nothing")[0] == 404
        assert outside.status == "stopped" and not (run.path / "stop").exists()

        until(lambda: last_step(run) > 200)
        [row] = until(lambda: [row for row in ask(server, "GET", "runs")[1]["runs"] if len(row["spark"]) > 1])
        assert (row["name"], row["status"]) == ("reviews-1", "running") and row["memory"] and row["secondsLeft"]
        status, refusal = ask(server, "DELETE", own)
        assert status == 409 and "Stop it first" in refusal
        assert ask(server, "POST", f"{own}/stop")[0] == 202
        assert run.wait(60).status == "stopped"
        assert [row["status"] for row in ask(server, "GET", "runs")[1]["runs"]] == ["stopped"]

        first = ask(server, "GET", own)[1]
        assert first["sections"]["curves"]["charts"]
        again = ask(server, "GET", f"{own}?" + "&".join(f"have={version}" for version in first["versions"]))[1]
        assert set(again["sections"]) == {"header", "logs"}
        assert ask(server, "POST", f"{own}/resume") == (202, {"status": "running"})
        run.stop()
        assert ask(server, "DELETE", own)[0] == 200 and not run.path.exists()


def test_reading_a_run_executes_nothing_and_follows_no_link_out(bert):
    run = nbtrain.finetune("sample:reviews", model=bert).stop()
    record = json.loads((run.path / "run.json").read_text())
    record["inputs"]["data"] = {"function": "inputs/trap.pickle", "key": "0"}
    (run.path / "inputs/trap.pickle").write_bytes(b"cos\nmkdir\n(S'sprung'\ntR.")
    (run.path / "run.json").write_text(json.dumps(record))
    Path("secret.json").write_text('{"tables": "a secret"}')
    (run.path / "logs/9-link.log").symlink_to(Path("secret.json").absolute())
    (run.path / "stages/train/views").mkdir(parents=True, exist_ok=True)
    (run.path / "stages/train/views/ab.json").symlink_to(Path("secret.json").absolute())
    with (run.path / "events.jsonl").open("a") as log:
        for step, name in enumerate(["ab.json", "../../../../../secret.json"]):
            print(json.dumps({"kind": "samples", "stage": "train", "step": step, "file": name}), file=log)
    shutil.copytree(run.path, "nbtrain_runs/copy", symlinks=True)
    with jupyterlab() as server:
        rows = ask(server, "GET", "runs")[1]["runs"]
        answers = [ask(server, "GET", f"runs/{row['id']}") for row in rows]
    assert [status for status, _ in answers] == [200, 200] and "a secret" not in str(answers)
    assert len(nbtrain.runs()) == 2 and run.panel()._header["status"] == "stopped"
    assert not Path("sprung").exists()


def test_the_server_and_the_supervisor_import_no_heavy_library():
    code = "import sys, nbtrain.server.routes, nbtrain.kernels_support.execution.supervisor; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "tensorflow", "transformers", "pandas", "numpy"} & set(modules)
