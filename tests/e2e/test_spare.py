"""The spare process, with a framework that imports only a module of the test's own."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from helpers import until

from nbtrain.kernels_support.execution import children, spare

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="spares are for Linux")

# The spare imports this in place of a framework, and each child runs its `main`.
PROBE = """
import json, os, sys, time
import numpy
IMPORTED_BY = os.getpid()
def main():
    seen = {"forked": IMPORTED_BY != os.getpid(), "version": %d, "folder": os.getcwd(), "draw": numpy.random.rand()}
    print(json.dumps(seen | {name: os.environ.get(name) for name in ("COLOUR", "NBTRAIN_RANK")}), flush=True)
    time.sleep(float(sys.argv[1]))
    os._exit(7)
if __name__ == "__main__":
    main()
"""
CUSTOMISE = "from nbtrain.engines import registry; registry.PRELOADED['probe'] = ('probe',)"


class Spares:
    def __init__(self, folder):
        self.folder, self.log = Path(folder), Path("log").absolute()

    def start(self, seconds=0, **variables):
        self.log.write_text("")
        child = spare.start_child("probe", "probe", [str(seconds)], variables, self.log)
        return child, json.loads(until(lambda: self.log.read_text().endswith("\n") and self.log.read_text()))

    def ask(self, **variables):
        child, seen = self.start(**variables)
        assert child.wait() == 7
        children.end_child(child)
        return seen

    def sockets(self):
        return [path for path in self.folder.iterdir() if path.is_socket()]

    def processes(self):
        def is_ours(process):
            return any(word.startswith(str(self.folder)) for word in process.info["cmdline"] or ())

        return list(filter(is_ours, psutil.process_iter(["cmdline"])))


@pytest.fixture
def ready(monkeypatch, workspace):
    (code := workspace / "code").mkdir()
    (code / "probe.py").write_text(PROBE % 1)
    (code / "sitecustomize.py").write_text(CUSTOMISE)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")])))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("NBTRAIN_SPARE_SECONDS", "4")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("NBTRAIN_SPARE_DIR", folder)
        spares = Spares(folder)
        assert not spares.ask()["forked"]
        until(spares.sockets)
        yield spares


def test_a_fork_sees_the_present_folder_environment_and_code(ready, monkeypatch, workspace):
    monkeypatch.chdir(workspace / "code")
    first, second = ready.ask(NBTRAIN_RANK="0/2"), ready.ask()
    assert (first["forked"], first["folder"], first["NBTRAIN_RANK"]) == (True, str(workspace / "code"), "0/2")
    assert second["forked"] and second["NBTRAIN_RANK"] is None and second["draw"] != first["draw"]

    (workspace / "code/probe.py").write_text(PROBE % 2)
    assert ready.ask()["version"] == 2
    assert until(lambda: (seen := ready.ask())["forked"] and seen)["version"] == 2

    # A library may have read any other variable as it was imported.
    seen = ready.ask(COLOUR="blue")
    assert (seen["forked"], seen["COLOUR"]) == (False, "blue")


@pytest.mark.wide
def test_a_spare_ends_when_idle(ready):
    began = time.monotonic()
    assert ready.processes()
    until(lambda: not ready.processes(), 30)
    assert time.monotonic() - began > 2 and not ready.sockets()


def test_nothing_needs_the_spare(ready):
    child, seen = ready.start(seconds=1)
    for process in ready.processes():
        process.kill()
    assert seen["forked"] and child.wait() == 7
    children.end_child(child)
    assert not ready.ask()["forked"]
