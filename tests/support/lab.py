"""A real JupyterLab on a loopback port, driven through Chromium."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nbformat
from helpers import need, until
from playwright.sync_api import expect, sync_playwright

BASE_URL = "/user/someone/"
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

expect.set_options(timeout=120_000)


@dataclass
class Server:
    url: str
    token: str


@contextmanager
def jupyterlab(application="jupyterlab", python=sys.executable, environment=os.environ):
    """Serves the current folder under a base URL, as JupyterHub would."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token = secrets.token_hex(16)
    command = [
        python, "-m", application, "--no-browser", "--allow-root", "--expose-app-in-browser",
        "--ip=127.0.0.1", f"--port={port}", f"--IdentityProvider.token={token}", f"--ServerApp.base_url={BASE_URL}",
        "--LabApp.news_url=None", "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]  # fmt: skip
    private = {
        name: str(Path(f".{name}").absolute())
        for name in ("JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR", "JUPYTER_DATA_DIR")
    }
    with Path("lab.log").open("w") as log:
        server = subprocess.Popen(command, env=environment | private, stdout=log, stderr=log)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        until(listens)
        yield Server(f"http://127.0.0.1:{port}{BASE_URL}", token)
    finally:
        server.terminate()
        server.wait(60)


@contextmanager
def notebook_page(*cells, application="jupyterlab", path="test.ipynb"):
    """Yields the page after Run All. Any error in our scripts fails the test."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    need(chromium, "chromium is not on PATH")
    notebook = nbformat.v4.new_notebook(metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}})
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in ("%load_ext nbtrain", *cells)]
    Path(path).parent.mkdir(exist_ok=True)
    nbformat.write(notebook, path)
    errors = []
    with jupyterlab(application) as server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page(
            viewport={"width": 1300, "height": 2200}
        )
        page.set_default_timeout(120_000)
        page.on(
            "pageerror",
            lambda error: errors.append(error.stack) if re.search("blob:|/nbtrain/", error.stack or "") else None,
        )
        page.goto(
            f"{server.url}{'lab/tree' if application == 'jupyterlab' else 'notebooks'}/{path}?token={server.token}"
        )
        page.wait_for_function(kernel_is("idle"))
        command(page, "notebook:run-all-cells")
        yield page
    assert not errors


def kernel_is(status):
    return f"window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === '{status}'"


def command(page, name):
    page.evaluate("name => void jupyterapp.commands.execute(name)", name)


def evaluate(page, expression):
    """The repr of an expression in the notebook's kernel."""
    script = """async code => {
        const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
        const reply = await kernel.requestExecute({code: "", user_expressions: {value: code}}).done;
        const value = reply.content.user_expressions.value;
        return value.data?.["text/plain"] ?? value.evalue;
    }"""
    return page.evaluate(script, expression)


def pasted(page, code, then="{}"):
    """Run a panel's code as a cell with no variables, and give the repr of `then` around its last line."""
    *before, last = code.strip().splitlines()
    names = f"(lambda names: exec({chr(10).join(before)!r}, names) or names)({{}})"
    return evaluate(page, then.format(f"eval({last!r}, {names})"))


def restart(page):
    page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    page.wait_for_function(kernel_is("idle"))


def save(page):
    page.evaluate("() => jupyterapp.shell.currentWidget.context.save()")
