"""The JupyterLab extension, in a real browser."""

import re
from pathlib import Path

import pytest
from helpers import HOSTILE, until
from lab import command, evaluate, kernel_is, notebook_page, pasted, restart
from playwright.sync_api import expect

import nbtrain

pytestmark = pytest.mark.browser


def endless(bert, name):
    return f'run = %finetune sample:reviews --model "{bert}" --max-steps 1000000 --patience 0 --name "{name}"'


@pytest.mark.wide
def test_a_run_from_the_sidebar_with_a_busy_kernel_and_with_none(bert):
    with notebook_page(endless(bert, HOSTILE), "import time; time.sleep(900)") as page:
        expect(page.locator(".nbtrain-status")).to_contain_text(HOSTILE)
        page.locator(".nbtrain-status").click()
        entry, panel = page.locator("#nbtrain-sidebar .nbt-entry"), page.locator(".jp-Notebook .nbt").first
        expect(entry).to_contain_text(re.compile("Training.*left.*RAM"))
        expect(entry.get_by_role("img", name="Training loss")).to_be_visible()

        entry.get_by_role("button", name="Stop").click()
        expect(page.locator(".jp-toast-message", has_text="stopped")).to_have_text(f"{HOSTILE} has stopped.")
        expect(page.locator(".nbtrain-status")).to_be_hidden()
        entry.get_by_role("button", name="Resume").click()
        expect(panel.locator(".nbt-status")).to_have_text("running")
        panel.get_by_role("button", name="Stop").click()
        expect(entry.locator(".nbt-status")).to_have_text("stopped")
        assert page.evaluate(kernel_is("busy"))

        command(page, "docmanager:save")
        until(lambda: "nbtrain-summary" in Path("test.ipynb").read_text())
        page.evaluate("() => jupyterapp.serviceManager.sessions.shutdownAll()")
        page.reload()
        entry.get_by_role("button", name=HOSTILE).click()
        tab = page.locator("[id^=nbtrain-run-]")
        expect(tab.locator('[data-series="train_loss"]')).to_have_attribute("d", re.compile("L"))
        tab.get_by_role("tab", name="Samples").click()
        expect(tab.locator(".nbt-style-matrix")).to_be_visible()
        (nbtrain.open_run(HOSTILE).path / "logs/9-hostile.log").write_text(f"\x1b[31m{HOSTILE} $x^2$ =1+1\x1b[0m")
        entry.get_by_role("button", name="Logs").click()
        expect(tab.locator(".nbt-logs")).to_contain_text(f"--- {HOSTILE} $x^2$ =1+1")
        tab.get_by_role("tab", name="Samples").click()
        tab.locator(".nbt-style-matrix button").first.click()
        expect(tab.locator(".nbt-selected pre")).to_be_visible()
        assert len(nbtrain.open_run(HOSTILE).selection) == int(tab.locator(".nbt-chosen").inner_text())
        page.evaluate("() => [...jupyterapp.shell.widgets('main')].find((one) => one.context)?.dispose()")
        Path("test.ipynb").rename("renamed.ipynb")
        entry.get_by_role("button", name="Cell").click()
        expect(page.locator(".jp-Cell.jp-mod-active")).to_contain_text("%finetune")
        entry.get_by_role("button", name="Insert").click()
        page.wait_for_function(kernel_is("idle"))
        source = page.evaluate("jupyterapp.shell.currentWidget.content.activeCell.model.sharedModel.getSource()")
        assert pasted(page, source, "repr({})") == repr(f"<Panel of {HOSTILE}>")

        for answer, left in (("Cancel", 1), ("Delete", 0)):
            entry.get_by_role("button", name="Delete").click()
            page.locator(".jp-Dialog").get_by_role("button", name=answer).click()
            expect(entry).to_have_count(left)
            assert len(nbtrain.runs()) == left
        assert page.evaluate("window.hacked") is None

        page.get_by_role("tab", name=re.compile("File Browser")).click()
        command(page, "launcher:create")
        page.locator(".jp-LauncherCard", has_text="nmt_compress").click()
        expect(page.get_by_role("heading", name="Train a translator")).to_be_visible()
        polls = []
        page.on("request", lambda request: "/nbtrain/api/runs" in request.url and polls.append(request))

        def is_quiet():  # For longer than the slowest poll. A panel that finds its run deleted still asks once.
            polls.clear()
            page.wait_for_timeout(6000)
            return not polls

        until(is_quiet)
        assert Path("nmt_compress.ipynb").exists()


@pytest.mark.wide
def test_the_panel_in_notebook_7_polls_when_pushes_are_lost(bert):
    lose_pushes = """
import threading
from nbtrain.widgets.panel import Panel

def send(self, *arguments, **keywords):
    if threading.current_thread().name != "nbtrain.widgets.base":
        super(Panel, self)._send(*arguments, **keywords)

Panel._send = send"""
    with notebook_page(lose_pushes, endless(bert, "seven"), application="notebook") as page:
        page.route("**/nbtrain/api/**", lambda route: route.abort())  # As in Colab, which has no server to ask.
        panel = page.locator(".jp-Notebook .nbt").first
        expect(panel.locator('[data-series="train_loss"]')).to_have_attribute("d", re.compile("L"))
        panel.get_by_role("button", name="Stop").click()
        expect(panel.locator(".nbt-status")).to_have_text("stopped")
        assert evaluate(page, "run.status") == "'stopped'"
        restart(page)
        expect(panel.locator(".nbt-status")).to_have_text("not live")
        expect(panel.get_by_role("alert")).to_contain_text(re.compile(r"kernel has gone.*open_run\(\"seven\"\).panel"))
        expect(panel.get_by_role("button", name="Resume")).to_be_hidden()
