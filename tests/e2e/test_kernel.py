"""Real kernels, the server route, the demo notebooks and the generated docs."""

import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import nbformat
import psutil
import pytest
from demos import demo
from helpers import PROJECT, last_step, state_of, until
from jupyter_client.manager import start_new_kernel

import nbtrain


@contextmanager
def kernel():
    manager, client = start_new_kernel(cwd=str(Path.cwd()))

    def execute(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=200)["content"]
        assert reply["status"] == "ok", reply["traceback"]
        return messages

    try:
        execute("%load_ext nbtrain")
        yield manager, client, execute
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.wide
def test_a_run_outlives_an_interrupt_and_a_killed_kernel(bert):
    line = f'run = %finetune sample:reviews --model "{bert}" --max-steps 1000000 --patience 0'
    with kernel() as (manager, client, execute):
        execute(line)
        run = nbtrain.open_run("reviews-1")
        client.execute("run.wait()")
        until(lambda: last_step(run) > 0)
        manager.interrupt_kernel()
        assert client.get_shell_msg(timeout=30)["content"]["ename"] == "KeyboardInterrupt"
        manager.signal_kernel(signal.SIGKILL)
    reached = last_step(run)
    until(lambda: last_step(run) > reached + 50)

    with kernel() as (_, _, execute):
        execute("table = %runs\nassert table['status'].to_dict() == {'reviews-1': 'running'}")
        opened = [
            message["content"]["data"]["state"]
            for message in execute("%runs show reviews-1")
            if message["msg_type"] == "comm_open"
        ]
        [loss] = [
            chart
            for state in opened
            if "_curves" in state
            for chart in state["_curves"]["charts"]
            if chart["title"] == "loss"
        ]
        steps = [step for series in loss["series"] for step, _ in series["points"]]
        assert min(steps) == 0 and max(steps) > reached
        assert any("attaches" in message["content"].get("text", "") for message in execute(line))
        execute("assert len(run.stop().predict(['the soup was fine'])) == 1")
        execute("import sys; assert not {'torch', 'transformers', 'tensorflow'} & set(sys.modules)")
    assert len(nbtrain.runs()) == 1


@pytest.mark.wide
# test_browser.py runs the translator's.
@pytest.mark.parametrize(
    "name", sorted({path.name for path in (PROJECT / "demo_notebooks").glob("*.ipynb")} - {"nmt_compress.ipynb"})
)
def test_a_demo_notebook_runs_to_its_end(name):
    nbformat.write(demo(name), name)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "--nbmake", "--nbmake-timeout=550", name], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:]
    assert set(nbtrain.runs()["status"]) == {"done"}


def test_the_flags_page_is_current():
    script = runpy.run_path(str(PROJECT / "scripts" / "write_flags.py"))
    assert script["PAGE"].read_text() == script["page"](), "run make docs"


@pytest.mark.skipif(sys.platform != "linux", reason="spares are for Linux")
def test_a_kernels_first_run_is_forked_from_the_spare_that_loading_started(bert, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as spares:
        monkeypatch.setenv("NBTRAIN_SPARE_DIR", spares)
        with kernel() as (_, _, execute):
            until(lambda: any(path.is_socket() for path in Path(spares).iterdir()), 120)
            execute(f'run = %finetune sample:reviews --model "{bert}" --max-steps 1000000 --patience 0')
            [worker] = until(lambda: state_of(nbtrain.open_run("reviews-1")).get("workers"))
            assert "parent of" in psutil.Process(worker).parent().cmdline()
